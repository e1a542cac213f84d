"""The one thread that runs the models, and the way to it from the event loop."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress

import mlx.core as mx
from starlette import requests as http
from starlette.exceptions import HTTPException

from mlx_vischat.api.pair import Pair
from mlx_vischat.engine.engine import RequestGroup
from mlx_vischat.engine.events import Event, Failed, LastEvent, Scored, Started, Usage
from mlx_vischat.engine.requests import Request
from mlx_vischat.server.http.guards import cache_scope
from mlx_vischat.server.http.wire import CodedError, as_http_error
from mlx_vischat.server.models import ModelPool, ServedModel
from mlx_vischat.server.settings import Settings


class Subscription:
    """One client's requests. Iterating on the event loop gives (number, event) until all end.

    The first request that fails raises an HTTPException.
    """

    def __init__(
        self, model: ServedModel, requests: Sequence[Request], group: RequestGroup
    ) -> None:
        self.model = model
        self.requests, self.group = requests, group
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
        self.send(_detached(error))
        self.cancel()


class ModelLease:
    """One HTTP request's hold on a model, which stays loaded until the lease is released."""

    def __init__(self, model: ServedModel, worker: Worker, settings: Settings) -> None:
        self.model, self.name, self.settings, self._worker = model, model.name, settings, worker
        self.is_granted = self.is_released = False
        self.answer: Future[None] = Future()
        self.answer.set_running_or_notify_cancel()  # A client that leaves releases it instead.

    @property
    def pair(self) -> Pair:
        assert self.model.pair is not None
        return self.model.pair

    def start(
        self, request: http.Request, work: Sequence[Request], cache_prompt: bool = True
    ) -> Subscription:
        """Hand work to the engine. It stops when the HTTP request ends."""
        group = RequestGroup(private=not cache_prompt, scope=cache_scope(request))
        subscription = request.state.record.work = Subscription(self.model, work, group)
        request.state.cleanup.callback(subscription.cancel)
        self._worker.submit(subscription)
        return subscription


class Worker:
    """Loads the models that leases ask for, and steps their engines in turn."""

    def __init__(self, pool: ModelPool) -> None:
        self._pool = pool
        self._changed = threading.Condition()
        self._stopping = self._has_news = self._is_loading = False
        self._leases: list[ModelLease] = []
        self._arrived: list[Subscription] = []
        self._submitted: dict[RequestGroup, Subscription] = {}
        self._thread = threading.Thread(target=self._run, name="vischat-model", daemon=True)
        self._thread.start()

    def load(self) -> dict[str, int]:
        """How many clients' requests run, and how many wait."""
        with self._changed:
            engines = [model.engine for model in self._pool.models]
            running = {group for engine in engines if engine for group in engine.running}
            everyone = (*self._submitted.values(), *self._arrived)
            waiting = sum(not (one.cancelled or one.group in running) for one in everyone)
            return {"running": len(running), "waiting": waiting + len(self._waiting_leases())}

    def lease(self, lease: ModelLease) -> None:
        """Its `answer` comes once its model is loaded."""
        with self._news():
            self._leases.append(lease)
            # With nobody waiting, no model is about to be unloaded.
            if lease.model.engine and self._waiting_leases() == [lease] and not self._is_loading:
                _grant(lease)

    def release(self, lease: ModelLease) -> None:
        with suppress(HTTPException), self._news():
            lease.is_released = True

    def submit(self, subscription: Subscription) -> None:
        with self._news():
            self._arrived.append(subscription)

    def stop(self) -> None:
        """Every client hears at once. The thread ends after the step that it is in."""
        with self._changed:
            self._stopping = True
            for subscription in (*self._submitted.values(), *self._arrived):
                subscription.fail(_stopping())
            for lease in self._waiting_leases():
                _refuse(lease, _stopping())
            self._changed.notify()

    def join(self, seconds: float) -> bool:
        """Whether the thread has ended."""
        self._thread.join(seconds)
        return not self._thread.is_alive()

    @contextmanager
    def _news(self) -> Iterator[None]:
        with self._changed:
            if self._stopping:
                raise _stopping()
            yield
            self._has_news = True
            self._changed.notify()

    def _waiting_leases(self) -> list[ModelLease]:
        return [one for one in self._leases if not (one.is_granted or one.is_released)]

    def _run(self) -> None:
        while self._take_arrivals():
            self._serve_leases()
            for model in self._pool.loaded:
                self._step(model)
        for group, subscription in self._submitted.items():
            if engine := subscription.model.engine:
                engine.cancel(group)  # Or the process would wait for a clip to be decoded.
        mx.clear_streams()

    def _take_arrivals(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._stopping or self._submitted or self._has_news)
            self._has_news = False
            while self._arrived:
                one = self._arrived.pop(0)
                if (engine := one.model.engine) and not one.cancelled:
                    self._submitted[engine.submit(one.requests, one.group)] = one
            return not self._stopping

    def _serve_leases(self) -> None:
        """In order of arrival. A model that has to make room takes no more, so nobody starves."""
        with self._changed:
            for lease in self._leases:
                if lease.is_granted:
                    self._pool.mark_used(lease.model)
            self._leases = [lease for lease in self._leases if not lease.is_released]
            wanted, leaving = None, []
            for lease in self._waiting_leases():
                if lease.model.engine is None and wanted is None:
                    wanted, leaving = lease.model, self._pool.to_unload(lease.model, self._busy())
                elif lease.model.engine is not None and lease.model not in leaving:
                    _grant(lease)
            if wanted is None or self._busy().intersection(leaving):
                return
            self._is_loading = True
        failure = None
        try:
            self._pool.load(wanted, leaving)
        except Exception as error:
            failure = _detached(error)
        with self._changed:
            self._is_loading, self._has_news = False, True
            for lease in self._waiting_leases():
                if lease.model is wanted:
                    if failure:
                        _refuse(lease, failure)
                    else:
                        _grant(lease)

    def _busy(self) -> set[ServedModel]:
        held = [lease for lease in self._leases if lease.is_granted]
        return {one.model for one in held} | {one.model for one in self._submitted.values()}

    def _step(self, model: ServedModel) -> None:
        engine, own = model.engine, {g: s for g, s in self._submitted.items() if s.model is model}
        if engine is None or not own:
            return
        try:
            for group, subscription in own.items():
                if subscription.cancelled:
                    engine.cancel(group)
            for group, number, event in engine.step():
                if isinstance(event, Failed):
                    own[group].fail(event.error)
                else:
                    own[group].send((number, event))
        except Exception as error:  # The engine's own fault: a request's is an event.
            for subscription in own.values():
                subscription.fail(error)
        with self._changed:
            for group in own:
                if group not in engine:
                    del self._submitted[group]
                    self._has_news = True


def _grant(lease: ModelLease) -> None:
    lease.is_granted = True
    lease.answer.set_result(None)


def _refuse(lease: ModelLease, error: HTTPException) -> None:
    lease.is_released = True
    lease.answer.set_exception(error)


def _detached(error: Exception) -> HTTPException:
    """A new exception, since the traceback of the old one holds on to arrays."""
    refusal = as_http_error(error)
    return CodedError(refusal.status_code, refusal.detail, getattr(refusal, "code", None))


def _stopping() -> HTTPException:
    return HTTPException(503, "The server is stopping. Send the request again once it is back.")
