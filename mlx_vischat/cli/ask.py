"""`vischat ask`: one question about some pictures."""

from __future__ import annotations

import os
import sys
from pathlib import PurePath
from typing import Annotated

import typer

from mlx_vischat.cli import options
from mlx_vischat.cli.output import print_reply
from mlx_vischat.media.decode import IMAGE_EXTENSIONS, load_image_rgb
from mlx_vischat.pair import DEFAULT_QUESTION
from mlx_vischat.runtime.chat import DEFAULT_MAX_TOKENS


def ask(
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="[DECODER.gguf MMPROJ.gguf] IMAGE... [QUESTION]",
            help="An IMAGE of - is read from standard input.",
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
    as_json: options.JsonOption = False,
) -> None:
    """Answer one question about some pictures, or describe them."""
    words = list(inputs)
    model = _take_model_file(words, model, "--model")
    mmproj = _take_model_file(words, mmproj, "--mmproj")
    if not words:
        raise typer.BadParameter("Give at least one picture or a question.")
    question = DEFAULT_QUESTION if _names_picture(words[-1], len(words) == 1) else words.pop()
    sampling = options.Sampling(temperature, top_k, top_p, min_p, repetition_penalty, seed, stop)
    # Pictures first: a mistyped name should not wait for a download.
    pictures = [load_image_rgb(sys.stdin.buffer.read() if w == "-" else w) for w in words]
    pair = options.load_pair(model, mmproj, max_image_tokens, dtype, context, chat_template)
    conversation = pair.create_chat(system, max_tokens, thinking=thinking)
    for picture in pictures:
        pair.require_embedder()
        conversation.add_user_image(picture)
    conversation.add_user(question)
    print_reply(conversation.respond(sampling.for_model(pair.model)), as_json)


def _take_model_file(words: list[str], given: str | None, option: str) -> str | None:
    if not words or not words[0].lower().endswith(".gguf"):
        return given
    if given is not None:
        raise typer.BadParameter(f"Both {words[0]} and {option} name that file. Give only one.")
    return words.pop(0)


def _names_picture(word: str, is_alone: bool) -> bool:
    """A mistyped file name must be reported as missing, not answered as a question."""
    if word == "-" or os.path.isfile(word):  # noqa: PTH113 - Path's raises on a long question.
        return True
    is_one_word = len(word.split()) == 1
    if PurePath(word).suffix.lower() in IMAGE_EXTENSIONS:
        return is_one_word or is_alone or word.startswith(("/", "./", "../", "~/"))
    return is_alone and is_one_word and ("/" in word or bool(PurePath(word).suffix[1:]))
