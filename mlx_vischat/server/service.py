"""What the routes share: the models, and the thread that runs them."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from typing import Annotated

from fastapi import Depends, Request

from mlx_vischat.api.pair import Pair
from mlx_vischat.kernels.device import device_name
from mlx_vischat.server.models import ModelPool, ServedModel
from mlx_vischat.server.settings import Settings
from mlx_vischat.server.worker import ModelLease, Worker


class Service:
    def __init__(self, models: Pair | Sequence[ServedModel], settings: Settings) -> None:
        models = [ServedModel.of(models)] if isinstance(models, Pair) else models
        self.pool, self.settings = ModelPool(models, settings), settings
        self.device, self.started = device_name(), int(time.time())
        for model in models:
            if model.pair is not None:
                self.pool.load(model)
        self.worker = Worker(self.pool)

    async def acquire(self, request: Request, name: str | None) -> ModelLease:
        """The model of that name, which stays loaded until the HTTP request ends."""
        lease = ModelLease(self.pool.find(name), self.worker, self.settings)
        request.state.cleanup.callback(self.worker.release, lease)
        self.worker.lease(lease)
        await asyncio.wrap_future(lease.answer)
        return lease

    def close(self, wait_seconds: float) -> bool:
        """Whether the model thread has ended."""
        self.worker.stop()
        return self.worker.join(wait_seconds)


async def _service(request: Request) -> Service:
    return request.app.state.service


CurrentService = Annotated[Service, Depends(_service)]
