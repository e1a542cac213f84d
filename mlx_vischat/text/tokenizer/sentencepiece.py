"""SentencePiece vocabularies, run by the `sentencepiece` package.

Its model is built from the file's pieces and scores, and set up to do only what llama.cpp does:
merge neighbours that spell a piece, best score first, with no normalisation.
"""

import re
from collections.abc import Set

from gguf import TokenType
from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

from mlx_vischat.errors import InvalidInputError, ModelFileError
from mlx_vischat.text.tokenizer.vocabulary import SPACE_MARK, Vocabulary, byte_spelling

_UNKNOWN_PIECE = "\ufdd0unknown"
_NOT_UTF8 = re.compile("[\udc80-\udcff]")


class SentencePiece:
    bos_by_default = True

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._scores: list[float] = vocabulary.per_token("scores", 0.0).tolist()
        self._models: dict[frozenset[int], tuple[SentencePieceProcessor, list[int]]] = {}
        # Gemma has no such prefix, and Google's own files leave the key out.
        is_gemma = str(vocabulary.architecture).startswith("gemma")
        self.adds_space_prefix = vocabulary.flag("add_space_prefix", not is_gemma)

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

    def _build(self, banned: Set[int]) -> tuple[SentencePieceProcessor, list[int]]:
        """A model without the banned tokens, and the file's token for each of its pieces."""
        vocabulary = self._vocabulary
        ids = {
            text: token
            for text, token in vocabulary.ids.items()
            if token not in banned and not _NOT_UTF8.search(text)
        }
        first_unknown = min(vocabulary.ids_of_type(TokenType.UNKNOWN), default=None)
        unknown = vocabulary.named_id("unknown", first_unknown)
        unknown = -1 if unknown is None else unknown
        # GGUF numbers its token types as SentencePiece does.
        pieces = [(_UNKNOWN_PIECE, unknown, TokenType.UNKNOWN)]
        byte_pieces = [byte_spelling(byte) for byte in range(256)]
        if has_bytes := any(text in ids for text in byte_pieces):
            pieces += [(text, ids.pop(text, unknown), TokenType.BYTE) for text in byte_pieces]
        # llama.cpp merges into a token of any type. Those that match whole are already cut out.
        pieces += [(*entry, TokenType.NORMAL) for entry in ids.items()]

        model = ModelProto(
            trainer_spec={"model_type": "BPE", "byte_fallback": has_bytes},
            normalizer_spec={"add_dummy_prefix": False, "remove_extra_whitespaces": False},
        )
        for text, token, kind in pieces:
            model.pieces.add(piece=text, score=self._scores[token], type=kind)
        try:
            processor = SentencePieceProcessor(model_proto=model.SerializeToString())
        except (RuntimeError, ValueError) as error:
            raise ModelFileError(
                f"{vocabulary.source}: its vocabulary is not a valid SentencePiece model "
                f"({error!s:.200}). Download or convert the file again."
            ) from None
        return processor, [token for _, token, _ in pieces]
