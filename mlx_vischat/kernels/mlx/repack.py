"""Turn GGUF quant blocks into the arrays that the `mlx` kernels multiply.

The work is in MLX operations, so on a Mac the GPU does it and the CPU only copies the file's
bytes. Each reader takes blocks [count, bytes] and gives the quants, a byte each, and the scales.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import mlx.core as mx
import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from mlx_vischat.kernels.mlx.matrices import GROUP_SIZE
from mlx_vischat.kernels.plan import StoredTensor

Reader = Callable[[mx.array], Sequence[mx.array]]

ROUNDED_BITS = 8


def _half(blocks: mx.array, at: int) -> mx.array:
    return blocks[:, at : at + 2].view(mx.float16)


def _float(blocks: mx.array, at: int) -> mx.array:
    return _half(blocks, at).astype(mx.float32)


def _fields(packed: mx.array, bits: int, run: int) -> mx.array:
    """Split bytes into fields of `bits` bits. Each `run` bytes give all their lowest ones first."""
    shifts = mx.arange(0, 8, bits, dtype=mx.uint8)[:, None]
    if run % 4:
        return ((packed.reshape(len(packed), -1, 1, run) >> shifts) & (2**bits - 1)).flatten(1)
    words = packed.view(mx.uint32).reshape(len(packed), -1, 1, run // 4)  # Four bytes at a time.
    return ((words >> shifts) & (2**bits - 1) * 0x01010101).flatten(1).view(mx.uint8)


def _five_bits(blocks: mx.array, at: int) -> mx.array:
    return _fields(blocks[:, at + 4 :], 4, 16) | (_fields(blocks[:, at : at + 4], 1, 1) << 4)


def _centred(quants: mx.array, blocks: mx.array, zero: int) -> Sequence[mx.array]:
    return quants, _float(blocks, 0), -zero * _float(blocks, 0)


def _k_groups(blocks: mx.array, quants: mx.array) -> Sequence[mx.array]:
    """A K block scales eight groups by 6-bit factors, spread over twelve bytes."""
    scale_bytes, min_bytes, shared = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    scales = mx.concatenate([scale_bytes & 63, (shared & 15) | (scale_bytes >> 6 << 4)], axis=1)
    mins = mx.concatenate([min_bytes & 63, (shared >> 4) | (min_bytes >> 6 << 4)], axis=1)
    return quants, _float(blocks, 0) * scales, -_float(blocks, 2) * mins


def _q5_k(blocks: mx.array) -> Sequence[mx.array]:
    quants = _fields(blocks[:, 48:], 4, 32) | (_fields(blocks[:, 16:48], 1, 32) << 4)
    return _k_groups(blocks, quants)


AFFINE: dict[Type, tuple[int, Reader]] = {
    Type.Q4_0: (4, lambda b: _centred(_fields(b[:, 2:], 4, 16), b, 8)),
    Type.Q4_1: (4, lambda b: (_fields(b[:, 4:], 4, 16), _float(b, 0), _float(b, 2))),
    Type.Q5_0: (5, lambda b: _centred(_five_bits(b, 2), b, 16)),
    Type.Q5_1: (5, lambda b: (_five_bits(b, 4), _float(b, 0), _float(b, 2))),
    Type.Q8_0: (8, lambda b: _centred(b[:, 2:] ^ 128, b, 128)),
    Type.Q4_K: (4, lambda b: _k_groups(b, _fields(b[:, 16:], 4, 32))),
    Type.Q5_K: (5, _q5_k),
}
"""The bits and the reader of each type that is scale * q + offset in groups of 32."""


def read_mxfp4(blocks: mx.array) -> Sequence[mx.array]:
    return _fields(blocks[:, 1:], 4, 16), blocks[:, :1]


def _six_bit_scales(low: mx.array, high: mx.array) -> mx.array:
    return (low | (high << 4)).view(mx.int8) - 32


def _q2_k(blocks: mx.array) -> Sequence[mx.array]:
    quants, both = _fields(blocks[:, 16:80], 2, 32), blocks[:, :16].view(mx.int8)
    return quants, both & 15, _half(blocks, 80), (both >> 4) & 15, _half(blocks, 82)


def _q3_k(blocks: mx.array) -> Sequence[mx.array]:
    quants = _fields(blocks[:, 32:96], 2, 32) | (_fields(blocks[:, :32], 1, 32) << 2)
    scales = _six_bit_scales(_fields(blocks[:, 96:104], 4, 8), _fields(blocks[:, 104:108], 2, 4))
    return quants, scales, _half(blocks, 108)


def _q6_k(blocks: mx.array) -> Sequence[mx.array]:
    quants = _fields(blocks[:, :128], 4, 64) | (_fields(blocks[:, 128:192], 2, 32) << 4)
    return quants, blocks[:, 192:208].view(mx.int8), _half(blocks, 208)


def _iq4_nl(blocks: mx.array) -> Sequence[mx.array]:
    return _fields(blocks[:, 2:], 4, 16), mx.ones((len(blocks), 2), mx.int8), _half(blocks, 0)


def _iq4_xs(blocks: mx.array) -> Sequence[mx.array]:
    scales = _six_bit_scales(_fields(blocks[:, 4:8], 4, 1), _fields(blocks[:, 2:4], 2, 1))
    return _fields(blocks[:, 8:], 4, 16), mx.repeat(scales, 2, axis=1), _half(blocks, 0)


SUB_BLOCK_READERS: dict[Type, Reader] = {
    Type.Q2_K: _q2_k,
    Type.Q3_K: _q3_k,
    Type.Q6_K: _q6_k,
    Type.IQ4_NL: _iq4_nl,
    Type.IQ4_XS: _iq4_xs,
}
"""Each gives the arrays of `SubBlocks`, in its order."""


def repacked(chunk: StoredTensor, read: Reader, bits: int) -> list[mx.array]:
    """A matrix's words and then its scales, each with a row for every row of the matrix."""
    quants, *scales = read(mx.array(chunk.data.reshape(-1, GGML_QUANT_SIZES[chunk.type][1])))
    rows = chunk.shape[0]
    words = _pack_bits(quants.reshape(rows, -1), bits)
    return [words, *(array.reshape(rows, -1) for array in scales)]


