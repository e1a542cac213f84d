"""How the `mlx` kernels hold each tensor type."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import mlx.core as mx
from gguf import GGMLQuantizationType as Type

from mlx_vischat.kernels.device import dtype_name
from mlx_vischat.kernels.mlx import repack
from mlx_vischat.kernels.mlx.matrices import GROUP_SIZE, DenseMatrix, GroupedMatrix, Matrix
from mlx_vischat.kernels.mlx.sub_block_matrix import UNPACKED_VALUES, SubBlockMatrix
from mlx_vischat.kernels.mlx.sub_blocks import FORMATS
from mlx_vischat.kernels.plan import Plan, StoredTensor, file_bytes, is_quantised

_Convert = Callable[[StoredTensor], list[mx.array]]

# Large enough that building a chunk's graph costs little beside copying its bytes.
_VALUES_A_CHUNK = 1 << 24


def plan(kind: Type, shape: tuple[int, ...], dtype: mx.Dtype) -> Plan:
    values = math.prod(shape)
    if not is_quantised(kind):
        load = _loader(DenseMatrix, lambda chunk: [repack.dense(chunk)[0].astype(dtype)])
        return Plan(dtype_name(dtype), values * dtype.size, True, load)
    if form := FORMATS.get(kind):
        convert = partial(repack.repacked, read=repack.SUB_BLOCK_READERS[kind], bits=form.bits)
        load = _loader(partial(SubBlockMatrix, form, dtype), convert)
        scratch = min(values, UNPACKED_VALUES) * dtype.size
        return Plan(f"{form.bits}-bit sub-blocks", form.nbytes(values), True, load, scratch)
    if kind == Type.MXFP4:
        convert = partial(repack.repacked, read=repack.read_mxfp4, bits=4)
        load = _loader(partial(GroupedMatrix, 4, dtype), convert)
        return Plan("MXFP4 groups", file_bytes(kind, values), True, load)
    return _affine_plan(kind, values, dtype)


def _affine_plan(kind: Type, values: int, dtype: mx.Dtype) -> Plan:
    bits, read = repack.AFFINE.get(kind, (repack.ROUNDED_BITS, None))

    def convert(chunk: StoredTensor) -> list[mx.array]:
        words, *scales = repack.repacked(chunk, read, bits) if read else repack.rounded(chunk)
        return [words, *(array.astype(dtype) for array in scales)]

    nbytes = values * bits // 8 + values // GROUP_SIZE * 2 * dtype.size
    load = _loader(partial(GroupedMatrix, bits, dtype), convert)
    return Plan(f"{bits}-bit groups", nbytes, read is not None, load)


def _loader(make: Callable[..., Matrix], convert: _Convert) -> Callable[[StoredTensor], Matrix]:
    return lambda tensor: make(*_converted(tensor, convert))


def _converted(tensor: StoredTensor, convert: _Convert) -> list[mx.array]:
    """Fill the results in place, a chunk at a time, so that no tensor is ever held twice."""
    row_count = tensor.size // tensor.shape[-1]
    results: list[mx.array] = []
    for rows, chunk in tensor.chunks(_VALUES_A_CHUNK):
        pieces = convert(chunk)
        if chunk.shape[0] == row_count:
            # A piece may be a view that would keep all of the chunk's bytes alive.
            results = [mx.contiguous(piece) for piece in pieces]
            continue
        results = results or [mx.zeros((row_count, p.shape[1]), p.dtype) for p in pieces]
        for result, piece in zip(results, pieces, strict=True):
            result[rows] = piece
        mx.eval(results)
    results = [result.reshape(*tensor.shape[:-1], -1) for result in results]
    mx.eval(results)
    return results
