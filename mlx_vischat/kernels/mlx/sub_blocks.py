"""The quant types that MLX's groups of 32 can't hold exactly, and their plain MLX operations.

Q2_K, Q3_K and Q6_K have a scale for each sub-block of 16 values, and IQ4's values come from a
codebook. All are held alike: a value is block_scale * scale * level(q) - block_min * min.

IQ2 and IQ3 take 8 or 4 magnitudes at a time from a grid. A sub-block's words hold the low byte of
each grid index and then 16 sign bits. Its scale byte holds s, for a scale of 2s + 1, in its low
half, and the indices' high bits in its high half.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import quants

from mlx_vischat.kernels.mlx.compiled import chain
from mlx_vischat.kernels.mlx.matrices import GROUP_SIZE

SUB_BLOCK = 16


@dataclass(frozen=True)
class Format:
    """level(q) is `codebook[q]` if there is a codebook, else q - `zero`."""

    name: str
    bits: int
    zero: int = 0
    codebook: tuple[int, ...] = ()
    has_mins: bool = False
    block: int = 256
    grid_unit: float = 0
    """What a magnitude of the grid is multiplied by. 0 for a type without a grid."""

    def nbytes(self, values: int) -> int:
        scale_bytes = values // SUB_BLOCK + 2 * values // self.block
        return values * self.bits // 8 + scale_bytes * (2 if self.has_mins else 1)


FORMATS = {
    Type.Q2_K: Format("Q2_K", 2, has_mins=True),
    Type.Q3_K: Format("Q3_K", 3, zero=4),
    Type.Q6_K: Format("Q6_K", 6, zero=32),
    Type.IQ4_NL: Format("IQ4_NL", 4, codebook=quants.IQ4_NL.kvalues, block=32),
    Type.IQ4_XS: Format("IQ4_XS", 4, codebook=quants.IQ4_NL.kvalues),
    Type.IQ2_XXS: Format("IQ2_XXS", 2, grid_unit=1 / 8),
    Type.IQ2_XS: Format("IQ2_XS", 2, grid_unit=1 / 8),
    Type.IQ2_S: Format("IQ2_S", 2, grid_unit=1 / 8),
    Type.IQ3_XXS: Format("IQ3_XXS", 3, grid_unit=1 / 4),
    Type.IQ3_S: Format("IQ3_S", 3, grid_unit=1),
}


@functools.cache
def grid_of(form: Format) -> np.ndarray:
    """uint8 [entries, 8 or 4], from the gguf package."""
    kind = getattr(quants, form.name)
    kind.init_grid()
    return kind.grid.reshape(kind.grid_shape).astype(np.uint8)


class SubBlocks(NamedTuple):
    """A matrix's arrays, a row for each output. A stack has one more axis in front."""

    format: Format
    words: mx.array
    """uint32: each row's q as one little-endian bit stream."""
    scales: mx.array
    """int8, one for each sub-block."""
    block_scales: mx.array
    """float16, one for each block."""
    mins: mx.array | None = None
    block_mins: mx.array | None = None

    @property
    def arrays(self) -> list[mx.array]:
        return [array for array in self[1:] if isinstance(array, mx.array)]

    @property
    def inputs(self) -> int:
        return self.scales.shape[-1] * SUB_BLOCK

    def take(self, ids: mx.array) -> SubBlocks:
        """The given rows; a stack's rows are counted straight through its experts."""
        return SubBlocks(self.format, *(a.flatten(0, -2)[ids] for a in self.arrays))


