"""What goes over the wire: JSON bodies, errors and server-sent events."""

from __future__ import annotations

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Callable
from typing import Any, Literal, NamedTuple, NoReturn, TypeVar

from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from mlx_vischat import errors
from mlx_vischat.errors import InvalidInputError

Json = dict[str, Any]
ObjectHook = Callable[[list[tuple[str, Any]]], Any]
Parsed = TypeVar("Parsed")

MAX_VALUES = 500_000
WARNINGS_HEADER = "Vischat-Warnings"
SCHEMA_REFERENCE = "#/components/schemas/{model}"
_CAUSED_BY_REQUEST = (errors.ImageError, InvalidInputError, errors.TemplateError)
_OVERFLOW = "context_length_exceeded"
_OPENAI_ROUTES = ("/v1/chat/", "/v1/responses", "/v1/models", "/v1/audio/")
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    501: "not_supported_error",
    503: "unavailable_error",
}
_ANTHROPIC_TYPES = _TYPES | {408: "timeout_error", 500: "api_error", 503: "overloaded_error"}
_DOCUMENTED_ERRORS = {
    400: "The request is wrong. The message names the entry.",
    401: "The API key is missing or wrong.",
    403: "The Origin or Host is not allowed.",
    404: "The model is not served.",
    413: "The body is too large.",
    429: "The queue is full.",
    503: "The server is stopping.",
}


class CodedError(HTTPException):
    """An error that OpenAI's clients know by its `code`."""

    def __init__(self, status: int, message: str, code: str | None) -> None:
        super().__init__(status, message)
        self.code = code


class ErrorDetail(BaseModel):
    code: int | str | None = Field(description="The status, but on OpenAI's routes a name or null.")
    type: str
    message: str


class ErrorBody(BaseModel):
    error: ErrorDetail


class AnthropicErrorBody(BaseModel):
    type: Literal["error"]
    error: dict[Literal["type", "message"], str]


def operation(
    body: type[BaseModel],
    reply: type[BaseModel],
    form: str = "application/json",
    error: type[BaseModel] = ErrorBody,
) -> Json:
    """The OpenAPI arguments of a route that reads its own body, and may stream its reply."""
    schema = {"$ref": SCHEMA_REFERENCE.format(model=body.__name__)}
    request = {"required": True, "content": {form: {"schema": schema}}}
    replies = {n: {"model": error, "description": why} for n, why in _DOCUMENTED_ERRORS.items()}
    replies[200] = {"model": reply, "content": {"text/event-stream": {}}}
    return {"openapi_extra": {"requestBody": request}, "responses": replies}


async def read_body(
    request: Request, parse: Callable[[Any], Parsed], make_object: ObjectHook | None = None
) -> Parsed:
    """Off the event loop, since a body can hold many megabytes of base64."""
    body, request.state.body = request.state.body, b""
    return await asyncio.to_thread(lambda: parse(_read_json(body, make_object)))


def _read_json(body: bytes, make_object: ObjectHook | None) -> Any:
    """Whatever the Content-Type says, since `curl -d` calls JSON a form."""
    if _has_too_many_values(body):
        raise InvalidInputError(f"The body has more than {MAX_VALUES:,} JSON values. Send less.")
    try:
        return json.loads(body, parse_constant=_refuse_constant, object_pairs_hook=make_object)
    except InvalidInputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"The body is not JSON ({error}). Send a JSON object.") from None


def _has_too_many_values(body: bytes) -> bool:
    """Parsing millions of tiny values would hold every thread up for seconds."""

    def is_over(text: bytes) -> bool:
        return sum(map(text.count, (b",", b"[", b"{"))) > MAX_VALUES

    if not is_over(body):
        return False
    # Leave out the strings. A value has four quotes at most: its own and its key's.
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    return is_over(b"".join(unescaped.split(b'"', 4 * MAX_VALUES)[::2]))


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")


class JsonReply(JSONResponse):
    def render(self, content: Any) -> bytes:
        return _ascii_json(content).encode()


def with_warnings(reply: Response, warnings: list[str]) -> Response:
    """Say what was left out of the media. It goes in a header, as no API's body has a place."""
    if warnings:
        reply.headers[WARNINGS_HEADER] = _ascii_json([text[:300] for text in warnings[:8]])
    return reply


def as_http_error(error: Exception) -> HTTPException:
    """An error that the request did not cause is also logged."""
    if isinstance(error, HTTPException):
        return error
    if isinstance(error, errors.ContextOverflowError):
        return CodedError(400, str(error), _OVERFLOW)
    if isinstance(error, _CAUSED_BY_REQUEST):
        return HTTPException(400, str(error))
    logging.getLogger("uvicorn.error").error("A request failed", exc_info=error)
    if isinstance(error, errors.VischatError):
        return HTTPException(500, str(error))
    return HTTPException(500, f"The server failed ({type(error).__name__}). Its log says why.")


def error_body(error: HTTPException, path: str) -> Json:
    """In the shape of the API that `path` belongs to."""
    status, message, code = error.status_code, error.detail, getattr(error, "code", None)
    if path.startswith("/v1/messages"):
        # Anthropic's own words, on which agents shorten their history.
        message = f"prompt is too long: {message}" if code == _OVERFLOW else message
        kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}
    detail = {
        "code": status,
        "type": _TYPES.get(status, "invalid_request_error"),
        "message": message,
    }
    is_openai = path.startswith(_OPENAI_ROUTES)
    return {"error": detail | {"code": code, "param": None} if is_openai else detail}


def error_reply(error: Exception, path: str) -> Response:
    refusal = as_http_error(error)
    return JsonReply(error_body(refusal, path), refusal.status_code, refusal.headers)


class ServerEvent(NamedTuple):
    """A server-sent event."""

    data: Json | str
    name: str | None = None

    def text(self) -> str:
        data = self.data if isinstance(self.data, str) else _ascii_json(self.data)
        return (f"event: {self.name}\n" if self.name else "") + f"data: {data}\n\n"


def event_stream(
    request: Request,
    events: AsyncIterator[ServerEvent],
    failed: Callable[[HTTPException], ServerEvent],
) -> Response:
    """A failure comes too late for the status line, so `failed` makes it the last event."""

    async def guarded() -> AsyncIterator[str]:
        try:
            async for event in events:
                yield event.text()
        except Exception as error:
            refusal = as_http_error(error)
            request.state.record.cause = refusal.detail
            yield failed(refusal).text()

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(guarded(), headers=headers, media_type="text/event-stream")


def _ascii_json(content: object) -> str:
    """Escapes keep a lone surrogate encodable, and a U+2028 from ending an event's line."""
    return json.dumps(content, allow_nan=False, separators=(",", ":"))
