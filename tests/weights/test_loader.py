import gguf
import mlx.core as mx
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from mlx.utils import tree_flatten

import mlx_vischat as vc
from mlx_vischat.kernels import select_kernels
from mlx_vischat.kernels.mlx import storage as mlx_plan
from mlx_vischat.weights.loader import Weights, weight_bytes
from support.engine import KERNELS
from support.quant_blocks import COLUMNS, FLOATS, stored

GROUPED = [Type.Q4_0, Type.Q4_1, Type.Q5_0, Type.Q5_1, Type.Q8_0, Type.Q4_K, Type.Q5_K]
COMPACT = [Type.Q2_K, Type.Q3_K, Type.Q6_K, Type.IQ4_NL, Type.IQ4_XS, Type.MXFP4]
COMPACT += [Type.IQ2_XXS, Type.IQ2_XS, Type.IQ2_S, Type.IQ3_XXS, Type.IQ3_S]
READABLE = sorted({*FLOATS, *gguf.quants._type_traits})


def held_bytes(module):
    return sum(array.nbytes for _, array in tree_flatten(module.parameters()))


def assert_close(actual, expected):
    assert np.abs(np.array(actual) - expected).max() < 1e-4 * np.abs(expected).max()


def inputs(rows):
    return np.random.default_rng(1).normal(size=(rows, COLUMNS)).astype(np.float32)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("kind", READABLE, ids=lambda kind: kind.name)
def test_every_type_loads_within_its_stated_error(tmp_path, monkeypatch, kind, kernels):
    monkeypatch.setattr(mlx_plan, "_VALUES_A_CHUNK", 5 * COLUMNS)
    file, expected = stored(tmp_path, kind, (12,))
    weights = Weights(file, select_kernels(kernels, "float32"))
    matrix = weights.matrix(file.tensors["w"])
    held = np.array(matrix.rows(mx.arange(12)))
    ranges = np.ptp(expected.reshape(-1, 32), axis=1, keepdims=True)
    is_exact = kernels == "host" or kind in [*GROUPED, *COMPACT, *FLOATS]
    assert weights.plans()["w"].exact == is_exact
    allowed = ranges * (1e-6 if is_exact else 1 / 509) + 1e-6 * np.abs(expected).max()
    assert (np.abs(held - expected).reshape(-1, 32) <= allowed).all()
    for rows in (3, 40):
        assert_close(matrix(mx.array(inputs(rows))), inputs(rows) @ held.T)


@pytest.mark.parametrize("kind", READABLE, ids=lambda kind: kind.name)
def test_the_plan_gives_the_bytes_that_parameters_hold(tmp_path, kind):
    file, _ = stored(tmp_path, kind, (16,))
    kernels = select_kernels("mlx", "half")
    held = held_bytes(Weights(file, kernels).matrix(file.tensors["w"]))
    assert held == weight_bytes(file, kernels)
    assert kind not in GROUPED or held < 1.15 * file.nbytes


@pytest.mark.parametrize("shape", [(12,), (3, 4)], ids=["matrix", "experts"])
@pytest.mark.parametrize("kind", COMPACT, ids=lambda kind: kind.name)
def test_compact_types_are_bit_exact_near_their_file_size(tmp_path, kind, shape):
    file, expected = stored(tmp_path, kind, shape)
    matrix = Weights(file, select_kernels("mlx", "float32")).matrix(file.tensors["w"])
    assert held_bytes(matrix) <= 1.25 * file.nbytes
    if len(shape) == 1:
        np.testing.assert_array_equal(matrix.rows(mx.arange(12)), expected)
    else:
        columns = matrix.routed(mx.eye(COLUMNS), mx.full(COLUMNS, 2, mx.uint32), True)
        np.testing.assert_array_equal(columns.T, expected[2])


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("rows", [3, 40])
@pytest.mark.parametrize("kind", [Type.F16, Type.Q5_0, Type.Q4_K, *COMPACT], ids=lambda k: k.name)
def test_experts_multiply_each_row_by_its_own_matrix(tmp_path, kind, rows, kernels):
    file, expected = stored(tmp_path, kind, (4, 8))
    experts = Weights(file, select_kernels(kernels, "float32")).matrix(file.tensors["w"])
    x, chosen = inputs(rows), np.resize(np.array([3, 0, 3, 1, 0], np.uint32), rows)
    product = np.einsum("noi,ni->no", expected[chosen], x)
    assert_close(experts.routed(mx.array(x), mx.array(chosen), False), product)


def several(tmp_path, kinds, shapes):
    files, values = zip(*map(stored, [tmp_path] * len(kinds), kinds, shapes), strict=True)
    return files[0], [file.tensors["w"] for file in files], np.concatenate(values, axis=-2)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize(
    ("names", "products"),
    [
        ("Q4_K Q4_K Q4_0", 1),
        ("F16 BF16 F32", 1),
        ("Q2_K Q2_K Q2_K", 1),
        ("Q4_K Q4_K Q6_K", 2),
        ("IQ4_XS IQ4_NL MXFP4", 3),
    ],
)
def test_several_tensors_make_one_matrix(tmp_path, names, products, kernels):
    kinds = [Type[name] for name in names.split()]
    file, tensors, expected = several(tmp_path, kinds, [(8,), (4,), (6,)])
    matrix = Weights(file, select_kernels(kernels, "float32")).matrix(*tensors)
    x, bias = inputs(2), np.arange(18, dtype=np.float32)
    product = x @ expected.T + bias

    assert_close(matrix(mx.array(x), mx.array(bias)), product)
    for sizes in ([18], [8, 4, 6], [12, 6], [3, 11, 4]):
        pieces = matrix.split(mx.array(x), sizes, mx.array(bias))
        assert [piece.shape[1] for piece in pieces] == sizes
        assert_close(np.hstack(pieces), product)
    assert kernels == "host" or len(getattr(matrix, "parts", [matrix])) == products


def test_a_model_beyond_the_memory_is_refused(pair_files, monkeypatch):
    monkeypatch.setenv("VISCHAT_MEMORY_GB", "0.0001")
    with pytest.raises(vc.MemoryLimitError, match=r"gemma3\.gguf.* GB.*smaller"):
        vc.load(*pair_files("gemma3"))
