"""Byte-level BPE, as in GPT-2: patterns cut text into words, whose bytes are then merged."""

from collections.abc import Iterable, Iterator
from itertools import count

import regex

from mlx_vischat.errors import UnsupportedModelError
from mlx_vischat.text.bpe import Bpe
from mlx_vischat.text.spelling import raw_bytes
from mlx_vischat.text.vocabulary import Vocabulary

_ENDINGS = "'(?:[stmd]|re|ve|ll)"
_SPACES = r"\s+(?!\S)|\s+"
_GPT2 = rf"{_ENDINGS}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"


def _line_aware(letters: str, most_digits: int) -> str:
    return (
        rf"(?ai:{_ENDINGS})|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|\p{{N}}{{1,{most_digits}}}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|{_SPACES}"
    )


_LLAMA3_NAMES = ("llama-bpe", "llama3", "llama-v3")
# By `tokenizer.ggml.pre`. Each pattern cuts the words that the one before it left.
_PATTERNS: dict[str, tuple[str, ...]] = {
    "default": (r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"),
    "falcon": (r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"),
    "qwen35": (_line_aware(r"\p{L}\p{M}", 1),),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen", "stablelm2"), (_line_aware(r"\p{L}", 1),)),
    **dict.fromkeys(_LLAMA3_NAMES, (_line_aware(r"\p{L}", 3),)),
    **dict.fromkeys(("gpt-2", "phi-2", "mpt", "olmo", "granite-docling"), (_GPT2,)),
    **dict.fromkeys(("smollm", "starcoder", "refact", "command-r"), (r"\p{N}", _GPT2)),
}


def _byte_alphabet() -> list[str]:
    """A visible character for each byte: itself in Latin-1, or else the next from U+0100 on."""
    stand_ins = count(0x100)
    return [
        chr(byte if chr(byte).isprintable() and byte != 0x20 else next(stand_ins))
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
        self.bos_by_default = self._prefers_whole_words = pre in _LLAMA3_NAMES

    def unspell(self, spelling: str) -> bytes:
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
