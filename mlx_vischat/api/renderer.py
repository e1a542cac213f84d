"""A conversation's tokens, for use by hand."""

from __future__ import annotations

import mlx.core as mx

from mlx_vischat.api.model import Model
from mlx_vischat.api.transcript import Transcript
from mlx_vischat.errors import require_type
from mlx_vischat.vision.soft_tokens import Part, SoftTokens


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
