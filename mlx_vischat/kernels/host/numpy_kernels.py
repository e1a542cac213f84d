"""The `host` kernels where there is no C compiler: exact, small in memory, and slow.

MLX's Linux wheel multiplies matrices about a hundred times slower than NumPy's BLAS does, so
products and attention go to NumPy. Everything else is the `mlx` set's.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import mlx.core as mx
import numpy as np
from gguf import GGMLQuantizationType

from mlx_vischat.kernels.host.matrices import HostMatrix
from mlx_vischat.kernels.mlx.attention import Visibility, query_blocks
from mlx_vischat.kernels.mlx.kernels import Kernels
from mlx_vischat.kernels.mlx.matrices import Deltas, Matrix
from mlx_vischat.kernels.specs import Plan, StoredTensor, file_bytes

_SCORES_PER_BLOCK = 1 << 22


class NumpyKernels(Kernels):
    name = "host"
    batches_sequences = False

    def __init__(self, dtype: object = None) -> None:
        super().__init__(dtype)
        self.dtype = self.precision = mx.float32
        self.prefill_rows = 1024

    def describe(self) -> str:
        return f"{super().describe()}, NumPy without the C loops"

    def plan(self, kind: GGMLQuantizationType, shape: tuple[int, ...], dtype: mx.Dtype) -> Plan:
        mapped = file_bytes(kind, math.prod(shape))
        return Plan("mapped file", mapped, True, lambda tensor: self._matrix([tensor]))

    def join(self, matrices: Sequence[Matrix]) -> Matrix:
        return self._matrix([tensor for matrix in matrices for tensor in matrix.tensors])

    def adapt(self, matrix: Matrix, deltas: Deltas, dtype: mx.Dtype) -> Matrix:
        return matrix.adapted([delta for _, delta in deltas])

    def matmul(self, a: mx.array, b: mx.array) -> mx.array:
        return mx.array(np.asarray(a) @ np.asarray(b))

    def attention(
        self, q: mx.array, k: mx.array, v: mx.array, scale: float, visibility: Visibility
    ) -> mx.array:
        batch, heads, queries, size = q.shape
        key_heads, keys = k.shape[1:3]
        grouped = np.asarray(q).reshape(batch, key_heads, -1, queries, size) * np.float32(scale)
        all_k, all_v = np.asarray(k)[:, :, None], np.asarray(v)[:, :, None]
        y = np.empty_like(grouped)
        for start, stop in query_blocks(queries, batch * heads * keys, _SCORES_PER_BLOCK):
            seen = slice(*visibility.key_range(start, stop, queries, keys))
            scores = grouped[..., start:stop, :] @ all_k[..., seen, :].swapaxes(-1, -2)
            if (mask := visibility.block_mask(start, stop, queries, keys)) is not None:
                np.copyto(scores, -np.inf, where=~mask)
            scores -= scores.max(-1, keepdims=True)
            totals = np.exp(scores, out=scores).sum(-1, keepdims=True)
            y[..., start:stop, :] = scores @ all_v[..., seen, :] / totals
        return mx.array(y.reshape(q.shape))

    def _matrix(self, tensors: Sequence[StoredTensor]) -> HostMatrix:
        return HostMatrix(tensors)
