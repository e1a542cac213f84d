"""POST /v1/responses, for clients that send the whole conversation each time."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from mlx_vischat.api import messages as chat
from mlx_vischat.api.messages import MAX_MESSAGES, MAX_PARTS, Detail, MessagePart, content_parts
from mlx_vischat.engine.requests import Attachment, GenerateRequest
from mlx_vischat.errors import InvalidInputError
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
from mlx_vischat.server.routes.responses_reply import (
    PLAIN_REASONING,
    ItemStore,
    ResponseReply,
    ResponseWriter,
)
from mlx_vischat.server.service import CurrentService
from mlx_vischat.server.worker import ModelLease
from mlx_vischat.text.constraints.tools import MAX_TOOLS, ToolUse
from mlx_vischat.text.message import Message, ToolCall, ToolResult
from mlx_vischat.validation import Strict

_EXAMPLE: Any = {"input": "Name three colours.", "max_output_tokens": 32}
_NO_STATE = "This server keeps no conversations, so send the whole conversation in input"
_ITEM_HINTS = frozenset({"id", "status", "phase"})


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


_Parts = list[
    Annotated[InputText | InputImage | InputFile | chat.RefusalPart, Field(discriminator="type")]
]
_Content = Annotated[_Parts, Field(max_length=MAX_PARTS)] | str


class MessageItem(Strict):
    hints = _ITEM_HINTS

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class CallItem(chat.FunctionCall):
    hints = chat.FunctionCall.hints | _ITEM_HINTS | {"caller", "namespace", "async", "async_"}

    type: Literal["function_call"]
    call_id: str


class ResultItem(Strict):
    hints = _ITEM_HINTS | {"name", "caller", "namespace"}

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: _Content


class CustomCallItem(Strict):
    hints = _ITEM_HINTS

    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    input: str


class ReasoningText(Strict):
    type: str
    text: str


class ReasoningItem(Strict):
    hints = _ITEM_HINTS

    type: Literal["reasoning"]
    content: list[ReasoningText] = Field([])
    summary: list[ReasoningText] = Field([])
    encrypted_content: str = ""

    def text(self) -> str:
        """Clients differ in which of the three they send back."""
        if not self.content and self.encrypted_content.startswith(PLAIN_REASONING):
            return self.encrypted_content.removeprefix(PLAIN_REASONING)
        return "\n\n".join(part.text for part in self.content or self.summary)


class HostedCallItem(BaseModel):
    """What a provider's own tool did in an earlier turn. The model is not shown it."""

    type: Literal[
        "web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"
    ]


InputItem = Annotated[
    MessageItem | CallItem | CustomCallItem | ResultItem | ReasoningItem | HostedCallItem,
    Field(discriminator="type"),
    BeforeValidator(
        lambda item: (
            item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item
        )
    ),
]


class FunctionTool(chat.FunctionSpec):
    hints = chat.FunctionSpec.hints | {"output_schema", "async"}

    type: Literal["function"]


class NamedFunction(Strict):
    type: Literal["function"]
    name: str


class AllowedFunctions(Strict):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[chat.runnable(NamedFunction)]  # type: ignore[valid-type]


class TextSchema(NamedSchema):
    type: Literal["json_schema"]


