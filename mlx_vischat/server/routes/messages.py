"""POST /v1/messages and /v1/messages/count_tokens: Anthropic's Messages API."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, Field
from starlette.exceptions import HTTPException

from mlx_vischat.api import messages as chat
from mlx_vischat.api.messages import MAX_MESSAGES, MAX_PARTS, MessagePart, content_parts
from mlx_vischat.engine.events import Completion, Token, Usage
from mlx_vischat.engine.requests import CountRequest, GenerateRequest
from mlx_vischat.errors import InvalidInputError
from mlx_vischat.server.http.wire import (
    AnthropicErrorBody,
    Json,
    JsonReply,
    ServerEvent,
    error_body,
    operation,
)
from mlx_vischat.server.routes.generation import (
    MAX_STOPS,
    GenerateBody,
    NamedSchema,
    Stop,
    TokenLimit,
    generate,
    new_id,
    read_requests,
)
from mlx_vischat.server.service import CurrentService
from mlx_vischat.server.worker import ModelLease
from mlx_vischat.text.constraints.tools import MAX_TOOLS, ToolUse
from mlx_vischat.text.message import Message, ToolCall, ToolResult
from mlx_vischat.validation import Strict

_PATH = "/v1/messages"
_EXAMPLE: Any = {"messages": [{"role": "user", "content": "Name three colours."}], "max_tokens": 32}
# Clients drop reasoning that has no signature. Nothing checks it.
_SIGNATURE = "vischat"


class TextBlock(chat.TextPart):
    hints = chat.TextPart.hints | {"citations", "parsed_output"}


class Source(Strict):
    hints = frozenset({"media_type"})
    unsupported: ClassVar = dict.fromkeys(("url", "file_id"), ([], "Send the file as base64 data"))

    type: Literal["base64", "text", "content"]
    data: str = ""
    content: _Content = ""


class ImageBlock(MessagePart):
    type: Literal["image"]
    source: Source

    def content(self, name: str) -> object:
        return chat.inline_attachment(self.source.data, f"{name}.source.data")


class DocumentBlock(MessagePart):
    hints = MessagePart.hints | {"citations"}

    type: Literal["document"]
    source: Source
    title: str = ""
    context: str = ""

    def content(self, name: str) -> list[object]:
        source, heading = self.source, [text for text in (self.title, self.context) if text]
        if source.type == "base64":
            return [*heading, chat.inline_attachment(source.data, f"{name}.source.data")]
        return [*heading, *content_parts(source.data or source.content, f"{name}.source.content")]


_Part = TextBlock | ImageBlock | DocumentBlock
_Content = (
    Annotated[list[Annotated[_Part, Field(discriminator="type")]], Field(max_length=MAX_PARTS)]
    | str
)


class ThinkingBlock(Strict):
    hints = frozenset({"signature", "data", "cache_control"})

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Strict):
    hints = frozenset({"cache_control", "caller", "toolset_name"})

    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResultBlock(Strict):
    hints = frozenset({"cache_control", "status", "toolset_name"})

    type: Literal["tool_result"]
    tool_use_id: str
    content: _Content = ""
    is_error: bool = False

    def message(self, name: str) -> Message:
        parts = ["Error: "] * self.is_error + content_parts(self.content, f"{name}.content")
        return Message("tool", [ToolResult(self.tool_use_id, parts)])


_Block = Annotated[
    _Part | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")
]


class BlockMessage(Strict):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[_Block], Field(max_length=MAX_PARTS)] | str

    def messages(self, name: str) -> Iterator[Message]:
        """A message for each tool result, and one for the other blocks."""
        blocks = [] if isinstance(self.content, str) else self.content
        results = [
            block.message(f"{name}.content[{index}]")
            for index, block in enumerate(blocks)
            if isinstance(block, ToolResultBlock)
        ]
        yield from results
        if results and len(results) == len(blocks):
            return
        calls = [ToolCall(b.name, b.input, b.id) for b in blocks if isinstance(b, ToolUseBlock)]
        reasoning = "\n\n".join(b.thinking for b in blocks if isinstance(b, ThinkingBlock))
        parts = content_parts(self.content, f"{name}.content")
        yield Message(self.role, parts + calls, reasoning=reasoning)


class ClientTool(chat.FunctionSpec):
    hints = chat.FunctionSpec.hints | {"eager_input_streaming", "input_examples"}

    type: Literal["custom"] = "custom"
    parameters: dict[str, Any] | None = Field(None, alias="input_schema")


class ToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Strict):
    hints = frozenset({"budget_tokens", "display"})

    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"


class OutputFormat(NamedSchema):
    type: Literal["json_schema"]


class OutputConfig(Strict):
    hints = frozenset({"effort"})

    format: OutputFormat | None = None


class MessagesBody(GenerateBody):
    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})

    hints = GenerateBody.hints | {"context_management", "diagnostics", "inference_geo", "speed"}
    unsupported: ClassVar = dict.fromkeys(
        ("container", "mcp_servers"), ([[]], "This server runs no tools, so offer them in tools")
    )

    messages: list[BlockMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: Annotated[list[TextBlock], Field(max_length=MAX_PARTS)] | str = ""
    tools: list[chat.runnable(ClientTool, "custom")] = Field([], max_length=MAX_TOOLS)  # type: ignore[valid-type]
    tool_choice: ToolChoice = ToolChoice()
    max_tokens: TokenLimit = None
    stop: list[Stop] = Field([], max_length=MAX_STOPS, alias="stop_sequences")
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None

    def history(self) -> list[Message]:
        messages = [Message("system", content_parts(self.system, "system"))] if self.system else []
        for index, given in enumerate(self.messages):
            messages += given.messages(f"messages[{index}]")
        return messages

    def tool_use(self) -> ToolUse | None:
        choice, tools = self.tool_choice, [t for t in self.tools if isinstance(t, ClientTool)]
        if (choice.type == "tool") != (choice.name is not None):
            raise InvalidInputError("tool_choice needs a name if its type is tool, and only then.")
        mode = "required" if choice.type in ("any", "tool") else choice.type
        return chat.tool_use(tools, mode, not choice.disable_parallel_tool_use, choice.name)

    def requests(self, model: ModelLease) -> list[GenerateRequest]:
        kind, can_reason = self.thinking.type, model.pair.model.template.reasoning is not None
        # The other kinds leave it to the model.
        thinking = "thinking" if kind == "enabled" or (kind != "disabled" and can_reason) else None
        answer_format = self.output_config.format or self.output_format
        return [self.served_request(model, self.max_tokens, answer_format, thinking)]


class MessageReply(BaseModel):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[Json]
    stop_reason: str
    stop_sequence: str | None
    usage: dict[str, int]


class TokenCount(BaseModel):
    input_tokens: int


class MessageWriter:
    def __init__(self, model: ModelLease, body: MessagesBody) -> None:
        self._blocks: list[Json] = []
        self._stop: str | None = None
        self._message: Json = {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": model.name,
            "content": self._blocks,
            "stop_reason": None,
            "stop_sequence": None,
        }

    def start(self, usage: Usage) -> Iterator[ServerEvent]:
        yield _event("message_start", message=self._message | {"usage": _usage(usage, 0)})

    def add(self, number: int, token: Token) -> Iterator[ServerEvent]:
        delta = token.delta
        self._stop = self._stop or delta.stop
        for kind, text in (("thinking", delta.reasoning), ("text", delta.text)):
            if text:
                if not self._blocks or self._blocks[-1]["type"] != kind:
                    signature = {"signature": ""} if kind == "thinking" else {}
                    yield from self._open({"type": kind, kind: "", **signature})
                self._blocks[-1][kind] += text
                yield self._delta(f"{kind}_delta", **{kind: text})
        for call in delta.tool_calls:
            yield from self._open(
                {"type": "tool_use", "id": call.id, "name": call.name, "input": {}}
            )
            self._blocks[-1]["input"] = call.arguments
            arguments = json.dumps(call.arguments, ensure_ascii=False)
            yield self._delta("input_json_delta", partial_json=arguments)

    def finish(self, number: int, done: Completion) -> Iterator[ServerEvent]:
        yield from self._close()
        reason = "stop_sequence" if self._stop else "tool_use" if done.tool_calls else "end_turn"
        if done.finish_reason != "stop":
            is_full = done.finish_reason == "context"
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        ending = {"stop_reason": reason, "stop_sequence": self._stop}
        usage = _usage(done.usage, done.usage.completion_tokens)
        self._message |= ending | {"usage": usage}
        yield _event("message_delta", delta=ending, usage=usage)
        yield _event("message_stop")

    def fail(self, error: HTTPException) -> ServerEvent:
        return ServerEvent(error_body(error, _PATH), "error")

    def whole(self) -> Json:
        return self._message

    def _open(self, block: Json) -> Iterator[ServerEvent]:
        yield from self._close()
        self._blocks.append(block)
        yield _event("content_block_start", index=len(self._blocks) - 1, content_block=block)

    def _close(self) -> Iterator[ServerEvent]:
        if self._blocks:
            if self._blocks[-1]["type"] == "thinking":
                self._blocks[-1]["signature"] = _SIGNATURE
                yield self._delta("signature_delta", signature=_SIGNATURE)
            yield _event("content_block_stop", index=len(self._blocks) - 1)

    def _delta(self, kind: str, **fields: str) -> ServerEvent:
        delta = {"type": kind, **fields}
        return _event("content_block_delta", index=len(self._blocks) - 1, delta=delta)


def _event(kind: str, **fields: object) -> ServerEvent:
    return ServerEvent({"type": kind, **fields}, kind)


def _usage(usage: Usage, written: int) -> dict[str, int]:
    """In this API, the three counts of input add up to the prompt."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": written,
    }


router = APIRouter(tags=["Chat"])


@router.post(_PATH, **operation(MessagesBody, MessageReply, error=AnthropicErrorBody))
async def create_message(request: Request, service: CurrentService) -> Response:
    """Reply to a conversation, as Anthropic's route does."""
    return await generate(request, service, MessagesBody, MessageWriter)


@router.post(
    f"{_PATH}/count_tokens", **operation(MessagesBody, TokenCount, error=AnthropicErrorBody)
)
async def count_tokens(request: Request, service: CurrentService) -> Response:
    """The length of the prompt that the same body would give, pictures included."""
    model, _, (work,) = await read_requests(request, service, MessagesBody)
    subscription = model.start(request, [CountRequest(work)])
    async for _ in subscription:
        pass
    return JsonReply({"input_tokens": subscription.usages[0].prompt_tokens})
