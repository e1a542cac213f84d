import mlx.core as mx
import numpy as np
import pytest

import mlx_vischat as vc
from mlx_vischat.engine import sampling
from mlx_vischat.engine.sampling import Sampler, draw_together, likeliest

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
    draws = mx.stack(draw_together([sampler(logits, row) for row in range(DRAWS)]))[:, 0]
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
    assert sampler(mx.array(logits), 0, [0, 0]).result[0].item() == 1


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


@pytest.mark.parametrize("size", [7, 1000, 262_144, 151_937])
@pytest.mark.parametrize("count", [1, 5, 512])
def test_the_likeliest_tokens_are_found_without_a_whole_sort(size, count):
    logits = np.random.default_rng(size).permutation(size).astype(np.float32)
    values, ids = (x[1] for x in likeliest(mx.array(np.stack([-logits, logits])), count))
    assert ids.tolist() == np.argsort(-logits)[:count].tolist()
    assert values.tolist() == logits[ids.tolist()].tolist()


@pytest.mark.parametrize("options", [{"top_k": 40}, {"top_p": 0.9}, {"top_k": 64, "top_p": 0.95}])
def test_no_filter_sorts_a_real_vocabulary(monkeypatch, options):
    sizes = []
    for name in ("argsort", "sort", "argpartition", "partition", "topk"):
        original = getattr(mx, name)
        monkeypatch.setattr(mx, name, lambda x, f=original, **k: sizes.append(x.size) or f(x, **k))
    params = vc.SamplingParams(temperature=1, **options)
    Sampler(params, Vocabulary(262_144))(mx.random.normal((262_144,)), 0).result.tolist()
    assert 0 < max(sizes) < 262_144 / 20


def test_a_nucleus_larger_than_the_sorted_tokens_is_drawn_whole(tiny, monkeypatch):
    model, params = tiny("qwen35").model, vc.SamplingParams(5, top_p=0.99, seed=3, max_tokens=20)
    monkeypatch.setattr(model.tokenizer, "stop_ids", frozenset())

    def tokens(nucleus):
        monkeypatch.setattr(sampling, "NUCLEUS_TOKENS", nucleus)
        session = model.create_session()
        session.eval([20, 21])
        first, reply = session.sample(params), session.generate(params)
        reply.read()
        assert (first, session.length) == (reply.tokens[0], 22)
        return reply.tokens

    assert tokens(2) == tokens(len(model.tokenizer))


def test_presence_and_frequency_penalties_count_the_replys_tokens():
    logits = mx.array([3.0, 2.5, 1.0])

    def drawn(written, unread=None, **options):
        sampler = Sampler(vc.SamplingParams(**options), Vocabulary(3))
        return sampler(logits, 0, [0, 1], written, unread).result[0].item()

    assert [drawn(w, presence_penalty=1) for w in ([], [0], [0, 0, 0, 1])] == [0, 1, 0]
    assert [drawn(w, frequency_penalty=0.3) for w in ([0], [0, 0])] == [0, 1]
    assert drawn([0], mx.array([0], mx.uint32), frequency_penalty=0.3) == 1


def test_a_bias_shifts_a_logit_and_minus_100_bans_it():
    def drawn(bias):
        sampler = Sampler(vc.SamplingParams(logit_bias=bias), Vocabulary(3))
        return sampler(mx.array([500.0, 2.5, 1.0]), 0).result[0].item()

    assert [drawn(bias) for bias in ({0: -99}, {"0": -100}, {0: -100, 2: 2})] == [0, 1, 2]
    with pytest.raises(vc.InvalidInputError, match="outside the vocabulary"):
        drawn({3: 1})


def test_the_files_sampling_fills_in_only_for_those_who_sample(tiny, monkeypatch):
    model = tiny("qwen3vl").model
    keys = {"temp": 0.7, "top_k": 20, "top_p": float(np.float32(0.8)), "min_p": -3.0}
    stored = {f"general.sampling.{key}": value for key, value in keys.items()}
    monkeypatch.setattr(model.file, "metadata", {**model.file.metadata, **stored})
    assert model.suggested_params == vc.SamplingParams(0.7, 20, 0.8)
    assert model.sampling_params(temperature=0.0, top_k=None) == vc.SamplingParams()
    assert model.sampling_params(temperature=1, top_k=0, top_p=None) == vc.SamplingParams(1, 0, 0.8)


def test_a_draw_is_the_same_alone_and_beside_others_of_any_kind():
    kinds = [{"temperature": 0}, {}, {"top_k": 9, "top_p": 0.9}, {"top_p": 0.5}, {"min_p": 0.1}]
    kinds += [{"top_k": 9, "top_p": 0.3, "temperature": 3, "logit_bias": {5: 4}}]
    logits = 3 * mx.random.normal((48, 3000), key=mx.random.key(0))
    logits[7, 0] = mx.nan

    def draws():
        for row, own in enumerate(logits):
            options = {"temperature": 1, "seed": row % 5} | kinds[row % len(kinds)]
            yield Sampler(vc.SamplingParams(**options), Vocabulary(3000))(own, row)

    draw_together(together := list(draws()))
    results = [draw.result.tolist() for draw in together]
    assert results == [draw.result.tolist() for draw in draws()]
    assert [row for row, (*_, is_finite) in enumerate(results) if not is_finite] == [7]
