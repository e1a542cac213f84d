"""A CSV file of captions, as spreadsheets save it and as people type it."""

import csv
import io
import re
from collections.abc import Iterator

from mlx_vischat.caption.columns import NAME_COLUMN, TEXT, Column, find_title
from mlx_vischat.caption.outputs.tables import FLAGS, Row, TableStore
from mlx_vischat.text.files import decode_text, guard_cell, unguard_cell

_DELIMITERS = ",;\t|"
_LONGEST_CELL = 1 << 30  # A book's transcription is beyond the csv module's own limit.
_TOO_MANY_CELLS = "more cells than columns; put the text that has commas in quotes"
_NUMBER_OR_TRUTH = re.compile(r"-?\d[\d.e+-]*|true|false", re.IGNORECASE)


class CsvTable(TableStore[list[str]]):
    """Written as UTF-8 with a mark, which Excel needs. The delimiter and any title lines stay."""

    def _parse(self, data: bytes) -> list[Row[list[str]]]:
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
        text = decode_text(data, str(self.path), keep_line_ends=True)
        lines = list(io.StringIO(text if text.strip() else NAME_COLUMN, newline=""))
        top = self._find_header(lines)
        self._title_lines = "".join(lines[:top])
        records = self._records(lines, top)
        self._header = next(records)[1]
        self._places: dict[str, int | None] = {}
        rows = [self._rejoined(*record) for record in records if any(map(str.strip, record[1]))]
        # A new column must not take over cells that have no title.
        self._header += [""] * (max(map(len, rows), default=0) - len(self._header))
        return [Row(unguard_cell(self._cell(cells, NAME_COLUMN)), cells) for cells in rows]

    def _find_header(self, lines: list[str]) -> int:
        """The number of the header's line, from 0. It also tells the delimiter."""
        for number, line in enumerate(lines):
            self._delimiter = max(_DELIMITERS, key=line.count)
            if find_title(line.split(self._delimiter), NAME_COLUMN) is not None:
                return number
        raise self._refuse(1, f"no '{NAME_COLUMN}' column")

    def _records(self, lines: list[str], top: int) -> Iterator[tuple[int, list[str], str]]:
        """Each record's last line number, its cells, and its text as it is in the file."""
        delimiter, end = self._delimiter, top
        reader = csv.reader(lines[top:], delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                typed = "".join(lines[end : (end := top + reader.line_num)])
                # A space before a quote is layout. Any other is part of its cell.
                if " " in typed and not re.search(f'(^|[{delimiter}]) +"', typed):
                    cells = next(csv.reader(io.StringIO(typed, newline=""), delimiter=delimiter))
                yield end, cells, typed
        except csv.Error as error:
            raise self._refuse(top + reader.line_num, str(error)) from None

    def _rejoined(self, line: int, cells: list[str], typed: str) -> list[str]:
        """The cells, with a caption that was typed without quotes put together again."""
        start = self._place(self._text.name) if TEXT in self.columns else None
        filled = max(place for place, cell in enumerate(cells, 1) if cell.strip())
        if start is None:  # Any cell may be the one with the commas.
            if filled > len(self._header):
                raise self._refuse(line, _TOO_MANY_CELLS)
            return cells
        if start >= len(cells) - 1 or '"' + cells[start].replace('"', '""') + '"' in typed:
            return cells
        end, later = start + 1, len(self._header) - start - 1
        flag_is_next = self._place(self._flag.name) == end

        def goes_on() -> bool:
            if flag_is_next:
                return cells[end].strip() not in FLAGS
            return not later or (len(cells) - end > later and cells[end].startswith(" "))

        while end < filled and goes_on():
            end += 1
        caption = self._delimiter.join(cells[start:end])
        # Quotes after a comma may be the caption's own, and the reader has dropped them.
        if filled - end > later or caption not in typed:
            raise self._refuse(line, _TOO_MANY_CELLS)
        return [*cells[:start], caption, *cells[end:]]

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
        if (place := self._place(column.name)) is None:
            self._places[column.name] = place = len(self._header)
            self._header.append(guard_cell(column.name))
        row.content += [""] * (place + 1 - len(row.content))
        is_typed = column.kind == "json" and _NUMBER_OR_TRUTH.fullmatch(text)
        row.content[place] = text if is_typed else guard_cell(text)

    def _cell(self, cells: list[str], title: str) -> str:
        place = self._place(title)
        return cells[place] if place is not None and place < len(cells) else ""

    def _place(self, title: str) -> int | None:
        if title not in self._places:
            self._places[title] = find_title(self._header, title)
        return self._places[title]
