"""What the judge found."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import numpy as np

from vischat_conformance.cases import Case
from vischat_conformance.errors import ConformanceError
from vischat_conformance.tolerances import Limits


class Stage(StrEnum):
    """In order: the first to fail places the fault."""

    TOKENS = "tokens"
    GEOMETRY = "geometry"
    FRONT_END = "front-end"
    POSITIONS = "positions"
    TOWER = "tower"
    ROWS = "rows"
    DECODER = "decoder"
    END_TO_END = "end-to-end"
    STEPS = "steps"
    SECOND_TURN = "second-turn"


# The others can pass without reading a single weight.
MODEL_STAGES = frozenset(Stage) - {Stage.TOKENS, Stage.GEOMETRY, Stage.FRONT_END, Stage.POSITIONS}


def known_stages(names: Iterable[str]) -> tuple[Stage, ...]:
    """The named stages in order, or all if none is named. Commas may part the names."""
    chosen = {name.strip() for listed in names for name in listed.split(",")}
    if unknown := sorted(chosen - set(Stage)):
        raise ConformanceError(f"There is no stage {unknown[0]!r}; use {', '.join(Stage)}.")
    return tuple(stage for stage in Stage if stage in chosen or not chosen)


class Status(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    EXPECTED = "expected failure"


@dataclass(frozen=True)
class ErrorMap:
    """A view's errors, cell by cell. NaN marks a cell that the golden did not keep."""

    title: str
    pixels: np.ndarray
    errors: np.ndarray


@dataclass(frozen=True)
class Check:
    stage: Stage
    status: Status = Status.PASSED
    error: float | None = None
    limit: float | None = None
    message: str = ""
    layer: str = ""  # the first layer that diverges
    cause: str = ""
    reason: str = ""  # given in the expected-failures file
    maps: tuple[ErrorMap, ...] = ()
    warning: str = ""  # a reason to doubt a pass

    @property
    def explanation(self) -> list[str]:
        labelled = {
            "First layer to diverge": self.layer,
            "Cause": self.cause,
            "Expected": self.reason,
        }
        return [self.message, *(f"{label}: {text}" for label, text in labelled.items() if text)]


def failure(stage: Stage, message: str, **details: Any) -> Check:
    return Check(stage, Status.FAILED, message=message, **details)


@dataclass(frozen=True)
class CaseOutcome:
    case: Case
    checks: tuple[Check, ...]
    deviation: str = ""  # judged against the trained behaviour of this name
    seconds: float = 0.0

    @property
    def first_fault(self) -> Check | None:
        """The first unexpected failure, or else the first expected one."""
        faults = [check for check in self.checks if check.status != Status.PASSED]
        return min(faults, key=lambda check: check.status != Status.FAILED, default=None)

    @property
    def status(self) -> Status:
        return self.first_fault.status if self.first_fault else Status.PASSED

    def describe(self) -> str:
        """The first fault with its explanation, then every other stage that failed."""
        fault = self.first_fault
        if fault is None:
            return f"{self.case.id}: {'passed' if self.checks else 'not run'}"
        lines = [f"{self.case.id}: {fault.status} at {fault.stage}", *fault.explanation]
        for check in self.checks:
            if check.status == Status.FAILED and check is not fault:
                lines.append(f"Also at {check.stage}: " + "\n    ".join(check.explanation))
        return "\n  ".join(lines)


@dataclass
class Report:
    backend: str
    profile: str
    reference: dict[str, object]
    outcomes: list[CaseOutcome] = field(default_factory=list)
    stale: list[str] = field(default_factory=list)  # expected failures that did not happen
    limits: dict[str, Limits] = field(default_factory=dict)  # by pair
    stages: tuple[Stage, ...] = tuple(Stage)  # those that were asked for
    not_run: list[str] = field(default_factory=list)  # cases that this backend or run leaves out

    @property
    def counts(self) -> dict[str, int]:
        found = Counter(outcome.status for outcome in self.outcomes)
        return {status.value: found[status] for status in Status}

    @property
    def checked_anything(self) -> bool:
        """Whether a stage passed: one that runs the model, unless none was asked for."""
        passed = {c.stage for o in self.outcomes for c in o.checks if c.status == Status.PASSED}
        return bool(passed & (MODEL_STAGES.intersection(self.stages) or set(self.stages)))

    @property
    def warnings(self) -> dict[str, list[str]]:
        """Each warning, with the cases that drew it."""
        found: dict[str, list[str]] = {}
        for outcome in self.outcomes:
            for warning in {check.warning for check in outcome.checks} - {""}:
                found.setdefault(warning, []).append(outcome.case.id)
        return found

    @property
    def ok(self) -> bool:
        return self.checked_anything and not self.counts[Status.FAILED] and not self.stale

    @property
    def summary(self) -> str:
        counts = self.counts
        text = f"{counts[Status.PASSED]} passed, {counts[Status.FAILED]} failed"
        if counts[Status.EXPECTED]:
            text += f", {counts[Status.EXPECTED]} failed as expected"
        if self.not_run:
            text += f", {len(self.not_run)} not run"
        if self.stages != tuple(Stage):
            text += f"; only the stages {', '.join(self.stages)}"
        if self.stale:
            text += f"; stale expected failures: {len(self.stale)}"
        if self.checked_anything:
            return text
        some = any(c.status == Status.PASSED for outcome in self.outcomes for c in outcome.checks)
        return f"{text}; no stage {'that runs the model ' * some}passed"
