"""The routes that describe the server. None of them waits for the model."""

from __future__ import annotations

from typing import Literal

from fastapi import APIRouter, HTTPException
from pydantic import BaseModel, Field

from mlx_vischat.decision.request import MAX_CONTEXTS
from mlx_vischat.prompt.prompter import MEDIA_MARKER
from mlx_vischat.server.http.wire import ErrorBody
from mlx_vischat.server.service import CurrentService

router = APIRouter(tags=["Server"])


class Health(BaseModel):
    status: Literal["ok"] = "ok"


class Props(BaseModel):
    media_marker: str
    model: str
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


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelEntry]


@router.get("/health", openapi_extra={"security": []})
@router.get("/v1/health", include_in_schema=False)
async def health() -> Health:
    """Answers once the model is loaded."""
    return Health()


@router.get("/props")
async def props(service: CurrentService) -> Props:
    """What the model can do, the limits on a request, and how busy the server is."""
    model, settings = service.pair.model, service.settings
    limits = {name: getattr(settings, name) for name in ("body_bytes", "images", "pixels", "queue")}
    return Props(
        media_marker=MEDIA_MARKER,
        model=service.model_name,
        vision=service.pair.embedder is not None,
        audio=service.pair.audio_embedder is not None,
        thinking=model.template.reasoning is not None,
        device=service.device,
        context_length=model.context_length,
        slots=settings.slots,
        limits=limits | {"contexts": MAX_CONTEXTS},
        requests=service.worker.load(),
    )


@router.get("/v1/models")
async def models(service: CurrentService) -> ModelList:
    return ModelList(data=[ModelEntry(id=service.model_name, created=service.started)])


@router.get("/v1/models/{name:path}", responses={"4XX": {"model": ErrorBody}})
async def model(name: str, service: CurrentService) -> ModelEntry:
    if name != service.model_name:
        raise HTTPException(404, f"No model has that id. This server has {service.model_name}.")
    return ModelEntry(id=name, created=service.started)
