"""JSONL and CSV files with a row for each picture. Values that a run does not change are kept."""

import csv
import io
import json
import os
import posixpath
import re
import unicodedata
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from mlx_vischat.atomic import read_if_present
from mlx_vischat.caption.columns import NAME_COLUMN, TEXT, Column, find_title
from mlx_vischat.caption.contact_sheet import FLAG_CAUSES
from mlx_vischat.caption.outputs.store import Change, Store, decode_output
from mlx_vischat.errors import OutputError
from mlx_vischat.text.files import guard_cell, unguard_cell
from mlx_vischat.walk import FoundFile, absolute

_FLAGS = ("", *FLAG_CAUSES)
Content = TypeVar("Content")


@dataclass(eq=False, slots=True)
class Row(Generic[Content]):
    name: str
    content: Content
    source: str = ""
    """A CSV row as the file has it, until it is changed."""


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
            text = decode_output(data, self.path, keep_line_ends=True)
            self._is_8_bit = not data.isascii() and text.encode("cp1252", "replace") == data
            self._rows = self._parse(text)
            self._index: dict[str, list[Row[Content]]] = defaultdict(list)
            for row in self._rows:
                self._index[self._key(row.name)].append(row)
            self._data = data

    def read(self, picture: FoundFile, column: Column) -> str:
        row = self._row_of(picture, column)
        return self._get(row, self._titled(column)).strip() if row else ""

    def read_flag(self, picture: FoundFile) -> str:
        row = self._row_of(picture, TEXT) if TEXT in self.columns else None
        flag = self._get(row, self._flag).strip() if row else ""
        return flag if flag in _FLAGS else ""

    def lacks_flag(self, picture: FoundFile, column: Column) -> bool:
        row = self._row_of(picture, TEXT) if column == TEXT else None
        return row is not None and not self._get(row, self._flag).strip()

    def files(self) -> list[Path]:
        """The files that the rows name."""
        folder, names = self.path.parent, (row.name for row in self._rows if row.name.strip())
        return [folder / (name if self._stat(name) else _normalised(name)) for name in names]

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
            # Anything but a flag in that column is a person's note.
            if change.column == TEXT and self._get(row, self._flag).strip() in _FLAGS:
                self._set(row, self._flag, change.flag)
        if names == sorted(names):  # A sorted table stays sorted, and any other keeps its order.
            self._rows.sort(key=lambda row: row.name)
        self._data = self._encoded(self._format())
        return self._data

    def _encoded(self, text: str) -> bytes:
        """An 8-bit file stays one. If it is not really Windows-1252, converting would garble it."""
        if not self._is_8_bit:
            return text.encode(errors="backslashreplace")
        try:
            return text.removeprefix("\ufeff").encode("cp1252")
        except UnicodeEncodeError as error:
            raise OutputError(
                f"{self.path}: its encoding has no '{error.object[error.start]}'. Save it as UTF-8."
            ) from None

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
    def _parse(self, text: str) -> list[Row[Content]]: ...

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


_DECODER = json.JSONDecoder(strict=False)  # A person may type a tab into a string.
_BETWEEN_VALUES = re.compile(r"\s*[{,:]?\s*")


class JsonlTable(TableStore[str]):
    """Each row is kept as its line, and a change is spliced in, so no number is rewritten."""

    def _parse(self, text: str) -> list[Row[str]]:
        self._keys: dict[str, Any] = {}
        rows = []
        for number, line in enumerate(re.split("\r*\n|\r", text), 1):
            if not (line := line.strip()):
                continue
            try:
                values = _DECODER.decode(line)
            except (ValueError, RecursionError):
                raise self._refuse(number, "not JSON") from None
            name = _value(values, NAME_COLUMN) if isinstance(values, dict) else None
            if not isinstance(name, str):
                raise self._refuse(number, f"no '{NAME_COLUMN}' in this row")
            rows.append(Row(name, line))
            self._keys |= values
        return rows

    def _format(self) -> str:
        return "".join(f"{row.content}\n" for row in self._rows)

    def _new_row(self, name: str) -> Row[str]:
        return Row(name, _dumps({self._spelled(NAME_COLUMN): name}))

    def _spelled(self, key: str) -> str:
        """The key as other rows spell it, such as `Text` for `text`."""
        index = find_title(keys := list(self._keys), key)
        return key if index is None else keys[index]

    def _get(self, row: Row[str], column: Column) -> str:
        value = _value(_DECODER.decode(row.content), column.name)
        if column == self._text and not isinstance(value, str | None):
            raise OutputError(
                f"{self.path}: '{column.name}' of {row.name} is not text. Use another --column."
            )
        return column.from_json(value)

    def _set(self, row: Row[str], column: Column, text: str) -> None:
        line, value = row.content, _dumps(column.to_json(text))
        spans = _value_spans(line)
        if (span := _value(spans, column.name)) is None:
            row.content = f"{line[:-1].rstrip()}, {_dumps(self._spelled(column.name))}: {value}}}"
        else:
            row.content = line[: span[0]] + value + line[span[1] :]


