"""`vc.tune` from end to end, on tiny pairs."""

import gc
import math
import weakref
from dataclasses import astuple
from xml.etree import ElementTree

import mlx.core as mx
import numpy as np
import pytest

import mlx_vischat as vc
from mlx_vischat.engine.media_encoder import MediaEncoder
from mlx_vischat.tuning import run
from mlx_vischat.tuning.examples import Example
from mlx_vischat.tuning.samples import Samples
from mlx_vischat.tuning.trainer import Trainer
from mlx_vischat.weights.adapter import Adapter
from support.adapters import llama_cpp_logits
from support.engine import FAMILIES, SLOW_FAMILIES, logit_gap, logits_after, picture
from vischat_conformance.pairs import PAIRS, build_pair
from vischat_conformance.tolerances import PROFILES

QUESTION, ANSWER = "What is it?", "a cat"
EXAMPLES = [(picture(64, 64, seed), QUESTION, ANSWER) for seed in range(4)]
FAST = {"epochs": 2, "learning_rate": 3e-3, "rank": 4, "progress": False}


@pytest.fixture
def pair(tiny):
    return tiny("smolvlm", max_image_tokens=4)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "style.gguf"


def fail_at_step(monkeypatch, step, effect):
    calls, loss = [], Trainer.loss

    def counted(*arguments):
        calls.append(None)
        return effect(loss(*arguments)) if len(calls) == step else loss(*arguments)

    monkeypatch.setattr(Trainer, "loss", counted)
    return calls


def interrupt(_):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    "name",
    [
        "qwen3vl-lossy",
        *(pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES),
        *SLOW_FAMILIES,
    ],
)
def test_the_written_adapter_has_the_best_held_out_loss(tiny, pair_files, output, name):
    pair = tiny(name, max_image_tokens=4)
    before = pair.score(*EXAMPLES[0]).total
    # Experts get no adapter, so a model that has them learns through its attention, more slowly.
    epochs = 12 if PAIRS[name].decoder.experts else 4
    result = vc.tune(pair, iter(EXAMPLES), output, **FAST | {"epochs": epochs})
    assert pair.score(*EXAMPLES[0]).total == pytest.approx(before, abs=1e-3)
    assert sorted(path.name for path in output.parent.iterdir()) == ["style.gguf", "style.loss.svg"]
    assert len(ElementTree.parse(result.plot).findall("{*}circle")) == 1

    tuned = vc.load(*pair_files(name), dtype="float32", max_image_tokens=4, lora=output)
    ((label, wanted, old, new),) = map(astuple, result.comparisons)
    held_out = EXAMPLES[int(label[-2])]
    for model, loss, text in (
        (pair, result.losses.held_out[0], old),
        (tuned, result.losses.best, new),
    ):
        assert loss[1] == pytest.approx(loss_in_a_chat(model, *held_out), abs=2e-3)
        assert model.stream(*held_out[:2], max_tokens=64).read().startswith(text.rstrip("\ufffd"))
    assert wanted == ANSWER
    assert result.losses.best[1] < 0.8 * result.losses.held_out[0][1]
    assert Adapter(output).note("prompt") == QUESTION


def loss_in_a_chat(pair, image, question, answer):
    """Of the answer and the token with which the template ends it, after a chat's own prompt."""
    chat = pair.create_chat()
    chat.add_user_image(image)
    chat.add_user(question)
    chat.respond().close()
    session, tokenizer = chat.session.fork(), pair.model.tokenizer
    ends = ("<end_of_utterance>", "<end_of_turn>", "<turn|>", "<|im_end|>", "<|user|>")
    end = next(
        (t for t in map(tokenizer.token_id, ends) if t in tokenizer.stop_ids), tokenizer.eos_id
    )
    losses = []
    for token in [*pair.score(image, question, answer).tokens, end]:
        losses.append((mx.logsumexp(session.logits) - session.logits[token]).item())
        session.eval([token])
    return np.mean(losses)


