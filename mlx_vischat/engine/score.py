"""Scoring queries after a prompt, in passes of bounded size that feed each row once."""

from __future__ import annotations

from collections.abc import Generator, Sequence

import mlx.core as mx
import numpy as np

from mlx_vischat.decoder.config import POSITION_AXES
from mlx_vischat.decoder.segment import Branches, Segment
from mlx_vischat.engine.events import Event
from mlx_vischat.engine.requests import ROOT, Query, QueryTree
from mlx_vischat.engine.sampling import require_finite
from mlx_vischat.engine.scheduler import PendingWork, Work
from mlx_vischat.engine.sequence import SequenceState
from mlx_vischat.engine.stages import DecoderStage, Prefill, Stage
from mlx_vischat.prompt.layout import Run, lay_out

# The logits of a whole vocabulary take up to a megabyte a row.
_ROWS_OF_LOGITS = 64


def score_tree(
    state: SequenceState, tree: QueryTree, over_vocabulary: bool
) -> Generator[Stage, None, dict[Query, np.ndarray]]:
    """The stages that score the whole tree, which leave `state` as it was.

    Subtrees that fit in a pass are scored as branches. The trunk of a larger one is prefilled
    into a fork, and the subtrees that grow from it are scored after that.
    """
    scores: dict[Query, np.ndarray] = {}
    budget = state.decoder.kernels.prefill_rows
    waiting = [(state, tree.pieces(range(len(tree)), budget))]
    while waiting:
        before, pieces = waiting[-1]
        if (rows := next(pieces, None)) is None:
            waiting.pop()
        elif len(rows) <= budget:
            yield (branches := Score(before, tree, rows, over_vocabulary))
            scores |= branches.scores
        else:
            trunk, fork = tree.trunk(rows), before.fork()
            queries = tree.queries.get(trunk[-1], [])
            tokens = lay_out([Run(tree.tokens[trunk.start : trunk.stop])])
            yield Prefill(fork, tokens, wants_logits=bool(queries))
            for query in queries:
                logits = fork.require_logits()
                total = float(mx.logsumexp(logits)) if over_vocabulary else None
                scores[query] = _log_softmax(np.array(logits)[list(query.candidates)], total)
            waiting.append((fork, tree.pieces(range(trunk.stop, rows.stop), budget)))
    return scores


class Score(DecoderStage):
    """One pass over some whole subtrees. Their rows are never committed, so they leave no trace."""

    def __init__(
        self, state: SequenceState, tree: QueryTree, rows: range, over_vocabulary: bool
    ) -> None:
        self.state, self._tree, self._rows = state, tree, rows
        self._over_vocabulary = over_vocabulary
        self._scored = [row for row in rows if row in tree.queries]
        self._candidates = np.unique(
            [token for row in self._scored for q in tree.queries[row] for token in q.candidates]
        )
        self._results: list[mx.array] = []
        self.scores: dict[Query, np.ndarray] = {}

    @property
    def is_done(self) -> bool:
        return bool(self.scores)

    def pending(self) -> PendingWork:
        return PendingWork(
            Work.SCORE, len(self._rows), len(self._rows), held_rows=self.state.length
        )

    def segment(self, rows: int) -> Segment:
        start, stop = self._rows.start, self._rows.stop
        parents = np.maximum(self._tree.parents[start:stop] - start, ROOT)
        branches = Branches(parents, np.array(self._scored) - start)
        positions = np.tile(self.state.cursor.position + branches.depths, (POSITION_AXES, 1))
        tokens = mx.array(self._tree.tokens[start:stop], mx.uint32)
        return Segment(self.state.cache, tokens, positions, branches=branches)

    def queue(self, output: mx.array | None) -> list[mx.array]:
        assert output is not None
        decoder, candidates = self.state.decoder, mx.array(self._candidates, mx.uint32)
        if not self._over_vocabulary:
            self._results = [decoder.logits(output, candidates)]
            return self._results
        picked, totals = [], []
        for start in range(0, len(output), _ROWS_OF_LOGITS):
            logits = decoder.logits(output[start : start + _ROWS_OF_LOGITS])
            picked.append(logits[:, candidates])
            totals.append(mx.logsumexp(logits, axis=1))
            mx.async_eval(picked[-1], totals[-1])
        self._results = [mx.concatenate(picked), mx.concatenate(totals)]
        return self._results

    def settle(self) -> Sequence[Event]:
        logits, *totals = (np.array(result) for result in self._results)
        self.scores = {
            query: _log_softmax(
                logits[index, np.searchsorted(self._candidates, query.candidates)],
                totals[0][index] if totals else None,
            )
            for index, row in enumerate(self._scored)
            for query in self._tree.queries[row]
        }
        return ()


def _log_softmax(logits: np.ndarray, log_total: float | None) -> np.ndarray:
    """Over the given logits, unless the log of a larger total is given."""
    values = logits.astype(np.float64)
    require_finite(bool(np.isfinite(values).all()))
    return values - (np.logaddexp.reduce(values) if log_total is None else log_total)