def rounded(chunk: StoredTensor) -> list[mx.array]:
    """Any type as 8-bit affine groups. A value moves by at most 1/510 of its group's range."""
    groups = mx.array(chunk.floats()).reshape(chunk.shape[0], -1, GROUP_SIZE)
    lowest = groups.min(-1, keepdims=True)
    scales = (groups.max(-1, keepdims=True) - lowest) / (2**ROUNDED_BITS - 1)
    quants = mx.round((groups - lowest) / mx.where(scales > 0, scales, 1)).astype(mx.uint8)
    return [_pack_bits(quants.flatten(1), ROUNDED_BITS), scales[..., 0], lowest[..., 0]]


def dense(chunk: StoredTensor) -> list[mx.array]:
    dtype = {Type.F32: mx.float32, Type.F16: mx.float16, Type.BF16: mx.bfloat16}[chunk.type]
    return [mx.array(chunk.data).view(dtype)]


def _pack_bits(quants: mx.array, bits: int) -> mx.array:
    """Each row of byte-sized quants as one little-endian bit stream, in 32-bit words."""
    if bits == 8:
        return quants.view(mx.uint32)
    if bits == 4:
        pairs = quants.view(mx.uint16)
        return (pairs | (pairs >> 4)).astype(mx.uint8).view(mx.uint32)
    # Close the gaps within each run of eight quants: between singles, pairs, then fours.
    runs = quants.view(mx.uint64)
    for count, keep in ((1, 0x00FF00FF00FF00FF), (2, 0x0000FFFF0000FFFF), (4, 0xFFFFFFFF)):
        low = runs & mx.array(np.array(keep, np.uint64))
        runs = low | ((runs ^ low) >> count * (8 - bits))
    return runs.view(mx.uint8).reshape(len(quants), -1, 8)[..., :bits].flatten(1).view(mx.uint32)
