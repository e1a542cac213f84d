"""Clips: frames with their times, given by hand or sampled from a file."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from mlx_vischat.errors import ImageError, InvalidInputError, require_count, require_type
from mlx_vischat.media.files import (
    FileSource,
    MediaFile,
    container_of,
    is_file_source,
    is_number,
    is_playlist,
    require_seconds,
    time_span,
)
from mlx_vischat.media.image.decode import ImageSource, VisionImage, load_image_rgb, preview_png
from mlx_vischat.media.image.formats import is_picture
from mlx_vischat.media.sound import Audio, AudioFile
from mlx_vischat.media.video.animation import AnimationReader
from mlx_vischat.media.video.containers import ContainerReader

Picker = Callable[[int, float, int], np.ndarray]
"""Frame indices, given a clip's number of frames, its frame rate and the most to take."""


@dataclass(frozen=True)
class FrameSampling:
    """A family's way to choose frames, and how many it takes unless told otherwise."""

    pick: Picker
    max_frames: int


def two_a_second(total: int, rate: float, most: int) -> np.ndarray:
    """Qwen3-VL: at least four, from the first frame to the last."""
    count = min(max(_whole(total / rate * 2), 4), most, total)
    return np.linspace(0, total - 1, count).round().astype(int)


def pairs_each_second(total: int, rate: float, most: int) -> np.ndarray:
    """Qwen2.5-VL and Omni: two a second, at least four, and an even number."""
    count = min(max(_whole(total / rate * 2), 4), most, total)
    return evenly(total, rate, count - count % 2 or 1)


def evenly(total: int, rate: float, most: int) -> np.ndarray:
    """Gemma 4: the first frame of each of so many equal parts, whatever the clip's length."""
    count = min(most, total)
    return np.arange(count) * total // count


def one_a_second(total: int, rate: float, most: int) -> np.ndarray:
    """SmolVLM2: from the first frame to the last, but for a second at each end of a long clip."""
    duration = total / rate
    first, last = 0, total - 1
    if duration - 2 > most:
        first, last = int(rate), min(int(total - rate), last)
    return np.unique(np.linspace(first, last, min(max(round(duration), 1), most), dtype=int))


