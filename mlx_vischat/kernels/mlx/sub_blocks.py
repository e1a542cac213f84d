"""The quant types that MLX's groups of 32 can't hold exactly, and their plain MLX operations.

Q2_K, Q3_K and Q6_K have a scale for each sub-block of 16 values, and IQ4's values come from a
codebook. All are held alike: a value is block_scale * scale * level(q) - block_min * min.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
from gguf import GGMLQuantizationType as Type
from gguf.quants import IQ4_NL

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

    def nbytes(self, values: int) -> int:
        scale_bytes = values // SUB_BLOCK + 2 * values // self.block
        return values * self.bits // 8 + scale_bytes * (2 if self.has_mins else 1)


FORMATS = {
    Type.Q2_K: Format("Q2_K", 2, has_mins=True),
    Type.Q3_K: Format("Q3_K", 3, zero=4),
    Type.Q6_K: Format("Q6_K", 6, zero=32),
    Type.IQ4_NL: Format("IQ4_NL", 4, codebook=IQ4_NL.kvalues, block=32),
    Type.IQ4_XS: Format("IQ4_XS", 4, codebook=IQ4_NL.kvalues),
}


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
    ones = mx.ones((*ids.shape, weight.inputs // GROUP_SIZE), mx.float32)
    levels = mx.dequantize(weight.words, ones, -form.zero * ones, GROUP_SIZE, form.bits)
    if form.codebook:
        levels = mx.array(form.codebook, mx.float32)[levels.astype(mx.uint8)]
    scales, mins = _wide_scales(weight)
    values = levels.reshape(*scales.shape, SUB_BLOCK) * scales[..., None]
    return (values if mins is None else values - mins[..., None]).flatten(-2).astype(dtype)


def plain_product(x: mx.array, weight: SubBlocks, ids: mx.array) -> mx.array:
    """A few rows of x times the given rows of a matrix, transposed.

    Without a codebook this is two stock quantised products over the same words, each with x
    zeroed in one half of every group.
    """
    wide, form = x.astype(mx.float32), weight.format
    if form.codebook:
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


def _wide_scales(weight: SubBlocks) -> tuple[mx.array, mx.array | None]:
    """Each sub-block's whole scale and minimum in float32, which holds them exactly."""

    def times(small: mx.array, of_block: mx.array) -> mx.array:
        by_block = small.reshape(*of_block.shape, weight.format.block // SUB_BLOCK)
        return (by_block * of_block.astype(mx.float32)[..., None]).flatten(-2)

    scales = times(weight.scales, weight.block_scales)
    if weight.mins is None or weight.block_mins is None:
        return scales, None
    return scales, times(weight.mins, weight.block_mins)
