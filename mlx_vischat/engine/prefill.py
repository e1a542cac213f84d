"""The prefill loop: rows go into a sequence, a chunk at each step."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import mlx.core as mx
import numpy as np

from mlx_vischat.decoder.segment import Segment
from mlx_vischat.engine.events import Event
from mlx_vischat.engine.scheduler import Demand, Work
from mlx_vischat.engine.sequence import UNKNOWN_ROW, SequenceState
from mlx_vischat.engine.stages import DecoderStage
from mlx_vischat.prompt.layout import Prompt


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
        """The lengths that later prompts may want to go back to."""
        self._chunk = rows
        self._logits: mx.array | None = None

    @property
    def is_done(self) -> bool:
        return not len(self._rest)

    def demand(self) -> Demand:
        rows = len(self._rest)
        if self.state.needs_checkpoints:
            length = self.state.length
            rows = min([rows, *(stop - length for stop in self.checkpoints if stop > length)])
        return Demand(Work.PREFILL, rows, least=self._rest.chunk_size(1))

    def segment(self, rows: int) -> Segment:
        self._chunk, self._rest = self._rest.split(self._rest.chunk_size(rows))
        return self.state.chunk_segment(self._chunk, self._wants_logits and self.is_done)

    def queue(self, output: mx.array | None) -> list[mx.array]:
        self._logits = output
        return [] if output is None else [output]

    def settle(self) -> Sequence[Event]:
        state = self.state
        mx.eval(state.cache.arrays, self._logits)
        keys = self.keys[state.length :][: len(self._chunk)]
        state.commit_chunk(self._chunk, keys, self._logits)
        if state.length in self.checkpoints:
            state.cache.checkpoint()
        return ()
