"""Keep a reply within a JSON schema, with llguidance."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from weakref import WeakKeyDictionary

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from mlx_vischat.errors import InvalidInputError
from mlx_vischat.text.tokenizer import Tokenizer

# These replace any that the schema sets. Unbounded whitespace lets a model pad for ever.
_OPTIONS = {"whitespace_pattern": r" |\n[ \t]{0,20}", "lenient": False}
_LIMITS = LLParserLimits(verbose_errors=False)
# llguidance takes a token that starts with this byte for one that no text can spell.
_NOT_TEXT = b"\xff"

_vocabularies: WeakKeyDictionary[Tokenizer, LLTokenizer] = WeakKeyDictionary()


def schema_grammar(schema: object) -> str:
    """The grammar of a schema. Refuses one that is broken or that can't be enforced in full."""
    if not isinstance(schema, Mapping):
        raise InvalidInputError(
            f"json_schema is a {type(schema).__name__}. Give a JSON Schema object as a dict."
        )
    try:
        text = json.dumps({**schema, "x-guidance": _OPTIONS}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInputError(f"json_schema is not JSON ({error}). Use plain values.") from None
    return _checked_grammar(text)


@lru_cache(maxsize=8)
def _checked_grammar(schema: str) -> str:
    # The model picks its own tokens, and may open with the space that follows "Assistant:".
    grammar = f'%llguidance {{"no_forcing": true}}\nstart: " "? value\nvalue: %json {schema}'
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=_LIMITS)
    if failed or messages:
        raise _unenforceable(messages[0])
    trial = LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=_LIMITS)
    trial.consume_token(ord(" "))
    trial.compute_bitmask()
    if trial.is_error():  # Some faults, such as a schema that only refers to itself, show late.
        raise _unenforceable(trial.get_error())
    return grammar


def refuse_schema_with_thinking(schema: object, thinking: bool) -> None:
    if schema is not None and thinking:
        raise InvalidInputError(
            "json_schema holds from the reply's first token, which leaves no room for reasoning. "
            "Turn thinking off, or give the schema a first field to reason in."
        )


class JsonConstraint:
    """Which tokens may come next in one reply. A stop token may once the JSON is complete."""

    def __init__(self, schema: object, tokenizer: Tokenizer) -> None:
        grammar = schema_grammar(schema)
        if tokenizer not in _vocabularies:
            _vocabularies[tokenizer] = _vocabulary(tokenizer)
        self._size = len(tokenizer)
        self._matcher = LLMatcher(_vocabularies[tokenizer], grammar, log_level=0, limits=_LIMITS)

    def allowed(self) -> np.ndarray:
        """A flag for each token of the vocabulary."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise _unenforceable(self._matcher.get_error())
        return np.unpackbits(bits, count=self._size, bitorder="little").view(bool)

    def accept(self, token: int) -> None:
        if not self._matcher.consume_token(token):
            raise _unenforceable(self._matcher.get_error())


class _TokenTable:
    """A tokenizer in the shape that llguidance reads."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        hidden = {*tokenizer.stop_ids, *tokenizer.suppressed_ids}
        self.eos_token_id = min(tokenizer.stop_ids)
        self.tokens = [
            (token not in hidden and tokenizer.piece(token)) or b"%b<%d>" % (_NOT_TEXT, token)
            for token in range(len(tokenizer))
        ]
        self._by_byte = {piece[0]: i for i, piece in enumerate(self.tokens) if len(piece) == 1}

    def __call__(self, text: bytes) -> list[int]:
        return [self._by_byte[byte] for byte in bytes(text) if byte in self._by_byte]


def _vocabulary(tokenizer: Tokenizer) -> LLTokenizer:
    if not tokenizer.stop_ids:
        raise InvalidInputError(
            "json_schema needs a token that ends a reply, and this model names none. "
            "Use its instruction-tuned file."
        )
    return LLTokenizer(
        TokenizerWrapper(_TokenTable(tokenizer)),
        eos_token=sorted(tokenizer.stop_ids),
        slices=LLTokenizer.json_slices(),
    )


def _unenforceable(cause: str) -> InvalidInputError:
    # llguidance goes on to quote the grammar, or to name options that are its own.
    cause = re.split(r"\n\s*\d+ \||\. Enable ", cause.rpartition("JSON schema: ")[2])[0]
    cause = "no JSON value fits it" if cause.startswith("NoExtension") else cause
    return InvalidInputError(
        f"json_schema can't be enforced: {' '.join(cause.split())[:300]}. "
        "Correct or remove that part."
    )