class TextOptions(Strict):
    hints = frozenset({"verbosity"})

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
    hints = GenerateBody.hints - {"store"} | {"max_tool_calls", "client_metadata", "truncation"}
    unsupported: ClassVar = {
        "previous_response_id": ([], _NO_STATE),
        "conversation": ([], _NO_STATE),
        "prompt": ([], "This server keeps no prompts, so send instructions"),
        "background": ([False], "This server keeps no responses, so send stream instead"),
        "context_management": ([[]], "Leave out the oldest items of input instead"),
        "top_logprobs": ([0], "Use /v1/chat/completions for log-probabilities"),
    }

    input: Annotated[list[InputItem], Field(min_length=1, max_length=MAX_MESSAGES)] | str
    instructions: str = ""
    tools: list[chat.runnable(FunctionTool)] = Field([], max_length=MAX_TOOLS)  # type: ignore[valid-type]
    tool_choice: (
        Annotated[NamedFunction | AllowedFunctions, Field(discriminator="type")]
        | Literal["auto", "none", "required"]
    ) = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: TokenLimit = None
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    stream_options: StreamOptions = StreamOptions()
    include: list[str] = Field([])
    store: bool = True

    def requests(self, model: ModelLease) -> list[GenerateRequest]:
        if "message.output_text.logprobs" in self.include:
            raise InvalidInputError("include asks for logprobs. Use /v1/chat/completions for them.")
        thinking = None if self.reasoning.effort in (None, "none") else "reasoning.effort"
        return [self.served_request(model, self.max_output_tokens, self.text.format, thinking)]

    def history(self) -> list[Message]:
        messages = [Message("system", [self.instructions])] if self.instructions else []
        if isinstance(self.input, str):
            return [*messages, Message("user", [self.input])]
        for index, item in enumerate(self.input):
            name = f"input[{index}]"
            if isinstance(item, MessageItem):
                _add(messages, Message(item.role, content_parts(item.content, f"{name}.content")))
            elif isinstance(item, ResultItem):
                result = ToolResult(item.call_id, content_parts(item.output, f"{name}.output"))
                messages.append(Message("tool", [result]))
            elif isinstance(item, CallItem):
                _add(messages, Message("assistant", [chat.tool_call(item, item.call_id, name)]))
            elif isinstance(item, CustomCallItem):
                call = ToolCall(item.name, {"input": item.input}, item.call_id)
                _add(messages, Message("assistant", [call]))
            elif isinstance(item, ReasoningItem):
                _add(messages, Message("assistant", [], reasoning=item.text()))
        return messages

    @property
    def functions(self) -> list[FunctionTool]:
        return [tool for tool in self.tools if isinstance(tool, FunctionTool)]

    def tool_use(self) -> ToolUse | None:
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, NamedFunction):
            return chat.tool_use(self.functions, "required", name=choice.name)
        if isinstance(choice, AllowedFunctions):
            names = {tool.name for tool in choice.tools if isinstance(tool, NamedFunction)}
            return chat.tool_use(
                chat.allowed_functions(self.functions, names), choice.mode, parallel
            )
        return chat.tool_use(self.functions, choice, parallel)


def _add(messages: list[Message], item: Message) -> None:
    """One reply's reasoning, text and calls come as separate items, and make one message."""
    last = messages[-1] if messages else None
    if last and last.role == item.role == "assistant" and not (_has_text(last) and _has_text(item)):
        reasoning = "\n\n".join(filter(None, (last.reasoning, item.reasoning)))
        messages[-1] = Message("assistant", [*last.content, *item.content], reasoning=reasoning)
    else:
        messages.append(item)


def _has_text(message: Message) -> bool:
    return any(isinstance(part, str) for part in message.content)


router = APIRouter(tags=["Chat"])


@router.post("/v1/responses", **operation(ResponsesBody, ResponseReply))
async def respond(request: Request, service: CurrentService) -> Response:
    """Reply as OpenAI's Responses API does. `input` holds the whole conversation."""
    items: ItemStore = request.app.state.response_items

    def writer(model: ModelLease, body: ResponsesBody) -> ResponseWriter:
        echoed = {"tool_choice", "parallel_tool_calls", "temperature", "top_p", "max_output_tokens"}
        return ResponseWriter(
            items if body.store else None,
            "reasoning.encrypted_content" in body.include,
            model=model.name,
            instructions=body.instructions or None,
            tools=[tool.model_dump() for tool in body.functions],
            **body.model_dump(include={*echoed, "store"}),
        )

    return await generate(request, service, ResponsesBody, writer, items.resolve)
