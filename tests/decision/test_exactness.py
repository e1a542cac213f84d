"""Tree scoring against each candidate fed on its own, causally, through a plain session."""

from functools import cache

import numpy as np
import pytest

from mlx_vischat.decision.questions import conversation, forms_of
from mlx_vischat.decision.request import parse_schema
from mlx_vischat.prompt.layout import shared_length
from mlx_vischat.text.message import Message
from support.engine import FAMILIES, picture

# Longer than every tiny pair's sliding window, so a branch loses sight of its own start.
STEM = "zq xj vk " * 6
SCHEMA = {
    "animal": {"choices": ["cat", "cats", "other"], "description": "Which?"},
    "_ok": {"type": "boolean"},
    "count": {"type": "integer", "minimum": 1, "maximum": 10, "step": 9},
    "deep": {"choices": [STEM + "a", STEM + "b"]},
}


def scored_alone(pair, schema, content):
    """{field: {label: probability}}, with no trie, no branch rows and no shared prefix."""
    fields, expected = parse_schema(schema), {}

    def tokenise(reply):
        return pair.model.prompter.render([Message("user", ["?"])], opening=reply)[0]

    for field in fields:
        forms = forms_of(field, tokenise)
        powers = [
            _form_alone(pair.model, conversation("", content, form.question), form) ** form.weight
            for form in forms
        ]
        mean = np.prod(powers, axis=0) ** (1 / sum(form.weight for form in forms))
        expected[field.name] = dict(zip(field.labels, mean / mean.sum(), strict=True))
    return expected


def _form_alone(model, messages, form):
    """Each value's probability. Every reply is whole: with or without a full stop, then a stop."""
    texts = {text: value for each in form.spellings[::-1] for value, text in enumerate(each)}
    stopped = {f"{a}.": texts[a] for a in texts if any(b != a and b.startswith(a) for b in texts)}
    *head, _ = model.prompter.render(messages)
    replies = {
        (*model.prompter.render(messages, opening=text)[-1], stop): value
        for text, value in (stopped | texts).items()
        for stop in model.tokenizer.stop_ids
    }
    shared, session = shared_length(min(replies), max(replies)), model.create_session()
    session.decode_parts([*head, list(min(replies)[:shared])])

    @cache
    def logits_after(tokens):
        fork = session.fork()
        if tokens[shared:]:
            fork.eval(list(tokens[shared:]))
        return np.array(fork.logits).astype(np.float64)

    probabilities = np.zeros(len(form.spellings[0]))
    for own, value in replies.items():
        share = 1.0
        for depth in range(shared, len(own)):
            rivals = {other: v for other, v in replies.items() if other[:depth] == own[:depth]}
            allowed = list({other[depth] for other in rivals})
            if len(set(rivals.values())) == 1:
                share /= len(rivals)  # The value is settled, whichever of them is written.
                break
            if len(allowed) > 1:
                logits = logits_after(own[:depth])
                share /= np.exp(logits[allowed] - logits[own[depth]]).sum()
        probabilities[value] += share
    probabilities[list(form.catch_alls)] = probabilities.max()
    return probabilities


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
    pair = tiny(name, kernels, max_image_tokens=30)
    soft = pair.embedder.encode_image(picture(72, 40))
    contexts, images = ["Look <__media__> here", "Only text.", ""], [soft, None, [soft, soft]]
    together = pair.decide_batch(SCHEMA, contexts, images)
    assert_same(together["results"][0], scored_alone(pair, SCHEMA, ["Look ", soft, " here"]))
    for index in (1, 2):
        (alone,) = pair.decide_batch(SCHEMA, [contexts[index]], [images[index]])["results"]
        assert_same(together["results"][index], distributions(alone))
    first, second, _ = (result["fields"] for result in together["results"])
    gap = max(abs(first[key]["probability"] - second[key]["probability"]) for key in SCHEMA)
    assert gap > 1e-2, "the context must matter for this test to mean anything"


@pytest.mark.parametrize("name", ["gemma3", "qwen3vl"])
def test_passes_smaller_than_a_picture_or_a_trie_change_nothing(tiny, name, monkeypatch):
    pair = tiny(name, "host", max_image_tokens=30)
    soft = pair.embedder.encode_image(picture(72, 40))
    expected = [scored_alone(pair, SCHEMA, content) for content in ([soft, "x"], ["Text."])]
    monkeypatch.setattr(pair.model.kernels, "prefill_rows", 16)
    reply = pair.decide_batch(SCHEMA, ["x", "Text."], [soft, None])
    assert reply["timings"]["rounds"] > 2
    for result, probabilities in zip(reply["results"], expected, strict=True):
        assert_same(result, probabilities)


@pytest.mark.parametrize("name", ["gemma3", "qwen3vl", "smolvlm"])
def test_text_that_could_merge_with_the_prefix_is_scored_exactly(tiny, name):
    pair, schema = tiny(name, "host", max_image_tokens=30), {"$": {"type": "boolean"}}
    contexts = ["\n\n\nlines", "   indented", ":colon", " "]
    results = pair.decide_batch(schema, contexts)["results"]
    for text, result in zip(contexts, results, strict=True):
        assert_same(result, scored_alone(pair, schema, [text]))
