"""Turns each case into a test in any repository:

test_conformance = conformance_test(MyBackend())
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import pytest

from vischat_conformance.backend import Backend
from vischat_conformance.cases import Case
from vischat_conformance.expected import read_expected_failures
from vischat_conformance.outcome import CaseOutcome, Status
from vischat_conformance.runner import AdapterSource, adapter_runner
from vischat_conformance.suite import Suite


def conformance_test(
    backend: Backend,
    *,
    cases: Sequence[str] = (),
    quick: bool = False,
    stages: Sequence[str] = (),
    profile: str | None = None,
    expected_failures: str | Path | None = None,
    golden: str | Path | None = None,
) -> Callable[[Case], None]:
    """A test function, parametrised by case. The arguments are those of `run`."""
    suite = Suite(golden)
    expected = read_expected_failures(expected_failures)
    runner = adapter_runner(AdapterSource(backend, suite), profile, expected, stages=stages)
    selected = suite.select(cases, quick=quick)
    outcomes: list[CaseOutcome] = []
    reported: set[str] = set()

    def test(case: Case) -> None:
        outcome = runner.run_case(case)
        outcomes.append(outcome)
        if outcome.status == Status.FAILED:
            pytest.fail(outcome.describe(), pytrace=False)
        if len(outcomes) == len(selected):
            report = runner.report("", outcomes)
            if not report.checked_anything and not report.counts[Status.FAILED]:
                pytest.fail(report.summary, pytrace=False)
        if not outcome.checks:
            pytest.skip(outcome.describe())
        # An entry is known to be stale once its last case has run, so that case reports it.
        if stale := [line for line in runner.stale(outcomes) if line not in reported]:
            reported.update(stale)
            pytest.fail("\n".join(stale), pytrace=False)
        if outcome.status == Status.EXPECTED:
            pytest.xfail(outcome.describe())

    return pytest.mark.parametrize("case", selected, ids=[case.id for case in selected])(test)
