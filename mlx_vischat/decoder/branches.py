"""A tree of rows, as attention sees it (a mask) and as a recurrence does (chains)."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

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
    """Rows that form a tree: each follows the cache and its ancestors. They are never committed."""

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
