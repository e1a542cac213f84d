"""Weight matrices: what every kernel set offers, and those that MLX's stock kernels multiply."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Sequence
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import mlx.core as mx

from mlx_vischat.kernels.module import Module

GROUP_SIZE = 32


class Matrix(Module):
    """A weight [outputs, inputs], or a stack [experts, outputs, inputs], in any storage."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.outputs = outputs

    def __call__(self, x: mx.array, bias: mx.array | None = None) -> mx.array:
        """x @ W.T + bias."""
        raise NotImplementedError

    def rows(self, ids: mx.array) -> mx.array:
        """The given rows as floats; the others are never unpacked."""
        raise NotImplementedError

    def routed(self, x: mx.array, experts: mx.array, is_sorted: bool) -> mx.array:
        """Row i of x [n, inputs] through the matrix of experts[i]."""
        raise NotImplementedError

    def split(
        self, x: mx.array, sizes: Sequence[int], bias: mx.array | None = None
    ) -> list[mx.array]:
        """The product, cut into pieces of these widths."""
        return list(mx.split(self(x, bias), list(accumulate(sizes[:-1])), axis=-1))


class JoinedMatrix(Matrix):
    """Projections of different storage that multiply as one, their outputs side by side."""

    def __init__(self, parts: Sequence[Matrix]) -> None:
        super().__init__(sum(part.outputs for part in parts))
        self.parts = list(parts)

    def __call__(self, x: mx.array, bias: mx.array | None = None) -> mx.array:
        return self.split(x, [self.outputs], bias)[0]

    def split(
        self, x: mx.array, sizes: Sequence[int], bias: mx.array | None = None
    ) -> list[mx.array]:
        """Only a piece that spans several parts is copied."""
        ranges = pairwise(accumulate((part.outputs for part in self.parts), initial=0))
        products = [
            (part(x, None if bias is None else bias[start:stop]), start, stop)
            for part, (start, stop) in zip(self.parts, ranges, strict=True)
        ]
        pieces = []
        for low, high in pairwise(accumulate(sizes, initial=0)):
            overlaps = [
                y if low <= start and stop <= high else y[..., max(low - start, 0) : high - start]
                for y, start, stop in products
                if start < high and low < stop
            ]
            pieces.append(overlaps[0] if len(overlaps) == 1 else mx.concatenate(overlaps, axis=-1))
        return pieces


class DenseMatrix(Matrix):
    def __init__(self, weight: mx.array) -> None:
        super().__init__(weight.shape[-2])
        self.weight = weight

    def __call__(self, x: mx.array, bias: mx.array | None = None) -> mx.array:
        return x @ self.weight.T if bias is None else mx.addmm(bias, x, self.weight.T)

    def rows(self, ids: mx.array) -> mx.array:
        return self.weight[ids]

    def routed(self, x: mx.array, experts: mx.array, is_sorted: bool) -> mx.array:
        return routed_product(x, self.weight, experts, is_sorted)


def routed_product(x: mx.array, stack: mx.array, experts: mx.array, is_sorted: bool) -> mx.array:
    x, stack = x[:, None], stack.swapaxes(-1, -2)
    if mx.default_device() == mx.cpu and x.dtype != mx.float32:
        # The CPU backend gathers float32 only.
        return (x @ stack[experts])[:, 0]
    return mx.gather_mm(x, stack, rhs_indices=experts, sorted_indices=is_sorted)[:, 0]


