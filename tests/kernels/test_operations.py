import math

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mlx_vischat as vc
from mlx_vischat.kernels import device, select_kernels
from mlx_vischat.kernels.mlx import attention
from mlx_vischat.kernels.mlx import compiled as chains
from mlx_vischat.kernels.mlx.attention import Visibility
from support.engine import KERNELS

FORMULAS = {
    "exact_gelu": np.vectorize(lambda x: x / 2 * math.erfc(-x / math.sqrt(2))),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "quick_gelu": lambda x: x / (1 + np.exp(-1.702 * x)),
    "gelu": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("kernels", KERNELS)
@settings(max_examples=120)
@given(
    queries=st.integers(1, 150),
    past=st.integers(0, 20),
    causal=st.booleans(),
    window=st.none() | st.integers(1, 40),
    budget=st.sampled_from([1, 900, 1 << 20]),
)
def test_attention_equals_an_explicit_mask(kernels, queries, past, causal, window, budget):
    keys = past + queries
    q, k, v = normal(2, 4, queries, 8), normal(2, 2, keys, 8, seed=1), normal(2, 2, keys, 8, seed=2)
    behind = np.arange(past, keys)[:, None] - np.arange(keys)
    hidden = (causal & (behind < 0)) | (behind >= (window or keys))
    scores = np.exp(np.where(hidden, -np.inf, 0.3 * q @ k.repeat(2, axis=1).swapaxes(2, 3)))
    expected = scores / scores.sum(-1, keepdims=True) @ v.repeat(2, axis=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "SCORES_PER_BLOCK", budget)
        arrays = map(mx.array, (q, k, v))
        actual = select_kernels(kernels).attention(*arrays, 0.3, Visibility(causal, window))
    assert np.allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("kind", FORMULAS)
def test_activations_follow_their_formulas(kernels, kind):
    x, times = 4 * normal(300, 512), normal(300, 512, seed=1)
    actual = select_kernels(kernels).activate(kind, mx.array(x), mx.array(times), 0.25)
    assert np.allclose(actual, FORMULAS[kind](x) * times / 4, atol=1e-5)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_gated_product_beyond_float16_survives_when_scaled(monkeypatch, compiled):
    monkeypatch.setattr(device, "has_gpu", lambda: compiled)
    for length in (3, 5):
        x = mx.full((length, 2), 800, mx.float16)
        assert np.array_equal(chains.activate("gelu", x, x, 1 / 32), np.full((length, 2), 20000))


@pytest.mark.parametrize("offset", [-500, 500])
def test_host_attention_survives_scores_beyond_the_range_of_exp(offset):
    q, k, v = normal(1, 1, 5, 8), normal(1, 1, 5, 8, seed=1), normal(1, 1, 5, 8, seed=2)
    q[..., 0], k[..., 0] = offset, 1
    arguments = (*map(mx.array, (q, k, v)), 1.0, Visibility(causal=True))
    expected = select_kernels("mlx").attention(*arguments)
    assert np.allclose(select_kernels("host").attention(*arguments), expected, atol=1e-3)


@pytest.mark.parametrize("window", [None, 333])
def test_one_query_on_a_long_cache_equals_the_fused_kernel(window):
    k, v = (mx.array(normal(1, 2, 700, 64, seed=seed))[:, :, :600] for seed in (1, 2))
    arguments = (mx.array(normal(1, 6, 1, 64)), k, v, 0.3, Visibility(True, window))
    expected = select_kernels("mlx").attention(*arguments)
    assert np.allclose(select_kernels("host").attention(*arguments), expected, atol=1e-5)


def test_host_norms_equal_the_fused_ones():
    x, weight, bias = (mx.array(a) for a in (3 + normal(2, 400, 256), normal(256), normal(256) + 1))
    fused, on_host = select_kernels("mlx"), select_kernels("host")
    assert np.allclose(on_host.rms_norm(x, weight, 0.1), fused.rms_norm(x, weight, 0.1), atol=1e-4)
    arguments = (x, weight, bias, 0.1)
    assert np.allclose(on_host.layer_norm(*arguments), fused.layer_norm(*arguments), atol=1e-4)


def test_the_environment_chooses_the_kernels(monkeypatch):
    monkeypatch.setenv("VISCHAT_KERNELS", "mlx")
    assert select_kernels().name == "mlx"
    monkeypatch.setenv("VISCHAT_KERNELS", "cuda")
    with pytest.raises(vc.InvalidInputError, match="VISCHAT_KERNELS is 'cuda'"):
        select_kernels()


@pytest.mark.parametrize(("gpu", "dtype"), [(True, mx.float16), (False, mx.float32)])
def test_the_default_precision_follows_the_device(monkeypatch, gpu, dtype):
    monkeypatch.setattr(device, "has_gpu", lambda: gpu)
    assert device.parse_dtype(None) == dtype


def test_metal_gets_wired_and_cache_limits(monkeypatch):
    limits = {}
    monkeypatch.setattr(device, "has_gpu", lambda: True)
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 12 << 30})
    monkeypatch.setattr(mx, "set_wired_limit", lambda size: limits.update(wired=size))
    monkeypatch.setattr(mx, "set_cache_limit", lambda size: limits.update(cache=size))
    device.set_memory_limits.__wrapped__()
    assert limits == {"wired": 12 << 30, "cache": 1 << 30}
