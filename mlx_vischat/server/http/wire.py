"""JSON and server-sent events, in and out."""

from __future__ import annotations

import json
from collections.abc import AsyncIterator, Callable
from typing import Any, NoReturn

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from mlx_vischat.errors import InvalidInputError
from mlx_vischat.server.http.errors import as_http_error, error_body

ObjectHook = Callable[[list[tuple[str, Any]]], Any]

MAX_VALUES = 500_000


def read_json(body: bytes, make_object: ObjectHook | None = None) -> Any:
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


def error_reply(error: Exception) -> Response:
    refusal = as_http_error(error)
    return JsonReply(error_body(refusal), refusal.status_code, refusal.headers)


def event(data: object, name: str | None = None) -> str:
    return (f"event: {name}\n" if name else "") + f"data: {_ascii_json(data)}\n\n"


def event_stream(
    request: Request,
    events: AsyncIterator[str],
    failed: Callable[[HTTPException], str] = lambda error: event(error_body(error)),
) -> Response:
    """A failure comes too late for the status line, so `failed` makes it the last event."""

    async def guarded() -> AsyncIterator[str]:
        try:
            async for text in events:
                yield text
        except Exception as error:
            refusal = as_http_error(error)
            request.state.record.cause = refusal.detail
            yield failed(refusal)

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(guarded(), headers=headers, media_type="text/event-stream")


def _ascii_json(content: object) -> str:
    """Escapes keep a lone surrogate encodable, and a U+2028 from ending an event's line."""
    return json.dumps(content, allow_nan=False, separators=(",", ":"))
