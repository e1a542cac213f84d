"""What a job can ask of a step. A job goes through its stages one after another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import mlx.core as mx

from mlx_vischat.decoder.segment import Segment
from mlx_vischat.engine.events import Event
from mlx_vischat.engine.scheduler import Demand, Work
from mlx_vischat.engine.sequence import SequenceState


class Stage:
    @property
    def is_done(self) -> bool:
        raise NotImplementedError

    def demand(self) -> Demand:
        raise NotImplementedError


class Wait(Stage):
    """Lets other jobs run until another job, or the `future` of another thread, is far enough."""

    def __init__(self, is_over: Callable[[], bool], future: Future[Any] | None = None) -> None:
        self._is_over, self.future = is_over, future

    @classmethod
    def for_future(cls, future: Future[Any]) -> Wait:
        return cls(future.done, future)

    @property
    def is_done(self) -> bool:
        return self._is_over()

    def demand(self) -> Demand:
        return Demand(Work.WAIT)


class DecoderStage(Stage):
    """Takes part in decoder passes. In each, the engine calls the three methods in order."""

    state: SequenceState

    def segment(self, rows: int) -> Segment:
        """Its share of the pass: at most `rows` rows."""
        raise NotImplementedError

    def queue(self, output: mx.array | None) -> list[mx.array]:
        """Take its output, not yet computed, and return what the device should start on.

        The output is its last row's logits or, in scoring, its scored rows' hidden states.
        """
        raise NotImplementedError

    def settle(self) -> Sequence[Event]:
        """Wait for the device, and commit what counts."""
        raise NotImplementedError
