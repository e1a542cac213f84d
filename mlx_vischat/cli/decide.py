"""`vischat decide`: the same questions about each of many pictures and text files."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from mlx_vischat.api.pair import Pair
from mlx_vischat.cli import options
from mlx_vischat.cli.decide_report import REPORTS
from mlx_vischat.cli.output import note
from mlx_vischat.decision.request import (
    Context,
    DecisionRequest,
    Mode,
    parse_schema,
)
from mlx_vischat.decision.run import CONTEXTS_AT_ONCE, DecisionRun, Result
from mlx_vischat.decision.schema import Field
from mlx_vischat.engine.events import Failed, Scored
from mlx_vischat.engine.requests import Attachment, ScoreRequest
from mlx_vischat.errors import ContextOverflowError, ImageError, InvalidInputError
from mlx_vischat.media.files import (
    INCLUDABLE,
    MediaFile,
    included_extensions,
)
from mlx_vischat.media.image.formats import IMAGE_EXTENSIONS
from mlx_vischat.media.open import MediaOptions, open_media
from mlx_vischat.text.files import read_text_file
from mlx_vischat.walk import Neighbours, find_files, is_sidecar

TEXT_EXTENSIONS = frozenset({".txt", ".md"})
_ON_REQUEST = frozenset().union(*INCLUDABLE.values())
_FILE_ERRORS = (ImageError, ContextOverflowError, InvalidInputError)


def decide(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="PATH...",
            help="Pictures, clips, documents, text files, or folders to search for pictures, "
            ".txt and .md files.",
            readable=False,
            show_default=False,
        ),
    ],
    *,
    schema: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A JSON file with the fields to answer.")
    ] = None,
    question: Annotated[
        str | None, typer.Option(metavar="TEXT", help="One question, in place of a schema.")
    ] = None,
    choices: Annotated[
        str | None,
        typer.Option(metavar="A,B,C", help="The question's answers.", show_default="true or false"),
    ] = None,
    catch_all: Annotated[
        str | None,
        typer.Option(
            metavar="CHOICE",
            help='The one of --choices that means "none of the others".',
            show_default="English ones, such as other",
        ),
    ] = None,
    instructions: Annotated[
        str,
        typer.Option(
            metavar="TEXT", help="Said to the model before each file.", show_default=False
        ),
    ] = "",
    only: Annotated[
        Literal["pictures", "text"] | None, typer.Option(help="Take one kind of file from folders.")
    ] = None,
    mode: Annotated[
        Mode,
        typer.Option(help="tree scores every value; greedy follows the likeliest tokens."),
    ] = "auto",
    output_format: Annotated[
        Literal["table", "jsonl", "csv"] | None,
        typer.Option("--format", help="What to print.", show_default="table"),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="The same as --format jsonl.")] = False,
    include: options.IncludeOption = "",
    media: options.MediaFlags,
    model: options.ModelFlags,
    max_tokens: options.UnusedCount = None,
    temperature: options.UnusedNumber = None,
    seed: options.UnusedCount = None,
) -> None:
    """Answer fixed questions about pictures, clips, documents and text, with probabilities."""
    if as_json and output_format not in (None, "jsonl"):
        raise typer.BadParameter(f"--json and --format {output_format} differ. Give only one.")
    request = DecisionRequest(_fields(schema, question, choices, catch_all), (), instructions, mode)
    files, failures = _find(paths, only, included_extensions(include), schema)
    pair = model.load()
    run = DecisionRun(pair.model, pair.media_embedder, request)
    report = REPORTS["jsonl" if as_json else output_format or "table"](request.fields, files)
    for path, outcome in _outcomes(pair, run, files, media):
        if isinstance(outcome, str):
            note(f"failed: {outcome}")
            failures += 1
        else:
            report.add(path, outcome)
            sys.stdout.flush()
    if failures:
        note(f"{failures:,} failed.")
        raise typer.Exit(1)


def _fields(
    schema: Path | None, question: str | None, choices: str | None, catch_all: str | None
) -> tuple[Field, ...]:
    if schema is not None and (question, choices, catch_all) == (None, None, None):
        given = options.read_schema(schema)
        try:
            return parse_schema(given)
        except InvalidInputError as error:
            raise InvalidInputError(f"{schema}: {error}") from None
    if schema is not None or not (question and question.strip()):
        raise typer.BadParameter("Give either --schema FILE, or --question TEXT [--choices A,B,C].")
    spec: dict[str, Any] = {"type": "boolean"}
    if choices is not None:
        values = list(filter(None, map(str.strip, choices.split(","))))
        if len(values) < 2:
            raise typer.BadParameter("--choices needs at least two, with commas between: A,B,C.")
        spec = {"choices": values}
    try:
        return parse_schema({"answer": {**spec, "description": question, "catch_all": catch_all}})
    except InvalidInputError as error:
        raise typer.BadParameter(
            str(error)
            .replace("schema.answer.catch_all", "--catch-all")
            .replace("schema.answer.", "--", 1)
        ) from None


def _find(
    paths: Sequence[Path], only: str | None, included: frozenset[str], schema: Path | None
) -> tuple[list[Path], int]:
    """The files, and how many paths led nowhere."""
    kinds = {"pictures": {*IMAGE_EXTENSIONS}, "text": {*TEXT_EXTENSIONS}}
    wanted = included | (kinds[only] if only else kinds["pictures"] | kinds["text"])
    found = find_files(paths, wanted | _ON_REQUEST, take_hidden=True)
    named = set(paths)

    def is_wanted(path: Path) -> bool:
        return path in named or path.suffix.lower() not in _ON_REQUEST - included

    for remark in found.notes:
        note(remark)
    passed_over = [file.path.suffix.lower() for file in found.files if not is_wanted(file.path)]
    for kind, noun in (("video", "clip"), ("pdf", "PDF"), ("audio", "recording")):
        if count := sum(map(passed_over.count, INCLUDABLE[kind])):
            note(f"left out: {count:,} {noun}{'s' * (count > 1)}. Add --include {kind}.")
    problems = [problem for path, problem in found.problems.items() if is_wanted(path)]
    for problem in problems:
        note(f"failed: {problem}")
    chosen = [file for file in found.files if is_wanted(file.path) and file.path != schema]
    if only != "text" and any(file.path.suffix.lower() not in TEXT_EXTENSIONS for file in chosen):
        neighbours, count = Neighbours(), len(chosen)
        chosen = [file for file in chosen if not is_sidecar(file, neighbours)]
        if count := count - len(chosen):
            note(f"left out: {count:,} caption{'s' * (count > 1)}. --only text takes them.")
    files = [file.path for file in chosen]
    if not files:
        raise InvalidInputError(
            f"No {only or 'pictures or text'} found in {paths[0]}"
            f"{' and the other paths' if paths[1:] else ''}. Check the path."
        )
    return files, len(problems)


def _outcomes(
    pair: Pair, run: DecisionRun, files: Sequence[Path], selection: MediaOptions
) -> Iterator[tuple[Path, Result | str]]:
    """Each file's result or error."""

    def request(path: Path) -> ScoreRequest:
        return run.score_request(Context(str(path), (_content(path, selection),)))

    for path, event in pair.model.create_engine(CONTEXTS_AT_ONCE).map(request, files):
        if isinstance(event, Scored):
            yield path, run.result(event)
        elif isinstance(event, Failed):
            if not isinstance(event.error, _FILE_ERRORS):
                raise event.error
            yield path, str(event.error)


def _content(path: Path, selection: MediaOptions) -> str | Attachment:
    """A file that is named outright may have any extension, so its content decides."""
    suffix = path.suffix.lower()
    if suffix in TEXT_EXTENSIONS:
        return _text(path)
    media = open_media(path, selection)
    if isinstance(media, MediaFile) and suffix not in IMAGE_EXTENSIONS | _ON_REQUEST:
        with suppress(InvalidInputError):
            return _text(path)
    return Attachment(media, str(path))


def _text(path: Path) -> str:
    if text := read_text_file(path).strip():
        return text
    raise InvalidInputError(f"{path}: the file is empty. Leave it out.")
