"""One decision request: a score request for each context, and the results that they give."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

from mlx_vischat.api.model import Model
from mlx_vischat.audio.embedder import Embedder
from mlx_vischat.decision.answers import Fork, follow_best, forks_under, greedy_answer, tree_answer
from mlx_vischat.decision.prompts import Prompts, trace
from mlx_vischat.decision.request import Context, DecisionRequest
from mlx_vischat.engine.engine import RequestGroup
from mlx_vischat.engine.events import Failed, Scored
from mlx_vischat.engine.requests import Query, QueryTree, ScoreRequest, Scores
from mlx_vischat.engine.scheduler import Work

Result = dict[str, Any]

CONTEXTS_AT_ONCE = 16
# Each greedy round feeds a field's question again. After a longer one, the whole trie costs less.
_LONG_QUESTION = 128


class DecisionRun:
    """Turns contexts into score requests, and scores into results. It uses no MLX itself."""

    def __init__(self, model: Model, embedder: Embedder | None, request: DecisionRequest) -> None:
        started = time.perf_counter()
        self.request, self._embedder = request, embedder
        self._prompts = Prompts(model, request)
        self._fields = list(zip(request.fields, self._prompts.tries, strict=True))
        self._greedy_roots = [
            trie.root
            for field, (trie, *other_forms) in self._fields
            if isinstance(trie.root, Fork)
            and not (request.uses_tree(field) or other_forms)
            and len(trie.root.query.path) <= _LONG_QUESTION
        ]
        self._first_round = QueryTree(
            fork.query
            for trie in chain(*self._prompts.tries)
            for fork in forks_under(trie.root)
            if fork is trie.root or trie.root not in self._greedy_roots
        )
        self._counts: Counter[str] = Counter()
        self._cached: int | None = None
        self._setup_seconds = time.perf_counter() - started

    def score_request(self, context: Context) -> ScoreRequest:
        return ScoreRequest(
            self._prompts.messages(context.content),
            partial(self._prompts.render, context.name),
            self._first_round,
            self._embedder,
            self._next_round,
            shared_rows=len(self._prompts.prefix),
            name=context.name,
        )

    def result(self, scored: Scored) -> Result:
        """One context's entry of the reply. It is counted in the summary."""
        answers = {}
        for field, tries in self._fields:
            answer = tree_answer if self.request.uses_tree(field) else greedy_answer
            answers[field.name] = answer(field, tries, scored.scores)
        prefix = len(self._prompts.prefix)
        usage = {
            "context_tokens": scored.usage.prompt_tokens - prefix,
            "scored_rows": scored.scored_rows,
        }
        self._counts.update(usage, decided=1)
        # Later contexts take the prefix from the first, so the least is what was cached before.
        self._cached = min(
            scored.usage.cached_tokens, prefix if self._cached is None else self._cached
        )
        decision = {name: answer["value"] for name, answer in answers.items()}
        return {"decision": decision, "fields": answers, "usage": usage}

    def summary(self, group: RequestGroup) -> dict[str, Any]:
        """The usage and timings. Time that went to other requests is not counted."""
        counts, passes = self._counts, group.passes
        trace(
            f"{passes[Work.ENCODE]} encoding steps, {passes[Work.PREFILL]} prefill passes, "
            f"{passes[Work.SCORE]} scoring passes"
        )
        prefill = group.seconds[Work.ENCODE] + group.seconds[Work.PREFILL]
        scoring = group.seconds[Work.SCORE]
        total = self._setup_seconds + prefill + scoring
        return {
            "usage": {
                "prompt_tokens": len(self._prompts.prefix) + counts["context_tokens"],
                "cached_tokens": self._cached or 0,
                **{key: counts[key] for key in ("context_tokens", "scored_rows")},
            },
            "timings": {
                "prefill_ms": round(1000 * prefill, 3),
                "scoring_ms": round(1000 * scoring, 3),
                "total_ms": round(1000 * total, 3),
                "rounds": passes[Work.SCORE],
                "per_decision_ms": round(1000 * total / max(1, counts["decided"]), 3),
            },
        }

    def _next_round(self, scores: Scores) -> Sequence[Query]:
        """The fork that each greedy field has reached."""
        reached = (follow_best(root, scores)[0] for root in self._greedy_roots)
        return [node.query for node in reached if isinstance(node, Fork)]


def decide(model: Model, embedder: Embedder | None, request: DecisionRequest) -> Result:
    """The whole reply. The first context that fails raises its error."""
    run, engine = DecisionRun(model, embedder, request), model.create_engine(CONTEXTS_AT_ONCE)
    group, results = RequestGroup(private=not request.cache_prompt), []
    for _, event in engine.map(run.score_request, request.contexts, group):
        if isinstance(event, Failed):
            raise event.error
        assert isinstance(event, Scored)
        results.append(run.result(event))
    return {"object": "decision", "results": results, **run.summary(group)}
