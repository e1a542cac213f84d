"""Weight matrices as the `host` kernels hold them: as they lie in the mapped file."""

from __future__ import annotations

import copy
import ctypes
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import mlx.core as mx
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import dequantize

from mlx_vischat.kernels.host.loops import (
    CMatrix,
    floats,
    format_address,
    like,
    load_loops,
    pointer,
)
from mlx_vischat.kernels.mlx.attention import query_blocks
from mlx_vischat.kernels.mlx.matrices import LowRank, Matrix
from mlx_vischat.kernels.specs import Array, StoredTensor

_VALUES_PER_BLOCK = 1 << 18
_TILE = 64  # As LORA_TILE in c/products.c.


class HostMatrix(Matrix):
    """The outputs of some tensors side by side. Results have the input's array type.

    This class reads any type, by unpacking a block of rows at a time with the gguf package.
    """

    def __init__(self, tensors: Sequence[StoredTensor]) -> None:
        super().__init__(sum(tensor.shape[-2] for tensor in tensors))
        self.tensors, self.width = tuple(tensors), tensors[0].shape[-1]
        self.deltas: tuple[Any, ...] = (None,) * len(tensors)
        """For each tensor, None or a LoRA's (a, b) as NumPy arrays."""

    def adapted(self, deltas: Sequence[LowRank | None]) -> HostMatrix:
        matrix = copy.copy(self)
        matrix.deltas = tuple(d and (np.array(d.a, order="C"), np.array(d.b)) for d in deltas)
        return matrix

    def __call__(self, x: Array, bias: mx.array | None = None) -> Array:
        return like(x, self._checked_product(x, None, bias))

    def routed(self, x: Array, experts: Array, is_sorted: bool) -> Array:
        return like(x, self._checked_product(x, _indices(experts, self.tensors[0].shape[0]), None))

    def split(self, x: Array, sizes: Sequence[int], bias: mx.array | None = None) -> list[Array]:
        y = self._checked_product(x, None, bias)
        return [like(x, y[..., a:b]) for a, b in pairwise(accumulate(sizes, initial=0))]

    def rows(self, ids: Array) -> Array:
        (table,) = self.tensors
        chosen = _indices(ids, table.shape[0])
        y = self._rows(chosen.ravel()).reshape(*chosen.shape, self.width)
        if delta := self.deltas[0]:
            y += delta[1][chosen] @ delta[0]
        return y if isinstance(ids, np.ndarray) else mx.array(y)

    def transposed(self, y: np.ndarray, expert: int = 0) -> np.ndarray:
        """y @ W, as a gradient needs it, from a block of unpacked rows at a time."""
        x, column = np.zeros((len(y), self.width), np.float32), 0
        for part, tensor in enumerate(self.tensors):
            outputs = tensor.shape[-2]
            for start, stop in query_blocks(outputs, self.width, 8 * _VALUES_PER_BLOCK):
                ids = np.arange(start, stop, dtype=np.int32) + expert * outputs
                x += y[:, column + start : column + stop] @ self._rows(ids, part)
            column += outputs
        return x

    def _checked_product(
        self, x: Array, experts: np.ndarray | None, bias: mx.array | None
    ) -> np.ndarray:
        inputs = np.ascontiguousarray(x, np.float32)
        if inputs.shape[-1] != self.width:
            raise ValueError(f"A matrix of {self.width} inputs got rows of {inputs.shape[-1]}.")
        y = np.empty((*inputs.shape[:-1], self.outputs), np.float32)
        self._multiply(inputs, experts, bias, y)
        return y

    def _rows(self, ids: np.ndarray, part: int = 0) -> np.ndarray:
        tensor = self.tensors[part]
        return dequantize(tensor.data.reshape(-1, tensor.data.shape[-1])[ids], tensor.type)

    def _multiply(
        self, x: np.ndarray, experts: np.ndarray | None, bias: mx.array | None, y: np.ndarray
    ) -> None:
        x, y = x.reshape(-1, self.width), y.reshape(-1, self.outputs)
        for expert in [None] if experts is None else np.unique(experts):
            rows = slice(None) if expert is None else experts == expert
            inputs, column = x[rows], 0
            for tensor, delta in zip(self.tensors, self.deltas, strict=True):
                data = tensor.data if expert is None else tensor.data[expert]
                for start, stop in query_blocks(len(data), self.width, _VALUES_PER_BLOCK):
                    block = dequantize(data[start:stop], tensor.type)
                    y[rows, column + start : column + stop] = inputs @ block.T
                if delta:
                    a, b = delta if expert is None else (factor[expert] for factor in delta)
                    y[rows, column : column + len(data)] += inputs @ a.T @ b.T
                column += len(data)
        if bias is not None:
            y += np.asarray(bias)


class PackedMatrix(HostMatrix):
    """Tensors of `PACKED_TYPES`, which the C loops multiply without unpacking them first."""

    def __init__(self, tensors: Sequence[StoredTensor], instruction_set: str, rounds: bool) -> None:
        super().__init__(tensors)
        self._loops = load_loops(instruction_set)
        parts = [
            CMatrix(
                format_address(tensor.type, instruction_set),
                tensor.data.ctypes.data,
                tensor.shape[-2],
                tensor.data.shape[-1],
                rounds and tensor.type != Type.F32,  # llama.cpp keeps these products exact too.
            )
            for tensor in tensors
        ]
        self.parts = (CMatrix * len(parts))(*parts)

    def adapted(self, deltas: Sequence[LowRank | None]) -> HostMatrix:
        matrix = super().adapted(deltas)
        matrix.parts, tiled = type(self.parts).from_buffer_copy(self.parts), []
        for part, delta in zip(matrix.parts, matrix.deltas, strict=True):
            if delta:
                a, b = delta
                *stack, outputs, part.rank = b.shape
                padded = np.pad(b, [(0, 0)] * len(stack) + [(0, -outputs % _TILE), (0, 0)])
                tiled.append(padded.reshape(-1, _TILE, part.rank).swapaxes(1, 2).copy())
                part.a, part.b = a.ctypes.data, tiled[-1].ctypes.data
        matrix.tiled = tuple(tiled)  # Keeps what the parts point at.
        return matrix

    def _rows(self, ids: np.ndarray, part: int = 0) -> np.ndarray:
        y = np.empty((len(ids), self.width), np.float32)
        matrix = ctypes.byref(self.parts[part])
        self._loops.decode_rows(matrix, self.width, pointer(ids), len(ids), pointer(y))
        return y

    def _multiply(
        self, x: np.ndarray, experts: np.ndarray | None, bias: mx.array | None, y: np.ndarray
    ) -> None:
        parts, width = self.parts, self.width
        chosen = None if experts is None else pointer(experts)
        if not self._loops.multiply(
            parts, len(parts), width, pointer(x), x.size // width, chosen, floats(bias), pointer(y)
        ):
            raise MemoryError


def _indices(ids: Array, limit: int) -> np.ndarray:
    """Checked here, since the C loops would read outside the file."""
    chosen = np.asarray(ids)
    if chosen.size and not 0 <= chosen.min() <= chosen.max() < limit:
        raise IndexError(f"An index is outside 0 to {limit - 1}.")
    return chosen.astype(np.int32, order="C")
