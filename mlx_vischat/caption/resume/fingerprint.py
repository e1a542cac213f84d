"""Know a model or a picture by its content, whatever it is called and wherever it lies."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

# Hashing gigabytes would slow every rerun, and a fine-tune differs all through the file.
_SAMPLE_BYTES = 4096


def fingerprint(paths: Iterable[Path], samples: int = 256) -> str:
    digest = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        with path.open("rb") as stream:
            for offset in range(0, size, max(_SAMPLE_BYTES, size // samples)):
                stream.seek(offset)
                digest.update(stream.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:12]


def stamp_of(path: Path) -> str:
    """The file's size and time, which tell cheaply that it has not changed. Empty if it is gone."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return ""
    return f"{status.st_size}:{status.st_mtime_ns}"
