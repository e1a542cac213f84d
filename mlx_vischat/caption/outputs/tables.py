"""JSONL and CSV files with a row for each picture. Values that a run does not change are kept."""

import os
import posixpath
import unicodedata
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from mlx_vischat.caption.columns import TEXT, Column
from mlx_vischat.caption.outputs.locking import read_if_present
from mlx_vischat.caption.outputs.store import Change, Store
from mlx_vischat.caption.walk import FoundFile, absolute
from mlx_vischat.errors import OutputError

Content = TypeVar("Content")


@dataclass(eq=False, slots=True)
class Row(Generic[Content]):
    name: str
    content: Content


class TableStore(Store, Generic[Content]):
    """A table in memory, which `refresh` reads again if its file has changed."""

    def __init__(self, path: Path, text_column: str, columns: Sequence[Column]) -> None:
        self.label, self.path, self.columns = f"{path.name}:{text_column}", path, columns
        self._text, self._flag = Column(text_column), Column(f"{text_column}_flag")
        self._real_folder = Path(os.path.realpath(path.parent))
        self._data: bytes | None = None
        self.refresh()

    def __len__(self) -> int:
        return len(self._rows)

    def path_for(self, picture: FoundFile) -> Path:
        return self.path

    def label_of(self, column: Column) -> str:
        return f"{self.path.name}:{self._titled(column).name}"

    def name_of(self, picture: FoundFile) -> str:
        """The picture's path from the table's folder."""
        return relative_path(picture.path, self.path.parent)

    def refresh(self) -> None:
        data = read_if_present(self.path)
        if data != self._data:
            self._rows = self._parse(data)
            self._index: dict[str, list[Row[Content]]] = defaultdict(list)
            for row in self._rows:
                self._index[self._key(row.name)].append(row)
            self._data = data

    def read(self, picture: FoundFile, column: Column) -> str:
        row = self._row_of(picture, column)
        return self._get(row, self._titled(column)).strip() if row else ""

    def read_flag(self, picture: FoundFile) -> str:
        row = self._row_of(picture, TEXT) if TEXT in self.columns else None
        return self._get(row, self._flag).strip() if row else ""

    def rows_without_a_file(self) -> list[str]:
        """The names in rows whose picture was deleted or renamed."""
        names = (row.name for row in self._rows if row.name.strip())
        return [name for name in names if not self._stat_typed(name)]

    def repeated_names(self) -> list[str]:
        """The names of the pictures that have more than one row."""
        groups = ((first, rest) for key, (first, *rest) in self._index.items() if key != ".")
        return [one.name for one, rest in groups if any(self._is_for(r, one.name) for r in rest)]

    def _changed(self, data: bytes, changes: Sequence[Change]) -> bytes:
        self._data = None  # The rows in memory are about to differ from the file's.
        names = [row.name for row in self._rows]
        for change in changes:
            row = self._row_of(change.picture, change.column)
            if row is None:
                self._rows.append(row := self._new_row(self.name_of(change.picture)))
                self._index[self._key(row.name)].append(row)
            self._set(row, self._titled(change.column), change.new)
            if change.column == TEXT:
                self._set(row, self._flag, change.flag)
        if names == sorted(names):  # A sorted table stays sorted, and any other keeps its order.
            self._rows.sort(key=lambda row: row.name)
        self._data = self._format().encode(errors="backslashreplace")
        return self._data

    def _titled(self, column: Column) -> Column:
        return self._text if column == TEXT else column

    def _row_of(self, picture: FoundFile, column: Column) -> Row[Content] | None:
        """Of several rows for one picture, the first that has text in the column."""
        name = self.name_of(picture)
        rows = [row for row in self._index.get(self._key(name), ()) if self._is_for(row, name)]
        if len(rows) > 1:
            rows.sort(key=lambda row: not self._get(row, self._titled(column)).strip())
        return rows[0] if rows else None

    def _key(self, name: str) -> str:
        """An index key that all spellings of a path share. `_is_for` tells look-alikes apart."""
        name = _normalised(name.encode(errors="backslashreplace").decode())
        if name.startswith("/") and "\0" not in name:
            name = relative_path(Path(name), self.path.parent)
        return unicodedata.normalize("NFC", posixpath.normpath(name)).casefold()

    def _is_for(self, row: Row[Content], name: str) -> bool:
        """Whether the row names this file. The disk decides if two spellings are one file."""
        if row.name in (name, name.encode(errors="backslashreplace").decode()):
            return True
        named, own = self._stat_typed(row.name), self._stat(name)
        return bool(named and own and os.path.samestat(named, own))

    def _stat_typed(self, name: str) -> os.stat_result | None:
        return self._stat(name) or self._stat(_normalised(name))

    def _stat(self, name: str) -> os.stat_result | None:
        with suppress(OSError, ValueError):
            return (self._real_folder / name).lstat()
        return None

    def _refuse(self, line: int, cause: str) -> OutputError:
        return OutputError(
            f"{self.path}, line {line}: {cause}. The file is left as it is: "
            "repair it, or name another."
        )

    @abstractmethod
    def _parse(self, data: bytes) -> list[Row[Content]]: ...

    @abstractmethod
    def _format(self) -> str: ...

    @abstractmethod
    def _new_row(self, name: str) -> Row[Content]: ...

    @abstractmethod
    def _get(self, row: Row[Content], column: Column) -> str: ...

    @abstractmethod
    def _set(self, row: Row[Content], column: Column, text: str) -> None: ...


def relative_path(path: Path, folder: Path) -> str:
    """The relative path from `folder` to `path`."""
    path, folder = absolute(path), absolute(folder)
    if path.parts[: len(folder.parts)] == folder.parts:
        return "/".join(path.parts[len(folder.parts) :])
    return os.path.relpath(path.parent.resolve() / path.name, os.path.realpath(folder))


def _normalised(name: str) -> str:
    """A path without the padding and the Windows separators that it may have been typed with."""
    return name.strip().replace("\\", "/")
