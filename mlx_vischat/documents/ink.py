"""Hold a reading to the page's ink: move its boxes onto it, and find the lines that it skipped."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from mlx_vischat.documents.elements import Element
from mlx_vischat.documents.scan import stem_edges
from mlx_vischat.media.text_layer import Box

_MOVES = list(product(np.arange(-25, 11) / 100, np.arange(-20, 21) / 400))  # scale, shift
_LEAST_BOXES, _LEAST_GAIN = 3, 1.05
_BOX_SLACK = 0.005
_STRIPS, _LEAST_DENSITY = 8, 0.08
_LINE_HEIGHTS = (0.003, 0.025)  # Of the page's longer side.
_LEAST_UNREAD = 0.02  # Of the page's text. A full page has this much in about one line.
_BLOCK_MARGIN = 0.04


def fitted_to_ink(pixels: np.ndarray, elements: list[Element]) -> list[Element]:
    """Scale and shift all the boxes together, if they then hold much more of the ink.

    Where a page's margins are wide, the model places its boxes as if they were the usual ones.
    """
    boxes = np.array([element.box for element in elements if element.box])
    if len(boxes) < _LEAST_BOXES:
        return elements
    edges = np.pad(stem_edges(pixels[..., 1]), ((1, 0), (1, 0)))
    sums = edges.cumsum(0, np.int32).cumsum(1, np.int32)

    def moved(change: np.ndarray) -> np.ndarray:
        scale, shift = np.tile(change.reshape(2, 2), 2)
        return np.clip(boxes + (boxes - 0.5) * scale + shift, 0, 1)

    def held(change: np.ndarray) -> float:
        """Larger boxes hold more by chance, so they pay for their area."""
        left, top, right, bottom = in_pixels(moved(change), pixels).T
        ink = sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]
        return float(ink.sum() / np.prod(1 + change[:2]) ** 0.25)

    best = np.zeros(4)
    if (enough := _LEAST_GAIN * held(best)) >= sums[-1, -1]:
        return elements
    for axis in (0, 1, 0, 1):
        choices = np.tile(best, (len(_MOVES), 1))
        choices[:, axis::2] = _MOVES
        best = max(choices, key=held)
    if held(best) <= enough:
        return elements
    fitted = iter(moved(best).tolist())
    return [replace(one, box=one.box and Box(*next(fitted))) for one in elements]


def unread_blocks(pixels: np.ndarray, elements: Sequence[Element]) -> tuple[np.ndarray, list[Box]]:
    """The level page with the elements painted out, and the blocks of it that still hold text."""
    boxes = [element.box for element in elements if element.box]
    if not boxes:
        return pixels, []
    rest, paper = pixels.copy(), np.median(pixels[::8, ::8], axis=(0, 1))
    for box in boxes:
        left, top, right, bottom = in_pixels(np.clip(box.grown(_BOX_SLACK), 0, 1), pixels)
        rest[top:bottom, left:right] = paper
    ink, least, blocks = _text_ink(rest), _LEAST_UNREAD * _text_ink(pixels).sum(), []
    for rows in runs(ink.sum(axis=1), _BLOCK_MARGIN * len(ink)):
        if ink[rows].sum() > least:
            left, right = np.flatnonzero(ink[rows].any(axis=0))[[0, -1]] / ink.shape[1]
            block = Box(left, rows.start / len(ink), right, rows.stop / len(ink))
            blocks.append(block.grown(_BLOCK_MARGIN))
    return rest, blocks


def _text_ink(pixels: np.ndarray) -> np.ndarray:
    """The stems that crowd into lines, as those of a desk or a page's edge do not."""
    lowest, highest = np.multiply(_LINE_HEIGHTS, max(pixels.shape))
    ink = stem_edges(pixels[..., 1])
    for strip in np.array_split(ink, _STRIPS, axis=1):
        is_text = np.zeros(len(ink), bool)
        for line in runs(strip.sum(axis=1) > _LEAST_DENSITY * strip.shape[1], 0):
            is_text[line] = lowest < line.stop - line.start < highest
        strip[~is_text] = False
    return ink


def in_pixels(boxes: Box | np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """One box or many, from fractions of the picture to whole pixels."""
    height, width, _ = pixels.shape
    return np.asarray(np.multiply(boxes, (width, height) * 2).round(), int)


def runs(marks: np.ndarray, widest_gap: float) -> list[slice]:
    """The stretches that are not zero. Those that lie close together count as one."""
    places = np.flatnonzero(marks)
    groups = np.split(places, np.flatnonzero(np.diff(places) > widest_gap + 1) + 1)
    return [slice(group[0], group[-1] + 1) for group in groups if len(group)]
