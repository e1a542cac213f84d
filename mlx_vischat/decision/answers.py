"""A form's replies as a trie of tokens, and a field's answer from the scores at its forks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlx_vischat.decision.schema import Field
from mlx_vischat.engine.requests import Query, Scores
from mlx_vischat.prompt.layout import shared_length

Tokens = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Fork:
    """A place where replies for different values diverge. Only these places are scored."""

    query: Query
    children: tuple[Node, ...]
    """One for each candidate."""


Node = Fork | int
"""An int is a leaf: the index of a value."""


@dataclass(frozen=True)
class Trie:
    root: Node
    catch_alls: Sequence[int] = ()
    weight: float = 1
    """These two are as in `Form`."""


def build_trie(stem: Tokens, replies: Mapping[Tokens, int]) -> Node:
    """`replies` gives the value of each reply, and none starts another. All follow `stem`."""
    if len(values := set(replies.values())) == 1:
        return values.pop()
    first = min(replies)
    depth = shared_length(first, max(replies))
    by_token: dict[int, dict[Tokens, int]] = defaultdict(dict)
    for tokens, value in replies.items():
        by_token[tokens[depth]][tokens] = value
    children = tuple(build_trie(stem, branch) for branch in by_token.values())
    return Fork(Query(stem + first[:depth], tuple(by_token)), children)


def forks_under(node: Node) -> Iterator[Fork]:
    """Parents first."""
    waiting = [node]
    while waiting:
        if isinstance(fork := waiting.pop(), Fork):
            yield fork
            waiting += reversed(fork.children)


def follow_best(root: Node, scores: Scores) -> tuple[Node, list[float]]:
    """The leaf or unscored fork that the likeliest branches lead to, and each one's probability."""
    node, steps = root, []
    while isinstance(node, Fork) and node.query in scores:
        shares: dict[Node, float] = defaultdict(float)  # Several tokens may lead to one leaf.
        for child, share in zip(node.children, np.exp(scores[node.query]), strict=True):
            shares[child] += float(share)
        node = max(shares, key=shares.__getitem__)
        steps.append(shares[node])
    return node, steps


def greedy_answer(field: Field, tries: Sequence[Trie], scores: Scores) -> dict[str, Any]:
    """A field with several forms has no one best branch, so its tries are scored whole."""
    if len(tries) == 1:
        chosen, steps = follow_best(tries[0].root, scores)
        assert isinstance(chosen, int)
        probability, forks = float(np.prod(steps)), len(steps)
    else:
        probabilities, forks = _combined(field, tries, scores)
        chosen, probability = int(probabilities.argmax()), float(probabilities.max())
    value = field.value(chosen)
    return {"value": value, "probability": probability, "scored_nodes": forks, "tree": False}


def tree_answer(field: Field, tries: Sequence[Trie], scores: Scores) -> dict[str, Any]:
    probabilities, forks = _combined(field, tries, scores)
    chosen = _aggregate(field, probabilities)
    answer: dict[str, Any] = {
        "value": field.value(chosen),
        "probability": float(probabilities[chosen]),
        "probabilities": dict(zip(field.labels, probabilities.tolist(), strict=True)),
        "scored_nodes": forks,
        "tree": True,
    }
    if field.is_numeric:
        answer["interval_p10_p90"] = [field.value(_quantile(probabilities, q)) for q in (0.1, 0.9)]
    return answer


def _combined(field: Field, tries: Sequence[Trie], scores: Scores) -> tuple[np.ndarray, int]:
    """The weighted geometric mean of the forms' probabilities, normalised, and the forks used.

    A form that the model can't follow spreads its probability evenly, and so changes little.
    """
    logs, forks = np.full((len(tries), len(field.labels)), -np.inf), 0
    waiting = [(form, trie.root, 0.0) for form, trie in enumerate(tries)]
    while waiting:
        form, node, reached = waiting.pop()
        if isinstance(node, Fork):
            forks += 1
            branches = zip(node.children, scores[node.query], strict=True)
            waiting += [(form, child, reached + score) for child, score in branches]
        else:
            logs[form, node] = np.logaddexp(logs[form, node], reached)
    for form, trie in enumerate(tries):
        # A model that sees no list never says "other", so a low score there means nothing.
        logs[form, list(trie.catch_alls)] = logs[form].max()
    mean = np.average(logs, axis=0, weights=[trie.weight for trie in tries])
    return np.exp(mean - np.logaddexp.reduce(mean)), forks


def _aggregate(field: Field, probabilities: np.ndarray) -> int:
    if field.aggregate == "mean":
        values = np.array(field.labels, np.float64)
        return int(np.abs(values - probabilities @ values).argmin())
    if field.aggregate == "median":
        return _quantile(probabilities, 0.5)
    return int(probabilities.argmax())


def _quantile(probabilities: np.ndarray, share: float) -> int:
    return int(np.searchsorted(probabilities.cumsum(), share))
