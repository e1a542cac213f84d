"""The file that a picture, clip or document is read from: a path, or bytes in memory."""

from __future__ import annotations

import io
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TypeAlias

from mlx_vischat.errors import ImageError

FileSource: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]


@dataclass(frozen=True)
class MediaFile:
    """A source that can be opened any number of times, on any thread. Errors use its `name`."""

    name: str
    content: Path | bytes = field(repr=False)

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
            if _is_pipe(path):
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


def is_file_source(source: object) -> bool:
    """Whether `source` stands for a file's content, and not for decoded pixels."""
    kinds = MediaFile | str | os.PathLike | bytes | bytearray | memoryview
    return isinstance(source, kinds) or hasattr(source, "read")


def _is_pipe(path: Path) -> bool:
    """A pipe, such as a shell's `<(command)`, can be read only once."""
    try:
        return path.is_fifo()
    except OSError:
        return False
