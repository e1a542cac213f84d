"""Every failure, as a status and the protocol's error body."""

from __future__ import annotations

import logging
from typing import Any

from pydantic import BaseModel
from starlette.exceptions import HTTPException

from mlx_vischat.errors import (
    ContextOverflowError,
    ImageError,
    InvalidInputError,
    TemplateError,
    VischatError,
)

_CAUSED_BY_REQUEST = (ContextOverflowError, ImageError, InvalidInputError, TemplateError)
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "unavailable_error",
}


class ErrorDetail(BaseModel):
    code: int
    type: str
    message: str


class ErrorBody(BaseModel):
    error: ErrorDetail


DOCUMENTED_ERRORS: dict[int | str, dict[str, Any]] = {
    status: {"model": ErrorBody, "description": description}
    for status, description in {
        400: "The request is wrong. The message names the entry.",
        401: "The API key is missing or wrong.",
        403: "The Origin or Host is not allowed.",
        413: "The body is too large.",
        429: "The queue is full.",
        503: "The server is stopping.",
    }.items()
}


def as_http_error(error: Exception) -> HTTPException:
    """A fault that is not the request's goes to the log."""
    if isinstance(error, HTTPException):
        return error
    if isinstance(error, _CAUSED_BY_REQUEST):
        return HTTPException(400, str(error))
    logging.getLogger("uvicorn.error").error("A request failed", exc_info=error)
    if isinstance(error, VischatError):
        return HTTPException(500, str(error))
    return HTTPException(500, f"The server failed ({type(error).__name__}). Its log says why.")


def error_body(error: HTTPException) -> dict[str, Any]:
    kind = _TYPES.get(error.status_code, "invalid_request_error")
    return {"error": {"code": error.status_code, "type": kind, "message": error.detail}}
