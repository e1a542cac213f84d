"""POST /decision."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from itertools import count
from typing import Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from mlx_vischat.decision.request import (
    DecisionBody,
    DecisionRequest,
    parse_request,
    refuse_repeats,
)
from mlx_vischat.decision.run import DecisionRun, Result
from mlx_vischat.decision.schema import Value
from mlx_vischat.engine.events import Scored
from mlx_vischat.engine.requests import ScoreRequest
from mlx_vischat.server.http.limits import check_media
from mlx_vischat.server.http.wire import (
    JsonReply,
    ServerEvent,
    error_body,
    event_stream,
    operation,
    read_body,
)
from mlx_vischat.server.service import CurrentService
from mlx_vischat.server.worker import ModelLease, Subscription


class FieldAnswer(BaseModel):
    value: Value
    probability: float = Field(description="The model's preference, not the chance of being right.")
    probabilities: dict[str, float] | None = Field(None, description="Absent in greedy mode.")
    interval_p10_p90: list[float] | None = Field(None, description="Numeric tree fields only.")
    scored_nodes: int
    tree: bool


class ContextUsage(BaseModel):
    context_tokens: int
    scored_rows: int


class DecisionResult(BaseModel):
    decision: dict[str, Value]
    fields: dict[str, FieldAnswer]
    usage: ContextUsage


class DecisionUsage(ContextUsage):
    prompt_tokens: int
    cached_tokens: int


class DecisionTimings(BaseModel):
    prefill_ms: float
    scoring_ms: float
    total_ms: float
    rounds: int = Field(description="Scoring passes through the decoder.")
    per_decision_ms: float


class DecisionReply(BaseModel):
    object: Literal["decision"]
    results: list[DecisionResult]
    usage: DecisionUsage
    timings: DecisionTimings


router = APIRouter(tags=["Decisions"])
_OPERATION = operation(DecisionBody, DecisionReply)


@router.post("/decision", **_OPERATION)
@router.post("/v1/decision", **_OPERATION)
async def decide(request: Request, service: CurrentService) -> Response:
    """Answer a finite schema about each context, with probabilities.

    A stream has the events `start`, a `result` with its `index` for each context, and `done`.
    """
    asked, name = await read_body(
        request, lambda given: (parse_request(given), given.get("model")), refuse_repeats
    )
    model = await service.acquire(request, name)
    run, work = await asyncio.to_thread(decision_work, asked, model)
    subscription = model.start(request, work, run.request.cache_prompt)
    if run.request.stream:
        return event_stream(
            request,
            _events(run, subscription),
            lambda e: ServerEvent(error_body(e, "/decision"), "error"),
        )
    results = [result async for result in results_in_order(run, subscription)]
    return JsonReply({"object": "decision", "results": results, **run.summary(subscription.group)})


def decision_work(
    asked: DecisionRequest, model: ModelLease
) -> tuple[DecisionRun, list[ScoreRequest]]:
    run = DecisionRun(model.pair.model, model.pair.media_embedder, asked)
    work = [run.score_request(context) for context in run.request.contexts]
    check_media(work, model)
    return run, work


async def results_in_order(run: DecisionRun, subscription: Subscription) -> AsyncIterator[Result]:
    """In the contexts' order, whichever finishes first."""
    scored, due = {}, 0
    async for number, update in subscription:
        if isinstance(update, Scored):
            scored[number] = update
        while due in scored:
            yield run.result(scored.pop(due))
            due += 1


async def _events(run: DecisionRun, subscription: Subscription) -> AsyncIterator[ServerEvent]:
    yield ServerEvent({"count": len(run.request.contexts)}, "start")
    numbers = count()
    async for result in results_in_order(run, subscription):
        yield ServerEvent({"index": next(numbers), **result}, "result")
    yield ServerEvent(run.summary(subscription.group), "done")
