"""Find a run's pictures and what each one needs, without a model and without writing."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from mlx_vischat.atomic import check_writable, digest
from mlx_vischat.caption.columns import TEXT
from mlx_vischat.caption.contact_sheet import check_replaceable, page_paths
from mlx_vischat.caption.embedded import embedded_properties
from mlx_vischat.caption.outputs.sidecars import TextSidecars
from mlx_vischat.caption.outputs.tables import JsonlTable, TableStore
from mlx_vischat.caption.outputs.targets import check_collisions
from mlx_vischat.caption.resume import rule
from mlx_vischat.caption.resume.cells import Cells
from mlx_vischat.caption.resume.journal_v1 import V1Entry, V1Journals
from mlx_vischat.caption.settings import RunSettings
from mlx_vischat.errors import ImageError, InvalidInputError, OutputError, VischatError
from mlx_vischat.media.files import PDF_EXTENSIONS, SOUND_EXTENSIONS, VIDEO_EXTENSIONS
from mlx_vischat.media.image.decode import load_image_rgb
from mlx_vischat.media.image.formats import IMAGE_EXTENSIONS
from mlx_vischat.media.open import media_kind
from mlx_vischat.walk import (
    MEDIA_EXTENSIONS,
    PLACEHOLDER,
    Found,
    FoundFile,
    Neighbours,
    find_files,
    stamp_of,
)

Action = Literal["caption", "restore", "skip"]
_CHANGED_NOTE = (
    "the picture has changed since it was captioned, so its caption may be another's. "
    "Correct that, or add --redo flagged"
)


@dataclass(frozen=True, slots=True)
class Task:
    """What one picture needs. "restore" writes text that needs no model."""

    picture: FoundFile
    stamp: str
    action: Action
    targets: tuple[Path, ...]
    replaces: bool
    seen: tuple[str, ...]
    """A digest of each cell's text, as the run began."""
    begins: bool
    """Whether the journal has something to note before the work starts."""
    old: V1Entry | None
    note: str


class RunPlan:
    """The pictures of a run and a task for each. Raises if the outputs are unusable.

    The plan is a forecast: what is written is decided again at the moment of writing.
    """

    def __init__(
        self,
        paths: Iterable[str | os.PathLike[str]],
        settings: RunSettings,
        listed: Sequence[Path] = (),
    ) -> None:
        self.settings, self.outputs = settings, settings.outputs
        self._neighbours = Neighbours()
        self.found = found = _find_pictures(list(paths), listed, settings, self._neighbours)
        self.pictures = [picture for picture in found.files if settings.shard.holds(picture)]
        self.problems = found.problems
        self.stores = self.outputs.open_stores(settings.wording, self._neighbours)
        self.tables = [store for store in self.stores if isinstance(store, TableStore)]
        self._check_outputs(found.files)  # over all shards, as they share the folder
        folders = {store.path_for(p).parent for store in self.stores for p in found.files}
        self.cells = Cells(self.stores, folders.union(found.folders))
        self.v1_journals = V1Journals(settings, self.stores)
        self.tasks: list[Task] = []
        for picture in self.pictures:
            try:
                self.tasks.append(self._task_for(picture))
            except OutputError as error:
                self.problems[picture.path] = str(error)

    def existing_caption(self, task: Task) -> str:
        """What `{caption}` stands for: the text in an output, in a.txt, or in the picture."""
        picture = task.picture
        with suppress(VischatError):  # The write reports it.
            cells = self.cells.read(picture, task.stamp)
            beside = TextSidecars(".txt", None, self._neighbours, False, [TEXT])
            main = [cell for cell in cells if cell.column == self.settings.wording.main_column]
            texts = [cell.text for cell in main if not cell.store.merges(cell.column)]
            if text := next(filter(None, texts), "") or beside.read(picture, TEXT):
                return text
        return "".join(embedded_properties(picture.path)["description"][:1])

    def _check_outputs(self, pictures: list[FoundFile]) -> None:
        html = self.outputs.html
        pages = page_paths(Path(html), len(self.pictures)) if html else []
        shared_files = [*(table.path for table in self.tables), *pages]
        check_collisions(pictures, self._neighbours, self.stores, shared_files)
        for page in pages:
            check_replaceable(page)
        if self.outputs.output_dir:
            check_writable(Path(self.outputs.output_dir) / "any caption")
        for path in shared_files:
            check_writable(path)
        for table in self.tables:
            if isinstance(table, JsonlTable) and table.path.name == "metadata.jsonl":
                _check_imagefolder(table, pictures)

    def _task_for(self, picture: FoundFile) -> Task:
        settings, stamp = self.settings, stamp_of(picture.path)
        cells = self.cells.read(picture, stamp)
        seen = tuple(digest(cell.text) for cell in cells)
        old = self._old_entry(picture, stamp)
        rule.begin(cells, settings, seen, old)
        begins = any(cell.needs_recording for cell in cells)
        recovered = recovered_caption(old, stamp)
        waiting = rule.apply(cells, settings, recovered).waiting
        changing = [cell for cell in cells if cell.is_written or cell in waiting]
        targets = tuple(dict.fromkeys(cell.path for cell in changing))
        for path in targets:
            check_writable(path)
        replaces = settings.mode in ("overwrite", "redo") and any(
            cell.stored_text and not cell.store.merges(cell.column) for cell in changing
        )
        action: Action = "caption" if waiting else "restore" if targets else "skip"
        # A sidecar that holds other text may have been renamed along with its picture.
        kept = (
            c for c in cells if c not in waiting and (c.store in self.tables or not c.is_edited)
        )
        note = _CHANGED_NOTE * any(cell.text and cell.picture_has_changed for cell in kept)
        return Task(picture, stamp, action, targets, replaces, seen, begins, old, note)

    def _old_entry(self, picture: FoundFile, stamp: str) -> V1Entry | None:
        settings = self.settings
        if settings.mode in ("no model", "redo"):
            return None
        old = self.v1_journals.entry_for(picture, stamp)
        if old and settings.restart and not old.restarting:
            return None
        # A changed picture needs a new caption, but what was added stays added.
        return old if old and (settings.adds or old.stamp == stamp) else None


