"""`vischat decide`: the same questions about each of many pictures and text files."""

from __future__ import annotations

import json
import sys
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from mlx_vischat.caption.walk import find_files
from mlx_vischat.cli import options
from mlx_vischat.cli.decide_report import REPORTS
from mlx_vischat.cli.output import note
from mlx_vischat.decision.request import Context, DecisionRequest, Picture
from mlx_vischat.decision.run import CONTEXTS_AT_ONCE, DecisionRun, Result
from mlx_vischat.decision.schema import Field, parse_schema
from mlx_vischat.engine.events import Failed, Scored
from mlx_vischat.engine.ordering import InOrder
from mlx_vischat.engine.requests import ScoreRequest
from mlx_vischat.errors import ContextOverflowError, ImageError, InvalidInputError
from mlx_vischat.media.decode import IMAGE_EXTENSIONS
from mlx_vischat.pair import Pair
from mlx_vischat.text.files import read_text_file

TEXT_EXTENSIONS = frozenset({".txt", ".md"})
_FILE_ERRORS = (ImageError, ContextOverflowError, InvalidInputError)


def decide(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="PATH...",
            help="Pictures, text files, and folders to search for pictures, .txt and .md files.",
            readable=False,
            show_default=False,
        ),
    ],
    schema: Annotated[
        Path | None, typer.Option(help="A JSON file with the fields to answer.")
    ] = None,
    question: Annotated[
        str | None, typer.Option(help="One question, in place of a schema.")
    ] = None,
    choices: Annotated[
        str | None,
        typer.Option(help="The question's answers, as A,B,C.", show_default="true or false"),
    ] = None,
    instructions: Annotated[
        str, typer.Option(help="Said to the model before the fields.", show_default=False)
    ] = "",
    only: Annotated[
        Literal["pictures", "text"] | None, typer.Option(help="Take one kind of file from folders.")
    ] = None,
    mode: Annotated[
        Literal["auto", "tree", "greedy"],
        typer.Option(help="tree scores every value; greedy follows the likeliest tokens."),
    ] = "auto",
    output_format: Annotated[
        Literal["table", "jsonl", "csv"] | None,
        typer.Option("--format", help="What to print.", show_default="table"),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="The same as --format jsonl.")] = False,
    model: options.ModelOption = None,
    mmproj: options.MmprojOption = None,
    max_image_tokens: options.MaxImageTokensOption = None,
    dtype: options.DtypeOption = None,
    context: options.ContextOption = None,
    chat_template: options.ChatTemplateOption = None,
    max_tokens: options.UnusedCount = None,
    temperature: options.UnusedNumber = None,
    seed: options.UnusedCount = None,
) -> None:
    """Answer fixed questions about pictures and text files, with probabilities."""
    if as_json and output_format not in (None, "jsonl"):
        raise typer.BadParameter(f"--json and --format {output_format} differ. Give only one.")
    request = DecisionRequest(_fields(schema, question, choices), (), instructions, mode)
    files, failures = _find(paths, only, schema)
    pair = options.load_pair(model, mmproj, max_image_tokens, dtype, context, chat_template)
    run = DecisionRun(pair.model, pair.embedder, request)
    report = REPORTS["jsonl" if as_json else output_format or "table"](request.fields, files)
    for path, outcome in _outcomes(pair, run, files):
        if isinstance(outcome, str):
            note(f"failed: {outcome}")
            failures += 1
        else:
            report.add(path, outcome)
            sys.stdout.flush()
    if failures:
        note(f"{failures:,} failed.")
        raise typer.Exit(1)


def _fields(schema: Path | None, question: str | None, choices: str | None) -> tuple[Field, ...]:
    if schema is not None and question is None and choices is None:
        return _read_schema(schema)
    if schema is not None or not (question and question.strip()):
        raise typer.BadParameter("Give either --schema FILE, or --question TEXT [--choices A,B,C].")
    spec: dict[str, Any] = {"type": "boolean"}
    if choices is not None:
        values = list(filter(None, map(str.strip, choices.split(","))))
        if len(values) < 2:
            raise typer.BadParameter("--choices needs at least two, with commas between: A,B,C.")
        spec = {"choices": values}
    try:
        return parse_schema({"answer": {**spec, "description": question}})
    except InvalidInputError as error:
        raise typer.BadParameter(str(error).replace("schema.answer.", "--", 1)) from None


def _read_schema(path: Path) -> tuple[Field, ...]:
    text = read_text_file(path)
    try:
        return parse_schema(json.loads(text, object_pairs_hook=_without_repeats))
    except InvalidInputError as error:
        raise InvalidInputError(f"{path}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"{path}: not JSON ({error}). Repair it.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise InvalidInputError(f"{name!r} is given {count} times. Keep one, or rename them.")
    return dict(pairs)


def _find(paths: Sequence[Path], only: str | None, schema: Path | None) -> tuple[list[Path], int]:
    """The files, and how many paths led nowhere."""
    kinds = {"pictures": {*IMAGE_EXTENSIONS}, "text": {*TEXT_EXTENSIONS}}
    extensions = kinds[only] if only else kinds["pictures"] | kinds["text"]
    found = find_files(paths, extensions, take_hidden=True)
    for path, reason in found.left_out.items():
        note(f"left out: {path}: {reason}.")
    for problem in found.problems.values():
        note(f"failed: {problem}")
    files = [file.path for file in found.files if not (schema and file.path == schema)]
    if not files:
        raise InvalidInputError(
            f"No {only or 'pictures or text'} found in {paths[0]}"
            f"{' and the other paths' if paths[1:] else ''}. Check the path."
        )
    return files, len(found.problems)


def _outcomes(
    pair: Pair, run: DecisionRun, files: Sequence[Path]
) -> Iterator[tuple[Path, Result | str]]:
    """Each file's result or error."""
    unread: deque[tuple[Path, str]] = deque()
    asked: deque[Path] = deque()

    def requests() -> Iterator[ScoreRequest]:
        for path in files:
            try:
                context = _context(path)
            except _FILE_ERRORS as error:
                unread.append((path, str(error)))
            else:
                asked.append(path)
                yield run.score_request(context)

    for event in InOrder.of(pair.model.create_engine(CONTEXTS_AT_ONCE).run(requests())):
        if isinstance(event, Scored):
            yield asked.popleft(), run.result(event)
        elif isinstance(event, Failed):
            if not isinstance(event.error, _FILE_ERRORS):
                raise event.error
            yield asked.popleft(), str(event.error)
    yield from unread


def _context(path: Path) -> Context:
    """A file that is named outright may have any extension, so its content has the last word."""
    suffix, content = path.suffix.lower(), None
    if suffix not in IMAGE_EXTENSIONS:
        try:
            content = read_text_file(path).strip()
        except InvalidInputError:
            if suffix in TEXT_EXTENSIONS:
                raise
    if content == "":
        raise InvalidInputError(f"{path}: the file is empty. Leave it out.")
    return Context(str(path), (content or Picture(str(path), path),))
