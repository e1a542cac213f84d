"""Find the journal entry that a picture had under another name."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from mlx_vischat.caption.resume.fingerprint import fingerprint, stamp_of
from mlx_vischat.caption.resume.journal import Entry, Journal, Key

_PICTURE_SAMPLES = 8

Place = tuple[Journal, Key]


class Record(NamedTuple):
    """An entry, and where it is."""

    journal: Journal
    key: Key
    entry: Entry

    @property
    def picture(self) -> Path:
        return self.journal.folder / self.key.picture

    def has_left(self) -> bool:
        """Whether the entry's picture no longer has the entry's name. Its time may differ."""
        if stamp_of(self.picture) == self.entry.stamp:
            return False
        return picture_content(self.picture) != self.entry.content


class FormerNames:
    """An index of the entries that a run has read, other runs' too."""

    def __init__(self) -> None:
        self._sizes: set[str] = set()
        self._by_content: dict[tuple[str, str], list[Place]] = defaultdict(list)
        self._by_text: dict[tuple[str, str], list[Place]] = defaultdict(list)

    def add(self, journal: Journal, key: Key, entry: Entry) -> None:
        known = journal.latest(key) or Entry()
        self._sizes.add(_size(entry.stamp))
        if entry.content != known.content:
            self._by_content[key.output, entry.content].append((journal, key))
        if entry.additions and (entry.text != known.text or not known.additions):
            self._by_text[key.output, entry.text].append((journal, key))

    def find(self, output: str, text: str, stamp: str, content: Callable[[], str]) -> Record | None:
        """The entry of a picture that was moved, or copied with the text whose digest is `text`.

        One that was also converted or retouched is known by a text that has an addition in it.
        """
        same = []
        if _size(stamp) in self._sizes:  # Otherwise the picture need not be read.
            places = self._by_content.get((output, content()), [])
            same = [one for one in _records(places) if one.entry.content == content()]
        same.sort(key=lambda one: (one.entry.stamp != stamp, one.entry.text != text))
        moved = (one for one in same if one.entry.text == text or one.has_left())
        added_to = _records(self._by_text.get((output, text), []))
        converted = (o for o in added_to if o.entry.text == text and not stamp_of(o.picture))
        return next(chain(moved, converted), None)

    def find_additions(self, output: str, content: str) -> Record | None:
        """An entry with additions, under a name that this picture no longer has."""
        records = _records(self._by_content.get((output, content), []))
        same = (one for one in records if one.entry.content == content)
        return next((one for one in same if one.entry.additions and one.has_left()), None)


def picture_content(path: Path) -> str:
    """A picture's fingerprint. Empty if it can't be read."""
    with suppress(OSError):
        return fingerprint([path], _PICTURE_SAMPLES)
    return ""


def _records(places: list[Place]) -> Iterator[Record]:
    for journal, key in dict.fromkeys(places):
        if entry := journal.latest(key):
            yield Record(journal, key, entry)


def _size(stamp: str) -> str:
    return stamp.partition(":")[0]