@pytest.mark.parametrize("name", ["smolvlm", "qwen35"])
def test_every_answer_of_a_conversation_follows_its_own_prompt(tiny, tmp_path, name):
    """Qwen3.5's template rewrites earlier replies, so each answer needs a pass of its own."""
    pair, answers = tiny(name), ["one cat", "two"]
    messages = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": answers[0]}]
    messages += [{"role": "user", "content": "More."}, {"role": "assistant", "content": answers[1]}]
    samples = Samples(pair, tmp_path)
    made = samples.make(Example.of("chat", messages))
    assert len(made) == {"smolvlm": 1, "qwen35": 2}[name]
    learnt = pair.model.tokenizer.decode(np.concatenate([s.targets for s in made]), special=True)
    assert (
        learnt
        == {
            "smolvlm": " one cat<end_of_utterance> two<end_of_utterance>",
            "qwen35": "one cat<|im_end|>two<|im_end|>",
        }[name]
    )
    usage = pair.complete(messages[:3], vc.SamplingParams(max_tokens=1)).usage
    assert len(samples.prompt(made[-1])) == usage.prompt_tokens + len(made[-1].answer)


def test_a_picture_is_encoded_once_and_held_out_whole(pair, output, monkeypatch):
    read, reads, trained, step = MediaEncoder.read, [], set(), run._Run._step
    monkeypatch.setattr(MediaEncoder, "read", lambda *a: reads.append(a) or read(*a))
    monkeypatch.setattr(run._Run, "_step", lambda r, s: trained.add(s.example.name) or step(r, s))
    examples = [(image.copy(), asked, ANSWER) for image, *_ in EXAMPLES[:2] for asked in "AB"]
    vc.tune(pair, examples, output, **FAST)
    assert len(reads) == 2
    assert trained in ({"examples[0]", "examples[1]"}, {"examples[2]", "examples[3]"})
    assert not Adapter(output).note("preset")


def test_a_generators_pictures_are_not_kept(pair, output):
    alive = weakref.WeakSet()

    def examples():
        for pixels, *texts in EXAMPLES:
            gc.collect()
            assert len(alive) <= 2
            alive.add(image := vc.load_image_rgb(pixels))
            yield image, *texts

    vc.tune(pair, examples(), output, **FAST | {"epochs": 1})


@pytest.mark.parametrize("step", [2, 5])
def test_an_interrupted_run_is_usable_and_resumes_to_the_same_adapter(
    pair, pair_files, output, tmp_path, monkeypatch, step
):
    monkeypatch.setattr(run, "_CHECKS", 2)
    whole = vc.tune(pair, EXAMPLES, tmp_path / "whole.gguf", **FAST)
    calls = fail_at_step(monkeypatch, step, interrupt)
    with pytest.raises(KeyboardInterrupt):
        vc.tune(pair, EXAMPLES, output, **FAST)
    halfway = vc.load(*pair_files("smolvlm"), max_image_tokens=4, lora=output)
    assert halfway.score(*EXAMPLES[0]).total > pair.score(*EXAMPLES[0]).total

    saved = output.read_bytes()
    with pytest.raises(vc.OutputError, match="other examples or settings"):
        vc.tune(pair, EXAMPLES[1:], output, **FAST)
    assert output.read_bytes() == saved
    monkeypatch.delattr(MediaEncoder, "read")
    resumed = vc.tune(pair, EXAMPLES[::-1], output, **FAST)
    assert len(calls) == 7
    assert resumed.losses == whole.losses
    assert output.read_bytes() == whole.path.read_bytes()


def test_nothing_is_replaced_unasked(pair, output):
    vc.tune(pair, EXAMPLES, output, **FAST)
    first = output.read_bytes()
    with pytest.raises(vc.OutputError, match="--overwrite"):
        vc.tune(pair, EXAMPLES, output, **FAST)
    assert output.read_bytes() == first
    vc.tune(pair, EXAMPLES, output, seed=1, overwrite=True, **FAST)
    assert output.read_bytes() != first
    with pytest.raises(vc.OutputError, match="not an adapter"):
        vc.tune(pair, EXAMPLES, pair.model.file.path, overwrite=True, **FAST)


