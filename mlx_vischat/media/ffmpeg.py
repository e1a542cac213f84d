"""Open a clip or a recording with FFmpeg, and tell from its bytes whether it is whole."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import av

from mlx_vischat.errors import ImageError, VischatError
from mlx_vischat.media.files import MediaFile, container_of

MAX_FRAME_PIXELS = 40_000_000  # 8K has 33 million.
DECODER_LIMITS = {"max_pixels": str(2 * MAX_FRAME_PIXELS)}

CUT_OFF = "it is cut off, and is read as far as it goes."

_STREAMED = ("mpeg", "mpegts", "ogg", "asf", "wav")  # These play as far as they go.
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_LARGEST_OGG_PAGE = 65_307
_UNKNOWN_RIFF_SIZE = 0x7FFF0000  # Programs that write to a pipe state this or more.


@contextmanager
def open_container(file: MediaFile) -> Iterator[Any]:
    """The file in PyAV. A failure inside the block becomes an ImageError."""
    formats = container_of(file.head()) or ""
    # With a file object and no protocol allowed, FFmpeg can open nothing by itself.
    allowed = {"protocol_whitelist": "none", "format_whitelist": formats}
    try:
        with (
            file.open() as content,
            av.open(
                content,
                "r",
                format=None if "," in formats else formats,
                options=DECODER_LIMITS,
                container_options=allowed,
                metadata_errors="ignore",
            ) as container,
        ):
            yield container
    except VischatError:
        raise
    except Exception as error:  # On damaged data, PyAV fails with Python's own types too.
        raise damaged(file, getattr(error, "strerror", None) or str(error)) from error


def video_stream(container: Any) -> Any:
    """The main video stream, or None. A recording's cover picture does not count."""
    stream = container.streams.best("video")
    is_cover = stream is not None and stream.disposition & av.stream.Disposition.attached_pic
    return None if is_cover else stream


def damaged(file: MediaFile, cause: str) -> ImageError:
    return ImageError(
        f"{file.name}: the file is cut off or damaged ({cause}). Copy or export it again."
    )


def report_cut_off(file: MediaFile) -> None:
    if container_of(file.head()) not in _STREAMED:
        raise damaged(file, "its end is missing")
    file.warn(CUT_OFF)


def is_cut_off(file: MediaFile) -> bool:
    """Whether the file is shorter than its own structure says."""
    head = file.head(1 << 16)
    with file.open() as content:
        size = content.seek(0, os.SEEK_END)
        match container_of(head):
            case "mov":
                return _box_overruns(content, size)
            case "avi" | "wav":
                return size < int.from_bytes(head[4:8], "little") < _UNKNOWN_RIFF_SIZE
            case "matroska":
                return size < _element_end(head, _element_end(head, 0))
            case "asf":
                _, _, properties = head.partition(_ASF_FILE_PROPERTIES)
                is_broadcast = int.from_bytes(properties[72:73]) & 1
                return not is_broadcast and size < int.from_bytes(properties[24:32], "little")
            case "flv":  # Each tag is followed by its own length.
                length = int.from_bytes(_read(content, size - 4, 4))
                return int.from_bytes(_read(content, size - length - 3, 3)) != length - 11
            case "ogg":  # The last page has a flag that says so, and a table of its bytes.
                tail = _read(content, size - _LARGEST_OGG_PAGE, _LARGEST_OGG_PAGE)
                page = tail[tail.rfind(b"OggS\0") :]
                if len(page) < 27 or not page[5] & 4:
                    return True
                return len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])
            case "mpegts":
                return size % (188 if head[:377:188] == b"GGG" else 192) > 0
    return False


def _read(content: IO[bytes], start: int, count: int) -> bytes:
    content.seek(max(0, start))
    return content.read(count)


def _box_overruns(content: IO[bytes], size: int) -> bool:
    start = 0
    while start + 16 <= size:
        length, kind, long_length = struct.unpack(">I4sQ", _read(content, start, 16))
        length = long_length if length == 1 else length
        if length < 8 or not kind.isalnum():  # The last box, or a trailer of the camera's own.
            break
        start += length
        if start > size:
            return kind in (b"mdat", b"moov", b"moof")
    return False


def _element_end(head: bytes, start: int) -> int:
    """Where a top-level Matroska element ends, or 0 if a live recorder left that unknown."""
    start += 4
    width = 9 - int.from_bytes(head[start : start + 1]).bit_length()
    unknown = (1 << 7 * width) - 1
    length = int.from_bytes(head[start : start + width]) & unknown
    return 0 if length == unknown else start + width + length
