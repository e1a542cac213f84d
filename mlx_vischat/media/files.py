"""Media files, on disk or in memory, and the names and first bytes that tell their kinds."""

from __future__ import annotations

import hashlib
import io
import logging
import math
import os
import re
from collections.abc import Iterable
from concurrent.futures import CancelledError
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from pathlib import Path
from threading import Event
from typing import IO, TypeAlias

from mlx_vischat.errors import ImageError, InvalidInputError

VIDEO_EXTENSIONS = frozenset(
    {".mp4", ".m4v", ".mov", ".3gp", ".3g2", ".mkv", ".webm", ".avi", ".wmv", ".flv", ".ogv"}
    | {".mpg", ".mpeg", ".mts", ".m2ts"}
)
PDF_EXTENSIONS = frozenset({".pdf"})
SOUND_EXTENSIONS = frozenset(
    {".wav", ".mp3", ".m4a", ".m4b", ".aac", ".flac", ".ogg", ".oga", ".opus", ".weba", ".wma"}
    | {".aif", ".aiff", ".caf", ".amr"}
)
INCLUDABLE = {"video": VIDEO_EXTENSIONS, "pdf": PDF_EXTENSIONS, "audio": SOUND_EXTENSIONS}

# FFmpeg's names for the containers that are read. It is told which one a file is, so it never
# tries the formats that open other files or addresses.
_CONTAINERS = {
    # HEIC, AVIF and Canon's raw files share MP4's outer form, under brands of their own.
    # A padding box must be short, so that a text that starts "The free" does not match.
    "mov": rb"....(ftyp(?!hei[cxms]|hev[cxms]|mif.|msf1|avi[fs]|crx |jp2 )|moov|mdat)"
    rb"|\x00...(wide|free)",
    "matroska": rb"\x1a\x45\xdf\xa3",
    "avi": rb"RIFF....AVI ",
    "asf": rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",
    "flv": rb"FLV\x01",
    "ogg": rb"OggS",
    "mpeg": rb"\x00\x00\x01\xba",
    "mpegts": rb"(G[\x40\x00\x1f].{186})(G.{187}){3}|(....G[\x40\x00\x1f].{186})(....G.{187}){3}",
    "wav": rb"R(IFF|F64)....WAVE",
    "flac": rb"fLaC",
    "aiff": rb"FORM....AIF[FC]",
    "caf": rb"caff\x00\x01",
    "amr": rb"#!AMR",
    # After an ID3 tag, or from a frame's first bits, FFmpeg tells which of these it is.
    "mp3,aac,flac": rb"ID3[\x02-\x04]\x00|\xff[\xe2\xe3\xf0-\xf5\xf8-\xfd]",
}
_PLAYLIST = rb"(\xef\xbb\xbf)?\s*(#EXTM3U|ffconcat |\[playlist\]|v=0\s|(<\?xml[^>]*>\s*)?<MPD)"

CANCELLED: ContextVar[Event | None] = ContextVar("cancelled", default=None)
"""Whoever decodes on a worker thread sets this event once the result is no longer wanted."""

_log = logging.getLogger("mlx_vischat.media")


def stop_if_cancelled() -> None:
    if (event := CANCELLED.get()) is not None and event.is_set():
        raise CancelledError


def container_of(head: bytes) -> str | None:
    """FFmpeg's name for the clip or sound format that starts with these bytes, if any does."""
    return next((name for name, start in _CONTAINERS.items() if re.match(start, head, re.S)), None)


def is_playlist(head: bytes) -> bool:
    return re.match(_PLAYLIST, head) is not None


def is_pdf(head: bytes) -> bool:
    # Viewers allow text before the header. A picture's metadata may mention one too.
    return re.match(rb"[^\0]{0,1000}?%PDF-\d", head) is not None


FileSource: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]