def recovered_caption(old: V1Entry | None, stamp: str) -> rule.Caption | None:
    """The caption that a version 1 journal holds for a picture that has not changed since."""
    return rule.Caption({TEXT: old.text}, old.flag) if old and old.stamp == stamp else None


def _check_imagefolder(table: JsonlTable, pictures: list[FoundFile]) -> None:
    for picture in pictures:
        if table.name_of(picture).startswith("../"):
            raise OutputError(
                f"{table.path}: an imagefolder's metadata must lie above its pictures, and "
                f"{picture.path} is elsewhere. Move it there, or give it another name."
            )


# Ignored in silence, as `photos/*` and `find` also list what earlier runs wrote.
_OUTPUT_ENDINGS = (".txt", ".caption", ".xmp", ".jsonl", ".csv", ".html")
_NO_MEDIA = ("", ".json", ".aae", ".db", ".ini", ".md", ".tags")


def _find_pictures(
    paths: Sequence[str | os.PathLike[str]],
    listed: Sequence[Path],
    settings: RunSettings,
    neighbours: Neighbours,
) -> Found:
    """A named file that can't be captioned is a problem. A listed one is only left out."""
    extensions = IMAGE_EXTENSIONS | settings.extensions
    found = find_files(paths, extensions, listed=listed, root=settings.root)
    endings = (*_OUTPUT_ENDINGS, (settings.outputs.text_extension or ".txt").lower())
    named = set(map(Path, paths))
    for ending in (*endings, *_NO_MEDIA):
        del found.passed_over[ending]

    def is_taken(file: FoundFile) -> bool:
        path, extension = file.path, file.path.suffix.lower()
        if extension in extensions:
            return True
        if path.name.lower().endswith(endings):
            return False
        if path not in named and extension in MEDIA_EXTENSIONS:
            found.passed_over[extension] += 1
            return False
        # A backup beside its JPEG may well decode, and would claim the same caption.
        if path not in named and (others := neighbours.pictures(file)):
            found.left_out[path] = f"it accompanies {others[0].path.name}"
            return False
        try:
            if path not in named or media_kind(path) == "picture":
                load_image_rgb(path)
        except ImageError as error:
            if path in named:
                found.problems[path] = str(error)
            else:
                found.left_out[path] = "not readable as a picture"
            return False
        return True

    found.files = list(filter(is_taken, found.files))
    if not found.files and not found.problems:
        given = [*paths, *listed]
        where = os.fspath(given[0]) if len(given) == 1 else f"the {len(given)} paths given"
        hint = "a list of paths goes to --from-file"
        if found.passed_over:
            hint = f"left out were {counted_by_type(found.passed_over)}"
        elif listed:
            hint = "those in a hidden folder or a package need that folder as --root"
        elif found.left_out:
            hint = f"a package such as {next(iter(found.left_out))} is searched only if named"
        raise InvalidInputError(
            f"No pictures in {where}. Name pictures or folders that hold some; {hint}."
        )
    return found


def counted_by_type(extensions: Counter[str]) -> str:
    """Such as "2 clips (add --include video), 1 .jxl file (not a readable type)"."""
    counts: Counter[tuple[str, str]] = Counter()
    for extension, count in extensions.most_common():
        if extension in VIDEO_EXTENSIONS:
            counts["clip", "add --include video"] += count
        elif extension in PDF_EXTENSIONS:
            counts["PDF", "add --include pdf"] += count
        elif extension in SOUND_EXTENSIONS:
            counts["recording", "add --include audio"] += count
        elif extension == PLACEHOLDER:
            counts["iCloud placeholder", "choose Download Now in the Finder"] += count
        else:
            counts[f"{extension} file", "not a readable type"] += count
    return ", ".join(f"{n:,} {noun}{'s' * (n > 1)} ({why})" for (noun, why), n in counts.items())
