"""POST /v1/chat/completions."""

from __future__ import annotations

from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Request, Response

from mlx_vischat.api.messages import split_opening
from mlx_vischat.engine.events import Completion, Finished, Token
from mlx_vischat.engine.requests import GenerateRequest
from mlx_vischat.errors import InvalidInputError
from mlx_vischat.server.http.limits import check_media
from mlx_vischat.server.http.openapi import operation
from mlx_vischat.server.http.wire import JsonReply, event, event_stream
from mlx_vischat.server.routes.chat_reply import ChatCompletion, ReplyWriter
from mlx_vischat.server.routes.chat_schema import ChatBody, ObjectFormat, SchemaFormat
from mlx_vischat.server.routes.options import one_of, wants_thinking
from mlx_vischat.server.service import Service, ServiceOfApp
from mlx_vischat.server.worker import Subscription
from mlx_vischat.text.reply.stream import Delta
from mlx_vischat.validation import validated

router = APIRouter(tags=["Chat"])


@router.post("/v1/chat/completions", **operation(ChatBody, ChatCompletion))
async def complete_chat(request: Request, service: ServiceOfApp) -> Response:
    """Reply to a conversation, as OpenAI's route does. An unsupported option is refused."""
    body, work = await service.parse(request, _parse)
    subscription = service.start(request, work, body.cache_prompt)
    await anext(subscription)  # Until the prompt is accepted, a refusal can have its own status.
    writer = ReplyWriter(service.model_name, service.pair.model.tokenizer, body.logprobs)
    if body.stream:
        return event_stream(request, _chunks(subscription, writer, body))
    finished = {n: e.completion async for n, e in subscription if isinstance(e, Finished)}
    return JsonReply(writer.whole([finished[number] for number in range(body.n)]))


def _parse(given: object, service: Service) -> tuple[ChatBody, list[GenerateRequest]]:
    """The body, without its messages, and a request for each choice."""
    body = validated(ChatBody, given)
    if body.top_logprobs and not body.logprobs:
        raise InvalidInputError("top_logprobs needs logprobs. Set logprobs to true.")
    messages, opening = split_opening(body.history(), f"messages[{len(body.messages) - 1}]")
    limit = one_of(
        max_tokens=body.max_tokens,
        max_completion_tokens=body.max_completion_tokens,
        n_predict=body.n_predict,
    )
    params = body.params(service, limit, _json_schema(body))
    first = GenerateRequest(
        messages,
        params,
        service.pair.embedder,
        _thinking(body, service),
        opening,
        tools=body.tool_use(),
        top_logprobs=body.top_logprobs if body.logprobs else None,
    )
    check_media([first], service)
    seeds = [None if params.seed is None else params.seed + n for n in range(1, body.n)]
    others = [replace(first, params=replace(params, seed=seed)) for seed in seeds]
    return body.model_copy(update={"messages": []}), [first, *others]


def _json_schema(body: ChatBody) -> dict[str, Any] | None:
    wanted = body.response_format
    if isinstance(wanted, SchemaFormat):
        return wanted.json_schema.json_schema
    if isinstance(wanted, ObjectFormat):
        return wanted.json_schema or {"type": "object"}
    return None


def _thinking(body: ChatBody, service: Service) -> bool:
    by_effort = body.reasoning_effort and body.reasoning_effort != "none"
    wanted = one_of(
        reasoning_effort=by_effort, enable_thinking=body.chat_template_kwargs.enable_thinking
    )
    option = "reasoning_effort" if by_effort else "chat_template_kwargs.enable_thinking"
    return wants_thinking(service, option, wanted)


async def _chunks(
    subscription: Subscription, writer: ReplyWriter, body: ChatBody
) -> AsyncIterator[str]:
    for number in range(body.n):
        yield event(writer.first_chunk(number))
    finished: list[Completion] = []
    async for number, update in subscription:
        if isinstance(update, Token) and (update.delta != Delta() or update.logprob):
            yield event(writer.chunk(number, update))
        elif isinstance(update, Finished):
            finished.append(update.completion)
            yield event(writer.last_chunk(number, update.completion))
    if body.stream_options.include_usage:
        yield event(writer.usage_chunk(finished))
    yield "data: [DONE]\n\n"
