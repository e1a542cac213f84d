"""vischat-conformance run | export | check | dump | list"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from vischat_conformance import dump as dumping
from vischat_conformance import exchange
from vischat_conformance.backend import SHORT_NAMES, load_backend, parse_backend_name, parse_options
from vischat_conformance.cases import Case
from vischat_conformance.deviations import ALL_DEVIATIONS, known_deviations
from vischat_conformance.errors import ConformanceError
from vischat_conformance.expected import read_expected_failures
from vischat_conformance.outcome import CaseOutcome, Report, Stage, known_stages
from vischat_conformance.reports.machine import to_json, to_junit
from vischat_conformance.reports.page import to_html
from vischat_conformance.reports.terminal import print_report
from vischat_conformance.runner import AdapterSource, Runner, adapter_runner
from vischat_conformance.suite import Suite, matches
from vischat_conformance.tolerances import PROFILES, check_profile

app = typer.Typer(
    rich_markup_mode=None,
    help="Check a vision-language runtime against llama.cpp, and find where it first goes wrong.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _checked_by(check: Callable[[Any], object]) -> Callable[[Any], Any]:
    """An option's callback: a value that `check` refuses is wrong usage."""

    def callback(value: Any) -> Any:
        try:
            if value is not None:
                check(value)
        except ConformanceError as error:
            raise typer.BadParameter(str(error)) from None
        return value

    return callback


Patterns = Annotated[
    list[str] | None,
    typer.Argument(metavar="[CASES]...", help="Globs over pair or pair/case; all if none."),
]
Folder = Annotated[Path, typer.Argument(metavar="DIR")]
GoldenFolder = Annotated[
    Path | None, typer.Option("--golden", help="Goldens from `dump`, not the built-in set.")
]
Models = Annotated[Path | None, typer.Option(help="Where the GGUF files of --golden are now.")]
Profile = Annotated[
    str | None,
    typer.Option(help=f"Tolerances: {', '.join(PROFILES)}.", callback=_checked_by(check_profile)),
]
Deviations = Annotated[
    list[str] | None,
    typer.Option(
        "--deviation",
        help=f"Follow the trained model in: {', '.join(ALL_DEVIATIONS)}.",
        callback=_checked_by(known_deviations),
    ),
]
Stages = Annotated[
    list[str] | None,
    typer.Option(
        metavar="A,B",
        help=f"Judge only these: {', '.join(Stage)}.",
        callback=_checked_by(known_stages),
    ),
]
Quick = Annotated[bool, typer.Option("--quick", help="Leave out most of the full-size cases.")]
Expected = Annotated[Path | None, typer.Option(help="A file of cases that are known to fail.")]
JsonFile = Annotated[Path | None, typer.Option("--json", help="Write a JSON report here.")]
JunitFile = Annotated[Path | None, typer.Option("--junit", help="Write JUnit XML here.")]
HtmlFile = Annotated[Path | None, typer.Option("--html", help="Write an HTML page here.")]
Debug = Annotated[bool, typer.Option("--debug", help="Show tracebacks.")]


@contextmanager
def _clear_errors(debug: bool) -> Iterator[None]:
    try:
        yield
    except (ConformanceError, OSError) as error:
        if debug:
            raise
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(1) from error


def _judge_all(runner: Runner, cases: Sequence[Case]) -> list[CaseOutcome]:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        return [runner.run_case(case) for case in progress.track(cases, description="Checking")]


