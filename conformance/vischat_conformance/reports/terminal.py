"""The report as a table, then an explanation of each failure."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from vischat_conformance.outcome import Report, Stage, Status
from vischat_conformance.reports.grid import by_pair, deviations_followed, notes, stage_cells

STYLES = {Status.PASSED: "green", Status.FAILED: "bold red", Status.EXPECTED: "yellow", None: "dim"}
# Short enough for the table to fit in 80 columns.
HEADINGS = {
    Stage.GEOMETRY: "geo-\nmetry",
    Stage.FRONT_END: "front\nend",
    Stage.POSITIONS: "posi-\ntions",
    Stage.DECODER: "de-\ncoder",
    Stage.END_TO_END: "end-\nto-end",
    Stage.SECOND_TURN: "second\nturn",
}
FAILURES_SHOWN = 2  # for each pair and stage; the rest usually say the same


def print_report(report: Report, console: Console) -> None:
    def say(text: str, style: str = "") -> None:
        console.print(Text(text, style), soft_wrap=True)

    table = Table(box=box.SIMPLE_HEAD, padding=0, show_edge=False)
    table.add_column("pair", overflow="fold")
    for stage in Stage:
        table.add_column(HEADINGS.get(stage, stage), justify="right", no_wrap=True)
    for pair, outcomes in by_pair(report).items():
        cells = [Text(cell.text, STYLES[cell.status]) for cell in stage_cells(outcomes)]
        table.add_row(Text(pair), *cells)
    console.print(table)

    for pair, outcomes in by_pair(report).items():
        failed = [outcome for outcome in outcomes if outcome.status == Status.FAILED]
        for stage in Stage:
            here = [o for o in failed if o.first_fault and o.first_fault.stage == stage]
            for outcome in here[:FAILURES_SHOWN]:
                say(f"\n{outcome.describe()}")
            if rest := ", ".join(outcome.case.name for outcome in here[FAILURES_SHOWN:]):
                say(f"  {pair} also fails at {stage} in: {rest}", "dim")
    say("")
    for line in report.stale:
        say(f"Stale: {line}", "red")
    for name, cases in deviations_followed(report).items():
        say(f"Deviation {name}: judged against the trained behaviour in {len(cases)} of the cases")
    say(f"Backend: {report.backend}")
    say(f"Profile: {report.profile}. Reference: llama.cpp {report.reference.get('commit')}.")
    for line in notes(report):
        say(line)
    say(report.summary, STYLES[Status.PASSED if report.ok else Status.FAILED])
