"""A backend's own list of what it is known to fail. docs/conformance.md gives the format."""

import codecs
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from vischat_conformance.cases import Case
from vischat_conformance.errors import ConformanceError
from vischat_conformance.outcome import CaseOutcome, Check, Stage, Status
from vischat_conformance.suite import matches

# A rows failure is expected with or without the resizer, and positions are a part of geometry.
INCLUDED = {Stage.ROWS: Stage.TOWER, Stage.GEOMETRY: Stage.POSITIONS}


@dataclass(frozen=True)
class Entry:
    pattern: str
    stages: frozenset[str]  # empty for every stage
    reason: str
    source: str

    def covers(self, case: Case, check: Check) -> bool:
        in_stages = not self.stages or check.stage in self.stages
        return check.status != Status.PASSED and in_stages and matches(case.id, self.pattern)


@dataclass(frozen=True)
class ExpectedFailures:
    entries: tuple[Entry, ...] = ()

    def apply(self, outcome: CaseOutcome) -> CaseOutcome:
        def marked(check: Check) -> Check:
            entry = next((e for e in self.entries if e.covers(outcome.case, check)), None)
            return replace(check, status=Status.EXPECTED, reason=entry.reason) if entry else check

        return replace(outcome, checks=tuple(map(marked, outcome.checks)))

    def stale(
        self, outcomes: Sequence[CaseOutcome], all_cases: Sequence[Case], stages: Collection[Stage]
    ) -> list[str]:
        """Entries that name no case, or whose cases and stages all ran and did not fail."""
        ran = {outcome.case.id for outcome in outcomes}
        found = []
        for entry in self.entries:
            named = {case.id for case in all_cases if matches(case.id, entry.pattern)}
            used = any(entry.covers(o.case, check) for o in outcomes for check in o.checks)
            all_ran = named <= ran and (entry.stages or set(Stage)) <= set(stages)
            if not named or (all_ran and not used):
                why = "no longer fails" if named else "matches no case"
                found.append(f"{entry.source}: {entry.pattern} {why}; remove the entry.")
        return found


def read_expected_failures(path: str | Path | None) -> ExpectedFailures:
    if path is None:
        return ExpectedFailures()
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise ConformanceError(f"{path} cannot be read ({error.strerror}).") from error
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    entries = []
    for number, line in enumerate(text.splitlines(), 1):
        rule, _, reason = line.partition("#")
        if not rule.strip():
            continue
        pattern, *stages = rule.replace(",", " ").split() or [rule]
        source = f"{path}, line {number}"
        if unknown := [stage for stage in stages if stage not in tuple(Stage)]:
            raise ConformanceError(
                f"{source}: {unknown[0]!r} is not a stage. Use {', '.join(Stage)}, "
                "and put the reason after a #."
            )
        stages += [part for whole, part in INCLUDED.items() if whole in stages]
        entries.append(Entry(pattern, frozenset(stages), reason.strip() or source, source))
    return ExpectedFailures(tuple(entries))
