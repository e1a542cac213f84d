"""Conversations: `Chat` generates the replies, and `ChatRenderer` only gives the tokens."""

from __future__ import annotations

import os
import time
from dataclasses import replace
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_vischat.api.model import Model
from mlx_vischat.api.reply import Reply
from mlx_vischat.api.session import Session
from mlx_vischat.api.transcript import SavedChat, Transcript, read_chat, write_chat
from mlx_vischat.audio.embedder import AudioEmbedder, Embedder
from mlx_vischat.engine.events import Encoded, Failed
from mlx_vischat.engine.params import DefaultLimit, SamplingParams, given_or_default
from mlx_vischat.engine.requests import Attachment, EncodeRequest, GenerateRequest
from mlx_vischat.engine.sequence import SequenceState
from mlx_vischat.errors import (
    ContextOverflowError,
    InvalidInputError,
    TemplateError,
    VischatError,
    require_count,
    require_type,
)
from mlx_vischat.hub.pairing import check_pair
from mlx_vischat.media.files import FileSource
from mlx_vischat.media.image.decode import ImageSource, load_image_rgb
from mlx_vischat.media.open import Media, open_media
from mlx_vischat.media.sound import Audio, load_audio
from mlx_vischat.media.video.clip import VisionVideo
from mlx_vischat.text.message import Message
from mlx_vischat.vision.embedder import VisionEmbedder
from mlx_vischat.vision.soft_tokens import NO_GRID, Part, SoftTokens

DEFAULT_MAX_TOKENS = DefaultLimit(512)


class _OpenReply(NamedTuple):
    asked: Transcript
    reply: Reply
    opening: str


