"""POST /v1/chat/completions."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator, Iterator

from fastapi import APIRouter, Request, Response

from mlx_vischat.decision.pictures import Resized
from mlx_vischat.errors import ContextOverflowError
from mlx_vischat.runtime.completion import start_completion
from mlx_vischat.server.chat_reply import ChatCompletion, ReplyWriter
from mlx_vischat.server.chat_request import ChatRequest, parse_chat
from mlx_vischat.server.chat_schema import ChatBody
from mlx_vischat.server.openapi import operation
from mlx_vischat.server.pictures import ReadAhead
from mlx_vischat.server.service import Service, ServiceOfApp
from mlx_vischat.server.wire import JsonReply, event, event_stream
from mlx_vischat.server.worker import Job
from mlx_vischat.text.message import Message
from mlx_vischat.vision.soft_tokens import SoftTokens

router = APIRouter(tags=["Chat"])
_ACCEPTED = object()


@router.post("/v1/chat/completions", **operation(ChatBody, ChatCompletion))
async def complete_chat(request: Request, service: ServiceOfApp) -> Response:
    """Reply to a conversation, as OpenAI's route does. An unsupported option is refused."""
    asked = await service.parse(request, parse_chat)
    job = service.start(request, _steps(asked, service))
    await anext(job)  # Until the prompt is accepted, a refusal can still have its own status.
    tokenizer = service.pair.model.tokenizer
    writer = ReplyWriter(service.model_name, tokenizer, asked.top_logprobs is not None)
    if asked.stream:
        return event_stream(_chunks(job, writer, asked.include_usage))
    return JsonReply(writer.whole([step async for step in job]))


def _steps(asked: ChatRequest, service: Service) -> Iterator[object]:
    model, ahead = service.pair.model, ReadAhead(asked.pictures, service)
    encoded: dict[str, SoftTokens] = {}
    rows, seconds = 0, 0.0
    for name, _ in asked.pictures:
        yield from ahead.until_ready()
        picture, started = ahead.take(), time.perf_counter()
        rows += len(picture)
        if rows >= model.context_length:
            raise ContextOverflowError(
                f"{name}: the pictures up to this one need {rows:,} tokens, and the context "
                f"holds {model.context_length:,}. Send fewer, or lower --max-image-tokens."
            )
        if isinstance(picture, Resized):
            picture = service.encoder.encode([picture])[picture.digest]
        encoded[name] = picture
        seconds += time.perf_counter() - started
        yield None
    messages = [
        Message(role, [item if isinstance(item, str) else encoded[item.name] for item in content])
        for role, content in asked.turns
    ]
    generation = start_completion(
        model,
        messages,
        asked.params,
        thinking=asked.thinking,
        opening=asked.opening,
        cache=service.conversations if asked.cache_prompt else None,
        top_logprobs=asked.top_logprobs,
    )
    generation.timings.encode_seconds = seconds
    yield _ACCEPTED
    yield generation


async def _chunks(job: Job, writer: ReplyWriter, include_usage: bool) -> AsyncIterator[str]:
    yield event(writer.first_chunk())
    async for step in job:
        yield event(writer.chunk(step))
        if step.finish_reason and include_usage:
            yield event(writer.usage_chunk(step))
    yield "data: [DONE]\n\n"
