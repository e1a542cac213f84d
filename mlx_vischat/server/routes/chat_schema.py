"""The chat request, as far as it is supported. Anything else is refused by name."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field

from mlx_vischat.api.messages import Conversation
from mlx_vischat.server.routes.options import Effort, NamedSchema, ReplyOptions, TokenLimit
from mlx_vischat.validation import Strict

MAX_CHOICES, MAX_TOP_LOGPROBS = 16, 20
_EXAMPLE: Any = {"messages": [{"role": "user", "content": "Name three colours."}], "max_tokens": 32}


class PlainFormat(Strict):
    type: Literal["text"]


class ObjectFormat(Strict):
    type: Literal["json_object"]
    json_schema: dict[str, Any] | None = Field(None, alias="schema")


class SchemaFormat(Strict):
    type: Literal["json_schema"]
    json_schema: NamedSchema


ResponseFormat = Annotated[PlainFormat | ObjectFormat | SchemaFormat, Field(discriminator="type")]


class StreamOptions(Strict):
    hints = frozenset({"include_obfuscation", "continuous_usage_stats"})

    include_usage: bool = False


class TemplateOptions(Strict):
    enable_thinking: bool | None = None


class ChatBody(Conversation, ReplyOptions):
    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})

    hints = ReplyOptions.hints | {"prediction"}
    unsupported: ClassVar = {
        "functions": ([[]], "Send tools instead"),
        "function_call": (["none", "auto"], "Send tool_choice instead"),
        "modalities": ([["text"]], 'Replies are text: send ["text"]'),
        "audio": ([], "Replies are text: leave it out"),
        "web_search_options": ([], "Offer a search function in tools instead"),
        "verbosity": (["medium"], "Ask for the length that you want in a message"),
        "grammar": ([""], "Send a JSON schema in response_format instead"),
        "json_schema": ([], "Send it in response_format instead"),
        "guided_json": ([], "Send it in response_format instead"),
        "reasoning": ([{}], "Send reasoning_effort instead"),
        "think": ([False], "Send reasoning_effort instead"),
        "enable_thinking": ([False], "Send it in chat_template_kwargs instead"),
        "extra_body": ([{}], "Send its keys in the body itself"),
        "options": ([{}], "Send its keys in the body itself"),
        "best_of": ([1], "Send n, and choose among the replies"),
        "repeat_last_n": ([64], "The penalty covers 64 tokens: leave it out"),
    }

    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_completion_tokens: TokenLimit = None
    max_tokens: TokenLimit = None
    n_predict: TokenLimit = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    response_format: ResponseFormat | None = None
    reasoning_effort: Effort = None
    chat_template_kwargs: TemplateOptions = TemplateOptions()
