"""The options that several commands share."""

from __future__ import annotations

from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from mlx_vischat.api.loading import load
from mlx_vischat.api.model import Model
from mlx_vischat.api.pair import Pair
from mlx_vischat.engine.params import SamplingParams
from mlx_vischat.errors import InvalidInputError
from mlx_vischat.text.files import read_text_file

_MODEL, _SAMPLING = "Model", "Sampling"


def _sampling(text: str, **more: Any) -> Any:
    return typer.Option(help=text, rich_help_panel=_SAMPLING, **more)


ModelOption = Annotated[
    str | None,
    typer.Option(
        "--model",
        "-m",
        help="An alias from `vischat models`, a decoder file, a folder, or org/repo:Q4_K_M.",
        show_default="VISCHAT_MODEL, or else SmolVLM2-500M",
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
ChatTemplateOption = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="A Jinja template to use in place of the model's.",
        rich_help_panel=_MODEL,
    ),
]
MaxTokensOption = Annotated[
    int, typer.Option(min=1, help="The longest reply, in tokens.", rich_help_panel=_SAMPLING)
]
TemperatureOption = Annotated[
    float,
    typer.Option(min=0, help="0 always takes the likeliest token.", rich_help_panel=_SAMPLING),
]
_FILES_OWN = "the model's, when sampling"
TopKOption = Annotated[
    int | None, _sampling("Keep this many tokens; 0 keeps all.", min=0, show_default=_FILES_OWN)
]
TopPOption = Annotated[
    float | None, _sampling("Keep this much probability.", min=0, max=1, show_default=_FILES_OWN)
]
MinPOption = Annotated[
    float | None,
    _sampling("Drop tokens below this share of the best.", min=0, max=1, show_default=_FILES_OWN),
]
RepetitionPenaltyOption = Annotated[
    float | None, _sampling("Above 1, recent tokens are less likely.", show_default=_FILES_OWN)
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


class Sampling:
    """The sampling options of a command. A value out of range is wrong usage, not a failure."""

    def __init__(
        self,
        temperature: float,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        stop: list[str] | None = None,
        max_tokens: int | None = None,
    ) -> None:
        values = (temperature, top_k, top_p, min_p, repetition_penalty, seed, stop, max_tokens)
        pairs = zip(fields(SamplingParams), values, strict=False)
        self._given: dict[str, Any] = {f.name: value for f, value in pairs if value is not None}
        try:
            self.params = SamplingParams(**self._given)
        except InvalidInputError as error:
            raise typer.BadParameter(str(error)) from None

    def for_model(self, model: Model) -> SamplingParams:
        """With what the model's file suggests for the options that were left out."""
        return model.sampling_params(**self._given)


def load_pair(
    model: str | Path | None,
    mmproj: str | Path | None,
    max_image_tokens: int | None,
    dtype: str | None,
    context: int | None,
    chat_template: Path | None,
) -> Pair:
    return load(
        model,
        mmproj,
        dtype=dtype,
        max_image_tokens=max_image_tokens,
        context_length=context,
        chat_template=None if chat_template is None else read_text_file(chat_template),
    )
