"""Level the lines of a scanned or photographed page, and whiten its paper.

A slope of two degrees is enough for a small model to splice lines, or to drop a table's column.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from math import ceil, sqrt

import numpy as np
from PIL import Image

from mlx_vischat.media.text_layer import Box

_SEARCH_PIXELS, _MOST_PIXELS = 2e6, 16e6
_LEAST_POINTS, _MOST_POINTS = 400, 12_000
_MOST_ANGLE = 20
_LEAST_DRIFT = 0.004  # How far some ink must move, in page widths, for levelling to be worth it.
# Lines of text: how much sharper they are at their own angle than at others, than lines across
# them, and at their foot than at their top.
_LEAST_PEAK, _SIDEWAYS, _LEAST_FOOT = 3, 2, 0.1
_PAPER_CELLS, _DARKEST_PAPER, _WHITE = 160, 80, 250
_GRAIN, _GLARE = 228, 293  # Of 255 for the paper around it. Between these is paper too.
_MOST_GLARE = 1e-4


@dataclass(frozen=True)
class Sheet:
    """A page as the model gets it. `unbleached` is the same in its own colours, for figures."""

    pixels: np.ndarray
    unbleached: np.ndarray
    to_page: np.ndarray = field(default_factory=partial(np.eye, 3))
    """A homography from fractions of the sheet to fractions of the page as it was given."""

    def on_page(self, box: Box) -> Box:
        points = _mapped(self.to_page, _corners(*box)).clip(0, 1)
        return Box(*points.min(axis=0).tolist(), *points.max(axis=0).tolist())

    def upside_down(self) -> Sheet:
        flip = np.array([[-1, 0, 1], [0, -1, 1], [0, 0, 1]])
        return Sheet(self.pixels[::-1, ::-1], self.unbleached[::-1, ::-1], self.to_page @ flip)


def straightened(pixels: np.ndarray) -> Sheet:
    """A picture with no clear lines of text stays as it is. Nothing with ink is cut off."""
    picture = Image.fromarray(pixels)
    area = picture.width * picture.height
    grey = np.asarray(picture.reduce(max(round(sqrt(area / _SEARCH_PIXELS)), 1)).convert("L"))
    size = np.array(grey.shape[::-1])
    stems = np.argwhere(stem_edges(grey))[:, ::-1] - size / 2
    bars = np.argwhere(stem_edges(grey.T)) - size / 2
    if (level := _levelling(stems, bars)) is None:
        return Sheet(pixels, pixels)
    # In the search's pixels, from the centre: the page's own size, and any ink that leaves it.
    half = size / 2 if abs(level[0, 0]) > abs(level[0, 1]) else size[::-1] / 2
    given = np.vstack([stems, bars])
    ink = _mapped(level, given)
    low, high = np.minimum(ink.min(axis=0) - 2, -half), np.maximum(ink.max(axis=0) + 2, half)
    picture = picture.reduce(ceil(sqrt(area / _MOST_PIXELS)))
    whitened = _whitened(picture)
    if np.abs(ink - given).max() < _LEAST_DRIFT * size[0]:
        return Sheet(np.asarray(whitened), pixels)
    to_page = _frame(np.full(2, 0.5), 1 / size) @ np.linalg.inv(level) @ _frame(low, high - low)
    width, height = ((high - low) * picture.width / size[0]).round().astype(int).tolist()
    terms = np.diag([*picture.size, 1]) @ to_page @ np.diag([1 / width, 1 / height, 1])

    def warped(source: Image.Image) -> np.ndarray:
        paper = np.median(np.asarray(source.reduce(8)), axis=(0, 1)).astype(int)
        method, data = Image.Transform.PERSPECTIVE, (terms / terms[2, 2]).ravel()[:8].tolist()
        return np.asarray(
            source.transform(
                (width, height), method, data, Image.Resampling.BICUBIC, fillcolor=tuple(paper)
            )
        )

    return Sheet(warped(whitened), warped(picture), to_page)


def stem_edges(grey: np.ndarray) -> np.ndarray:
    """Where brightness jumps along a row. Letters' stems give these, and level rules do not."""
    left, right = grey[:, :-2].astype(np.int16), grey[:, 2:].astype(np.int16)
    edges = np.zeros(grey.shape, bool)
    edges[:, 1:-1] = abs(left - right) > 16 + np.maximum(left, right) // 6
    return edges


