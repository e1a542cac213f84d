"""What the routes share: the pair, its engine, and the thread that runs it."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Annotated

from fastapi import Depends, Request

from mlx_vischat.api.pair import Pair
from mlx_vischat.engine.requests import Request as EngineRequest
from mlx_vischat.hub.fit import cache_budget
from mlx_vischat.kernels.device import device_name
from mlx_vischat.server.settings import Settings
from mlx_vischat.server.worker import Subscription, Worker


class Service:
    def __init__(self, pair: Pair, settings: Settings) -> None:
        self.pair, self.settings = pair, settings
        self.model_name = pair.model.name
        self.device, self.started = device_name(), int(time.time())
        files = [pair.model.file, *([pair.media_embedder.file] if pair.media_embedder else [])]
        if (budget := settings.cache_bytes) is None:
            budget = cache_budget(files, pair.model.kernels)
        self.engine = pair.model.create_engine(settings.slots, cache_bytes=budget)
        self.worker = Worker(self.engine)

    def start(
        self, request: Request, work: Sequence[EngineRequest], cache_prompt: bool
    ) -> Subscription:
        """Hand work to the engine. It stops when the HTTP request ends."""
        subscription = request.state.record.work = Subscription(work, private=not cache_prompt)
        request.state.cleanup.callback(subscription.cancel)
        self.worker.submit(subscription)
        return subscription

    def close(self, wait_seconds: float) -> bool:
        """Whether the model thread has ended."""
        self.worker.stop()
        return self.worker.join(wait_seconds)


async def _service(request: Request) -> Service:
    return request.app.state.service


CurrentService = Annotated[Service, Depends(_service)]
