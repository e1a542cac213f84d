"""POST /v1/responses, as far as a server that keeps no state can support it."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, Request, Response
from pydantic import ConfigDict, Discriminator, Field, Tag

from mlx_vischat.api import messages as chat
from mlx_vischat.api.messages import MAX_MESSAGES, MAX_PARTS, Detail, MessagePart, content_parts
from mlx_vischat.engine.requests import Attachment, GenerateRequest
from mlx_vischat.server.http.wire import operation
from mlx_vischat.server.routes.generation import (
    Effort,
    GenerateBody,
    NamedSchema,
    ObjectFormat,
    PlainFormat,
    StreamOptions,
    TokenLimit,
    generate,
)
from mlx_vischat.server.routes.responses_reply import ResponseReply, ResponseWriter
from mlx_vischat.server.service import CurrentService, Service
from mlx_vischat.text.constraints.tools import MAX_TOOLS, ToolUse
from mlx_vischat.text.message import Message, ToolResult
from mlx_vischat.validation import Strict

_EXAMPLE: Any = {"input": "Name three colours.", "max_output_tokens": 32}
_NO_STATE = "This server keeps no state, so send the whole conversation in input"
_ITEM_HINTS = frozenset({"id", "status", "phase"})
# A reply has none of these to include.
_Include = Literal[
    "reasoning.encrypted_content",
    "message.input_image.image_url",
    "file_search_call.results",
    "web_search_call.results",
    "web_search_call.action.sources",
    "code_interpreter_call.outputs",
    "computer_call_output.output.image_url",
]


class InputText(chat.TextPart):
    hints = chat.TextPart.hints | {"logprobs", "parsed"}

    type: Literal["input_text", "output_text", "text"]  # type: ignore[assignment]


class InputImage(MessagePart):
    unsupported: ClassVar = {"file_id": ([], "This server keeps no files, so send a data URL")}

    type: Literal["input_image"]
    image_url: str = Field(description="A data URL, or bare base64. Nothing is fetched.")
    detail: Detail = "auto"

    def content(self, name: str) -> Attachment:
        return chat.inline_attachment(self.image_url, f"{name}.image_url", detail=self.detail)


class InputFile(MessagePart, chat.InlineFile):
    hints = MessagePart.hints | chat.InlineFile.hints

    type: Literal["input_file"]
    detail: Detail = "auto"

    def content(self, name: str) -> Attachment:
        return chat.inline_attachment(self.file_data, f"{name}.file_data", detail=self.detail)


_Parts = list[Annotated[InputText | InputImage | InputFile, Field(discriminator="type")]]
_Content = Annotated[_Parts, Field(max_length=MAX_PARTS)] | str


class MessageItem(Strict):
    hints = _ITEM_HINTS

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class CallItem(chat.FunctionCall):
    hints = chat.FunctionCall.hints | _ITEM_HINTS

    type: Literal["function_call"]
    call_id: str


class ResultItem(Strict):
    hints = _ITEM_HINTS | {"name"}

    type: Literal["function_call_output"]
    call_id: str
    output: _Content


class ReasoningItem(Strict):
    """Earlier reasoning is never shown to a model again."""

    hints = _ITEM_HINTS | {"summary", "content", "encrypted_content"}

    type: Literal["reasoning"]


class ReferenceItem(Strict):
    """Always refused. Some clients send one in place of an earlier reply, unless store is false."""

    unsupported: ClassVar = {"id": ([], f"{_NO_STATE}, as clients do when store is false")}

    type: Literal["item_reference"]


def _item_type(item: Any) -> str:
    return str(item.get("type") or "message") if isinstance(item, dict) else "message"


InputItem = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[ResultItem, Tag("function_call_output")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[ReferenceItem, Tag("item_reference")],
    Discriminator(_item_type),
]


class FunctionTool(chat.FunctionSpec):
    hints = chat.FunctionSpec.hints | {"output_schema", "defer_loading"}

    type: Literal["function"]


class NamedFunction(Strict):
    type: Literal["function"]
    name: str


class AllowedFunctions(Strict):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[NamedFunction]


class TextSchema(NamedSchema):
    type: Literal["json_schema"]


class TextOptions(Strict):
    unsupported: ClassVar = {"verbosity": (["medium"], "Ask for the length that you want in input")}

    format: Annotated[PlainFormat | ObjectFormat | TextSchema, Field(discriminator="type")] = (
        PlainFormat(type="text")
    )


class ReasoningOptions(Strict):
    hints = frozenset({"summary", "generate_summary"})

    effort: Effort = None


class ResponsesBody(GenerateBody):
    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})

    messages_key = "input"
    # max_tool_calls counts only built-in tools, of which there are none.
    hints = GenerateBody.hints | {"max_tool_calls", "client_metadata"}
    unsupported: ClassVar = {
        "previous_response_id": ([], _NO_STATE),
        "conversation": ([], _NO_STATE),
        "prompt": ([], "This server keeps no prompts, so send instructions"),
        "background": ([False], "This server keeps no state, so send stream instead"),
        "context_management": ([[]], "Leave out the oldest items of input instead"),
        "truncation": (["disabled"], "Leave out the oldest items of input instead"),
        "top_logprobs": ([0], "Use /v1/chat/completions for log-probabilities"),
    }

    input: Annotated[list[InputItem], Field(min_length=1, max_length=MAX_MESSAGES)] | str
    instructions: str = ""
    tools: list[Annotated[FunctionTool, Field(discriminator="type")]] = Field(
        [], max_length=MAX_TOOLS
    )
    tool_choice: (
        Annotated[NamedFunction | AllowedFunctions, Field(discriminator="type")]
        | Literal["auto", "none", "required"]
    ) = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: TokenLimit = None
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    stream_options: StreamOptions = StreamOptions()
    include: list[_Include] = Field([])

    def requests(self, service: Service) -> list[GenerateRequest]:
        thinking = None if self.reasoning.effort in (None, "none") else "reasoning.effort"
        return [self.served_request(service, self.max_output_tokens, self.text.format, thinking)]

    def history(self) -> list[Message]:
        messages = [Message("system", [self.instructions])] if self.instructions else []
        if isinstance(self.input, str):
            return [*messages, Message("user", [self.input])]
        for index, item in enumerate(self.input):
            name = f"input[{index}]"
            if isinstance(item, MessageItem):
                messages.append(Message(item.role, content_parts(item.content, f"{name}.content")))
            elif isinstance(item, ResultItem):
                result = ToolResult(item.call_id, content_parts(item.output, f"{name}.output"))
                messages.append(Message("tool", [result]))
            elif isinstance(item, CallItem):
                # One reply's text and calls come as separate items.
                if not messages or messages[-1].role != "assistant":
                    messages.append(Message("assistant", []))
                call = chat.tool_call(item, item.call_id, name)
                messages[-1] = replace(messages[-1], content=[*messages[-1].content, call])
        return messages

    def tool_use(self) -> ToolUse | None:
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, NamedFunction):
            return chat.tool_use(self.tools, "required", name=choice.name)
        if isinstance(choice, AllowedFunctions):
            functions = chat.allowed_functions(self.tools, {tool.name for tool in choice.tools})
            return chat.tool_use(functions, choice.mode, parallel)
        return chat.tool_use(self.tools, choice, parallel)


def _writer(service: Service, body: ResponsesBody) -> ResponseWriter:
    echoed = {"tools", "tool_choice", "parallel_tool_calls", "temperature", "top_p"}
    options = body.model_dump(include={*echoed, "max_output_tokens"})
    return ResponseWriter(
        model=service.model_name, instructions=body.instructions or None, **options
    )


router = APIRouter(tags=["Chat"])


@router.post("/v1/responses", **operation(ResponsesBody, ResponseReply))
async def respond(request: Request, service: CurrentService) -> Response:
    """Reply as OpenAI's Responses API does. No state is kept, so `input` holds the history."""
    return await generate(request, service, ResponsesBody, _writer)
