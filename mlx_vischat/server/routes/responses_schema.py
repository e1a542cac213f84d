"""The request of the Responses API, as far as a server that keeps no state can support it."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Discriminator, Field, Tag

from mlx_vischat.api import messages as openai_format
from mlx_vischat.api.messages import (
    MAX_MESSAGES,
    MAX_PARTS,
    Detail,
    Function,
    FunctionCall,
    InlineFile,
    MediaUrl,
    Part,
    content_parts,
    inline_attachment,
)
from mlx_vischat.engine.requests import Attachment
from mlx_vischat.server.routes.chat_schema import ObjectFormat, PlainFormat, StreamOptions
from mlx_vischat.server.routes.options import Effort, NamedSchema, ReplyOptions, TokenLimit
from mlx_vischat.text.constraints.tools import MAX_TOOLS, ToolUse
from mlx_vischat.text.message import Message, ToolResult
from mlx_vischat.validation import Strict

_EXAMPLE: Any = {"input": "Name three colours.", "max_output_tokens": 32}
_NO_STATE = "This server keeps no state, so send the whole conversation in input"
_ITEM_HINTS = frozenset({"id", "status", "phase"})
# A reply has none of these to include.
_IdleInclude = Literal[
    "reasoning.encrypted_content",
    "message.input_image.image_url",
    "file_search_call.results",
    "web_search_call.results",
    "web_search_call.action.sources",
    "code_interpreter_call.outputs",
    "computer_call_output.output.image_url",
]


class InputText(Part):
    hints = Part.hints | {"annotations", "logprobs", "parsed"}

    type: Literal["input_text", "output_text", "text"]
    text: str

    def content(self, name: str) -> str:
        return self.text


class InputImage(Part):
    unsupported: ClassVar = {"file_id": ([], "This server keeps no files, so send a data URL")}

    type: Literal["input_image"]
    image_url: str = Field(description="A data URL, or bare base64. Nothing is fetched.")
    detail: Detail = "auto"

    def content(self, name: str) -> Attachment:
        given = MediaUrl(url=self.image_url, detail=self.detail)
        return inline_attachment(given, f"{name}.image_url")


class InputFile(Part, InlineFile):
    hints = Part.hints | InlineFile.hints

    type: Literal["input_file"]
    detail: Detail = "auto"

    def content(self, name: str) -> Attachment:
        given = MediaUrl(url=self.file_data, detail=self.detail)
        return inline_attachment(given, f"{name}.file_data")


_Parts = list[Annotated[InputText | InputImage | InputFile, Field(discriminator="type")]]
_Content = Annotated[_Parts, Field(max_length=MAX_PARTS)] | str


class MessageItem(Strict):
    hints = _ITEM_HINTS

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class CallItem(FunctionCall):
    hints = FunctionCall.hints | _ITEM_HINTS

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


Item = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[ResultItem, Tag("function_call_output")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[ReferenceItem, Tag("item_reference")],
    Discriminator(_item_type),
]


class FunctionTool(Function):
    hints = Function.hints | {"output_schema", "defer_loading"}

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


class ResponsesBody(ReplyOptions):
    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})

    # max_tool_calls counts only built-in tools, of which there are none.
    hints = ReplyOptions.hints | {"max_tool_calls", "client_metadata"}
    unsupported: ClassVar = {
        "previous_response_id": ([], _NO_STATE),
        "conversation": ([], _NO_STATE),
        "prompt": ([], "This server keeps no prompts, so send instructions"),
        "background": ([False], "This server keeps no state, so send stream instead"),
        "context_management": ([[]], "Leave out the oldest items of input instead"),
        "truncation": (["disabled"], "Leave out the oldest items of input instead"),
        "top_logprobs": ([0], "Use /v1/chat/completions for log-probabilities"),
    }

    input: Annotated[list[Item], Field(min_length=1, max_length=MAX_MESSAGES)] | str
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
    include: list[_IdleInclude] = Field([])

    @property
    def json_schema(self) -> dict[str, Any] | None:
        wanted = self.text.format
        if isinstance(wanted, ObjectFormat):
            return wanted.json_schema or {"type": "object"}
        return wanted.json_schema if isinstance(wanted, TextSchema) else None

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
                call = openai_format.tool_call(item, item.call_id, name)
                messages[-1] = replace(messages[-1], content=[*messages[-1].content, call])
        return messages

    def tool_use(self) -> ToolUse | None:
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, NamedFunction):
            return openai_format.tool_use(self.tools, "required", parallel, choice.name)
        if isinstance(choice, AllowedFunctions):
            functions = openai_format.only(self.tools, (tool.name for tool in choice.tools))
            return openai_format.tool_use(functions, choice.mode, parallel)
        return openai_format.tool_use(self.tools, choice, parallel)
