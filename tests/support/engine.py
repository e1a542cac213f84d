"""Pictures and comparisons that the engine's tests share."""

import mlx.core as mx
import numpy as np

from mlx_vischat.engine.sampling import Sampler

FAMILIES = (
    "gemma3",
    "gemma4e",
    "gemma4moe",
    "gemma4uv",
    "qwen25vl",
    "qwen25omni",
    "qwen3vl",
    "qwen3vlmoe",
    "qwen3omni",
    "qwen35",
    "qwen35moe",
    "smolvlm",
)
KERNELS = ("host", "mlx")


def picture(width=150, height=100, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)


def logit_gap(actual, expected):
    """The worst difference, as a share of the expected logits' standard deviation."""
    actual, expected = np.array(actual), np.array(expected)
    return np.abs(actual - expected).max() / expected.std()


def assert_same_logits(actual, expected):
    assert logit_gap(actual, expected) < 2e-4


def logits_after(model, parts, **options):
    session = model.create_session()
    session.decode_parts(parts, **options)
    return session.logits


def script(monkeypatch, tokens):
    """Make every sampler draw these tokens, in order, and then the last one for ever."""
    remaining = list(tokens)

    def draw(*_):
        return mx.array([remaining.pop(0) if len(remaining) > 1 else remaining[0]], mx.uint32)

    monkeypatch.setattr(Sampler, "__call__", draw)
