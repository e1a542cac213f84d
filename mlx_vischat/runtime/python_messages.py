"""OpenAI's messages as Python callers may write them: with local media, not only data URLs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from mlx_vischat.engine.requests import Attachment
from mlx_vischat.errors import InvalidInputError
from mlx_vischat.runtime.openai_format import (
    LOW_DETAIL_ROWS,
    ChatMessage,
    Conversation,
    Detail,
    InlinePart,
    Part,
)
from mlx_vischat.validation import validated


class ImagePart(Part):
    type: Literal["image"]
    image: Any
    detail: Detail = "auto"

    def content(self, name: str) -> Attachment:
        max_rows = LOW_DETAIL_ROWS if self.detail == "low" else None
        return Attachment(self.image, f"{name}.image", max_rows)


class VideoPart(Part):
    type: Literal["video"]
    video: Any

    def content(self, name: str) -> Attachment:
        return Attachment(self.video, f"{name}.video", is_clip=True)


_AnyPart = InlinePart | ImagePart | VideoPart


class PythonMessage(ChatMessage):
    content: list[Annotated[_AnyPart, Field(discriminator="type")]] | str | None = None  # type: ignore[assignment]


class PythonConversation(Conversation):
    messages: list[PythonMessage] = Field(min_length=1)  # type: ignore[assignment]


def read_conversation(messages: object, tools: object, tool_choice: object) -> Conversation:
    """Raises InvalidInputError, naming the entry at fault."""
    if isinstance(messages, str | dict) or not isinstance(messages, Iterable):
        raise InvalidInputError(
            f"messages is a {type(messages).__name__}. Give a list such as "
            '[{"role": "user", "content": "Hello"}].'
        )
    # A client library's own message objects count as the dicts that they stand for.
    plain = [one.model_dump() if isinstance(one, BaseModel) else one for one in messages]
    given = {"messages": plain, "tools": tools, "tool_choice": tool_choice}
    return validated(PythonConversation, given, strict=False)
