"""The table that the terminal and the HTML page share: a line for each pair, a column a stage."""

from dataclasses import dataclass

from vischat_conformance.outcome import CaseOutcome, Check, Report, Stage, Status
from vischat_conformance.tolerances import PROFILES, RESIZED


@dataclass(frozen=True)
class Cell:
    text: str
    status: Status | None = None  # None where the stage does not apply


def by_pair(report: Report) -> dict[str, list[CaseOutcome]]:
    groups: dict[str, list[CaseOutcome]] = {}
    for outcome in report.outcomes:
        groups.setdefault(outcome.case.pair, []).append(outcome)
    return groups


def stage_cells(outcomes: list[CaseOutcome]) -> list[Cell]:
    checks = [check for outcome in outcomes for check in outcome.checks]
    return [_cell([check for check in checks if check.stage == stage]) for stage in Stage]


def _cell(checks: list[Check]) -> Cell:
    if not checks:
        return Cell("-")
    for status, word in ((Status.FAILED, "FAIL"), (Status.EXPECTED, "xfail")):
        if count := sum(check.status == status for check in checks):
            return Cell(f"{word} {count}" if len(checks) > 1 else word, status)
    errors = [check.error for check in checks if check.error is not None]
    return Cell(f"{max(errors):.2%}" if errors else "ok", Status.PASSED)


def deviations_followed(report: Report) -> dict[str, list[str]]:
    followed: dict[str, list[str]] = {}
    for outcome in report.outcomes:
        if outcome.deviation:
            followed.setdefault(outcome.deviation, []).append(outcome.case.id)
    return followed


def notes(report: Report) -> list[str]:
    """What a reader must know before trusting the verdict."""
    lines = [f"Warning for {_some(cases)}: {text}." for text, cases in report.warnings.items()]
    if report.not_run:
        lines.append(
            f"Not run, as the backend or the stages do not cover them: {_some(report.not_run)}."
        )
    return lines + _limits_used(report)


def _some(cases: list[str]) -> str:
    return ", ".join(cases[:3]) + (f" and {len(cases) - 3} more" if len(cases) > 3 else "")


def _limits_used(report: Report) -> list[str]:
    """A line for each set of limits. Those that are not the profile's own name their pairs."""
    lines = []
    for limits in dict.fromkeys(report.limits.values()):
        line = f"Limits: rows {limits.rows:.1%}, logits {limits.logits:.1%}"
        if limits != PROFILES[report.profile]:
            pairs = ", ".join(pair for pair, own in report.limits.items() if own == limits)
            line += f", looser than {report.profile} for the quantised weights of {pairs}"
        lines.append(f"{line}.")
    if resized := [outcome.case.id for outcome in report.outcomes if _loosened(outcome, report)]:
        lines.append(
            f"Limits for what follows from a resize that is not llama.cpp's: rows "
            f"{RESIZED.rows:.1%}, logits {RESIZED.logits:.1%}, in {_some(resized)}."
        )
    return lines


def _loosened(outcome: CaseOutcome, report: Report) -> bool:
    usual = report.limits[outcome.case.pair].rows
    return any(c.stage == Stage.ROWS and (c.limit or 0) > usual for c in outcome.checks)
