"""From an API's messages and tools to a request, and the chat format that `Pair.complete` takes."""

from __future__ import annotations

import base64
import json
import re
import reprlib
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Discriminator, Field, Tag

from mlx_vischat.audio.embedder import Embedder
from mlx_vischat.engine.events import Completion
from mlx_vischat.engine.params import SamplingParams
from mlx_vischat.engine.requests import Attachment, GenerateRequest
from mlx_vischat.errors import ImageError, InvalidInputError
from mlx_vischat.text.constraints.rules import Deadline
from mlx_vischat.text.constraints.tools import MAX_TOOLS, Tool, ToolUse
from mlx_vischat.text.message import Message, ToolCall, ToolResult
from mlx_vischat.validation import Strict, validated

MAX_MESSAGES, MAX_PARTS = 4096, 4096
# What OpenAI counts for a picture in low detail.
LOW_DETAIL_ROWS = 85

Detail = Literal["auto", "low", "high", "original"]

_DATA_URL = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
_OTHER_URL = re.compile(r"\s*[a-z][a-z0-9+.-]{0,30}:", re.IGNORECASE)
_STANDARD_ALPHABET = str.maketrans("-_", "+/", " \t\r\n")
_REMEDY = "Send the file's bytes as base64, or as a data:image/...;base64, URL"


class Conversation(Strict):
    """What a request asks the model to answer. Each API's format is a subclass."""

    messages_key: ClassVar[str] = "messages"

    def history(self) -> list[Message]:
        raise NotImplementedError

    def tool_use(self) -> ToolUse | None:
        raise NotImplementedError

    def request(
        self, params: SamplingParams, embedder: Embedder | None, thinking: bool
    ) -> GenerateRequest:
        """If the last message is the assistant's, the reply goes on from its text."""
        messages, opening = self.history(), ""
        if messages and messages[-1].role == "assistant":
            parts = messages.pop().content
            if not messages or not all(isinstance(part, str) for part in parts):
                raise InvalidInputError(
                    f"{self.messages_key}[{len(getattr(self, self.messages_key)) - 1}] is the last "
                    "message and the assistant's, so the reply goes on from it. Give it text only, "
                    "after a message from the user, or follow its calls with results."
                )
            opening = "".join(parts)
        return GenerateRequest(messages, params, embedder, thinking, opening, self.tool_use())


class MessagePart(Strict):
    hints = frozenset({"cache_control", "prompt_cache_breakpoint"})

    def content(self, name: str) -> object:
        """Its text, its attachment or a list of those. `name` is its place in the request."""
        raise NotImplementedError


class TextPart(MessagePart):
    hints = MessagePart.hints | {"annotations", "id", "index"}

    type: Literal["text"]
    text: str

    def content(self, name: str) -> str:
        return self.text


class RefusalPart(MessagePart):
    type: Literal["refusal"]
    refusal: str

    def content(self, name: str) -> str:
        return self.refusal


class MediaUrl(Strict):
    hints = frozenset({"format"})

    url: str = Field(description="A data URL, or bare base64. Nothing is fetched.")
    detail: Detail = "auto"


class ImageUrlPart(MessagePart):
    type: Literal["image_url"]
    image_url: MediaUrl | str

    def content(self, name: str) -> Attachment:
        return inline_attachment(self.image_url, f"{name}.image_url")


class VideoUrlPart(MessagePart):
    type: Literal["video_url"]
    video_url: MediaUrl | str

    def content(self, name: str) -> Attachment:
        return inline_attachment(self.video_url, f"{name}.video_url", is_clip=True)


class InlineSound(Strict):
    hints = frozenset({"format"})

    data: str = Field(description="A recording as base64. Its content tells its format.")


class InputAudioPart(MessagePart):
    type: Literal["input_audio"]
    input_audio: InlineSound

    def content(self, name: str) -> Attachment:
        return inline_attachment(self.input_audio.data, f"{name}.input_audio.data")


class InlineFile(Strict):
    hints = frozenset({"filename", "format"})
    unsupported: ClassVar = dict.fromkeys(("file_id", "file_url"), ([], "Send file_data instead"))

    file_data: str = Field(description="A PDF, picture, clip or recording, as a data URL.")


class FilePart(MessagePart):
    type: Literal["file"]
    file: InlineFile

    def content(self, name: str) -> Attachment:
        return inline_attachment(self.file.file_data, f"{name}.file.file_data")


InlinePart = TextPart | RefusalPart | ImageUrlPart | VideoUrlPart | InputAudioPart | FilePart
ContentPart = Annotated[InlinePart, Field(discriminator="type")]


