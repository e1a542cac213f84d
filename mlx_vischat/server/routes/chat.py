"""POST /v1/chat/completions."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, Field
from starlette.exceptions import HTTPException

from mlx_vischat.api.messages import (
    CallEntry,
    ChatConversation,
    TextPart,
    written_call,
    written_message,
)
from mlx_vischat.engine.events import Completion, Token, TokenLogprob, Usage
from mlx_vischat.engine.requests import GenerateRequest
from mlx_vischat.errors import InvalidInputError
from mlx_vischat.server.http.wire import Json, ServerEvent, error_body, operation
from mlx_vischat.server.routes.generation import (
    Effort,
    GenerateBody,
    NamedSchema,
    ObjectFormat,
    PlainFormat,
    StreamOptions,
    TokenLimit,
    generate,
    new_id,
    one_of,
)
from mlx_vischat.server.service import CurrentService
from mlx_vischat.server.worker import ModelLease
from mlx_vischat.validation import Strict

MAX_CHOICES, MAX_TOP_LOGPROBS = 16, 20
_PATH = "/v1/chat/completions"
_EXAMPLE: Any = {"messages": [{"role": "user", "content": "Name three colours."}], "max_tokens": 32}
# JSON has no infinity. This is OpenAI's stand-in.
_IMPOSSIBLE = -9999.0


class SchemaFormat(Strict):
    type: Literal["json_schema"]
    json_schema: NamedSchema


ResponseFormat = Annotated[PlainFormat | ObjectFormat | SchemaFormat, Field(discriminator="type")]


class TemplateOptions(Strict):
    enable_thinking: bool | None = None
    preserve_thinking: bool | None = None


class Prediction(Strict):
    type: Literal["content"]
    content: str | list[TextPart]

    def text(self) -> str:
        parts = self.content
        return parts if isinstance(parts, str) else "".join(part.text for part in parts)


class ChatBody(ChatConversation, GenerateBody):
    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})

    unsupported: ClassVar = {
        "functions": ([[]], "Send tools instead"),
        "function_call": (["none", "auto"], "Send tool_choice instead"),
        "modalities": ([["text"]], 'Replies are text: send ["text"]'),
        "audio": ([], "Replies are text: leave it out"),
        "web_search_options": ([], "Offer a search function in tools instead"),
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
    preserve_thinking: bool | None = None
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    prediction: Prediction | None = Field(None, description="Text that the reply probably repeats.")

    def requests(self, model: ModelLease) -> list[GenerateRequest]:
        if self.top_logprobs and not self.logprobs:
            raise InvalidInputError("top_logprobs needs logprobs. Set logprobs to true.")
        limit = one_of(
            max_tokens=self.max_tokens,
            max_completion_tokens=self.max_completion_tokens,
            n_predict=self.n_predict,
        )
        by_effort = self.reasoning_effort and self.reasoning_effort != "none"
        thinking = one_of(
            reasoning_effort=by_effort, enable_thinking=self.chat_template_kwargs.enable_thinking
        )
        option = "reasoning_effort" if by_effort else "chat_template_kwargs.enable_thinking"
        wanted = self.response_format
        answer_format = wanted.json_schema if isinstance(wanted, SchemaFormat) else wanted
        first = self.served_request(model, limit, answer_format, option if thinking else None)
        preserve = one_of(
            preserve_thinking=self.preserve_thinking,
            chat_template_kwargs=self.chat_template_kwargs.preserve_thinking,
        )
        top = self.top_logprobs if self.logprobs else None
        first = replace(first, top_logprobs=top, preserve_thinking=preserve)
        if self.prediction is not None:
            first = replace(first, params=replace(first.params, prediction=self.prediction.text()))
        seed = first.params.seed
        seeds = [None if seed is None else seed + number for number in range(1, self.n)]
        return [first, *(replace(first, params=replace(first.params, seed=one)) for one in seeds)]


class ScoredToken(BaseModel):
    token: str
    bytes: list[int]
    logprob: float


class ChosenToken(ScoredToken):
    top_logprobs: list[ScoredToken]


class Logprobs(BaseModel):
    content: list[ChosenToken]


class ReplyMessage(BaseModel):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str | None = None
    tool_calls: list[CallEntry] | None = None


class ChatChoice(BaseModel):
    index: int
    message: ReplyMessage
    logprobs: Logprobs | None
    finish_reason: Literal["stop", "length", "tool_calls"]


class ChatUsage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[Literal["cached_tokens"], int]
    completion_tokens_details: dict[
        Literal["accepted_prediction_tokens", "rejected_prediction_tokens"], int
    ]


class ChatCompletion(BaseModel):
    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    choices: list[ChatChoice]
    usage: ChatUsage
    timings: dict[Literal["encode_ms", "prefill_ms", "decode_ms"], float]


class ChatWriter:
    def __init__(self, model: ModelLease, body: ChatBody) -> None:
        self._tokenizer, self._body = model.pair.model.tokenizer, body
        self._calls_sent: Counter[int] = Counter()
        self._done: dict[int, Completion] = {}
        self._head = {
            "id": new_id("chatcmpl-"),
            "created": int(time.time()),
            "model": model.name,
        }

    def start(self, usage: Usage) -> Iterator[ServerEvent]:
        for number in range(self._body.n):
            yield self._chunk(self._choice(number, delta={"role": "assistant", "content": ""}))

    def add(self, number: int, token: Token) -> Iterator[ServerEvent]:
        calls = enumerate(token.delta.tool_calls, self._calls_sent[number])
        self._calls_sent[number] += len(token.delta.tool_calls)
        fields = {
            "content": token.delta.text,
            "reasoning_content": token.delta.reasoning,
            "tool_calls": [{"index": index, **written_call(call)} for index, call in calls],
        }
        delta = {key: value for key, value in fields.items() if value}
        if self._body.stream and (delta or token.logprob):
            logprobs = [token.logprob] if token.logprob else []
            yield self._chunk(self._choice(number, logprobs, delta=delta))

    def finish(self, number: int, done: Completion) -> Iterator[ServerEvent]:
        self._done[number] = done
        yield self._chunk(self._choice(number, [], _reason(done), delta={}))
        if len(self._done) == self._body.n:
            if self._body.stream_options.include_usage:
                yield self._chunk(**self._totals())
            yield ServerEvent("[DONE]")

    def fail(self, error: HTTPException) -> ServerEvent:
        return ServerEvent(error_body(error, _PATH))

    def whole(self) -> Json:
        choices = [
            self._choice(number, done.logprobs, _reason(done), message=_message(done))
            for number, done in sorted(self._done.items())
        ]
        return {**self._head, "object": "chat.completion", "choices": choices, **self._totals()}

    def _chunk(self, *choices: Json, **more: object) -> ServerEvent:
        return ServerEvent(
            {**self._head, "object": "chat.completion.chunk", "choices": choices, **more}
        )

    def _choice(
        self,
        number: int,
        logprobs: list[TokenLogprob] | None = None,
        reason: str | None = None,
        **content: object,
    ) -> Json:
        wanted = self._body.logprobs and logprobs is not None
        return {
            "index": number,
            **content,
            "logprobs": {"content": list(map(self._chosen, logprobs or []))} if wanted else None,
            "finish_reason": reason,
        }

    def _chosen(self, entry: TokenLogprob) -> Json:
        top = [self._scored(*rival) for rival in entry.top]
        return {**self._scored(entry.token, entry.logprob), "top_logprobs": top}

    def _scored(self, token: int, logprob: float) -> Json:
        piece = self._tokenizer.piece(token)
        return {
            "token": piece.decode(errors="replace") or self._tokenizer.text_of(token),
            "bytes": list(piece),
            "logprob": max(_IMPOSSIBLE, logprob),
        }

    def _totals(self) -> Json:
        """The choices share one prompt, which counts once."""
        usages = [done.usage for done in self._done.values()]
        prompt, written = usages[0].prompt_tokens, sum(one.completion_tokens for one in usages)
        drafted = sum(done.prediction_drafted for done in self._done.values())
        accepted = sum(done.prediction_accepted for done in self._done.values())
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
            "prompt_tokens_details": {"cached_tokens": min(one.cached_tokens for one in usages)},
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": drafted - accepted,
            },
        }
        seconds = [vars(done.timings) for done in self._done.values()]
        timings = {
            f"{stage}_ms": round(1000 * max(one[f"{stage}_seconds"] for one in seconds), 3)
            for stage in ("encode", "prefill", "decode")
        }
        return {"usage": usage, "timings": timings}


def _message(done: Completion) -> Json:
    is_only_calls = done.tool_calls and not done.text
    return written_message(done) | ({"content": None} if is_only_calls else {})


def _reason(done: Completion) -> str:
    if done.finish_reason != "stop":
        return "length"
    return "tool_calls" if done.tool_calls else "stop"


router = APIRouter(tags=["Chat"])


@router.post(_PATH, **operation(ChatBody, ChatCompletion))
async def complete_chat(request: Request, service: CurrentService) -> Response:
    """Reply to a conversation, as OpenAI's route does. An unsupported option is refused."""
    return await generate(request, service, ChatBody, ChatWriter)
