"""`vischat ask`: one question about some pictures, clips or documents."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import PurePath
from typing import Annotated

import typer

from mlx_vischat.api.pair import DEFAULT_QUESTION
from mlx_vischat.cli import options
from mlx_vischat.cli.output import print_reply
from mlx_vischat.media.files import PDF_EXTENSIONS, SOUND_EXTENSIONS, VIDEO_EXTENSIONS
from mlx_vischat.media.image.formats import IMAGE_EXTENSIONS
from mlx_vischat.media.open import Media
from mlx_vischat.media.pages import Pages
from mlx_vischat.media.sound import Audio
from mlx_vischat.media.video.clip import VisionVideo

_EXTENSIONS = IMAGE_EXTENSIONS | VIDEO_EXTENSIONS | PDF_EXTENSIONS | SOUND_EXTENSIONS


def ask(
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="[DECODER.gguf MMPROJ.gguf] FILE... [QUESTION]",
            help="A FILE is a picture, a clip, a recording, a PDF or a TIFF; - is standard input.",
            show_default=False,
        ),
    ],
    *,
    model: options.ModelFlags,
    max_tokens: options.MaxTokensOption = None,
    sampling: options.SamplingFlags,
    system: options.SystemOption = "",
    thinking: options.ThinkingOption = False,
    media: options.MediaFlags,
    as_json: options.JsonOption = False,
) -> None:
    """Answer one question about some pictures, clips, sounds or documents, or describe them."""
    words = list(inputs)
    decoder = _take_model_file(words, model.model, "--model")
    model = replace(model, model=decoder, mmproj=_take_model_file(words, model.mmproj, "--mmproj"))
    if not words:
        raise typer.BadParameter("Give at least one file or a question.")
    question = None if _names_file(words[-1], len(words) == 1) else words.pop()
    # Files first: a mistyped name should not wait for a download.
    files = list(map(media.open, words))
    pair = model.load()
    params = sampling.params(pair.model, max_tokens, thinking=thinking)
    question = _default_question(files) if question is None else question
    print_reply(pair.stream(files, question, params, system=system, thinking=thinking), as_json)


def _default_question(media: list[Media]) -> str:
    for kind, noun in ((VisionVideo, "video"), (Pages, "document"), (Audio, "recording")):
        if all(isinstance(one, kind) for one in media):
            return f"Describe this {noun}."
    return DEFAULT_QUESTION


def _take_model_file(words: list[str], given: str | None, option: str) -> str | None:
    if not words or not words[0].lower().endswith(".gguf"):
        return given
    if given is not None:
        raise typer.BadParameter(f"Both {words[0]} and {option} name that file. Give only one.")
    return words.pop(0)


def _names_file(word: str, is_alone: bool) -> bool:
    """A mistyped file name must be reported as missing, not answered as a question."""
    if word == "-" or os.path.isfile(word):  # noqa: PTH113 - Path's raises on a long question.
        return True
    is_one_word = len(word.split()) == 1
    if PurePath(word).suffix.lower() in _EXTENSIONS:
        return is_one_word or is_alone or word.startswith(("/", "./", "../", "~/"))
    return is_alone and is_one_word and ("/" in word or bool(PurePath(word).suffix[1:]))