@dataclass(frozen=True)
class MediaFile:
    """A source that can be opened any number of times, on any thread. Errors use its `name`."""

    name: str
    content: Path | bytes = field(repr=False)
    warnings: list[str] = field(default_factory=list, repr=False, compare=False)
    """What was left out in reading it, for whoever sent it."""

    @classmethod
    def of(cls, source: object, noun: str = "picture") -> MediaFile:
        """Wrap a path, bytes or a binary file, which is read to its end."""
        if isinstance(source, MediaFile):
            return source
        if isinstance(source, str | os.PathLike):
            name = os.fsdecode(source)
            if name.startswith(("http://", "https://", "data:")):
                raise ImageError(
                    f"{name[:80]}: this is an address. Save the {noun} and give its path."
                )
            path = Path(os.path.expanduser(name)).absolute()  # noqa: PTH111 (never raises)
            with suppress(OSError):
                if path.is_fifo():  # A pipe, such as a shell's `<(command)`, can be read only once.
                    return cls(name, path.read_bytes())
            return cls(name, path)
        if isinstance(source, bytes | bytearray | memoryview):
            return cls(f"The {noun} data", bytes(source))
        if isinstance(source, io.TextIOBase):
            raise ImageError(f"The {noun}'s file is open as text. Open it with mode 'rb'.")
        if not hasattr(source, "read"):
            raise ImageError(
                f"Cannot read a {noun} from this {type(source).__name__}. "
                "Give a path, bytes or a binary file."
            )
        label = getattr(source, "name", None)
        label = label if isinstance(label, str) else f"The {noun} data"
        try:
            if getattr(source, "seekable", bool)():
                source.seek(0)  # type: ignore[attr-defined]
            return cls(label, source.read())
        except (OSError, ValueError) as error:
            raise ImageError(f"{label}: cannot be read ({error}). Open it again.") from error

    def open(self) -> IO[bytes]:
        if isinstance(self.content, bytes):
            return io.BytesIO(self.content)
        try:
            return self.content.open("rb")
        except FileNotFoundError:
            raise ImageError(f"{self.name}: no such file. Check its path.") from None
        except IsADirectoryError:
            raise ImageError(f"{self.name}: this is a folder. Name a file inside it.") from None
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise ImageError(
                f"{self.name[:300]}: cannot be opened ({cause}). "
                "Check the path and its permissions."
            ) from error

    def head(self, size: int = 1024) -> bytes:
        with self.open() as file:
            return file.read(size)

    def warn(self, problem: str) -> None:
        if problem not in self.warnings:
            self.warnings.append(problem)
            _log.warning("%s: %s", self.name, problem)

    @cached_property
    def cache_key(self) -> bytes | None:
        """A hash of bytes in memory. A file on disk may change, so it has none."""
        return hashlib.sha256(self.content).digest() if isinstance(self.content, bytes) else None


def included_extensions(include: str | Iterable[str]) -> frozenset[str]:
    """The extensions that a folder run takes besides pictures: of "video", "pdf" or "audio"."""
    kinds = include.lower().replace(",", " ").split() if isinstance(include, str) else list(include)
    if not set(kinds) <= INCLUDABLE.keys():
        raise InvalidInputError(
            f"include is {include!r}. Give video, pdf or audio, or several: video,pdf."
        )
    return frozenset(extension for kind in kinds for extension in INCLUDABLE[kind])


def is_file_source(source: object) -> bool:
    """Whether `source` stands for a file's content, and not for decoded pixels."""
    kinds = MediaFile | str | os.PathLike | bytes | bytearray | memoryview
    return isinstance(source, kinds) or hasattr(source, "read")


def time_span(start: float | None, end: float | None) -> tuple[float, float]:
    """The part of a clip or a recording that `start` and `end` choose."""
    start = 0.0 if start is None else require_seconds("start", start)
    end = math.inf if end is None else require_seconds("end", end)
    if end <= start:
        raise InvalidInputError(f"end ({end:g} s) is not after start ({start:g} s). Raise it.")
    return start, end


def require_seconds(name: str, value: float) -> float:
    if not is_number(value) or value < 0:
        raise InvalidInputError(f"{name} is {value!r}. Give a number of seconds from 0 up.")
    return float(value)


def is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
