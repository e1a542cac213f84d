"""A conversation's messages, and the file that stores them.

The file is a zip archive of chat.json and a soft-token file for each picture or clip.
"""

from __future__ import annotations

import hashlib
import io
import json
import os
import zipfile
import zlib
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, NonNegativeInt, PositiveInt

from mlx_vischat.api.model import Model
from mlx_vischat.atomic import replacing
from mlx_vischat.errors import InvalidInputError, OutputError, PairMismatchError
from mlx_vischat.text.message import Message
from mlx_vischat.vision.soft_tokens import SoftTokens

FORMAT_VERSION = 1
_INDEX = "chat.json"


class Transcript(NamedTuple):
    """The finished messages, and the parts of the user's open turn.

    A change is one append or returns a new transcript, so Ctrl-C can't leave it half done.
    """

    messages: tuple[Message, ...]
    turn: list[str | SoftTokens]

    @classmethod
    def begin(cls, system: str) -> Transcript:
        return cls((Message("system", [_text(system)]),) if system else (), [])

    def add_text(self, text: str) -> None:
        follows_text = self.turn and isinstance(self.turn[-1], str)
        self.turn.append("\n" + _text(text) if follows_text else _text(text))

    def with_reply(self, text: str, tokens: tuple[int, ...] = ()) -> Transcript:
        return Transcript((*self.asked(), Message("assistant", [_text(text)], tokens)), [])

    def without_turn(self) -> Transcript:
        return Transcript(self.messages, [])

    def asked(self, *leading: SoftTokens) -> list[Message]:
        """The messages, then the open turn with `leading` put first."""
        if not self.turn and not leading:
            raise InvalidInputError("There is nothing to answer. Add a message or a picture first.")
        return [*self.messages, Message("user", [*leading, *self.turn])]


def _text(text: object) -> str:
    if not isinstance(text, str):
        raise InvalidInputError(f"A message must be text, not a {type(text).__name__}.")
    return text


class SavedChat(NamedTuple):
    transcript: Transcript
    system: str
    max_tokens: int | None
    thinking: bool


class _Header(BaseModel):
    version: int


class _Media(BaseModel):
    file: str


class _Message(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: list[str | _Media]
    tokens: list[NonNegativeInt] = []


class _Index(_Header):
    model: str
    model_digest: str
    adapters: list[str] = []
    adapter_key: str = ""
    system: str
    max_tokens: PositiveInt | None
    thinking: bool
    messages: list[_Message]
    turn: list[str | _Media]


def write_chat(path: str | os.PathLike[str], model: Model, chat: SavedChat) -> None:
    media: dict[str, SoftTokens] = {}

    def stored(part: str | SoftTokens) -> str | _Media:
        if isinstance(part, str):
            return part
        media[name := f"{part.digest.hex()[:16]}.npz"] = part
        return _Media(file=name)

    index = {
        "version": FORMAT_VERSION,
        "model": model.name,
        "model_digest": _digest(model),
        "adapters": _adapter_names(model),
        "adapter_key": model.adapter_key,
        "system": chat.system,
        "max_tokens": chat.max_tokens and int(chat.max_tokens),
        "thinking": bool(chat.thinking),
        "messages": [
            {"role": one.role, "content": list(map(stored, one.content)), "tokens": one.tokens}
            for one in chat.transcript.messages
        ],
        "turn": list(map(stored, chat.transcript.turn)),
    }
    try:
        with replacing(Path(path).expanduser()) as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr(_INDEX, json.dumps(index, indent=1, default=_Media.model_dump))
            for name, soft in media.items():
                soft.write(content := io.BytesIO())
                archive.writestr(name, content.getbuffer())
    except OSError as error:
        raise OutputError(
            f"{path} can't be written: {error.strerror}. Save it elsewhere."
        ) from None


def read_chat(path: str | os.PathLike[str], model: Model) -> SavedChat:
    try:
        with zipfile.ZipFile(Path(path).expanduser()) as archive:
            content = json.loads(archive.read(_INDEX))
            if (version := _Header.model_validate(content).version) <= FORMAT_VERSION:
                return _saved_chat(path, _Index.model_validate(content), archive, model)
    except OSError as error:
        raise InvalidInputError(
            f"{path} can't be read: {error.strerror}. Check the path."
        ) from None
    except (ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        cause = str(error).partition("\n")[0][:200] or "it is cut off"
        raise InvalidInputError(
            f"{path} is not a saved chat, or is damaged ({cause}). Give a file from Chat.save."
        ) from None
    raise InvalidInputError(
        f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
        "Upgrade mlx-vischat."
    )


def _saved_chat(path: object, index: _Index, archive: zipfile.ZipFile, model: Model) -> SavedChat:
    if index.model_digest != _digest(model):
        raise PairMismatchError(
            f"{path} was saved with another model, {index.model}, and its pictures are encoded for "
            f"that one, not for {model.file.path}. Load that model, in any quantisation."
        )
    if index.adapter_key != model.adapter_key:
        saved, given = (", ".join(n) or "none" for n in (index.adapters, _adapter_names(model)))
        raise PairMismatchError(
            f"{path} was saved with other adapters ({saved}) than the model has ({given}). "
            "Load the model with those very files and scales."
        )

    def loaded(part: str | _Media) -> str | SoftTokens:
        if isinstance(part, str):
            return part
        soft = SoftTokens.load(io.BytesIO(archive.read(part.file)))
        model.prompter.check_whole_picture(soft)
        return soft

    messages = tuple(
        Message(one.role, list(map(loaded, one.content)), tuple(one.tokens))
        for one in index.messages
    )
    transcript = Transcript(messages, list(map(loaded, index.turn)))
    return SavedChat(transcript, index.system, index.max_tokens, index.thinking)


def _adapter_names(model: Model) -> list[str]:
    return [f"{adapter.path.name}:{adapter.scale:g}" for adapter in model.adapters]


def _digest(model: Model) -> str:
    """The same for every quantisation of a model, as the norms are never quantised."""
    digest = hashlib.sha256(f"{model.config.name} {len(model.tokenizer)}".encode())
    for name in ("output_norm.weight", "blk.0.attn_norm.weight"):
        digest.update(model.file.tensors[name].floats().tobytes())
    return digest.hexdigest()[:16]
