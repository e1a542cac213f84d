"""The routes that describe the server. None of them waits for the model."""

from __future__ import annotations

import asyncio
from datetime import UTC, datetime
from typing import Any, Literal

from fastapi import APIRouter
from pydantic import BaseModel, Field

from mlx_vischat.decision.request import MAX_CONTEXTS
from mlx_vischat.prompt.prompter import MEDIA_MARKER
from mlx_vischat.server.http.wire import ErrorBody
from mlx_vischat.server.models import ServedModel
from mlx_vischat.server.service import CurrentService, Service

router = APIRouter(tags=["Server"])


class Health(BaseModel):
    status: Literal["ok"] = "ok"


class Props(BaseModel):
    media_marker: str
    model: str
    models: list[str] = Field(description="All that are served.")
    vision: bool
    audio: bool
    thinking: bool
    device: str
    context_length: int
    slots: int
    limits: dict[str, int]
    requests: dict[str, int] = Field(description="How many are `running` and `waiting`.")


class ModelEntry(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "mlx-vischat"
    loaded: bool
    # Anthropic's clients read these.
    type: Literal["model"] = "model"
    display_name: str
    created_at: datetime
    lifecycle: Literal["active"] = "active"


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelEntry]
    has_more: Literal[False] = False


@router.get("/health", openapi_extra={"security": []})
@router.get("/v1/health", include_in_schema=False)
async def health() -> Health:
    """Answers once the server takes requests."""
    return Health()


@router.get("/props", responses={"4XX": {"model": ErrorBody}})
async def props(service: CurrentService, model: str | None = None) -> Props:
    """What a model can do, the limits on a request, and how busy the server is."""
    served, settings = service.pool.find(model), service.settings
    abilities: dict[str, Any] = await asyncio.to_thread(lambda: served.abilities)
    limits = {name: getattr(settings, name) for name in ("body_bytes", "images", "pixels", "queue")}
    return Props(
        media_marker=MEDIA_MARKER,
        model=served.name,
        models=[one.name for one in service.pool.models],
        **abilities,
        device=service.device,
        slots=settings.slots,
        limits=limits | {"contexts": MAX_CONTEXTS},
        requests=service.worker.load(),
    )


@router.get("/v1/models")
async def models(service: CurrentService) -> ModelList:
    return ModelList(data=[_entry(one, service) for one in service.pool.models])


@router.get("/v1/models/{name:path}", responses={"4XX": {"model": ErrorBody}})
async def model(name: str, service: CurrentService) -> ModelEntry:
    return _entry(service.pool.find(name, or_first=False), service)


def _entry(model: ServedModel, service: Service) -> ModelEntry:
    return ModelEntry(
        id=model.name,
        display_name=model.name,
        loaded=model.engine is not None,
        created=service.started,
        created_at=datetime.fromtimestamp(service.started, UTC),
    )