def _value(values: dict[str, Any], key: str) -> Any:
    if key in values:
        return values[key]
    index = find_title(list(values), key)
    return None if index is None else list(values.values())[index]


def _value_spans(line: str) -> dict[str, tuple[int, int]]:
    """Where each value of a JSON object starts and ends."""

    def next_start(position: int) -> int:
        gap = _BETWEEN_VALUES.match(line, position)
        return gap.end() if gap else position

    spans, end = {}, 0
    while line[start := next_start(end)] != "}":
        key, end = _DECODER.raw_decode(line, start)
        _, end = _DECODER.raw_decode(line, start := next_start(end))
        spans[key] = start, end
    return spans


def _dumps(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    # Some readers take these for line ends.
    return re.sub("[\x85\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", text)


_DELIMITERS = ",;\t|"
_LONGEST_CELL = 1 << 30  # A book's transcription is beyond the csv module's own limit.
_NUMBER_OR_TRUTH = re.compile(r"-?\d[\d.e+-]*|true|false", re.IGNORECASE)


class CsvTable(TableStore[list[str]]):
    """UTF-8 is saved with the byte order mark that Excel needs. Other rows stay as they are."""

    def _parse(self, text: str) -> list[Row[list[str]]]:
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
        lines = list(io.StringIO(text if text.strip() else f'"{NAME_COLUMN}"', newline=""))
        top = self._find_header(lines)
        self._title_lines = "".join(lines[:top])
        self._indexes: dict[str, int | None] = {}
        is_spaced = f"{self._delimiter} " in lines[top]
        reader = csv.reader(
            lines[top:], delimiter=self._delimiter, skipinitialspace=is_spaced, strict=True
        )
        rows: list[Row[list[str]]] = []
        end = top
        try:
            for cells in reader:
                source = "".join(lines[end : (end := top + reader.line_num)])
                if rows:
                    self._check(cells, source)
                else:
                    self._header = list(cells)
                rows.append(Row(unguard_cell(self._cell(cells, NAME_COLUMN)), cells, source))
        except csv.Error as error:
            raise self._refuse(top + reader.line_num, str(error)) from None
        self._first, *rows = rows
        return rows

    def _find_header(self, lines: list[str]) -> int:
        """The index of the header's line, which also sets the delimiter."""
        for number, line in enumerate(lines):
            self._delimiter = max(_DELIMITERS, key=line.count)
            if find_title(line.split(self._delimiter), NAME_COLUMN) is not None:
                return number
        raise self._refuse(1, f"no '{NAME_COLUMN}' column")

    def _check(self, cells: list[str], source: str) -> None:
        way_out = "put the text that has commas in quotes"
        if any(map(str.strip, cells[len(self._header) :])):
            raise csv.Error(f"more cells than columns; {way_out}")
        for column in self.columns:
            index = self._column_index(self._titled(column).name)
            text, after = [*cells[index:], "", ""][:2] if index is not None else ("", "")
            is_typed = f"{text}{self._delimiter}{after}" in source
            if text and is_typed and after.startswith(" ") and after.strip():
                raise csv.Error(f"'{after.strip()}' may be part of the cell before it; {way_out}")

    def _format(self) -> str:
        text, width = io.StringIO(), len(self._header)
        writer = csv.writer(text, delimiter=self._delimiter, quoting=csv.QUOTE_ALL)
        titles = ['"' + title.replace('"', '""') + '"' for title in self._header]
        for row in (self._first, *self._rows):
            if not row.source:
                writer.writerow(row.content[:width] + [""] * (width - len(row.content)))
                continue
            line = row.source.rstrip("\r\n")
            added = (titles if row is self._first else [""] * width)[len(row.content) :]
            text.write(self._delimiter.join([line, *added]) if line else "")
            text.write(row.source[len(line) :] or "\r\n")
        return "\ufeff" + self._title_lines + text.getvalue()

    def _new_row(self, name: str) -> Row[list[str]]:
        row: Row[list[str]] = Row(name, [])
        self._set(row, Column(NAME_COLUMN), name)
        return row

    def _get(self, row: Row[list[str]], column: Column) -> str:
        text = re.sub("\r\n?", "\n", unguard_cell(self._cell(row.content, column.name)))
        # A spreadsheet saves true as TRUE.
        return text.lower() if column.kind == "json" and text in ("TRUE", "FALSE") else text

    def _set(self, row: Row[list[str]], column: Column, text: str) -> None:
        if (index := self._column_index(column.name)) is None:
            self._indexes[column.name] = index = len(self._header)
            self._header.append(guard_cell(column.name))
        row.source = ""
        row.content += [""] * (index + 1 - len(row.content))
        is_typed = column.kind == "json" and _NUMBER_OR_TRUTH.fullmatch(text)
        row.content[index] = text if is_typed else guard_cell(text)

    def _cell(self, cells: list[str], title: str) -> str:
        index = self._column_index(title)
        return cells[index] if index is not None and index < len(cells) else ""

    def _column_index(self, title: str) -> int | None:
        if title not in self._indexes:
            self._indexes[title] = find_title(self._header, title)
        return self._indexes[title]
