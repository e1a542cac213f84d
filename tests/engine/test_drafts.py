"""A draft, right or wrong, never changes a reply."""

import random
from dataclasses import replace
from itertools import repeat

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mlx_vischat as vc
from mlx_vischat.engine.requests import GenerateRequest
from mlx_vischat.engine.sequence import SequenceState
from mlx_vischat.text.message import Message
from support.engine import FAMILIES, KERNELS, assert_same_logits, last_events, picture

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
QUICK = {("gemma3", "host"), ("qwen35-mtp", "host"), ("qwen35-mtp", "mlx"), ("qwen3vl", "mlx")}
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
            assert (actual.finish_reason, actual.usage) == (expected.finish_reason, expected.usage)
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
