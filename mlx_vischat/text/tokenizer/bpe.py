"""Byte-pair encoding by a file's list of merges. Subclasses say what a word is."""

import heapq
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Set
from itertools import count

import regex

from mlx_vischat.errors import UnsupportedModelError
from mlx_vischat.text.tokenizer.vocabulary import SPACE_MARK, Vocabulary, byte_spelling, raw_bytes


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


_ENDINGS = "'(?:[stmd]|re|ve|ll)"
_SPACES = r"\s+(?!\S)|\s+"
_GPT2 = rf"{_ENDINGS}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"


def _line_aware(letters: str, most_digits: int) -> str:
    return (
        rf"(?ai:{_ENDINGS})|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|\p{{N}}{{1,{most_digits}}}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|{_SPACES}"
    )


# Tekken cuts where lower case meets upper. As in llama.cpp, a letter beyond ASCII counts as both.
_UPPER, _LOWER = r"[^\P{L}a-z]|\p{M}", r"[^\P{L}A-Z]|\p{M}"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?(?:{_UPPER})*(?:{_LOWER})+"
    rf"|[^\r\n\p{{L}}\p{{N}}]?(?:{_UPPER})+(?:{_LOWER})*"
    rf"|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|{_SPACES}"
)
_LLAMA3_NAMES = ("llama-bpe", "llama3", "llama-v3")
_TEKKEN_NAMES = ("tekken", "pixtral")
# By `tokenizer.ggml.pre`. Each pattern cuts the words that the one before it left.
_PATTERNS: dict[str, tuple[str, ...]] = {
    "default": (r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"),
    "falcon": (r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"),
    "qwen35": (_line_aware(r"\p{L}\p{M}", 1),),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen", "stablelm2"), (_line_aware(r"\p{L}", 1),)),
    **dict.fromkeys((*_LLAMA3_NAMES, "glm4"), (_line_aware(r"\p{L}", 3),)),
    **dict.fromkeys(_TEKKEN_NAMES, (_TEKKEN,)),
    **dict.fromkeys(("gpt-2", "phi-2", "mpt", "olmo", "granite-docling"), (_GPT2,)),
    **dict.fromkeys(("smollm", "starcoder", "refact", "command-r"), (r"\p{N}", _GPT2)),
}


def _byte_alphabet() -> list[str]:
    """A visible character for each byte: itself in Latin-1, or else the next from U+0100 on."""
    spare = count(0x100)
    return [
        chr(byte if chr(byte).isprintable() and byte != 0x20 else next(spare))
        for byte in range(256)
    ]


_CHARACTER_OF_BYTE = _byte_alphabet()
_BYTE_OF_CHARACTER = {text: bytes([byte]) for byte, text in enumerate(_CHARACTER_OF_BYTE)}


class ByteBpe(Bpe):
    def __init__(self, vocabulary: Vocabulary, pre: str) -> None:
        if pre not in _PATTERNS:
            raise UnsupportedModelError(
                f"{vocabulary.source} uses the pre-tokenizer {pre!r}, which is not supported. "
                f"Use a model with one of: {', '.join(sorted(_PATTERNS))}."
            )
        super().__init__(vocabulary)
        self._patterns = [regex.compile(f"({pattern})") for pattern in _PATTERNS[pre]]
        self.bos_by_default = pre in _LLAMA3_NAMES + _TEKKEN_NAMES
        self._prefers_whole_words = self.bos_by_default or pre == "glm4"

    def piece_bytes(self, spelling: str) -> bytes:
        return b"".join(_BYTE_OF_CHARACTER.get(text) or raw_bytes(text) for text in spelling)

    def _words(self, text: str) -> Iterator[str]:
        words = [text]
        for pattern in self._patterns:
            words = [part for word in words for part in pattern.split(word) if part]
        return (word.encode().decode("latin-1").translate(_CHARACTER_OF_BYTE) for word in words)

    def _skips_merges(self, word: str) -> bool:
        return self._prefers_whole_words

    def _fallback(self, symbol: str) -> Iterable[str]:
        # llama.cpp looks up the symbol's UTF-8 bytes one by one, so only ASCII can be found.
        return filter(str.isascii, symbol)


class GemmaBpe(Bpe):
    bos_by_default = True

    def _words(self, text: str) -> Iterable[str]:
        return re.findall(r"\n+|[^\n]+", text.replace(" ", SPACE_MARK))

    def _skips_merges(self, word: str) -> bool:
        return word.startswith("\n")

    def _fallback(self, symbol: str) -> Iterable[str]:
        return map(byte_spelling, symbol.encode())
