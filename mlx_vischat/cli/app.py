"""The entry point: the commands, and errors as one line and an exit code."""

from __future__ import annotations

import io
import sys
import warnings
from typing import Annotated

import typer

from mlx_vischat import __version__
from mlx_vischat.cli.ask import ask
from mlx_vischat.cli.bench import bench
from mlx_vischat.cli.caption import caption
from mlx_vischat.cli.chat import chat
from mlx_vischat.cli.decide import decide
from mlx_vischat.cli.doctor import doctor
from mlx_vischat.cli.inspect import inspect
from mlx_vischat.cli.locate import locate
from mlx_vischat.cli.models import models, pull, remove
from mlx_vischat.cli.options import with_groups
from mlx_vischat.cli.output import note, printable
from mlx_vischat.cli.read import read
from mlx_vischat.cli.serve import serve
from mlx_vischat.cli.transcribe import transcribe
from mlx_vischat.cli.tune import tune
from mlx_vischat.errors import VischatError

app = typer.Typer(
    rich_markup_mode=None,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    ask,
    chat,
    caption,
    tune,
    read,
    decide,
    locate,
    transcribe,
    serve,
    models,
    pull,
    remove,
    inspect,
    doctor,
    bench,
):
    # Without short_help, the list of commands cuts a summary off at the end of its line.
    app.command(short_help=(command.__doc__ or "").partition("\n")[0])(with_groups(command))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"mlx-vischat {__version__}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
    debug: Annotated[bool, typer.Option("--debug", help="Show tracebacks.")] = False,
) -> None:
    """Vision chat on MLX, straight from llama.cpp's GGUF decoder and mmproj files."""


def main(arguments: list[str] | None = None) -> None:
    given = sys.argv[1:] if arguments is None else arguments
    # --debug counts after the command's name too.
    options_end = given.index("--") if "--" in given else len(given)
    debug = "--debug" in given[:options_end]
    kept = [word for word in given[:options_end] if word != "--debug"] + given[options_end:]
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")
    elif isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding == "ascii":
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # the C locale
    if not debug:
        warnings.formatwarning = lambda message, *_, **__: f"warning: {printable(str(message))}\n"
    try:
        app(kept, prog_name="vischat")
    except Exception as error:
        if debug:
            raise
        if isinstance(error, VischatError | OSError):
            note(f"error: {error}")
        else:
            note(f"error: {type(error).__name__}: {error}. Run with --debug for the traceback.")
        sys.exit(1)
