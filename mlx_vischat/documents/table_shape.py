"""Count a table's rows and columns from its ink, to notice those that a model left out."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mlx_vischat.documents.elements import Element
from mlx_vischat.documents.scan import stem_edges

_LEAST_RULE = 0.022  # Of the page's longer side. No letter's stem is as long.
_LEAST_GUTTER = 0.9  # Of a line's height. Words lie closer than that, and columns do not.
_LEAST_FILLED = 0.25  # The share of lines that have ink in a column.
_LONGEST_UNWRAPPED = 24


class TableShape(NamedTuple):
    lines: int
    columns: int

    def shortfall(self, table: Element) -> int:
        """How many rows and columns the table seems to lack. A hole in its grid counts too."""
        rows = [row for row in table.rows if any(row)]
        missing = max(self.columns - sum(map(any, zip(*rows, strict=True))), 0)
        # A long cell may take several lines.
        if all(len(cell.text) <= _LONGEST_UNWRAPPED for cell in table.cells):
            missing += max(self.lines - len(rows), 0)
        return missing + table.is_ragged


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
        return TableShape(0, 0)
    height = float(np.median([line.stop - line.start for line in lines]))
    filled = np.zeros(ink.shape[1])
    for line in lines:
        for cell in _runs(ink[line].any(axis=0), _LEAST_GUTTER * height):
            filled[cell] += 1
    columns = _runs(filled > max(_LEAST_FILLED * len(lines), 1), height / 2)
    columns = [column for column in columns if column.stop - column.start > height / 2]
    counts = sorted(len(_lines(ink[:, column])) for column in columns)
    return TableShape(counts[len(counts) // 2] if counts else 0, len(columns))


def _lines(ink: np.ndarray) -> list[slice]:
    """Without specks, accents and the crumbs of a rule."""
    runs = _runs(ink.sum(axis=1) > 2, 1)
    tallest = np.percentile([run.stop - run.start for run in runs], 75) if runs else 0
    return [run for run in runs if run.stop - run.start > tallest / 2]


def _runs(marks: np.ndarray, widest_gap: float) -> list[slice]:
    places = np.flatnonzero(marks)
    groups = np.split(places, np.flatnonzero(np.diff(places) > widest_gap + 1) + 1)
    return [slice(group[0], group[-1] + 1) for group in groups if len(group)]
