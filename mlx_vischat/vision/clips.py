"""From a clip to the views that a tower encodes, within a budget of rows."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence

import numpy as np
from PIL.Image import Resampling

from mlx_vischat.media.image.decode import VisionImage
from mlx_vischat.media.image.geometry import Size, stretch
from mlx_vischat.media.video.clip import VisionVideo
from mlx_vischat.vision.soft_tokens import Timeline
from mlx_vischat.vision.tower import TokenLimits, Tower
from mlx_vischat.vision.video_formats import VideoFormat, largest_grid

DEFAULT_CLIP_ROWS = 16_384

_SHARE_OF_ROOM = 0.75  # The rest is for the question and the reply.
_STAMP_TOKENS = 24  # More than any family's stamp and markers take.
_LEAST_DECODED_SIDE = 1280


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
            frames.append(resize(frame))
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
        if across * down > max_rows:
            across, down = largest_grid(video.width, video.height, cell, max_rows)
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
        return views, Timeline(middles, duration, positions)


def join_frames(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """One view of six channels, three for each of a Qwen tower's two patch kernels."""
    return np.concatenate([first, second], axis=-1)


def time_positions(starts: Sequence[float], step: float, rate: int) -> tuple[int, ...]:
    """Each pair's M-RoPE time, at `rate` positions a second.

    Training counted in equal steps, whichever frame was nearest. Only times that are far from
    equal steps count as they are.
    """
    given, even = np.array(starts) - starts[0], np.arange(len(starts)) * step
    seconds = even if np.abs(given - even).max() <= step / 4 else given
    return tuple(np.floor(seconds * rate + 1e-6).astype(int).tolist())
