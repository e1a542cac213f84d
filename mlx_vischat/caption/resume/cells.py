"""Read a picture's text in each output, together with the journal's entry for it."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from mlx_vischat.caption.columns import Column
from mlx_vischat.caption.outputs.locking import digest
from mlx_vischat.caption.outputs.store import Store
from mlx_vischat.caption.outputs.tables import way_to
from mlx_vischat.caption.resume.journal import Entry, Journal, Key
from mlx_vischat.caption.resume.renames import FormerNames, Place, Record, picture_content
from mlx_vischat.caption.walk import FoundFile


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
    """Reads cells, and follows the pictures that were renamed."""

    def __init__(self, stores: Sequence[Store], folders: Iterable[Path]) -> None:
        self.stores = stores
        self.journals: dict[str, Journal] = {}
        self.renamed: dict[Place, Record] = {}
        """For a cell, the place and the entry that it had under the picture's former name."""
        self._real = cache(os.path.realpath)
        self._contents: dict[tuple[Path, str], str] = {}
        self._former_names = FormerNames()
        for folder in folders:
            self.journal_in(folder)

    def journal_in(self, folder: Path) -> Journal:
        real = self._real(folder)
        if real not in self.journals:
            self.journals[real] = Journal(Path(real), self._former_names.add)
        return self.journals[real]

    def read(self, picture: FoundFile, stamp: str) -> list[Cell]:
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
                    self._recognise(cell, stamp)
                if stored and text and cell.is_edited:
                    self._recall_additions(cell)
                cells.append(cell)
        return cells

    def places(self, picture: FoundFile) -> Iterator[Place]:
        """Where the picture's entries are."""
        for store in self.stores:
            folder = store.path_for(picture).parent
            for column in store.columns:
                key = Key(store.label_of(column), way_to(picture.path, folder))
                yield self.journal_in(folder), key

    def content_of(self, picture: FoundFile, stamp: str) -> str:
        if (picture.path, stamp) not in self._contents:
            # Only the last is asked for again.
            self._contents = {(picture.path, stamp): picture_content(picture.path)}
        return self._contents[picture.path, stamp]

    def _recognise(self, cell: Cell, stamp: str) -> None:
        """Bring the entry up to date for a picture that is new, touched, renamed or changed."""
        place, entry = (cell.journal, cell.key), cell.entry
        content = partial(self.content_of, cell.picture, stamp)
        if not cell.stored_entry or entry.content != content():
            output, text = cell.key.output, digest(cell.text)
            if cell.text and (former := self._former_names.find(output, text, stamp, content)):
                self.renamed[place] = former
            if place in self.renamed:
                journal, key, entry = self.renamed[place]
                if journal.is_unsettled(key):
                    entry = journal.get(key, cell.text) or Entry()
                entry = replace(entry, content=content())
            elif cell.stored_entry:
                entry = replace(entry, content=content(), reply_job="")
                cell.picture_has_changed = True
        cell.entry = replace(entry, stamp=stamp)

    def _recall_additions(self, cell: Cell) -> None:
        """A picture that got an old name back may have been added to under the one in between."""
        if former := self._former_names.find_additions(cell.key.output, cell.entry.content):
            self.renamed.setdefault((cell.journal, cell.key), former)
            cell.entry = replace(cell.entry, jobs={**former.entry.additions, **cell.entry.jobs})