def _each_screen(lengths: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` frames, evenly in time, but with no more than one sample spent on any frame.

    A screen recorder writes a frame only on a change, and may then leave it on show for minutes.
    """
    if count >= len(lengths):
        return np.arange(len(lengths))
    # The longest frames get a sample each, and the others share the rest at equal steps.
    longest = np.sort(lengths)[::-1]
    steps = (lengths.sum() - np.cumsum(longest) + longest)[:count] / np.arange(count, 0, -1)
    step = steps[np.argmax(longest[:count] <= steps)]
    ends = np.cumsum(np.minimum(lengths, step))
    return np.unique(np.searchsorted(ends, (np.arange(count) + 1e-6) * step))


def _whole(value: float) -> int:
    """Round down, allowing for floating-point error."""
    return math.floor(value + 1e-9)


MAX_FRAMES = 768
"""The most that a given `fps` takes from a file, unless `max_frames` says otherwise."""

_DEFAULT_SAMPLING = FrameSampling(two_a_second, 64)
_BURST_FPS = 30  # A clip with a low mean frame rate may still have passages at this one.
_UNEVEN = 2.5  # A rate is variable if one frame lasts this many times as long as another.
_MAX_KEPT_PIXELS = 350_000_000  # `frames` holds about 1 GB at most.


@dataclass(frozen=True)
class FramePlan:
    """The times at which frames are taken, and the seconds that each one stands for."""

    times: tuple[float, ...]
    step: float


class VisionVideo:
    """A clip as pictures and their times. A model sees every one of these frames.

    `frames` holds anything that `load_image_rgb` takes, and `times` their seconds from the clip's
    start, in order. `duration` is the whole clip's length, if known; SmolVLM2 is told it.
    `sound` starts with the first frame, and goes to a model that can hear.
    Raises InvalidInputError if the two do not match, and ImageError for a bad frame.
    """

    cache_key: Hashable = None
    file: MediaFile | None = None
    has_sound = False
    """Whether there is a track, even one that is left out."""

    def __init__(
        self,
        frames: Iterable[ImageSource],
        times: Iterable[float],
        duration: float | None = None,
        sound: Audio | None = None,
    ) -> None:
        if is_file_source(frames) or not all(isinstance(x, Iterable) for x in (frames, times)):
            raise InvalidInputError(
                "VisionVideo takes a list of pictures and a list of their seconds. "
                "For a file, use load_video."
            )
        pictures = tuple(map(load_image_rgb, frames))
        seconds = tuple(require_seconds("A frame's time", time) for time in times)
        if not pictures or len(pictures) != len(seconds):
            raise InvalidInputError(
                f"VisionVideo got {len(pictures)} frames and {len(seconds)} times. "
                "Give at least one frame, and a time for each."
            )
        if any(later < earlier for earlier, later in pairwise(seconds)):
            raise InvalidInputError("times goes backwards. Give the frames in their order.")
        self._timed_frames = tuple(zip(seconds, pictures, strict=True))
        if sound is not None:
            require_type("sound", sound, Audio)
        self.sound, self.has_sound = sound, sound is not None
        self.width, self.height = pictures[0].width, pictures[0].height
        self.duration = seconds[-1] if duration is None else require_seconds("duration", duration)

    @property
    def frames(self) -> tuple[VisionImage, ...]:
        """The pictures, in order."""
        return tuple(picture for _, picture in self._timed_frames)

    @property
    def times(self) -> tuple[float, ...]:
        """Each frame's time, in seconds."""
        return tuple(time for time, _ in self._timed_frames)

    def __len__(self) -> int:
        return len(self._timed_frames)

    def __repr__(self) -> str:
        return f"VisionVideo({len(self)} frames, {self.width}x{self.height}, {self.duration:g} s)"

    def _repr_png_(self) -> bytes:
        return preview_png(self.frames)

    def plan(self, sampling: FrameSampling, most: int) -> FramePlan:
        """The frames for a model that samples in this way and has room for `most`."""
        times = self.times
        return FramePlan(times, (times[-1] - times[0]) / max(1, len(times) - 1))

    def take(
        self, plan: FramePlan, long_side: int | None = None
    ) -> Iterator[tuple[float, VisionImage]]:
        """The plan's frames with their times. They need be no larger than `long_side`."""
        return iter(self._timed_frames)


class VideoFile(VisionVideo):
    """A clip that stays in its file until a model, or `frames` or `times`, asks for its frames."""

    def __init__(
        self,
        reader: ContainerReader | AnimationReader,
        fps: float | None,
        max_frames: int | None,
        start: float,
        end: float,
        sound: bool,
    ) -> None:
        self._reader, self._fps, self._max_frames, self._start = reader, fps, max_frames, start
        self.width, self.height = reader.width, reader.height
        self.duration = min(end, reader.duration)
        self.file, self.has_sound, self.sound = reader.file, reader.has_sound, None
        if sound and reader.has_sound:
            self.sound = AudioFile(reader.file, start, end, reader.origin)
        options = fps, max_frames, start, end, sound
        self.cache_key = reader.file.cache_key and (reader.file.cache_key, options)

    def __repr__(self) -> str:
        return (
            f"VisionVideo({self._reader.file.name!r}, {self.width}x{self.height}, "
            f"{self._start:g} to {self.duration:g} s)"
        )

    @cached_property
    def _timed_frames(self) -> tuple[tuple[float, VisionImage], ...]:  # type: ignore[override]
        most = self._max_frames or max(1, _MAX_KEPT_PIXELS // (self.width * self.height))
        return tuple(self.take(self.plan(_DEFAULT_SAMPLING, most)))

    def plan(self, sampling: FrameSampling, most: int) -> FramePlan:
        rate, span = self._reader.rate, self.duration - self._start
        if self._fps is None:
            most = min(most, self._max_frames or sampling.max_frames)
            offsets, step = self._picked(sampling.pick, most)
        else:
            fps = min(self._fps, max(rate, _BURST_FPS))
            step = max(1 / fps, span / min(most, self._max_frames or MAX_FRAMES))
            offsets = np.arange(max(1, math.ceil(span / step - 1e-6))) * step
        return FramePlan(tuple((self._start + offsets).tolist()), step)

    def _picked(self, pick: Picker, most: int) -> tuple[np.ndarray, float]:
        """The family's own times, unless a variable rate would have some frames taken twice."""
        reader, span = self._reader, self.duration - self._start
        starts = np.asarray(reader.starts)
        lengths = np.diff(starts, append=reader.duration)
        is_variable = len(starts) > 1 and lengths.max() > _UNEVEN * lengths[:-1].min()
        rate = max(reader.rate, _BURST_FPS) if is_variable else reader.rate
        offsets = pick(max(1, round(span * rate)), rate, most) / rate
        step = span / len(offsets)

        starts = np.r_[0, starts[(starts > self._start) & (starts < self.duration)] - self._start]
        lengths = np.diff(starts, append=span)
        if is_variable and lengths.max() > step:
            offsets = starts[_each_screen(lengths, len(offsets))]
        return offsets, step

    def take(
        self, plan: FramePlan, long_side: int | None = None
    ) -> Iterator[tuple[float, VisionImage]]:
        for time, picture in self._reader.read(plan.times, long_side):
            yield max(time, self._start), picture  # The first may have been on show for a while.


def load_video(
    source: FileSource | MediaFile,
    fps: float | None = None,
    max_frames: int | None = None,
    start: float | None = None,
    end: float | None = None,
    *,
    sound: bool = True,
) -> VisionVideo:
    """Open a clip or an animation from a path, bytes or a binary file.

    A model samples it as it was trained to. `fps` sets another rate, and `max_frames` another
    limit, beyond which the frames are spread over the whole clip. `start` and `end` choose a part,
    in seconds. Its sound goes to a model that can hear, unless `sound` is false. Frames are decoded
    when they are needed, so keep the file until then.

    Raises ImageError if the file is no readable clip, and InvalidInputError for
    a bad option. Safe on any thread.
    """
    if fps is not None and not (is_number(fps) and fps > 0):
        raise InvalidInputError(f"fps is {fps!r}. Give a number of frames a second above 0.")
    if max_frames is not None:
        max_frames = require_count("max_frames", max_frames)
    start, end = time_span(start, end)
    reader = _open_reader(MediaFile.of(source, "clip"))
    if start >= reader.duration:
        raise InvalidInputError(
            f"start is {start:g} s, and {reader.file.name} lasts {reader.duration:g} s. Lower it."
        )
    return VideoFile(reader, fps, max_frames, start, end, sound)


def _open_reader(file: MediaFile) -> ContainerReader | AnimationReader:
    head = file.head()
    if container_of(head):
        return ContainerReader(file)
    if is_playlist(head):
        raise ImageError(
            f"{file.name}: this is a playlist, and the files and addresses that it names are never "
            "opened. Give the clip itself."
        )
    if not is_picture(head):
        raise ImageError(
            f"{file.name}: not a clip in a known format. "
            "Use MP4, MOV, WebM, MKV, AVI, MPEG, or an animated GIF or WebP."
        )
    return AnimationReader(file)
