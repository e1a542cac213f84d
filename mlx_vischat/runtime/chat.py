"""A conversation that keeps its cache, so that nothing is encoded or prefilled twice."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from mlx_vischat.errors import (
    ContextOverflowError,
    InvalidInputError,
    VischatError,
    require_count,
    require_type,
)
from mlx_vischat.hub.pairing import check_pair
from mlx_vischat.media.decode import ImageSource, load_image_rgb
from mlx_vischat.prompt.layout import Prompt, row_keys, shared_length
from mlx_vischat.runtime.caches import RowKeys
from mlx_vischat.runtime.generation import Checkpoints, Generation
from mlx_vischat.runtime.model import Model
from mlx_vischat.runtime.renderer import Transcript
from mlx_vischat.runtime.reply import Reply
from mlx_vischat.runtime.sampling import SamplingParams, given_or_default
from mlx_vischat.runtime.session import Session
from mlx_vischat.text.grammar import refuse_schema_with_thinking
from mlx_vischat.text.message import Message
from mlx_vischat.vision.embedder import VisionEmbedder
from mlx_vischat.vision.soft_tokens import NO_GRID, SoftTokens

DEFAULT_MAX_TOKENS = 512


@dataclass(frozen=True)
class _Checkpoint:
    """The cache as it stood before a reply, and the rendered rows that it stands for."""

    keys: RowKeys
    state: Session


class Chat:
    """A reply's tokens stay in the cache, and the next turn is fed after them.

    A reply with reasoning or a stop string holds tokens that are not part of the conversation.
    After one, the chat goes back to a checkpoint and feeds the answer alone.
    """

    def __init__(
        self,
        model: Model,
        embedder: VisionEmbedder | None,
        system: str,
        max_tokens: int | None,
        thinking: bool,
    ) -> None:
        require_type("model", model, Model)
        if embedder is not None:
            require_type("embedder", embedder, VisionEmbedder)
            check_pair(model.file, embedder.file)
        self.model, self.embedder = model, embedder
        self.max_tokens = None if max_tokens is None else require_count("max_tokens", max_tokens)
        self._system, self._thinking = system, thinking
        self.last_reply: Reply | None = None
        self.reset()

    @property
    def messages(self) -> list[Message]:
        """The finished turns."""
        return list(self._transcript.messages)

    def reset(self) -> None:
        """Forget everything but the system prompt."""
        self._end_reply()
        self.session = self.model.create_session()
        self.last_reply = None
        self._transcript = Transcript(self._system)
        self._checkpoint = _Checkpoint((), self.session.fork())
        self._last_fed_reply: int | None = None
        """The message that the session ends with, if the next turn can follow it."""
        self._seen: dict[str, SoftTokens] = {}
        self._encode_seconds = 0.0

    def add_user(self, text: str) -> None:
        self._end_reply()
        self._transcript.add_text(text)

    def add_user_image(self, image: ImageSource) -> None:
        """Encodes now. A turn takes any number of pictures and texts, in call order."""
        if self.embedder is None:
            raise InvalidInputError(
                "This chat has no mmproj, so it can't encode pictures. Give create_chat an "
                "embedder, or pass encoded rows to add_user_image_rows."
            )
        self._end_reply()
        started, picture = time.perf_counter(), load_image_rgb(image)
        if picture.digest not in self._seen:
            # A session that can't be continued may hold rows that are about to be dropped.
            held = self.model.create_session() if self._last_fed_reply is None else self.session
            held.require_room(self.embedder.count_tokens(picture.width, picture.height))
            self._seen[picture.digest] = self.embedder.encode_image(picture)
        self._encode_seconds += time.perf_counter() - started
        self.add_user_image_rows(self._seen[picture.digest])

    def add_user_image_rows(self, rows: Any, grid: tuple[int, int] | None = None) -> None:
        """Add a picture that was encoded elsewhere: a SoftTokens, or its rows and grid."""
        if not isinstance(rows, SoftTokens):
            rows = SoftTokens(rows, NO_GRID if grid is None else grid)
        elif grid is not None:
            rows = replace(rows, grid=grid)
        self.model.prompter.check_whole_picture(rows)
        self._end_reply()
        self._transcript.turn.append(rows)

    def add_assistant(self, text: str) -> None:
        """Answer the open turn with given text, as when restoring a conversation."""
        self._end_reply()
        self._transcript.add_reply(text)

    def respond(self, params: SamplingParams | None = None, *, opening: str = "") -> Reply:
        """Prefill the open turn and stream the reply, which goes on from `opening`.

        A turn that overflows the context, the memory or the precision is dropped, and the chat
        stays as it was before it.
        """
        self._end_reply()
        params = given_or_default(params)
        params = replace(params, max_tokens=params.max_tokens or self.max_tokens)
        refuse_schema_with_thinking(params.json_schema, self._thinking)
        state, prompt, checkpoints = self._plan(self._transcript.with_turn(), params, opening)
        with self._dropping_turn_on(ContextOverflowError):
            generation = Generation(state, prompt, params, opening=opening, checkpoints=checkpoints)
        self.session, self._last_fed_reply = state, None
        generation.timings.encode_seconds, self._encode_seconds = self._encode_seconds, 0.0
        with self._dropping_turn_on(VischatError):
            self.last_reply = Reply(generation)
        generation.on_finish.append(lambda ended: self._add_reply(ended, opening))
        return self.last_reply

    def discard_turn(self) -> None:
        """Forget the texts and pictures that have not been answered."""
        self._end_reply()
        self._transcript.turn = []

    @contextmanager
    def _dropping_turn_on(self, kind: type[VischatError]) -> Iterator[None]:
        try:
            yield
        except kind as error:
            self.discard_turn()
            raise type(error)(f"{error} The turn was not added.") from None

    def _plan(
        self, messages: list[Message], params: SamplingParams, opening: str
    ) -> tuple[Session, Prompt, Checkpoints]:
        """Where to start from, what to feed, and where to save a checkpoint on the way."""
        prompter, thinking = self.model.prompter, self._thinking
        whole = prompter.render(messages, thinking=thinking, opening=opening)
        if self._last_fed_reply is not None:
            parts = prompter.render_continuation(
                messages, self._last_fed_reply, thinking=thinking, opening=opening
            )
            state, prompt = self.session, prompter.prompt(parts)
        else:
            saved = self._checkpoint
            if saved.keys and shared_length(saved.keys, row_keys(whole)[:-1]) < len(saved.keys):
                saved = _Checkpoint((), self.model.create_session())
            state, prompt = saved.state.fork(), prompter.prompt(whole).split(len(saved.keys))[1]
        if not (params.stop or thinking):
            return state, prompt, {}
        keys = row_keys(whole)
        asked = row_keys(prompter.render(messages, thinking=thinking, generation_prompt=False))
        kept = keys[: shared_length(keys, asked)]

        def save(fork: Any) -> None:
            self._checkpoint = _Checkpoint(kept, fork)

        return state, prompt, {len(prompt) - (len(keys) - len(kept)): save}

    def _add_reply(self, generation: Generation, opening: str) -> None:
        if generation.error is not None:
            self._transcript.turn = []
            return
        self._transcript.add_reply(opening + generation.text)
        has_reasoning = self._thinking and self.model.template.reasoning is not None
        if not (has_reasoning or generation.hit_stop_string):
            self._last_fed_reply = len(self._transcript.messages) - 1

    def _end_reply(self) -> None:
        if self.last_reply is not None:
            self.last_reply.close()


def create_chat(
    model: Model,
    embedder: VisionEmbedder | None = None,
    system: str = "",
    max_tokens: int | None = DEFAULT_MAX_TOKENS,
    *,
    thinking: bool = False,
) -> Chat:
    """`max_tokens` limits each reply; None leaves it to the context."""
    return Chat(model, embedder, system, max_tokens, thinking)
