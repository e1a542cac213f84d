"""Draft heads give llama.cpp's logits, and are found or refused as they should be."""

import functools
import shutil
from itertools import islice

import numpy as np
import pytest

import mlx_vischat as vc
from mlx_vischat.engine.draft_sources import Lookup
from support.draft_heads import (
    AFTER,
    BEFORE,
    GOLDEN,
    GRID,
    GUESSES,
    HEADS,
    LAST,
    REPLY,
    picture_rows,
    reference_logits,
    write_with_head,
)
from support.engine import KERNELS, assert_same_logits, logit_gap, script


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    return functools.cache(lambda name: write_with_head(name, tmp_path_factory.mktemp(name)))


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("name", HEADS)
def test_guesses_after_a_picture_and_a_rejected_draft(files, monkeypatch, name, kernels):
    model = vc.load_model(files(name)[0], kernels=kernels, dtype="float32")
    monkeypatch.setattr(model.kernels, "prefill_rows", 24)
    session, rows = model.create_session(), picture_rows(model.config.width)
    grid = GRID if model.config.architecture.mrope else (0, 0)
    session.eval(BEFORE)
    session.eval_embd_span_mrope(rows, 0, len(rows), grid, bidirectional=False)
    session.eval(AFTER)
    session = session.fork()

    # llama.cpp takes Gemma's GELU from a float16 table.
    limit = 3e-3 if name.startswith("gemma") else 2e-4

    def check(token, expected):
        cache = session._state.cache
        guesses = model.drafter.head.guesses(model.decoder, cache, session.position, token)
        for (_, logits), golden in zip(islice(guesses, GUESSES), expected, strict=True):
            assert logit_gap(logits, golden) < limit

    after_prompt, after_reply = np.load(GOLDEN)[name]
    check(REPLY[0], after_prompt)
    # The reply's first pass has a draft whose last two tokens are wrong, and the others have none.
    plans = iter([{0: (Lookup([*REPLY[1:3], 7, 8], is_prediction=True), 4)}] * 2)
    monkeypatch.setattr(
        model.drafter, "plan", lambda _: next(plans, {}) if session.length == 62 else {}
    )
    script(monkeypatch, REPLY)
    reply = session.generate(vc.SamplingParams(max_tokens=len(REPLY)))
    reply.read()
    assert (reply.usage.drafted_tokens, reply.usage.accepted_tokens) == (4, 2)
    check(LAST, after_reply)


@pytest.mark.reference
@pytest.mark.parametrize("name", HEADS)
def test_the_goldens_are_llama_cpps(tmp_path, name):
    pytest.importorskip("llama_cpp")
    assert_same_logits(np.load(GOLDEN)[name], reference_logits(name, tmp_path))


def test_auto_finds_only_a_head_that_fits(files, tmp_path):
    decoder, _, assistant = files("gemma4uv")
    own = shutil.copy(decoder, tmp_path)
    shutil.copy(files("gemma4e")[2], tmp_path)
    (tmp_path / "mtp-broken.gguf").write_bytes(b"GGUF")
    assert vc.load_model(own).drafter.head is None
    (tmp_path / "MTP").mkdir()
    shutil.copy(assistant, tmp_path / "MTP" / "head.gguf")
    assert vc.load_model(own).drafter.head is not None
    assert vc.load_model(own, draft="off").drafter is None


def test_a_folder_with_an_assistant_loads_its_decoder(files, tmp_path):
    decoder, mmproj, assistant = files("gemma4uv")
    shutil.copy(decoder, tmp_path), shutil.copy(mmproj, tmp_path)
    shutil.copy(assistant, tmp_path / "gemma4uv-assistant.gguf")
    assert vc.load(tmp_path).model.drafter.head is not None


@pytest.mark.parametrize(
    ("draft", "error", "message"),
    [
        ("on", vc.ModelNotFoundError, "auto, off"),
        (None, vc.InvalidInputError, "draft"),
        ("gemma4e", vc.PairMismatchError, "no draft head for gemma4uv"),
        ("qwen35-mtp", vc.PairMismatchError, "no draft head"),
    ],
)
def test_a_draft_that_does_not_fit_is_refused(files, draft, error, message):
    with pytest.raises(error, match=message):
        vc.load_model(files("gemma4uv")[0], draft=files(draft)[2] if draft in HEADS else draft)


def test_an_assistant_is_no_model(files):
    with pytest.raises(vc.UnsupportedModelError, match="--draft"):
        vc.load_model(files("gemma4uv")[2])
