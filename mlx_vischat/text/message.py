"""A message of a conversation: the one form that chats, requests and templates all use."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ToolCall:
    """The model's request to run a tool. `id` is what its result refers to."""

    name: str
    arguments: Mapping[str, Any]
    id: str = ""


@dataclass(frozen=True)
class ToolResult:
    """What a tool gave back: text and media."""

    call_id: str
    content: Sequence[Any]


@dataclass(frozen=True)
class Message:
    """One turn. Its text is never parsed for control tokens or markers.

    A part of `content` is text, a ToolCall, a ToolResult, or else a picture or a clip.
    """

    role: str
    content: Sequence[Any]
    tokens: tuple[int, ...] = field(default=(), compare=False, repr=False)
    """A reply's tokens as they were sampled, where later prompts should repeat them."""
    reasoning: str = ""
    """What the model thought before a reply. The template decides whether to show it again."""

    def parts(self) -> Iterator[Any]:
        """Every part in order, with tool results opened."""
        for part in self.content:
            yield from part.content if isinstance(part, ToolResult) else [part]

    @property
    def media(self) -> list[Any]:
        return [part for part in self.parts() if not isinstance(part, str | ToolCall)]


@dataclass(frozen=True)
class Markup:
    """Written by a template or by this package: control tokens in it are parsed."""

    text: str


@dataclass(frozen=True)
class Plain:
    """Came from a user: never yields a control token."""

    text: str


@dataclass(frozen=True)
class MediaSlot:
    """Where a picture or a clip goes. Templates never look into it."""

    media: Any


Fragment = Markup | Plain | MediaSlot
