"""Notice from a page's ink what a model left out: lines of text, or a table's rows and columns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlx_vischat.documents.elements import Element
from mlx_vischat.documents.scan import stem_edges

_BOX_SLACK = np.array([-0.01, -0.004, 0.01, 0.004])
_STRIPS, _LEAST_DENSITY = 8, 0.08
_LINE_HEIGHTS = (0.003, 0.025)  # Of the page's longer side.
_LEAST_UNREAD = 0.02  # Of the page's text. A full page has this much in about one line.
_LEAST_RULE = 0.022  # Of the page's longer side. No letter's stem is as long.
_LEAST_GUTTER = 0.9  # Of a line's height. Words lie closer than that, and columns do not.
_LEAST_FILLED = 0.25  # The share of lines that have ink in a column.
_LEAST_PITCH = 0.85  # Of the usual one between rows. The lines of one cell lie closer.
_LONGEST_UNWRAPPED = 24


def unread_part(pixels: np.ndarray, elements: Sequence[Element]) -> np.ndarray | None:
    """The level page with the elements painted out, if that leaves lines of text."""
    if not elements or not all(element.box for element in elements):
        return None
    rest, paper = pixels.copy(), np.median(pixels[::8, ::8], axis=(0, 1))
    for box in filter(None, (element.box for element in elements)):
        corners = (box + _BOX_SLACK).clip(0, 1) * (pixels.shape[1::-1] * 2)
        left, top, right, bottom = corners.round().astype(int)
        rest[top:bottom, left:right] = paper
    return rest if _text_ink(rest) > _LEAST_UNREAD * _text_ink(pixels) else None


def _text_ink(pixels: np.ndarray) -> int:
    """Stems that lie close together in bands as high as a line, unlike a desk or a page's edge."""
    lowest, highest = np.multiply(_LINE_HEIGHTS, max(pixels.shape))
    return sum(
        int(strip[band].sum())
        for strip in np.array_split(stem_edges(pixels[..., 1]), _STRIPS, axis=1)
        for band in _runs(strip.sum(axis=1) > _LEAST_DENSITY * strip.shape[1], 0)
        if lowest < band.stop - band.start < highest
    )


class TableShape(NamedTuple):
    rows: int
    columns: int

    def shortfall(self, table: Element) -> int:
        """How many rows and columns the table seems to lack. A hole in its grid counts too."""
        rows = [row for row in table.rows if any(row)]
        missing = max(self.columns - sum(map(any, zip(*rows, strict=True))), 0)
        # A long cell may take several lines.
        if all(len(cell.text) <= _LONGEST_UNWRAPPED for cell in table.cells):
            missing += max(self.rows - len(rows), 0)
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
    # The first column's title may lie between two rows of titles, and would join them.
    tops = [line.start for line in _lines(ink[:, columns[0].stop :])] if columns else []
    if len(tops) < 2:
        return TableShape(len(tops), len(columns))
    pitches = np.diff(tops)
    return TableShape(1 + int((pitches > _LEAST_PITCH * np.median(pitches)).sum()), len(columns))


def _lines(ink: np.ndarray) -> list[slice]:
    """Without specks, accents and the crumbs of a rule."""
    runs = _runs(ink.sum(axis=1) > 2, 1)
    tallest = np.percentile([run.stop - run.start for run in runs], 75) if runs else 0
    return [run for run in runs if run.stop - run.start > tallest / 2]


def _runs(marks: np.ndarray, widest_gap: float) -> list[slice]:
    places = np.flatnonzero(marks)
    groups = np.split(places, np.flatnonzero(np.diff(places) > widest_gap + 1) + 1)
    return [slice(group[0], group[-1] + 1) for group in groups if len(group)]
