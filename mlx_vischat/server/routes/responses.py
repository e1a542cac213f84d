"""POST /v1/responses."""

from __future__ import annotations

from collections.abc import AsyncIterator

from fastapi import APIRouter, Request, Response
from starlette.exceptions import HTTPException

from mlx_vischat.api.messages import split_opening
from mlx_vischat.engine.events import Finished, Token
from mlx_vischat.engine.requests import GenerateRequest
from mlx_vischat.server.http.limits import check_media
from mlx_vischat.server.http.openapi import operation
from mlx_vischat.server.http.wire import JsonReply, event, event_stream
from mlx_vischat.server.routes.options import wants_thinking
from mlx_vischat.server.routes.responses_reply import Json, ResponseReply, ResponseWriter
from mlx_vischat.server.routes.responses_schema import ResponsesBody
from mlx_vischat.server.service import Service, ServiceOfApp
from mlx_vischat.server.worker import Subscription
from mlx_vischat.validation import validated

router = APIRouter(tags=["Chat"])


@router.post("/v1/responses", **operation(ResponsesBody, ResponseReply))
async def respond(request: Request, service: ServiceOfApp) -> Response:
    """Reply as OpenAI's Responses API does. No state is kept, so `input` holds the history."""
    body, work = await service.parse(request, _parse)
    subscription = service.start(request, [work], body.cache_prompt)
    await anext(subscription)  # Until the prompt is accepted, a refusal can have its own status.
    writer = ResponseWriter(service.model_name, body)
    events = _events(subscription, writer)
    if body.stream:

        def failed(error: HTTPException) -> str:
            return _named(writer.fail(error.detail))

        return event_stream(request, (_named(one) async for one in events), failed)
    async for _ in events:
        pass
    return JsonReply(writer.response)


def _parse(given: object, service: Service) -> tuple[ResponsesBody, GenerateRequest]:
    """The body, without its input, and the engine's request."""
    body = validated(ResponsesBody, given)
    messages, opening = split_opening(body.history(), f"input[{len(body.input) - 1}]")
    work = GenerateRequest(
        messages,
        body.params(service, body.max_output_tokens, body.json_schema),
        service.pair.embedder,
        wants_thinking(service, "reasoning.effort", body.reasoning.effort not in (None, "none")),
        opening,
        tools=body.tool_use(),
    )
    check_media([work], service)
    return body.model_copy(update={"input": ""}), work


async def _events(subscription: Subscription, writer: ResponseWriter) -> AsyncIterator[Json]:
    for one in writer.start():
        yield one
    async for _, update in subscription:
        if isinstance(update, Token):
            for one in writer.add(update.delta):
                yield one
        elif isinstance(update, Finished):
            for one in writer.finish(update.completion):
                yield one


def _named(data: Json) -> str:
    return event(data, data["type"])