def _levelling(stems: np.ndarray, bars: np.ndarray) -> np.ndarray | None:
    """The homography that makes the lines level, which may also turn the page off its side."""
    if min(len(stems), len(bars)) < _LEAST_POINTS:
        return None
    quarter = _turn(90)
    level, peak, sharpness, _ = _lines(stems)
    across, across_peak, across_sharpness, foot = _lines(_mapped(quarter, bars))
    # Text that is set in columns, as Japanese may be, has no foot.
    if across_sharpness > _SIDEWAYS * sharpness:
        level, peak = _turn(180 * (foot < 0)) @ across @ quarter, across_peak
        peak *= abs(foot) > _LEAST_FOOT
    return level if peak > _LEAST_PEAK else None


def _lines(points: np.ndarray) -> tuple[np.ndarray, float, float, float]:
    """The homography that gathers the points into the sharpest rows, and measures of those.

    A camera that is off to one side makes lines converge, so that is searched for with the angle.
    """
    rng = np.random.default_rng(0)
    points = rng.choice(points, min(len(points), _MOST_POINTS), replace=False)
    points = points + rng.random(points.shape)  # Or the pixels' own rows would be the sharpest.
    reach = max(float(np.abs(points).max()), 1)

    def homography(angle: float, convergence: float) -> np.ndarray:
        return np.array([[1, 0, 0], [0, 1, 0], [convergence / reach, 0, 1]]) @ _turn(angle)

    def steps(choice: tuple[float, float]) -> np.ndarray:
        rows = _mapped(homography(*choice), points)[:, 1]
        counts = np.bincount((rows - rows.min()).astype(int))
        return np.convolve(counts, [1, 1, 1, -1, -1, -1]) / len(points)

    def sharpness(choice: tuple[float, float]) -> float:
        return float(np.square(steps(choice)).sum())

    coarse = {(a / 2, 0.0): sharpness((a / 2, 0)) for a in range(-2 * _MOST_ANGLE, 2 * _MOST_ANGLE)}
    best = max(coarse, key=coarse.__getitem__)
    for step, count in ((0.5, 5), (0.2, 2), (0.05, 2)):
        near = np.arange(-count, count + 1) * step
        best = max(((best[0] + a, best[1] + c / 30) for a in near for c in near), key=sharpness)
    cubes = steps(best) ** 3
    peak = sharpness(best) / float(np.median([*coarse.values()]))
    return homography(*best), peak, sharpness(best), float(-cubes.sum() / np.abs(cubes).sum())


def _whitened(picture: Image.Image) -> Image.Image:
    """Without uneven light and grain, so that its empty tiles are equal and are encoded once."""
    cells = np.asarray(picture.reduce(ceil(max(picture.size) / _PAPER_CELLS)))
    if not _DARKEST_PAPER < np.median(cells, axis=(0, 1)).min() < _WHITE:
        return picture
    paper = np.asarray(_paper(cells).resize(picture.size, Image.Resampling.BILINEAR))
    scaled = np.asarray(picture) * np.uint16(255) // paper
    # Light text on tinted paper would vanish, and so would the print of a slip on a large desk.
    if np.count_nonzero(scaled > _GLARE) > _MOST_GLARE * scaled.size:
        return picture
    return Image.fromarray(np.where(scaled > _GRAIN, 255, scaled).astype(np.uint8))


def _paper(cells: np.ndarray) -> Image.Image:
    """The paper's colour as a quadratic surface: too stiff to follow a banner or figure."""
    y, x = np.indices(cells.shape[:2]).reshape(2, -1) / _PAPER_CELLS
    terms, colours = np.stack([x**0, x, y, x * x, x * y, y * y], axis=1), cells.reshape(-1, 3)
    brightness = colours.mean(axis=1)
    is_paper = brightness >= 0.8 * np.median(brightness)
    for _ in range(8):
        surface = terms @ np.linalg.lstsq(terms[is_paper], colours[is_paper], rcond=None)[0]
        is_paper = brightness >= 0.97 * surface.mean(axis=1)
    return Image.fromarray(surface.clip(_DARKEST_PAPER, 255).astype(np.uint8).reshape(cells.shape))


def _turn(degrees: float) -> np.ndarray:
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])


def _frame(origin: np.ndarray, scale: np.ndarray) -> np.ndarray:
    return np.array([[scale[0], 0, origin[0]], [0, scale[1], origin[1]], [0, 0, 1]])


def _corners(left: float, top: float, right: float, bottom: float) -> np.ndarray:
    return np.array([(left, top), (right, top), (right, bottom), (left, bottom)])


def _mapped(homography: np.ndarray, points: np.ndarray) -> np.ndarray:
    x, y = points.T
    u, v, w = (a * x + b * y + c for a, b, c in homography)
    return np.stack([u / w, v / w], axis=1)