class FunctionCall(Strict):
    hints = frozenset({"parsed_arguments"})

    name: str
    arguments: dict[str, Any] | str = ""


class CallEntry(Strict):
    hints = frozenset({"index", "cache_control", "extra_content"})

    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class ChatMessage(Strict):
    # `parsed` is a client's copy of content, and the last two of reasoning_content.
    hints = frozenset(
        {"name", "cache_control", "id", "annotations", "provider_specific_fields"}
        | {"parsed", "reasoning_details", "thinking_blocks"}
    )
    unsupported: ClassVar = {
        "function_call": ([], "Send tool_calls instead"),
        "audio": ([], "Send its transcript as text"),
        "images": ([[]], "Send each one as an image_url part of content"),
    }

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[ContentPart], Field(max_length=MAX_PARTS)] | str | None = None
    tool_calls: list[CallEntry] = Field([], max_length=MAX_PARTS)
    tool_call_id: str | None = None
    refusal: str = ""
    reasoning_content: str = ""
    reasoning: Any = ""

    def message(self, name: str) -> Message:
        if self.content is None and self.role not in ("assistant", "tool"):
            raise InvalidInputError(f"{name}.content is missing. Give text, or a list of parts.")
        if self.tool_calls and self.role != "assistant":
            raise InvalidInputError(f"{name} has tool_calls, so its role must be assistant.")
        if self.tool_call_id is not None and self.role != "tool":
            raise InvalidInputError(f"{name} has a tool_call_id, so its role must be tool.")
        parts = content_parts(self.content or self.refusal, f"{name}.content")
        if self.role == "tool":
            return Message("tool", [ToolResult(self.tool_call_id or "", parts)])
        calls = [
            tool_call(call.function, call.id, f"{name}.tool_calls[{index}].function")
            for index, call in enumerate(self.tool_calls)
        ]
        parts = [*filter(None, parts), *calls] if calls else parts
        reasoning = self.reasoning if isinstance(self.reasoning, str) else ""
        return Message(self.role, parts, reasoning=self.reasoning_content or reasoning)


class FunctionSpec(Strict):
    hints = frozenset({"cache_control", "allowed_callers", "defer_loading"})

    name: str
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False


class OtherTool(BaseModel):
    """A tool that a provider runs itself, or that takes free text. The model is not offered it."""

    type: str


def runnable(tool: type[BaseModel], kind: str = "function") -> Any:
    """The type of a list's entry that is a `tool` if its `type` is `kind`, or else an OtherTool."""

    def tag(given: Any) -> str:
        found = given.get("type") if isinstance(given, dict) else getattr(given, "type", None)
        return kind if found in (kind, None) else "other"

    return Annotated[
        Annotated[tool, Tag(kind)] | Annotated[OtherTool, Tag("other")], Discriminator(tag)
    ]


class ToolEntry(Strict):
    hints = frozenset({"cache_control"})

    type: Literal["function"]
    function: FunctionSpec


class FunctionName(Strict):
    name: str


class NamedTool(Strict):
    type: Literal["function"]
    function: FunctionName


class ToolSubset(Strict):
    mode: Literal["auto", "required"]
    tools: list[runnable(NamedTool)]  # type: ignore[valid-type]


class AllowedTools(Strict):
    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


class ChatConversation(Conversation):
    """OpenAI's chat format."""

    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: list[runnable(ToolEntry)] = Field([], max_length=MAX_TOOLS)  # type: ignore[valid-type]
    tool_choice: (
        Annotated[NamedTool | AllowedTools, Field(discriminator="type")]
        | Literal["auto", "none", "required", "any"]
    ) = "auto"
    parallel_tool_calls: bool = True

    def history(self) -> list[Message]:
        return [given.message(f"messages[{index}]") for index, given in enumerate(self.messages)]

    def tool_use(self) -> ToolUse | None:
        functions = [entry.function for entry in self.tools if isinstance(entry, ToolEntry)]
        choice = self.tool_choice
        if isinstance(choice, NamedTool):
            return tool_use(functions, "required", name=choice.function.name)
        if isinstance(choice, AllowedTools):
            names = {
                tool.function.name
                for tool in choice.allowed_tools.tools
                if isinstance(tool, NamedTool)
            }
            functions, mode = allowed_functions(functions, names), choice.allowed_tools.mode
            return tool_use(functions, mode, self.parallel_tool_calls)
        return tool_use(functions, choice.replace("any", "required"), self.parallel_tool_calls)


