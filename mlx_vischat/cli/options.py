"""The options that several commands share."""

from __future__ import annotations

from typing import Annotated, Literal

import typer

from mlx_vischat.errors import InvalidInputError
from mlx_vischat.hub.resolve import DEFAULT_MODEL
from mlx_vischat.runtime.sampling import SamplingParams

_MODEL, _SAMPLING = "Model", "Sampling"

ModelOption = Annotated[
    str | None,
    typer.Option(
        "--model",
        "-m",
        help="A decoder file, a folder, or a hub name such as org/repo:Q4_K_M.",
        show_default=DEFAULT_MODEL,
        rich_help_panel=_MODEL,
    ),
]
MmprojOption = Annotated[
    str | None,
    typer.Option(help="The mmproj, if it is not the one beside the model.", rich_help_panel=_MODEL),
]
MaxImageTokensOption = Annotated[
    int | None,
    typer.Option(min=1, help="Rows for each picture; fewer are faster.", rich_help_panel=_MODEL),
]
DtypeOption = Annotated[
    Literal["half", "float16", "bfloat16", "float32"] | None,
    typer.Option(help="Precision.", show_default="half on Metal", rich_help_panel=_MODEL),
]
ContextOption = Annotated[
    int | None,
    typer.Option(min=1, help="Context length.", show_default="the model's", rich_help_panel=_MODEL),
]
MaxTokensOption = Annotated[
    int, typer.Option(min=1, help="The longest reply, in tokens.", rich_help_panel=_SAMPLING)
]
TemperatureOption = Annotated[
    float,
    typer.Option(min=0, help="0 always takes the likeliest token.", rich_help_panel=_SAMPLING),
]
TopKOption = Annotated[
    int, typer.Option(min=0, help="Keep this many tokens; 0 keeps all.", rich_help_panel=_SAMPLING)
]
TopPOption = Annotated[
    float, typer.Option(min=0, max=1, help="Keep this much probability.", rich_help_panel=_SAMPLING)
]
MinPOption = Annotated[
    float,
    typer.Option(
        min=0, max=1, help="Drop tokens below this share of the best.", rich_help_panel=_SAMPLING
    ),
]
RepetitionPenaltyOption = Annotated[
    float, typer.Option(help="Above 1, recent tokens are less likely.", rich_help_panel=_SAMPLING)
]
SeedOption = Annotated[
    int | None, typer.Option(help="Makes sampling repeatable.", rich_help_panel=_SAMPLING)
]
StopOption = Annotated[
    list[str] | None,
    typer.Option(help="End the reply at this text. May be repeated.", rich_help_panel=_SAMPLING),
]
SystemOption = Annotated[str, typer.Option(help="A system prompt.", show_default=False)]
ThinkingOption = Annotated[
    bool, typer.Option("--thinking", help="Let the model reason before it answers.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
# Every command takes the shared options, so that a script can give them all the same ones.
_NO_EFFECT = "No effect on this command."
UnusedCount = Annotated[int | None, typer.Option(help=_NO_EFFECT, rich_help_panel=_SAMPLING)]
UnusedNumber = Annotated[float | None, typer.Option(help=_NO_EFFECT, rich_help_panel=_SAMPLING)]


def sampling_params(
    temperature: float,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    repetition_penalty: float = 1.0,
    seed: int | None = None,
    stop: list[str] | None = None,
    max_tokens: int | None = None,
) -> SamplingParams:
    """A value out of range is wrong usage here, not a failure."""
    try:
        return SamplingParams(
            temperature, top_k, top_p, min_p, repetition_penalty, seed, stop or (), max_tokens
        )
    except InvalidInputError as error:
        raise typer.BadParameter(str(error)) from None
