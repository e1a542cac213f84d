"""How many tokens to draft: the number that gives most tokens a second, by measured costs.

A pass with drafts gives each reply one token and its accepted ones, and takes longer than a plain
pass. Costs are kept as multiples of a plain pass, so they hold as the context and the load change.
"""

from __future__ import annotations

import time
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from functools import partial
from statistics import median_low
from typing import NamedTuple

import numpy as np

from mlx_vischat.decoder.draft_heads import DraftHead
from mlx_vischat.decoder.state import MAX_DRAFT
from mlx_vischat.engine.draft_sources import (
    DraftSource,
    HeadSource,
    HitRate,
    Lookup,
    acceptance,
)
from mlx_vischat.engine.sequence import SequenceState

# Until they are measured, the cost of another row and of a head's guess. Both are on the low
# side, so that a draft which might pay is tried.
_ROW_COST, _HEAD_COST = 0.15, 0.1
# Hit rates are estimates, and the length that looks best tends to have a lucky one. So a draft must
# gain this much even if its rows cost a fifth more. Leaving a batch's buffers also copies caches.
_CAUTION, _MARGIN, _MARGIN_IN_SHARED_BUFFERS = 1.2, 1.02, 1.15
# In passes: how often a plain one must be timed, and how often the oldest cost is dropped.
_TIME_PLAIN_EVERY, _FORGET_EVERY = 32, 256


class PassCosts:
    """The time of a decode pass, by its number of replies and of drafted rows."""

    def __init__(self) -> None:
        self._plain: defaultdict[int, deque[float]] = defaultdict(partial(deque, maxlen=3))
        self._ratios: dict[tuple[int, int], deque[float]] = {}
        """By replies and drafted rows, the one that was measured longest ago first."""
        self._head: deque[float] = deque(maxlen=5)
        self._last_shape, self._passes, self._timed_plain_at = (0, 0), 0, 0

    def needs_plain_pass(self, replies: int) -> bool:
        """Whether to leave out drafts, so as to time what their costs are a multiple of."""
        every = _TIME_PLAIN_EVERY if self._plain[replies] else 2
        return self._passes - self._timed_plain_at >= every

    def record(self, replies: int, drafted: int, seconds: float) -> None:
        self._passes += 1
        plain, shape = self._plain[replies], (replies, drafted)
        if drafted and plain:
            self._ratios[shape] = self._ratios.pop(shape, deque(maxlen=5))
            self._ratios[shape].append(seconds / median_low(plain))
        elif not drafted and shape == self._last_shape:
            # On a GPU a plain pass waits for the one before it, so only a second one can be timed.
            plain.append(seconds)
            self._timed_plain_at = self._passes
        self._last_shape = shape
        # Otherwise one slow moment would rule a length out for ever.
        if self._passes % _FORGET_EVERY == 0 and self._ratios:
            del self._ratios[next(iter(self._ratios))]

    def record_head(self, seconds: float) -> None:
        self._head.append(seconds)

    def of_rows(self, replies: int, most: int) -> np.ndarray:
        """The costs of 0 to `most` drafted rows, interpolated between those that were measured."""
        # A shape's first pass may include compiling, so it takes two to count.
        known = {0: 1.0} | {
            drafted: max(1.0, median_low(ratios))
            for (count, drafted), ratios in self._ratios.items()
            if count == replies and len(ratios) > 1
        }
        slope = _ROW_COST / (1 + _ROW_COST * (replies - 1))
        # Kernels change at powers of two, so each of those is assumed cheap until it is tried.
        for drafted in (2**power - 1 for power in range(1, most.bit_length() + 1)):
            below = max(rows for rows in known if rows < drafted)
            known.setdefault(drafted, known[below] + slope * (drafted - below))
        sizes = sorted(known)
        return np.interp(np.arange(most + 1), sizes, [known[size] for size in sizes])

    def of_head(self, replies: int) -> float:
        """The cost of one guess of the head."""
        if len(self._head) < 2 or not self._plain[replies]:
            return _HEAD_COST
        return median_low(self._head) / median_low(self._plain[replies])


class Offer(NamedTuple):
    """A reply's sources, and the most tokens that it has room to draft."""

    sources: Sequence[DraftSource]
    limit: int


class Drafter:
    """A model's draft head, if it has one, and what its replies have shown of costs and hits."""

    def __init__(self, head: DraftHead | None = None, shares_buffers: bool = False) -> None:
        self.head, self.costs, self._shares_buffers = head, PassCosts(), shares_buffers
        self._head_rates = [HitRate(prior) for prior in (0.7, 0.6, 0.5)]

    def sources(self, state: SequenceState) -> list[DraftSource]:
        """The sources that every reply has, for one that starts where `state` ends."""
        sources: list[DraftSource] = [Lookup(np.maximum(state.keys, -1))]
        if self.head is not None and self.head.has_followed(state.cache):
            sources.append(HeadSource(partial(self._run_head, state), self._head_rates))
        return sources

    def plan(self, offers: Sequence[Offer]) -> dict[int, tuple[DraftSource, int]]:
        """By index, the replies that should draft in the next pass: from what, and how much."""
        if self.costs.needs_plain_pass(len(offers)):
            return {}
        replies, chosen, rows = len(offers), {}, []
        for index, (sources, limit) in enumerate(offers):
            drafts = [(source, acceptance(source, min(limit, MAX_DRAFT))) for source in sources]
            if drafts := [(source, chances) for source, chances in drafts if chances]:
                extra = {
                    source: self.costs.of_head(replies) * isinstance(source, HeadSource)
                    for source, _ in drafts
                }
                chosen[index], chances = max(drafts, key=lambda d: _worth(d[1], extra[d[0]]))
                rows += [(chance, extra[chosen[index]], index) for chance in chances]
        if not rows:
            return {}
        # A draft's chances fall, so taking the likeliest rows always takes the starts of drafts.
        rows.sort(key=lambda row: -row[0])
        tokens = replies + np.cumsum([chance for chance, _, _ in rows])
        costs = self.costs.of_rows(replies, len(rows))[1:] + np.cumsum([row[1] for row in rows])
        best = int((tokens / costs).argmax())
        margin = _MARGIN_IN_SHARED_BUFFERS if self._shares_buffers and replies > 1 else _MARGIN
        if tokens[best] / replies < margin * (1 + _CAUTION * (costs[best] - 1)):
            return {}
        lengths = Counter(index for _, _, index in rows[: best + 1])
        return {index: (chosen[index], length) for index, length in lengths.items()}

    def _run_head(self, state: SequenceState, token: int, length: int) -> list[int]:
        assert self.head is not None
        started = time.perf_counter()
        tokens = self.head.draft(state.decoder, state.cache, state.cursor.position, token, length)
        self.costs.record_head((time.perf_counter() - started) / length)
        return tokens


def _worth(chances: Sequence[float], head_cost: float) -> float:
    """Roughly the passes that a draft saves, to choose between one reply's sources."""
    return sum(max(0.0, chance - _ROW_COST - head_cost) for chance in chances)
