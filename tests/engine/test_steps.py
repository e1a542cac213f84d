"""No request holds the model for more than a bounded step, and none feeds a row twice."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mlx_vischat as vc
from mlx_vischat.engine.events import Failed, Finished, Scored
from mlx_vischat.engine.requests import Attachment, GenerateRequest, Query, QueryTree, ScoreRequest
from mlx_vischat.text.message import Message
from support.engine import last_events, picture, script, words

PROMPT = list(range(20, 30))
PATHS = st.lists(st.lists(st.integers(40, 42), min_size=1, max_size=9), min_size=1, max_size=7)


def scoring(queries, **options):
    return ScoreRequest([], lambda _: [PROMPT], QueryTree(queries), **options)


def greeting(pair, *content):
    messages = [Message("user", content or ["Hello"])]
    return GenerateRequest(messages, vc.SamplingParams(max_tokens=2), pair.embedder)


@pytest.mark.parametrize("name", ["gemma3", "qwen35"])
@given(paths=PATHS, budget=st.sampled_from([2, 5, 64]), over_vocabulary=st.booleans())
def test_any_tree_in_steps_of_any_size_equals_each_path_alone(
    tiny, name, paths, budget, over_vocabulary
):
    model, queries = tiny(name).model, [Query(tuple(path), (50, 60, 70)) for path in paths]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model.kernels, "prefill_rows", budget)
        request = scoring(queries, over_vocabulary=over_vocabulary)
        (event,) = last_events(model.create_engine(), [request])
    assert event.scored_rows == len({tuple(p[:n]) for p in paths for n in range(1, len(p) + 1)})
    for query in queries:
        session = model.create_session()
        session.eval([*PROMPT, *query.path])
        logits = np.array(session.logits)
        own = logits[list(query.candidates)]
        expected = own - np.logaddexp.reduce(logits if over_vocabulary else own)
        assert event.scores[query] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("mode", ["tree", "greedy"])
def test_a_long_question_is_not_fed_again_for_each_fork(tiny, rows_fed, mode):
    pair = tiny("qwen3vl")

    def scored_rows(tokens):
        field = {"type": "integer", "minimum": 0, "maximum": 100}
        schema = {"n": field | {"description": words(pair.model, tokens)}}
        return pair.decide_batch(schema, ["a"], mode=mode)["usage"]["scored_rows"]

    # Each form of the question is fed once.
    assert scored_rows(1100) < 1.3 * scored_rows(900)
    assert max(rows_fed) <= pair.model.kernels.prefill_rows


@pytest.mark.parametrize("kind", ["prompt", "tree", "pictures"])
def test_a_short_request_ends_long_before_a_large_one_that_came_first(
    tiny, monkeypatch, rows_fed, kind
):
    pair = tiny("qwen3vl")
    script(monkeypatch, [100])
    monkeypatch.setattr(pair.model.kernels, "prefill_rows", 32)
    large = {
        "prompt": greeting(pair, words(pair.model, 2000)),
        "tree": scoring([Query((n, *range(50, 150)), (1, 2)) for n in range(20)]),
        "pictures": greeting(pair, *(Attachment(picture(seed=n)) for n in range(40))),
    }[kind]
    engine = pair.model.create_engine()
    slow, quick = engine.submit([large]), engine.submit([greeting(pair)])
    while quick in engine:
        updates = engine.step()
    assert any(group is quick and isinstance(event, Finished) for group, _, event in updates)
    assert slow in engine
    assert sum(rows_fed) < 200
    assert max(rows_fed) <= 33
    engine.cancel(slow)
    fed = len(rows_fed)
    assert (engine.step(), slow in engine, len(rows_fed)) == ([], False, fed)


def test_a_request_that_fails_ends_alone(tiny):
    pair = tiny("qwen3vl", context_length=300)
    requests = [
        greeting(pair, Attachment(b"no picture", "first")),
        greeting(pair, "word " * 100_000),
        greeting(pair, Attachment(picture())),
        scoring([Query((40,), (1, 2))]),
    ]
    last = last_events(pair.model.create_engine(), requests)
    assert list(map(type, last)) == [Failed, Failed, Finished, Scored]
    assert str(last[0].error).startswith("first: not a picture")
    assert isinstance(last[1].error, vc.ContextOverflowError)


@pytest.mark.parametrize(("ordered", "order"), [(True, [9, 0, 1]), (False, [0, 1, 9])])
def test_map_gives_each_item_its_result_and_then_the_iterables_error(
    tiny, monkeypatch, ordered, order
):
    pair = tiny("qwen3vl")
    script(monkeypatch, [100])

    def request(limit):
        return GenerateRequest([Message("user", ["Hi"])], vc.SamplingParams(max_tokens=limit))

    def limits():
        yield from (9, 0, 1)
        raise OSError("the list broke")

    results = pair.model.create_engine().map(request, limits(), ordered=ordered)
    events = dict(next(results) for _ in order)
    assert list(events) == order
    assert [len(events[limit].completion.tokens) for limit in (9, 1)] == [9, 1]
    assert "max_tokens" in str(events[0].error)
    with pytest.raises(OSError, match="broke"):
        next(results)
