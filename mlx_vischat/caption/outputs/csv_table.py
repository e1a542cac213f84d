"""A CSV file of captions, as spreadsheets save it and as people type it."""

import csv
import io
import re

from mlx_vischat.caption.columns import NAME_COLUMN, Column, find_title
from mlx_vischat.caption.outputs.store import decode_output
from mlx_vischat.caption.outputs.tables import Row, TableStore
from mlx_vischat.text.files import guard_cell, unguard_cell

_DELIMITERS = ",;\t|"
_LONGEST_CELL = 1 << 30  # A book's transcription is beyond the csv module's own limit.
_NUMBER_OR_TRUTH = re.compile(r"-?\d[\d.e+-]*|true|false", re.IGNORECASE)


class CsvTable(TableStore[list[str]]):
    """Saved as UTF-8 with the byte order mark that Excel needs. Delimiter and title lines stay."""

    def _parse(self, data: bytes) -> list[Row[list[str]]]:
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
        text = decode_output(data, self.path, keep_line_ends=True)
        lines = list(io.StringIO(text if text.strip() else NAME_COLUMN, newline=""))
        top = self._find_header(lines)
        self._title_lines = "".join(lines[:top])
        self._indexes: dict[str, int | None] = {}
        is_spaced = f"{self._delimiter} " in lines[top]
        reader = csv.reader(
            lines[top:], delimiter=self._delimiter, skipinitialspace=is_spaced, strict=True
        )
        try:
            self._header = next(reader)
            return [self._row(cells) for cells in reader if any(map(str.strip, cells))]
        except csv.Error as error:
            raise self._refuse(top + reader.line_num, str(error)) from None

    def _find_header(self, lines: list[str]) -> int:
        """The index of the header's line, which also sets the delimiter."""
        for number, line in enumerate(lines):
            self._delimiter = max(_DELIMITERS, key=line.count)
            if find_title(line.split(self._delimiter), NAME_COLUMN) is not None:
                return number
        raise self._refuse(1, f"no '{NAME_COLUMN}' column")

    def _row(self, cells: list[str]) -> Row[list[str]]:
        width = len(self._header)
        if any(map(str.strip, cells[width:])):
            raise csv.Error("more cells than columns; put the text that has commas in quotes")
        return Row(unguard_cell(self._cell(cells, NAME_COLUMN)), cells[:width])

    def _format(self) -> str:
        text, width = io.StringIO(), len(self._header)
        writer = csv.writer(text, delimiter=self._delimiter, quoting=csv.QUOTE_ALL)
        writer.writerow(self._header)
        writer.writerows(row.content + [""] * (width - len(row.content)) for row in self._rows)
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
