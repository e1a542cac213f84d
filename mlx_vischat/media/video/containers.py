"""Read frames from a video file with PyAV, seeking over long gaps."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, dropwhile
from types import ModuleType
from typing import IO, Any

import numpy as np

from mlx_vischat.errors import ImageError
from mlx_vischat.media.files import MediaFile
from mlx_vischat.media.image.colour import SRGB, from_code_points
from mlx_vischat.media.image.decode import VisionImage, with_square_pixels

MAX_FRAME_PIXELS = 40_000_000  # 8K has 33 million.

_TIME_TOLERANCE = 0.002  # Matroska rounds times to milliseconds.
_SHORTFALL_SECONDS = 0.5  # How much less than its stated length a whole file may hold.
_SEEK_GAP_SECONDS = 1.5
_USUAL_RATE = 30


class ContainerReader:
    """The main video stream of a file. Times are seconds from its first frame.

    Opening checks the file's two ends, and reads nothing in between if it states its length.
    """

    def __init__(self, file: MediaFile, container: str) -> None:
        self.file, self._container = file, container
        with file.open() as content:
            if _is_cut_off(content, container):
                raise self._damaged("its end is missing")
        with self._open() as stream:
            self._check_readable(stream)
            first = next(self._decoded(stream), None)
            if first is None:
                raise self._damaged("no frame can be decoded")
            self._origin = _seconds(first)
            self._orientation = _orientation(first)
            aspect = min(max(float(stream.sample_aspect_ratio or 1), 0.25), 4)
            size = with_square_pixels((first.width, first.height), aspect)
            self._stored_size = size
            self.width, self.height = size[::-1] if self._orientation[0] else size
            self.rate = float(stream.average_rate or stream.guessed_rate or _USUAL_RATE)
        with self._open() as stream:
            self.duration = max(self._end(stream) - self._origin, 1 / self.rate)

    def read(
        self, times: Iterable[float], long_side: int | None = None
    ) -> Iterator[tuple[float, VisionImage]]:
        """The frame on show at each of these ascending times, with its own time, each once.

        Frames larger than `long_side` are scaled down before their colours are converted.
        """
        with ExitStack() as stack:
            stream = stack.enter_context(self._open())
            frames = self._decoded(stream)
            shown = following = next(frames)
            given, seek_gap = -np.inf, _SEEK_GAP_SECONDS
            for time in times:
                target = self._origin + time + _TIME_TOLERANCE
                if following is not None and target - (reached := _seconds(following)) > seek_gap:
                    frames = self._seek(stream, target)
                    if (following := next(frames, None)) is None:
                        stream = stack.enter_context(self._open())
                        frames = self._decoded(stream)
                        following = next(frames)
                    if _seconds(following) < reached:  # Key frames are rare, so seek less.
                        seek_gap = 2 * (target - _seconds(following))
                while following is not None and _seconds(following) <= target:
                    shown, following = following, next(frames, None)
                if _seconds(shown) > given:
                    given = _seconds(shown)
                    yield round(given - self._origin, 9), self._picture(shown, long_side)

    def _seek(self, stream: Any, target: float) -> Iterator[Any]:
        """Frames from a key frame at or before `target`, or none if only the start is one.

        A container without an index may land too late, and then an earlier place is tried.
        """
        margin = 0.0
        while target - margin > self._origin:
            with suppress(_av().FFmpegError):
                stream.container.seek(int((target - margin) / stream.time_base), stream=stream)
                frames = self._decoded(stream)
                first = next(frames, None)
                if first is not None and _seconds(first) <= target:
                    return chain([first], frames)
            margin = 2 * margin or 1.0
        return iter(())

    def _decoded(self, stream: Any) -> Iterator[Any]:
        packets = stream.container.demux(stream)
        for packet in dropwhile(lambda packet: not packet.is_keyframe, packets):
            if packet.has_sidedata("encryption_info"):
                raise ImageError(
                    f"{self.file.name}: the clip is encrypted. Give a copy without protection."
                )
            yield from packet.decode()

    def _picture(self, frame: Any, long_side: int | None) -> VisionImage:
        scale = min(1, long_side / max(self._stored_size)) if long_side else 1
        width, height = (max(1, round(side * scale)) for side in self._stored_size)
        space = from_code_points(frame.color_primaries, frame.color_trc)
        flags = _av().video.reformatter.Interpolation
        pixels = frame.to_ndarray(
            width=width,
            height=height,
            format="rgb24" if space == SRGB else "rgb48le",
            interpolation=flags.BICUBIC | flags.ACCURATE_RND | flags.FULL_CHR_H_INT,
        )
        if space != SRGB:
            pixels = space.to_srgb(pixels)
        transposed, across, down = self._orientation
        return VisionImage((pixels.swapaxes(0, 1) if transposed else pixels)[::down, ::across])

    def _check_readable(self, stream: Any) -> None:
        if stream.codec_context is None:
            raise ImageError(
                f"{self.file.name}: its video codec is unknown, or the clip is encrypted. "
                "Export it as H.264 or HEVC."
            )
        limit = f"over the limit of {MAX_FRAME_PIXELS / 1e6:g} megapixels a frame"
        if not stream.width:  # FFmpeg forgets a size that it was told to refuse.
            raise self._damaged(f"its frames have no size, or are far {limit}")
        if stream.width * stream.height > MAX_FRAME_PIXELS:
            raise ImageError(
                f"{self.file.name}: {stream.width}x{stream.height} is {limit}. Scale it down first."
            )

    def _end(self, stream: Any) -> float:
        """When the last frame ends. A file that stops short of its stated length is refused."""
        container = stream.container
        stated = (container.duration or 0) / _av().time_base
        ends: dict[int, float] = {}
        for packet in self._last_packets(stream, stated):
            time = packet.dts if packet.pts is None else packet.pts
            if time is not None and not packet.is_discard:
                length = (packet.duration or 0) * packet.time_base or 1 / self.rate
                end = float(time * packet.time_base + length)
                ends[packet.stream_index] = max(ends.get(packet.stream_index, end), end)
        held = max(ends.values(), default=0)
        # The other containers were checked by their size, or only estimate their length.
        if self._container in ("matroska", "flv") and stated - held > _SHORTFALL_SECONDS:
            raise self._damaged(f"it holds {held:.1f} of its {stated:.1f} seconds")
        return ends.get(stream.index, stated)

    def _last_packets(self, stream: Any, stated: float) -> Iterator[Any]:
        if stated > _SEEK_GAP_SECONDS:
            with suppress(_av().FFmpegError):
                near_end = self._origin + stated - _SEEK_GAP_SECONDS
                stream.container.seek(int(near_end / stream.time_base), stream=stream)
        return stream.container.demux()

    @contextmanager
    def _open(self) -> Iterator[Any]:
        av = _av()
        # With a file object and no protocol allowed, FFmpeg can open nothing by itself.
        closed_off = {"protocol_whitelist": "none"}
        limit = {"max_pixels": str(2 * MAX_FRAME_PIXELS)}
        try:
            with (
                self.file.open() as file,
                av.open(
                    file,
                    "r",
                    format=self._container,
                    options=limit,
                    container_options=closed_off,
                    metadata_errors="ignore",
                ) as container,
            ):
                stream = container.streams.best("video")
                if stream is None or stream.disposition & av.stream.Disposition.attached_pic:
                    raise ImageError(
                        f"{self.file.name}: it has no video stream, and sound is not read. "
                        "Give a clip with pictures."
                    )
                if stream.codec_context is not None:
                    stream.codec_context.options = limit
                    stream.codec_context.thread_type = "AUTO"
                yield stream
        except ImageError:
            raise
        except Exception as error:  # On damaged data, PyAV fails with Python's own types too.
            raise self._damaged(getattr(error, "strerror", None) or str(error)) from error

    def _damaged(self, cause: str) -> ImageError:
        return ImageError(
            f"{self.file.name}: the clip is cut off or damaged ({cause}). Copy or export it again."
        )


def _av() -> ModuleType:
    try:
        import av
    except ImportError:
        raise ImageError(
            "Reading a video file needs PyAV, the extra `video`. Install it with: pip install av "
            "(or, in a clone, pip install '.[video]')"
        ) from None
    return av


def _is_cut_off(file: IO[bytes], container: str) -> bool:
    """Whether a part of an AVI or an MP4 claims more bytes than the file has."""
    size, start = file.seek(0, os.SEEK_END), 0
    if container == "avi":
        file.seek(4)
        return size < int.from_bytes(file.read(4), "little") < 0xFFFFFFFF  # which means unknown
    while container == "mov" and start + 16 <= size:
        file.seek(start)
        length, kind, long_length = struct.unpack(">I4sQ", file.read(16))
        length = long_length if length == 1 else length
        if length < 8 or not kind.isalnum():  # The last box, or a trailer of the camera's own.
            break
        start += length
        if start > size:
            return kind in (b"mdat", b"moov", b"moof")
    return False


def _seconds(frame: Any) -> float:
    return float((frame.dts or 0 if frame.pts is None else frame.pts) * frame.time_base)


def _orientation(frame: Any) -> tuple[bool, int, int]:
    """Whether to transpose a frame, then the directions (1 or -1) of its columns and rows."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, 1, 1
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    transposed = abs(b) > abs(a)
    across, down = (c, b) if transposed else (a, d)
    return transposed, -1 if across < 0 else 1, -1 if down < 0 else 1
