"""OpenAI's `prediction` changes the usage, and never the reply."""

import pytest

from support.engine import script
from support.live_server import live_server
from support.serving import CHAT, call, chat_body, content


@pytest.fixture(scope="module")
def drafting(tiny):
    with live_server(tiny("qwen3vl", draft="auto")) as url:
        yield url


def predicted(url, prediction):
    answer = call(
        url, CHAT, chat_body(max_tokens=40, prediction={"type": "content", "content": prediction})
    )
    return content(answer), answer.json["usage"]["completion_tokens_details"]


def test_the_usage_counts_a_predictions_tokens(drafting, tiny, monkeypatch, untimed_drafts):
    text, tokenizer = "The quick brown fox jumps", tiny("qwen3vl").model.tokenizer
    parts = [{"type": "text", "text": part} for part in (text[:7], text[7:])]
    counts = []
    for prediction in (text, parts, "The quiet", ""):
        script(monkeypatch, [*tokenizer.encode(text), min(tokenizer.stop_ids)])
        reply, details = predicted(drafting, prediction)
        assert reply == text
        counts.append(details)
    right, in_parts, wrong, empty = counts
    assert right == in_parts
    assert right["accepted_prediction_tokens"] > len(tokenizer.encode(text)) / 2
    assert right["rejected_prediction_tokens"] == 0 < wrong["rejected_prediction_tokens"]
    assert set(empty.values()) == {0}


def test_a_malformed_prediction_is_refused(drafting):
    assert "prediction" in call(drafting, CHAT, chat_body(prediction="The fox")).refusal()
