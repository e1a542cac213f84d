"""Text to tokens and back, built from a GGUF file's metadata alone and equal to llama.cpp."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from itertools import accumulate
from typing import Any

from gguf import TokenType

from mlx_vischat.errors import ModelFileError, UnsupportedModelError
from mlx_vischat.text.message import Markup, Plain
from mlx_vischat.text.tokenizer.bpe import ByteBpe, GemmaBpe
from mlx_vischat.text.tokenizer.sentencepiece import SentencePiece
from mlx_vischat.text.tokenizer.vocabulary import SPACE_MARK, Vocabulary, raw_bytes

# (BOS, EOS) where a file names none, by `tokenizer.ggml.model`.
_DEFAULT_IDS = {"llama": (1, 2), "gpt2": (None, None), "gemma4": (None, None)}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_TAG = re.compile(r"<.+>|\[.+\]")
# Gemma keeps HTML's tags as user-defined tokens, and was trained on them as ordinary text.
_HTML_TAG = re.compile(
    r"</?(?:[abipsu]|h[1-6]|t[dhr]|table|thead|tbody|tfoot|caption|blockquote|strong|em|su[bp]"
    r"|code|pre|html|body|img|span|bbox|[ou]l|li|div|[bh]r|iframe|footer)>"
)
_ASCII_SPACES = re.compile(r"\s*", re.ASCII)

MayMatch = Callable[[int, int, int], bool]


class Tokenizer:
    """A decoder file's tokenizer. `source` names the file in errors."""

    def __init__(self, metadata: Mapping[str, Any], source: str) -> None:
        model = _model_name(metadata, source)
        default_bos, default_eos = _DEFAULT_IDS[model]
        vocabulary = self._vocabulary = Vocabulary(metadata, source, default_eos)
        self._algorithm = _algorithm(vocabulary, model, str(metadata.get("tokenizer.ggml.pre", "")))
        self._specials = _SpecialTokens(vocabulary, str(metadata.get("general.name", "")))

        self.bos_id = vocabulary.named_id("bos", default_bos)
        self.eos_id = vocabulary.eos_id
        # Some Gemma 4 files say that they need no BOS, but the model does.
        self.adds_bos = self.bos_id is not None and (
            isinstance(self._algorithm, GemmaBpe)
            or vocabulary.flag("add_bos_token", self._algorithm.bos_by_default)
        )
        self.stop_ids = vocabulary.stop_ids
        self.suppressed_ids = vocabulary.id_list("suppress_tokens")

        self._control = vocabulary.ids_of_type(TokenType.CONTROL, TokenType.UNKNOWN)
        self._markup_only = self._control | {
            token
            for token in vocabulary.ids_of_type(TokenType.USER_DEFINED)
            if _is_markup(self.text_of(token)) or token == self.bos_id or token in self.stop_ids
        }

    def __len__(self) -> int:
        return len(self._vocabulary.spellings)

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        """Tokens without a BOS. `special` parses control tokens, as llama.cpp's `parse_special`."""
        return self._encode(
            _well_formed(text), lambda token, *_: special or token not in self._control, frozenset()
        )

    def encode_fragments(self, fragments: Sequence[Markup | Plain]) -> list[int]:
        """Tokens of the joined text. A markup token must lie within one Markup fragment."""
        texts = [_well_formed(fragment.text) for fragment in fragments]
        ends = list(accumulate(map(len, texts)))

        def may_match(token: int, start: int, end: int) -> bool:
            if token not in self._markup_only:
                return True
            index = bisect_right(ends, start)
            return isinstance(fragments[index], Markup) and end <= ends[index]

        # Merging can also arrive at a control token's spelling, so it is barred there too.
        return self._encode("".join(texts), may_match, self._markup_only)

    def piece(self, token: int) -> bytes:
        """The bytes that a token adds to a reply: none for a control or unused token."""
        spelling = self.text_of(token)
        kind = int(self._vocabulary.types[token])
        if kind == TokenType.NORMAL:
            if isinstance(self._algorithm, ByteBpe):
                return self._algorithm.piece_bytes(spelling)
            return raw_bytes(spelling.replace(SPACE_MARK, " "))
        if kind == TokenType.USER_DEFINED:
            return raw_bytes(spelling)
        if kind == TokenType.BYTE and (byte := _BYTE_TOKEN.match(spelling)):
            return bytes.fromhex(byte[1])
        return b""

    def decode(self, tokens: Iterable[int], *, special: bool = False) -> str:
        """The text of `tokens`, with control tokens spelled out if `special`."""
        pieces = [
            raw_bytes(self.text_of(token))
            if special and self.is_control(token)
            else self.piece(token)
            for token in tokens
        ]
        if pieces and self._algorithm.adds_space_prefix:
            pieces[0] = pieces[0].removeprefix(b" ")
        return b"".join(pieces).decode("utf-8", "replace")

    def text_of(self, token: int) -> str:
        """The vocabulary's own spelling."""
        return self._vocabulary.spelling(token)

    def token_id(self, text: str) -> int | None:
        """The token that the vocabulary spells exactly so."""
        return self._vocabulary.ids.get(text)

    def is_control(self, token: int) -> bool:
        return token in self._control

    def _encode(self, text: str, may_match: MayMatch, banned: Set[int]) -> list[int]:
        tokens = []
        for part in self._specials.split(text, may_match):
            tokens += [part] if isinstance(part, int) else self._algorithm.encode(part, banned)
        return tokens


class _SpecialTokens:
    """Finds the tokens that are matched whole, before any merging."""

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


def _is_markup(spelling: str) -> bool:
    """Whether a user-defined token is markup, such as `<think>`, rather than ordinary text."""
    return bool(_TAG.fullmatch(spelling)) and not _HTML_TAG.fullmatch(spelling)


def _model_name(metadata: Mapping[str, Any], source: str) -> str:
    model = metadata.get("tokenizer.ggml.model")
    if not isinstance(model, str):
        raise ModelFileError(f"{source} holds no tokenizer. Give a decoder file, not an mmproj.")
    if model not in _DEFAULT_IDS:
        raise UnsupportedModelError(
            f"{source} uses the tokenizer {model!r}, which is not supported. "
            f"Use a model with one of: {', '.join(_DEFAULT_IDS)}."
        )
    return model


def _algorithm(vocabulary: Vocabulary, model: str, pre: str) -> SentencePiece | GemmaBpe | ByteBpe:
    if model == "llama":
        return SentencePiece(vocabulary)
    if "gemma4" in (model, pre):
        return GemmaBpe(vocabulary)
    return ByteBpe(vocabulary, pre or "default")


def _well_formed(text: str) -> str:
    """Join surrogate pairs, and turn lone surrogates into U+FFFD."""
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
