"""The host's products against the gguf package's unpacking and float64 arithmetic."""

import tracemalloc

import mlx.core as mx
import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, dequantize, quantize
from gguf import GGMLQuantizationType as Type

from mlx_vischat.kernels import select_kernels
from mlx_vischat.kernels.host.build import NO_LOOPS
from mlx_vischat.kernels.host.loops import PACKED_TYPES
from mlx_vischat.weights.gguf_file import TensorInfo
from vischat_conformance.pairs.seeded import BLOCKS, matrix, stored_chunks

TYPES = [*sorted(PACKED_TYPES), Type.TQ2_0]
# Either side of each change of loop: one row, half and whole groups, and strips with a remainder.
ROW_COUNTS = (1, 2, 5, 8, 11, 17, 32, 33, 101)
FEW_ROWS = 32  # Up to here, rows that meet quantised weights are rounded to bytes.
FLOAT16_ROUNDING = 2.1e-4  # The mean relative error of rounding a value to float16.


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def seeded(kind, *shape):
    """Random bytes where the suite knows the layout, so that every bit pattern occurs."""
    if kind.name in BLOCKS:
        data = np.concatenate(list(stored_chunks(matrix("w", *shape), kind, str(shape))))
    elif kind.name.startswith(("IQ2", "IQ3")):
        # Scales of one size, as in real weights, so that no few blocks decide the whole error.
        random, (values, size) = np.random.default_rng(int(kind)), GGML_QUANT_SIZES[kind]
        data = random.integers(0, 256, (np.prod(shape) // values, size), np.uint8)
        data[:, :2] = random.uniform(5e-4, 1e-3, (len(data), 1)).astype("<f2").view(np.uint8)
    else:
        data = quantize(normal(*shape, seed=9) * 0.05, kind).view(np.uint8)
    data = data.reshape(*shape[:-1], -1)
    data.flags.writeable = False  # As in a mapped file.
    return TensorInfo("w", shape, kind, data)


def load(dtype, *tensors):
    kernels = select_kernels("host", dtype)
    return kernels.join([kernels.plan(t.type, t.shape, mx.float32).load(t) for t in tensors])


def unpacked(tensor):
    return dequantize(tensor.data, tensor.type).astype(np.float64)


def as_llama_cpp(x, kind):
    """The rows as llama.cpp's CPU backend rounds them for this type, or more finely."""
    if kind == Type.F32:
        return x
    return (
        x.astype(np.float16)
        if kind in (Type.F16, Type.BF16)
        else dequantize(quantize(x, Type.Q8_0), Type.Q8_0)
    )


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("kind", TYPES, ids=lambda kind: kind.name)
def test_every_type_unpacks_exactly_and_multiplies_within_its_precision(loops, kind):
    tensor = seeded(kind, 1009, 768 if GGML_QUANT_SIZES[kind][0] == 256 else 608)
    weights, bias = unpacked(tensor), normal(1009, seed=2)
    exact, default = load("float32", tensor), load(None, tensor)
    ids = np.array([[1008, 0], [7, 7]])
    assert np.array_equal(default.rows(ids), weights[ids])
    for rows in ROW_COUNTS:
        x = normal(rows, tensor.shape[1], seed=rows)
        expected = x @ weights.T
        assert error(exact(x, mx.array(bias)) - bias, expected) < 1e-6
        assert error(default(x), expected) < max(
            1e-6, error(as_llama_cpp(x, kind) @ weights.T, expected)
        )
        if rows > FEW_ROWS:
            assert error(default(x), expected) < FLOAT16_ROUNDING


@pytest.mark.parametrize("dtype", ["float32", None])
@pytest.mark.parametrize("kind", [Type.Q4_K, Type.Q8_0, Type.F16], ids=lambda kind: kind.name)
def test_a_row_in_a_batch_gets_the_same_bits_as_alone(loops, kind, dtype):
    if loops == NO_LOOPS:
        pytest.skip("BLAS sums in another order for one row")
    multiply, x = load(dtype, seeded(kind, 37, 512)), normal(16, 512)
    alone = np.vstack([multiply(row[None]) for row in x])
    for rows in (2, 4, 7, 16):
        assert np.array_equal(multiply(x[:rows]), alone[:rows])


@pytest.mark.parametrize("kind", [Type.F32, Type.F16, Type.BF16], ids=lambda kind: kind.name)
@pytest.mark.parametrize("width", [1, 7, 33, 588])
def test_float_rows_may_have_any_width(loops, kind, width):
    tensor = seeded(kind, 5, width)
    assert np.array_equal(load(None, tensor).rows(np.arange(5)), unpacked(tensor))
    for rows in (0, 1, 20):
        x = normal(rows, width)
        for dtype, limit in (("float32", 1e-6), (None, 1e-3)):
            assert np.allclose(load(dtype, tensor)(x), x @ unpacked(tensor).T, atol=limit)


def test_every_float16_is_read_as_it_is(loops):
    halves = np.arange(1 << 16).astype(np.uint16).view(np.float16).reshape(256, 256)
    tensor = TensorInfo("w", halves.shape, Type.F16, halves.view(np.uint8))
    assert np.array_equal(load(None, tensor).rows(np.arange(256)), halves, equal_nan=True)


@pytest.mark.parametrize("kind", sorted(BLOCKS))
@pytest.mark.parametrize("fill", [0x00, 0x80, 0xFF])
def test_sums_do_not_overflow_when_extreme_quants_meet_equal_inputs(loops, kind, fill):
    layout, (values, size) = BLOCKS[kind], GGML_QUANT_SIZES[Type[kind]]
    block = np.full(size, fill, np.uint8)
    for at, factor in ((layout.scale_at, 0.5), (layout.offset_at, 0)):
        if at is not None:
            block[at : at + 2] = np.array([factor], np.float16).view(np.uint8)
    tensor = TensorInfo("w", (4, 512), Type[kind], np.tile(block, (4, 512 // values)))
    for rows, value in ((1, 1e-12), (8, -1.0), (40, 1e12)):
        x = np.full((rows, 512), value, np.float32)
        expected = x @ unpacked(tensor).T
        assert np.allclose(load(None, tensor)(x), expected, FLOAT16_ROUNDING, 1e-2 * abs(value))


@pytest.mark.parametrize("rows", [3, 40])
@pytest.mark.parametrize("kind", [Type.Q4_K, Type.Q8_0], ids=lambda kind: kind.name)
def test_a_row_of_zeros_outliers_or_nan_affects_only_itself(loops, kind, rows):
    tensor, x = seeded(kind, 20, 512), normal(rows, 512)
    x[0], x[1, 5], x[2, 300] = 0, 3e4, np.nan
    y, expected = load(None, tensor)(x), x @ unpacked(tensor).T
    assert not y[0].any() and np.isnan(y[2]).all()
    for row in (1, *range(3, rows)):
        assert error(y[row], expected[row]) < (0.01 if rows <= FEW_ROWS else 2 * FLOAT16_ROUNDING)


@pytest.mark.parametrize("last", [Type.Q6_K, Type.TQ2_0], ids=lambda kind: kind.name)
def test_joined_matrices_of_different_types_act_as_one(loops, last):
    tensors = seeded(Type.Q4_K, 50, 256), seeded(Type.F16, 3, 256), seeded(last, 20, 256)
    joined, weights = load("float32", *tensors), np.vstack(list(map(unpacked, tensors)))
    for rows in (1, 20):
        x, bias = normal(rows, 256), normal(73, seed=1)
        pieces = joined.split(mx.array(x), (60, 13), mx.array(bias))
        assert [piece.shape[1] for piece in pieces] == [60, 13]
        assert error(np.array(mx.concatenate(pieces, 1)), x @ weights.T + bias) < 1e-6


@pytest.mark.parametrize("kind", [Type.Q4_K, Type.MXFP4, Type.TQ2_0], ids=lambda kind: kind.name)
@pytest.mark.parametrize("rows", [2, 70])
def test_each_row_goes_through_its_own_expert(loops, kind, rows):
    stack, x = seeded(kind, 5, 24, 256), normal(rows, 256)
    experts = np.random.default_rng(0).choice(5, rows, p=[0.1, 0, 0.6, 0.2, 0.1])
    expected = np.einsum("roi,ri->ro", unpacked(stack)[experts], x)
    assert error(load("float32", stack).routed(x, experts, False), expected) < 1e-6


def test_indices_and_widths_that_would_read_outside_the_file_are_refused(loops):
    table, stack = load(None, seeded(Type.Q8_0, 4, 32)), load(None, seeded(Type.Q8_0, 2, 4, 32))
    for ids in ([4], [-1], [1 << 32]):
        with pytest.raises(IndexError):
            table.rows(np.array(ids))
        with pytest.raises(IndexError):
            stack.routed(normal(1, 32), np.array(ids), False)
    with pytest.raises(ValueError, match="32 inputs"):
        table(normal(1, 31))


def test_a_type_without_a_loop_is_never_unpacked_whole(loops):
    tensor = seeded(Type.TQ2_0, 4096, 2048)
    tracemalloc.start()
    load(None, tensor)(normal(1, 2048))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * tensor.size / 8
