"""The options that several commands share.

Options that go together are the fields of a dataclass, which a command takes as one parameter.
"""

from __future__ import annotations

import inspect
import json
import math
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal, get_type_hints

from typer import BadParameter, Option

from mlx_vischat.api.loading import load
from mlx_vischat.api.model import Model
from mlx_vischat.api.pair import Pair
from mlx_vischat.decision.request import refuse_repeats
from mlx_vischat.engine.params import SamplingParams
from mlx_vischat.errors import InvalidInputError
from mlx_vischat.media.files import MediaFile, included_extensions
from mlx_vischat.media.image.decode import load_image_rgb
from mlx_vischat.media.open import Media, MediaOptions, open_media
from mlx_vischat.media.pages import page_ranges
from mlx_vischat.text.files import read_text_file


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Give Typer each dataclass parameter as its fields, and give the command the instance."""
    groups = {}
    flat: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command, eval_str=True).parameters.items():
        if is_dataclass(group := parameter.annotation) and isinstance(group, type):
            hints = get_type_hints(group, include_extras=True)  # A subclass may be elsewhere.
            members = {
                key: member.replace(annotation=hints[key])
                for key, member in inspect.signature(group).parameters.items()
            }
            groups[name] = group, list(members)
            flat += members.values()
        else:
            flat.append(parameter)

    @wraps(command)
    def run(**given: Any) -> None:
        try:
            built = {
                name: group(*map(given.pop, members)) for name, (group, members) in groups.items()
            }
        except InvalidInputError as error:  # A value out of range is wrong usage, not a failure.
            raise BadParameter(str(error)) from None
        command(**given, **built)

    keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in flat]
    run.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return run


def _checked_by(check: Callable[[str], object]) -> Callable[[str], str]:
    def checked(value: str) -> str:
        try:
            check(value)
        except InvalidInputError as error:
            raise BadParameter(str(error)) from None
        return value

    return checked


ModelOption = Annotated[
    str | None,
    Option(
        "--model",
        "-m",
        help="An alias from `vischat models`, a decoder file, a folder, or org/repo:Q4_K_M.",
        show_default="VISCHAT_MODEL, or else SmolVLM2-500M",
    ),
]
MmprojOption = Annotated[
    str | None, Option(help="The mmproj, if it is not the one beside the model.")
]
MaxImageTokensOption = Annotated[
    int | None, Option(min=1, help="The most rows for a picture; fewer are faster.")
]
DtypeOption = Annotated[
    Literal["half", "float16", "bfloat16", "float32"] | None,
    Option(help="Precision.", show_default="half on Metal"),
]
KVBitsOption = Annotated[
    int | None, Option(min=8, max=8, metavar="8", help="Hold the KV cache in 8 bits, on a Mac.")
]
MaxTokensOption = Annotated[
    int | None,
    Option(min=1, help="The longest reply, in tokens.", show_default="512, after any reasoning"),
]
TemperatureOption = Annotated[
    float | None,
    Option(
        min=0,
        help="0 always takes the likeliest token.",
        show_default="the model's in chat, serve and with --thinking; otherwise 0",
    ),
]
SeedOption = Annotated[int | None, Option(help="Makes sampling repeatable.")]
SystemOption = Annotated[str, Option(help="A system prompt.", show_default=False)]
ThinkingOption = Annotated[bool, Option("--thinking", help="Let the model reason first.")]
JsonOption = Annotated[bool, Option("--json", help="Print the result as JSON.")]
PagesOption = Annotated[
    str | None,
    Option(
        callback=_checked_by(page_ranges),
        help="Pages of a PDF or a TIFF, such as 1-3,7.",
        show_default="all",
    ),
]
IncludeOption = Annotated[
    str,
    Option(
        callback=_checked_by(included_extensions),
        show_default=False,
        metavar="KINDS",
        help="Also take these from folders: video, pdf, audio, or several: video,pdf.",
    ),
]
# Every command takes the basic options, so that a script can give them all the same ones.
UnusedCount = Annotated[int | None, Option(help="No effect on this command.")]
UnusedNumber = Annotated[float | None, Option(help="No effect on this command.")]


@dataclass(frozen=True)
class ModelFlags:
    model: ModelOption = None
    mmproj: MmprojOption = None
    min_image_tokens: Annotated[
        int | None, Option(min=1, help="The fewest rows for a picture; a small one is enlarged.")
    ] = None
    max_image_tokens: MaxImageTokensOption = None
    dtype: DtypeOption = None
    context: Annotated[
        int | None, Option(min=1, help="Context length.", show_default="the model's")
    ] = None
    chat_template: Annotated[
        Path | None, Option(metavar="FILE", help="A Jinja template to use in place of the model's.")
    ] = None
    lora: Annotated[
        list[Path] | None, Option(metavar="FILE", help="A GGUF adapter. May be repeated.")
    ] = None
    lora_scaled: Annotated[
        list[str] | None, Option(metavar="FILE:SCALE", help="An adapter at another strength.")
    ] = None
    draft: Annotated[
        str, Option(metavar="auto|off|FILE", help="Verify guessed tokens, to decode faster.")
    ] = "auto"
    kv_bits: KVBitsOption = None

    def adapters(self) -> list[tuple[Path, float]]:
        return [(path, 1.0) for path in self.lora or ()] + [*map(_scaled, self.lora_scaled or ())]

    def __post_init__(self) -> None:
        self.adapters()
        if (self.min_image_tokens or 0) > (self.max_image_tokens or math.inf):
            raise InvalidInputError("--min-image-tokens is above --max-image-tokens. Lower it.")

    def load(self) -> Pair:
        return load(
            self.model,
            self.mmproj,
            dtype=self.dtype,
            min_image_tokens=self.min_image_tokens,
            max_image_tokens=self.max_image_tokens,
            context_length=self.context,
            chat_template=read_text_file(self.chat_template) if self.chat_template else None,
            lora=self.adapters(),
            draft=self.draft,
            kv_bits=self.kv_bits,
        )


def _scaled(text: str) -> tuple[Path, float]:
    path, _, scale = text.rpartition(":")
    with suppress(ValueError):
        if path and math.isfinite(float(scale)):
            return Path(path), float(scale)
    raise InvalidInputError(f"--lora-scaled is {text!r}. Give FILE:SCALE, such as style.gguf:0.5.")


def _filter(text: str, **bounds: Any) -> Any:
    return Option(help=text, show_default="the model's, when sampling", **bounds)


@dataclass(frozen=True)
class SamplingFlags:
    """Each field is named after one of SamplingParams."""

    temperature: TemperatureOption = None
    top_k: Annotated[int | None, _filter("Keep this many tokens; 0 keeps all.", min=0)] = None
    top_p: Annotated[float | None, _filter("Keep this much probability.", min=0, max=1)] = None
    min_p: Annotated[
        float | None, _filter("Drop tokens below this share of the best.", min=0, max=1)
    ] = None
    repetition_penalty: Annotated[
        float | None, _filter("Above 1, recent tokens are less likely.")
    ] = None
    seed: SeedOption = None
    stop: Annotated[
        list[str] | None, Option(help="End the reply at this text. May be repeated.")
    ] = None

    def __post_init__(self) -> None:
        self.params()

    def params(
        self, model: Model | None = None, max_tokens: int | None = None, **mode: bool
    ) -> SamplingParams:
        """A model fills in the options that were left out, by `mode` as in `sampling_params`."""
        given = {name: value for name, value in asdict(self).items() if value is not None}
        if model is None:
            return SamplingParams(**given, max_tokens=max_tokens)
        return model.sampling_params(**given, **mode, max_tokens=max_tokens)


def _frames(text: str, **bounds: Any) -> Any:
    return Option(help=text, show_default="as the model was trained", **bounds)


def _time(text: str) -> float:
    """Seconds, or a time as a player shows it: 90, 1:30 or 0:01:30.5."""
    if not re.fullmatch(r"(\d+:){0,2}(\d+\.?\d*|\.\d+)", text):
        raise BadParameter("Give seconds, or a time such as 1:30.")
    return sum(float(part) * 60**place for place, part in enumerate(reversed(text.split(":"))))


def _time_option(text: str) -> Any:
    return Option(
        parser=_time, metavar="TIME", help=f"Where to {text} a clip or a recording: 90 or 1:30."
    )


StartOption = Annotated[float | None, _time_option("start")]
EndOption = Annotated[float | None, _time_option("end")]


def named_source(name: str | os.PathLike[str]) -> MediaFile | str | os.PathLike[str]:
    return MediaFile("Standard input", sys.stdin.buffer.read()) if name == "-" else name


@dataclass(frozen=True)
class MediaFlags(MediaOptions):
    fps: Annotated[float | None, _frames("Frames to take from each second of a clip.")] = None
    max_frames: Annotated[
        int | None, _frames("The most frames to take, spread over the clip.", min=1)
    ] = None
    pages: PagesOption = None
    start: StartOption = None
    end: EndOption = None
    no_sound: Annotated[bool, Option("--no-sound", help="Leave out the sound of clips.")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fps is not None and not 0 < self.fps < math.inf:
            raise InvalidInputError(f"--fps is {self.fps}. Give a number above 0.")

    def open(self, name: str | os.PathLike[str], as_clip: bool = False) -> Media:
        """Open a file that the user named, and decode it if it is a picture. "-" is stdin."""
        media = open_media(named_source(name), self, as_clip=as_clip)
        return load_image_rgb(media) if isinstance(media, MediaFile) else media


def read_schema(path: Path) -> Any:
    text = read_text_file(path)
    try:
        return json.loads(text, object_pairs_hook=refuse_repeats)
    except InvalidInputError as error:
        raise InvalidInputError(f"{path}: {error}") from None
    except (ValueError, RecursionError) as error:
        line = f", line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        cause = getattr(error, "msg", error)
        raise InvalidInputError(f"{path}{line}: not JSON ({cause}). Repair it.") from None
