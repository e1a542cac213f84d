"""Replace a file in one step, so that nobody ever sees half of it."""

from __future__ import annotations

import ctypes
import os
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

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
