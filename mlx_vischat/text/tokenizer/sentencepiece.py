"""SentencePiece vocabularies, run by the `sentencepiece` package.

Its model is built from the file's pieces and scores, and set up to do only what llama.cpp does:
merge neighbours that spell a piece, best score first, with no normalisation.
"""

import struct
from collections.abc import Set

from gguf import TokenType
from sentencepiece import SentencePieceProcessor

from mlx_vischat.errors import InvalidInputError, ModelFileError
from mlx_vischat.text.tokenizer.vocabulary import (
    SPACE_MARK,
    Vocabulary,
    byte_spelling,
    unmark_spaces,
)

# The model is a `ModelProto` of sentencepiece_model.proto. Its few fields are written here as
# bytes, which spares a dependency on protobuf. GGUF's token types have that file's numbers.
_BPE = b"\x18\x02"  # TrainerSpec.model_type
_BYTE_FALLBACK = b"\x98\x02\x01"  # TrainerSpec.byte_fallback
_KEEP_SPACES = b"\x18\x00\x20\x00"  # NormalizerSpec.add_dummy_prefix, remove_extra_whitespaces
_UNKNOWN_PIECE = "\ufdd0unknown"


class SentencePiece:
    bos_by_default = True

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._scores: list[float] = vocabulary.per_token("scores", 0.0).tolist()
        self._models: dict[frozenset[int], tuple[SentencePieceProcessor, list[int]]] = {}
        self.adds_space_prefix = vocabulary.flag("add_space_prefix", True)

    def encode(self, text: str, banned: Set[int]) -> list[int]:
        if (key := frozenset(banned)) not in self._models:
            self._models[key] = self._build(banned)
        processor, token_of_piece = self._models[key]
        text = " " + text if self.adds_space_prefix else text
        tokens = [token_of_piece[piece] for piece in processor.encode(text)]
        if -1 in tokens:
            unknown = processor.encode(text, out_type=str)[tokens.index(-1)]
            raise InvalidInputError(
                f"The vocabulary of {self._vocabulary.source} can't spell "
                f"{unknown.replace(SPACE_MARK, ' ')!r:.80}, and has no token for unknown text. "
                "Leave that out."
            )
        return tokens

    def unspell(self, spelling: str) -> bytes:
        return unmark_spaces(spelling)

    def _build(self, banned: Set[int]) -> tuple[SentencePieceProcessor, list[int]]:
        """A model without the banned tokens, and the file's token for each of its pieces."""
        vocabulary = self._vocabulary
        ids = {text: token for text, token in vocabulary.ids.items() if token not in banned}
        first_unknown = min(vocabulary.ids_of_type(TokenType.UNKNOWN), default=None)
        unknown = vocabulary.named_id("unknown", first_unknown)
        tokens = [-1 if unknown is None else unknown]
        pieces = [_piece(_UNKNOWN_PIECE, 0, TokenType.UNKNOWN)]

        byte_pieces = [byte_spelling(byte) for byte in range(256)]
        byte_tokens = [ids.pop(text, None) for text in byte_pieces]
        has_bytes = any(token is not None for token in byte_tokens)
        if has_bytes:
            tokens += [tokens[0] if token is None else token for token in byte_tokens]
            pieces += [_piece(text, 0, TokenType.BYTE) for text in byte_pieces]

        # llama.cpp merges into a token of any type. Those that match whole are already cut out.
        tokens += ids.values()
        pieces += [
            _piece(text, self._scores[token], TokenType.NORMAL) for text, token in ids.items()
        ]
        settings = _field(2, _BPE + _BYTE_FALLBACK * has_bytes) + _field(3, _KEEP_SPACES)
        try:
            return SentencePieceProcessor(model_proto=b"".join(pieces) + settings), tokens
        except (RuntimeError, ValueError) as error:
            raise ModelFileError(
                f"{vocabulary.source}: its vocabulary is not a valid SentencePiece model "
                f"({error!s:.200}). Download or convert the file again."
            ) from None


def _piece(text: str, score: float, kind: TokenType) -> bytes:
    spelling = _field(1, text.encode("utf-8", "surrogateescape"))
    return _field(1, spelling + struct.pack("<BfBB", 0x15, score, 0x18, kind))


def _field(number: int, data: bytes) -> bytes:
    """A protobuf field that holds a string or a message."""
    head, size = [number << 3 | 2], len(data)
    while size > 0x7F:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*head, size]) + data
