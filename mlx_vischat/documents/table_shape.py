"""A table's rows and columns as its ink has them, to notice and mend what a model made of it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from mlx_vischat.documents.elements import Element, TableCell, table
from mlx_vischat.documents.ink import runs
from mlx_vischat.documents.scan import stem_edges

_LEAST_RULE = 0.022  # Of the page's longer side. No letter's stem is as long.
_LEAST_GUTTER = 0.9  # Of a line's height. Words lie closer than that, and columns do not.
_LEAST_FILLED = 0.25  # The share of lines that have ink in a column.
_LEAST_PITCH = 0.85  # Of the usual one between rows. The lines of one cell lie closer.
_LONGEST_UNWRAPPED = 24


@dataclass(frozen=True)
class TableShape:
    """Its slices are stretches of ink from left to right, in pixels."""

    rows: Sequence[Sequence[slice]] = ()
    """Without the first column, whose title may lie between two rows."""
    columns: Sequence[slice] = ()
    width: int = 0
    line_height: float = 0

    def shortfall(self, read: Element) -> int:
        """How many rows and columns the table seems to lack. A hole in its grid counts too."""
        rows = [row for row in read.rows if any(row)]
        missing = max(len(self.columns) - sum(map(any, zip(*rows, strict=True))), 0)
        # A long cell may take several lines.
        if all(len(cell.text) <= _LONGEST_UNWRAPPED for cell in read.cells):
            missing += max(len(self.rows) - len(rows), 0)
        return missing + read.is_ragged

    def with_group_titles(self, read: Element) -> Element:
        """Give titles that span columns their own row again, if the model joined two rows.

        It often writes "North Cost" and "Year" where "North" stands over "Cost" and "Year".
        """
        head, *body = read.rows
        size = (len(self.rows), len(self.columns))
        if not body or size != (len(body) + 2, len(head)) or not all(head[1:]):
            return read
        groups, titles = self.rows[:2]
        is_plain = all(cell.rows * cell.columns == 1 for cell in read.cells if not cell.row)
        if not (is_plain and len(titles) == len(head) - 1 and (spans := self._spans(groups))):
            return read
        letters = sum(len(text) for row in body for text in row[1:])
        per_pixel = letters / max(sum(_length(cell) for row in self.rows[2:] for cell in row), 1)
        excess = [
            len(text) - _length(ink) * per_pixel for text, ink in zip(head[1:], titles, strict=True)
        ]
        cells = [TableCell(head[0], 0, 0, 2, is_header=True)]
        for group, span in zip(groups, spans, strict=True):
            joined = max(span, key=lambda column: excess[column - 1])
            text, spaces = head[joined], [gap.start() for gap in re.finditer(" ", head[joined])]
            if not spaces or excess[joined - 1] < _length(group) * per_pixel / 2:
                return read  # The model left that title out.
            share = _length(group) / (_length(group) + _length(titles[joined - 1]))
            cut = spaces[np.abs(np.subtract(spaces, share * (len(text) - 1))).argmin()]
            cells.append(TableCell(text[:cut], 0, span.start, 1, len(span), True))
            head[joined] = text[cut + 1 :]
        cells += (TableCell(text, 1, n, is_header=True) for n, text in enumerate(head) if n)
        cells += (cell._replace(row=cell.row + 1) for cell in read.cells if cell.row)
        return table(cells, read.box)

    def _spans(self, groups: Sequence[slice]) -> list[range]:
        """The columns under each title. Empty unless the titles are centred over them all."""
        columns = [*self.columns, slice(self.width, self.width)]
        if not 0 < len(groups) < len(self.columns) - 1:
            return []
        cuts, first = [], 1
        for number, group in enumerate(groups, 1):
            most = len(self.columns) - len(groups) + number
            ends = np.arange(most if number == len(groups) else first + 1, most + 1)
            # A cell's border may lie anywhere in a gutter. These are all twice the centre.
            low = columns[first - 1].stop + np.array([columns[end - 1].stop for end in ends])
            high = columns[first].start + np.array([columns[end].start for end in ends])
            misses = abs(group.start + group.stop - (low + high) / 2)
            best = misses.argmin()
            if misses[best] > (high - low)[best] / 2 + 2 * self.line_height:
                return []
            cuts.append(range(first, ends[best]))
            first = int(ends[best])
        return cuts


def printed_shape(grey: np.ndarray, page_side: int) -> TableShape:
    """Of a level table. Where it errs, it should count too few."""
    ink = stem_edges(grey)
    near = ink | np.roll(ink, 1, axis=1) | np.roll(ink, -1, axis=1)
    length = max(round(_LEAST_RULE * page_side), 1)
    sums = near.cumsum(axis=0)
    # A rule has gaps where others cross it, and on a scan it wavers.
    rules = (sums[length:] - sums[:-length] > 0.9 * length).any(axis=0)
    ink[:, rules | np.roll(rules, 2) | np.roll(rules, -2)] = False
    if not (lines := _lines(ink)):
        return TableShape()
    height = float(np.median([*map(_length, lines)]))

    def cells(line: slice) -> list[slice]:
        found = runs(ink[line].sum(axis=0), _LEAST_GUTTER * height)
        return [cell for cell in found if _length(cell) > height / 4]

    filled = np.zeros(ink.shape[1])
    for cell in (cell for line in lines for cell in cells(line)):
        filled[cell] += 1
    columns = runs(filled > max(_LEAST_FILLED * len(lines), 1), height / 2)
    if not (columns := [column for column in columns if _length(column) > height / 2]):
        return TableShape()
    # What reaches beyond the first column's usual width belongs to it too.
    edges = (cell.stop for line in lines for cell in cells(line) if cell.start < columns[0].stop)
    ink[:, : min(max(edges), columns[1].start) if columns[1:] else None] = False
    lines = _lines(ink)
    pitches = np.diff([line.start for line in lines])
    starts_row = [True, *(pitches > _LEAST_PITCH * np.median(pitches) if lines[1:] else ())]
    rows = [cells(line) for line in compress(lines, starts_row)]
    return TableShape(rows, columns, ink.shape[1], height)


def _lines(ink: np.ndarray) -> list[slice]:
    """Without specks, accents and the crumbs of a rule."""
    found = runs(ink.sum(axis=1) > 2, 1)
    tallest = np.percentile([*map(_length, found)], 75) if found else 0
    return [line for line in found if _length(line) > tallest / 2]


def _length(stretch: slice) -> int:
    return int(stretch.stop - stretch.start)
