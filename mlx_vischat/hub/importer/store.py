"""The cache of imports: one folder for each checkpoint, which appears whole or not at all."""

from __future__ import annotations

import hashlib
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from mlx_vischat.errors import (
    ModelFileError,
    ModelNotFoundError,
    UnsupportedModelError,
    VischatError,
)
from mlx_vischat.hub.importer.checkpoint import (
    SETTINGS_FILES,
    checkpoint_name,
    read_sizes,
    reading,
    weight_files,
)
from mlx_vischat.hub.importer.convert import FORMAT_VERSION, VERSION_KEY, plan_pair
from mlx_vischat.user_cache import cache_folder, recall, remember
from mlx_vischat.weights.gguf_file import GGUFFile

# Smaller files are hashed on every run; a larger one only when the file system shows a change.
_ALWAYS_HASHED_BYTES = 16 << 20


def import_checkpoint(folder: Path) -> tuple[Path, Path]:
    """The decoder and mmproj made from this checkpoint, converting it if it is new."""
    read_sizes(folder)  # refuses another kind of model before its weights are hashed
    name = checkpoint_name(folder)
    entry = _entry(folder)
    pair = entry / f"{name}-F16.gguf", entry / f"mmproj-{name}-F16.gguf"
    if all(map(_is_current, pair)):
        return pair
    try:
        with _locked(entry.parent):
            if not all(map(_is_current, pair)):
                _convert(folder, pair)
    except OSError as error:
        raise ModelFileError(
            f"The import of {name} can't be written to {entry.parent}: {error.strerror}. "
            "Make room there, or set VISCHAT_CACHE to another folder."
        ) from None
    return pair


def remove_import(folder: Path) -> None:
    """Delete the pair made from this folder, if it is a checkpoint and there is one."""
    with suppress(VischatError, FileNotFoundError):
        read_sizes(folder)
        shutil.rmtree(_entry(folder))


def _entry(folder: Path) -> Path:
    return cache_folder() / "imported" / f"{checkpoint_name(folder)}-{_content_key(folder)}"


def _content_key(folder: Path) -> str:
    names = [name for name in SETTINGS_FILES if (folder / name).exists()] + weight_files(folder)
    listing = "\n".join(f"{name} {_file_digest(folder / name)}" for name in names)
    return hashlib.sha256(listing.encode()).hexdigest()[:16]


def _file_digest(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        stat = path.stat()
        large = stat.st_size > _ALWAYS_HASHED_BYTES
        key = ("sha256", str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        if large and (known := recall(*key)):
            return str(known)
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if large:
        remember(*key, value=digest)
    return digest


def _is_current(path: Path) -> bool:
    try:
        version = GGUFFile(path).integer(VERSION_KEY)
    except (ModelFileError, ModelNotFoundError):
        return False
    if version > FORMAT_VERSION:
        raise UnsupportedModelError(
            f"{path} was imported by a newer mlx-vischat (import format {version}; this one knows "
            f"{FORMAT_VERSION}). Upgrade, delete that folder, or set VISCHAT_CACHE to another."
        )
    return version == FORMAT_VERSION


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """One import at a time. The kernel frees the lock of a process that is killed."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        print(f"Waiting for another import into {folder}", file=sys.stderr)
        held = lock.acquire()
    with held:
        yield


def _convert(folder: Path, pair: tuple[Path, Path]) -> None:
    files = plan_pair(folder)
    entry = pair[0].parent
    megabytes = sum(file.nbytes for file in files) / 1e6
    print(f"Importing {checkpoint_name(folder)} once ({megabytes:,.0f} MB)", file=sys.stderr)
    partial = entry.with_name(".partial")
    shutil.rmtree(partial, ignore_errors=True)  # left by an import that was killed
    try:
        partial.mkdir()
        for file, path in zip(files, pair, strict=True):
            file.write(partial / path.name)
        shutil.rmtree(entry, ignore_errors=True)  # damaged, or in an older format
        partial.rename(entry)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
