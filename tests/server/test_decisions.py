import threading

import mlx.core as mx
import pytest

import mlx_vischat as vc
from mlx_vischat.server.routes.decisions import DecisionReply
from support.serving import CHAT, SCHEMA, b64, call, chat_body, decision_body, picture

PICTURES = [picture(seed, (64, 32 * seed)) for seed in range(1, 7)]


def odds(results):
    fields = (field for result in results for field in result["fields"].values())
    return [p for field in fields for p in field["probabilities"].values()]


@pytest.mark.parametrize("path", ["/decision", "/v1/decision"])
def test_results_equal_the_python_api(url, pair, path):
    contexts = ["", "Text alone", "<__media__> or <__media__>?", "Three"]
    images = [PICTURES[:1], [], PICTURES[1:3], PICTURES[3:]]
    body = {"schema": SCHEMA, "contexts": contexts, "images": [[*map(b64, i)] for i in images]}
    reply = call(url, path, body).json
    expected = vc.Pair(pair.model, pair.embedder).decide_batch(SCHEMA, contexts, images)
    assert odds(reply["results"]) == pytest.approx(odds(expected["results"]), abs=1e-4)
    assert reply.keys() == expected.keys()
    assert reply["results"][0].keys() == expected["results"][0].keys()
    assert DecisionReply(**reply).model_dump(exclude_unset=True) == reply


def test_a_stream_has_a_start_each_result_and_the_totals(url):
    whole = call(url, "/decision", decision_body(*PICTURES[:2])).json
    answer = call(url, "/decision", decision_body(*PICTURES[:2], stream=True))
    names, (start, *results, done) = zip(*answer.events, strict=True)
    assert answer.headers["Content-Type"].startswith("text/event-stream")
    assert names == ("start", "result", "result", "done")
    assert start == {"count": 2}
    assert [result["index"] for result in results] == [0, 1]
    assert odds(results) == pytest.approx(odds(whole["results"]), abs=1e-4)
    assert done.keys() == {"usage", "timings"}
    assert done["usage"]["cached_tokens"] > 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"images": [None, "%%%"]}, "images[1]: not valid base64"),
        ({"images": [None, [b64(PICTURES[0]), b64(b"text")]]}, "images[1][1]: not a picture"),
        ({"images": [None]}, "images has 1 entries for 2 contexts"),
        ({"contexts": ["a", "<__media__>"]}, "contexts[1] has 1 <__media__> markers"),
        ({"schema": {"size": {"type": "enum", "choices": []}}}, "schema.size.choices"),
        ({"contexts": ["a"] * 257}, "contexts has 257"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_entry_gets_a_400_that_names_it(url, options, words, stream):
    body = {"schema": SCHEMA, "contexts": ["a", "b"], "stream": stream} | options
    assert words in call(url, "/decision", body).refusal()


def test_a_repeated_field_name_is_refused(url):
    body = b'{"contexts": ["a"], "schema": {"x": {"type": "boolean"}, "x": {"enum": ["a", "b"]}}}'
    assert "'x' is given 2 times" in call(url, "/decision", body).refusal()


def test_damage_past_a_header_is_a_400_or_the_last_event(url):
    pictures = (PICTURES[0], PICTURES[1][:200])
    assert "images[1]" in call(url, "/decision", decision_body(*pictures)).refusal()
    name, data = call(url, "/decision", decision_body(*pictures, stream=True)).events[-1]
    assert (name, data["error"]["code"]) == ("error", 400)
    assert "images[1]" in data["error"]["message"]


def test_pictures_are_resized_on_other_threads_and_encoded_once(url, pair, monkeypatch):
    calls = []
    for method in ("prepare", "encode_steps"):

        def watched(*given, method=method, original=getattr(pair.embedder, method)):  # noqa: B008
            calls.append((method, threading.current_thread().name.partition("_")[0]))
            return original(*given)

        monkeypatch.setattr(pair.embedder, method, watched)
    for seed in (71, 72, 71):
        assert call(url, "/decision", decision_body(picture(seed))).status == 200
    for seed in (72, 73):
        assert call(url, CHAT, chat_body(picture(seed))).status == 200
    assert calls == [("prepare", "vischat-pictures"), ("encode_steps", "vischat-model")] * 3


def test_a_model_fault_is_a_500(url, pair, monkeypatch):
    def overflow(self, hidden, tokens):
        return mx.full((len(hidden), len(tokens)), mx.nan)

    with monkeypatch.context() as patch:
        patch.setattr(type(pair.model.decoder), "logits", overflow)
        assert "not finite" in call(url, "/decision", decision_body()).refusal(500)
    assert call(url, "/decision", decision_body()).status == 200
