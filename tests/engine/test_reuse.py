"""Requests that share a start reuse it, to the row, and get the logits of a fresh run."""

import numpy as np
import pytest

import mlx_vischat as vc
from mlx_vischat.engine.engine import RequestGroup
from mlx_vischat.engine.events import Prefilled
from mlx_vischat.engine.prefix_cache import row_keys
from mlx_vischat.engine.requests import Attachment, GenerateRequest
from mlx_vischat.prompt.layout import shared_length
from mlx_vischat.text.message import Message
from support.engine import last_events, logits_after, picture, script, words

# Plain attention, sliding windows with pictures that see themselves whole, and a recurrence.
KINDS = ["qwen3vl", "gemma3", "qwen35"]


def request(pair, *turns, system="", **options):
    roles = ["user", "assistant"] * len(turns)
    messages = [Message("system", [system])] if system else []
    messages += [Message(role, turn) for role, turn in zip(roles, turns, strict=False)]
    params = vc.SamplingParams(max_tokens=3)
    return GenerateRequest(messages, params, pair.embedder, top_logprobs=5, **options)


def run(engine, *requests, private=False):
    return [event.completion for event in last_events(engine, requests, RequestGroup(private))]


def cached_rows(pair, engine, *requests, **options):
    """Each request's count, once its first token is checked against a session with no cache."""
    counts = []
    for asked, done in zip(requests, run(engine, *requests, **options), strict=True):
        logits = np.array(logits_after(pair.model, pair.model.prompter.render(asked.messages)))
        tokens, actual = zip(*done.logprobs[0].top, strict=True)
        expected = (logits - np.logaddexp.reduce(logits))[list(tokens)]
        assert actual == pytest.approx(expected, abs=1e-3)
        counts.append(done.usage.cached_tokens)
    return counts


def shared(pair, first, second):
    keys = (row_keys(pair.model.prompter.render(one.messages)) for one in (first, second))
    return shared_length(*keys)


@pytest.fixture(params=KINDS)
def pair(request, tiny, monkeypatch):
    pair = tiny(request.param, max_image_tokens=24)
    script(monkeypatch, pair.model.tokenizer.encode("Z")[-1:])
    return pair


@pytest.fixture
def engine(pair):
    return pair.model.create_engine(cache_bytes=1 << 28)


@pytest.mark.parametrize("at_once", [False, True])
def test_a_long_system_prompt_is_prefilled_once(pair, engine, at_once):
    system = words(pair.model, 1100)
    asked = [request(pair, [f"{letter}?"], system=system) for letter in "ABCDE"]
    groups = [asked] if at_once else [[one] for one in asked]
    counts = [count for group in groups for count in cached_rows(pair, engine, *group)]
    assert shared(pair, *asked[:2]) > 1100
    assert counts == [0] + [shared(pair, *asked[:2])] * 4


def test_a_long_question_is_reused_before_each_new_picture(pair, engine):
    question, softs = (
        words(pair.model, 400),
        [pair.embedder.encode_image(picture(seed=n)) for n in (1, 2)],
    )
    first, second = (request(pair, [question, soft]) for soft in softs)
    assert cached_rows(pair, engine, first) == [0]
    assert cached_rows(pair, engine, second) == [shared(pair, first, second)]


def test_a_picture_is_reused_before_each_new_question_and_never_for_another(pair, engine):
    red, blue = (pair.embedder.encode_image(picture(seed=n)) for n in (1, 2))
    colour, shape = request(pair, [red, "Colour?"]), request(pair, [red, "Shape?"])
    assert cached_rows(pair, engine, colour, request(pair, [blue, "Colour?"])) == [0, 0]
    expected = shared(pair, colour, shape)
    if pair.model.config.name == "qwen35":  # Its checkpoint is before the picture's closing marker.
        expected -= 1
    assert cached_rows(pair, engine, shape) == [expected]


def test_a_start_that_ends_inside_a_message_is_reused_once_it_is_known(pair, engine):
    document = words(pair.model, 700)
    asked = [request(pair, [f"{document}\n{letter}{words(pair.model, 90)}"]) for letter in "ABC"]
    counts = [count for one in asked for count in cached_rows(pair, engine, one)]
    assert counts[2] == shared(pair, *asked[:2])
    if pair.model.config.name == "qwen3vl":  # It needs no checkpoint to go back.
        assert counts[1] == counts[2]


def test_a_resent_conversation_prefills_only_what_follows_the_last_reusable_row(pair, engine):
    first = request(pair, [words(pair.model, 40)])
    (reply,) = run(engine, first)
    second = request(pair, first.messages[0].content, [reply.text], ["Why?"])
    expected = reply.usage.prompt_tokens + 3
    if pair.model.config.name == "qwen35":  # Its template drops the reply's empty thought.
        (before_header,) = pair.model.prompter.render(first.messages, generation_prompt=False)
        expected = len(before_header)
    assert cached_rows(pair, engine, second) == [expected]


def test_private_requests_share_with_each_other_alone(pair, engine):
    asked = [request(pair, [letter], system=words(pair.model, 60)) for letter in "AB"]
    assert cached_rows(pair, engine, *asked, private=True) == [0, shared(pair, *asked)]
    assert engine.resources.prefixes.nbytes == 0
    assert cached_rows(pair, engine, asked[0]) == [0]
    assert cached_rows(pair, engine, asked[1], private=True) == [0]


def test_a_one_off_request_leaves_only_what_comes_before_its_picture(pair, engine):
    system, soft = words(pair.model, 60), pair.embedder.encode_image(picture())
    asked = request(pair, [soft, "What?"], system=system, one_off=True)
    head = pair.model.prompter.render(asked.messages)[0]
    assert [cached_rows(pair, engine, asked) for _ in range(2)] == [[0], [len(head)]]


def test_a_cancelled_request_leaves_rows_that_are_right(pair, engine):
    asked = request(pair, [words(pair.model, 50)])
    group = engine.submit([asked])
    while not any(isinstance(event, Prefilled) for _, _, event in engine.step()):
        assert group in engine
    engine.cancel(group)
    assert cached_rows(pair, engine, asked)[0] > 50


def test_the_cache_keeps_within_its_bytes_and_drops_what_was_used_longest_ago(tiny, monkeypatch):
    script(monkeypatch, [100])
    pair = tiny("qwen3vl")
    a, b, c = (request(pair, [f"{letter} {words(pair.model, 30)}"]) for letter in "ABC")
    engine = pair.model.create_engine(cache_bytes=1 << 28)
    run(engine, a)
    prefixes = engine.resources.prefixes
    prefixes.max_bytes = int(2.5 * prefixes.nbytes)
    counts = [cached_rows(pair, engine, one)[0] > 0 for one in (b, a, c, a, b)]
    assert counts == [False, True, False, True, False]
    assert prefixes.nbytes <= prefixes.max_bytes


def test_requests_that_bring_one_picture_at_once_encode_it_once(tiny, monkeypatch):
    pair, encoded = tiny("qwen3vl"), []
    encode = pair.embedder.encode_steps
    monkeypatch.setattr(pair.embedder, "encode_steps", lambda x: encoded.extend(x) or encode(x))
    asked = [request(pair, [Attachment(picture()), letter]) for letter in "ABCD"]
    run(pair.model.create_engine(), *asked)
    assert len(encoded) == 1
