"""Sound: mono samples at 16 kHz, given by hand or decoded from a recording or a clip's track."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator
from functools import cached_property
from itertools import chain, groupby
from typing import Any

import av
import numpy as np

from mlx_vischat.errors import ImageError, InvalidInputError, require_count
from mlx_vischat.media import ffmpeg
from mlx_vischat.media.files import (
    FileSource,
    MediaFile,
    container_of,
    stop_if_cancelled,
    time_span,
)

RATE = 16_000
MAX_SECONDS = 3 * 3600
"""The longest sound that is held in memory, which takes 700 MB."""

_RATES = range(1000, 768_001)
_PAUSE = RATE // 5  # A cut goes in the middle of the quietest run of this many samples.
_SILENCE = 1e-3  # 60 dB below full scale
_SHORTFALL_SECONDS = 0.5


class Audio:
    """A sound as a model hears it. `samples` are mono floats from -1 to 1, `rate` to a second.

    They are resampled, so `.samples` is read-only float32 and `.rate` is 16,000. Raises
    InvalidInputError.
    """

    rate = RATE
    name = "The sound"
    start = 0.0
    """Where its first sample lies in its file, in seconds."""
    file: MediaFile | None = None
    cache_key: Hashable = None

    def __init__(self, samples: Any, rate: int) -> None:
        values = np.asarray(samples)
        if values.ndim != 1 or values.dtype.kind != "f" or not values.size:
            raise InvalidInputError(
                f"samples is {values.dtype} {list(values.shape)}. Give one channel of floats from "
                "-1 to 1, at least one. For a file, use load_audio."
            )
        if not np.isfinite(values).all():
            raise InvalidInputError("samples holds NaN or infinity. Give floats from -1 to 1.")
        if require_count("rate", rate) not in _RATES:
            raise InvalidInputError(f"rate is {rate}. Give {_RATES[0]:,} to {_RATES[-1]:,} Hz.")
        frame = av.AudioFrame.from_ndarray(values.astype(np.float32)[None], "flt", "mono")
        frame.sample_rate = int(rate)
        self.samples = _frozen([values.astype(np.float32)] if rate == RATE else _resampled([frame]))

    def __repr__(self) -> str:
        return f"Audio({self.duration:g} s)"

    @property
    def duration(self) -> float:
        """In seconds."""
        return len(self.samples) / RATE

    def blocks(self) -> Iterator[np.ndarray]:
        """The samples in order, a few at a time."""
        yield self.samples

    def read(self, max_seconds: float) -> np.ndarray | None:
        """The samples, or None as soon as they turn out to last longer than `max_seconds`."""
        blocks, count = [], 0
        for block in self.blocks():
            blocks.append(block)
            if (count := count + len(block)) > max_seconds * RATE:
                return None
        return _frozen(blocks)

    def pieces(self, seconds: float) -> Iterator[tuple[float, np.ndarray]]:
        """Runs of up to `seconds`, each with its start, cut at the quietest of their last third."""
        most, done = int(seconds * RATE), 0
        held, count = [np.zeros(0, np.float32)], 0
        for block in self.blocks():
            held.append(block)
            count += len(block)
            while count > most:
                samples = held[0] if len(held) == 1 else np.concatenate(held)
                cut = _quietest(samples[:most], most * 2 // 3)
                yield self.start + done / RATE, samples[:cut]
                held, count, done = [samples[cut:]], count - cut, done + cut
        if count:
            yield self.start + done / RATE, np.concatenate(held)


class AudioFile(Audio):
    """A sound that stays in its file until its samples are needed.

    `origin` is the file's time that counts as 0: a clip's first frame, or else the first sample.
    """

    file: MediaFile

    def __init__(self, file: MediaFile, start: float, end: float, origin: float | None) -> None:
        self.file, self.name, self.start = file, file.name, start
        self._end, self._origin = end, origin
        self.cache_key = file.cache_key and (file.cache_key, "sound", start, end)

    def __repr__(self) -> str:
        return f"Audio({self.name!r})"

    @cached_property
    def samples(self) -> np.ndarray:  # type: ignore[override]
        if (samples := self.read(MAX_SECONDS)) is None:
            raise too_long(self.name)
        return samples

    def blocks(self) -> Iterator[np.ndarray]:
        with ffmpeg.open_container(self.file) as container:
            stream = container.streams.best("audio")
            if stream is None:
                raise ImageError(f"{self.name}: it has no sound track. Give a file that has one.")
            frames = self._frames(stream)
            if (first := next(frames, None)) is None:
                return
            delay = 0.0 if self._origin is None or first.time is None else first.time - self._origin
            if abs(delay) > MAX_SECONDS:  # The two streams' clocks have nothing in common.
                delay = 0.0
            silence = np.zeros(max(0, round(delay * RATE)), np.float32)
            at, skip = min(0, round(delay * RATE)), round(self.start * RATE)
            for block in chain([silence], _resampled(chain([first], frames))):
                stop = math.ceil(min(len(block), self._end * RATE - at))
                if len(kept := block[max(0, skip - at) : max(0, stop)]):
                    yield np.nan_to_num(kept, posinf=0, neginf=0)
                if (at := at + len(block)) >= self._end * RATE:
                    return
            states_length = container.format.name == "flac" or _counts_frames(self.file)
            if (
                states_length
                and (container.duration or 0) / av.time_base - at / RATE > _SHORTFALL_SECONDS
            ):
                self.file.warn(ffmpeg.CUT_OFF)

    def _frames(self, stream: Any) -> Iterator[Any]:
        """Like a player, this passes over packets that are no sound, such as a joined MP3's tag."""
        bad = good = 0
        for packet in stream.container.demux(stream):
            stop_if_cancelled()
            try:
                frames = packet.decode()
            except av.InvalidDataError:
                bad += 1
                continue
            good += len(frames)
            yield from frames
        if bad > good:
            raise ffmpeg.damaged(self.file, "its sound can't be decoded")
        if bad:
            self.file.warn(
                f"{bad:,} of its {bad + good:,} packets are no sound, and were left out."
            )


