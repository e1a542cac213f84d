"""How the `mlx` kernels hold each tensor type, and the conversion of GGUF's blocks to that form.

The work is in MLX operations, so on a Mac the GPU does it and the CPU only copies the file's bytes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import mlx.core as mx
import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from mlx_vischat.kernels.device import dtype_name
from mlx_vischat.kernels.mlx.matrices import GROUP_SIZE, DenseMatrix, GroupedMatrix, Matrix
from mlx_vischat.kernels.mlx.sub_block_matrix import UNPACKED_VALUES, SubBlockMatrix
from mlx_vischat.kernels.mlx.sub_blocks import FORMATS
from mlx_vischat.kernels.specs import Plan, StoredTensor, file_bytes, is_quantised

Reader = Callable[[mx.array], Sequence[mx.array]]
"""From blocks [count, bytes] to the quants, a byte each, and the scales."""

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


def _grid_words(indices: mx.array, signs: mx.array) -> mx.array:
    """Each sub-block's index bytes, then its two bytes of signs."""
    parts = [part.astype(mx.uint8).reshape(len(part), 16, -1) for part in (indices, signs)]
    return mx.concatenate(parts, axis=2)


def _with_parity(signs: mx.array) -> mx.array:
    """Seven sign bits, and an eighth that makes the number of minus signs even."""
    return mx.array([n | n.bit_count() % 2 << 7 for n in range(128)], mx.uint8)[signs & 127]


def _xxs(blocks: mx.array, indices: mx.array, words: mx.array) -> Sequence[mx.array]:
    """A word for each 32 values holds four fields of signs, and then the scale."""
    signs = _with_parity(words[..., None] >> mx.arange(0, 28, 7, dtype=mx.uint32))
    scales = mx.repeat((words >> 28).astype(mx.int8), 2, axis=1)
    return _grid_words(indices, signs), scales, _half(blocks, 0)


def _iq2_xxs(blocks: mx.array) -> Sequence[mx.array]:
    groups = blocks[:, 2:].reshape(-1, 8, 8)
    return _xxs(blocks, groups[..., :4], groups.view(mx.uint32)[..., 1])


def _iq2_xs(blocks: mx.array) -> Sequence[mx.array]:
    low, high = blocks[:, 2:66:2], blocks[:, 3:66:2]
    scales = _fields(blocks[:, 66:], 4, 1) | (high[:, ::2] & 1) << 4 | (high[:, 1::2] & 1) << 6
    return _grid_words(low, _with_parity(high >> 1)), scales.view(mx.int8), _half(blocks, 0)


def _iq2_s(blocks: mx.array) -> Sequence[mx.array]:
    scales = _fields(blocks[:, 74:], 4, 1) | _fields(blocks[:, 66:74], 4, 1) << 4
    return _grid_words(blocks[:, 2:34], blocks[:, 34:66]), scales.view(mx.int8), _half(blocks, 0)


def _iq3_s(blocks: mx.array) -> Sequence[mx.array]:
    low = mx.repeat(_fields(blocks[:, 106:], 4, 1), 2, axis=1)
    scales = low | _fields(blocks[:, 66:74], 4, 1) << 4
    return _grid_words(blocks[:, 2:66], blocks[:, 74:106]), scales.view(mx.int8), _half(blocks, 0)


SUB_BLOCK_READERS: dict[Type, Reader] = {
    Type.Q2_K: _q2_k,
    Type.Q3_K: _q3_k,
    Type.Q6_K: _q6_k,
    Type.IQ4_NL: _iq4_nl,
    Type.IQ4_XS: _iq4_xs,
    Type.IQ2_XXS: _iq2_xxs,
    Type.IQ2_XS: _iq2_xs,
    Type.IQ2_S: _iq2_s,
    Type.IQ3_XXS: lambda b: _xxs(b, b[:, 2:66], b[:, 66:].view(mx.uint32)),
    Type.IQ3_S: _iq3_s,
}
"""Each gives the arrays of `SubBlocks`, in its order. With a grid, the first is already packed."""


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


_Convert = Callable[[StoredTensor], list[mx.array]]

# Large enough that building a chunk's graph costs little beside copying its bytes.
_VALUES_A_CHUNK = 1 << 23


def plan(kind: Type, shape: tuple[int, ...], dtype: mx.Dtype) -> Plan:
    values = math.prod(shape)
    if not is_quantised(kind):
        load = _loader(DenseMatrix, lambda chunk: [dense(chunk)[0].astype(dtype)])
        return Plan(dtype_name(dtype), values * dtype.size, True, load)
    if form := FORMATS.get(kind):
        bits = 8 if form.grid_unit else form.bits
        convert = partial(repacked, read=SUB_BLOCK_READERS[kind], bits=bits)
        load = _loader(partial(SubBlockMatrix, form, dtype), convert)
        scratch = min(values, UNPACKED_VALUES) * dtype.size
        return Plan(f"{form.bits}-bit sub-blocks", form.nbytes(values), True, load, scratch)
    if kind == Type.MXFP4:
        convert = partial(repacked, read=read_mxfp4, bits=4)
        load = _loader(partial(GroupedMatrix, 4, dtype), convert)
        return Plan("MXFP4 groups", file_bytes(kind, values), True, load)
    return _affine_plan(kind, values, dtype)


def _affine_plan(kind: Type, values: int, dtype: mx.Dtype) -> Plan:
    bits, read = AFFINE.get(kind, (ROUNDED_BITS, None))

    def convert(chunk: StoredTensor) -> list[mx.array]:
        words, *scales = repacked(chunk, read, bits) if read else rounded(chunk)
        return [words, *(array.astype(dtype) for array in scales)]

    nbytes = values * bits // 8 + values // GROUP_SIZE * 2 * dtype.size
    load = _loader(partial(GroupedMatrix, bits, dtype), convert)
    return Plan(f"{bits}-bit groups", nbytes, read is not None, load)


def _loader(make: Callable[..., Matrix], convert: _Convert) -> Callable[[StoredTensor], Matrix]:
    return lambda tensor: make(*_converted(tensor, convert))


def _converted(tensor: StoredTensor, convert: _Convert) -> list[mx.array]:
    """Fill the results in place, a chunk at a time, so that no tensor is ever held twice.

    Two chunks are in flight: the device converts one, of this tensor or the one before, while
    this thread copies the next out of the file.
    """
    row_count = tensor.size // tensor.shape[-1]
    results: list[mx.array] = []
    for rows, chunk in tensor.chunks(_VALUES_A_CHUNK):
        pieces = convert(chunk)
        if chunk.shape[0] == row_count:
            # A piece may be a view that would keep all of the chunk's bytes alive.
            results = [mx.contiguous(piece) for piece in pieces]
        else:
            results = results or [mx.zeros((row_count, p.shape[1]), p.dtype) for p in pieces]
            for result, piece in zip(results, pieces, strict=True):
                result[rows] = piece
        mx.synchronize()  # Work that still held the results would make MLX copy them.
        mx.async_eval(results)
    results = [result.reshape(*tensor.shape[:-1], -1) for result in results]
    mx.async_eval(results)
    return results
