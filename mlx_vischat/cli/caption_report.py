"""What `vischat caption` prints: the plan, results, progress and the summary."""

from __future__ import annotations

import json
import os
import sys
from collections import Counter
from collections.abc import Generator
from contextlib import closing
from dataclasses import asdict

from mlx_vischat.caption.contact_sheet import FLAG_CAUSES
from mlx_vischat.caption.plan import RunPlan, counted_by_type
from mlx_vischat.caption.run import CaptionResult, skipped_result
from mlx_vischat.caption.settings import RunSettings
from mlx_vischat.cli.output import Pace, note, printable

_MOST_LISTED = 20


def print_left_out(plan: RunPlan) -> None:
    """Name the files that are not captioned, and the rows that have no picture or share one."""
    _note_some([f"{path}: {why}." for path, why in plan.found.left_out.items()], "left out")
    for table in plan.tables:
        rows = [f"{table.path}: {name}. Its row is kept." for name in table.rows_without_a_file()]
        _note_some(rows, "missing picture")
        way_out = "Only the first that has text is used; delete the others"
        rows = [f"{table.path}: {name}. {way_out}." for name in table.repeated_names()]
        _note_some(rows, "several rows")


def print_plan(plan: RunPlan, as_json: bool) -> None:
    for task in plan.tasks:
        path, targets = str(task.picture.path), list(map(str, task.targets))
        if as_json:
            record = {"path": path, "action": task.action, "outputs": targets}
            print(json.dumps(record | {"replaces": task.replaces}))
        else:
            arrow = f" -> {', '.join(targets)}" if targets else ""
            print(_one_line(f"{task.action:8}{path}{arrow}"))
        if task.action == "skip" and (remark := skipped_result(plan, task).note):
            note(f"note: {path}: {remark}.")
    for failed, problem in plan.problems.items():
        note(f"failed: {problem}")
        if as_json:
            print(json.dumps({"path": str(failed), "action": "fail", "error": problem}))
    counts = Counter(f"to {task.action}" for task in plan.tasks)
    counts["failed"] = len(plan.problems)
    replaced = sum(task.replaces for task in plan.tasks)
    _note_passed_over(plan)
    note(
        f"{_tally(counts)}, with --existing {plan.outputs.existing}. {replaced:,} existing "
        f"caption{'s' * (replaced != 1)} would be replaced. Nothing was written."
    )


def _note_some(remarks: list[str], heading: str) -> None:
    for remark in remarks[:_MOST_LISTED]:
        note(f"{heading}: {remark}")
    if len(remarks) > _MOST_LISTED:
        note(f"{heading}: {len(remarks) - _MOST_LISTED:,} more.")


def _note_passed_over(plan: RunPlan) -> None:
    if plan.found.passed_over:
        note(f"Left out: {counted_by_type(plan.found.passed_over)}.")


def _redo_options(settings: RunSettings, flags: set[str]) -> str:
    """What to add to the command so that the flagged captions come out otherwise."""
    params, options = settings.params, ["--redo flagged"]
    if "truncated" in flags:
        limit = settings.wording.max_tokens
        options.append(f"--max-tokens {max(limit, 4 * (params.max_tokens or limit))}")
    if "loop" in flags:
        options.append(f"--repetition-penalty {max(params.repetition_penalty, 1) + 0.2:g}")
    return " ".join(options)


class Report:
    def __init__(self, plan: RunPlan, as_json: bool) -> None:
        self._plan, self._as_json = plan, as_json
        self._counts = Counter(dict.fromkeys(("captioned", "restored", "skipped", "failed"), 0))
        self._notable: list[str] = []
        self._flags: set[str] = set()
        self._backups: set[str] = set()
        self._shown = 0
        self._pace = Pace("picture")

    def start_progress(self) -> None:
        self._pace.start(len(self._plan.tasks) + len(self._plan.problems) - self._shown)

    def follow(self, results: Generator[CaptionResult, None, None]) -> int:
        """Print each result and then the summary. Returns the exit code."""
        try:
            with closing(results), closing(self._pace):
                for result in results:
                    self._show(result)
        except KeyboardInterrupt:
            self._summarise()
            note("Stopped. Run the same command to do what is left.")
            return 130
        except Exception:
            if self._counts.total():
                self._summarise()
            raise
        self._summarise()
        settings, outputs = self._plan.settings, self._plan.outputs
        if self._flags and settings.mode != "no model":
            options = _redo_options(settings, self._flags)
            note(f"To do the flagged captions again, run the same command with {options}")
        if self._counts["skipped"] and settings.mode not in ("redo", "no model"):
            again = "--existing overwrite" if outputs.existing == "skip" else "--restart"
            note(f"Skipped pictures have their caption already; {again} does them again.")
        if outputs.html:
            note(f"Contact sheet: {outputs.html}")
        return 1 if self._counts["failed"] else 0

    def _show(self, result: CaptionResult) -> None:
        self._counts[result.status] += 1
        self._shown += 1
        self._backups |= {result.backup} - {""}
        remarks = [f"failed: {result.error}"] if result.error else []
        if result.flag and (result.status != "skipped" or result.note):
            self._counts["flagged"] += 1
            self._flags.add(result.flag)
            remarks.append(f"flagged: {result.path}: {FLAG_CAUSES.get(result.flag, result.flag)}.")
        if result.note:
            self._counts["with a note"] += 1
            remarks.append(f"note: {result.path}: {result.note}.")
        self._notable += remarks
        for remark in remarks:
            note(remark)
        if self._as_json:
            _print_result(json.dumps(asdict(result) | {"path": str(result.path)}))
        elif result.status in ("captioned", "restored"):
            text = json.dumps(result.columns, ensure_ascii=False) if result.columns else result.text
            _print_result(f"{_one_line(str(result.path))}\t{_one_line(text)}")
        self._pace.advance()

    def _summarise(self) -> None:
        # After a long run the first mention has scrolled away.
        if self._notable and self._counts.total() > _MOST_LISTED * 2:
            _note_some(sorted(self._notable), "to review")
        _note_some(sorted(self._backups), "Your replaced captions are kept in")
        _note_passed_over(self._plan)
        note(f"{_tally(self._counts)}{self._pace.took}.")


def _print_result(line: str) -> None:
    try:
        print(line, flush=True)
    except BrokenPipeError:  # as after `| head`: the files are the product, so the run goes on
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", " ")


def _tally(counts: Counter[str]) -> str:
    return (
        ", ".join(f"{count:,} {what}" for what, count in counts.items() if count) or "0 captioned"
    )