def plain_unpack(weight: SubBlocks, ids: mx.array, dtype: mx.Dtype) -> mx.array:
    """The given rows as floats, [*ids.shape, inputs]."""
    weight, form = weight.take(ids), weight.format
    if form.grid_unit:
        return _unpack_grid(weight).astype(dtype)
    ones = mx.ones((*ids.shape, weight.inputs // GROUP_SIZE), mx.float32)
    levels = mx.dequantize(weight.words, ones, -form.zero * ones, GROUP_SIZE, form.bits)
    if form.codebook:
        levels = mx.array(form.codebook, mx.float32)[levels.astype(mx.uint8)]
    scales, mins = _wide_scales(weight)
    values = levels.reshape(*scales.shape, SUB_BLOCK) * scales[..., None]
    return (values if mins is None else values - mins[..., None]).flatten(-2).astype(dtype)


def plain_product(x: mx.array, weight: SubBlocks, ids: mx.array) -> mx.array:
    """A few rows of x times the given rows of a matrix, transposed.

    With evenly spaced levels this is two stock quantised products over the same words, each with x
    zeroed in one half of every group.
    """
    wide, form = x.astype(mx.float32), weight.format
    if form.codebook or form.grid_unit:
        return (wide @ plain_unpack(weight, ids, mx.float32).T).astype(x.dtype)
    weight = weight if len(ids) == len(weight.words) else weight.take(ids)
    scales, mins = _wide_scales(weight)
    offsets = scales * -form.zero if mins is None else -mins
    half_of_group = mx.arange(x.shape[1]) // SUB_BLOCK % 2
    first, second = (
        mx.quantized_matmul(
            mx.where(half_of_group == half, wide, 0),
            weight.words,
            scales[:, half::2],
            offsets[:, half::2],
            group_size=GROUP_SIZE,
            bits=form.bits,
        )
        for half in (0, 1)
    )
    return (first + second).astype(x.dtype)


def plain_routed(x: mx.array, stack: SubBlocks, experts: mx.array) -> mx.array:
    """Row i of x through the matrix of experts[i], which is unpacked for it."""
    outputs = stack.words.shape[1]
    ids = experts.astype(mx.uint32)[:, None] * outputs + mx.arange(outputs, dtype=mx.uint32)
    chosen = plain_unpack(stack, ids, mx.float32)
    return (chosen @ x.astype(mx.float32)[..., None])[..., 0].astype(x.dtype)


def routed_six_bits(x: mx.array, stack: SubBlocks, experts: mx.array, is_sorted: bool) -> mx.array:
    """`plain_routed` for Q6_K, as one stock product that reads the words as they are.

    A sub-block's 16 values of 6 bits are also a group of 32 values of 3 bits: q = low + 8 * high.
    So each input meets `low` at an eighth of its size and `high` at its whole size.
    """
    by_block = stack.scales.reshape(*stack.block_scales.shape, -1)
    scales, offsets = _three_bit_factors(by_block, stack.block_scales[..., None], x[:1, :1])
    doubled = (x[..., None] * mx.array([1 / 8, 1], x.dtype)).reshape(len(x), 1, -1)
    return mx.gather_qmm(
        doubled,
        stack.words,
        scales.flatten(-2),
        offsets.flatten(-2),
        rhs_indices=experts,
        group_size=GROUP_SIZE,
        bits=3,
        sorted_indices=is_sorted,
    )[:, 0]


@chain
def _three_bit_factors(
    scales: mx.array, block_scales: mx.array, like: mx.array
) -> tuple[mx.array, mx.array]:
    """A group's offset meets 9/8 of each input, and must come to -32 times the scale."""
    wide = scales * block_scales.astype(mx.float32)
    return (8 * wide).astype(like.dtype), (-32 * 8 / 9 * wide).astype(like.dtype)


def _unpack_grid(weight: SubBlocks) -> mx.array:
    form, grid = weight.format, grid_of(weight.format)
    count = SUB_BLOCK // grid.shape[1]
    packed = weight.words.view(mx.uint8).reshape(*weight.scales.shape, 2 * form.bits)
    high = weight.scales.view(mx.uint8)[..., None] >> mx.arange(4, 8, 4 // count)
    indices = packed[..., :count] | (high & (len(grid) // 256 - 1)) << 8
    is_negative = (packed[..., count:, None] >> mx.arange(8, dtype=mx.uint8) & 1).flatten(-2)
    scales, _ = _wide_scales(weight._replace(scales=2 * (weight.scales & 15) + 1))
    values = mx.array(grid)[indices].flatten(-2) * (scales * form.grid_unit)[..., None]
    return mx.where(is_negative, -values, values).flatten(-2)


def _wide_scales(weight: SubBlocks) -> tuple[mx.array, mx.array | None]:
    """Each sub-block's whole scale and minimum in float32, which holds them exactly."""

    def times(small: mx.array, of_block: mx.array) -> mx.array:
        by_block = small.reshape(*of_block.shape, weight.format.block // SUB_BLOCK)
        return (by_block * of_block.astype(mx.float32)[..., None]).flatten(-2)

    scales = times(weight.scales, weight.block_scales)
    if weight.mins is None or weight.block_mins is None:
        return scales, None
    return scales, times(weight.mins, weight.block_mins)
