"""Every fault planted in the engine is caught, at its own stage, with no wrong explanation."""

import mlx.core as mx
import pytest

from support.conformance_runs import run_cases
from support.faults.runs import LOGIT_STAGES, PLANTED, ROW_STAGES, SUITE, run_planted, wrong_causes
from support.patching import architecture, around
from vischat_conformance.adapters.mlx_vischat import MlxVischat
from vischat_conformance.outcome import Stage
from vischat_conformance.tolerances import limits_for


def test_only_faults_at_full_size_escape_the_quick_run():
    assert all(SUITE.case(f.case).quick or "-full/" in f.case for _, f in PLANTED)


def test_faults_cover_every_stage_and_have_names_of_their_own():
    assert {stage for stage, _ in PLANTED} == set(Stage)
    assert len({fault.name for _, fault in PLANTED}) == len(PLANTED)


@pytest.mark.parametrize(
    ("stage", "fault"),
    [
        pytest.param(s, f, id=f.name, marks=() if "-full/" not in f.case else pytest.mark.slow)
        for s, f in PLANTED
    ],
)
def test_fault_is_caught_at_its_stage(stage, fault):
    failed, _ = run_planted(fault, fault.case)

    assert failed, "the fault passed"
    found = failed[0]
    assert found.stage == stage, found.message
    assert "Traceback" not in found.message, "the patch no longer fits the engine"
    if found.error is not None and stage not in (Stage.GEOMETRY, Stage.FRONT_END):
        half = limits_for("half", SUITE.pairs[SUITE.case(fault.case).pair].weights)
        measure, limit = (
            (ROW_STAGES, half.rows) if stage in ROW_STAGES else (LOGIT_STAGES, half.logits)
        )
        assert max(check.error or 0 for check in failed if check.stage in measure) > limit
    if fault.cause:
        assert fault.cause in found.cause
    if fault.layer:
        assert fault.layer in found.layer
    assert wrong_causes(fault, failed) == []


def _pooled_in_float16(original, tower, x):
    return original(tower, (x / tower.std_scale + tower.std_bias).astype(mx.float16) * 0 + x)


@pytest.mark.parametrize(
    ("case", "stage", "plant"),
    [
        ("gemma3-overflow/wide", "decoder", architecture("gemma3", overflows_half=False)),
        (
            "gemma4-std-bias/wide",
            "geometry",
            around("vision.gemma4.Gemma4Tower.project", _pooled_in_float16),
        ),
    ],
)
def test_fixtures_overflow_float16(case, stage, plant, monkeypatch):
    plant(monkeypatch)
    (outcome,) = run_cases(case, backend=MlxVischat("mlx", "float16")).outcomes
    failed = {check.stage: check.message for check in outcome.checks if check.message}
    assert "finite" in failed[stage]
