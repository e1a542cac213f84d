"""Every planted fault in every family. It takes minutes, so only `make test-faults` runs it."""

from functools import cache

import pytest

from support.conformance_runs import run_cases
from support.faults.runs import LOGIT_STAGES, PLANTED, ROW_STAGES, SUITE, run_planted, wrong_causes
from vischat_conformance.adapters.mlx_vischat import MlxVischat
from vischat_conformance.pairs.catalogue import FAMILIES
from vischat_conformance.tolerances import PROFILES


def family_of(pair):
    name = pair.partition("-")[0]
    return "gemma4moe" if name == "gemma4" else name  # 31B has the tower and masks of 26B


@cache
def errors_without_a_fault(case, kernels):
    (outcome,) = run_cases(case, backend=MlxVischat(kernels)).outcomes
    return [check.error or 0 for check in outcome.checks]


def failures_in(family, stage, fault):
    """What the family's cases make of a fault; None if it changes none of their results."""
    if family in fault.cancelled_in:
        return None
    if fault.families:
        if family not in fault.families:
            return None
        case = fault.case.replace(family_of(fault.case.partition("/")[0]), family, 1)
        stages = LOGIT_STAGES if stage in LOGIT_STAGES else [stage]
        return run_planted(fault, case, stages=stages)[0]
    is_own = family == family_of(fault.case.partition("/")[0])
    probe = fault.case if is_own else f"{family}/second-turn"  # which goes through every stage
    failed, checks = run_planted(fault, probe)
    if failed:
        return failed
    before = errors_without_a_fault(probe, fault.kernels)
    if [check.error or 0 for check in checks] == pytest.approx(before, abs=1e-4):
        return None
    cases = (case.id for case in SUITE.cases if family_of(case.pair) == family)
    return next(filter(None, (run_planted(fault, case)[0] for case in cases)), [])


@pytest.mark.parametrize(("stage", "fault"), PLANTED, ids=[fault.name for _, fault in PLANTED])
def test_fault_is_caught_in_every_family_that_it_reaches(stage, fault):
    found = {spec.name: failures_in(spec.name, stage, fault) for spec in FAMILIES}
    reached = {family: failed for family, failed in found.items() if failed is not None}
    print(f"{fault.name}: {len(reached)} families")
    assert [family for family, failed in reached.items() if not failed] == []
    assert [f for f, failed in reached.items() if "Traceback" in failed[0].message] == []
    assert {f: w for f, failed in reached.items() if (w := wrong_causes(fault, failed))} == {}


def size_of(fault, cases, stages):
    """The largest error. A result of the wrong shape has none, and fails under any limit."""
    failed, _ = run_planted(fault, cases, stages=stages)
    assert failed, f"{fault.name} passed"
    errors = [check.error for check in failed]
    return None if None in errors else max(errors)


@pytest.mark.parametrize(("limit", "stages"), [("rows", ROW_STAGES), ("logits", LOGIT_STAGES)])
def test_the_widest_profile_is_below_the_smallest_fault(limit, stages):
    """A fault's size is its largest error over its pair's cases. Run with -s for the figures."""
    faults = {fault.name: fault for stage, fault in PLANTED if stage in stages}
    sizes = {name: size_of(fault, fault.case, stages) for name, fault in faults.items()}
    sizes = {name: size for name, size in sizes.items() if size is not None}
    # A whole pair takes long, and only the smallest faults need it.
    measured = []
    while len(measured) < 3:
        name = min(sizes, key=sizes.get)
        if faults[name] is None:
            measured.append((name, sizes.pop(name)))
        else:
            sizes[name] = size_of(faults[name], faults[name].case.partition("/")[0], stages)
            faults[name] = None
    print(limit, *(f"{name}: {size:.1%}" for name, size in measured), sep="\n  ")
    assert measured[0][1] > getattr(PROFILES["quantised"], limit)
