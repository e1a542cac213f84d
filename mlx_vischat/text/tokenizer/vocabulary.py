"""A file's token table, with llama.cpp's corrections to its types, and one of ours for markup."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from gguf import TokenType

from mlx_vischat.errors import InvalidInputError, ModelFileError

SPACE_MARK = "▁"
_PREFIX = "tokenizer.ggml."

# These end a reply and are control tokens, whatever type the file gives them.
_STOP_SPELLINGS = """
    <eos> </s> <end_of_turn> <turn|> <|tool_response> <end_of_utterance> <|im_end|> <|endoftext|>
    <|end_of_text|> <|end|> <|eot|> <|eot_id|> <|eom_id|> <|return|> <|call|> <|calls|> <|flush|>
    <EOT> _<EOT> [EOT] [EOS] <｜end▁of▁sentence｜> [e~[ <|ifm|im_end|>
"""
# Fill-in-the-middle roles: (keys that name the token, whether it ends a reply, usual spellings).
# Without a key, the token is found by its spelling and becomes a control token.
_INFILL_ROLES = (
    (
        ("fim_pre", "prefix"),
        False,
        "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> <|code_prefix|> "
        "<|prefix|>",
    ),
    (
        ("fim_suf", "suffix"),
        False,
        "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> <|code_suffix|> "
        "<|suffix|>",
    ),
    (
        ("fim_mid", "middle"),
        False,
        "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> <|code_middle|> "
        "<|middle|>",
    ),
    (("fim_pad",), True, "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]"),
    (("fim_rep",), True, "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>"),
    (("fim_sep",), True, "<|file_sep|>"),
)
_ALWAYS_VISIBLE = "<|channel|> <|message|> <|start|> <|constrain|>"
# Converters sometimes type markup as NORMAL, and it would then be spelled out piece by piece.
_TURN_AND_MEDIA_MARKUP = """
    <bos> <start_of_turn> <start_of_image> <end_of_image> <|turn> <|think|> <|image> <image|>
    <|tool> <tool|> <|im_start|> <|vision_start|> <|vision_end|> <|vision_bos|> <|vision_eos|>
    <fake_token_around_image> <global-img> [IMG_END] <|begin_of_image|> <|end_of_image|>
"""
_REPLY_MARKUP = """
    <think> </think> <|channel> <channel|> <tool_call> </tool_call> <|tool_call> <tool_call|> <|"|>
"""
_TAG_IN_TEMPLATE = re.compile(r"</?[\w|｜▁-]{3,40}>|\[/?[A-Z_]{4,40}\]")


def raw_bytes(spelling: str) -> bytes:
    return spelling.encode("utf-8", "surrogateescape")


def byte_spelling(byte: int) -> str:
    return f"<0x{byte:02X}>"


class Vocabulary:
    """Spellings, types and stop tokens, and checked access to the other tokenizer keys."""

    def __init__(
        self, metadata: Mapping[str, Any], source: str, default_eos: int | None = None
    ) -> None:
        self._metadata = metadata
        self.source, self.architecture = source, metadata.get("general.architecture")
        self.spellings = self._read_spellings()
        # Of two tokens with one spelling, the later wins.
        self.ids = dict(zip(self.spellings, range(len(self.spellings)), strict=True))
        self.types = self.per_token("token_type", TokenType.NORMAL).astype(np.int32)
        self.eos_id = self.named_id("eos", default_eos)
        self._correct_markup_types()
        self.stop_ids = self._correct_types_and_find_stops()

    def strings(self, key: str) -> list[str]:
        values = self._metadata.get(_PREFIX + key)
        if isinstance(values, np.ndarray) and not values.size:
            return []
        if not isinstance(values, list):
            raise self._broken(key, "is missing or is not a list of strings")
        return values

    def per_token(self, key: str, default: float) -> np.ndarray:
        count = len(self.spellings)
        if _PREFIX + key not in self._metadata:
            return np.full(count, default)
        values = self._numbers(key)
        if len(values) < count:
            raise self._broken(key, f"has {len(values)} entries for {count} tokens")
        return values[:count]

    def id_list(self, key: str) -> tuple[int, ...]:
        return tuple(int(token) for token in self._numbers(key) if 0 <= token < len(self.spellings))

    def flag(self, key: str, default: bool) -> bool:
        value = self._metadata.get(_PREFIX + key, default)
        if not isinstance(value, int | np.bool_):
            raise self._broken(key, "is neither true nor false")
        return bool(value)

    def named_id(self, name: str, default: int | None = None) -> int | None:
        """The token that a key such as `bos_token_id` names. An id out of range is ignored."""
        for token in (self._metadata.get(f"{_PREFIX}{name}_token_id"), default):
            if isinstance(token, int | np.integer) and 0 <= token < len(self.spellings):
                return int(token)
        return None

    def ids_of_type(self, *types: TokenType) -> frozenset[int]:
        return frozenset(np.flatnonzero(np.isin(self.types, types)).tolist())

    def spelling(self, token: int) -> str:
        if not 0 <= token < len(self.spellings):
            raise InvalidInputError(
                f"Token {token} is not in the vocabulary of {self.source}. "
                f"Give ids from 0 to {len(self.spellings) - 1}."
            )
        return self.spellings[token]

    def _numbers(self, key: str) -> np.ndarray:
        values = np.asarray(self._metadata.get(_PREFIX + key, ()))
        if values.ndim != 1 or values.dtype.kind not in "iuf":
            raise self._broken(key, "is not a list of numbers")
        return values

    def _broken(self, key: str, cause: str) -> ModelFileError:
        return ModelFileError(
            f"{self.source}: {_PREFIX}{key} {cause}. Download or convert the file again."
        )

    def _read_spellings(self) -> list[str]:
        spellings = self.strings("tokens")
        if not spellings:
            raise self._broken("tokens", "is empty")
        if all(spellings) and "\0" not in "".join(spellings):
            return spellings
        # llama.cpp reads C strings, and names the empty ones.
        return [text.partition("\0")[0] or f"[EMPTY_{i}]" for i, text in enumerate(spellings)]

    def _present(self, spellings: str) -> list[int]:
        return [self.ids[text] for text in spellings.split() if text in self.ids]

    def _correct_markup_types(self) -> None:
        template = str(self._metadata.get("tokenizer.chat_template", ""))
        tiles = " ".join(
            f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)
        )
        written = " ".join(_TAG_IN_TEMPLATE.findall(template))
        for spellings, kind in (
            (f"{_TURN_AND_MEDIA_MARKUP} {tiles}", TokenType.CONTROL),
            (f"{_REPLY_MARKUP} {written}", TokenType.USER_DEFINED),
        ):
            for token in self._present(spellings):
                if self.types[token] == TokenType.NORMAL:
                    self.types[token] = kind

    def _correct_types_and_find_stops(self) -> frozenset[int]:
        by_spelling = self._present(_STOP_SPELLINGS)
        self.types[by_spelling] = TokenType.CONTROL
        stops = {*by_spelling, self.eos_id, self.named_id("eot"), self.named_id("eom")}

        for keys, ends_reply, spellings in _INFILL_ROLES:
            found = [token for key in keys if (token := self.named_id(key)) is not None]
            if not found:
                found = self._present(spellings)[:1]
                self.types[found] = TokenType.CONTROL
            if ends_reply:
                stops.update(found)

        self.types[self._present(_ALWAYS_VISIBLE)] = TokenType.USER_DEFINED
        # `spelling` ends no reply in a vocabulary that has these other stop tokens.
        for others_exist, spelling, kind in (
            (self._present("<|tool_response>"), "</s>", TokenType.NORMAL),
            (
                self._present("<|call|> <|calls|>") and self._present("<|return|> <|flush|>"),
                "<|end|>",
                TokenType.USER_DEFINED,
            ),
        ):
            if others_exist and spelling in self.ids:
                stops.discard(self.ids[spelling])
                self.types[self.ids[spelling]] = kind
        return frozenset(token for token in stops if token is not None)
