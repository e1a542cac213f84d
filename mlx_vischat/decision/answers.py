"""From the probabilities at a trie's forks to a field's answer."""

from __future__ import annotations

from typing import Any

import numpy as np

from mlx_vischat.decision.schema import Field
from mlx_vischat.decision.trie import Fork, Node

Probabilities = dict[Fork, np.ndarray]
"""For each scored fork, the probability of each of its tokens."""


def follow_best(root: Node, at_forks: Probabilities) -> tuple[Node, list[float]]:
    """The leaf or unscored fork that the likeliest tokens lead to, and each step's probability."""
    node, steps = root, []
    while isinstance(node, Fork) and node in at_forks:
        steps.append(float(at_forks[node].max()))
        node = node.children[int(at_forks[node].argmax())]
    return node, steps


def greedy_answer(field: Field, root: Node, at_forks: Probabilities) -> dict[str, Any]:
    leaf, steps = follow_best(root, at_forks)
    assert isinstance(leaf, int)
    return {
        "value": field.value(leaf),
        "probability": float(np.prod(steps)),
        "scored_nodes": len(steps),
        "tree": False,
    }


def tree_answer(field: Field, root: Node, at_forks: Probabilities) -> dict[str, Any]:
    probabilities, forks = np.zeros(len(field.labels)), 0
    waiting: list[tuple[Node, float]] = [(root, 1.0)]
    while waiting:
        node, reached = waiting.pop()
        if isinstance(node, Fork):
            forks += 1
            waiting += zip(node.children, reached * at_forks[node], strict=True)
        else:
            probabilities[node] = reached
    chosen = _aggregate(probabilities, field.aggregate)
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


def _aggregate(probabilities: np.ndarray, aggregate: str) -> int:
    if aggregate == "mean":  # The values are evenly spaced, so their indices stand in for them.
        return round(float(probabilities @ np.arange(len(probabilities))))
    return _quantile(probabilities, 0.5) if aggregate == "median" else int(probabilities.argmax())


def _quantile(probabilities: np.ndarray, share: float) -> int:
    return int(np.searchsorted(probabilities.cumsum(), share))
