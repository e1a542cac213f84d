"""Judges cases one after another, with results from an adapter or from files."""

import time
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from vischat_conformance.backend import Backend, Pair
from vischat_conformance.cases import Case
from vischat_conformance.deviations import SHOWS_AT, known_deviations
from vischat_conformance.driver import drive
from vischat_conformance.errors import ADAPTER_FAILURES, ConformanceError
from vischat_conformance.expected import ExpectedFailures, read_expected_failures
from vischat_conformance.golden import Golden
from vischat_conformance.judge import judge
from vischat_conformance.outcome import (
    CaseOutcome,
    Check,
    Report,
    Stage,
    Status,
    failure,
    known_stages,
)
from vischat_conformance.results import Results, describe_exception
from vischat_conformance.suite import Suite
from vischat_conformance.tolerances import Limits, check_profile, limits_for

# Gives no check for a case that it does not run.
Examiner = Callable[[Case, Golden, Limits, Collection[Stage]], Sequence[Check]]
_TRACEABLE = {Stage.TOWER, Stage.ROWS, Stage.DECODER, Stage.END_TO_END}


class AdapterSource:
    """Runs cases on a Python adapter. One pair stays loaded while the cases ask for the same."""

    def __init__(self, backend: Any, suite: Suite, tracebacks: bool = False) -> None:
        self.backend, self.suite, self.tracebacks = backend, suite, tracebacks
        self._scratch = TemporaryDirectory(prefix="vischat-", ignore_cleanup_errors=True)
        self._files: dict[str, tuple[Path, Path]] = {}
        self._loaded: dict[tuple[Any, ...], Pair] = {}
        self._ran: list[str] = []  # the cases that the loaded pair has been given

    def __call__(
        self,
        case: Case,
        golden: Golden,
        stages: Collection[Stage] = tuple(Stage),
        traced: bool = True,
    ) -> Results:
        media = {name: self.suite.medium(name) for name in case.pictures}
        files, key = (
            self._pair_files(case),
            (case.pair, case.min_tokens, case.max_tokens, case.lora),
        )
        if key not in self._loaded:
            self._loaded.clear()
            self._ran = []
            lora = self.suite.lora_files(case, Path(self._scratch.name))
            try:
                self._loaded[key] = self.backend.load(*files, *key[1:3], *([lora] if lora else []))
            except ADAPTER_FAILURES as error:
                reason = describe_exception(error, self.tracebacks)
                return Results(absent=f"the pair did not load ({reason})")
        pair = self._loaded[key]
        self._ran.append(case.id)
        return drive(pair, case, golden, media, stages, traced=traced, tracebacks=self.tracebacks)

    def examine(
        self, case: Case, golden: Golden, limits: Limits, stages: Collection[Stage]
    ) -> Sequence[Check]:
        if case.has_video and not getattr(self.backend, "video", False):
            return ()
        if case.has_sound and not getattr(self.backend, "audio", False):
            return ()
        if case.lora and not getattr(self.backend, "lora", False):
            return ()
        if not hasattr(self.backend, "judge"):
            return self._drive_and_judge(case, golden, limits, stages)
        files, media = self._pair_files(case), {n: self.suite.medium(n) for n in case.pictures}
        try:
            checks = self.backend.judge(case, golden, files, media, limits)
        except ADAPTER_FAILURES as error:
            checks = [failure(s, describe_exception(error, self.tracebacks)) for s in stages]
        return [check for check in checks if check.stage in stages]

    def _drive_and_judge(
        self, case: Case, golden: Golden, limits: Limits, stages: Collection[Stage]
    ) -> Sequence[Check]:
        """Tracing can take a runtime off its usual path, so it only explains a failure."""
        results = self(case, golden, stages, traced=False)
        checks = judge(results, golden, limits, stages)
        failed = {check.stage for check in checks if check.status != Status.PASSED}
        if failed and (earlier := list(dict.fromkeys(self._ran[:-1]))):
            self._loaded.clear()
            alone = judge(self(case, golden, stages, traced=False), golden, limits, stages)
            if all(check.status == Status.PASSED for check in alone):
                note = (
                    f" (it passes on a freshly loaded pair, and failed after {', '.join(earlier)})"
                )
                return [
                    replace(c, message=c.message + note) if c.stage in failed else c for c in checks
                ]
        if not failed & _TRACEABLE:
            return checks
        traced = self(case, golden, failed & _TRACEABLE).arrays
        results.arrays |= {name: rows for name, rows in traced.items() if "_layer_" in name}
        return judge(results, golden, limits, stages)

    def _pair_files(self, case: Case) -> tuple[Path, Path]:
        if case.pair not in self._files:
            self._files[case.pair] = self.suite.pair_files(case.pair, Path(self._scratch.name))
        return self._files[case.pair]

    def describe(self) -> str:
        """A backend that cannot name itself still gets its report."""
        try:
            return str(self.backend.describe())
        except ADAPTER_FAILURES as error:
            reason = describe_exception(error, self.tracebacks)
            return f"{type(self.backend).__name__}, whose describe() failed ({reason})"

    def close(self) -> None:
        self._loaded.clear()
        if hasattr(self.backend, "judge") and hasattr(self.backend, "close"):
            self.backend.close()
        self._scratch.cleanup()


