"""A folder's hidden record of the captions that runs wrote there.

It tells generated text from a person's. Each line is the whole entry for one picture in
one output, and the last line for them counts. Lines are added only under the folder's lock.
"""

import json
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from mlx_vischat.atomic import (
    digest,
    nearest_existing,
    read_if_present,
    rewriting,
    writing,
)
from mlx_vischat.errors import OutputError

VERSION = 2
NAME = ".vischat-captions.journal"
REPLACED_NAME = ".vischat-captions.replaced.jsonl"
DONE = "done"
ADDITION = "+"
"""What the name of an appending or prepending job starts with."""


class Key(NamedTuple):
    output: str
    picture: str  # its path from the journal's folder


@dataclass(frozen=True, slots=True)
class Entry:
    """What is known about one picture's text in one output."""

    stamp: str = ""
    """The picture's size and time."""
    content: str = ""
    """The picture's fingerprints, with spaces between them."""
    text: str = ""
    """A digest of the text as a run last left it. Any other text has been edited since."""
    own: bool = False
    """Whether this tool wrote all of that text."""
    preset: str = ""
    """The kind of text that was asked for: a preset, or a digest of a prompt."""
    reply: str = ""
    """The part of that text that the model wrote last. `flag` and `reply_job` describe it."""
    flag: str = ""
    reply_job: str = ""
    jobs: Mapping[str, str] = field(default_factory=dict)
    """For each job, DONE once it has written here. Until then, an overwrite keeps a digest of the
    text that it found at its start, and may replace only that text."""

    @property
    def additions(self) -> dict[str, str]:
        """The jobs that append or prepend."""
        return {job: state for job, state in self.jobs.items() if job.startswith(ADDITION)}


class Journal:
    """The entries of one folder, as of the last `refresh`. `on_entry` gets each one read."""

    def __init__(self, folder: Path, on_entry: Callable[[Key, Entry], None]) -> None:
        self.folder, self._path, self._on_entry = folder, folder / NAME, on_entry
        self.is_writable = os.access(nearest_existing(folder), os.W_OK)
        self._reset(b"")
        self.refresh()

    def get(self, key: Key, text: str) -> Entry | None:
        """The entry that goes with the text that the output holds now."""
        if key in self._announced:  # A kill came just before the write, or just after.
            entry, before = self._announced[key]
            has_reply = bool(entry.reply) and entry.reply in text and digest(text) != before
            if digest(text) == entry.text or has_reply:
                return entry
        return self.entries.get(key)

    def is_unsettled(self, key: Key) -> bool:
        """Whether a write was announced, and nothing has been recorded since."""
        return key in self._announced

    def announce(self, writes: Mapping[Key, tuple[Entry, str]]) -> None:
        """Record intended writes: for each, the new entry and the text that it replaces."""
        lines = [_line(key, entry, before=digest(old)) for key, (entry, old) in writes.items()]
        self._append(lines, durable=True)

    def record(self, entries: Mapping[Key, Entry | None], durable: bool = False) -> None:
        """None forgets a key."""
        self._append([_line(key, entry) for key, entry in entries.items()], durable)

    def keep_replaced(self, key: Key, text: str) -> Path:
        """Add a person's text to the file beside the journal, before it is replaced."""
        path, when = self.folder / REPLACED_NAME, datetime.now(UTC).isoformat(timespec="seconds")
        line = json.dumps({**key._asdict(), "text": text, "replaced": when}, ensure_ascii=False)
        with writing(path), path.open("ab+") as file:
            file.seek(max(file.tell() - 1, 0))
            is_cut_short = file.read(1) not in (b"", b"\n")
            file.write(b"\n" * is_cut_short + line.encode(errors="backslashreplace") + b"\n")
            file.flush()
            os.fsync(file.fileno())
        return path

    @property
    def has_dead_lines(self) -> bool:
        return self._lines > len(self.entries) + len(self._announced)

    def compact(self) -> None:
        """Drop the lines that no longer count, and the file if none does."""
        if not (self.entries or self._announced):
            with writing(self._path):
                self._path.unlink(missing_ok=True)
        else:
            with rewriting(self._path) as file:
                file.write(_first_line())
                file.writelines(_line(key, entry) for key, entry in self.entries.items())
                file.writelines(_line(k, e, before=old) for k, (e, old) in self._announced.items())
        self.refresh()

    def refresh(self) -> None:
        """Read the lines that were added since the last time."""
        try:
            with self._path.open("rb") as file:
                if (first := file.readline().strip()) != self._first:
                    self._reset(first)
                    self._check_version(first)
                file.seek(self._position)
                for line in file:
                    if not line.endswith(b"\n"):  # Another run may be in the middle of it.
                        break
                    self._position += len(line)
                    with suppress(ValueError, TypeError, KeyError, AttributeError):  # cut short
                        self._read_line(json.loads(line, object_hook=_interned))
        except OSError:
            if os.path.lexists(self._path):
                read_if_present(self._path)  # raises, with the cause
            self._reset(b"")

    def _reset(self, first: bytes) -> None:
        self.entries: dict[Key, Entry] = {}
        self._announced: dict[Key, tuple[Entry, str]] = {}
        self._first, self._position, self._lines = first, 0, 0

    def _check_version(self, first: bytes) -> None:
        with suppress(ValueError, TypeError, KeyError):  # a line cut short
            if (version := json.loads(first)["version"]) > VERSION:
                raise OutputError(
                    f"{self._path}: written by a newer mlx-vischat (journal version {version}). "
                    "Upgrade to caption this folder."
                )

    def _read_line(self, line: dict[str, Any]) -> None:
        key = Key(line["output"], line["picture"])
        entry = line["entry"] and Entry(**line["entry"])
        self._lines += 1
        if entry:
            self._on_entry(key, entry)
        if line.get("before"):
            self._announced[key] = entry, line["before"]
            return
        self._announced.pop(key, None)
        if entry:
            self.entries[key] = entry
        else:
            self.entries.pop(key, None)

    def _append(self, lines: list[bytes], durable: bool) -> None:
        if not lines or not self.is_writable:
            return
        with writing(self._path), self._path.open("ab") as file:
            # A line end comes first, to close whatever a kill or a full disk cut short.
            file.writelines([b"\n" if file.tell() else _first_line(), *lines])
            if durable:
                file.flush()
                os.fsync(file.fileno())
        self.refresh()


def _interned(values: dict[str, Any]) -> dict[str, Any]:
    """Intern the strings, most of which repeat, to save memory in a large folder."""
    return {k: sys.intern(v) if isinstance(v, str) else v for k, v in values.items()}


def _first_line() -> bytes:
    """The format's version, and a random id that tells readers when the file was rewritten."""
    return json.dumps({"version": VERSION, "id": os.urandom(8).hex()}).encode() + b"\n"


def _line(key: Key, entry: Entry | None, **more: str) -> bytes:
    values = entry and {one.name: getattr(entry, one.name) for one in fields(entry)}
    line = {**key._asdict(), "entry": values, **more}
    return json.dumps(line).encode() + b"\n"
