"""Tree scoring against each candidate fed on its own, causally, through a plain session."""

import numpy as np
import pytest

from mlx_vischat.decision import wording
from mlx_vischat.decision.schema import parse_schema
from mlx_vischat.prompt.layout import shared_length
from support.engine import FAMILIES, picture

# Longer than every tiny pair's sliding window, so a branch loses sight of its own start.
STEM = "zq xj vk " * 6
SCHEMA = {
    "animal": {"choices": ["cat", "cats", "dog"], "description": "Which?"},
    "_ok": {"type": "boolean"},
    "count": {"type": "integer", "minimum": 1, "maximum": 10, "step": 9},
    "deep": {"choices": [STEM + "a", STEM + "b"]},
}


def scored_alone(pair, schema, content):
    """{field: {label: probability}}, with no trie, no branch rows and no shared prefix."""
    fields, prompter = parse_schema(schema), pair.model.prompter
    messages = wording.conversation(fields, "", content)
    *head, _ = prompter.render(messages)
    context = pair.model.create_session()
    if head:
        context.decode_parts(head)
    expected = {}
    for field in fields:
        replies = wording.replies(field, len(fields) == 1)
        tails = [prompter.render(messages, opening=reply)[-1] for reply in replies]
        expected[field.name] = {
            label: _probability(context.fork(), tail, tails)
            for label, tail in zip(field.labels, tails, strict=True)
        }
    return expected


def _probability(session, own, every):
    probability, fed = 1.0, 0
    for depth in sorted({shared_length(own, other) for other in every if other != own}):
        session.eval(own[fed:depth])
        fed = depth
        allowed = list({other[depth] for other in every if other[:depth] == own[:depth]})
        logits = np.array(session.logits).astype(np.float64)
        probability *= 1 / np.exp(logits[allowed] - logits[own[depth]]).sum()
    return probability


def assert_same(result, expected):
    for name, probabilities in expected.items():
        assert result["fields"][name]["probabilities"] == pytest.approx(probabilities, abs=1e-4)


def distributions(result):
    return {name: answer["probabilities"] for name, answer in result["fields"].items()}


@pytest.mark.parametrize(
    ("name", "kernels"),
    [(name, "host") for name in FAMILIES]
    + [(name, "mlx") for name in ("gemma3", "gemma4e-narrow", "qwen3vl")]
    + [pytest.param(name, "mlx", marks=pytest.mark.slow) for name in FAMILIES[1:6] + FAMILIES[7:]],
)
def test_tree_equals_each_candidate_alone_whatever_the_neighbours(tiny, name, kernels):
    pair = tiny(name, kernels, max_tokens=30)
    soft = pair.embedder.encode_image(picture(72, 40))
    contexts, images = ["Look <__media__> here", "Only text.", ""], [soft, None, [soft, soft]]
    together = pair.decide_batch(SCHEMA, contexts, images)
    assert together["timings"]["rounds"] == 1
    assert_same(together["results"][0], scored_alone(pair, SCHEMA, ["Look ", soft, " here"]))
    for index in (1, 2):
        (alone,) = pair.decide_batch(SCHEMA, [contexts[index]], [images[index]])["results"]
        assert_same(together["results"][index], distributions(alone))
    first, second, _ = (result["fields"] for result in together["results"])
    gap = max(abs(first[key]["probability"] - second[key]["probability"]) for key in SCHEMA)
    assert gap > 1e-2, "the context must matter for this test to mean anything"


@pytest.mark.parametrize("name", ["gemma3", "qwen3vl"])
def test_passes_smaller_than_a_picture_or_a_trie_change_nothing(tiny, name, monkeypatch):
    pair = tiny(name, "host", max_tokens=30)
    soft = pair.embedder.encode_image(picture(72, 40))
    expected = [scored_alone(pair, SCHEMA, content) for content in ([soft, "x"], ["Text."])]
    monkeypatch.setattr(pair.model.kernels, "prefill_rows", 16)
    reply = pair.decide_batch(SCHEMA, ["x", "Text."], [soft, None])
    assert reply["timings"]["rounds"] > 2
    for result, probabilities in zip(reply["results"], expected, strict=True):
        assert_same(result, probabilities)


@pytest.mark.parametrize("name", ["gemma3", "qwen3vl", "smolvlm"])
def test_text_that_could_merge_with_the_prefix_is_scored_exactly(tiny, name):
    pair, schema = tiny(name, "host", max_tokens=30), {"$": {"type": "boolean"}}
    contexts = ["\n\n\nlines", "   indented", ":colon", " "]
    for text, result in zip(contexts, pair.decide_batch(schema, contexts)["results"], strict=True):
        assert_same(result, scored_alone(pair, schema, [text]))
