"""The parts of a page. Their text is plain, whatever notation the model answered in."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from mlx_vischat.media.text_layer import Box

Kind = Literal[
    "heading", "text", "list_item", "table", "formula", "code", "figure", "caption", "footnote",
    "page_header", "page_footer",
]  # fmt: skip
RUNNING = ("page_header", "page_footer")
# LaTeX between dollar signs. It needs a command or a script, so that "$5 or $6" stays text.
INLINE_MATH = re.compile(r"(\$(?=[^$\n]*[\\^_])[^\s$][^$\n]*(?<!\s)\$(?!\d))")
_MARKER = re.compile(r"(?:(\d{1,9}[.)])|[•·▪■◦●○*–-])\s+")


class TableCell(NamedTuple):
    """`row` and `column` count from 0. A merged cell spans several `rows` or `columns`."""

    text: str
    row: int
    column: int
    rows: int = 1
    columns: int = 1
    is_header: bool = False


@dataclass(frozen=True)
class Element:
    """One part of a page. `box` is None if the model gives no positions."""

    kind: Kind
    text: str = ""
    box: Box | None = None
    level: int = 0
    """Of a heading or a list item, from 1."""
    marker: str = ""
    """A list item's number, such as "3.". Empty for a bullet."""
    language: str = ""
    cells: Sequence[TableCell] = ()
    image: str = ""
    """A figure's file name, which is a key of its page's `figures`."""

    @property
    def rows(self) -> list[list[str]]:
        """A table as a grid of texts. A merged cell has its text in its first place only."""
        height = max((cell.row + cell.rows for cell in self.cells), default=0)
        width = max((cell.column + cell.columns for cell in self.cells), default=0)
        grid = [[""] * width for _ in range(height)]
        for cell in self.cells:
            grid[cell.row][cell.column] = cell.text
        return grid

    @property
    def is_ragged(self) -> bool:
        """Whether a table's rows differ in length, so that cells may be in the wrong column."""
        return sum(cell.rows * cell.columns for cell in self.cells) < sum(map(len, self.rows))


def table(cells: Sequence[TableCell], box: Box | None = None) -> Element:
    """A table whose `text` has a line for each row, with tabs between the cells."""
    rows = Element("table", cells=cells).rows
    return Element("table", "\n".join(map("\t".join, rows)), box, cells=tuple(cells))


def list_item(text: str, box: Box | None, level: int, marker: str) -> Element:
    """A bullet or a number that the model left in the text takes the place of `marker`."""
    if printed := _MARKER.match(text):
        text, marker = text[printed.end() :], printed[1] or ""
    return Element("list_item", text, box, level, marker)
