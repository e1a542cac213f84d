"""What the routes that generate share: sampling options, and the way from a body to a reply."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Annotated, Any, Literal, Protocol, TypeVar

from fastapi import Request, Response
from pydantic import Field
from starlette.exceptions import HTTPException

from mlx_vischat.api.messages import Conversation
from mlx_vischat.engine.events import Completion, Finished, Started, Token, Usage
from mlx_vischat.engine.params import MAX_BIAS, DefaultLimit
from mlx_vischat.engine.requests import GenerateRequest
from mlx_vischat.errors import InvalidInputError
from mlx_vischat.server.http.limits import check_media
from mlx_vischat.server.http.wire import (
    Json,
    JsonReply,
    ServerEvent,
    event_stream,
    read_body,
    with_warnings,
)
from mlx_vischat.server.service import Service
from mlx_vischat.server.worker import ModelLease
from mlx_vischat.validation import Strict, validated

MAX_STOPS, MAX_STOP_LENGTH, MAX_BIASES = 16, 256, 4096
NO_LIMIT = -1

Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
TokenLimit = Annotated[
    Annotated[int, Field(ge=1)] | Literal[-1] | None,
    Field(description="The longest reply. -1 leaves it to the context."),
]
Effort = Annotated[
    Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None,
    Field(description="Any level but `none` switches reasoning on."),
]
_Penalty = Annotated[float | None, Field(ge=0.01, le=100)]


class NamedSchema(Strict):
    hints = frozenset({"name", "description", "strict"})  # A schema is always enforced.

    json_schema: dict[str, Any] = Field(alias="schema")


class PlainFormat(Strict):
    type: Literal["text"]


class ObjectFormat(Strict):
    type: Literal["json_object"]
    json_schema: dict[str, Any] | None = Field(None, alias="schema")


class StreamOptions(Strict):
    hints = frozenset({"include_obfuscation", "continuous_usage_stats"})

    include_usage: bool = False


class GenerateBody(Conversation):
    """A conversation, with the options that every API has."""

    hints = frozenset(
        {"user", "metadata", "store", "service_tier", "safety_identifier", "cache_control"}
        | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
        | {"keep_alive", "ttl", "id_slot", "timings_per_token", "priority", "request_id"}
        | {"session_id", "chat_id", "verbosity"}
    )

    model: str | None = Field(None, description="A served model's name. `any` is the first.")
    stream: bool = False
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=NO_LIMIT, description="0 and -1 keep every token.")
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: _Penalty = None
    repeat_penalty: _Penalty = None
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[str, Annotated[float, Field(ge=-MAX_BIAS, le=MAX_BIAS)]] = Field(
        {}, max_length=MAX_BIASES, description="By token id. -100 bans a token."
    )
    seed: int | None = None
    stop: Annotated[list[Stop], Field(max_length=MAX_STOPS)] | Stop = Field([])
    cache_prompt: bool = Field(True, description="Reuse and keep the conversation's cache.")

    def requests(self, model: ModelLease) -> list[GenerateRequest]:
        """One for each reply that is wanted."""
        raise NotImplementedError

    def served_request(
        self,
        model: ModelLease,
        max_tokens: int | None,
        answer_format: object,
        thinking_option: str | None,
    ) -> GenerateRequest:
        """What is left out comes from the server's settings, and then from the model's file.

        `thinking_option` names the option that switched reasoning on, if one did.
        """
        if thinking_option and model.pair.model.template.reasoning is None:
            raise InvalidInputError(
                f"{thinking_option} asks for reasoning, which {model.name} does not do. "
                "Leave it out."
            )
        json_schema = getattr(answer_format, "json_schema", None)
        if isinstance(answer_format, ObjectFormat):
            json_schema = json_schema or {"type": "object"}
        settings = model.settings
        params = model.pair.model.sampling_params(
            thinking=bool(thinking_option),
            greedy=False,
            temperature=settings.temperature if self.temperature is None else self.temperature,
            top_k=self.top_k and max(0, self.top_k),
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=one_of(
                repetition_penalty=self.repetition_penalty, repeat_penalty=self.repeat_penalty
            ),
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self.logit_bias,
            seed=settings.seed if self.seed is None else self.seed,
            stop=self.stop,
            max_tokens=None
            if max_tokens == NO_LIMIT
            else max_tokens or DefaultLimit(settings.max_tokens),
            json_schema=json_schema,
        )
        return self.request(params, model.pair.media_embedder, bool(thinking_option))


def one_of(**spellings: Any) -> Any:
    """The value of an option that has several names, or None."""
    given = {name: value for name, value in spellings.items() if value is not None}
    if len(set(given.values())) > 1:
        raise InvalidInputError(f"{' and '.join(given)} disagree. Give only one.")
    return next(iter(given.values()), None)


class ReplyWriter(Protocol):
    """Turns the engine's events into an API's. Each is sent before the next is made."""

    def start(self, usage: Usage) -> Iterable[ServerEvent]: ...
    def add(self, number: int, token: Token) -> Iterable[ServerEvent]: ...
    def finish(self, number: int, done: Completion) -> Iterable[ServerEvent]: ...
    def fail(self, error: HTTPException) -> ServerEvent: ...
    def whole(self) -> Json: ...


Body = TypeVar("Body", bound=GenerateBody)


async def read_requests(
    request: Request,
    service: Service,
    body_type: type[Body],
    prepare: Callable[[Any], object] = lambda given: given,
) -> tuple[ModelLease, Body, list[GenerateRequest]]:
    """The model, the body without its messages, and a request for each reply that is wanted."""
    body = await read_body(request, lambda given: validated(body_type, prepare(given)))
    model = await service.acquire(request, body.model)
    work = await asyncio.to_thread(body.requests, model)
    await asyncio.to_thread(check_media, work[:1], model)
    return model, body.model_copy(update={body.messages_key: []}), work


async def generate(
    request: Request,
    service: Service,
    body_type: type[Body],
    make_writer: Callable[[ModelLease, Body], ReplyWriter],
    prepare: Callable[[Any], object] = lambda given: given,
) -> Response:
    model, body, work = await read_requests(request, service, body_type, prepare)
    subscription = model.start(request, work, body.cache_prompt)
    # Until the prompt is accepted, a refusal can have its own status.
    _, started = await anext(subscription)
    warnings = started.completion.warnings if isinstance(started, Started) else []
    writer = make_writer(model, body)

    async def events() -> AsyncIterator[Iterable[ServerEvent]]:
        yield writer.start(subscription.usages[0])
        async for number, update in subscription:
            if isinstance(update, Token):
                yield writer.add(number, update)
            elif isinstance(update, Finished):
                yield writer.finish(number, update.completion)

    flat = (one async for group in events() for one in group)
    if body.stream:
        return with_warnings(event_stream(request, flat, writer.fail), warnings)
    async for _ in flat:
        pass
    return with_warnings(JsonReply(writer.whole()), warnings)


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
