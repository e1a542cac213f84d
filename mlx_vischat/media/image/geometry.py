"""The ways in which a picture becomes the views that a tower encodes."""

import math
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from PIL import Image
from PIL.Image import Resampling

from mlx_vischat.media.image.decode import VisionImage

Size = tuple[int, int]  # width, height
Colour = tuple[int, int, int]
BLACK = (0, 0, 0)

_BAND_PIXELS = 1 << 21


def stretch(pixels: np.ndarray, size: Size, method: Image.Resampling) -> np.ndarray:
    """Resize to exactly `size`.

    Pillow may run the vertical pass first, which rounds differently, so each pass is its own
    call. The horizontal one goes band by band and never copies a large picture whole.
    """
    width, height = size
    source_height, source_width = pixels.shape[:2]
    if width != source_width:
        resized = np.empty((source_height, width, 3), np.uint8)
        step = max(1, _BAND_PIXELS // max(source_width, width))
        for top in range(0, source_height, step):
            band = Image.fromarray(pixels[top : top + step])
            resized[top : top + step] = np.asarray(band.resize((width, band.height), method))
        pixels = resized
    if height != source_height:
        pixels = np.asarray(Image.fromarray(pixels).resize(size, method))
    return pixels


def letterbox(
    pixels: np.ndarray, size: Size, method: Image.Resampling, background: Colour = BLACK
) -> np.ndarray:
    """Fit inside `size` with the shape kept, centred on the background."""
    width, height = size
    # float32, as its rounding decides whether the content gains a pixel.
    source_height, source_width = (np.float32(side) for side in pixels.shape[:2])
    scale = min(np.float32(width) / source_width, np.float32(height) / source_height)
    inner_width = min(math.ceil(source_width * scale), width)
    inner_height = min(math.ceil(source_height * scale), height)
    left, top = (width - inner_width) // 2, (height - inner_height) // 2
    canvas = np.full((height, width, 3), background, np.uint8)
    content = stretch(pixels, (inner_width, inner_height), method)
    canvas[top : top + inner_height, left : left + inner_width] = content
    return canvas


Grid = tuple[int, int]  # columns, rows

NO_TILES = (0, 0)
# How far a grid chosen under a limit may distort the picture, if any grid distorts it less.
_TOLERATED_STRETCH = 1.5
_PAGE_SHAPE = math.sqrt(2)


@dataclass(frozen=True, eq=False)
class PreparedImage:
    """uint8 [height, width, 3] views in prompt order: tiles row by row, then the overview."""

    views: tuple[np.ndarray, ...]
    tile_grid: Grid = NO_TILES


@dataclass(frozen=True)
class FixedSquare:
    """One square view, with the picture letterboxed."""

    side: int
    method: Resampling = Resampling.BILINEAR
    background: Colour = BLACK

    def view_sizes(self, width: int, height: int) -> list[Size]:
        return [(self.side, self.side)]

    def page_side(self) -> int:
        """The longer side of the largest page whose detail is kept."""
        return self.side

    def prepare(self, image: VisionImage) -> PreparedImage:
        view = letterbox(image.pixels, (self.side, self.side), self.method, self.background)
        return PreparedImage((view,))


@dataclass(frozen=True)
class DynamicSize:
    """One view near the picture's own size. A token is `multiple` by `multiple` pixels."""

    multiple: int
    min_tokens: float  # A file's limits are in pixels, which need not make whole tokens.
    max_tokens: float
    ties_to_even: bool = False
    pads: bool = False
    """Whether the picture is letterboxed into its view, instead of stretched."""

    def view_sizes(self, width: int, height: int) -> list[Size]:
        # float32 throughout: llama.cpp's rounding errors decide sizes at the boundaries.
        sides = np.array([width, height], np.float32)
        area, multiple = sides[0] * sides[1], np.float32(self.multiple)
        min_tokens = min(self.min_tokens, self.max_tokens)
        cells = self._grid_before_limits(sides)
        tokens = int(cells[0]) * int(cells[1])
        if tokens > self.max_tokens:
            shrink = np.sqrt(area / np.float32(self.max_tokens * self.multiple**2))
            cells = np.maximum(1, np.floor(sides / shrink / multiple))
        elif tokens < min_tokens:
            grow = np.sqrt(np.float32(min_tokens * self.multiple**2) / area)
            cells = np.ceil(sides * grow / multiple)
        return [(int(cells[0]) * self.multiple, int(cells[1]) * self.multiple)]

    def page_side(self) -> int:
        return math.ceil(self.multiple * math.sqrt(self.max_tokens * _PAGE_SHAPE))

    def prepare(self, image: VisionImage) -> PreparedImage:
        (size,) = self.view_sizes(image.width, image.height)
        fit = letterbox if self.pads else stretch
        return PreparedImage((fit(image.pixels, size, Resampling.BICUBIC),))

    def _grid_before_limits(self, sides: np.ndarray) -> np.ndarray:
        if self.ties_to_even:
            return np.maximum(1, np.rint(sides / np.float32(self.multiple)))
        return np.array(_nearest_grid(int(sides[0]), int(sides[1]), self.multiple))


@dataclass(frozen=True, kw_only=True)
class LongestEdge(DynamicSize):
    """A picture longer than `long_side` shrinks to it. Its sides then round up to whole tokens."""

    long_side: int
    floors: bool = False
    """Whether the shrunk sides are first cut down to whole pixels."""

    def view_sizes(self, width: int, height: int) -> list[Size]:
        if self.floors and (ratio := max(width, height) / self.long_side) > 1:
            width, height = (max(1, math.floor(side / ratio)) for side in (width, height))
        return super().view_sizes(width, height)

    def page_side(self) -> int:
        limited = self.max_tokens < math.inf
        return min(self.long_side, super().page_side()) if limited else self.long_side

    def _grid_before_limits(self, sides: np.ndarray) -> np.ndarray:
        scale = min(np.float32(self.long_side) / sides.max(), np.float32(1))
        return np.ceil(sides * scale / np.float32(self.multiple))


@dataclass(frozen=True)
class Tiles:
    """Square tiles and an overview. Older files have no `long_side` and keep the picture's scale.

    `max_views` counts the overview, which is always kept.
    """

    side: int
    long_side: int | None
    max_views: int | None = None

    def view_sizes(self, width: int, height: int) -> list[Size]:
        columns, rows = self._grid(width, height)
        return [(self.side, self.side)] * (columns * rows + 1)

    def page_side(self) -> int:
        return self.long_side or 4 * self.side

    def prepare(self, image: VisionImage) -> PreparedImage:
        side, pixels = self.side, image.pixels
        columns, rows = grid = self._grid(image.width, image.height)
        method = Resampling.LANCZOS if self.long_side else Resampling.BICUBIC
        if grid == NO_TILES:
            return PreparedImage((stretch(pixels, (side, side), method),))
        canvas_size = (columns * side, rows * side)
        if self.long_side:
            if grid == self._natural_grid(image.width, image.height):
                scaled = _scale_long_side(image.width, image.height, self.long_side)
                pixels = stretch(pixels, scaled, method)
            canvas = stretch(pixels, canvas_size, method)
            overview = stretch(canvas, (side, side), method)
        else:
            canvas = letterbox(pixels, canvas_size, method)
            overview = stretch(pixels, (side, side), method)
        tiles = [
            canvas[top : top + side, left : left + side]
            for top in range(0, rows * side, side)
            for left in range(0, columns * side, side)
        ]
        return PreparedImage((*tiles, overview), grid)

    def _natural_grid(self, width: int, height: int) -> Grid:
        if not self.long_side:
            return _nearest_grid(width, height, self.side)
        width, height = _scale_long_side(width, height, self.long_side)
        return math.ceil(width / self.side), math.ceil(height / self.side)

    def _grid(self, width: int, height: int) -> Grid:
        columns, rows = self._natural_grid(width, height)
        if self.max_views is None or columns * rows < self.max_views:
            return columns, rows
        distortions = {
            (across, down): max(across * height / (down * width), down * width / (across * height))
            for across in range(1, columns + 1)
            for down in range(1, min(rows, (self.max_views - 1) // across) + 1)
        }
        if not distortions:
            return NO_TILES
        tolerated = max(_TOLERATED_STRETCH, min(distortions.values()))
        return max(
            (grid for grid, distortion in distortions.items() if distortion <= tolerated),
            key=lambda grid: (grid[0] * grid[1], -distortions[grid], grid[0]),
        )


Sizing: TypeAlias = FixedSquare | DynamicSize | Tiles


def _nearest_grid(width: int, height: int, cell: int) -> Grid:
    """Whole cells on each side, at least one, with ties rounded up."""
    return max(1, (2 * width + cell) // (2 * cell)), max(1, (2 * height + cell) // (2 * cell))


def _scale_long_side(width: int, height: int, long_side: int) -> Size:
    ratio = width / height
    short = int(long_side / ratio) if width >= height else int(long_side * ratio)
    # llama.cpp fails on a strip whose short side comes to 0.
    short = max(2, short + short % 2)
    return (long_side, short) if width >= height else (short, long_side)
