"""`vischat chat`: a conversation in the terminal."""

from __future__ import annotations

import importlib
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import typer

from mlx_vischat.api.chat import DEFAULT_MAX_TOKENS, Chat
from mlx_vischat.api.pair import Pair
from mlx_vischat.cli import options
from mlx_vischat.cli.output import note, print_reply
from mlx_vischat.errors import InvalidInputError, PairMismatchError, VischatError
from mlx_vischat.media.open import Media
from mlx_vischat.media.pages import Pages
from mlx_vischat.media.sound import load_audio

_HELP = """/image PATH     add a picture to your next message
/video PATH     add a clip or an animation
/audio PATH     add a recording
/document PATH  add the pages of a PDF or a TIFF
/pages 1-3      choose the pages of later documents; /pages alone takes all
/save PATH      write the chat to a file
/load PATH      go on with a saved chat
/reset          start again
/quit           leave (or Ctrl-D)
Ctrl-C stops a reply. Start a message with // to send a leading slash."""


def chat(
    *,
    model: options.ModelFlags,
    max_tokens: options.MaxTokensOption = None,
    sampling: options.SamplingFlags,
    system: options.SystemOption = "",
    thinking: options.ThinkingOption = False,
    media: options.MediaFlags,
    as_json: options.JsonOption = False,
) -> None:
    """Talk with the model. Add files with /image, /video, /audio and /document."""
    pair = model.load()
    conversation = pair.create_chat(system, max_tokens or DEFAULT_MAX_TOKENS, thinking=thinking)
    state = _State(pair, conversation, media)
    note(f"{pair.model.file.path.stem} on {pair.model.kernels.describe()}\n{_HELP}")
    for line in _lines():
        is_command = line.startswith("/") and not line.startswith("//")
        try:
            if is_command:
                state.run(line)
            else:
                state.chat.add_user(line.removeprefix("/"))
                params = sampling.params(pair.model, thinking=state.chat.thinking, greedy=False)
                print_reply(state.chat.respond(params), as_json)
        except VischatError as error:
            note(f"error: {error}")
        except KeyboardInterrupt:
            if not is_command:
                state.chat.discard_turn()
            note("\n[stopped]")


@dataclass
class _State:
    """What the slash commands act on."""

    pair: Pair
    chat: Chat
    media_options: options.MediaFlags

    def run(self, line: str) -> None:
        command, _, argument = (part.strip() for part in line.partition(" "))
        if command in ("/quit", "/exit"):
            raise typer.Exit
        if command in ("/reset", "/clear"):
            self.chat.reset()
            note("[new chat]")
        elif command in ("/image", "/video", "/audio", "/document"):
            self.pair.require_media_embedder()
            for path in _paths(command, argument):
                chosen = self.media_options
                if command == "/audio":  # Of a clip, this takes the sound alone.
                    media: Media = load_audio(path, chosen.start, chosen.end)
                else:
                    media = chosen.open(path, as_clip=command == "/video")
                self.chat.add_user_media(media)
                pages = f", {len(media)} of {media.total} pages" if isinstance(media, Pages) else ""
                note(f"[added {path}{pages}]")
        elif command == "/pages":
            self.media_options = replace(self.media_options, pages=argument or None)
            note(f"[pages: {argument or 'all'}]")
        elif command == "/save":
            self._save(_one_path(command, argument))
        elif command == "/load":
            self.chat = self.pair.load_chat(path := _one_path(command, argument))
            note(f"[loaded {path}: {len(self.chat.messages)} messages]")
        elif command == "/help":
            note(_HELP)
        else:
            raise InvalidInputError(f"{command} is not a command. These are:\n{_HELP}")

    def _save(self, path: Path) -> None:
        try:
            with suppress(PairMismatchError):  # Another model's chat is still a chat.
                if _exists(str(path)):
                    self.pair.load_chat(path)
        except InvalidInputError:
            raise InvalidInputError(
                f"{path} exists and is not a saved chat. Choose another name."
            ) from None
        self.chat.save(path)
        note(f"[saved {path}]")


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


def _paths(command: str, argument: str) -> list[Path]:
    """A path as typed, or quoted and escaped as a terminal pastes dropped files."""
    if not argument:
        raise InvalidInputError(f"{command} needs a file: {command} PATH")
    with suppress(ValueError):
        words = shlex.split(argument)
        if len(words) == 1 or all(map(_exists, words)):
            return [Path(word) for word in ([argument] if _exists(argument) else words)]
    return [Path(argument)]


def _one_path(command: str, argument: str) -> Path:
    first, *others = _paths(command, argument)
    return Path(os.path.expanduser(argument if others else first))  # noqa: PTH111 - Path's raises


def _exists(name: str) -> bool:
    return os.path.exists(os.path.expanduser(name))  # noqa: PTH110, PTH111 - Path's can raise.
