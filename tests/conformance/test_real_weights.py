"""The real SmolVLM-256M against samples from llama.cpp."""

import pytest

import mlx_vischat as vc
from mlx_vischat.hub.resolve import resolve_pair
from support.conformance_runs import run_cases
from vischat_conformance.dump import DEFAULT_QUESTION
from vischat_conformance.suite import Suite, built_in_folder

pytestmark = pytest.mark.real
MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="module")
def suite():
    return Suite(built_in_folder() / "real" / "smolvlm-256m", resolve_pair(MODEL).decoder.parent)


def test_every_stage_passes(suite):
    report = run_cases(suite=suite)
    assert report.ok, [outcome.describe() for outcome in report.outcomes]


def test_the_greedy_caption_is_llama_cpps(suite):
    pair = vc.load(MODEL, dtype="float32")
    tokenizer = pair.model.tokenizer
    tokens = suite.golden(suite.case("*/1-cat"))["step_tokens"].tolist()
    end = next(index for index, token in enumerate(tokens) if token in tokenizer.stop_ids)

    chat = vc.create_chat(pair.model, pair.embedder)
    chat.add_user_image(suite.picture("1-cat.png"))
    chat.add_user(DEFAULT_QUESTION)
    caption = "".join(chat.respond(vc.SamplingParams(temperature=0)))
    assert caption.strip() == tokenizer.decode(tokens[:end]).strip()
    assert "cat" in caption
