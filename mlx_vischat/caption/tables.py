"""JSONL and CSV files with a row for each picture. Other rows and columns are kept."""

import csv
import io
import json
import os
import posixpath
import re
import time
import unicodedata
from abc import abstractmethod
from pathlib import Path
from typing import Any

from mlx_vischat.caption.atomic import read_if_present, replacing
from mlx_vischat.caption.fragments import keep_fragment, split_fragment
from mlx_vischat.caption.stores import Store
from mlx_vischat.caption.walk import FoundFile, absolute
from mlx_vischat.errors import OutputError
from mlx_vischat.text.files import decode_text
from mlx_vischat.text.spreadsheet import guard_cell, unguard_cell

Row = dict[Any, Any]

NAME_COLUMN = "file_name"
# A table is rewritten whole, so rewrites are spaced to take a fixed share of the run.
_LEAST_PAUSE_SECONDS, _PAUSE_PER_WRITE_TIME = 1.0, 50


class Table(Store):
    """Rows reach the disk at `flush`. Until then the run's journal holds them."""

    def __init__(self, path: Path, column: str) -> None:
        self.label = f"{path.name}:{column}"
        self.path = path
        self._column, self._flag_column = column, f"{column}_flag"
        self._real_folder = os.path.realpath(path.parent)
        self._stored = self._index(self._load()[0])
        self._unsaved: dict[str, Row] = {}
        self._due = 0.0

    def path_for(self, picture: FoundFile) -> Path:
        return self.path

    def name_of(self, picture: FoundFile) -> str:
        """The picture's path from the table's folder."""
        path, folder = absolute(picture.path), absolute(self.path).parent
        if path.is_relative_to(folder):
            return path.relative_to(folder).as_posix()
        return os.path.relpath(path.parent.resolve() / path.name, self._real_folder)

    def read(self, picture: FoundFile) -> str:
        return self._cell(picture, self._column)

    def read_flag(self, picture: FoundFile) -> str:
        return self._cell(picture, self._flag_column)

    def write(self, picture: FoundFile, text: str, flag: str) -> None:
        name = self.name_of(picture)
        cells = {NAME_COLUMN: name, self._column: text, self._flag_column: flag}
        row = {column: self._encode(value) for column, value in cells.items()}
        self._stored[self._key(name)] = self._unsaved[self._key(name)] = row

    def flush_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self.flush()

    def flush(self) -> None:
        if not self._unsaved:
            return
        started = time.monotonic()
        with replacing(self.path) as file:
            rows, fragment = self._load()  # afresh: another shard may have added its own
            if fragment:
                keep_fragment(fragment, self.path)
            names = [str(row.get(NAME_COLUMN)) for row in rows]
            index = self._index(rows)
            for key, row in self._unsaved.items():
                if key in index:
                    index[key].update(row | {NAME_COLUMN: index[key][NAME_COLUMN]})
                else:
                    rows.append(row)
            if names == sorted(names):  # a file in its owner's own order stays in it
                rows.sort(key=lambda row: str(row.get(NAME_COLUMN)))
            file.write(self._format(rows).encode(errors="backslashreplace"))
        self._unsaved.clear()
        now = time.monotonic()
        self._due = now + max(_LEAST_PAUSE_SECONDS, (now - started) * _PAUSE_PER_WRITE_TIME)

    def _cell(self, picture: FoundFile, column: str) -> str:
        value = self._stored.get(self._key(self.name_of(picture)), {}).get(column)
        if value is not None and not isinstance(value, str):
            raise OutputError(
                f"{self.path}: '{column}' of {picture.path} is not text. Use another --column."
            )
        return self._decode(value or "").strip()

    def _key(self, name: str) -> str:
        name = os.path.relpath(name, self._real_folder) if name.startswith("/") else name
        name = posixpath.normpath(name)
        # A Mac takes both spellings of an accent for one name; elsewhere they are two files.
        composed = unicodedata.normalize("NFC", name)
        if composed != name and self._are_one_file(name, composed):
            name = composed
        return name.encode(errors="backslashreplace").decode()

    def _are_one_file(self, *names: str) -> bool:
        try:
            return os.path.samestat(*(Path(self._real_folder, name).lstat() for name in names))
        except (OSError, ValueError):
            return False

    def _index(self, rows: list[Row]) -> dict[str, Row]:
        """The first row of each picture."""
        return {self._key(self._decode(row.get(NAME_COLUMN) or "")): row for row in reversed(rows)}

    def _load(self) -> tuple[list[Row], bytes]:
        """The rows, and the bytes of a last row that was cut off."""
        data, fragment = self._split(read_if_present(self.path))
        return self._parse(decode_text(data, str(self.path))), fragment

    def _split(self, data: bytes) -> tuple[bytes, bytes]:
        return data, b""

    def _refuse(self, line: int, cause: str) -> OutputError:
        return OutputError(
            f"{self.path}, line {line}: {cause}. The file is left as it is: "
            "repair it, or name another."
        )

    def _encode(self, text: str) -> str:
        return text

    def _decode(self, cell: str) -> str:
        return cell

    @abstractmethod
    def _parse(self, text: str) -> list[Row]: ...

    @abstractmethod
    def _format(self, rows: list[Row]) -> str: ...


class JsonlTable(Table):
    """Saved as metadata.jsonl above the pictures, this is a Hugging Face imagefolder."""

    def _split(self, data: bytes) -> tuple[bytes, bytes]:
        return split_fragment(data)

    def _parse(self, text: str) -> list[Row]:
        rows = []
        for number, line in enumerate(text.split("\n"), 1):
            if not line.strip():
                continue
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                raise self._refuse(number, "not JSON") from None
            if not isinstance(row, dict) or not isinstance(row.get(NAME_COLUMN), str):
                raise self._refuse(number, f"no '{NAME_COLUMN}' in this row")
            rows.append(row)
        return rows

    def _format(self, rows: list[Row]) -> str:
        text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        # Some readers take these for line ends.
        return re.sub("[\x85\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", text)


class CsvTable(Table):
    """UTF-8 with a mark, which Excel needs. A file keeps the delimiter that it was saved with."""

    def _encode(self, text: str) -> str:
        return guard_cell(text)

    def _decode(self, cell: str) -> str:
        return unguard_cell(cell)

    def _parse(self, text: str) -> list[Row]:
        self._delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
        reader = csv.reader(io.StringIO(text), delimiter=self._delimiter, strict=True)
        try:
            records = [record for record in reader if any(map(str.strip, record))]
        except csv.Error as error:
            raise self._refuse(reader.line_num, str(error)) from None
        self._header = [name.strip() for name in records[0]] if records else [NAME_COLUMN]
        if NAME_COLUMN not in self._header:
            raise self._refuse(1, f"no '{NAME_COLUMN}' column")
        self._header += [""] * (max(map(len, records), default=0) - len(self._header))
        self._header += [
            name for name in (self._column, self._flag_column) if name not in self._header
        ]
        return [dict(zip(self._columns(), record, strict=False)) for record in records[1:]]

    def _columns(self) -> list[str | int]:
        """A column whose title an earlier one has goes by its number."""
        return [i if name in self._header[:i] else name for i, name in enumerate(self._header)]

    def _format(self, rows: list[Row]) -> str:
        text, columns = io.StringIO(), self._columns()
        writer = csv.writer(text, delimiter=self._delimiter, quoting=csv.QUOTE_ALL)
        writer.writerow(self._header)
        writer.writerows([row.get(column, "") for column in columns] for row in rows)
        return "\ufeff" + text.getvalue()
