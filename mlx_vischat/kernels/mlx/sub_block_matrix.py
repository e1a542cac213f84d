"""A matrix of sub-blocks: multiplied as it is for a few rows, and unpacked for many."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_vischat.kernels.metal import sub_block as metal
from mlx_vischat.kernels.mlx import sub_blocks
from mlx_vischat.kernels.mlx.matrices import Matrix, routed_product
from mlx_vischat.kernels.mlx.sub_blocks import Format, SubBlocks

# Beyond this many rows, unpacking once costs less than passing over the weights again and again.
_FEW_ROWS = 32
# Each routed row makes a pass of its own, so a stack repays unpacking sooner.
_FEW_ROWS_AN_EXPERT = 4
UNPACKED_VALUES = 128 << 20
"""The most weights that are unpacked at once."""
# The plain operations hold several float32 arrays of the size that they unpack.
_PLAIN_SHARE = 8


class SubBlockMatrix(Matrix):
    is_quantised = True

    def __init__(self, form: Format, dtype: mx.Dtype, *arrays: mx.array) -> None:
        """`arrays` are those of `SubBlocks`."""
        super().__init__(arrays[0].shape[-2])
        self.format, self.dtype = form, dtype
        for name, array in zip(SubBlocks._fields[1:], arrays, strict=False):
            self[name] = array
        self.freeze()

    @property
    def weight(self) -> SubBlocks:
        return SubBlocks(self.format, *self.values())

    def __call__(self, x: mx.array, bias: mx.array | None = None) -> mx.array:
        flat = x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
        y = self._differentiable(self._product, mx.matmul)(flat)
        y = y if x.ndim == 2 else y.reshape(*x.shape[:-1], self.outputs)
        return y if bias is None else y + bias

    def rows(self, ids: mx.array) -> mx.array:
        return self._unpacker(self.dtype)[0](self.weight, ids, self.dtype)

    def routed(self, x: mx.array, experts: mx.array, is_sorted: bool) -> mx.array:
        return self._differentiable(
            lambda rows: self._routed(rows, experts, is_sorted),
            lambda rows, block: routed_product(rows, block.swapaxes(1, 2), experts, is_sorted),
        )(x)

    def _differentiable(
        self,
        product: Callable[[mx.array], mx.array],
        transposed: Callable[[mx.array, mx.array], mx.array],
    ) -> Any:
        """`product` with a vjp, which Metal kernels lack. It unpacks again, to keep no floats."""

        def vjp(x: mx.array, cotangent: mx.array, _: mx.array) -> mx.array:
            total = mx.zeros_like(x)
            unpack, limit = self._unpacker(x.dtype)
            for outputs, ids in self._blocks(limit):
                block = unpack(self.weight, mx.depends(ids, [cotangent, total]), x.dtype)
                total = total + transposed(cotangent[:, outputs], block)
            return total

        function = mx.custom_function(product)
        function.vjp(vjp)
        return function

    def _product(self, x: mx.array) -> mx.array:
        if not 0 < len(x) <= _FEW_ROWS:
            return self._unpacked(x, lambda block: x @ block.T)
        if metal.product_passes(x, self.weight):
            return metal.product(x, self.weight)
        limit = UNPACKED_VALUES // _PLAIN_SHARE
        return self._in_blocks(x, limit, lambda w, ids: sub_blocks.plain_product(x, w, ids))

    def _routed(self, x: mx.array, experts: mx.array, is_sorted: bool) -> mx.array:
        stack, count = self.weight, len(self.words)
        if 0 < len(x) <= _FEW_ROWS_AN_EXPERT * count and metal.product_passes(x, stack):
            return metal.product(x, stack, experts)
        if 0 < len(x) <= min(count, _FEW_ROWS):
            return sub_blocks.plain_routed(x, stack, experts)
        if len(x) and self.format.bits == 6 and x.dtype != mx.float32:  # It rounds the offsets.
            return sub_blocks.routed_six_bits(x, stack, experts, is_sorted)
        return self._unpacked(x, lambda block: routed_product(x, block, experts, is_sorted))

    def _unpacker(self, dtype: mx.Dtype) -> tuple[Callable[..., mx.array], int]:
        """A function that unpacks rows, and the most weights to give it at once."""
        if metal.unpack_passes(self.format, dtype):
            return metal.unpack, UNPACKED_VALUES
        return sub_blocks.plain_unpack, UNPACKED_VALUES // _PLAIN_SHARE

    def _unpacked(self, x: mx.array, multiply: Callable[[mx.array], mx.array]) -> mx.array:
        unpack, limit = self._unpacker(x.dtype)
        return self._in_blocks(x, limit, lambda weight, ids: multiply(unpack(weight, ids, x.dtype)))

    def _in_blocks(
        self, x: mx.array, limit: int, product: Callable[[SubBlocks, mx.array], mx.array]
    ) -> mx.array:
        blocks = [x]
        for _, ids in self._blocks(limit):
            # Depending on the step before keeps MLX from unpacking everything first, with no wait.
            blocks.append(product(self.weight, mx.depends(ids, blocks[-1])))
        return blocks[1] if len(blocks) == 2 else mx.concatenate(blocks[1:], axis=1)

    def _blocks(self, limit: int) -> Iterator[tuple[slice, mx.array]]:
        """Runs of outputs with at most `limit` weights over all experts, and their rows' ids."""
        shape = self.words.shape[:-1]
        ids = np.arange(np.prod(shape), dtype=np.uint32).reshape(shape)
        step = max(1, limit * self.outputs // (ids.size * self.weight.inputs))
        for start in range(0, self.outputs, step):
            yield slice(start, start + step), mx.array(ids[..., start : start + step])
