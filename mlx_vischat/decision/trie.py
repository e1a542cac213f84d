"""A field's candidate replies as a trie of tokens. Only the places where they part are kept."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mlx_vischat.decision import wording
from mlx_vischat.decision.checks import shown
from mlx_vischat.decision.schema import Field
from mlx_vischat.errors import InvalidInputError
from mlx_vischat.prompt.layout import shared_length
from mlx_vischat.prompt.prompter import Prompter
from mlx_vischat.text.message import Message

Tokens = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Fork:
    """After `path`, the candidates go on with different tokens."""

    path: Tokens
    tokens: Tokens
    children: tuple[Node, ...]


Node = Fork | int
"""An int is a leaf: the index of a value."""


@dataclass(frozen=True)
class Tries:
    roots: tuple[Node, ...]
    """One for each field."""
    overlap: int
    """How many of the opening's last tokens belong to the paths, as a key merges with them."""

    @property
    def depth(self) -> int:
        return max((len(fork.path) for root in self.roots for fork in forks_under(root)), default=0)


def build_tries(prompter: Prompter, fields: Sequence[Field]) -> Tries:
    """Replies are tokenised whole, in their place in a chat, as the model would write them."""
    opening = _chat_tokens(prompter, wording.OPENING)
    candidates = [
        [_chat_tokens(prompter, reply) for reply in wording.replies(field, len(fields) == 1)]
        for field in fields
    ]
    start = min(shared_length(opening, tokens) for field in candidates for tokens in field)
    roots = tuple(
        _node(field, {index: tokens[start:] for index, tokens in enumerate(replies)})
        for field, replies in zip(fields, candidates, strict=True)
    )
    return Tries(roots, len(opening) - start)


def forks_under(node: Node) -> Iterator[Fork]:
    """Parents first, and neighbours together."""
    waiting = [node]
    while waiting:
        if isinstance(fork := waiting.pop(), Fork):
            yield fork
            waiting += reversed(fork.children)


def _chat_tokens(prompter: Prompter, reply: str) -> Tokens:
    (tokens,) = prompter.render([Message("user", ["?"])], opening=reply)
    assert isinstance(tokens, list)
    return tuple(tokens)


def _node(field: Field, candidates: dict[int, Tokens]) -> Node:
    if len(candidates) == 1:
        return next(iter(candidates))
    first, last = min(candidates.values()), max(candidates.values())
    depth = shared_length(first, last)
    if depth == len(first):
        alike = [field.labels[i] for i, tokens in candidates.items() if tokens[:depth] == first]
        raise InvalidInputError(
            f"schema.{field.name}: this model's vocabulary can't tell {shown(alike[0])} from "
            f"{shown(alike[1])}. Spell one of them differently."
        )
    by_token: dict[int, dict[int, Tokens]] = defaultdict(dict)
    for index, tokens in candidates.items():
        by_token[tokens[depth]][index] = tokens
    children = [_node(field, branch) for branch in by_token.values()]
    return Fork(first[:depth], tuple(by_token), tuple(children))