def _prepare(suite: Suite, *reports: Path | None) -> None:
    """Find out before the run, not after it, that a report cannot be written."""
    for path in filter(None, reports):
        if any(matches(case.id, path.as_posix()) for case in suite.cases):
            raise ConformanceError(
                f"{path} names a case, but stands where a report's file goes. "
                "Put a file name after the option, as in --json report.json."
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            raise ConformanceError(f"{path} is a folder; name a file for the report.")


def _finish(report: Report, json: Path | None, junit: Path | None, html: Path | None) -> None:
    print_report(report, Console())
    for path, render in ((json, to_json), (junit, to_junit), (html, to_html)):
        if path:
            path.write_text(render(report), encoding="utf-8", errors="replace")
    raise typer.Exit(0 if report.ok else 1)


@app.command()
def run(
    patterns: Patterns = None,
    backend: Annotated[
        str,
        typer.Option(
            help=f"An adapter as module:object, or one of {', '.join(SHORT_NAMES)}.",
            callback=_checked_by(parse_backend_name),
        ),
    ] = "mlx-vischat",
    option: Annotated[
        list[str] | None,
        typer.Option(
            "--option",
            "-o",
            help="key=value, given to the adapter.",
            callback=_checked_by(parse_options),
        ),
    ] = None,
    golden: GoldenFolder = None,
    models: Models = None,
    quick: Quick = False,
    stages: Stages = None,
    profile: Profile = None,
    deviation: Deviations = None,
    expected_failures: Expected = None,
    json: JsonFile = None,
    junit: JunitFile = None,
    html: HtmlFile = None,
    debug: Debug = False,
) -> None:
    """Drive a Python adapter through the cases, and judge it."""
    with _clear_errors(debug):
        suite = Suite(golden, models)
        cases = suite.select(patterns or (), quick=quick)
        expected = read_expected_failures(expected_failures)
        adapter = load_backend(backend, option or ())
        _prepare(suite, json, junit, html)
        with closing(AdapterSource(adapter, suite, debug)) as source:
            runner = adapter_runner(source, profile, expected, deviation or (), stages or ())
            outcomes = _judge_all(runner, cases)
            report = runner.report(source.describe(), outcomes)
        _finish(report, json, junit, html)


@app.command()
def export(
    folder: Folder,
    patterns: Patterns = None,
    golden: GoldenFolder = None,
    models: Models = None,
    quick: Quick = False,
    video: Annotated[bool, typer.Option("--video", help="Include the cases with clips.")] = False,
    deviation: Deviations = None,
    audio: Annotated[bool, typer.Option("--audio", help="Also the cases with sounds.")] = False,
    lora: Annotated[bool, typer.Option("--lora", help="Also the cases with LoRAs.")] = False,
    model_format: Annotated[
        Literal["gguf", "hf"],
        typer.Option("--format", help="hf also writes each pair as a Hugging Face checkpoint."),
    ] = "gguf",
    debug: Debug = False,
) -> None:
    """Write the GGUF pairs, pictures and cases.json, for a backend in any language."""
    with _clear_errors(debug):
        suite = Suite(golden, models)
        cases = [c for c in suite.select(patterns or (), quick=quick) if video or not c.has_video]
        cases = [c for c in cases if (audio or not c.has_sound) and (lora or not c.lora)]
        if not cases:
            raise ConformanceError(
                "These cases all have clips, sounds or LoRAs; add --video, --audio or --lora."
            )
        if audio and model_format == "hf":
            raise ConformanceError("A checkpoint has no audio tower. Use --audio with GGUF files.")
        declared = known_deviations(deviation or ())
        exchange.export(suite, cases, declared, folder, checkpoints=model_format == "hf")
    print(f"{folder / exchange.CASE_LIST} lists {len(cases)} of the {len(suite.cases)} cases.")
    if (folder / exchange.EARLIER_RESULTS).is_dir():
        print(f"Results from before this export are in {folder / exchange.EARLIER_RESULTS}.")


@app.command()
def check(
    folder: Folder,
    patterns: Patterns = None,
    golden: GoldenFolder = None,
    quick: Quick = False,
    stages: Stages = None,
    profile: Profile = "float32",
    expected_failures: Expected = None,
    json: JsonFile = None,
    junit: JunitFile = None,
    html: HtmlFile = None,
    debug: Debug = False,
) -> None:
    """Judge the .npy files that a backend wrote into an exported folder."""
    with _clear_errors(debug):
        suite = Suite(golden)
        exported = exchange.read_export(folder, suite)
        cases = exported.select(suite, patterns or (), quick)
        expected = read_expected_failures(expected_failures)
        chosen = check_profile(profile or "float32")
        runner = Runner(
            suite,
            exported.examine,
            chosen,
            exported.deviations,
            expected,
            known_stages(stages or ()),
        )
        _prepare(suite, json, junit, html)
        _finish(runner.report(exported.describe(), _judge_all(runner, cases)), json, junit, html)


@app.command()
def dump(
    folder: Folder,
    files: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[DECODER MMPROJ PICTURE...]",
            help="Your own pair and pictures; the built-in set if none.",
            exists=True,
            dir_okay=False,
        ),
    ] = None,
    question: Annotated[
        str, typer.Option(help="Asked of each picture.")
    ] = dumping.DEFAULT_QUESTION,
    max_image_tokens: Annotated[
        int | None, typer.Option(min=1, help="Limit the rows of a picture.")
    ] = None,
    steps: Annotated[int, typer.Option(min=1, max=256, help="Further tokens.")] = dumping.STEPS,
    twin: Annotated[
        bool, typer.Option(help="Run temporary F32 copies, which takes 4 bytes a parameter.")
    ] = True,
    samples: Annotated[
        bool, typer.Option("--samples", help="Keep only samples of the rows and logits.")
    ] = False,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Make these built-in cases, and keep the others."),
    ] = None,
    debug: Debug = False,
) -> None:
    """Make goldens with llama.cpp. All options but --only apply to a pair of your own."""
    if files and only:
        raise typer.BadParameter("--only chooses among the built-in cases, so it takes no files.")
    if files and len(files) < 3:
        raise typer.BadParameter("give a decoder, its mmproj and at least one picture.")

    def progress(step: str) -> None:
        print(step, file=sys.stderr)

    with _clear_errors(debug):
        if files:
            own = dumping.OwnPair(
                files[0], files[1], files[2:], question, max_image_tokens, steps, twin, samples
            )
            dumping.dump_own(folder, own, progress)
        else:
            dumping.dump_built_in(folder, progress, only or ())
    print(f"Goldens are in {folder}. Check a backend with `run --golden` and that folder.")


@app.command("list")
def list_pairs(
    patterns: Patterns = None, golden: GoldenFolder = None, debug: Debug = False
) -> None:
    """Show each pair, its projector type and its cases."""
    with _clear_errors(debug):
        suite = Suite(golden)
        cases = suite.select(patterns or ())
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column("pair", no_wrap=True)
    table.add_column("projector", no_wrap=True)
    table.add_column("what it covers, and its cases", overflow="fold")
    for name in dict.fromkeys(case.pair for case in cases):
        entry = suite.pairs[name]
        own = [case for case in cases if case.pair == name]
        about = Text.assemble(entry.summary, "\n", (", ".join(case.name for case in own), "cyan"))
        for deviation in sorted({name for case in own for name in case.deviations}):
            about.append(f"\ndeviation: {deviation}", "yellow")
        table.add_row(Text(name), Text(entry.projector), about)
    Console().print(table)


def main() -> None:
    app()
