"""`vischat read`: PDFs, scans and photographs of pages to Markdown, HTML or JSON."""

from __future__ import annotations

import os
import sys
from collections import Counter
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Literal, TextIO

import typer

from mlx_vischat.api.pair import Pair
from mlx_vischat.cli import options
from mlx_vischat.cli.output import Pace, note
from mlx_vischat.documents.document import Page
from mlx_vischat.documents.folder import (
    FileJob,
    ReadSettings,
    find_documents,
    output_paths,
    run_jobs,
)
from mlx_vischat.documents.page_reading import PageReading
from mlx_vischat.documents.recipes import DEFAULT_READER, recipe_for
from mlx_vischat.engine.engine import DEFAULT_SLOTS
from mlx_vischat.engine.params import SamplingParams
from mlx_vischat.errors import VischatError
from mlx_vischat.walk import fingerprint

_MOST_FLAGS_SHOWN = 20


def read(
    paths: Annotated[
        list[Path],
        typer.Argument(metavar="PATH...", help="PDFs, pictures and folders.", readable=False),
    ],
    *,
    output_dir: Annotated[
        Path | None,
        typer.Option(
            "--output-dir",
            "-o",
            help="The folder for the results and their figures.",
            show_default="standard output for one file, or else beside each file",
            file_okay=False,
        ),
    ] = None,
    form: Annotated[
        Literal["markdown", "html", "json"], typer.Option("--format", help="What to write.")
    ] = "markdown",
    pages: options.PagesOption = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace results that a person has edited.")
    ] = False,
    batch_size: Annotated[int, typer.Option(min=1, help="Pages read at once.")] = DEFAULT_SLOTS,
    model: options.ModelFlags,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="The most tokens for a page.", show_default="8192")
    ] = None,
    sampling: options.SamplingFlags,
    as_json: Annotated[bool, typer.Option("--json", help="The same as --format json.")] = False,
) -> None:
    """Read PDFs, scans and photographs of pages into Markdown, HTML or JSON.

    The default model is granite-docling. Run the same command again to resume.
    """
    form, found = "json" if as_json else form, find_documents(paths)
    for remark in found.notes:
        note(remark)
    summary = _Summary()
    for problem in found.problems.values():
        summary.fail(problem)
    if not found.files:
        raise typer.Exit(1)
    name = model.model or os.environ.get("VISCHAT_MODEL") or DEFAULT_READER
    pair = replace(model, model=name).load()
    params = sampling.params(pair.model, max_tokens)
    settings = ReadSettings(_model_key(pair, params), form, pages, overwrite)
    outputs: list[Path | TextIO] = [*output_paths(found.files, output_dir, form)]
    if output_dir is None and len(paths) == 1 and not paths[0].is_dir():
        outputs = [sys.stdout]
    jobs = []
    for file, output in zip(found.files, outputs, strict=True):
        try:
            job = FileJob(file.path, output, settings)
        except VischatError as error:
            summary.fail(str(error))
            continue
        if job.status == "read":
            jobs.append(job)
        else:
            summary.add(job)
    start = partial(PageReading, pair, recipe_for(pair), params=params)
    results, pace = run_jobs(pair.model.create_engine(batch_size), jobs, start), Pace("page")
    pace.start(sum(len(job.todo) for job in jobs))
    try:
        with closing(results), closing(pace):
            for job, result in results:
                if isinstance(result, Page):
                    pace.advance()
                elif result is None:
                    summary.add(job)
                else:
                    summary.fail(str(result))
    except KeyboardInterrupt:
        summary.print(pace)
        note("Stopped. Run the same command to do what is left.")
        raise typer.Exit(130) from None
    summary.print(pace)
    raise typer.Exit(int(summary.has_failures))


def _model_key(pair: Pair, params: SamplingParams) -> str:
    embedder = pair.require_embedder()
    files = fingerprint([*pair.model.file.paths, *embedder.file.paths])
    return f"{files} {pair.model.adapter_key} {embedder.count_tokens(2048, 2048)} {params}"


class _Summary:
    def __init__(self) -> None:
        self._files: Counter[str] = Counter()
        self._flagged: list[str] = []
        self._flagged_pages, self.has_failures = 0, False

    def fail(self, cause: str) -> None:
        self._files["failed"] += 1
        self.has_failures = True
        note(f"failed: {cause}")

    def add(self, job: FileJob) -> None:
        self._files[job.status] += 1
        self.has_failures |= job.has_failed_pages
        if job.status == "kept":
            note(f"kept: {job.output} has been edited. --overwrite replaces it.")
        elif job.status == "read" and isinstance(job.output, Path):
            print(job.output, flush=True)
        if job.status == "read":
            for number, flag in job.flags[:_MOST_FLAGS_SHOWN]:
                note(f"flagged: {job.source}, page {number}, {flag}")
        if numbers := dict.fromkeys(number for number, _ in job.flags):
            self._flagged.append(f"{job.source} --pages {','.join(map(str, numbers))}")
            self._flagged_pages += len(numbers)

    def print(self, pace: Pace) -> None:
        flagged = self._flagged_pages
        for line in self._flagged:
            note(f"to check: {line}")
        counts = ", ".join(f"{count:,} {status}" for status, count in self._files.items())
        pages = f" {flagged:,} page{'s' * (flagged > 1)} flagged." if flagged else ""
        note(f"Files: {counts or '0 read'}{pace.took}.{pages}")
