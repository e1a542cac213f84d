"""Read a video file's frames as a player shows them, skipping over long gaps."""

from __future__ import annotations

from bisect import bisect
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, dropwhile, groupby
from typing import Any

import av
import numpy as np
from av.video.reformatter import Interpolation

from mlx_vischat.errors import ImageError
from mlx_vischat.media import ffmpeg
from mlx_vischat.media.files import MediaFile, container_of, stop_if_cancelled
from mlx_vischat.media.image.colour import SRGB, from_code_points
from mlx_vischat.media.image.decode import VisionImage, load_image_rgb, with_square_pixels

_TIME_TOLERANCE = 0.002  # Matroska rounds times to milliseconds.
_SEEK_GAP_SECONDS = 1.5
_USUAL_RATE = 30
_MPEG_STREAMS = ("mpeg", "mpegts")
_MPEG_JUMP_SECONDS = 10  # As in FFmpeg, a longer gap in an MPEG stream is where two parts join.
_MAX_LISTED_BYTES = 1 << 28  # A larger file with an index is sampled by time alone.
_UNSPECIFIED_MATRIX = 2
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own drop a WebM's alpha.
_SCALING = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


class ContainerReader:
    """The main video stream of a file. Times are seconds from its first frame.

    `starts` lists when each frame appears. It is empty if only the file's two ends were read.
    """

    def __init__(self, file: MediaFile) -> None:
        self.file, self._container = file, container_of(file.head())
        if ffmpeg.is_cut_off(file):
            ffmpeg.report_cut_off(file)
        self.starts: Sequence[float] = ()
        self._key_times: list[float] = []
        self._is_joined = False
        with self._open() as stream:
            self._check_readable(stream)
            self.rate = float(stream.average_rate or stream.guessed_rate or _USUAL_RATE)
            first = next(self._decoded(stream, self._packets(stream)), None)
            if first is None:
                raise ffmpeg.damaged(file, "no frame can be decoded")
            self.origin, self._orientation = _seconds(first), _orientation(first)
            self._first_size, self._aspect = (first.width, first.height), stream.sample_aspect_ratio
            size = self._square_size(first, stream)
            self.width, self.height = size[::-1] if self._orientation[0] else size
            self.has_sound = bool(stream.container.streams.audio)
        with self._open() as stream:
            self.duration = max(self._scan(stream) - self.origin, 1 / self.rate)

    def read(
        self, times: Iterable[float], long_side: int | None = None
    ) -> Iterator[tuple[float, VisionImage]]:
        """The frame on show at each of these ascending times, with its own time, each once.

        Frames larger than `long_side` are scaled down before their colours are converted.
        """
        targets = [self.origin + time + _TIME_TOLERANCE for time in times]
        with ExitStack() as stack:
            stream = stack.enter_context(self._open())
            frames = self._frames_near(stream, targets)
            before = shown = following = next(frames)
            given, seek_gap = -np.inf, np.inf if self._is_joined else _SEEK_GAP_SECONDS
            for target in targets:
                if following is not None and target - (reached := _seconds(following)) > seek_gap:
                    frames = self._seek(stream, target)
                    if (following := next(frames, None)) is None:
                        stream = stack.enter_context(self._open())
                        frames = self._decoded(stream, self._packets(stream))
                        following = next(frames)
                    if _seconds(following) < reached:  # Key frames are rare, so seek less.
                        seek_gap = 2 * (target - _seconds(following))
                    shown = following
                while following is not None and _seconds(following) <= target:
                    before, shown, following = shown, following, next(frames, None)
                if _seconds(shown) > given:
                    given = _seconds(shown)
                    frame = _deinterlaced(before, shown, following)
                    yield round(given - self.origin, 9), self._picture(frame, stream, long_side)

    def _frames_near(self, stream: Any, targets: Sequence[float]) -> Iterator[Any]:
        """Frames from the start. A joined file can't seek, so its unneeded packets are dropped."""
        if not self._is_joined:
            yield from self._decoded(stream, self._packets(stream))
            return
        wanted = {self._key_times[max(0, bisect(self._key_times, time) - 1)] for time in targets}
        is_wanted = False

        def in_wanted_group(packet: Any) -> bool:
            nonlocal is_wanted
            if packet.is_keyframe:
                is_wanted = _seconds(packet) in wanted
            return is_wanted

        for is_needed, packets in groupby(self._packets(stream), in_wanted_group):
            if is_needed:
                yield from self._decoded(stream, packets)

    def _seek(self, stream: Any, target: float) -> Iterator[Any]:
        """Frames from a key frame at or before `target`, or none if only the start is one.

        A container without an index may land too late, and then an earlier place is tried.
        """
        margin = 0.0
        while target - margin > self.origin:
            with suppress(av.FFmpegError):
                stream.container.seek(int((target - margin) / stream.time_base), stream=stream)
                frames = self._decoded(stream, self._packets(stream))
                first = next(frames, None)
                if first is not None and _seconds(first) <= target:
                    return chain([first], frames)
            margin = 2 * margin or 1.0
        return iter(())

    def _packets(self, stream: Any) -> Iterator[Any]:
        """The stream's packets from a key frame on. Where times start again, they are continued."""
        step = max(1, round(1 / self.rate / stream.time_base))
        jump = _MPEG_JUMP_SECONDS / stream.time_base if self._container in _MPEG_STREAMS else np.inf
        may_join = self._container != "mov"  # There, an edit list may turn times back.
        offset, latest = 0, None
        packets = (packet for packet in stream.container.demux(stream) if packet.size)
        for packet in dropwhile(lambda packet: not packet.is_keyframe, packets):
            stop_if_cancelled()
            time = packet.dts if packet.pts is None or self._container == "avi" else packet.pts
            if time is not None:
                gap = 0 if latest is None else time + offset - latest
                if may_join and packet.is_keyframe and not 0 <= gap <= jump:
                    offset, self._is_joined = offset + step - gap, True
                packet.pts = time + offset
                latest = packet.pts if latest is None else max(latest, packet.pts)
            yield packet

    def _decoded(self, stream: Any, packets: Iterable[Any]) -> Iterator[Any]:
        decoder = stream.codec_context
        has_alpha = "1" in (stream.metadata.get("alpha_mode"), stream.metadata.get("ALPHA_MODE"))
        if has_alpha and decoder.name in _ALPHA_DECODERS:
            decoder = av.CodecContext.create(_ALPHA_DECODERS[decoder.name], "r")
        if not decoder.is_open:
            decoder.options, decoder.thread_type = dict(ffmpeg.DECODER_LIMITS), "AUTO"
        # An AVI stores no display times: its frames take the packets' times, in order.
        times: deque[int] = deque()
        for packet in chain(packets, [None]):
            if packet is not None and packet.has_sidedata("encryption_info"):
                raise ImageError(
                    f"{self.file.name}: the clip is encrypted. Give a copy without protection."
                )
            if packet is not None and self._container == "avi":
                times.append(packet.pts)
            for frame in decoder.decode(packet):
                frame.time_base = stream.time_base
                frame.pts = times.popleft() if times else frame.pts
                yield frame
        decoder.flush_buffers()

    def _scan(self, stream: Any) -> float:
        """List the frames' times without decoding them, and return when the last one ends."""
        stated = (stream.container.duration or 0) / av.time_base
        is_constant = self._container == "mov" and stream.average_rate == stream.guessed_rate
        is_large = stream.container.size > _MAX_LISTED_BYTES
        ends_only = stated and (is_constant or is_large) and self._container not in _MPEG_STREAMS
        if ends_only:
            with suppress(av.FFmpegError):
                stream.container.seek(int((self.origin + stated) / stream.time_base), stream=stream)
        starts, end = [], -np.inf
        last_group: list[Any] = []
        for packet in self._packets(stream):
            if packet.is_keyframe:
                last_group.clear()
            if self._container in _MPEG_STREAMS:
                last_group.append(packet)
            if packet.pts is not None and not packet.is_discard:
                starts.append(time := _seconds(packet))
                length = (packet.duration or 0) * packet.time_base or 1 / self.rate
                end = max(end, time + float(length))
                self._key_times += [time] * packet.is_keyframe
        if self._is_damaged(stream, last_group):  # An MPEG stream shows a cut in no other way.
            ffmpeg.report_cut_off(self.file)
        if not ends_only:
            self.starts = sorted(time - self.origin for time in starts if time >= self.origin)
        return end if starts else self.origin + stated

    def _is_damaged(self, stream: Any, packets: Sequence[Any]) -> bool:
        stream.codec_context.thread_count = 1  # With more, a frame's damage may go unreported.
        try:
            return any(frame.is_corrupt for frame in self._decoded(stream, packets))
        except av.InvalidDataError:
            return True

    def _square_size(self, frame: Any, stream: Any) -> tuple[int, int]:
        """A container states one pixel shape, which holds until the frame size changes."""
        size = frame.width, frame.height
        aspect = (
            self._aspect if size == self._first_size else stream.codec_context.sample_aspect_ratio
        )
        return with_square_pixels(size, min(max(float(aspect or 1), 0.25), 4))

    def _picture(self, frame: Any, stream: Any, long_side: int | None) -> VisionImage:
        size = self._square_size(frame, stream)
        scale = min(1, long_side / max(size)) if long_side else 1
        width, height = (max(1, round(side * scale)) for side in size)
        # Players take HD for BT.709 unless it says otherwise.
        is_hd = frame.width >= 1280 or frame.height > 576
        matrix = "ITU709" if is_hd and frame.colorspace == _UNSPECIFIED_MATRIX else None

        def converted(form: str) -> np.ndarray:
            return frame.reformat(width, height, form, matrix, interpolation=_SCALING).to_ndarray()

        space = from_code_points(frame.color_primaries, frame.color_trc)
        pixels = converted("rgb24") if space == SRGB else space.to_srgb(converted("rgb48le"))
        if frame.format.has_palette or any(one.is_alpha for one in frame.format.components):
            pixels = np.dstack([pixels, converted("rgba")[..., 3]])
        transposed, across, down = self._orientation
        pixels = (pixels.swapaxes(0, 1) if transposed else pixels)[::down, ::across]
        return VisionImage(pixels) if pixels.shape[2] == 3 else load_image_rgb(pixels)

    def _check_readable(self, stream: Any) -> None:
        if stream.codec_context is None:
            raise ImageError(
                f"{self.file.name}: its video codec is unknown, or the clip is encrypted. "
                "Export it as H.264 or HEVC."
            )
        limit = f"over the limit of {ffmpeg.MAX_FRAME_PIXELS / 1e6:g} megapixels a frame"
        if not stream.width:  # FFmpeg forgets a size that it was told to refuse.
            raise ffmpeg.damaged(self.file, f"its frames have no size, or are far {limit}")
        if stream.width * stream.height > ffmpeg.MAX_FRAME_PIXELS:
            raise ImageError(
                f"{self.file.name}: {stream.width}x{stream.height} is {limit}. Scale it down first."
            )

    @contextmanager
    def _open(self) -> Iterator[Any]:
        with ffmpeg.open_container(self.file) as container:
            if (stream := ffmpeg.video_stream(container)) is None:
                raise ImageError(
                    f"{self.file.name}: it has no video stream. Give a clip with pictures, or "
                    "open a recording with load_audio."
                )
            yield stream


def _seconds(item: Any) -> float:
    """When a frame or a packet is shown."""
    return float((item.dts or 0 if item.pts is None else item.pts) * item.time_base)


def _deinterlaced(before: Any, frame: Any, after: Any) -> Any:
    """An interlaced frame at its first field's time. Its neighbours tell which parts are still."""
    if not frame.interlaced_frame:
        return frame
    frames = [before, frame, after]
    if before is frame or after is None or len({(one.width, one.height) for one in frames}) > 1:
        frames = [frame]
    graph = av.filter.Graph()
    method = graph.add("estdif", "frame") if len(frames) == 1 else graph.add("bwdif", "send_frame")
    graph.link_nodes(graph.add_buffer(template=frame), method, graph.add("buffersink")).configure()
    for one in (*frames, None):
        graph.push(one)
    return [graph.pull() for _ in frames[:2]][-1]


def _orientation(frame: Any) -> tuple[bool, int, int]:
    """Whether to transpose a frame, then the directions (1 or -1) of its columns and rows."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, 1, 1
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    transposed = abs(b) > abs(a)
    across, down = (c, b) if transposed else (a, d)
    return transposed, -1 if across < 0 else 1, -1 if down < 0 else 1