class GroupedMatrix(Matrix):
    """MLX's own quantised forms, with a scale for each group of 32 values.

    With `offsets` a value is scale * q + offset. Without them the form is MXFP4.
    """

    is_quantised = True

    def __init__(
        self,
        bits: int,
        dtype: mx.Dtype,
        words: mx.array,
        scales: mx.array,
        offsets: mx.array | None = None,
    ) -> None:
        super().__init__(words.shape[-2])
        self.bits, self.dtype, self.mode = bits, dtype, "mxfp4" if offsets is None else "affine"
        self.words, self.scales, self.offsets = words, scales, offsets
        self.freeze()

    def __call__(self, x: mx.array, bias: mx.array | None = None) -> mx.array:
        y = mx.quantized_matmul(
            x, self.words, self.scales, self.offsets, True, GROUP_SIZE, self.bits, self.mode
        )
        return y if bias is None else y + bias

    def rows(self, ids: mx.array) -> mx.array:
        return mx.dequantize(
            self.words[ids],
            self.scales[ids],
            None if self.offsets is None else self.offsets[ids],
            group_size=GROUP_SIZE,
            bits=self.bits,
            mode=self.mode,
            dtype=self.dtype,
        )

    def routed(self, x: mx.array, experts: mx.array, is_sorted: bool) -> mx.array:
        return mx.gather_qmm(
            x[:, None],
            self.words,
            self.scales,
            self.offsets,
            rhs_indices=experts,
            group_size=GROUP_SIZE,
            bits=self.bits,
            mode=self.mode,
            sorted_indices=is_sorted,
        )[:, 0]


class LowRank(NamedTuple):
    """b @ a, a LoRA's change to a matrix or to each of a stack."""

    a: mx.array
    """[rank, inputs]."""
    b: mx.array
    """[outputs, rank]."""


Deltas = Sequence[tuple[int, LowRank | None]]
"""For each tensor in a matrix, its outputs and its change."""


class AdaptedMatrix(Matrix):
    """base + b @ a, which is never formed. The tensors share two products, so b is in blocks."""

    def __init__(self, base: Matrix, deltas: Deltas, dtype: mx.Dtype) -> None:
        super().__init__(base.outputs)
        self.base = base
        self.a = mx.concatenate([d.a for _, d in deltas if d], axis=-2).astype(dtype)
        *stack, rank, _ = self.a.shape
        blocks, first = [], 0
        for outputs, delta in deltas:
            b = delta.b if delta else mx.zeros((*stack, outputs, 0))
            sides = mx.zeros((*stack, outputs, rank - b.shape[-1]))
            blocks.append(mx.concatenate([sides[..., :first], b, sides[..., first:]], axis=-1))
            first += b.shape[-1]
        self.b = mx.concatenate(blocks, axis=-2).astype(dtype)

    def __call__(self, x: mx.array, bias: mx.array | None = None) -> mx.array:
        return mx.addmm(self.base(x, bias), x @ self.a.T, self.b.T).astype(x.dtype)

    def rows(self, ids: mx.array) -> mx.array:
        return self.base.rows(ids) + self.b[ids] @ self.a

    def routed(self, x: mx.array, experts: mx.array, is_sorted: bool) -> mx.array:
        low = routed_product(x, self.a, experts, is_sorted)
        delta = routed_product(low, self.b, experts, is_sorted)
        return self.base.routed(x, experts, is_sorted) + delta


def fuse(matrices: Sequence[Matrix]) -> Matrix:
    """One matrix with the outputs of all. Neighbours of one storage share a launch."""
    parts = [_concatenated(list(alike)) for _, alike in groupby(matrices, _storage)]
    return parts[0] if len(parts) == 1 else JoinedMatrix(parts)


def _storage(matrix: Matrix) -> Hashable:
    """Equal for matrices that differ only in their outputs."""
    arrays = tuple((name, a.dtype, a.shape[-1]) for name, a in matrix.parameters().items())
    return type(matrix), arrays, getattr(matrix, "format", None)


def _concatenated(matrices: Sequence[Matrix]) -> Matrix:
    if len(matrices) == 1:
        return matrices[0]
    fused = copy.copy(matrices[0])
    fused.outputs = sum(matrix.outputs for matrix in matrices)
    for name in fused.parameters():
        fused[name] = mx.concatenate([matrix[name] for matrix in matrices], axis=-2)
    mx.async_eval(fused.parameters())
    return fused
