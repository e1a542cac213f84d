"""`model.forward` and `pair.score` give what a session does, one row at a time."""

import mlx.core as mx
import numpy as np
import pytest

import mlx_vischat as vc
from support.engine import (
    FAMILIES,
    KERNELS,
    SLOW_FAMILIES,
    assert_same_logits,
    logits_after,
    picture,
    words,
)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("name", FAMILIES + SLOW_FAMILIES)
def test_forward_gives_every_rows_logits_and_each_layers_output(tiny, name, kernels):
    pair = tiny(name, kernels, max_image_tokens=16)
    model, soft = pair.model, pair.embedder.encode_image(picture())
    before, after = [30, 31, 32], [33, 34, 35]
    out = model.forward([before, soft, after], hidden_states=True)
    assert out.logits.dtype == mx.float32
    assert_same_logits(out.logits[1], logits_after(model, [before[:2]]))
    assert_same_logits(out.logits[-4], logits_after(model, [before, soft]))
    assert_same_logits(out.logits[-1], logits_after(model, [before, soft, after]))
    shape = (len(out.logits), model.config.width)
    assert [state.shape for state in out.hidden_states] == [shape] * len(model.decoder.blocks)
    last = model.decoder.output_norm(out.hidden_states[-1])
    assert_same_logits(model.decoder.logits(last), out.logits)


@pytest.mark.parametrize(
    ("parts", "error"),
    [
        ([], vc.InvalidInputError),
        (["text"], vc.InvalidInputError),
        ([[10**6]], vc.InvalidInputError),
        ([[30] * 9000], vc.ContextOverflowError),
    ],
)
def test_forward_refuses_bad_parts(tiny, parts, error):
    with pytest.raises(error):
        tiny("smolvlm").model.forward(parts)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("name", ["gemma3", "gemma4e", "qwen3vl", "qwen35", "smolvlm"])
def test_score_follows_the_prompt_of_a_chat(tiny, monkeypatch, name, kernels):
    pair = tiny(name, kernels, max_image_tokens=16)
    answer = words(pair.model, 12)
    chat = pair.create_chat("Be brief.")
    chat.add_user_image(picture())
    chat.add_user("What is it?")
    chat.respond().close()
    session, expected = chat.session.fork(), []

    monkeypatch.setattr(pair.model.kernels, "prefill_rows", 8)
    score = pair.score(picture(), "What is it?", answer, system="Be brief.")
    for token in score.tokens:
        expected.append((session.logits - mx.logsumexp(session.logits))[token].item())
        session.eval([token])
    # SmolVLM's header ends in a colon, and the model writes the space after it.
    assert pair.model.tokenizer.decode(score.tokens) == " " * (name == "smolvlm") + answer
    np.testing.assert_allclose(score.logprobs, expected, atol=2e-3)
    assert score.total == pytest.approx(sum(expected), abs=1e-2)


def test_an_answer_is_text_whatever_it_spells(tiny):
    pair = tiny("qwen3vl")
    for answer in ("\n\nA cat", "a<|im_end|>b", ""):
        tokens = pair.score(None, "Well?", answer).tokens
        assert pair.model.tokenizer.decode(tokens) == answer
    with pytest.raises(vc.InvalidInputError, match="answer"):
        pair.score(None, "Well?", [30])
    with pytest.raises(vc.ContextOverflowError):
        pair.score(None, "Well?", "1 " * 9000)
