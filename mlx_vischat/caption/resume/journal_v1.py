"""Version 1 journals, which are read so that their runs resume, and removed once they have.

There was one file for each job and shard, beside the job's first output.
"""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path

from mlx_vischat.atomic import digest, locked, read_if_present, rewriting, writing
from mlx_vischat.caption.outputs.store import Store
from mlx_vischat.caption.outputs.tables import TableStore
from mlx_vischat.caption.settings import RunSettings
from mlx_vischat.walk import FoundFile


@dataclass(frozen=True)
class V1Entry:
    """A caption that was recorded before any output was touched."""

    picture: str
    text: str
    flag: str
    stamp: str
    before: dict[str, str]  # store label -> digest of the text that it held
    restart: int  # which restart of the job made it, from 1
    restarting: bool  # that restart has not reached its end

    def has_landed(self, store: Store, text: str) -> bool:
        if store.label not in self.before:
            return self.text in text
        return bool(text) and digest(text) != self.before[store.label]


class V1Journals:
    """The version 1 entries of one job."""

    def __init__(self, settings: RunSettings, stores: Sequence[Store]) -> None:
        self._settings, self._stores = settings, stores
        self._folders: dict[tuple[Path, str], dict[str, V1Entry]] = {}
        self._files: set[Path] = set()

    def entry_for(self, picture: FoundFile, stamp: str) -> V1Entry | None:
        for store in self._stores:
            folder = store.path_for(picture).parent
            entries = self._entries_in(folder, store.label)
            name = store.name_of(picture) if isinstance(store, TableStore) else picture.path.name
            entry = entries.get(name) or entries.get(f"/{stamp}")
            if entry and (entry.picture == name or not (folder / entry.picture).exists()):
                return entry
        return None

    def forget(self, done: Iterable[V1Entry]) -> None:
        """Drop these entries, and the files that hold no others."""
        gone = {(entry.picture, entry.stamp) for entry in done}
        for path in self._files:
            with locked([path.parent]):
                kept = [line for line, e in _read(path) if (e.picture, e.stamp) not in gone]
                if kept:
                    with rewriting(path) as file:
                        file.writelines(b"\n" + line for line in kept)
                else:
                    with writing(path):
                        path.unlink(missing_ok=True)

    def _entries_in(self, folder: Path, label: str) -> dict[str, V1Entry]:
        """By name, and by "/" and stamp for a picture that was renamed."""
        if (folder, label) not in self._folders:
            pattern = f".vischat-caption-{digest(self._settings.identity + label)}-*.journal"
            paths = []
            with suppress(OSError):  # The store reports a folder that cannot be used.
                paths = sorted(folder.glob(pattern))
            # A folder with no journal of these settings needs no look at the model.
            paths = [path for path in paths if f"-{self._settings.model_identity}-" in path.name]
            self._files.update(paths)
            entries = [entry for path in paths for _, entry in _read(path)]
            entries.sort(key=lambda entry: entry.restart)
            self._folders[folder, label] = {
                key: entry for entry in entries for key in (entry.picture, f"/{entry.stamp}")
            }
        return self._folders[folder, label]


def _read(path: Path) -> list[tuple[bytes, V1Entry]]:
    entries = []
    for line in read_if_present(path).split(b"\n"):
        with suppress(ValueError, TypeError, KeyError):  # a line that was cut short
            values = json.loads(line)
            entries.append((line, V1Entry(*(values[field.name] for field in fields(V1Entry)))))
    return entries
