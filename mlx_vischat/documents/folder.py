"""Read files and folders into output files. A stopped run resumes, and edits are never replaced.

Beside each output is a hidden folder. It holds the pages that are done until the output is written,
and a record by which an output that nobody has edited is known.
"""

from __future__ import annotations

import base64
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from mlx_vischat.atomic import (
    DiskFullError,
    check_writable,
    digest,
    locked,
    read_if_present,
    replacing,
    rewriting,
    writing,
)
from mlx_vischat.documents.document import EXTENSIONS, FIGURES_ENDING, Page, render, save_beside
from mlx_vischat.documents.page_reading import PageReading
from mlx_vischat.documents.reading import each_page, open_pages, read_pages
from mlx_vischat.engine.engine import Engine
from mlx_vischat.errors import ImageError, InvalidInputError, OutputError, VischatError
from mlx_vischat.media.files import PDF_EXTENSIONS
from mlx_vischat.media.image.formats import IMAGE_EXTENSIONS
from mlx_vischat.user_cache import cache_folder
from mlx_vischat.walk import Found, FoundFile, Neighbours, find_files, stamp_of

RECORD_VERSION = 1
_STATE = ".vischat-read"
_READABLE = IMAGE_EXTENSIONS | PDF_EXTENSIONS
_FIGURE = re.compile(r"page-\d+-[0-9a-f]{8}\.png")


def find_documents(paths: Sequence[Path]) -> Found:
    """The PDFs and pictures that the paths name or hold, without what earlier runs wrote."""
    found = find_files(paths, _READABLE)

    def is_output(path: Path) -> bool:
        if path.parent.name.endswith(FIGURES_ENDING) and _FIGURE.fullmatch(path.name):
            return len(paths) > 1 or path not in paths
        return len(paths) > 1 and path.suffix.lower() in EXTENSIONS.values()  # from `papers/*`

    found.files = [file for file in found.files if not is_output(file.path)]
    if not (found.files or found.problems):
        raise InvalidInputError(f"No PDFs or pictures in {', '.join(map(str, paths[:3]))}.")
    return found


def output_paths(files: Sequence[FoundFile], folder: Path | None, form: str) -> list[Path]:
    """name.md for each file, beside it or in `folder`. Files of one stem keep their extensions."""
    neighbours, outputs = Neighbours(), []
    for file in files:
        place = folder / file.relative if folder else file.path
        is_shared = any(other.path.suffix.lower() in _READABLE for other in neighbours.of(file))
        outputs.append(
            place.with_name((place.name if is_shared else place.stem) + EXTENSIONS[form])
        )
    return outputs


@dataclass(frozen=True)
class ReadSettings:
    model_key: str
    """Stands for all that decides a page's result: the model, its limits and the sampling."""
    form: str = "markdown"
    pages: str | None = None
    overwrite: bool = False


