"""The decoder passes of a group of contexts: their own rows, then the rows of the tries."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence

import mlx.core as mx
import numpy as np

from mlx_vischat.decision.debug import trace
from mlx_vischat.decision.trie import Fork
from mlx_vischat.decoder.config import POSITION_AXES
from mlx_vischat.decoder.segment import Branches, Segment
from mlx_vischat.errors import VischatError
from mlx_vischat.prompt.layout import Prompt
from mlx_vischat.runtime.sequence import SequenceState

Odds = dict[Fork, np.ndarray]
"""For each scored fork, the probability of each of its tokens."""
_NO_PARENT = -1


def prefill_together(states: Sequence[SequenceState], prompts: Sequence[Prompt]) -> None:
    decoder = states[0].decoder
    waiting = deque(zip(states, prompts, strict=True))
    while waiting:
        room, chunks = decoder.kernels.prefill_rows, []
        while waiting and room > 0:
            state, prompt = waiting.popleft()
            chunk, rest = prompt.split(prompt.chunk_size(room))
            chunks.append((state, chunk))
            room -= len(chunk)
            if len(rest):
                waiting.appendleft((state, rest))
                break
        trace(f"prefill pass: rows {[len(chunk) for _, chunk in chunks]}")
        decoder([state.chunk_segment(chunk, wants_output=False) for state, chunk in chunks])
        for state, chunk in chunks:
            state.commit_chunk(chunk, None)
        mx.eval([state.arrays for state, _ in chunks])


class BranchRows:
    """The rows that lead to some forks. Paths that start alike share rows."""

    def __init__(self) -> None:
        self.forks: list[Fork] = []
        self._fork_rows: list[int] = []
        self._rows: dict[tuple[int, int], int] = {}

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, fork: Fork) -> None:
        row = _NO_PARENT
        for token in fork.path:
            row = self._rows.setdefault((row, token), len(self._rows))
        self.forks.append(fork)
        self._fork_rows.append(row)

    def segment(self, state: SequenceState) -> Segment:
        branches = Branches(np.array([up for up, _ in self._rows]), np.array(self._fork_rows))
        return Segment(
            state.cache,
            mx.array([token for _, token in self._rows], mx.uint32),
            np.tile(state.position + branches.depths, (POSITION_AXES, 1)),
            branches=branches,
        )


def split_rows(forks: Sequence[Fork], budget: int) -> list[BranchRows]:
    """Pieces of about `budget` rows, as a mask grows with the square of its rows."""
    pieces: list[BranchRows] = []
    for fork in forks:
        if not pieces or len(pieces[-1]) >= budget:
            pieces.append(BranchRows())
        pieces[-1].add(fork)
    return pieces


def score_together(work: Sequence[tuple[SequenceState, BranchRows]]) -> Iterator[Odds]:
    """One pass. The rows follow each context's cache uncommitted, so they leave no trace."""
    decoder = work[0][0].decoder
    trace(f"scoring pass: (position, rows) {[(s.position, len(rows)) for s, rows in work]}")
    hidden = decoder([rows.segment(state) for state, rows in work])
    assert hidden is not None
    allowed = np.unique([token for _, rows in work for fork in rows.forks for token in fork.tokens])
    logits = np.array(decoder.logits(hidden, mx.array(allowed, mx.uint32)))
    if not np.isfinite(logits).all():
        raise VischatError(
            "The decoder's output is not finite. Load it with --dtype float32 "
            '(dtype="float32" in Python).'
        )
    by_fork = iter(logits)
    for _, rows in work:
        yield {f: _softmax(next(by_fork)[np.searchsorted(allowed, f.tokens)]) for f in rows.forks}


def _softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits.astype(np.float64) - logits.max())
    return weights / weights.sum()
