"""`vischat ask`: one question about some pictures, clips or documents."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import PurePath
from typing import Annotated

import typer

from mlx_vischat.api.chat import DEFAULT_MAX_TOKENS
from mlx_vischat.api.pair import DEFAULT_QUESTION
from mlx_vischat.api.reply import Reply
from mlx_vischat.cli import options
from mlx_vischat.cli.media_options import FpsOption, MaxFramesOption, PagesOption, open_named
from mlx_vischat.cli.output import print_reply
from mlx_vischat.media.files import PDF_EXTENSIONS, VIDEO_EXTENSIONS
from mlx_vischat.media.image.formats import IMAGE_EXTENSIONS
from mlx_vischat.media.open import Media, MediaOptions
from mlx_vischat.media.pages import Pages
from mlx_vischat.media.video.clip import VisionVideo

_EXTENSIONS = IMAGE_EXTENSIONS | VIDEO_EXTENSIONS | PDF_EXTENSIONS


def ask(
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="[DECODER.gguf MMPROJ.gguf] FILE... [QUESTION]",
            help="A FILE is a picture, a clip, a PDF or a TIFF; - is standard input.",
            show_default=False,
        ),
    ],
    model: options.ModelOption = None,
    mmproj: options.MmprojOption = None,
    max_image_tokens: options.MaxImageTokensOption = None,
    dtype: options.DtypeOption = None,
    context: options.ContextOption = None,
    chat_template: options.ChatTemplateOption = None,
    max_tokens: options.MaxTokensOption = DEFAULT_MAX_TOKENS,
    temperature: options.TemperatureOption = 0.0,
    top_k: options.TopKOption = None,
    top_p: options.TopPOption = None,
    min_p: options.MinPOption = None,
    repetition_penalty: options.RepetitionPenaltyOption = None,
    seed: options.SeedOption = None,
    stop: options.StopOption = None,
    system: options.SystemOption = "",
    thinking: options.ThinkingOption = False,
    fps: FpsOption = None,
    max_frames: MaxFramesOption = None,
    pages: PagesOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Answer one question about some pictures, clips or documents, or describe them."""
    words = list(inputs)
    model = _take_model_file(words, model, "--model")
    mmproj = _take_model_file(words, mmproj, "--mmproj")
    if not words:
        raise typer.BadParameter("Give at least one file or a question.")
    question = None if _names_file(words[-1], len(words) == 1) else words.pop()
    sampling = options.Sampling(temperature, top_k, top_p, min_p, repetition_penalty, seed, stop)
    # Files first: a mistyped name should not wait for a download.
    media = [open_named(word, MediaOptions(fps, max_frames, pages)) for word in words]
    pair = options.load_pair(model, mmproj, max_image_tokens, dtype, context, chat_template)
    params = replace(sampling.for_model(pair.model), max_tokens=max_tokens)
    question = _default_question(media) if question is None else question
    request = pair._question(media, question, params, system, thinking)
    print_reply(Reply.start(pair.model.create_engine(), request), as_json)


def _default_question(media: list[Media]) -> str:
    for kind, noun in ((VisionVideo, "video"), (Pages, "document")):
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
