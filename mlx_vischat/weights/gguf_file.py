"""A memory-mapped GGUF model: its metadata and its tensors, across all of its shards."""

from __future__ import annotations

import math
import mmap
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, dequantize

from mlx_vischat.errors import ModelFileError, ModelNotFoundError, UnsupportedModelError
from mlx_vischat.weights.gguf_header import Header, TensorEntry, corrupt

_VALUES_PER_CHUNK = 1 << 21
# Reading a chunk can map pages this far before it again, so they are released with it.
_LARGEST_PAGE = 2 << 20
_READ_AHEAD_BYTES = 32 << 20


@dataclass(frozen=True, eq=False)
class TensorInfo:
    """`shape` is in NumPy order; `data` holds the bytes, in that shape but for the last axis."""

    name: str
    shape: tuple[int, ...]
    type: GGMLQuantizationType
    data: np.ndarray = field(repr=False)
    _mapping: mmap.mmap | None = field(default=None, repr=False)
    _start: int = field(default=0, repr=False)

    @classmethod
    def of(cls, values: np.ndarray) -> TensorInfo:
        """Values that were computed, as an F32 tensor."""
        data = np.ascontiguousarray(values, np.float32).view(np.uint8)
        return cls("", values.shape, GGMLQuantizationType.F32, data)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def floats(self, index: np.ndarray | slice | int = slice(None)) -> np.ndarray:
        """The tensor, or some entries along its first axis, as float32."""
        return dequantize(self.data[index], self.type)

    def rows(self, start: int, stop: int) -> TensorInfo:
        """A run of entries along the first axis, still in the file."""
        data = self.data[start:stop]
        offset = self._start + start * self.data.strides[0]
        return replace(self, shape=(len(data), *self.shape[1:]), data=data, _start=offset)

    def chunks(self, values: int = _VALUES_PER_CHUNK) -> Iterator[tuple[slice, TensorInfo]]:
        """The tensor as a matrix, a few rows at a time, so that converting it takes little memory.

        The disk reads ahead of the chunks, and each one's pages leave resident memory once the
        next is asked for.
        """
        data = self.data.reshape(-1, self.data.shape[-1])
        matrix = replace(self, shape=(len(data), self.shape[-1]), data=data)
        step = max(1, values // self.shape[-1])
        for start in range(0, len(data), step):
            chunk = matrix.rows(start, start + step)
            chunk._advise(mmap.MADV_WILLNEED, _READ_AHEAD_BYTES)
            yield slice(start, start + chunk.shape[0]), chunk
            chunk._advise(mmap.MADV_DONTNEED)

    def _advise(self, advice: int, bytes_beyond: int = 0) -> None:
        if self._mapping is not None:
            first = self._start - self._start % _LARGEST_PAGE
            stop = self._start + self.data.nbytes + bytes_beyond
            self._mapping.madvise(advice, first, stop - first)


SHARD_NAME = re.compile(
    r"(?P<stem>.*)-(?P<index>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.I
)

Shard = tuple[Header, dict[str, TensorInfo]]

_OTHER_FORMATS = {
    **dict.fromkeys([b"lmgg", b"fmgg", b"tjgg"], "it is in the older GGML format"),
    b"MZqFpD": "it is a llamafile, from which `unzip` takes the GGUF files",
    b'{"schemaVersion"': "it is one of Ollama's manifests",
}


class GGUFFile:
    """Opens a file, or any shard of a split one, reading headers only."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self._mapped: dict[Path, os.stat_result] = {}
        header, self.tensors = self._read_shard(self.path)
        self.version = header.version
        self.metadata = header.metadata
        self.paths = [self.path]
        shard_count = self.integer("split.count", 1, minimum=0)
        if shard_count > 1:
            self._join_shards(shard_count)

    @property
    def architecture(self) -> str:
        return self.text("general.architecture", "")

    @property
    def nbytes(self) -> int:
        return sum(tensor.data.nbytes for tensor in self.tensors.values())

    def require_unchanged(self) -> None:
        """Raises ModelFileError if the file was written to, since its tensors are views of it.

        A file that is deleted, or replaced by renaming another, stays whole for those who have it.
        """
        for path, then in self._mapped.items():
            with suppress(OSError):
                now = path.stat()
                is_written = (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns)
                if is_written and os.path.samestat(now, then):
                    raise ModelFileError(
                        f"{path} was written to after it was loaded. Load the model again. To "
                        "replace a file that is in use, write a new one and move it into place."
                    )

    def integer(self, key: str, default: int | None = None, *, minimum: int = 1) -> int:
        value = self._get(key, default)
        if not isinstance(value, int) or value < minimum:
            raise corrupt(self.path, f"{key} is {value!r}, not a whole number from {minimum} up")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise corrupt(self.path, f"{key} is {value!r}, not a finite number from 0 up")
        return float(value)

    def text(self, key: str, default: str | None = None) -> str:
        value = self._get(key, default)
        if not isinstance(value, str):
            raise corrupt(self.path, f"{key} is not text")
        return value

    def numbers(self, key: str, length: int, default: float | None = None) -> list[Any]:
        """An array of `length` numbers; a scalar stands for that many of itself."""
        values = np.asarray(self._get(key, default))
        if values.dtype.kind not in "biuf" or (values.ndim and len(values) < length):
            raise corrupt(self.path, f"{key} does not hold {length} numbers")
        return values[:length].tolist() if values.ndim else [values.item()] * length

    def _get(self, key: str, default: object) -> Any:
        value = self.metadata.get(key, default)
        if value is None:
            raise ModelFileError(
                f"{self.path} lacks the key {key}, which llama.cpp's converter writes. If it was "
                "made for another tool, use a GGUF made for llama.cpp; if not, download it again."
            )
        return value

    def _read_shard(self, path: Path) -> Shard:
        mapping = _map(path)
        self._mapped[path.absolute()] = path.stat()
        header = Header(path, mapping)
        return header, locate_tensors(path, header, mapping)

    def _join_shards(self, count: int) -> None:
        name = SHARD_NAME.fullmatch(self.path.name)
        if name is None or int(name["count"]) != count:
            raise ModelFileError(
                f"{self.path} is one of {count} shards, but its name does not end in "
                f"-NNNNN-of-{count:05}.gguf, so the others can't be found. Restore its name."
            )
        self.paths = [
            self.path.with_name(f"{name['stem']}-{index:05}-of-{count:05}{name['suffix']}")
            for index in range(1, count + 1)
        ]
        self.path, self.tensors = self.paths[0], {}
        for path in self.paths:
            try:
                header, tensors = self._read_shard(path)
            except ModelNotFoundError:
                raise ModelFileError(
                    f"The shard {path} is missing. Download all {count} shards."
                ) from None
            if path == self.path:
                self.metadata = header.metadata
            self.tensors |= tensors
        expected = self.integer("split.tensors.count", len(self.tensors), minimum=0)
        if expected != len(self.tensors):
            raise corrupt(self.path, f"its shards hold {len(self.tensors)} of {expected} tensors")


def locate_tensors(path: Path, header: Header, mapping: mmap.mmap | None) -> dict[str, TensorInfo]:
    """Without a mapping, as for a file that is not downloaded yet, all their bytes read as 0."""
    alignment = header.metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1 or alignment & (alignment - 1):
        raise corrupt(path, f"its alignment, {alignment!r}, is not a power of two")
    data_start = header.end + -header.end % alignment
    tensors = {entry.name: _locate(path, mapping, entry, data_start) for entry in header.entries}
    if len(tensors) != len(header.entries):
        raise corrupt(path, "two tensors have the same name")
    return tensors


def _map(path: Path) -> mmap.mmap:
    try:
        with path.open("rb") as file:
            start = file.read(64)
            if start.startswith(b"GGUF"):
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except FileNotFoundError:
        raise ModelNotFoundError(f"{path} does not exist. Check the path.") from None
    except OSError as error:
        raise ModelFileError(f"{path} can't be read: {error.strerror}.") from None
    if start.startswith(b"version https://git-lfs"):
        raise ModelFileError(f"{path} is a Git LFS pointer, not a GGUF file. Run `git lfs pull`.")
    causes = (cause for magic, cause in _OTHER_FORMATS.items() if start.startswith(magic))
    cause = next(causes, "it does not start with GGUF" if start else "it is empty")
    raise ModelFileError(f"{path} is not a GGUF file: {cause}. Give a .gguf model file.")


def _locate(
    path: Path, mapping: mmap.mmap | None, entry: TensorEntry, data_start: int
) -> TensorInfo:
    try:
        kind = GGMLQuantizationType(entry.type_id)
    except ValueError:
        raise UnsupportedModelError(
            f"{path}: tensor {entry.name} has the unknown type {entry.type_id}. The file is "
            "corrupt, made for a fork of llama.cpp, or newer than the gguf package. Use another "
            "quantisation, or upgrade that package."
        ) from None
    block_values, block_bytes = GGML_QUANT_SIZES[kind]
    if 0 in entry.shape or entry.shape[-1] % block_values:
        raise corrupt(path, f"tensor {entry.name} can't be {kind.name} with shape {entry.shape}")
    byte_shape = (*entry.shape[:-1], entry.shape[-1] // block_values * block_bytes)
    start, size = data_start + entry.offset, math.prod(byte_shape)
    if mapping is None:
        zeros = np.broadcast_to(np.zeros(byte_shape[-1], np.uint8), byte_shape)
        return TensorInfo(entry.name, entry.shape, kind, zeros)
    if start + size > len(mapping):
        raise corrupt(
            path,
            f"tensor {entry.name} ends at byte {start + size:,}, "
            f"but the file has only {len(mapping):,}",
        )
    data = np.frombuffer(mapping, np.uint8, size, start).reshape(byte_shape)
    return TensorInfo(entry.name, entry.shape, kind, data, mapping, start)
