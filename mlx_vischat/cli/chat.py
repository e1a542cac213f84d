"""`vischat chat`: a conversation in the terminal."""

from __future__ import annotations

import importlib
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import typer

from mlx_vischat.cli import options
from mlx_vischat.cli.output import note, print_reply
from mlx_vischat.errors import InvalidInputError, VischatError
from mlx_vischat.pair import Pair
from mlx_vischat.runtime.chat import DEFAULT_MAX_TOKENS, Chat

_HELP = """/image PATH  add a picture to your next message
/reset       start again
/quit        leave (or Ctrl-D)
Ctrl-C stops a reply. Start a message with // to send a leading slash."""


def chat(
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
    """Talk with the model. Add pictures with /image PATH."""
    sampling = options.Sampling(temperature, top_k, top_p, min_p, repetition_penalty, seed, stop)
    pair = options.load_pair(model, mmproj, max_image_tokens, dtype, context, chat_template)
    conversation = pair.create_chat(system, max_tokens, thinking=thinking)
    note(f"{pair.model.file.path.stem} on {pair.model.kernels.describe()}\n{_HELP}")
    for line in _lines():
        try:
            if line.startswith("/") and not line.startswith("//"):
                _run_command(line, pair, conversation)
            else:
                conversation.add_user(line.removeprefix("/"))
                print_reply(conversation.respond(sampling.for_model(pair.model)), as_json)
        except VischatError as error:
            note(f"error: {error}")
        except KeyboardInterrupt:
            if not line.startswith("/image"):
                conversation.discard_turn()
            note("\n[stopped]")


def _lines() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            importlib.import_module("readline")  # Gives input() editing and history.
    while True:
        try:
            line = input("> " if interactive else "").removeprefix("\ufeff").strip()
        except EOFError:
            return
        if line:
            yield line


def _run_command(line: str, pair: Pair, conversation: Chat) -> None:
    command, _, argument = line.partition(" ")
    if command in ("/quit", "/exit"):
        raise typer.Exit
    if command in ("/reset", "/clear"):
        conversation.reset()
        note("[new chat]")
    elif command == "/image":
        pair.require_embedder()
        for path in _paths(argument.strip()):
            conversation.add_user_image(path)
            note(f"[added {path}]")
    elif command == "/help":
        note(_HELP)
    else:
        raise InvalidInputError(f"{command} is not a command. These are:\n{_HELP}")


def _paths(argument: str) -> list[Path]:
    """A path as typed, or quoted and escaped as a terminal pastes dropped files."""
    if not argument:
        raise InvalidInputError("/image needs a file: /image PATH")
    with suppress(ValueError):
        words = shlex.split(argument)
        if len(words) == 1 or all(map(_exists, words)):
            return [Path(word) for word in ([argument] if _exists(argument) else words)]
    return [Path(argument)]


def _exists(name: str) -> bool:
    return os.path.exists(os.path.expanduser(name))  # noqa: PTH110, PTH111 - Path's can raise.