class Chat:
    """A conversation with one model. Add texts and pictures to a turn, then call `respond`.

    Each turn prefills only what is new. Make one with `create_chat` or `Pair.create_chat`.
    """

    def __init__(
        self,
        model: Model,
        embedder: Embedder | None,
        system: str,
        max_tokens: int | None,
        thinking: bool,
    ) -> None:
        require_type("model", model, Model)
        if embedder is not None:
            if not isinstance(embedder, AudioEmbedder):
                require_type("embedder", embedder, VisionEmbedder)
            check_pair(model.file, embedder.file)
        self.model, self.embedder = model, embedder
        if max_tokens is not None:
            require_count("max_tokens", max_tokens)
        self.max_tokens = max_tokens
        self._system, self.thinking = system, thinking
        self._history: Transcript | _OpenReply = Transcript.begin(system)
        self.reset()

    def __repr__(self) -> str:
        return (
            f"Chat({self.model.name!r}, messages={len(self.messages)}, tokens={self._state.length})"
        )

    @property
    def messages(self) -> list[Message]:
        """The finished turns, each with `.role` and `.content`."""
        history = self._history
        if isinstance(history, _OpenReply) and history.reply.finish_reason is None:
            return list(history.asked.messages)
        return list(self._transcript().messages)

    def reset(self) -> None:
        """Forget everything but the system prompt."""
        self._transcript()
        self._history = Transcript.begin(self._system)
        self._state = SequenceState(self.model.decoder)
        self.session = Session(self.model, self._state)
        self.last_reply: Reply | None = None
        self._encode_seconds = 0.0

    def add_user(self, text: str) -> None:
        """Add text to the open turn. Two texts in a row are joined by a newline."""
        self._transcript().add_text(text)

    def add_user_image(self, image: ImageSource) -> None:
        """Encode a picture now, and add it to the open turn.

        `image` is whatever `load_image_rgb` takes. Raises ImageError if it can't be read, and
        ContextOverflowError if it can't fit.
        """
        self.add_user_media(load_image_rgb(image))

    def add_user_video(self, video: VisionVideo | FileSource) -> None:
        """Encode a clip now, and add it to the open turn.

        `video` is a VisionVideo, or whatever `load_video` takes. Raises as `add_user_image` does.
        """
        self.add_user_media(open_media(video, as_clip=True))

    def add_user_audio(self, sound: Audio | FileSource) -> None:
        """Encode a sound now, and add it to the open turn.

        `sound` is an Audio, or whatever `load_audio` takes. Raises InvalidInputError if the model
        can't hear, and otherwise as `add_user_image` does.
        """
        self.add_user_media(sound if isinstance(sound, Audio) else load_audio(sound))

    def add_user_media(self, source: ImageSource | Media) -> None:
        """Encode a picture, a clip, a sound or a document's pages now, and add it to the open turn.

        The content tells which it is. Raises as `add_user_image` does, and then adds nothing.
        """
        if self.embedder is None:
            raise InvalidInputError(
                "This chat has no mmproj, so it can't encode pictures. Give create_chat an "
                "embedder, or pass encoded rows to add_user_image_rows."
            )
        transcript, started = self._transcript(), time.perf_counter()
        media, taken = open_media(source), self._rows_taken(transcript)
        rest = (
            max(0, self._prompt_rows(transcript) - taken) if isinstance(media, VisionVideo) else 0
        )
        request = EncodeRequest(Attachment(media), self.embedder, taken, rest)
        for _, event in self.model.create_engine().map(lambda one: one, [request]):
            if isinstance(event, Failed):
                raise event.error
            assert isinstance(event, Encoded)
            transcript.turn.extend(event.soft_tokens)
        self._encode_seconds += time.perf_counter() - started

    def add_user_image_rows(self, rows: Any, grid: tuple[int, int] | None = None) -> None:
        """Add a picture that was encoded elsewhere: a SoftTokens, or its rows and grid.

        Raises InvalidInputError if they do not fit this model.
        """
        if not isinstance(rows, SoftTokens):
            rows = SoftTokens(rows, NO_GRID if grid is None else grid)
        elif grid is not None:
            rows = replace(rows, grid=grid)
        self.model.prompter.check_whole_picture(rows)
        self._transcript().turn.append(rows)

    def add_assistant(self, text: str) -> None:
        """Answer the open turn with given text, as when restoring a conversation."""
        self._history = self._transcript().with_reply(text)

    def discard_turn(self) -> None:
        """Forget the texts and pictures that have not been answered."""
        self._history = self._transcript().without_turn()

    def respond(self, params: SamplingParams | None = None, *, opening: str = "") -> Reply:
        """Prefill the open turn, and return the Reply, which goes on from `opening`.

        Any other call on the chat ends the reply, and keeps what was read of it. A turn that
        overflows the context, the memory or the precision raises a VischatError and is dropped.
        """
        asked = self._transcript()
        request = GenerateRequest(
            asked.asked(),
            reply_params(self.model, params, self.max_tokens, self.thinking),
            thinking=self.thinking,
            opening=opening,
            pinned=self._state,
        )
        try:
            reply = Reply.start(self.model.create_engine(), request)
        except (InvalidInputError, TemplateError):
            raise
        except VischatError as error:
            self._history = asked.without_turn()
            if not isinstance(error, ContextOverflowError):
                self._empty_cache()
            raise type(error)(f"{error} The turn was not added.") from None
        reply.timings.encode_seconds, self._encode_seconds = self._encode_seconds, 0.0
        self._history, self.last_reply = _OpenReply(asked, reply, opening), reply
        return reply

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the conversation, its open turn and its encoded media, for `Pair.load_chat`.

        The file is replaced whole or not at all. Raises OutputError if it can't be written.
        """
        saved = SavedChat(self._transcript(), self._system, self.max_tokens, self.thinking)
        write_chat(path, self.model, saved)

    def _transcript(self) -> Transcript:
        """End any open reply, add it to the transcript, and return the transcript."""
        if isinstance(self._history, _OpenReply):
            asked, reply, opening = self._history
            reply.close()
            if reply.finish_reason == "error":
                self._empty_cache()
                self._history = asked.without_turn()
            else:
                tokens = () if opening else self._tokens_of_answer(reply)
                self._history = asked.with_reply(opening + reply.text, tokens)
        return self._history

    def _tokens_of_answer(self, reply: Reply) -> tuple[int, ...]:
        """The reply's tokens, unless they also hold reasoning or a stop string."""
        if self.thinking and self.model.template.reasoning is not None:
            return ()
        spelled = self.model.tokenizer.decode(reply.tokens)
        # A reply that is cut off may end inside a character.
        same = spelled.rstrip("\ufffd").strip() == reply.text.rstrip("\ufffd").strip()
        return tuple(reply.tokens) if same else ()

    def _empty_cache(self) -> None:
        self._state.replace_with(SequenceState(self.model.decoder))

    def _prompt_rows(self, transcript: Transcript) -> int:
        messages = [*transcript.messages, Message("user", transcript.turn)]
        return sum(map(len, self.model.prompter.render(messages, thinking=self.thinking)))

    def _rows_taken(self, transcript: Transcript) -> int:
        """A lower bound on the rows in use. The cache counts only if all of it will be reused."""
        messages, turn = transcript
        rows = sum(len(part) for part in turn if isinstance(part, SoftTokens))
        if messages and messages[-1].tokens:
            return rows + self._state.length
        return rows + sum(len(soft) for message in messages for soft in message.media)