class ImagePart(MessagePart):
    type: Literal["image"]
    image: Any
    detail: Detail = "auto"

    def content(self, name: str) -> Attachment:
        max_rows = LOW_DETAIL_ROWS if self.detail == "low" else None
        return Attachment(self.image, f"{name}.image", max_rows)


class VideoPart(MessagePart):
    type: Literal["video"]
    video: Any

    def content(self, name: str) -> Attachment:
        return Attachment(self.video, f"{name}.video", is_clip=True)


class AudioPart(MessagePart):
    type: Literal["audio"]
    audio: Any

    def content(self, name: str) -> Attachment:
        return Attachment(self.audio, f"{name}.audio")


_AnyPart = InlinePart | ImagePart | VideoPart | AudioPart


class PythonMessage(ChatMessage):
    content: list[Annotated[_AnyPart, Field(discriminator="type")]] | str | None = None  # type: ignore[assignment]


class PythonConversation(ChatConversation):
    """The chat format, with parts that hold paths and Python objects too."""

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


def decode_inline(text: object, name: str) -> bytes:
    """The bytes of base64 that may be wrapped in lines, URL-safe, unpadded or in a data URL."""
    if not isinstance(text, str):
        raise InvalidInputError(f"{name} is {reprlib.repr(text)}. {_REMEDY}.")
    if prefix := _DATA_URL.match(text):
        text = text[prefix.end() :]
    elif _OTHER_URL.match(text):
        raise ImageError(f"{name}: a URL is never fetched, and this is no base64. {_REMEDY}.")
    digits = text.translate(_STANDARD_ALPHABET).rstrip("=")
    try:
        data = base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
    except ValueError:
        raise ImageError(f"{name}: not valid base64. {_REMEDY}.") from None
    if not data:
        raise ImageError(f"{name}: the picture is empty. {_REMEDY}.")
    return data


def inline_attachment(
    given: MediaUrl | str, name: str, is_clip: bool = False, detail: Detail = "auto"
) -> Attachment:
    url, detail = (given, detail) if isinstance(given, str) else (given.url, given.detail)
    max_rows = LOW_DETAIL_ROWS if detail == "low" and not is_clip else None
    return Attachment(decode_inline(url, name), name, max_rows, is_clip)


def content_parts(content: Sequence[BaseModel] | str, name: str) -> list[Any]:
    """The text and attachments of its MessageParts. Neighbouring texts are joined by a newline."""
    if isinstance(content, str):
        return [content]
    parts: list[Any] = []
    for index, given in enumerate(content):
        found = given.content(f"{name}[{index}]") if isinstance(given, MessagePart) else []
        for part in found if isinstance(found, list) else [found]:
            follows_text = isinstance(part, str) and parts and isinstance(parts[-1], str)
            parts.append(f"\n{part}" if follows_text else part)
    return parts


def tool_call(function: FunctionCall, call_id: str, name: str) -> ToolCall:
    arguments = function.arguments
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments.strip() or "{}")
        except (ValueError, RecursionError):
            arguments = ""
    if not isinstance(arguments, dict):
        raise InvalidInputError(f"{name}.arguments is not a JSON object. Send the call as it came.")
    return ToolCall(function.name, arguments, call_id)


def written_call(call: ToolCall) -> dict[str, Any]:
    """A call in the chat format."""
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call.id, "type": "function", "function": function}


def written_message(done: Completion) -> dict[str, Any]:
    """A reply in the chat format, which a later request can take back as it is."""
    message: dict[str, Any] = {"role": "assistant", "content": done.text}
    if done.reasoning:
        message["reasoning_content"] = done.reasoning
    if done.tool_calls:
        message["tool_calls"] = list(map(written_call, done.tool_calls))
    return message


def allowed_functions(functions: Sequence[FunctionSpec], allowed: set[str]) -> list[FunctionSpec]:
    if unknown := allowed - {function.name for function in functions}:
        raise InvalidInputError(
            f"tool_choice allows {min(unknown)!r:.140}, which is not among the tools. Add it there."
        )
    return [function for function in functions if function.name in allowed]


def tool_use(
    functions: Sequence[FunctionSpec], choice: str, parallel: bool = False, name: str | None = None
) -> ToolUse | None:
    if not functions and choice != "required":
        return None
    tools, deadline = [], Deadline("tools")
    for one in functions:
        tools.append(Tool(one.name, one.description, one.parameters, one.strict))
        deadline.check()
    return ToolUse(tools, choice, name, parallel)
