"""What a job can ask of a step. A job goes through its stages one after another."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_vischat.decoder.segment import Segment
from mlx_vischat.engine.events import Event
from mlx_vischat.engine.sampling import Draw
from mlx_vischat.engine.scheduler import PendingWork, Work
from mlx_vischat.engine.sequence import UNKNOWN_ROW, SequenceState
from mlx_vischat.prompt.layout import Prompt


class Stage:
    @property
    def is_done(self) -> bool:
        raise NotImplementedError

    def pending(self) -> PendingWork:
        raise NotImplementedError


class Wait(Stage):
    """Does nothing until `is_over()`. An idle engine sleeps on the `future`, if there is one."""

    def __init__(self, is_over: Callable[[], bool], future: Future[Any] | None = None) -> None:
        self._is_over, self.future = is_over, future

    @property
    def is_done(self) -> bool:
        return self._is_over()

    def pending(self) -> PendingWork:
        return PendingWork(Work.WAIT)


class WaitForMemory(Wait):
    def pending(self) -> PendingWork:
        return PendingWork(Work.WAIT_FOR_MEMORY)


class DecoderStage(Stage):
    """Takes part in decoder passes. In each, the engine calls the three methods in order."""

    state: SequenceState

    def segment(self, rows: int) -> Segment:
        """Its share of the pass: at most `rows` rows."""
        raise NotImplementedError

    def queue(self, output: mx.array | None) -> Sequence[mx.array | Draw]:
        """Take its output, not yet computed, and return what the device should start on.

        The output is the logits of the rows that it wants or, in scoring, their hidden states.
        """
        raise NotImplementedError

    def settle(self) -> Sequence[Event]:
        """Wait for the device, and commit the rows that the sequence keeps."""
        raise NotImplementedError


class Prefill(DecoderStage):
    """Adds `rows` to `state`. `keys` are those of the whole sequence once it holds them."""

    def __init__(
        self,
        state: SequenceState,
        rows: Prompt,
        keys: np.ndarray | None = None,
        checkpoints: Iterable[int] = (),
        wants_logits: bool = True,
    ) -> None:
        self.state, self._rest, self._wants_logits = state, rows, wants_logits
        self.keys = np.full(state.length + len(rows), UNKNOWN_ROW) if keys is None else keys
        self.checkpoints = set(checkpoints)
        """The lengths at which to save a checkpoint, for later prompts to start from."""
        self._chunk = rows
        self._logits: mx.array | None = None

    @property
    def is_done(self) -> bool:
        return not len(self._rest)

    def pending(self) -> PendingWork:
        rows = len(self._rest)
        if self.state.needs_checkpoints:
            length = self.state.length
            rows = min([rows, *(stop - length for stop in self.checkpoints if stop > length)])
        return PendingWork(Work.PREFILL, rows, min_rows=self._rest.chunk_size(1))

    def segment(self, rows: int) -> Segment:
        self._chunk, self._rest = self._rest.split(self._rest.chunk_size(rows))
        return self.state.chunk_segment(self._chunk, self._wants_logits and self.is_done)

    def queue(self, output: mx.array | None) -> list[mx.array]:
        self._logits = None if output is None else output[0]
        return [] if self._logits is None else [self._logits]

    def settle(self) -> Sequence[Event]:
        state = self.state
        mx.eval(state.cache.arrays, self._logits)
        keys = self.keys[state.length :][: len(self._chunk)]
        state.commit_chunk(self._chunk, keys, self._logits)
        if state.length in self.checkpoints:
            state.cache.checkpoint()
        return ()
