"""How each family was trained to see a clip: which frames, at what size, and how time is told."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from mlx_vischat.media.image.geometry import Grid
from mlx_vischat.media.video.clip import (
    Sampling,
    evenly,
    one_a_second,
    pairs_each_second,
    two_a_second,
)

FrameGrid = Callable[[int, int, int, int], Grid]
"""Soft tokens across and down a frame, given its width, its height, the pixels along a token's
side, and the clip's number of frames."""


@dataclass(frozen=True)
class VideoFormat:
    sampling: Sampling
    grid: FrameGrid | None = None
    """None if a frame is one view of the tower's fixed size."""
    min_rows: int = 1
    """To fit a budget, views shrink down to this many rows. After that, frames are left out."""
    frames_a_view: int = 1
    positions_a_second: int | None = None
    """If set, time is told by M-RoPE positions. Otherwise a stamp is written before each view."""


def largest_grid(width: int, height: int, cell: int, max_rows: int) -> Grid:
    """The largest grid of this shape within `max_rows`."""
    scale = math.sqrt(max_rows * cell**2 / (width * height))
    across, down = (min(max(int(scale * side / cell), 1), max_rows) for side in (width, height))
    return across, down


def _qwen_grid(
    width: int, height: int, cell: int, rows: tuple[int, int], frames: int = 1, counted: int = 1
) -> Grid:
    """The nearest grid, unless `counted` of them fall outside `rows`; `frames` then share it."""
    across, down = round(width / cell), round(height / cell)
    pixels, (least, most) = frames * height * width, rows
    if counted * across * down > most:
        shrink = math.sqrt(pixels / (most * cell**2))
        across, down = (math.floor(side / shrink / cell) for side in (width, height))
    elif counted * across * down < least:
        grow = math.sqrt(least * cell**2 / pixels)
        across, down = (math.ceil(side * grow / cell) for side in (width, height))
    return max(1, across), max(1, down)


def _each_within(rows: tuple[int, int], width: int, height: int, cell: int, frames: int) -> Grid:
    return _qwen_grid(width, height, cell, rows)


def _qwen3_grid(width: int, height: int, cell: int, frames: int) -> Grid:
    """All frames share one budget of pixels."""
    if min(width, height) < cell:
        scale = cell / min(width, height)
        width, height = int(width * scale), int(height * scale)
    rows = (4096 // cell**2, 25_165_824 // cell**2)
    return _qwen_grid(width, height, cell, rows, frames, max(2, 2 * round(frames / 2)))


def _gemma4_grid(width: int, height: int, cell: int, frames: int) -> Grid:
    return largest_grid(width, height, cell, 70)


SMOLVLM = VideoFormat(Sampling(one_a_second, 64))
GEMMA3 = VideoFormat(Sampling(one_a_second, 32))  # It was trained on stills alone.
GEMMA4 = VideoFormat(Sampling(evenly, 32), _gemma4_grid, min_rows=70)
QWEN3 = VideoFormat(Sampling(two_a_second, 768), _qwen3_grid, min_rows=32, frames_a_view=2)
QWEN25 = VideoFormat(
    Sampling(pairs_each_second, 768),
    partial(_each_within, (4, 768)),
    min_rows=128,
    frames_a_view=2,
    positions_a_second=2,
)
_OMNI = replace(QWEN25, grid=partial(_each_within, (128, 768)))
QWEN25_OMNI = replace(_OMNI, positions_a_second=25)
QWEN3_OMNI = replace(_OMNI, positions_a_second=13)
