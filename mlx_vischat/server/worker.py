"""The one thread that steps the engine, and the way to it from the event loop."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Sequence
from contextlib import suppress

import mlx.core as mx
from starlette.exceptions import HTTPException

from mlx_vischat.engine.engine import Engine, RequestGroup
from mlx_vischat.engine.events import Event, Failed, LastEvent, Scored, Started, Usage
from mlx_vischat.engine.requests import Request
from mlx_vischat.server.http.wire import as_http_error


class Subscription:
    """One client's requests. Iterating on the event loop gives (number, event) until all end.

    The first request that fails raises an HTTPException.
    """

    def __init__(self, requests: Sequence[Request], private: bool) -> None:
        self.requests, self.group = requests, RequestGroup(private)
        self.usages: list[Usage] = []
        self.cancelled = False
        self._unfinished = len(requests)
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[tuple[int, Event] | HTTPException] = asyncio.Queue()

    def __aiter__(self) -> Subscription:
        return self

    async def __anext__(self) -> tuple[int, Event]:
        if not self._unfinished:
            raise StopAsyncIteration
        item = await self._events.get()
        if isinstance(item, HTTPException):
            raise item
        event = item[1]
        self._unfinished -= isinstance(event, LastEvent)
        if isinstance(event, Started | Scored):
            self.usages.append((event.completion if isinstance(event, Started) else event).usage)
        return item

    def cancel(self) -> None:
        self.cancelled = True

    def send(self, item: tuple[int, Event] | HTTPException) -> None:
        with suppress(RuntimeError):  # The loop has closed, so nobody is listening.
            self._loop.call_soon_threadsafe(self._events.put_nowait, item)

    def fail(self, error: Exception) -> None:
        # A new exception, since the traceback of the old one holds on to the job's arrays.
        refusal = as_http_error(error)
        self.send(HTTPException(refusal.status_code, refusal.detail))
        self.cancel()


class Worker:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._changed = threading.Condition()
        self._stopping = False
        self._arrived: list[Subscription] = []
        self._submitted: dict[RequestGroup, Subscription] = {}
        self._thread = threading.Thread(target=self._run, name="vischat-model", daemon=True)
        self._thread.start()

    def load(self) -> dict[str, int]:
        """How many clients' requests run, and how many wait."""
        with self._changed:
            running = self._engine.running
            everyone = (*self._submitted.values(), *self._arrived)
            waiting = sum(not (one.cancelled or one.group in running) for one in everyone)
            return {"running": len(running), "waiting": waiting}

    def submit(self, subscription: Subscription) -> None:
        with self._changed:
            if self._stopping:
                raise _stopping()
            self._arrived.append(subscription)
            self._changed.notify()

    def stop(self) -> None:
        """Every client hears at once. The thread ends after the step that it is in."""
        with self._changed:
            self._stopping = True
            for subscription in (*self._submitted.values(), *self._arrived):
                subscription.fail(_stopping())
            self._changed.notify()

    def join(self, seconds: float) -> bool:
        """Whether the thread has ended."""
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _run(self) -> None:
        while self._take_arrivals():
            try:
                self._step()
            except Exception as error:  # The engine's own fault: a request's is an event.
                for subscription in self._submitted.values():
                    subscription.fail(error)
        mx.clear_streams()

    def _take_arrivals(self) -> bool:
        with self._changed:
            self._submitted = {t: s for t, s in self._submitted.items() if t in self._engine}
            self._changed.wait_for(lambda: self._stopping or self._submitted or self._arrived)
            while self._arrived:
                one = self._arrived.pop(0)
                self._submitted[self._engine.submit(one.requests, one.group)] = one
            return not self._stopping

    def _step(self) -> None:
        for group, subscription in self._submitted.items():
            if subscription.cancelled:
                self._engine.cancel(group)
        for group, number, event in self._engine.step():
            if isinstance(event, Failed):
                self._submitted[group].fail(event.error)
            else:
                self._submitted[group].send((number, event))


def _stopping() -> HTTPException:
    return HTTPException(503, "The server is stopping. Send the request again once it is back.")
