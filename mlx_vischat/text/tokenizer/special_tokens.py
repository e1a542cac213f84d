"""Find the tokens that are matched whole, before any merging, and say which users can't type."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Set

from gguf import TokenType

from mlx_vischat.text.tokenizer.vocabulary import Vocabulary, raw_bytes

_TAG = re.compile(r"<.+>|\[.+\]")
# Gemma keeps HTML's tags as user-defined tokens, and was trained on them as ordinary text.
_HTML_TAG = re.compile(
    r"</?(?:[abipsu]|h[1-6]|t[dhr]|table|thead|tbody|tfoot|caption|blockquote|strong|em|su[bp]"
    r"|code|pre|html|body|img|span|bbox|[ou]l|li|div|[bh]r|iframe|footer)>"
)
_ASCII_SPACES = re.compile(r"\s*", re.ASCII)

MayMatch = Callable[[int, int, int], bool]


def steers_chat(spelling: str) -> bool:
    """Whether a user-defined token is markup, such as `<think>`, rather than ordinary text."""
    return bool(_TAG.fullmatch(spelling)) and not _HTML_TAG.fullmatch(spelling)


class SpecialTokens:
    def __init__(self, vocabulary: Vocabulary, model_name: str) -> None:
        self._spellings = vocabulary.spellings
        tokens = vocabulary.ids_of_type(
            TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED
        )
        self._by_first_character: dict[str, list[int]] = defaultdict(list)
        for token in tokens:
            self._by_first_character[self._spellings[token][0]].append(token)
        # No key records it, so llama.cpp too goes by the model's name.
        self._swallow_spaces: Set[int] = frozenset()
        if re.search("phi-?3", model_name, re.IGNORECASE):
            exempt = ("<unk>", "<s>", "<|endoftext|>")
            self._swallow_spaces = {t for t in tokens if self._spellings[t] not in exempt}

    def split(self, text: str, may_match: MayMatch) -> Iterator[str | int]:
        """Tokens and the text between them. `may_match(token, start, end)` can veto a match."""
        position = 0
        for start, end, token in sorted(self._matches(text, may_match)):
            if start > position:
                yield text[position:start]
            yield token
            position = end
        if position < len(text):
            yield text[position:]

    def _matches(self, text: str, may_match: MayMatch) -> Iterator[tuple[int, int, int]]:
        spellings = self._spellings
        present = [
            token
            for character in set(text)
            for token in self._by_first_character.get(character, ())
            if spellings[token] in text
        ]
        # The longest token claims all its places first, even where a shorter one starts earlier.
        present.sort(key=lambda token: (-len(raw_bytes(spellings[token])), token))
        claimed = bytearray(len(text))
        for token in present:
            spelling, position = spellings[token], 0
            while (start := text.find(spelling, position)) >= 0:
                end = start + len(spelling)
                if claimed.find(1, start, end) >= 0 or not may_match(token, start, end):
                    position = start + 1
                    continue
                if token in self._swallow_spaces and (spaces := _ASCII_SPACES.match(text, end)):
                    end = spaces.end()
                claimed[start:end] = b"\1" * (end - start)
                position = end
                yield start, end, token