def load_audio(
    source: FileSource | MediaFile, start: float | None = None, end: float | None = None
) -> Audio:
    """Open a recording, or a clip's sound track, from a path, bytes or a binary file.

    `start` and `end` choose a part, in seconds. Samples are decoded when they are needed, so keep
    the file until then. Raises ImageError if there is no readable sound, and InvalidInputError for
    a bad option. Safe on any thread.
    """
    start, end = time_span(start, end)
    file = MediaFile.of(source, "sound")
    if container_of(file.head()) is None:
        raise ImageError(
            f"{file.name}: not sound in a known format. Use WAV, MP3, M4A, FLAC, Ogg or Opus."
        )
    if ffmpeg.is_cut_off(file):
        ffmpeg.report_cut_off(file)
    with ffmpeg.open_container(file) as container:
        video = ffmpeg.video_stream(container)
        origin = video and float((video.start_time or 0) * video.time_base)
    sound = AudioFile(file, start, end, origin)
    if next(sound.blocks(), None) is None:
        if start:
            raise InvalidInputError(f"start is {start:g} s, past the end of {file.name}. Lower it.")
        raise ImageError(f"{file.name}: its sound track is empty. Give a file with sound in it.")
    return sound


def is_silent(samples: np.ndarray) -> bool:
    return bool(max(samples.max(), -samples.min()) < _SILENCE)


def too_long(name: str) -> ImageError:
    return ImageError(
        f"{name}: it is over the limit of {MAX_SECONDS // 3600} hours of sound. Choose a part with "
        "--start and --end, or use `vischat transcribe`, which takes any length."
    )


def _counts_frames(file: MediaFile) -> bool:
    """Whether an MP3 states its length. Without that, FFmpeg only estimates it."""
    head = file.head(1 << 16)
    return head.startswith((b"ID3", b"\xff")) and (b"\0Xing" in head or b"\0Info" in head)


def _resampled(frames: Iterable[Any]) -> Iterator[np.ndarray]:
    """The mean of the channels, at 16 kHz. The form may change midway, as in a broadcast."""
    for _, run in groupby(frames, lambda f: (f.format.name, f.layout.name, f.sample_rate)):
        resampler = av.AudioResampler("flt", rate=RATE, frame_size=RATE, threads=1)
        for frame in chain(run, [None]):
            if frame is not None:
                frame.pts = None
            for one in resampler.resample(frame):
                yield one.to_ndarray().reshape(one.samples, -1).mean(axis=1)


def _frozen(blocks: Iterable[np.ndarray]) -> np.ndarray:
    samples = np.concatenate([np.zeros(0, np.float32), *blocks])
    samples.flags.writeable = False
    return samples


def _quietest(samples: np.ndarray, earliest: int) -> int:
    energy = np.cumsum(np.square(samples[earliest:], dtype=np.float64))
    return earliest + int((energy[_PAUSE:] - energy[:-_PAUSE]).argmin()) + _PAUSE // 2