def reply_params(
    model: Model, params: SamplingParams | None, max_tokens: int | None, thinking: bool
) -> SamplingParams:
    """The given params or else the model's defaults, with `max_tokens` if they have no limit."""
    params = (
        model.sampling_params(thinking=thinking) if params is None else given_or_default(params)
    )
    return params if params.max_tokens else replace(params, max_tokens=max_tokens)


def create_chat(
    model: Model,
    embedder: Embedder | None = None,
    system: str = "",
    max_tokens: int | None = DEFAULT_MAX_TOKENS,
    *,
    thinking: bool = False,
) -> Chat:
    """Start a Chat. Without an `embedder` it takes text, and pictures encoded elsewhere.

    `max_tokens` limits each reply; None leaves it to the context. `thinking` lets a model that can
    reason do so. Raises PairMismatchError if the embedder belongs to another model.
    """
    return Chat(model, embedder, system, max_tokens, thinking)


def load_chat(path: str | os.PathLike[str], model: Model, embedder: Embedder | None) -> Chat:
    saved = read_chat(path, model)
    limit = DEFAULT_MAX_TOKENS if saved.max_tokens == DEFAULT_MAX_TOKENS else saved.max_tokens
    chat = Chat(model, embedder, saved.system, limit, saved.thinking)
    chat._history = saved.transcript
    return chat


class ChatRenderer:
    """Gives the tokens of a conversation's turns, to feed to a Session. It holds no cache.

    Once a rendered turn has its `add_assistant`, later turns give only what follows that reply.
    """

    def __init__(self, model: Model, system: str = "", thinking: bool = False) -> None:
        require_type("model", model, Model)
        self._prompter, self._thinking = model.prompter, thinking
        self._transcript = Transcript.begin(system)
        self._placeholder = SoftTokens(mx.zeros((1, model.config.width)))
        self._turn_is_rendered = False
        self._last_fed_reply: int | None = None

    def add_user(self, text: str) -> None:
        """Add text to the open turn."""
        self._transcript.add_text(text)

    def add_assistant(self, text: str) -> None:
        """Answer the open turn with the text that the model wrote."""
        if self._turn_is_rendered and not self._transcript.turn:
            self.add_user("")  # The turn was a picture alone.
        self._transcript = self._transcript.with_reply(text)
        if self._turn_is_rendered:
            self._last_fed_reply = len(self._transcript.messages) - 1
        self._turn_is_rendered = False

    def render_turn(self) -> list[int]:
        """The tokens of a turn with no picture, up to where the reply starts."""
        (tokens,) = self._render()
        assert isinstance(tokens, list)
        return tokens

    def render_turn_image(self) -> tuple[list[int], list[int]]:
        """The tokens before and after the rows of a picture that opens the turn."""
        parts = self._render(self._placeholder)
        at = parts.index(self._placeholder)
        head, tail = (
            [token for part in side if isinstance(part, list) for token in part]
            for side in (parts[:at], parts[at + 1 :])
        )
        return head, tail

    def _render(self, *leading: SoftTokens) -> list[Part]:
        prompter, messages = self._prompter, self._transcript.asked(*leading)
        self._turn_is_rendered = True
        if self._last_fed_reply is None:
            return prompter.render(messages, thinking=self._thinking)
        return prompter.render_continuation(messages, self._last_fed_reply, thinking=self._thinking)


def create_chat_renderer(model: Model, system: str = "", *, thinking: bool = False) -> ChatRenderer:
    """Start a ChatRenderer for the model's template, with an optional system prompt."""
    return ChatRenderer(model, system, thinking)
