"""What a decoder pass takes: rows, their positions and who attends to whom."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import mlx.core as mx
import numpy as np

from mlx_vischat.decoder.cache import Cache
from mlx_vischat.kernels.mlx.attention import SpanAttention, Visibility

NO_PARENT = -1
# Each chain in a call has a state of its own, which is a few megabytes in published models.
CHAINS_PER_CALL = 16


@dataclass(frozen=True, eq=False)
class Chains:
    """Runs of rows with no fork in them, all of one length, that a recurrence takes in one call."""

    rows: list[list[int]] = field(default_factory=list)
    sources: list[int] = field(default_factory=list)
    """For each chain, which chain of the call before it continues."""
    next_calls: list[Chains] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Branches:
    """Rows that form a tree: each follows the cache and its ancestors. They are never committed.

    Attention takes the tree as a mask, and a recurrence as chains.
    """

    parents: np.ndarray
    """Each row's parent, which is an earlier row, or -1 for a row that follows the cache."""
    scored: np.ndarray
    """The rows whose outputs are wanted."""

    @cached_property
    def depths(self) -> np.ndarray:
        """How many ancestors each row has."""
        return self._lineage.sum(axis=1) - 1

    def mask(self, cached: int, window: int | None) -> np.ndarray:
        """[rows, cached + rows], true at the keys that a row sees."""
        seen = np.hstack([np.ones((len(self.parents), cached), bool), self._lineage])
        if window is None:
            return seen
        key_depths = np.hstack([np.arange(-cached, 0), self.depths])
        return seen & (key_depths > self.depths[:, None] - window)

    @cached_property
    def chains(self) -> list[Chains]:
        """The calls that start from the cache. With those that follow, they hold each row once."""
        children = defaultdict(list)
        for row, parent in enumerate(self.parents.tolist()):
            children[parent].append(row)
        start = Chains([[NO_PARENT]])
        waiting = [start]
        while waiting:
            call = waiting.pop()
            filling: dict[int, Chains] = {}
            for source, before in enumerate(call.rows):
                for row in children[before[-1]]:
                    chain = [row]
                    while len(children[chain[-1]]) == 1:
                        chain += children[chain[-1]]
                    size = len(chain)
                    if size not in filling or len(filling[size].rows) == CHAINS_PER_CALL:
                        filling[size] = Chains()
                        call.next_calls.append(filling[size])
                    filling[size].rows.append(chain)
                    filling[size].sources.append(source)
            waiting += call.next_calls
        return start.next_calls

    @cached_property
    def _lineage(self) -> np.ndarray:
        """[rows, rows], true at a row's ancestors and at itself."""
        lineage = np.eye(len(self.parents), dtype=bool)
        for row, parent in enumerate(self.parents):
            if parent != NO_PARENT:
                lineage[row] |= lineage[parent]
        return lineage


@dataclass(frozen=True)
class Span:
    """Rows [start, stop) of a segment that see each other, as a picture's do in Gemma."""

    start: int
    stop: int
    attention: SpanAttention


@dataclass(frozen=True, eq=False)
class Segment:
    """One sequence's share of a pass. Its results do not depend on the other segments."""

    cache: Cache
    tokens: mx.array
    """An id for each row; 0 where a row is not text."""
    positions: np.ndarray
    """[axes, rows]: time, row and column. A video's times can be fractions."""
    values: mx.array | None = None
    """The input rows; None to look the tokens up."""
    spans: tuple[Span, ...] = ()
    branches: Branches | None = None
    wants_output: bool = True
    """Whether the outputs of the `last_rows` are wanted. Branches name their own."""
    last_rows: int = 1
    has_draft: bool = False
    """Whether its cache may commit only some of the rows."""
    joins_batch: bool = True
    """False to keep its own buffers, since moving into a batch's and out again copies them."""

    def __len__(self) -> int:
        return self.positions.shape[1]

    @property
    def output_rows(self) -> list[int]:
        if self.branches is not None:
            return self.branches.scored.tolist()
        return list(range(len(self))[-self.last_rows :]) if self.wants_output else []

    def attention_calls(
        self, keys: int, window: int | None, outputs_only: bool = False
    ) -> Iterator[tuple[int, int, Visibility]]:
        """The rows, or the output rows alone, in runs that each have one rule."""
        if self.branches is not None:
            mask = self.branches.mask(keys - len(self), window)
            mask = mask[self.branches.scored] if outputs_only else mask
            yield 0, len(mask), Visibility(mask=mask)
            return
        done, rows = 0, self.last_rows if outputs_only else len(self)
        for span in self.spans:
            start, stop = (max(0, row + rows - len(self)) for row in (span.start, span.stop))
            if stop and (span.attention is SpanAttention.ALL_LAYERS or window is not None):
                if start > done:
                    yield done, start, Visibility(causal=True, window=window)
                yield start, stop, Visibility(causal=False, window=window)
                done = stop
        if done < rows:
            yield done, rows, Visibility(causal=True, window=window)
