"""One tensor in a memory-mapped GGUF file."""

from __future__ import annotations

import math
import mmap
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from gguf import GGMLQuantizationType, dequantize

_VALUES_PER_CHUNK = 1 << 21
# Reading a chunk can map pages this far before it again, so they are released with it.
_LARGEST_PAGE = 2 << 20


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

        Each chunk's pages leave resident memory once the next chunk is asked for.
        """
        data = self.data.reshape(-1, self.data.shape[-1])
        matrix = replace(self, shape=(len(data), self.shape[-1]), data=data)
        step = max(1, values // self.shape[-1])
        for start in range(0, len(data), step):
            chunk = matrix.rows(start, start + step)
            yield slice(start, start + chunk.shape[0]), chunk
            if self._mapping is None:
                continue
            first_page = chunk._start - chunk._start % _LARGEST_PAGE
            length = chunk._start + chunk.data.nbytes - first_page
            self._mapping.madvise(mmap.MADV_DONTNEED, first_page, length)
