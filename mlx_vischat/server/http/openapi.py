"""Describe routes that read their own bodies."""

from __future__ import annotations

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from mlx_vischat.server.http.errors import DOCUMENTED_ERRORS

_REFERENCE = "#/components/schemas/{model}"


def operation(body: type[BaseModel], reply: type[BaseModel]) -> dict[str, Any]:
    """The arguments for a route that answers with `reply`, or with a stream of events."""
    request = {"application/json": {"schema": {"$ref": _REFERENCE.format(model=body.__name__)}}}
    return {
        "openapi_extra": {"requestBody": {"required": True, "content": request}},
        "responses": {
            200: {"model": reply, "content": {"text/event-stream": {}}},
            **DOCUMENTED_ERRORS,
        },
    }


def describe(app: FastAPI, bodies: list[type[BaseModel]], has_key: bool) -> None:
    """Add to the spec what FastAPI can't see: the bodies' schemas and the API key."""
    generate = app.openapi

    def completed() -> dict[str, Any]:
        spec = generate()
        models = [(body, "validation") for body in bodies]
        _, schemas = models_json_schema(models, ref_template=_REFERENCE)  # type: ignore[arg-type]
        spec["components"]["schemas"] |= schemas["$defs"]
        if has_key:
            spec["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
            spec["security"] = [{"key": []}]
        return spec

    app.openapi = completed  # type: ignore[method-assign]
