import mlx.core as mx
import numpy as np
import pytest

import mlx_vischat as vc
from mlx_vischat.engine.sampling import Sampler

CHANCES = np.array([0.15, 0.4, 0.05, 0.3, 0.1])
DRAWS = 1500


class Vocabulary:
    def __init__(self, size, suppressed=()):
        self.size, self.suppressed_ids = size, suppressed

    def __len__(self):
        return self.size


def frequencies(suppressed=(), **options):
    vocabulary = Vocabulary(len(CHANCES), suppressed)
    sampler = Sampler(vc.SamplingParams(**{"temperature": 1, "seed": 1} | options), vocabulary)
    logits = mx.array(np.log(CHANCES), mx.float32)
    draws = mx.concatenate([sampler(logits, row) for row in range(DRAWS)])
    return np.bincount(np.array(draws), minlength=len(CHANCES)) / DRAWS


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, CHANCES),
        ({"temperature": 0.5}, CHANCES**2),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 3}, [0.15, 0.4, 0, 0.3, 0]),
        ({"top_p": 0.6}, [0, 0.4, 0, 0.3, 0]),
        ({"top_p": 0}, [0, 1, 0, 0, 0]),
        ({"min_p": 0.2}, [0.15, 0.4, 0, 0.3, 0.1]),
        ({"top_k": 2, "top_p": 0.5}, [0, 1, 0, 0, 0]),
        ({"suppressed": (1, 2)}, [0.15, 0, 0, 0.3, 0.1]),
    ],
)
def test_draws_follow_the_filtered_distribution(options, weights):
    actual, expected = frequencies(**options), np.array(weights) / np.sum(weights)
    assert np.array_equal(actual > 0, expected > 0)
    assert np.abs(actual - expected).max() < 0.04


@pytest.mark.parametrize("logits", [[2.0, 1.5], [-1.0, -1.2]])
def test_the_penalty_weakens_recent_tokens_of_either_sign(logits):
    sampler = Sampler(vc.SamplingParams(repetition_penalty=1.5), Vocabulary(2))
    assert sampler(mx.array(logits), 0, [0, 0]).item() == 1


def test_a_seed_repeats_a_reply_by_any_route(tiny):
    model = tiny("gemma3").model

    def start():
        session = model.create_session()
        session.eval([20, 21])
        return session

    def generate(params):
        reply = start().generate(params)
        reply.read()
        return reply.tokens

    options = {"temperature": 1.5, "repetition_penalty": 1.7, "max_tokens": 12}
    params, session = vc.SamplingParams(seed=7, **options), start()
    tokens = generate(params)
    assert len(tokens) > 3
    assert tokens != generate(vc.SamplingParams(seed=8, **options))
    for token in tokens:
        assert session.sample(params) == token
        session.eval([token])


def test_suppressed_tokens_stay_in_the_raw_logits(tiny):
    model = tiny("gemma4uv").model
    session = model.create_session()
    session.eval([20])
    suppressed = model.tokenizer.suppressed_ids
    assert suppressed and np.isfinite(session.logits).all()
    session.logits[suppressed[0]] = 1000
    assert session.sample() not in suppressed


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 1.5},
        {"top_k": 1.5},
        {"repetition_penalty": 0},
        {"max_tokens": 0},
        {"seed": "one"},
        {"stop": [1]},
    ],
)
def test_a_bad_setting_is_named(options):
    with pytest.raises(vc.InvalidInputError, match=next(iter(options))):
        vc.SamplingParams(**options)
