"""Parse one GGUF file's header. Every count is checked against the bytes that remain."""

from __future__ import annotations

import mmap
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFValueType

from mlx_vischat.errors import ModelFileError

_SCALARS: dict[int, struct.Struct] = {
    GGUFValueType.UINT8: struct.Struct("<B"),
    GGUFValueType.INT8: struct.Struct("<b"),
    GGUFValueType.UINT16: struct.Struct("<H"),
    GGUFValueType.INT16: struct.Struct("<h"),
    GGUFValueType.UINT32: struct.Struct("<I"),
    GGUFValueType.INT32: struct.Struct("<i"),
    GGUFValueType.FLOAT32: struct.Struct("<f"),
    GGUFValueType.BOOL: struct.Struct("<?"),
    GGUFValueType.UINT64: struct.Struct("<Q"),
    GGUFValueType.INT64: struct.Struct("<q"),
    GGUFValueType.FLOAT64: struct.Struct("<d"),
}
_U32 = _SCALARS[GGUFValueType.UINT32]
_U64 = _SCALARS[GGUFValueType.UINT64]
_SMALLEST_KEY_BYTES = 13
_SMALLEST_TENSOR_BYTES = 24
_MAX_DIMENSIONS = 4
# Far above any real file, so that a corrupt count in a file of many gigabytes still fails quickly.
_MAX_ENTRIES = 1 << 20
_MAX_ARRAY_ITEMS = 1 << 24
_MAX_STRING_BYTES = 1 << 27


def corrupt(path: Path, cause: str) -> ModelFileError:
    return ModelFileError(f"{path} is cut off or corrupt: {cause}. Download it again.")


@dataclass(frozen=True)
class TensorEntry:
    name: str
    shape: tuple[int, ...]
    type_id: int
    offset: int


class _StringArray:
    """A vocabulary-sized list of strings, left undecoded until someone asks for it."""

    def __init__(self, buffer: mmap.mmap | bytes, starts: list[int]) -> None:
        self._buffer = buffer
        self._starts = np.array(starts)

    def decode(self) -> list[str]:
        buffer, starts = self._buffer, self._starts.tolist()
        return [
            buffer[start + _U64.size : end].decode("utf-8", "surrogateescape")
            for start, end in pairwise(starts)
        ]


class Metadata(Mapping[str, Any]):
    """Scalars are Python values, numeric arrays NumPy arrays, string arrays lists."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values

    def __getitem__(self, key: str) -> Any:
        value = self._values[key]
        if isinstance(value, _StringArray):
            value = self._values[key] = value.decode()
        return value

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


class Header:
    def __init__(self, path: Path, buffer: mmap.mmap | bytes) -> None:
        self._path = path
        self._buffer = buffer
        self.end = 4
        self.version = self._read_version()
        tensor_count = self._count("tensors", _SMALLEST_TENSOR_BYTES, _MAX_ENTRIES)
        key_count = self._count("metadata keys", _SMALLEST_KEY_BYTES, _MAX_ENTRIES)
        values: dict[str, Any] = {}
        for _ in range(key_count):
            key = self._string()
            if key in values:
                raise corrupt(path, f"the key {key[:80]!r} appears twice")
            values[key] = self._value(self._scalar(_U32))
        self.metadata = Metadata(values)
        self.entries = [self._tensor_entry() for _ in range(tensor_count)]

    def _read_version(self) -> int:
        version: int = self._scalar(_U32)
        if version in (2, 3):
            return version
        if version in (2 << 24, 3 << 24):
            raise ModelFileError(f"{self._path} is a big-endian GGUF. Use a little-endian file.")
        raise ModelFileError(
            f"{self._path} is GGUF version {version}; versions 2 and 3 are supported. "
            "Download or convert it again."
        )

    def _take(self, size: int) -> int:
        start = self.end
        if size > len(self._buffer) - start:
            raise corrupt(self._path, "the header runs past the end of the file")
        self.end += size
        return start

    def _scalar(self, layout: struct.Struct) -> Any:
        return layout.unpack_from(self._buffer, self._take(layout.size))[0]

    def _count(self, what: str, item_bytes: int, limit: int) -> int:
        count: int = self._scalar(_U64)
        if count > limit or count * item_bytes > len(self._buffer) - self.end:
            raise corrupt(self._path, f"the header claims {count:,} {what}, more than it can hold")
        return count

    def _string(self) -> str:
        start = self._take(self._count("bytes of text", 1, _MAX_STRING_BYTES))
        return self._buffer[start : self.end].decode("utf-8", "surrogateescape")

    def _layout(self, type_id: int) -> struct.Struct:
        if type_id not in _SCALARS:
            raise corrupt(self._path, f"a metadata value has the unknown type {type_id}")
        return _SCALARS[type_id]

    def _value(self, type_id: int) -> Any:
        if type_id == GGUFValueType.STRING:
            return self._string()
        if type_id != GGUFValueType.ARRAY:
            return self._scalar(self._layout(type_id))
        item_type = self._scalar(_U32)
        if item_type == GGUFValueType.STRING:
            return self._string_array()
        layout = self._layout(item_type)
        start = self._take(self._count("array items", layout.size, _MAX_ARRAY_ITEMS) * layout.size)
        return np.frombuffer(self._buffer[start : self.end], layout.format)

    def _string_array(self) -> _StringArray:
        count = self._count("strings", _U64.size, _MAX_ARRAY_ITEMS)
        buffer, length_at, position = self._buffer, _U64.unpack_from, self.end
        starts = [position]
        try:
            for _ in range(count):
                position += 8 + length_at(buffer, position)[0]
                starts.append(position)
        except (struct.error, OverflowError):
            raise corrupt(self._path, "a list of strings runs past the end of the file") from None
        self._take(position - self.end)
        return _StringArray(buffer, starts)

    def _tensor_entry(self) -> TensorEntry:
        name = self._string()
        rank = self._scalar(_U32)
        if rank > _MAX_DIMENSIONS:
            raise corrupt(self._path, f"tensor {name[:80]!r} claims {rank} dimensions")
        fastest_first = [self._scalar(_U64) for _ in range(rank)] or [1]
        return TensorEntry(
            name, tuple(reversed(fastest_first)), self._scalar(_U32), self._scalar(_U64)
        )
