"""Text to tokens and back, built from a GGUF file's metadata alone and equal to llama.cpp."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence, Set
from itertools import accumulate
from typing import Any, Protocol

from gguf import TokenType

from mlx_vischat.errors import ModelFileError, UnsupportedModelError
from mlx_vischat.text.message import Markup, Plain
from mlx_vischat.text.tokenizer.bpe import ByteBpe, GemmaBpe
from mlx_vischat.text.tokenizer.sentencepiece import SentencePiece
from mlx_vischat.text.tokenizer.special_tokens import MayMatch, SpecialTokens, steers_chat
from mlx_vischat.text.tokenizer.vocabulary import Vocabulary, raw_bytes

# (BOS, EOS) where a file names none, by `tokenizer.ggml.model`.
_DEFAULT_IDS = {"llama": (1, 2), "gpt2": (None, None), "gemma4": (None, None)}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Algorithm(Protocol):
    bos_by_default: bool
    adds_space_prefix: bool

    def encode(self, text: str, banned: Set[int]) -> list[int]:
        """Tokens for text that holds no special token. None of them is in `banned`."""

    def unspell(self, spelling: str) -> bytes:
        """The bytes that a normal token stands for."""


class Tokenizer:
    """A decoder file's tokenizer. `source` names the file in errors."""

    def __init__(self, metadata: Mapping[str, Any], source: str) -> None:
        model = _model_name(metadata, source)
        default_bos, default_eos = _DEFAULT_IDS[model]
        vocabulary = self._vocabulary = Vocabulary(metadata, source, default_eos)
        self._algorithm = _algorithm(vocabulary, model, str(metadata.get("tokenizer.ggml.pre", "")))
        self._specials = SpecialTokens(vocabulary, str(metadata.get("general.name", "")))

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
            if steers_chat(self.text_of(token)) or token == self.bos_id or token in self.stop_ids
        }

    def __len__(self) -> int:
        return len(self._vocabulary.spellings)

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        """Tokens without a BOS. `special` parses control tokens, as llama.cpp's `parse_special`."""
        return self._encode(
            _well_formed(text), lambda token, *_: special or token not in self._control, frozenset()
        )

    def encode_fragments(self, fragments: Sequence[Markup | Plain]) -> list[int]:
        """Tokens of the joined text. Those that steer a chat come only from within one Markup."""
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
            return self._algorithm.unspell(spelling)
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


def _algorithm(vocabulary: Vocabulary, model: str, pre: str) -> Algorithm:
    if model == "llama":
        return SentencePiece(vocabulary)
    if "gemma4" in (model, pre):
        return GemmaBpe(vocabulary)
    return ByteBpe(vocabulary, pre or "default")


def _well_formed(text: str) -> str:
    """Join surrogate pairs, and turn lone surrogates into U+FFFD."""
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
