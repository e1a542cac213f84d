"""`vischat transcribe`: the words of a recording or a clip, as text or subtitles."""

from __future__ import annotations

import sys
from typing import Annotated, Literal

import typer

from mlx_vischat.api.transcription import subtitle
from mlx_vischat.cli import options
from mlx_vischat.cli.output import note, printable
from mlx_vischat.media.sound import load_audio


def transcribe(
    file: Annotated[
        str,
        typer.Argument(help="A recording or a clip; - is standard input.", show_default=False),
    ],
    *,
    output_format: Annotated[
        Literal["text", "srt"], typer.Option("--format", help="What to print.")
    ] = "text",
    language: Annotated[
        str, typer.Option(metavar="NAME", help="The speech's language.", show_default=False)
    ] = "",
    system: Annotated[
        str, typer.Option(metavar="TEXT", help="Names and terms that occur.", show_default=False)
    ] = "",
    start: options.StartOption = None,
    end: options.EndOption = None,
    model: options.ModelFlags,
) -> None:
    """Write down what is said in a recording or a clip of any length."""
    sound = load_audio(options.named_source(file), start, end)
    number = 0
    for number, piece in enumerate(model.load().transcribe(sound, language, system), 1):
        text = subtitle(number, piece) if output_format == "srt" else f"{piece.text}\n"
        print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)
        if piece.is_cut_off:
            note(
                f"warning: the text of {piece.start:.0f} to {piece.end:.0f} s hit the token limit."
            )
    if not number:
        note(f"{sound.name}: no speech was heard.")
