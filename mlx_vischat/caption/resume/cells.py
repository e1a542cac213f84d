"""Read a picture's text in each output, together with the journal's entry for it."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from pathlib import Path, PurePath

from mlx_vischat.atomic import digest
from mlx_vischat.caption.columns import Column
from mlx_vischat.caption.outputs.sidecars import Sidecars
from mlx_vischat.caption.outputs.store import Store
from mlx_vischat.caption.outputs.tables import relative_path
from mlx_vischat.caption.resume.journal import Entry, Journal, Key
from mlx_vischat.errors import OutputError
from mlx_vischat.walk import FoundFile, fingerprint, stamp_of

CHANGED = "changed"
"""The flag of a caption that was written when the picture was another."""
_PICTURE_SAMPLES = 8
_JPEG_TAIL_BYTES = 16_384


@dataclass(eq=False)
class Cell:
    """One column of one picture in one output. The rule changes `text` and `entry` in memory."""

    picture: FoundFile
    store: Store
    column: Column
    path: Path
    journal: Journal
    key: Key
    stored_text: str
    stored_entry: Entry | None
    text: str
    entry: Entry
    is_written: bool = False
    picture_has_changed: bool = False

    @property
    def is_edited(self) -> bool:
        """Whether the text is not what a run last left. Text of unknown origin counts too."""
        return digest(self.text) != self.entry.text

    @property
    def is_own(self) -> bool:
        """Whether no person wrote any of the text."""
        return not self.text or (self.entry.own and not self.is_edited)

    @property
    def flag(self) -> str:
        if not self.entry.text:
            return self.store.read_flag(self.picture)
        return "" if self.is_edited else self.entry.flag

    @property
    def needs_recording(self) -> bool:
        """Whether `entry` differs from what the journal holds."""
        if self.journal.is_unsettled(self.key):
            return True
        return self.entry != (self.stored_entry or Entry(self.entry.stamp))

    def write(self, text: str, entry: Entry, own: bool) -> None:
        picture = {"stamp": self.entry.stamp, "content": self.entry.content}
        self.text, self.is_written = text, True
        self.entry = replace(entry, text=digest(text), own=own, **picture)  # type: ignore[arg-type]

    def mark(self, job: str, state: str | None) -> None:
        """Set a job's state in this cell. None removes it."""
        jobs = {name: value for name, value in self.entry.jobs.items() if name != job}
        self.entry = replace(self.entry, jobs=jobs if state is None else jobs | {job: state})


class Cells:
    """Reads the cells of a run's pictures."""

    def __init__(self, stores: Sequence[Store], folders: Iterable[Path]) -> None:
        self.stores = stores
        self.journals: dict[str, Journal] = {}
        self._real = cache(os.path.realpath)
        self._by_text: dict[tuple[str, str], Entry] = {}
        self._by_stem: dict[tuple[str, str, str], set[Key]] = defaultdict(set)
        for folder in folders:
            self.journal_in(folder)

    def journal_in(self, folder: Path) -> Journal:
        real = self._real(folder)
        if real not in self.journals:
            self.journals[real] = Journal(Path(real), partial(self._index, real))
        return self.journals[real]

    def read(self, picture: FoundFile, stamp: str) -> list[Cell]:
        cells = []
        for store in self.stores:
            path = store.path_for(picture)
            journal, name = self.journal_in(path.parent), relative_path(picture.path, path.parent)
            for column in store.columns:
                text, key = store.read(picture, column), Key(store.label_of(column), name)
                stored = journal.get(key, text)
                entry = self._entry_for(key, text, stored or Entry(), stamp)
                cell = Cell(picture, store, column, path, journal, key, text, stored, text, entry)
                if text and cell.is_edited and isinstance(store, Sidecars):
                    cell.entry = self._entry_of_namesake(cell, stamp) or entry
                _notice_change(cell, stamp)
                cells.append(cell)
        return cells

    def keys_of(self, picture: FoundFile) -> Iterator[tuple[Journal, Key]]:
        """Where the picture's entries are."""
        for store in self.stores:
            folder = store.path_for(picture).parent
            for column in store.columns:
                key = Key(store.label_of(column), relative_path(picture.path, folder))
                yield self.journal_in(folder), key

    def _index(self, folder: str, key: Key, entry: Entry) -> None:
        if key.output.startswith("."):  # a sidecar's extension
            self._by_stem[folder, key.output, PurePath(key.picture).stem].add(key)
        if entry.additions or entry.flag:
            self._by_text[key.output, entry.text] = entry

    def _entry_for(self, key: Key, text: str, stored: Entry, stamp: str) -> Entry:
        """`stored`, unless the text was written under another name, as for a renamed picture."""
        known = self._by_text.get((key.output, digest(text)))
        if known is None or known.text == stored.text:
            return stored
        # The model may well give two pictures one caption.
        if text == known.reply and known.stamp.split(":")[0] != stamp.split(":")[0]:
            return stored
        return replace(known, jobs={**stored.jobs, **known.additions}, stamp="", content="")

    def _entry_of_namesake(self, cell: Cell, stamp: str) -> Entry | None:
        """The entry of another picture that this sidecar was written for.

        Raises OutputError if that picture is still there, as under a second root.
        """
        picture, folder = cell.picture, cell.journal.folder
        keys = self._by_stem.get((str(folder), cell.key.output, picture.path.stem), set())
        for key in keys - {cell.key}:
            entry = cell.journal.get(key, cell.text)
            other = Path(os.path.normpath(folder / key.picture))
            relative = str(PurePath(picture.relative).with_name(other.name))
            beside = FoundFile(picture.path.with_name(other.name), relative)
            if not entry or not entry.text or cell.store.path_for(beside) != cell.path:
                continue
            if cell.stored_entry and entry.text != digest(cell.text):
                continue
            is_this_one = _is_same(entry.content, picture_content(picture.path, stamp))
            if not is_this_one and stamp_of(other):
                raise OutputError(
                    f"{picture.path}: {cell.path} is the caption of {other}. Use another "
                    "--output-dir, or a --root above both pictures."
                )
            return entry
        return None


def _notice_change(cell: Cell, stamp: str) -> None:
    """Bring the entry up to date with the picture, and flag a caption that is another's now."""
    entry = cell.entry
    if entry.stamp not in ("", stamp):
        content = picture_content(cell.picture.path, stamp)
        if not _is_same(content, entry.content):
            cell.picture_has_changed = True
            entry = replace(entry, reply_job="", flag=entry.flag if cell.is_edited else CHANGED)
        entry = replace(entry, content=content)
    cell.entry = replace(entry, stamp=stamp)


def _is_same(content: str, other: str) -> bool:
    return not set(content.split()).isdisjoint(other.split())


@lru_cache(1)
def picture_content(path: Path, _stamp: str) -> str:
    """A picture's fingerprints. A JPEG's end has one too, which editing its metadata keeps."""
    with suppress(OSError), path.open("rb") as file:
        whole = fingerprint([path], _PICTURE_SAMPLES)
        if file.read(2) != b"\xff\xd8":
            return whole
        file.seek(-min(file.seek(0, os.SEEK_END), _JPEG_TAIL_BYTES), os.SEEK_END)
        return f"{whole} {hashlib.sha256(file.read()).hexdigest()[:12]}"
    return ""
