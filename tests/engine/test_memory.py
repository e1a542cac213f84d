"""Admission by bytes: what does not fit waits, and what can never fit is refused alone."""

import gc

import mlx.core as mx
import numpy as np
import pytest

import mlx_vischat as vc
from mlx_vischat.engine import job
from mlx_vischat.engine.events import Failed, Finished, Token
from mlx_vischat.engine.memory import Reservation
from mlx_vischat.engine.requests import GenerateRequest
from mlx_vischat.text.message import Message
from support.engine import logit_gap, logits_after, words
from support.passes import random_tokens


def load(pair_files, name, kernels="host", **options):
    options = {"dtype": "float32", "draft": "off", "context_length": 8192} | options
    model = vc.load_model(pair_files(name)[0], kernels=kernels, **options)
    model.tokenizer.stop_ids = frozenset()
    return model


def requests_for(model, count, rows, max_tokens):
    return [
        GenerateRequest(
            [Message("user", [f"{number} {words(model, rows)}"])],
            vc.SamplingParams(temperature=number % 2, seed=number, max_tokens=max_tokens),
        )
        for number in range(count)
    ]


def run(model, requests, slots=8):
    """Each request's last event, and the most replies that one step wrote to."""
    engine, ends, widest = model.create_engine(slots), {}, 0
    group = engine.submit(requests)
    while group in engine:
        updates = engine.step()
        widest = max(widest, len({n for _, n, event in updates if isinstance(event, Token)}))
        ends |= {n: event for _, n, event in updates if isinstance(event, Finished | Failed)}
    model.clear_cache()
    return [ends[number] for number in range(len(requests))], widest


def offer(monkeypatch, model, sequences, rows):
    """Set the limit to the least at which so many sequences of this length run together."""
    limit, wanted = model.memory.weights, [Reservation(rows, 2)] * sequences
    while True:
        monkeypatch.setenv("VISCHAT_MEMORY_GB", str((limit := int(limit * 1.01)) / 1e9))
        if model.memory.fits(wanted, 0, 0):
            return limit


def tokens(ends):
    return [end.completion.tokens for end in ends]


@pytest.mark.parametrize(
    ("name", "kernels", "rows"),
    [
        ("qwen3vl", "host", 600),
        pytest.param("qwen3vl", "mlx", 500, marks=pytest.mark.slow),
        pytest.param("gemma4uv", "mlx", 500, marks=pytest.mark.slow),
        pytest.param("qwen35", "mlx", 150, marks=pytest.mark.slow),
    ],
)
def test_eight_long_requests_finish_in_the_memory_of_two(
    pair_files, monkeypatch, name, kernels, rows
):
    gc.collect()
    before = mx.get_active_memory()
    model = load(pair_files, name, kernels)
    requests = requests_for(model, 8, rows, max_tokens=12)
    alone, _ = run(model, requests, slots=1)
    longest = max(end.completion.usage.prompt_tokens for end in alone)
    limit = offer(monkeypatch, model, 2, longest + 30)
    mx.reset_peak_memory()

    together, widest = run(model, requests)

    assert tokens(together) == tokens(alone)
    assert widest == 2
    assert mx.get_peak_memory() - before < limit


@pytest.mark.parametrize("draft", ["off", "auto"])
@pytest.mark.parametrize("name", ["qwen3vl", pytest.param("qwen35", marks=pytest.mark.slow)])
def test_replies_that_outgrow_the_memory_take_turns(pair_files, monkeypatch, rows_fed, name, draft):
    monkeypatch.setattr(job, "REPLY_ROWS", 10)
    model = load(pair_files, name, draft=draft)
    requests = requests_for(model, 3, 20, max_tokens=150)
    alone, _ = run(model, requests, slots=1)
    offer(monkeypatch, model, 3, 100)
    rows_fed.clear()

    together, widest = run(model, requests)

    assert (tokens(together), widest) == (tokens(alone), 3)
    # A prompt, and then its reply so far, went through the decoder again.
    assert any(rows > 30 for rows in rows_fed[10:])


def test_what_can_never_fit_is_refused_alone_with_its_need(pair_files, monkeypatch):
    model = load(pair_files, "qwen3vl")
    offer(monkeypatch, model, 1, 200)
    short, long = (requests_for(model, 1, rows, max_tokens=3)[0] for rows in (20, 4000))
    (first, refused, last), _ = run(model, [short, long, short])
    assert tokens([first]) == tokens([last])
    with pytest.raises(vc.MemoryLimitError, match=r"needs [\d.]+ GB of memory for 4,\d+ tokens"):
        raise refused.error


def test_cached_prompts_give_way_to_running_ones(pair_files, monkeypatch):
    model = load(pair_files, "qwen3vl")
    limit, engine = offer(monkeypatch, model, 3, 500), model.create_engine(2)
    group, cached = engine.submit(requests_for(model, 10, 400, max_tokens=2)), []
    while group in engine:
        engine.step()
        cached.append(engine.resources.prefixes.nbytes)
        if engine.resources.prefixes.nbytes and not engine.running:
            assert engine.memory_bytes <= limit
    assert 0 < max(cached) < limit - model.memory.weights


def test_decisions_that_wait_for_memory_do_not_hold_back_the_others(pair_files, monkeypatch):
    pair = vc.load(*pair_files("qwen3vl"), kernels="host", dtype="float32")
    contexts = [f"{number} {words(pair.model, 300)}" for number in range(4)]
    schema = {"type": "object", "properties": {"yes": {"type": "boolean"}}}
    offer(monkeypatch, pair.model, 1, 900)
    assert len(pair.decide_batch(schema, contexts)["results"]) == 4


@pytest.mark.parametrize("name", ["qwen3vl", "gemma4uv", "qwen35"])
def test_an_8_bit_cache_is_smaller_and_close(pair_files, name):
    models = [load(pair_files, name, "mlx", kv_bits=bits) for bits in (None, 8)]
    prompt, logits = random_tokens(70), []
    for model in models:
        session = model.create_session()
        for part in (prompt[:60], prompt[60:69], prompt[69:]):
            session.eval(part)
            session = session.fork()
        logits.append(session.logits)
    assert 0 < logit_gap(*logits) < 0.1
    assert logit_gap(logits[1], logits_after(models[1], [prompt])) < 0.02
    wide, narrow = (model.config.cache_bytes(100_000, model.kernels) for model in models)
    assert narrow < 0.4 * wide


def test_an_8_bit_batch_equals_single_runs(pair_files):
    model = load(pair_files, "qwen3vl", "mlx", kv_bits=8)
    requests = [requests_for(model, 1, rows, max_tokens=5)[0] for rows in (5, 30, 60)]
    assert np.array_equal(tokens(run(model, requests)[0]), tokens(run(model, requests, 1)[0]))


@pytest.mark.parametrize(("kernels", "bits"), [("mlx", 4), ("host", 8)])
def test_other_widths_and_the_host_kernels_are_refused(pair_files, kernels, bits):
    with pytest.raises(vc.InvalidInputError, match="kv_bits"):
        load(pair_files, "qwen3vl", kernels, kv_bits=bits)
