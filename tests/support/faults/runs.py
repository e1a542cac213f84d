"""Runs cases with a fault planted."""

import pytest

from support.conformance_runs import run_cases
from support.faults import FAULTS
from vischat_conformance import Suite
from vischat_conformance.adapters.mlx_vischat import MlxVischat
from vischat_conformance.outcome import Stage, Status

SUITE = Suite()
PLANTED = [(Stage(stage), fault) for stage, faults in FAULTS.items() for fault in faults]
ROW_STAGES = (Stage.TOWER, Stage.ROWS)
LOGIT_STAGES = (Stage.DECODER, Stage.END_TO_END, Stage.STEPS, Stage.SECOND_TURN)


def run_planted(fault, *cases, stages=()):
    """The failed checks, and all the checks."""
    with pytest.MonkeyPatch.context() as patch:
        fault.plant(patch)
        report = run_cases(*cases, backend=MlxVischat(fault.kernels), stages=stages)
    checks = [check for outcome in report.outcomes for check in outcome.checks]
    return [check for check in checks if check.status == Status.FAILED], checks


def wrong_causes(fault, failed):
    named = {check.cause for check in failed} - {""}
    true = (*([fault.cause] if fault.cause else []), *fault.also)
    return [cause for cause in named if not any(part in cause for part in true)]
