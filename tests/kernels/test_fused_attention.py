"""The calls that Metal would get from the `mlx` kernels: none overflows, and none runs long."""

import itertools

import mlx.core as mx
import numpy as np
import pytest

from mlx_vischat.kernels.mlx import attention
from mlx_vischat.kernels.mlx.attention import Visibility, fused_attention, metal_fuses

# MLX 0.32.2, mlx/backend/metal/scaled_dot_product_attention.cpp: `has_fused_kernel`, less the
# shapes that `use_fallback` turns away on some or all GPUs.
METAL_RULES = [
    # head size, queries, keys, query heads for each key head, fused
    *((size, 9, 9, 8, True) for size in (64, 72, 80, 96, 128)),
    *((size, 2048, 2048, 1, False) for size in (32, 192, 256, 512)),
    *((size, 1, 100, 8, True) for size in (64, 96, 128, 256)),
    *((size, 1, 100, 1, False) for size in (32, 72, 80, 192, 512)),
    (128, 4, 100, 8, True),
    (128, 5, 100, 8, False),  # Qwen2.5-VL 3B
    (128, 4, 100, 7, True),
    (128, 5, 100, 7, False),  # Qwen2.5-VL 7B
    (128, 8, 100, 4, True),
    (256, 8, 100, 8, False),  # Gemma 4 E2B
    (128, 8, 7, 1, False),
]


@pytest.mark.parametrize(("size", "queries", "keys", "group", "fused"), METAL_RULES)
def test_metals_rules(size, queries, keys, group, fused):
    assert metal_fuses(size, queries, keys, group) is fused


@pytest.fixture
def metal(monkeypatch):
    """Attention as on Metal: a fused kernel works in float32, and the fallback as the CPU does."""
    fallback, calls = mx.fast.scaled_dot_product_attention, []

    def attend(q, k, v, **options):
        fused = metal_fuses(q.shape[3], q.shape[2], k.shape[2], q.shape[1] // k.shape[1])
        calls.append((q, k, fused))
        inputs = [x.astype(mx.float32) if fused else x for x in (q, k, v)]
        return fallback(*inputs, **options).astype(q.dtype)

    monkeypatch.setenv("VISCHAT_GPU", "rehearse")
    monkeypatch.setattr(attention, "has_gpu", lambda: True)
    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", attend)
    return calls


def exact_attention(q, k, v, scale, seen):
    scores = np.where(seen, scale * q.astype(float) @ k.astype(float).swapaxes(2, 3), -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


@pytest.mark.parametrize("is_tree", [False, True])
@pytest.mark.parametrize(
    ("size", "queries"), list(itertools.product([72, 128, 256, 512], [1, 4, 5, 8, 9, 23]))
)
def test_scores_beyond_float16_give_the_exact_result(metal, monkeypatch, size, queries, is_tree):
    keys, scale, random = queries + 7, size**-0.5, np.random.default_rng(0)
    # 23 queries go in blocks of 9, 9 and 5, of which the last is not fused.
    monkeypatch.setattr(attention, "FLOPS_PER_LAUNCH", 4 * size * 8 * keys * 9)
    shapes = (1, 8, queries, size), (1, 1, keys, size), (1, 1, keys, size)
    q, k, v = (random.normal(size=shape).astype(np.float16) for shape in shapes)
    q[..., -1] = k[..., -1] = 1300  # as a key bias does in Qwen2.5: every score is near 100,000
    seen = np.tri(queries, keys, 7, dtype=bool)
    visibility = Visibility(mask=seen) if is_tree else Visibility(causal=True)

    actual = fused_attention(*map(mx.array, (q, k, v)), scale, visibility)

    assert actual.dtype == mx.float16
    assert np.abs(np.array(actual) - exact_attention(q, k, v, scale, seen)).max() < 0.05
    assert all((q.dtype == mx.float16) == fused for q, _, fused in metal)


@pytest.mark.parametrize(
    ("heads", "size", "queries", "keys", "calls"),
    [
        (16, 72, 16384, 16384, 9),  # Qwen3-VL's tower on a phone photograph
        (32, 128, 2048, 32768, 8),  # the end of a long prompt
        (32, 128, 2048, 2048, 1),
        (8, 256, 2048, 2048, 2),  # unfused, so bounded by its scores
    ],
)
def test_a_launch_does_bounded_work(metal, monkeypatch, heads, size, queries, keys, calls):
    waits = []
    monkeypatch.setattr(mx, "eval", waits.append)
    q, k = (mx.zeros((1, heads, rows, size), mx.float16) for rows in (queries, keys))

    assert fused_attention(q, k, k, 1.0, Visibility()).shape == q.shape

    assert len(metal) == calls
    assert not waits
    assert max(4 * q.size * k.shape[2] for q, k, _ in metal) <= 150e9


@pytest.mark.parametrize("keys", [2048, 8192, 32768, 65536])
@pytest.mark.parametrize(("heads", "key_heads", "size"), [(16, 4, 256), (24, 4, 256), (16, 2, 512)])
def test_normed_heads_stay_half_in_blocks_that_mlx_can_fuse(metal, heads, key_heads, size, keys):
    q = mx.zeros((1, heads, 2048, size), mx.float16)
    k = mx.zeros((1, key_heads, keys, size), mx.float16)
    fused_attention(q, k, k, 1.0, Visibility(causal=True), scores_fit_half=True)
    assert all(q.dtype == k.dtype == mx.float16 and q.shape[2] >= 1024 for q, k, _ in metal)
    assert max(q.size // size * k.shape[2] for q, k, _ in metal) <= attention.HALF_SCORES_PER_BLOCK


@pytest.mark.parametrize("budget", [100, 700, 1400, 2100, 4200])
@pytest.mark.parametrize("window", [None, 11])
def test_blocks_of_heads_give_the_exact_result(metal, monkeypatch, budget, window):
    monkeypatch.setattr(attention, "HALF_SCORES_PER_BLOCK", 2 * budget)
    shapes, random = [(2, 12, 23, 32), (2, 4, 30, 32), (2, 4, 30, 32)], np.random.default_rng(0)
    q, k, v = (random.normal(size=shape).astype(np.float16) for shape in shapes)
    seen = np.tri(23, 30, 7, dtype=bool) & ~np.tri(23, 30, 7 - (window or 99), dtype=bool)

    actual = fused_attention(*map(mx.array, (q, k, v)), 0.2, Visibility(True, window), True)

    wanted = exact_attention(q, k.repeat(3, 1), v.repeat(3, 1), 0.2, seen)
    assert len(metal) > 1
    assert np.abs(np.array(actual) - wanted).max() < 0.01


def test_a_few_queries_go_in_calls_that_fuse(metal):
    q, k = mx.zeros((1, 16, 7, 128), mx.float16), mx.zeros((1, 2, 500, 128), mx.float16)
    fused_attention(q, k, k, 1.0, Visibility(causal=True))
    assert [(q.shape[2], fused) for q, _, fused in metal] == [(4, True), (3, True)]
