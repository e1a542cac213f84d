"""A POST's bounded body, its place in the queue, and an end if its client stalls or leaves."""

from __future__ import annotations

import asyncio
from contextlib import ExitStack

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mlx_vischat.server.http.wire import error_reply
from mlx_vischat.server.settings import Settings

STALL_SECONDS = 30.0
# A body that trickles in more slowly than this counts as stalled.
_SLOWEST_BYTES_A_SECOND = 10_000


class Intake:
    """Routes find the body in `request.state.body`, and put what must end with the request on
    `request.state.cleanup`."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings = app, settings
        self._admitted = 0
        self._arriving_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST":
            await self._app(scope, receive, send)
            return
        request = Request(scope, receive)
        with ExitStack() as request.state.cleanup:
            try:
                self._check_size(int(request.headers.get("content-length", 0)))
                request.state.body = await self._read_body(request)
                self._admit(request.state.cleanup)
            except HTTPException as refusal:
                await error_reply(refusal, scope["path"])(scope, receive, send)
            except ClientDisconnect:
                pass
            else:
                await self._run_while_connected(scope, receive, send)

    def _admit(self, cleanup: ExitStack) -> None:
        if self._admitted >= self._settings.slots + self._settings.queue:
            raise _busy(
                f"The queue of {self._settings.queue} requests is full. Try again shortly, "
                "or start the server with a larger --max-queue."
            )
        self._admitted += 1
        cleanup.callback(self._leave)

    def _leave(self) -> None:
        self._admitted -= 1

    def _check_size(self, size: int) -> None:
        if size > self._settings.body_bytes:
            raise HTTPException(
                413,
                f"The body is over the limit of {self._settings.body_bytes:,} bytes. Send fewer "
                "or smaller pictures, or start the server with a larger --max-body-mb.",
            )

    async def _read_body(self, request: Request) -> bytes:
        """A body takes no place in the queue until it is whole, so stalled ones keep nobody out."""
        settings, loop = self._settings, asyncio.get_running_loop()
        body, started = bytearray(), loop.time()
        try:
            async with asyncio.timeout(STALL_SECONDS) as limit:
                async for chunk in request.stream():
                    body += chunk
                    self._arriving_bytes += len(chunk)
                    self._check_size(len(body))
                    if (
                        self._arriving_bytes
                        > (settings.slots + settings.queue) * settings.body_bytes
                    ):
                        raise _busy("Too many large uploads are under way. Try again shortly.")
                    earned = started + len(body) / _SLOWEST_BYTES_A_SECOND
                    limit.reschedule(min(earned, loop.time()) + STALL_SECONDS)
        except TimeoutError:
            raise HTTPException(408, "The body stopped arriving. Send the request again.") from None
        finally:
            self._arriving_bytes -= len(body)
        return bytes(body)

    async def _run_while_connected(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def never() -> dict[str, str]:
            return await asyncio.Future()

        stalled = asyncio.get_running_loop().create_future()

        async def send_or_give_up(message: Message) -> None:
            """Sending waits while the client's buffers are full."""
            limit = stalled.get_loop().call_later(STALL_SECONDS, stalled.cancel)
            try:
                await send(message)
            finally:
                limit.cancel()

        # After the body, the only message left to receive is the disconnect.
        ended = asyncio.ensure_future(receive())
        route = asyncio.ensure_future(self._app(scope, never, send_or_give_up))
        try:
            await asyncio.wait((ended, route, stalled), return_when=asyncio.FIRST_COMPLETED)
            if route.done():
                route.result()
        finally:
            ended.cancel()
            route.cancel()


def _busy(message: str) -> HTTPException:
    return HTTPException(429, message, {"Retry-After": "1"})
