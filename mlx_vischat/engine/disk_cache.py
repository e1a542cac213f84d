"""Finished sequences on disk, so that a long prompt outlives a restart.

An entry is an .npz archive, whose checksums reveal damage. `header` is JSON, `keys` has each row's
key, and the other members are the arrays of `Cache.export`.
"""

from __future__ import annotations

import hashlib
import json
import logging
import os
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlx_vischat.decoder.model import Decoder
from mlx_vischat.engine.sequence import SequenceState
from mlx_vischat.errors import OutputError
from mlx_vischat.kernels.device import dtype_name
from mlx_vischat.prompt.layout import shared_length

FORMAT_VERSION = 1
# Fewer rows than this are quicker to compute again than to read.
MIN_ROWS = 64
MAX_ENTRIES = 256
_SUFFIX, _DRAFT_SUFFIX = ".prompt", ".prompt-part"


class CacheFolder:
    """A folder that only its owner can read. Past `max_bytes`, the longest unused files go."""

    def __init__(self, parent: Path, max_bytes: int) -> None:
        self.path, self.max_bytes = parent.expanduser() / "vischat-prompts", max_bytes
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            self.path.chmod(0o700)
            self._make_room(0)
        except OSError as error:
            raise OutputError(
                f"Can't keep prompts in {self.path} ({error.strerror}). Give another --cache-dir."
            ) from None
        self._writer = ThreadPoolExecutor(1, "vischat-disk")
        self._writing: list[Future[None]] = []

    def write(self, stem: str, arrays: dict[str, np.ndarray], replaces: list[Path]) -> None:
        """In the background. A second write may wait its turn, and a third blocks its caller."""
        wait(self._writing[:-1])
        self._writing = [
            *self._writing[-1:],
            self._writer.submit(self._write, stem, arrays, replaces),
        ]

    def flush(self) -> None:
        wait(self._writing)

    def _write(self, stem: str, arrays: dict[str, np.ndarray], replaces: list[Path]) -> None:
        # An archive's member has headers of a few hundred bytes.
        size = sum(array.nbytes + 512 for array in arrays.values())
        if size > self.max_bytes:
            return
        try:
            for path in replaces:
                path.unlink(missing_ok=True)
            self._make_room(size)
            with tempfile.NamedTemporaryFile(
                "wb", suffix=_DRAFT_SUFFIX, dir=self.path, delete=False
            ) as file:
                try:
                    np.savez(file, allow_pickle=False, **arrays)
                    file.flush()
                    os.replace(file.name, self.path / f"{stem}{_SUFFIX}")  # noqa: PTH105
                finally:
                    Path(file.name).unlink(missing_ok=True)
        except OSError as error:
            logging.getLogger(__name__).warning("A prompt was not kept on disk: %s", error)

    def _make_room(self, size: int) -> None:
        files = []
        for path in self.path.glob(f"*{_SUFFIX}*"):
            with suppress(FileNotFoundError):  # Another server may use the folder too.
                files.append((path.stat(), path))
        files.sort(key=lambda file: file[0].st_mtime_ns, reverse=True)
        for count, (status, path) in enumerate(files, 1):
            size += status.st_size
            if size > self.max_bytes or count >= MAX_ENTRIES:
                path.unlink(missing_ok=True)


@dataclass(frozen=True)
class _Summary:
    keys: np.ndarray
    checkpoints: list[int] | None
    """The lengths that it can go back to, or None for any."""

    def reusable_rows(self, keys: np.ndarray) -> int:
        shared = shared_length(self.keys, keys)
        if self.checkpoints is None:
            return shared
        return max((length for length in self.checkpoints if length <= shared), default=0)


class DiskCache:
    """One model's entries. `model_key` names all that its rows depend on."""

    def __init__(self, folder: CacheFolder, decoder: Decoder, model_key: str) -> None:
        self._folder, self._decoder = folder, decoder
        self._key = f"{FORMAT_VERSION} {model_key}"
        self._summaries: dict[Path, _Summary] = {}
        folder.flush()  # The model may have been unloaded a moment ago.

    def find(self, keys: np.ndarray, scope: str, known_rows: int) -> SequenceState | None:
        """The sequence that gives most of `keys`, if that is well beyond `known_rows`."""
        if len(keys) < known_rows + MIN_ROWS:
            return None
        gives = {path: one.reusable_rows(keys) for path, one in self._entries(scope).items()}
        for path in sorted(gives, key=gives.__getitem__, reverse=True):
            if gives[path] < known_rows + MIN_ROWS:
                break
            try:
                state = self._read(path)
                os.utime(path)
            except Exception:  # A damaged archive can fail in zipfile, zlib, NumPy or JSON.
                _discard(path)
            else:
                return state
        return None

    def save(self, state: SequenceState, scope: str) -> None:
        """Entries are written whole, so one is replaced only once it has grown by an eighth."""
        keys, entries = state.keys, self._entries(scope)
        stored = max((entry.reusable_rows(keys) for entry in entries.values()), default=0)
        if len(keys) - stored < max(MIN_ROWS, len(keys) // 8):
            return
        cache = state.cache
        lengths = [*(saved.length for saved in cache.checkpoints), cache.length]
        summary = _Summary(keys, None if cache.reusable_rows(1) else lengths)
        exported = cache.export()
        on_device = {name: array for name, array in exported.items() if isinstance(array, mx.array)}
        # NumPy has no bfloat16, and the writer's thread must not run MLX.
        as_bytes = {name: mx.view(array, mx.uint8) for name, array in on_device.items()}
        mx.eval(as_bytes)
        header = {
            "version": FORMAT_VERSION,
            "checkpoints": summary.checkpoints,
            "arrays": len(exported),
            "mlx_types": {name: dtype_name(array.dtype) for name, array in on_device.items()},
        }
        arrays = {name: np.asarray(array) for name, array in (exported | as_bytes).items()}
        arrays |= {"header": np.array(json.dumps(header).encode()), "keys": keys}
        covered = [
            p for p, one in entries.items() if summary.reusable_rows(one.keys) == len(one.keys)
        ]
        name = f"{self._prefix(scope)}-{hashlib.sha256(keys.data).hexdigest()[:32]}"
        self._folder.write(name, arrays, covered)

    def _prefix(self, scope: str) -> str:
        return hashlib.sha256(f"{self._key} {scope}".encode()).hexdigest()[:32]

    def _entries(self, scope: str) -> dict[Path, _Summary]:
        paths = set(self._folder.path.glob(f"*{_SUFFIX}"))
        self._summaries = {path: one for path, one in self._summaries.items() if path in paths}
        prefix = self._prefix(scope)
        for path in paths - self._summaries.keys():
            if path.name.startswith(prefix):
                try:
                    with path.open("rb") as file, np.load(file) as archive:
                        header = json.loads(archive["header"].item())
                        if header["version"] == FORMAT_VERSION:
                            self._summaries[path] = _Summary(archive["keys"], header["checkpoints"])
                except Exception:
                    _discard(path)
        return {path: one for path, one in self._summaries.items() if path.name.startswith(prefix)}

    def _read(self, path: Path) -> SequenceState:
        with path.open("rb") as file, np.load(file) as archive:
            arrays = dict(archive)
        header, keys = json.loads(arrays.pop("header").item()), arrays.pop("keys")
        for name, dtype in header["mlx_types"].items():
            arrays[name] = mx.view(mx.array(arrays[name]), getattr(mx, dtype))
        if len(arrays) != header["arrays"]:  # A zip file's directory has no checksum.
            raise ValueError("an array is missing")
        state = SequenceState(self._decoder)
        state.load(keys, arrays)
        return state


def _discard(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
