"""Every fault planted in the engine is caught, at its own stage, with the right explanation."""

import math

import mlx.core as mx
import pytest

from support.conformance_runs import run_cases
from support.faults import FAULTS
from support.patching import architecture, around
from vischat_conformance.adapters.mlx_vischat import MlxVischat
from vischat_conformance.outcome import Stage
from vischat_conformance.tolerances import PROFILES

PLANTED = [pytest.param(s, fault, id=fault.name) for s, each in FAULTS.items() for fault in each]


def test_faults_cover_every_stage():
    assert list(FAULTS) == list(Stage)
    assert len(PLANTED) >= 30


@pytest.mark.parametrize(("stage", "fault"), PLANTED)
@pytest.mark.parametrize("profile", ["float32", "half"])
def test_fault_is_caught_at_its_stage(stage, fault, profile, monkeypatch):
    fault.plant(monkeypatch)
    report = run_cases(fault.case, backend=MlxVischat(fault.kernels), profile=profile)

    found = report.outcomes[0].first_fault
    assert not report.ok
    assert found.stage == stage, found.message
    assert "Traceback" not in found.message, "the patch no longer fits the engine"
    if profile == "float32":
        assert fault.cause in found.cause
        assert fault.layer in found.layer


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limit", "stages"),
    [("rows", ["rows"]), ("logits", ["decoder", "end-to-end", "steps", "second-turn"])],
)
def test_the_widest_profile_is_below_the_smallest_fault(limit, stages):
    """A fault's size is its largest error over its pair's cases. Run with -s for the figures."""
    sizes = {}
    for stage, fault in [(each, fault) for each in stages for fault in FAULTS[each]]:
        with pytest.MonkeyPatch.context() as patch:
            fault.plant(patch)
            report = run_cases(fault.case.partition("/")[0], backend=MlxVischat(fault.kernels))
        errors = [c.error for o in report.outcomes for c in o.checks if c.stage == stage]
        sizes[fault.name] = max(filter(None, errors), default=math.inf)
    smallest = sorted(sizes, key=sizes.get)
    print(limit, *(f"{name}: {sizes[name]:.1%}" for name in smallest[:3]), sep="\n  ")
    assert sizes[smallest[0]] > getattr(PROFILES["quantised"], limit)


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
