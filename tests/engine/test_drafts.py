"""A draft, right or wrong, never changes a reply."""

import json
import random
from dataclasses import replace
from itertools import repeat

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mlx_vischat as vc
from mlx_vischat.api.messages import read_conversation
from mlx_vischat.engine.draft_sources import HeadSource, Lookup
from mlx_vischat.engine.drafts import Drafter, Offer
from mlx_vischat.engine.requests import GenerateRequest
from mlx_vischat.engine.sequence import SequenceState
from mlx_vischat.text.constraints.grammar import reply_constraint
from mlx_vischat.text.message import Message
from support.draft_heads import write_with_head
from support.engine import FAMILIES, KERNELS, assert_same_logits, last_events, picture, script

SCHEMA = {
    "type": "object",
    "properties": {"the colour of it": {"enum": ["a deep red", "a pale blue"]}},
    "required": ["the colour of it"],
    "additionalProperties": False,
}
OPTIONS = [
    {},
    {"temperature": 1.0, "top_p": 0.9},
    {"temperature": 0.7, "top_k": 20, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
    {"presence_penalty": 1.0, "stop": ["ee", "th"]},
    {"json_schema": SCHEMA},
]
QUICK = {("gemma3", "host"), ("qwen35-mtp", "host"), ("qwen3vl", "mlx")}
CASES = [
    pytest.param(name, kernels, marks=[] if (name, kernels) in QUICK else pytest.mark.slow)
    for name in (*FAMILIES, "qwen35-mtp", "qwen35moe-routing")
    for kernels in KERNELS
]


class Oracle:
    """Drafts the replies that were recorded without drafts, with a wrong token here and there."""

    def __init__(self, replies, chance):
        self.replies, self.chance, self.seen = replies, chance, []

    def observe(self, token):
        self.seen.append(token)

    def hit_rates(self):
        return repeat(0.99)

    def draft(self, length):
        done = len(self.seen)
        rest = next((reply[done:] for reply in self.replies if reply[:done] == self.seen), [])
        return [t if self.chance.random() < 0.85 else 33 for t in (rest + [40] * length)[:length]]


def draft_at_random(patch, drafter, replies, chance):
    """Every source gets its turn, at any length, whatever it would gain."""
    sources = drafter.sources

    def plan(offers):
        drafts = {}
        for index, (offered, limit) in enumerate(offers):
            source = chance.choice(offered)
            most = len(list(zip(range(min(limit, 15)), source.hit_rates(), strict=False)))
            if most and chance.random() < 0.8:
                drafts[index] = source, chance.randint(1, most)
        return drafts

    patch.setattr(drafter, "sources", lambda state: [*sources(state), Oracle(replies, chance)])
    patch.setattr(drafter, "plan", plan)


def two_turns(pair, soft, seed, predictions):
    """A batch whose replies end at different tokens, one of them cancelled, then follow-ups."""
    chance, engine, requests = random.Random(seed), pair.model.create_engine(3, cache_bytes=0), []
    for number in range(chance.randint(1, 3)):
        options = chance.choice(OPTIONS) | {"prediction": predictions.get(number)}
        params = vc.SamplingParams(seed=number, max_tokens=chance.randint(8, 24), **options)
        content = [soft, f"What is {number}?"] if chance.random() < 0.6 else [f"Say {number} " * 9]
        requests.append(
            GenerateRequest(
                [Message("user", content)],
                params,
                top_logprobs=2,
                pinned=SequenceState(pair.model.decoder),
                should_cancel=(lambda text: len(text) > 9) if chance.random() < 0.3 else None,
            )
        )
    first = [event.completion for event in last_events(engine, requests)]
    later = [
        replace(
            request,
            messages=[
                *request.messages,
                Message("assistant", [done.text], tokens=tuple(done.tokens)),
                Message("user", ["Again."]),
            ],
        )
        for request, done in zip(requests, first, strict=True)
    ]
    second = [event.completion for event in last_events(engine, later)]
    return first + second, [request.pinned.cursor.logits for request in requests]


def check_drafts_change_nothing(pair, seeds):
    soft, drafter, accepted = pair.embedder.encode_image(picture(60, 40)), pair.model.drafter, []

    @settings(max_examples=seeds)
    @given(st.integers(0, 1 << 30))
    def check(seed):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(pair.model, "drafter", None)
            plain, plain_logits = two_turns(pair, soft, seed, {})
        with pytest.MonkeyPatch.context() as patch:
            draft_at_random(patch, drafter, [one.tokens for one in plain], random.Random(seed))
            predictions = {0: plain[0].text, 1: "Something else entirely"}
            drafted, logits = two_turns(pair, soft, seed, predictions)
        for actual, expected in zip(drafted, plain, strict=True):
            assert (actual.tokens, actual.text) == (expected.tokens, expected.text)
            assert actual.finish_reason == expected.finish_reason
            assert [one.logprob for one in actual.logprobs] == pytest.approx(
                [one.logprob for one in expected.logprobs], abs=1e-3
            )
            accepted.append((actual.usage.accepted_tokens, actual.usage.drafted_tokens))
        for actual, expected in zip(logits, plain_logits, strict=True):
            assert_same_logits(actual, expected)

    check()
    hits, guesses = np.sum(accepted, axis=0)
    assert 0 < hits < guesses


@pytest.mark.parametrize(("name", "kernels"), CASES)
def test_random_drafts_from_every_source_change_nothing(tiny, name, kernels):
    pair = tiny(name, kernels, draft="auto", max_image_tokens=16)
    check_drafts_change_nothing(pair, seeds=3 if kernels == "mlx" else 6)


@pytest.mark.parametrize(
    ("name", "kernels"),
    [("gemma4uv", "host"), pytest.param("gemma4e", "mlx", marks=pytest.mark.slow)],
)
def test_an_assistants_drafts_change_nothing(tmp_path, name, kernels):
    files = write_with_head(name, tmp_path)
    pair = vc.load(*files[:2], kernels=kernels, dtype="float32", max_image_tokens=16)
    assert pair.model.drafter.head is not None
    check_drafts_change_nothing(pair, seeds=4)


def reply_to(pair, tokens, **options):
    params = vc.SamplingParams(max_tokens=tokens, temperature=1.0, seed=5, **options)
    return pair.stream(None, "Hello", params)


@pytest.fixture
def endless(tiny, monkeypatch, untimed_drafts):
    """endless(name) is a pair that drafts, and whose replies end only at their limit."""

    def load(name):
        pair = tiny(name, draft="auto")
        monkeypatch.setattr(pair.model.tokenizer, "stop_ids", frozenset())
        return pair

    return load


def test_a_right_prediction_takes_few_passes(endless, monkeypatch, rows_fed):
    pair, text = endless("qwen3vl"), " ".join(map(str, range(100, 140)))
    tokens = pair.model.tokenizer.encode(text)
    script(monkeypatch, tokens)
    reply = reply_to(pair, len(tokens), prediction=text.replace(" 11", "\r\n11"))
    assert reply.read() == text
    assert len(rows_fed) - 1 == len(tokens) - reply.usage.accepted_tokens < len(tokens) / 8
    assert max(rows_fed[1:]) == 16


def test_a_grammars_forced_text_is_drafted(untimed_drafts, tiny, monkeypatch):
    pair = tiny("qwen3vl", draft="auto")
    text = '{"the colour of it":"a deep red"}'
    script(monkeypatch, [*pair.model.tokenizer.encode(text), min(pair.model.tokenizer.stop_ids)])
    reply = pair.model.create_session()
    reply.eval([20, 21])
    reply = reply.generate(vc.SamplingParams(json_schema=SCHEMA))
    assert json.loads(reply.read()) == {"the colour of it": "a deep red"}
    assert reply.usage.accepted_tokens >= len(reply.tokens) / 2


@pytest.mark.parametrize("name", ["smolvlm", "gemma4uv", "qwen3vl", "qwen35"])
@pytest.mark.parametrize("choice", ["required", "auto"])
def test_asking_for_forced_text_changes_no_mask(tiny, name, choice):
    """llguidance moves its parser past forced bytes when it is asked for them."""
    model, chance, forced = tiny(name).model, random.Random(0), 0
    tool = {"type": "function", "function": {"name": "paint_it", "parameters": SCHEMA}}
    messages = [{"role": "user", "content": "Hi"}]
    tools = read_conversation(messages, [tool], choice).tool_use()
    for _ in range(3):
        plain, asked = (
            reply_constraint(model.template, model.tokenizer, json_schema=SCHEMA, tools=tools)
            for _ in range(2)
        )
        for _ in range(120):
            forced += len(asked.forced_text())
            np.testing.assert_array_equal(allowed := plain.allowed(), asked.allowed())
            if (token := int(chance.choice(np.flatnonzero(allowed)))) in model.tokenizer.stop_ids:
                break
            plain.accept(token), asked.accept(token)
    assert forced


@pytest.mark.parametrize("name", ["gemma3", "qwen35"])
@pytest.mark.parametrize("interruption", ["close", "restore"])
def test_a_reader_that_stops_inside_a_draft_has_only_what_it_read(
    endless, monkeypatch, name, interruption
):
    model = endless(name).model
    tokens = model.tokenizer.encode(text := "one two three four five six seven")
    script(monkeypatch, tokens)
    session, expected = model.create_session(), model.create_session()
    session.eval([20, 21])
    reply = session.generate(vc.SamplingParams(prediction=text, max_tokens=len(tokens)))
    while reply.usage.accepted_tokens < 2:
        next(reply)
    assert reply.usage.drafted_tokens > reply.usage.accepted_tokens
    if interruption == "close":
        reply.close()
    else:  # The fork has the same rows, but none of the staged draft.
        session.restore(session.fork())
        reply.read()
    session.eval([30])
    expected.eval([20, 21, *reply.tokens, 30])
    assert_same_logits(session.logits, expected.logits)


def test_a_lookup_finds_its_place_again_after_an_insertion_and_goes_round_a_loop():
    prediction = Lookup([5, 9, 1, 2, 3, 4, 0, 5, 6, 7], is_prediction=True)
    for token in (1, 2, 3, 4, 70, 71, 5):
        prediction.observe(token)
    assert prediction.draft(4) == [6, 7]
    context = Lookup([8, 3, -1, -1])
    context.observe(8)
    assert context.draft(4) == [3]
    for token in (1, 2, 1, 2):
        context.observe(token)
    assert context.draft(5) == [1, 2, 1, 2, 1]


def test_a_lookup_goes_on_past_a_token_that_differs():
    lookup = Lookup([1, 2, 50, 3, 4, 51])
    for token in (1, 2, 60):
        lookup.observe(token)
    assert lookup.draft(2) == [3, 4]


def test_a_prediction_may_be_tokens_and_nothing_else(endless):
    pair = endless("qwen35")
    plain = reply_to(pair, 20)
    plain.read()
    predicted = reply_to(pair, 20, prediction=[*plain.tokens[:15], 10**9])
    predicted.read()
    assert predicted.tokens == plain.tokens
    assert predicted.usage.accepted_tokens >= 10
    for prediction in (b"text", 7, ["text"], [-1]):
        with pytest.raises(vc.InvalidInputError, match="prediction"):
            vc.SamplingParams(prediction=prediction)


def simulated_speed(hit_rate, cost, replies=1, passes=1500):
    """Tokens in the time of a plain pass, for each reply, on a machine with these costs."""
    drafter, chance = Drafter(), random.Random(0)
    heads = [HeadSource(lambda _, n: [1] * n, drafter._head_rates) for _ in range(replies)]
    tokens = seconds = 0
    for _ in range(2):
        drafter.costs.record_head(0.0)
    for _ in range(passes):
        drafts = drafter.plan([Offer([head], 15) for head in heads])
        for index, head in enumerate(heads):
            draft = head.draft(drafts[index][1]) if index in drafts else []
            for drafted in [*draft, None]:
                head.observe(token := int(chance.random() < hit_rate))
                tokens += 1
                if token != drafted:
                    break
        rows = sum(length for _, length in drafts.values())
        spent = cost(replies + rows) / cost(replies)
        drafter.costs.record(replies, rows, spent * chance.uniform(0.9, 1.1))
        seconds += spent
    return tokens / seconds / replies


@pytest.mark.parametrize(
    ("hit_rate", "cost", "replies", "least"),
    [
        (0.0, lambda rows: 4 + rows, 1, 0.98),
        (0.0, lambda rows: 4 + rows, 8, 0.98),
        (0.7, lambda rows: rows, 1, 0.97),  # Rows are never cheaper together.
        (0.8, lambda rows: 1 if rows == 1 else 4 + rows / 10, 1, 0.97),
        (1.0, lambda rows: 4 + rows, 1, 3.7),  # The best is 4.
        (0.8, lambda rows: 1 if rows <= 4 else 9, 1, 2.4),  # The best is 2.95.
    ],
)
def test_the_length_follows_the_hits_and_the_costs(hit_rate, cost, replies, least):
    assert simulated_speed(hit_rate, cost, replies) >= least


@pytest.mark.parametrize("name", ["gemma3", "qwen35", "qwen3vlmoe", "smolvlm-q8_0"])
def test_on_the_host_kernels_a_drafted_row_has_the_bits_that_it_has_alone(tiny, name):
    model = tiny(name, dtype=None).model
    if model.kernels.xp is not np:
        pytest.skip("there is no C compiler")
    session, tokens = model.create_session(), list(range(50, 66))
    session.eval(list(range(20, 205)))  # The draft crosses into another block of keys.
    state = session.fork()._state
    segment = state.token_segment(mx.array(tokens[:1], mx.uint32), tokens[1:])
    for token, logits in zip(tokens, model.decoder.logits(model.decoder([segment])), strict=True):
        session.eval([token])
        np.testing.assert_array_equal(logits, session.logits)
