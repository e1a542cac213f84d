"""Weight matrices as the `host` kernels hold them: as they lie in the mapped file."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise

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
from mlx_vischat.kernels.mlx.matrices import Matrix
from mlx_vischat.kernels.specs import Array, StoredTensor

_VALUES_PER_BLOCK = 1 << 18


class HostMatrix(Matrix):
    """The outputs of some tensors side by side. Results have the input's array type.

    This class reads any type, by unpacking a block of rows at a time with the gguf package.
    """

    def __init__(self, tensors: Sequence[StoredTensor]) -> None:
        super().__init__(sum(tensor.shape[-2] for tensor in tensors))
        self.tensors, self.width = tuple(tensors), tensors[0].shape[-1]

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
        return y if isinstance(ids, np.ndarray) else mx.array(y)

    def _checked_product(
        self, x: Array, experts: np.ndarray | None, bias: mx.array | None
    ) -> np.ndarray:
        inputs = np.ascontiguousarray(x, np.float32)
        if inputs.shape[-1] != self.width:
            raise ValueError(f"A matrix of {self.width} inputs got rows of {inputs.shape[-1]}.")
        y = np.empty((*inputs.shape[:-1], self.outputs), np.float32)
        self._multiply(inputs, experts, bias, y)
        return y

    def _rows(self, ids: np.ndarray) -> np.ndarray:
        return self.tensors[0].floats(ids)

    def _multiply(
        self, x: np.ndarray, experts: np.ndarray | None, bias: mx.array | None, y: np.ndarray
    ) -> None:
        x, y = x.reshape(-1, self.width), y.reshape(-1, self.outputs)
        for expert in [None] if experts is None else np.unique(experts):
            rows = slice(None) if expert is None else experts == expert
            inputs, column = x[rows], 0
            for tensor in self.tensors:
                data = tensor.data if expert is None else tensor.data[expert]
                for start, stop in query_blocks(len(data), self.width, _VALUES_PER_BLOCK):
                    block = dequantize(data[start:stop], tensor.type)
                    y[rows, column + start : column + stop] = inputs @ block.T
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

    def _rows(self, ids: np.ndarray) -> np.ndarray:
        y = np.empty((len(ids), self.width), np.float32)
        self._loops.decode_rows(self.parts, self.width, pointer(ids), len(ids), pointer(y))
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
