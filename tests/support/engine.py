"""Pictures and comparisons that the engine's tests share."""

from concurrent.futures import ThreadPoolExecutor, wait

import mlx.core as mx
import numpy as np
import pytest

from mlx_vischat.engine.sampling import Draw, Sampler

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
# The quick run has no time left for these, beyond their goldens.
SLOW_FAMILIES = tuple(
    pytest.param(name, marks=pytest.mark.slow)
    for name in ("qwen2vl", "ministral3", "llava", "lightonocr", "glmocr")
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


def words(model, tokens):
    """Text of at least this many tokens, and not many more."""
    text = ""
    while (missing := tokens - len(model.tokenizer.encode(text))) > 0:
        text += " ".join(str(len(text) + 7 * n) for n in range(missing // 8 + 1)) + ". "
    return text.strip() + "."


def last_events(engine, requests, group=None):
    return [event for _, event in engine.map(lambda request: request, requests, group)]


def read_media_at_once(monkeypatch):
    """Wait for each worker's task, so that its speed can't decide what jobs share a step."""
    submit = ThreadPoolExecutor.submit
    monkeypatch.setattr(ThreadPoolExecutor, "submit", lambda *a: wait([submit(*a)]).done.pop())


def draw_of(token, logits):
    """What a sampler gives if it is bound to draw this token."""
    return Draw(logits, mx.zeros_like(logits).at[token].add(1))


def script(monkeypatch, tokens, then=None):
    """Make every sampler draw these tokens in order, and then the last for ever, or call `then`."""
    remaining = list(tokens)

    def draw(*arguments):
        if not remaining:
            return then(*arguments)
        return draw_of(remaining.pop(0) if remaining[1:] or then else remaining[0], arguments[1])

    monkeypatch.setattr(Sampler, "__call__", draw)
