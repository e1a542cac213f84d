"""Read, lock and replace output files, so that nobody ever sees half of one."""

from __future__ import annotations

import ctypes
import errno
import hashlib
import os
import shutil
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from mlx_vischat.errors import OutputError

_COPYFILE_ACL, _COPYFILE_XATTR = 1, 4  # from macOS's copyfile.h


@contextmanager
def replacing(
    path: Path, draft_name: str = "", last_check: Callable[[], None] = lambda: None
) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` when the block ends without an error.

    It keeps the old file's owner, permissions and extended attributes, and a link stays a link.
    A caller that holds a lock may fix `draft_name`, and so reuse what a killed writer left.
    `last_check` runs just before the swap, and may raise to call it off.
    """
    target = Path(os.path.realpath(path))
    draft = target.with_name(draft_name or f".{uuid.uuid4().hex}.part")
    try:
        draft.unlink(missing_ok=True)
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            _copy_metadata(target, draft)
        last_check()
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _copy_metadata(source: Path, target: Path) -> None:
    """As much as this user and this file system allow."""
    status = source.stat()
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):  # Only root can give a file away.
            os.chown(target, owner, group)
    if sys.platform == "darwin":  # Finder tags and comments are extended attributes.
        names = os.fsencode(source), os.fsencode(target)
        ctypes.CDLL(None).copyfile(*names, None, _COPYFILE_ACL | _COPYFILE_XATTR)
    else:
        with suppress(OSError):
            for name in os.listxattr(source):
                with suppress(OSError):
                    os.setxattr(target, name, os.getxattr(source, name))
    with suppress(OSError):
        shutil.copymode(source, target)


class DiskFullError(OutputError):
    """No later write can succeed either, so the run stops."""


class ChangedError(OutputError):
    """An editor, which takes no lock, saved the file between our read and our write."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"{path}: another program keeps changing it. Close that, and run again.")


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:12]


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failed write into an error that names the file."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise DiskFullError(
                f"{path}: cannot be written ({error.strerror}). "
                "Free some space, then run the same command to do what is left."
            ) from error
        raise OutputError(
            f"{path}: cannot be written ({error.strerror}). "
            "Check its permissions, or write somewhere else."
        ) from error


@contextmanager
def locked(folders: Iterable[Path]) -> Iterator[None]:
    """Keep other runs from writing in these folders, which are made if they are missing."""
    with ExitStack() as stack:
        # In one order everywhere, so that no two runs wait for each other.
        for folder in sorted({os.path.realpath(folder) for folder in folders}):
            path = Path(folder, ".vischat.lock")
            with writing(path.parent):
                stack.enter_context(FileLock(path, fallback_to_soft=False))
            stack.callback(path.unlink, missing_ok=True)  # A run that waits makes a new one.
        yield


@contextmanager
def rewriting(path: Path, last_check: Callable[[], None] = lambda: None) -> Iterator[BinaryIO]:
    """`replacing`, for a file in a locked folder."""
    with writing(path), replacing(path, f".vischat-{digest(path.name)}.tmp", last_check) as file:
        yield file


def replace_unless_changed(path: Path, old: bytes, new: bytes) -> None:
    """Put `new` in the file. Raises ChangedError if it no longer holds `old`."""

    def check() -> None:
        if read_if_present(path) != old:
            raise ChangedError(path)

    with rewriting(path, check) as file:
        file.write(new)


def read_if_present(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        if os.path.lexists(path.with_name(f".{path.name}.icloud")):
            raise OutputError(
                f"{path}: it is in iCloud and not on this disk. Choose Download Now in the Finder."
            ) from None
        return b""
    except OSError as error:
        raise OutputError(
            f"{path}: cannot be read ({error.strerror}). Move it away, or write somewhere else."
        ) from error


def check_writable(path: Path) -> None:
    """Fail before the model has spent time on a result that can't be saved."""
    with writing(path):
        folder = nearest_existing(path.parent)
        if not folder.is_dir():
            raise OSError(errno.ENOTDIR, f"{folder} is not a folder")
        if not os.access(folder, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
            raise OSError(errno.EACCES, "read-only")


def nearest_existing(path: Path) -> Path:
    while not os.path.lexists(path) and path != path.parent:
        path = path.parent
    return path