@dataclass(frozen=True)
class Runner:
    suite: Suite
    examine: Examiner
    profile: str
    deviations: frozenset[str]
    expected: ExpectedFailures
    stages: tuple[Stage, ...] = tuple(Stage)

    def run_case(self, case: Case) -> CaseOutcome:
        started = time.perf_counter()
        try:
            golden = self.suite.golden(case, self.deviations)
            checks = self.examine(case, golden, self._limits(case.pair), self.stages)
        except ConformanceError as error:
            # A damaged golden is not the backend's failure to expect.
            return CaseOutcome(case, (failure(self.stages[0], str(error)),))
        seconds = time.perf_counter() - started
        outcome = CaseOutcome(case, tuple(checks), golden.deviation, seconds)
        return self.expected.apply(_with_deviation_note(outcome, golden))

    def report(self, backend: str, outcomes: Sequence[CaseOutcome]) -> Report:
        judged = [outcome for outcome in outcomes if outcome.checks]
        return Report(
            backend,
            self.profile,
            self.suite.reference,
            judged,
            self.stale(judged),
            {outcome.case.pair: self._limits(outcome.case.pair) for outcome in judged},
            self.stages,
            [outcome.case.id for outcome in outcomes if not outcome.checks],
        )

    def stale(self, outcomes: Sequence[CaseOutcome]) -> list[str]:
        return self.expected.stale(outcomes, self.suite.cases, self.stages)

    def _limits(self, pair: str) -> Limits:
        return limits_for(self.profile, self.suite.pairs[pair].weights)


def _with_deviation_note(outcome: CaseOutcome, golden: Golden) -> CaseOutcome:
    """Say which golden a failure was judged by, at the stage where a deviation first shows."""

    def noted(check: Check) -> Check:
        notes = [
            f" (the backend declares the deviation {name}, so it must follow the trained model)"
            if name in golden.deviations
            else f" (if the backend follows the trained model, declare the deviation {name})"
            for name in outcome.case.deviations
            if SHOWS_AT[name] == check.stage and check.status != Status.PASSED
        ]
        return replace(check, message="".join([check.message, *notes]))

    return replace(outcome, checks=tuple(map(noted, outcome.checks)))


def adapter_runner(
    source: AdapterSource,
    profile: str | None = None,
    expected: ExpectedFailures | None = None,
    deviations: Iterable[str] = (),
    stages: Iterable[str] = (),
) -> Runner:
    """The adapter's own `profile` and `stages` are the defaults, and its `deviations` are added."""
    backend = source.backend
    return Runner(
        source.suite,
        source.examine,
        check_profile(profile or getattr(backend, "profile", "float32")),
        known_deviations([*deviations, *getattr(backend, "deviations", ())]),
        expected or ExpectedFailures(),
        known_stages([*stages] or getattr(backend, "stages", ())),
    )


def check_backend(
    backend: Backend,
    cases: Sequence[str] = (),
    *,
    quick: bool = False,
    stages: Iterable[str] = (),
    profile: str | None = None,
    expected_failures: str | Path | None = None,
    golden: str | Path | None = None,
    progress: Callable[[CaseOutcome], object] | None = None,
) -> Report:
    """Run an adapter through the suite, as `vischat-conformance run` does with the same options.

    `cases` are globs over `pair/case` or the pair; all if none. `progress` is called with each
    case's outcome. Returns the report, whose `ok` and `summary` give the verdict. Raises
    ConformanceError for a bad argument; whatever the adapter raises fails a stage instead.
    """
    suite = Suite(golden)
    selected, outcomes = suite.select(cases, quick=quick), []
    expected = read_expected_failures(expected_failures)
    with closing(AdapterSource(backend, suite)) as source:
        runner = adapter_runner(source, profile, expected, stages=stages)
        for case in selected:
            outcomes.append(runner.run_case(case))
            if progress:
                progress(outcomes[-1])
        return runner.report(source.describe(), outcomes)
