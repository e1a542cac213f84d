"""Correct backends pass however they differ from llama.cpp's ways, and empty ones do not."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from mlx_vischat.media.image import geometry
from support.conformance_runs import run_cases
from support.faults.pictures import padding_for_stretching
from vischat_conformance import Suite, check_backend
from vischat_conformance.adapters.mlx_vischat import MlxPair, MlxSession, MlxVischat
from vischat_conformance.deviations import GEMMA3_BLANK_LINES, GEMMA3_STRETCH
from vischat_conformance.outcome import Check, Stage
from vischat_conformance.pairs.catalogue import FAMILIES
from vischat_conformance.suite import sha256


def by_stage(outcome):
    return {check.stage: check for check in outcome.checks}


def failures(outcome):
    return [check.stage for check in outcome.checks if check.status == "failed"]


def plain_pillow(pixels, size, method):
    return np.asarray(Image.fromarray(pixels).resize(size, method))


def vertical_pass_first(pixels, size, method):
    return plain_pillow(plain_pillow(pixels, (pixels.shape[1], size[1]), method), size, method)


def in_floats(pixels, size, method):
    planes = [plain_pillow(plane, size, method) for plane in np.moveaxis(pixels, 2, 0).astype("f")]
    return np.dstack(planes).round().clip(0, 255).astype(np.uint8)


@pytest.fixture
def other_resizer(request, monkeypatch):
    """The right filters, rounded otherwise than llama.cpp rounds them."""
    monkeypatch.setattr(geometry, "stretch", getattr(request, "param", in_floats))


@pytest.mark.parametrize("takes_pixels", [True, False])
@pytest.mark.parametrize("case", ["qwen3vl/wide", "qwen25vl/wide", "gemma3/wide", "smolvlm/wide"])
def test_an_honest_resizer_passes(case, takes_pixels, other_resizer, monkeypatch):
    if not takes_pixels:
        monkeypatch.delattr(MlxPair, "encode_pixels")
    (outcome,) = run_cases(case).outcomes
    checks = by_stage(outcome)
    assert outcome.status == "passed", outcome.describe()
    assert checks["rows"].limit == 0.05
    if takes_pixels or case != "smolvlm/wide":  # `encode` would cut a tile into tiles
        assert (checks["tower"].limit, checks["steps"].limit) == (0.005, 0.015)
    else:
        assert "tower" not in checks


def test_an_honest_resizer_hides_no_small_fault_in_the_tower(other_resizer, monkeypatch):
    encode = MlxPair.encode_pixels

    def two_percent_off(pair, pixels, trace):
        view = encode(pair, pixels, trace)
        return type(view)(view.rows * 1.02, view.grid)

    monkeypatch.setattr(MlxPair, "encode_pixels", two_percent_off)
    assert run_cases("qwen3vl/wide").outcomes[0].first_fault.stage == "tower"


def test_a_wrong_resizer_is_not_blamed_on_the_tower_or_decoder(monkeypatch):
    padding_for_stretching(monkeypatch)
    (outcome,) = run_cases("qwen3vl/wide").outcomes
    assert failures(outcome) == ["geometry", "rows"]
    assert not any(check.layer for check in outcome.checks)


def test_log_probabilities_will_do_for_logits(monkeypatch):
    feed = MlxSession.feed

    def log_softmax(session, parts):
        logits = feed(session, parts)
        return logits - np.logaddexp.reduce(logits)

    monkeypatch.setattr(MlxSession, "feed", log_softmax)
    assert run_cases("gemma3/second-turn", "smolvlm/text-only").ok


@pytest.mark.parametrize("declared", [(), (GEMMA3_STRETCH,), (GEMMA3_BLANK_LINES,), "both"])
def test_gemma3_as_transformers_has_it_must_declare_both(declared, monkeypatch):
    tokenize = MlxPair.tokenize
    monkeypatch.setattr(geometry, "letterbox", lambda *given: geometry.stretch(*given[:3]))
    monkeypatch.setattr(
        MlxPair,
        "tokenize",
        lambda pair, text, *rest: tokenize(
            pair, text.replace("<__media__>", "\n\n<__media__>\n\n"), *rest
        ),
    )
    shows_at = {GEMMA3_BLANK_LINES: "tokens", GEMMA3_STRETCH: "geometry"}
    backend = MlxVischat("host")
    backend.deviations = tuple(shows_at) if declared == "both" else declared
    (outcome,) = run_cases("gemma3/two-pictures", backend=backend).outcomes
    assert (outcome.status == "passed") == (declared == "both")
    for name, stage in shows_at.items():
        advised = f"declare the deviation {name}" in by_stage(outcome)[stage].message
        assert advised == (name not in backend.deviations)


def test_waiving_positions_does_not_waive_pixels(monkeypatch, tmp_path):
    monkeypatch.delattr(MlxPair, "positions")
    (known := tmp_path / "known.txt").write_text("* positions")
    assert check_backend(MlxVischat("host"), ["qwen3vl/wide"], expected_failures=known).ok
    padding_for_stretching(monkeypatch)
    report = check_backend(MlxVischat("host"), ["qwen3vl/wide"], expected_failures=known)
    assert report.outcomes[0].first_fault.stage == "geometry"
    assert not report.ok


def test_a_backend_with_no_model_cannot_pass_by_waiving_everything(tmp_path):
    def positions(parts):
        return np.repeat(np.arange(len(parts[0]))[:, None], 3, axis=1)

    pair = SimpleNamespace(positions=positions)
    backend = SimpleNamespace(describe=lambda: "no model", load=lambda *_: pair)
    (known := tmp_path / "known.txt").write_text("*")
    report = check_backend(backend, ["smolvlm/text-only"], expected_failures=known)
    assert by_stage(report.outcomes[0])["positions"].status == "passed"
    assert not report.ok
    assert "no stage that runs the model passed" in report.summary


def test_a_decoder_alone_is_never_asked_to_encode(monkeypatch):
    monkeypatch.setattr(MlxPair, "encode", lambda *_: pytest.fail("encode was called"))
    backend = MlxVischat("host")
    backend.stages = ["decoder"]
    report = check_backend(backend, ["qwen3vl/wide", "qwen3vl/text-only"])
    assert report.ok
    assert report.summary == "1 passed, 0 failed, 1 not run; only the stages decoder"


def test_clips_go_only_to_a_backend_that_takes_them():
    backend = MlxVischat("host")
    backend.video = False
    report = check_backend(backend, ["qwen3vl/video", "qwen3vl/tiny"])
    assert (report.ok, report.not_run) == (True, ["qwen3vl/video"])
    assert not check_backend(backend, ["qwen3vl/video"]).ok


def test_a_backend_may_judge_for_itself():
    closed = []
    backend = SimpleNamespace(
        describe=lambda: "a server",
        judge=lambda case, *_: [Check(Stage.STEPS)] if case.name == "tall" else 1 / 0,
        close=lambda: closed.append(True),
    )
    raised, passed = check_backend(backend, ["smolvlm/wide", "smolvlm/tall"]).outcomes
    assert (passed.status, closed) == ("passed", [True])
    assert "ZeroDivisionError" in raised.first_fault.message


def test_format_1_goldens_find_the_gemma3_pair_that_they_were_made_with(tmp_path):
    released = "7320dd3c81fe2387e7bc1042278d792d4e5b8d423aca708b0b4edf38bfdcb885"
    manifest = json.loads((Suite().folder / "manifest.json").read_text(encoding="utf-8"))
    manifest["pairs"]["gemma3-q4_0"]["decoder_sha256"] = released
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    assert sha256(Suite(tmp_path).pair_files("gemma3-q4_0", tmp_path)[0]) == released


@pytest.mark.slow
@pytest.mark.parametrize(
    ("other_resizer", "clipped_otherwise"),
    [
        (plain_pillow, []),
        (vertical_pass_first, ["gemma4uv/tiny", "smolvlm/tiny", "ministral3/token-limits"]),
    ],
    indirect=["other_resizer"],
)
def test_an_honest_resizer_passes_in_every_family(other_resizer, clipped_otherwise):
    """The exceptions are those that docs/conformance-tolerances.md names."""
    report = run_cases(*(spec.name for spec in FAMILIES))
    assert [one.case.id for one in report.outcomes if one.first_fault] == clipped_otherwise