@pytest.mark.parametrize(("step", "cause"), [(1, "damaged weights"), (4, "diverged.*holds step")])
def test_a_loss_that_is_not_finite_stops_the_run(pair, output, monkeypatch, step, cause):
    fail_at_step(monkeypatch, step, lambda loss: loss * math.nan)
    with pytest.raises(vc.VischatError, match=rf"loss is nan on examples\[\d\].*{cause}"):
        vc.tune(pair, EXAMPLES, output, **FAST)
    assert output.exists() == (step > 1)


def test_float16_lowers_its_loss_scale_until_the_gradient_fits(pair_files, output, monkeypatch):
    monkeypatch.setattr("mlx_vischat.tuning.trainer.acts_as_gpu", lambda: True)
    monkeypatch.setattr(run, "_FLOAT16_LOSS_SCALE", 2.0**24)
    losses = [
        vc.tune(
            vc.load(*pair_files("smolvlm"), kernels="mlx", dtype=dtype),
            [(None, f"Say {number}", ANSWER) for number in range(3)],
            output,
            **FAST | {"overwrite": True},
        ).losses.training
        for dtype in ("float16", "float32")
    ]
    np.testing.assert_allclose(*losses, rtol=0.02)


def test_memory_is_checked_before_the_first_step(pair, output, monkeypatch):
    calls = fail_at_step(monkeypatch, 0, None)
    monkeypatch.setenv("VISCHAT_MEMORY_GB", "0.01")
    with pytest.raises(vc.MemoryLimitError, match=r"examples\[4\] needs about"):
        vc.tune(pair, [*EXAMPLES, (None, "1 " * 900, ANSWER)], output, **FAST)
    assert not calls and not output.exists()


@pytest.mark.parametrize(
    ("examples", "options", "error", "cause"),
    [
        ("photos", {}, vc.InvalidInputError, "examples is a str"),
        (EXAMPLES[:1], {}, vc.InvalidInputError, "at least 2"),
        ([*EXAMPLES, (None, "Hm?")], {}, vc.InvalidInputError, r"examples\[4\] is"),
        ([*EXAMPLES, (None, "Hm?", " ")], {}, vc.InvalidInputError, r"examples\[4\] has no answer"),
        ([*EXAMPLES, ("gone.jpg", "Hm?", "A")], {}, vc.ImageError, r"examples\[4\]: gone.jpg"),
        ([(b"junk", "Hm?", "A"), *EXAMPLES], {}, vc.ImageError, r"examples\[0\]"),
        (
            [(None, "Hm?", "1 " * 9000), *EXAMPLES[:1]],
            {},
            vc.ContextOverflowError,
            r"examples\[0\]",
        ),
        (EXAMPLES, {"epochs": 0}, vc.InvalidInputError, "epochs"),
        (EXAMPLES, {"learning_rate": math.nan}, vc.InvalidInputError, "learning rate"),
    ],
)
def test_bad_input_is_named(pair, output, examples, options, error, cause):
    with pytest.raises(error, match=cause):
        vc.tune(pair, examples, output, **FAST | options)
    assert not output.exists()


@pytest.mark.reference
@pytest.mark.parametrize("name", [*FAMILIES, "qwen25vl-legacy", "qwen35-uneven", "qwen35-q4_k"])
def test_llama_cpp_gives_our_logits_with_an_adapter_that_we_trained(tiny, tmp_path, output, name):
    examples, tokens = [(None, f"Say {number}", ANSWER) for number in range(3)], list(range(30, 70))
    vc.tune(tiny(name), examples, output, **FAST | {"epochs": 6})
    twin = build_pair(name, tmp_path, twin=True)  # llama.cpp rounds a quantised product's inputs.
    expected = llama_cpp_logits(twin, [(output, 1)], tokens)
    assert logit_gap(logits_after(tiny(name).model, [tokens]), expected) > 0.1
    tuned = vc.load_model(tiny(name).model.file.path, dtype="float32", lora=output)
    assert logit_gap(logits_after(tuned, [tokens]), expected) < PROFILES["float32"].logits
