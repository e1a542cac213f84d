"""A form's replies as a trie of tokens. Only the places where values part are kept."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from mlx_vischat.engine.requests import Query
from mlx_vischat.prompt.layout import shared_length

Tokens = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Fork:
    """After the query's path, replies go on with its different candidates."""

    query: Query
    children: tuple[Node, ...]
    """One for each candidate."""


Node = Fork | int
"""An int is a leaf: the index of a value."""


@dataclass(frozen=True)
class Trie:
    root: Node
    catch_alls: Sequence[int] = ()
    """As in `Form`."""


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
