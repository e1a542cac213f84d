"""A conversation's messages."""

from __future__ import annotations

from typing import NamedTuple

from mlx_vischat.errors import InvalidInputError
from mlx_vischat.text.message import Message
from mlx_vischat.vision.soft_tokens import SoftTokens


class Transcript(NamedTuple):
    """Finished messages, and the user's turn that is being put together.

    Each change is one append, or gives a new transcript, so Ctrl-C can't leave half of one.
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
        """The messages with the open turn, which `leading` opens."""
        if not self.turn and not leading:
            raise InvalidInputError("There is nothing to answer. Add a message or a picture first.")
        return [*self.messages, Message("user", [*leading, *self.turn])]


def _text(text: object) -> str:
    if not isinstance(text, str):
        raise InvalidInputError(f"A message must be text, not a {type(text).__name__}.")
    return text
