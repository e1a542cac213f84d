"""The other loops against the `mlx` kernels, at sizes that end inside a vector or a block."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_vischat.kernels import select_kernels
from mlx_vischat.kernels.mlx.attention import Visibility
from mlx_vischat.kernels.mlx.rotary import Rotary, geometric_periods
from mlx_vischat.kernels.specs import DeltaRule
from support.engine import assert_same_logits, logits_after, picture


def normal(*shape, seed=0):
    return mx.array(np.random.default_rng(seed).normal(size=shape).astype(np.float32))


def assert_agree(operation):
    """`operation(kernels)` gives the same on both kernel sets."""
    host, reference = (select_kernels(name, "float32") for name in ("host", "mlx"))
    assert np.allclose(operation(host), operation(reference), atol=3e-5)


def tree_mask(queries, keys):
    """Some queries see nothing in the first blocks of keys."""
    mask = np.random.default_rng(0).random((queries, keys)) < 0.3
    mask[::2, : keys - 5], mask[:, -1] = False, True
    return Visibility(mask=mask)


@pytest.mark.parametrize(("heads", "key_heads", "size"), [(2, 2, 72), (3, 1, 5), (8, 2, 128)])
@pytest.mark.parametrize("queries", [1, 2, 53])
def test_attention_under_every_rule(loops, heads, key_heads, size, queries):
    q = normal(2, queries, heads, size).swapaxes(1, 2)
    k, v = (normal(2, key_heads, 211, size, seed=seed) for seed in (1, 2))
    rules = [Visibility(causal, window) for causal in (False, True) for window in (None, 1, 100)]
    for sees in (*rules, tree_mask(queries, 211)):
        assert_agree(lambda kernels, sees=sees: kernels.attention(q, k, v, size**-0.5, sees))


@pytest.mark.parametrize("width", [3, 64, 1155])
def test_norms_and_activations(loops, width):
    x, gains, offsets = 3 + 4 * normal(2, 20, width), normal(width, seed=1), normal(width, seed=2)
    assert_agree(lambda kernels: kernels.rms_norm(x, gains, 0.1))
    assert_agree(lambda kernels: kernels.layer_norm(x, gains, offsets, 0.1))
    for kind in ("silu", "gelu", "quick_gelu", "exact_gelu"):
        assert_agree(lambda kernels, kind=kind: kernels.activate(kind, x, x[:, ::-1], 0.25))


def test_activations_keep_extreme_values_and_nan(loops):
    x = np.array([[-1e30, -200, 0, 200, 1e30, np.nan]], np.float32)
    y = select_kernels("host").activate("silu", mx.array(x))
    assert np.allclose(y, np.maximum(x, 0), atol=1e-20, equal_nan=True)


@pytest.mark.parametrize("adjacent", [False, True])
def test_rotation_of_part_of_a_head(loops, adjacent):
    rotary = Rotary(geometric_periods(100, 18), np.arange(18) % 2, adjacent)
    x, positions = normal(2, 7, 3, 40).swapaxes(1, 2), np.arange(14).reshape(2, 7)
    assert_agree(lambda kernels: kernels.rotation(rotary, positions)(x))


@pytest.mark.parametrize("size", [8, 40, 128])
def test_the_delta_rule_goes_on_from_a_state_and_leaves_it_unchanged(loops, size):
    channels, sequences = (2 * 2 + 4) * size, 2
    weights = normal(4, channels), -mx.exp(normal(4)), normal(4, seed=1), normal(size)
    rule = DeltaRule(2, 4, size, 1e-6, *weights)

    def run(kernels):
        def step(rows, state):
            widths = enumerate((channels, 4 * size, 4, 4))
            inputs = [kernels.adopt(normal(sequences * rows, n, seed=rows + i)) for i, n in widths]
            return kernels.delta_rule(inputs, rule, sequences, state)

        first, state = step(9, None)
        return np.vstack([first, step(1, state)[0], step(2, step(3, state)[1])[0]])

    host, reference = (run(select_kernels(name, "float32")) for name in ("host", "mlx"))
    assert np.allclose(host, reference, atol=2e-4)


@pytest.mark.parametrize("name", ["gemma4e", "qwen35moe"])
def test_whole_models(loops, tiny, name):
    def logits(pair):
        return logits_after(pair.model, [[5, 6, 7], pair.embedder.encode_image(picture()), [8]])

    host = tiny.__wrapped__(name, max_image_tokens=12)  # The shared pair has other loops.
    assert_same_logits(logits(host), logits(tiny(name, "mlx", max_image_tokens=12)))
