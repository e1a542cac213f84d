"""From a clip to the views that a tower encodes: which frames, at what size, and their times."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from PIL.Image import Resampling

from mlx_vischat.media.image.decode import VisionImage
from mlx_vischat.media.image.geometry import Grid, Size, stretch
from mlx_vischat.media.video.clip import (
    FrameSampling,
    VisionVideo,
    evenly,
    one_a_second,
    pairs_each_second,
    two_a_second,
)
from mlx_vischat.vision.soft_tokens import Timeline
from mlx_vischat.vision.tower import TokenLimits, Tower

DEFAULT_CLIP_ROWS = 16_384

_SHARE_OF_ROOM = 0.75  # The rest is for the question and the reply.
_STAMP_TOKENS = 24  # More than any family's stamp and markers take.
_SAME_SHAPE = 0.01
_LEAST_DECODED_SIDE = 1280

FrameGrid = Callable[[int, int, int, int], Grid]
"""Soft tokens across and down a frame, given its width, its height, the pixels along a token's
side, and the clip's number of frames."""


@dataclass(frozen=True)
class VideoFormat:
    """How a family was trained to see a clip."""

    sampling: FrameSampling
    grid: FrameGrid | None = None
    """None if a frame is one view of the tower's fixed size."""
    min_rows: int = 1
    """To fit a budget, views shrink down to this many rows. After that, frames are left out."""
    frames_a_view: int = 1
    positions_a_second: int | None = None
    """If set, time is told by M-RoPE positions. Otherwise a stamp is written before each view."""
    counts_views: bool = False
    """Whether those positions just count the views, however far apart they are."""


def largest_grid(width: int, height: int, cell: int, max_rows: int) -> Grid:
    """The largest grid of this shape within `max_rows`."""
    scale = math.sqrt(max_rows * cell**2 / (width * height))
    across, down = (min(max(int(scale * side / cell), 1), max_rows) for side in (width, height))
    return across, down


def _qwen_grid(
    width: int, height: int, cell: int, rows: tuple[int, int], frames: int = 1, counted: int = 1
) -> Grid:
    """Qwen's smart_resize: the nearest grid, if `counted` such grids total between `rows`.

    Otherwise the picture is scaled until `frames` frames together meet the broken limit.
    """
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


SMOLVLM = VideoFormat(FrameSampling(one_a_second, 64))
# For the families that were trained on stills alone.
STILLS = VideoFormat(FrameSampling(one_a_second, 32))
SIZED_STILLS = replace(STILLS, grid=partial(_each_within, (4, 256)), min_rows=64)
GEMMA4 = VideoFormat(FrameSampling(evenly, 32), _gemma4_grid, min_rows=70)
QWEN3 = VideoFormat(FrameSampling(two_a_second, 768), _qwen3_grid, min_rows=32, frames_a_view=2)
QWEN25 = VideoFormat(
    FrameSampling(pairs_each_second, 768),
    partial(_each_within, (4, 768)),
    min_rows=128,
    frames_a_view=2,
    positions_a_second=2,
)
_OMNI = replace(QWEN25, grid=partial(_each_within, (128, 768)))
QWEN2 = replace(_OMNI, counts_views=True)
QWEN25_OMNI = replace(_OMNI, positions_a_second=25)
QWEN3_OMNI = replace(_OMNI, positions_a_second=13)


class ClipSizing:
    """Samples, resizes and pairs frames for one tower. It uses no MLX."""

    def __init__(self, video_format: VideoFormat, tower: Tower, limits: TokenLimits) -> None:
        self._format, self._tower = video_format, tower
        self._max_view_rows = limits.most or sys.maxsize

    def prepare(
        self, video: VisionVideo, max_rows: int | None, room: int | None
    ) -> tuple[list[np.ndarray], Timeline]:
        """Views and their times. Only one frame at a time is held at full size."""
        form = self._format
        max_rows = max_rows or DEFAULT_CLIP_ROWS
        tokens = sys.maxsize if room is None else int(room * _SHARE_OF_ROOM)
        stamp = 0 if form.positions_a_second else _STAMP_TOKENS

        least = self._tower.count_rows(*self._resizer(video, 2, form.min_rows)[0])
        most_views = max(1, min(max_rows // least, tokens // (least + stamp)))
        plan = video.plan(form.sampling, most_views * form.frames_a_view)
        views = -(-len(plan.times) // form.frames_a_view)
        view_rows = max(1, min(max_rows // views, tokens // views - stamp))
        size, resize = self._resizer(video, len(plan.times), view_rows)

        times, frames = [], []
        for time, frame in video.take(plan, max(_LEAST_DECODED_SIDE, 2 * max(size))):
            times.append(time)
            frames.append(resize(_in_shape(frame, video.width / video.height)))
        return self._grouped(frames, times, plan.step, video.duration)

    def _resizer(
        self, video: VisionVideo, frames: int, max_rows: int
    ) -> tuple[Size, Callable[[VisionImage], np.ndarray]]:
        if self._format.grid is None:
            one_view = self._tower.sizing(TokenLimits(most=1))
            (size,) = one_view.view_sizes(video.width, video.height)
            return size, lambda frame: one_view.prepare(frame).views[0]
        cell, max_rows = self._tower.cell, min(max_rows, self._max_view_rows)
        across, down = self._format.grid(video.width, video.height, cell, frames)
        cells = max_rows  # Pixtral makes more rows than cells, so one try may not do.
        while cells and self._tower.count_rows(across * cell, down * cell) > max_rows:
            across, down = largest_grid(video.width, video.height, cell, cells)
            cells -= 1
        size = across * cell, down * cell
        return size, lambda frame: stretch(frame.pixels, size, Resampling.BICUBIC)

    def _grouped(
        self, frames: list[np.ndarray], times: list[float], step: float, duration: float
    ) -> tuple[list[np.ndarray], Timeline]:
        if self._format.frames_a_view == 1:
            return frames, Timeline(tuple(times), duration)
        if len(frames) % 2:
            frames, times = [*frames, frames[-1]], [*times, times[-1]]
        views = [join_frames(*pair) for pair in zip(frames[::2], frames[1::2], strict=True)]
        middles = tuple((a + b) / 2 for a, b in zip(times[::2], times[1::2], strict=True))
        rate = self._format.positions_a_second
        positions = time_positions(times[::2], 2 * step, rate) if rate else None
        positions = tuple(range(len(views))) if self._format.counts_views else positions
        return views, Timeline(middles, duration, positions)


def _in_shape(frame: VisionImage, aspect: float) -> VisionImage:
    """A frame of another shape than the clip's, as after a screen has turned, gets black bars."""
    across = max(0, round(frame.height * aspect) - frame.width) // 2
    down = max(0, round(frame.width / aspect) - frame.height) // 2
    if max(across / frame.width, down / frame.height) < _SAME_SHAPE:
        return frame
    return VisionImage(np.pad(frame.pixels, ((down, down), (across, across), (0, 0))))


def join_frames(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """One view of six channels, three for each of a Qwen tower's two patch kernels."""
    return np.concatenate([first, second], axis=-1)


def time_positions(starts: Sequence[float], step: float, rate: int) -> tuple[int, ...]:
    """Each pair's M-RoPE time, at `rate` positions a second.

    Training assumed evenly spaced frames, so nearly even times are snapped to multiples of `step`.
    """
    given, even = np.array(starts) - starts[0], np.arange(len(starts)) * step
    seconds = even if np.abs(given - even).max() <= step / 4 else given
    return tuple(np.floor(seconds * rate + 1e-6).astype(int).tolist())
