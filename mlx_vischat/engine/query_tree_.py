"""Token paths that follow one prompt, merged into a tree so that no shared row is fed twice."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from mlx_vischat.prompt.layout import shared_length

ROOT = -1


@dataclass(frozen=True, eq=False)
class Query:
    """How likely is each of `candidates` after the prompt and `path`, of one token or more?"""

    path: tuple[int, ...]
    candidates: tuple[int, ...]


class QueryTree:
    """A row for each distinct start of a path, in depth-first order, so a subtree is a range."""

    def __init__(self, queries: Iterable[Query]) -> None:
        tokens: list[int] = []
        parents: list[int] = []
        self.queries: dict[int, list[Query]] = {}
        """By the row that ends their path."""
        self.depth = 0
        last_path: tuple[int, ...] = ()
        line = [ROOT]
        for query in sorted(queries, key=lambda query: query.path):
            assert query.path, "a query needs a row to be scored at"
            shared = shared_length(last_path, query.path)
            del line[shared + 1 :]
            for token in query.path[shared:]:
                tokens.append(token)
                parents.append(line[-1])
                line.append(len(tokens) - 1)
            self.queries.setdefault(line[-1], []).append(query)
            last_path, self.depth = query.path, max(self.depth, len(query.path))
        self.tokens, self.parents = np.array(tokens, np.int64), np.array(parents, np.int64)
        self._stops = list(range(1, len(tokens) + 1))
        for row in reversed(range(len(tokens))):
            if (parent := parents[row]) != ROOT:
                self._stops[parent] = max(self._stops[parent], self._stops[row])

    def __len__(self) -> int:
        return len(self.tokens)

    def pieces(self, rows: range, budget: int) -> Iterator[range]:
        """Cut neighbouring subtrees into groups of up to `budget` rows. A larger one goes alone."""
        start = stop = rows.start
        while stop < rows.stop:
            if stop > start and self._stops[stop] - start > budget:
                yield range(start, stop)
                start = stop
            stop = self._stops[stop]
        if stop > start:
            yield range(start, stop)

    def trunk(self, subtree: range) -> range:
        """Its first rows, which every path in it has. Only the last of them may end a path."""
        last = subtree.start
        while last not in self.queries and self._stops[last + 1] == subtree.stop:
            last += 1
        return range(subtree.start, last + 1)
