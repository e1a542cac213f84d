"""A conversation's messages, and their tokens for use by hand. It holds no cache."""

from __future__ import annotations

import mlx.core as mx

from mlx_vischat.errors import InvalidInputError, require_type
from mlx_vischat.runtime.model import Model
from mlx_vischat.text.message import Message
from mlx_vischat.vision.soft_tokens import Part, SoftTokens


class Transcript:
    """Finished messages, and the user's turn that is being put together."""

    def __init__(self, system: str) -> None:
        self.messages = [Message("system", [_text(system)])] if system else []
        self.turn: list[str | SoftTokens] = []

    def add_text(self, text: str) -> None:
        follows_text = self.turn and isinstance(self.turn[-1], str)
        self.turn.append("\n" + _text(text) if follows_text else _text(text))

    def with_turn(self, *leading: SoftTokens) -> list[Message]:
        if not self.turn and not leading:
            raise InvalidInputError("There is nothing to answer. Add a message or a picture first.")
        return [*self.messages, Message("user", [*leading, *self.turn])]

    def add_reply(self, text: str) -> None:
        self.messages = [*self.with_turn(), Message("assistant", [_text(text)])]
        self.turn = []


class ChatRenderer:
    """A turn's tokens follow those of the last reply whose own turn was rendered, if any."""

    def __init__(self, model: Model, system: str = "", thinking: bool = False) -> None:
        require_type("model", model, Model)
        self._prompter, self._thinking = model.prompter, thinking
        self._transcript = Transcript(system)
        self._placeholder = SoftTokens(mx.zeros((1, model.config.width)))
        self._turn_is_rendered = False
        self._last_fed_reply: int | None = None

    def add_user(self, text: str) -> None:
        self._transcript.add_text(text)

    def add_assistant(self, text: str) -> None:
        if self._turn_is_rendered and not self._transcript.turn:
            self.add_user("")  # The turn was a picture alone.
        self._transcript.add_reply(text)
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
        prompter, messages = self._prompter, self._transcript.with_turn(*leading)
        self._turn_is_rendered = True
        if self._last_fed_reply is None:
            return prompter.render(messages, thinking=self._thinking)
        return prompter.render_continuation(messages, self._last_fed_reply, thinking=self._thinking)


def create_chat_renderer(model: Model, system: str = "", *, thinking: bool = False) -> ChatRenderer:
    return ChatRenderer(model, system, thinking)


def _text(text: object) -> str:
    if not isinstance(text, str):
        raise InvalidInputError(f"A message must be text, not a {type(text).__name__}.")
    return text
