"""`vischat transcribe`: the words of a recording or a clip, as text or subtitles."""

from __future__ import annotations

import json
import sys
from dataclasses import asdict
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
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="The longest text of a piece.", show_default="1024")
    ] = None,
    sampling: options.SamplingFlags,
    as_json: options.JsonOption = False,
) -> None:
    """Write down what is said in a recording or a clip of any length."""
    if as_json and output_format == "srt":
        raise typer.BadParameter("--json and --format srt differ. Give only one.")
    sound = load_audio(options.named_source(file), start, end)
    pair, number = model.load(), 0
    params = sampling.params(pair.model, max_tokens)
    for number, piece in enumerate(pair.transcribe(sound, language, system, params), 1):
        text = json.dumps(asdict(piece)) if as_json else piece.text
        text = subtitle(number, piece) if output_format == "srt" else f"{text}\n"
        print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)
        if piece.is_cut_off:
            note(
                f"warning: the text of {piece.start:.0f} to {piece.end:.0f} s hit the token limit."
            )
    if not number:
        note(f"{sound.name}: no speech was heard.")