class FileJob:
    """One file on its way to `output`, which may be a stream.

    `status` is "read" if there is work, "skipped" if the output is up to date, and "kept" if it was
    and a person has edited it since. Raises VischatError if the file or the output can't be used.
    """

    def __init__(self, source: Path, output: Path | TextIO, settings: ReadSettings) -> None:
        self.source, self.output, self._settings = source, output, settings
        self._stamp, self._content = stamp_of(source), _content_of(source)
        self._pages_key = digest(self._content + settings.model_key)
        self._name = digest(f"{self._pages_key} {settings.form} {settings.pages}")
        self.status = "read"
        self.flags: list[tuple[int, str]] = []
        if isinstance(output, Path):
            self._state = output.parent / _STATE / digest(output.name)
            self._check_output(output)
        else:
            self._state = cache_folder() / "reading" / self._pages_key
        self._numbers: Sequence[int] = ()
        if self.status == "read":
            self._numbers = getattr(open_pages(source, settings.pages), "numbers", [1])
        self.todo = {number for number in self._numbers if not self._is_done(number)}

    def store(self, page: Page) -> None:
        if stamp_of(self.source) != self._stamp:
            raise OutputError(f"{self.source}: it changed during the run. Run the command again.")
        figures = {name: base64.b64encode(png).decode() for name, png in page.figures.items()}
        _write_json(self._page_path(page.number), {"page": page.to_json(), "figures": figures})
        self.todo.discard(page.number)

    def finish(self) -> None:
        """Write the output from the stored pages."""
        output = self.output
        if not isinstance(output, Path):
            output.writelines(render(self.source.name, self._stored_pages(), self._settings.form))
            output.flush()
        else:
            with locked([output.parent]):
                # Another run may just have done it.
                if self._known_outputs().get(_content_of(output), {}).get("job") != self._name:
                    self._write(output)
        if not self.has_failed_pages:
            shutil.rmtree(self._state / "pages", ignore_errors=True)
            with suppress(OSError):  # It holds a record.
                self._state.rmdir()

    def _write(self, output: Path) -> None:
        content = hashlib.sha256()

        def before_swap() -> None:
            now, known = _content_of(output), self._known_outputs()
            if now not in ("", self._replaceable, *known):
                raise _edited(output)
            job = "" if self.has_failed_pages else self._name
            path = os.path.relpath(self.source.resolve(), output.parent.resolve())
            entry = {"job": job, "flags": self.flags, "content": self._content, "path": path}
            # The old output stays on record too, in case this run dies before the swap.
            outputs = {key: value for key, value in known.items() if key == now}
            outputs[content.hexdigest()] = entry
            _write_json(self._state / "record.json", {"outputs": outputs})

        pages, link = self._stored_pages(), save_beside(output)
        with rewriting(output, before_swap) as file:
            for piece in render(self.source.name, pages, self._settings.form, link):
                content.update(data := piece.encode())
                file.write(data)

    @property
    def has_failed_pages(self) -> bool:
        return any(flag.startswith("failed") for _, flag in self.flags)

    def _check_output(self, output: Path) -> None:
        now, known = _content_of(output), self._known_outputs()
        self._replaceable = now if self._settings.overwrite else ""
        if (entry := known.get(now)) and entry["job"] == self._name:
            self.status, self.flags = "skipped", [(n, flag) for n, flag in entry["flags"]]
        elif not now or self._settings.overwrite:
            pass
        elif entry is None:
            if self._name not in (one["job"] for one in known.values()):
                raise _edited(output)
            self.status = "kept"
        elif entry["content"] != self._content and not _is_same_file(
            output.parent / entry["path"], self.source
        ):
            raise OutputError(
                f"{output} holds another document, {entry['path']}. Choose another folder with "
                "-o, or add --overwrite."
            )
        if self.status == "read":
            check_writable(output)

    def _known_outputs(self) -> dict[str, Any]:
        """What runs have written to the output, by the hash of its content."""
        return _read_json(self._state / "record.json").get("outputs", {})

    def _page_path(self, number: int) -> Path:
        return self._state / "pages" / f"{self._pages_key}-{number}.json"

    def _stored_page(self, number: int) -> Page | None:
        if not (stored := _read_json(self._page_path(number))):
            return None
        figures = {name: base64.b64decode(text) for name, text in stored["figures"].items()}
        return Page.from_json(stored["page"], figures)

    def _is_done(self, number: int) -> bool:
        page = self._stored_page(number)
        return page is not None and not page.failure

    def _stored_pages(self) -> Iterator[Page]:
        for number in self._numbers:
            if (page := self._stored_page(number)) is None:
                raise OutputError(f"{self._state}: deleted during the run. Run the command again.")
            if page.failure and len(self._numbers) == 1:
                cause = page.failure.removeprefix(f"{self.source}: ")
                raise ImageError(f"{self.source}: {cause}")
            self.flags += ((number, flag) for flag in page.flags)
            yield page


def run_jobs(
    engine: Engine, jobs: Sequence[FileJob], start: Callable[[Any], PageReading]
) -> Generator[tuple[FileJob, Page | VischatError | None], None, None]:
    """Each page once it is stored. Then, for its job, None once that is written, or its error."""
    errors: dict[FileJob, VischatError] = {}

    def readings() -> Iterator[tuple[FileJob, PageReading]]:
        for job in (job for job in jobs if job.todo):
            try:
                for page in each_page(open_pages(job.source, sorted(job.todo))):
                    if job not in errors:
                        yield job, start(page)
            except (ImageError, InvalidInputError) as error:
                errors[job] = error

    def save(job: FileJob, page: Page | None) -> None:
        try:
            if page is not None:
                job.store(page)
            if not job.todo:
                job.finish()
        except DiskFullError:
            raise
        except VischatError as error:
            errors[job] = error

    for job in [job for job in jobs if not job.todo]:
        save(job, None)
        if job not in errors:
            yield job, None
    for job, page in read_pages(engine, readings()):
        if job not in errors:
            save(job, page)
        yield job, page
        if not job.todo and job not in errors:
            yield job, None
    yield from errors.items()


def _edited(output: Path) -> OutputError:
    return OutputError(
        f"{output}: a person wrote or edited it, so it is kept. Add --overwrite to replace it."
    )


def _is_same_file(first: Path, second: Path) -> bool:
    return os.path.realpath(first) == os.path.realpath(second)


def _content_of(path: Path) -> str:
    """The file's hash. Empty if it is missing."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        read_if_present(path)  # raises, unless the file is missing
        return ""


def _write_json(path: Path, values: dict[str, Any]) -> None:
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(json.dumps({"version": RECORD_VERSION, **values}).encode())


def _read_json(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or damaged."""
    with suppress(json.JSONDecodeError, UnicodeError, TypeError, KeyError):
        values: dict[str, Any] = json.loads(read_if_present(path))
        if values["version"] > RECORD_VERSION:
            raise OutputError(f"{path}: written by a newer mlx-vischat. Upgrade, or delete it.")
        return values
    return {}
