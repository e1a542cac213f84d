"""`vischat bench`: speed and memory, beside llama.cpp and mlx-vlm where they are installed."""

from __future__ import annotations

import json
import sys
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from mlx_vischat.bench.benchmark import (
    MEASURES,
    OURS,
    SAMPLE_PICTURE,
    Runtime,
    Workload,
    run_benchmark,
)
from mlx_vischat.bench.drafts import run_draft_benchmark
from mlx_vischat.cli import options
from mlx_vischat.cli.output import note
from mlx_vischat.kernels import select_kernels

# Templates place a space or a newline differently. More than this is different work.
_TOLERATED_TOKEN_GAP = 8


def bench(
    picture: Annotated[
        str, typer.Argument(help="The picture.", show_default="a bundled photograph")
    ] = SAMPLE_PICTURE,
    model: options.ModelOption = None,
    mmproj: options.MmprojOption = None,
    max_image_tokens: options.MaxImageTokensOption = None,
    dtype: options.DtypeOption = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="Tokens to generate.")] = 64,
    rounds: Annotated[int, typer.Option(min=1, help="Report the median of this many.")] = 1,
    pictures: Annotated[
        int, typer.Option(min=0, help="Time captioning this many pictures instead.")
    ] = 0,
    sequences: Annotated[
        int, typer.Option(min=0, help="Also time this many replies at once; 0 for none.")
    ] = 8,
    drafts: Annotated[
        bool,
        typer.Option("--drafts", help="Time drafts against none instead. A PDF is read."),
    ] = False,
    draft: Annotated[
        str, typer.Option(metavar="FILE", help="A draft head to time. It implies --drafts.")
    ] = "auto",
    alone: Annotated[bool, typer.Option("--alone", help="Run no other engine.")] = False,
    mlx_vlm_model: Annotated[
        str | None,
        typer.Option(help="The same model's safetensors, for mlx-vlm.", show_default="--model"),
    ] = None,
    mlx_vlm_python: Annotated[
        str, typer.Option(help="The Python that has mlx-vlm.", show_default="this one")
    ] = sys.executable,
    temperature: options.UnusedNumber = None,
    seed: options.UnusedCount = None,
    as_json: options.JsonOption = False,
) -> None:
    """Measure load, encode, prefill, decode, follow-up and peak memory."""
    workload = Workload(
        model, mmproj, dtype, picture, max_image_tokens, max_tokens, pictures, sequences
    )
    if drafts or draft not in ("auto", "off"):
        llama_cpp = Runtime("llama.cpp", "llama_cpp")
        with_rival = not alone and llama_cpp.is_installed()
        cases = run_draft_benchmark(workload, draft, rounds, llama_cpp if with_rival else None)
        return print(json.dumps(cases, indent=2)) if as_json else _print_drafts(cases)
    engines = [Runtime(OURS, "mlx_vischat", runs_on_mlx=select_kernels().name == "mlx")]
    rivals = [] if alone else [Runtime("llama.cpp", "llama_cpp")]
    if not alone and not pictures:
        if checkpoint := mlx_vlm_model or workload.checkpoint():
            rivals.append(Runtime("mlx-vlm", "mlx_vlm", mlx_vlm_python, checkpoint, True))
        else:
            note("mlx-vlm is left out: it reads no GGUF. Name a checkpoint with --mlx-vlm-model.")
    for rival in rivals:
        if rival.is_installed():
            engines.append(rival)
        else:
            note(f"{rival.name} is left out: it is not installed.")
    report = run_benchmark(workload, engines, rounds, note)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _print_table(report)
    counts = [figures.get("prompt_tokens", 0) for figures in report["engines"].values()]
    if max(counts) - min(counts) > _TOLERATED_TOKEN_GAP:
        note(f"warning: the engines' prompts differ in length ({counts}), so ratios mislead.")
    for failure in report["failed"].values():
        note(f"error: {failure}")
    raise typer.Exit(1 if report["failed"] else 0)


def _print_table(report: dict[str, Any]) -> None:
    engines, ratios = report["engines"], report["ratios"]
    table = Table("", title=report["model"], caption="A ratio above 1 favours mlx-vischat.")
    for name in engines:
        table.add_column(name, justify="right")
    for key, label in ({"prompt_tokens": "prompt tokens"} | MEASURES).items():
        if key in engines[OURS]:
            cells = (_cell(engines[n].get(key), ratios.get(n, {}).get(key)) for n in engines)
            table.add_row(label, *cells)
    table.caption = table.caption if ratios else None
    Console(markup=False, highlight=False).print(table)
    for name, figures in engines.items():
        print(f"{name}: {figures['ran_on']}")


def _print_drafts(cases: dict[str, dict[str, Any]]) -> None:
    table = Table("decode, tokens/s", "drafts off", "drafts on", "accepted", "same replies")
    for name, case in cases.items():
        accepted, same = f"{case['accepted']} of {case['drafted']}", case["same_replies"]
        speeds = _cell(case["off"], None), _cell(case["on"], case["ratio"])
        table.add_row(name, *speeds, accepted, "yes" if same else "no")
        if "rival" in case:
            speeds = _cell(case["rival"], None), _cell(case["on"], case["ratio_to_rival"])
            table.add_row("against llama.cpp", *speeds)
    Console(markup=False, highlight=False).print(table)


def _cell(value: float | None, ratio: float | None) -> str:
    if value is None:
        return "-" if ratio is None else f"its one ({ratio:.2f}x)"
    figure = str(value) if isinstance(value, int) else f"{value:.2f}"
    return figure if ratio is None else f"{figure} ({ratio:.2f}x)"
