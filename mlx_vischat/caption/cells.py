"""Read a picture's text in each output, together with the journal's entry for it."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from pathlib import Path

from mlx_vischat.caption.columns import Column
from mlx_vischat.caption.files import digest
from mlx_vischat.caption.fingerprint import fingerprint, stamp_of
from mlx_vischat.caption.journal import ADDITION, Entry, Journal, Key
from mlx_vischat.caption.store import Store
from mlx_vischat.caption.tables import way_to
from mlx_vischat.caption.walk import FoundFile

_PICTURE_SAMPLES = 8
Record = tuple[Journal, Key, Entry]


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
    def has_news(self) -> bool:
        """Whether the journal should be told `entry`."""
        if self.journal.is_unsettled(self.key):
            return True
        return self.entry != (self.stored_entry or Entry(self.entry.stamp))

    def write(self, text: str, entry: Entry, own: bool) -> None:
        picture = {"stamp": self.entry.stamp, "content": self.entry.content}
        self.text, self.is_written = text, True
        self.entry = replace(entry, text=digest(text), own=own, **picture)  # type: ignore[arg-type]

    def mark(self, job: str, state: str | None) -> None:
        """Set how far a job is here, or with None forget it."""
        jobs = {name: value for name, value in self.entry.jobs.items() if name != job}
        self.entry = replace(self.entry, jobs=jobs if state is None else jobs | {job: state})


class Cells:
    """Reads cells, and follows the pictures that were renamed before the run began."""

    def __init__(self, stores: Sequence[Store], folders: Iterable[Path]) -> None:
        self.stores = stores
        self.journals: dict[str, Journal] = {}
        self.renamed: dict[tuple[Journal, Key], Record] = {}
        """For a cell, the place and the entry that it had under the picture's former name."""
        self._real = cache(os.path.realpath)
        self._contents: dict[tuple[Path, str], str] = {}
        self._by_size: dict[tuple[str, str], list[Record]] = defaultdict(list)
        self._added_to: dict[tuple[str, str], list[Record]] = defaultdict(list)
        for journal in set(map(self.journal_in, folders)):
            for key, entry in journal.all_entries():
                self._by_size[key.output, _size(entry.stamp)].append((journal, key, entry))
                if any(job.startswith(ADDITION) for job in entry.jobs):
                    self._added_to[key.output, entry.text].append((journal, key, entry))

    def journal_in(self, folder: Path) -> Journal:
        real = self._real(folder)
        if real not in self.journals:
            self.journals[real] = Journal(Path(real))
        return self.journals[real]

    def read(self, picture: FoundFile, stamp: str, find_renamed: bool = False) -> list[Cell]:
        cells = []
        for store in self.stores:
            path = store.path_for(picture)
            journal, name = self.journal_in(path.parent), way_to(picture.path, path.parent)
            for column in store.columns:
                text, key = store.read(picture, column), Key(store.label_of(column), name)
                stored = journal.get(key, text)
                entry = stored or Entry()
                cell = Cell(picture, store, column, path, journal, key, text, stored, text, entry)
                if entry.stamp != stamp:
                    self._recognise(cell, stamp, find_renamed)
                cells.append(cell)
        return cells

    def places(self, picture: FoundFile) -> Iterator[tuple[Journal, Key]]:
        """Where the picture's entries are."""
        for store in self.stores:
            folder = store.path_for(picture).parent
            for column in store.columns:
                key = Key(store.label_of(column), way_to(picture.path, folder))
                yield self.journal_in(folder), key

    def content_of(self, picture: FoundFile, stamp: str) -> str:
        if (picture.path, stamp) not in self._contents:
            self._contents = {(picture.path, stamp): ""}  # Only the last is asked for again.
            with suppress(OSError):  # The model's read reports it.
                self._contents[picture.path, stamp] = fingerprint([picture.path], _PICTURE_SAMPLES)
        return self._contents[picture.path, stamp]

    def _recognise(self, cell: Cell, stamp: str, find_renamed: bool) -> None:
        """Bring the entry up to date for a picture that is new, touched, renamed or changed."""
        place, entry = (cell.journal, cell.key), cell.entry
        if not cell.stored_entry or entry.content != self.content_of(cell.picture, stamp):
            if find_renamed and (former := self._former(cell, stamp)):
                self.renamed[place] = former
            if place in self.renamed:
                journal, key, entry = self.renamed[place]
                if journal.is_unsettled(key):
                    entry = journal.get(key, cell.text) or Entry()
                entry = replace(entry, content=self.content_of(cell.picture, stamp))
            elif cell.stored_entry:
                entry = replace(entry, content=self.content_of(cell.picture, stamp), reply_job="")
                cell.picture_has_changed = True
        cell.entry = replace(entry, stamp=stamp)

    def _former(self, cell: Cell, stamp: str) -> Record | None:
        """An entry for the same picture, which was moved here, or copied here with its text.

        One that was also converted or retouched is known by its text alone.
        """
        alike = self._by_size.get((cell.key.output, _size(stamp)), []) if cell.text else []
        content, text = alike and self.content_of(cell.picture, stamp), digest(cell.text)
        same = [(journal, key, entry) for journal, key, entry in alike if entry.content == content]
        same.sort(key=lambda place: (place[2].stamp != stamp, place[2].text != text))
        moved = (p for p in same if p[2].text == text or has_left(*p))
        added_to = self._added_to.get((cell.key.output, text), [])
        converted = (p for p in added_to if not stamp_of(p[0].folder / p[1].picture))
        return next(chain(moved, converted), None)


def has_left(journal: Journal, key: Key, entry: Entry) -> bool:
    """Whether the entry's picture no longer has the entry's name."""
    path = journal.folder / key.picture
    with suppress(OSError):  # A copy of the folder has the same pictures, with other times.
        is_there = stamp_of(path) == entry.stamp
        return not is_there and fingerprint([path], _PICTURE_SAMPLES) != entry.content
    return True


def _size(stamp: str) -> str:
    return stamp.partition(":")[0]
