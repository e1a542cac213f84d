import mlx.core as mx
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from mlx_vischat.kernels import Kernels
from mlx_vischat.kernels.metal import sub_block
from mlx_vischat.kernels.mlx import sub_block_matrix
from mlx_vischat.kernels.mlx.sub_blocks import FORMATS
from mlx_vischat.weights.loader import Weights
from support.quant_blocks import stored

ROUNDING = {mx.float32: 1e-5, mx.float16: 2**-10, mx.bfloat16: 2**-7}


@pytest.fixture
def load(tmp_path):
    """load(kind, *shape) gives a loaded matrix, and gguf-py's values for it."""

    def load(kind, *shape, dtype=mx.float32):
        file, values = stored(tmp_path, kind, shape[:-1], shape[-1])
        return Weights(file, Kernels(dtype)).matrix(file.tensors["w"]), values

    return load


def normal(*shape, dtype=mx.float32):
    return mx.array(np.random.default_rng(2).normal(size=shape)).astype(dtype)


def floats(array):
    return np.array(array.astype(mx.float32))


def assert_close(got, wanted, dtype=mx.float32):
    assert (got.dtype, got.shape) == (dtype, wanted.shape)
    assert np.abs(floats(got) - wanted).max() < ROUNDING[dtype] * np.abs(wanted).max()


@pytest.mark.parametrize(
    ("kind", "rows", "outputs", "inputs", "dtype"),
    [
        (Type.Q6_K, 1, 64, 2560, mx.float16),
        (Type.Q6_K, 1, 1, 256, mx.float32),  # Its block scales are so few that they are `constant`.
        (Type.Q6_K, 31, 22, 512, mx.bfloat16),
        (Type.Q2_K, 2, 13, 768, mx.float32),
        (Type.Q3_K, 5, 9, 5376, mx.float32),
        (Type.IQ4_NL, 4, 10, 704, mx.float32),
        (Type.IQ4_XS, 1, 7, 1024, mx.float32),
        (Type.IQ2_S, 2, 7, 768, mx.float32),
        (Type.IQ3_S, 1, 9, 512, mx.float32),
    ],
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_the_product_agrees_with_gguf_py(metal, load, kind, rows, outputs, inputs, dtype):
    matrix, values = load(kind, outputs, inputs, dtype=dtype)
    x = normal(rows, inputs, dtype=dtype)
    assert_close(sub_block.product(x, matrix.weight), floats(x) @ values.T, dtype)


@pytest.mark.parametrize("kind", FORMATS, ids=lambda kind: kind.name)
def test_unpacking_is_bit_exact(metal, load, kind):
    matrix, values = load(kind, 40, 768)
    ids = np.array([[39, 0, 3, 5], [7, 7, 1, 2]], np.uint32)
    np.testing.assert_array_equal(matrix.rows(mx.array(ids)), values[ids])
    assert metal.launches == ["unpack"] * 2  # The self-check, then the rows.


@pytest.mark.parametrize(("rows", "launch"), [(7, "routed"), (40, "unpack")])
def test_experts_go_through_the_kernels(metal, load, rows, launch):
    stack, values = load(Type.Q6_K, 3, 10, 768)
    x, experts = normal(rows, 768), np.sort(np.arange(rows, dtype=np.uint32) % 3)
    wanted = np.einsum("noi,ni->no", values[experts], floats(x))
    assert_close(stack.routed(x, mx.array(experts), True), wanted)
    assert metal.launches == [launch] * 2


@pytest.mark.parametrize(("rows", "launch"), [(1, "product"), (33, "unpack")])
def test_a_checked_kernel_takes_one_launch(metal, load, rows, launch):
    matrix, values = load(Type.Q6_K, 24, 768)
    x = normal(1, rows, 768)
    matrix(x)
    metal.launches.clear()
    assert_close(matrix(x), floats(x) @ values.T)
    assert metal.launches == [launch]


@pytest.mark.parametrize("dtype", ROUNDING, ids=str)
@pytest.mark.parametrize("leading", [(1,), (2, 3), (40,), (2, 20)])
@pytest.mark.parametrize("block_rows", [56, 800])
def test_plain_products_go_in_blocks_with_no_wait(load, monkeypatch, dtype, leading, block_rows):
    monkeypatch.setattr(sub_block_matrix, "UNPACKED_VALUES", block_rows * 512)
    matrix, values = load(Type.Q6_K, 24, 512, dtype=dtype)
    x, bias = normal(*leading, 512, dtype=dtype), normal(24, dtype=dtype)
    matrix(x)  # On a Mac, the first use waits for a self-check.

    with monkeypatch.context() as no_waits:
        no_waits.delattr(mx, "eval")
        got = matrix(x, bias)

    assert_close(got, floats(x) @ values.T + floats(bias), dtype)


def test_a_large_stack_is_unpacked_in_blocks_of_outputs(load, monkeypatch):
    monkeypatch.setattr(sub_block_matrix, "UNPACKED_VALUES", 8 * 3 * 4 * 512)
    stack, values = load(Type.Q2_K, 3, 10, 512)
    x, experts = normal(40, 512), np.arange(40, dtype=np.uint32) % 3
    wanted = np.einsum("noi,ni->no", values[experts], floats(x))
    assert_close(stack.routed(x, mx.array(experts), False), wanted)


@pytest.mark.parametrize(("rows", "launch"), [(2, "product"), (33, "unpack")])
def test_gradients_pass_through_the_kernels(metal, load, monkeypatch, rows, launch):
    monkeypatch.setattr(sub_block_matrix, "UNPACKED_VALUES", 10 * 768)
    matrix, values = load(Type.Q6_K, 24, 768)
    cotangent = normal(rows, 24)
    _, (gradient,) = mx.vjp(matrix, [normal(rows, 768)], [cotangent])
    assert_close(gradient, floats(cotangent) @ values)
    assert launch in metal.launches


@pytest.mark.parametrize("rows", [3, 40])
def test_gradients_pass_through_a_stack(metal, load, rows):
    stack, values = load(Type.Q6_K, 3, 10, 768)
    cotangent, experts = normal(rows, 10), np.arange(rows, dtype=np.uint32) % 3
    _, (gradient,) = mx.vjp(
        lambda x: stack.routed(x, mx.array(experts), False), [normal(rows, 768)], [cotangent]
    )
    assert_close(gradient, np.einsum("noi,no->ni", values[experts], floats(cotangent)))


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16], ids=str)
@pytest.mark.parametrize("is_sorted", [False, True])
def test_q6_k_experts_are_not_unpacked_for_a_prompt(metal, load, monkeypatch, dtype, is_sorted):
    stack, values = load(Type.Q6_K, 3, 10, 256, dtype=dtype)
    x, experts = normal(40, 256, dtype=dtype), np.arange(40, dtype=np.uint32) % 3
    experts = np.sort(experts) if is_sorted else experts
    monkeypatch.delattr(mx, "dequantize")
    got = stack.routed(x, mx.array(experts), is_sorted)
    assert_close(got, np.einsum("noi,ni->no", values[experts], floats(x)), dtype)
    assert metal.launches == []
