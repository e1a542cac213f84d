"""Byte-pair encoding by a file's list of merges. Subclasses say what a word is."""

import heapq
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Set

from mlx_vischat.text.vocabulary import Vocabulary


class Bpe(ABC):
    adds_space_prefix = False
    bos_by_default: bool

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._ids = vocabulary.ids
        merges = vocabulary.strings("merges")
        # Keyed by the stored "left right", as splitting half a million of them would slow every
        # start. Built backwards, so that the first of two equal merges wins.
        self._ranks = dict(zip(reversed(merges), range(len(merges), 0, -1), strict=True))

    def encode(self, text: str, banned: Set[int]) -> list[int]:
        seen: dict[str, list[int]] = {}
        tokens = []
        for word in self._words(text):
            if word not in seen:
                seen[word] = self._encode_word(word, banned)
            tokens += seen[word]
        return tokens

    @abstractmethod
    def unspell(self, spelling: str) -> bytes: ...

    @abstractmethod
    def _words(self, text: str) -> Iterable[str]:
        """The runs that merges stay within, in the vocabulary's alphabet."""

    @abstractmethod
    def _skips_merges(self, word: str) -> bool:
        """Whether a word that is a token is taken whole."""

    @abstractmethod
    def _fallback(self, symbol: str) -> Iterable[str]:
        """Spellings to try for a symbol that is no token. Missing ones drop, as in llama.cpp."""

    def _encode_word(self, word: str, banned: Set[int]) -> list[int]:
        ids, ranks = self._ids, self._ranks

        def usable(spelling: str) -> bool:
            return spelling in ids and ids[spelling] not in banned

        def rank(left: str, right: str) -> int | None:
            value = ranks.get(f"{left} {right}")
            return None if value is None or ids.get(left + right) in banned else value

        if self._skips_merges(word) and usable(word):
            return [ids[word]]
        return [
            ids[spelling]
            for symbol in _merge_pairs(word, rank)
            for spelling in ([symbol] if usable(symbol) else filter(usable, self._fallback(symbol)))
        ]


def _merge_pairs(text: str, rank: Callable[[str, str], int | None]) -> list[str]:
    """Join neighbours, lowest rank first and leftmost among equals, until no pair has a rank."""
    size = len(text)
    # A symbol lives at the index of its first character; absorbed ones are empty.
    symbols = list(text)
    previous = list(range(-1, size))
    queue: list[tuple[int, int, int, int]] = []

    def offer(left: int, right: int) -> None:
        if left >= 0 and right < size:
            value = rank(symbols[left], symbols[right])
            if value is not None:
                heapq.heappush(queue, (value, left, right, right + len(symbols[right])))

    for index in range(1, size):
        offer(index - 1, index)
    while queue:
        _, left, right, end = heapq.heappop(queue)
        if not symbols[left] or right + len(symbols[right]) != end:
            continue
        symbols[left] += symbols[right]
        symbols[right] = ""
        previous[end] = left
        offer(previous[left], left)
        offer(left, end)
    return [symbol for symbol in symbols if symbol]
