"""How a reply is sampled, and where it ends."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from mlx_vischat.errors import InvalidInputError, require_count, require_type
from mlx_vischat.text.constraints.grammar import check_schema
from mlx_vischat.text.reply.stream import checked_stops

MAX_BIAS = 100
_SUGGESTED = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_GEMMA = {"temperature": 1.0, "top_k": 64, "top_p": 0.95}
_QWEN = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}
_QWEN_THINKING = {"temperature": 1.0, "top_k": 20, "top_p": 0.95}
# What the makers publish, by architecture: without thinking, and with it.
_PUBLISHED: dict[str, tuple[Mapping[str, float], Mapping[str, float]]] = {
    **dict.fromkeys(("gemma3", "gemma4"), (_GEMMA, _GEMMA)),
    **dict.fromkeys(("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"), (_QWEN, _QWEN_THINKING)),
}
# llama.cpp's defaults, for a model that has no filter of its own.
_FILTERS = {"top_k": 40, "top_p": 0.95, "min_p": 0.05}
# The output length that Qwen recommends. It ends reasoning that has begun to loop.
MAX_REASONING_TOKENS = 32_768


class DefaultLimit(int):
    """A `max_tokens` that the caller did not choose. It counts the answer and not the reasoning."""


@dataclass(frozen=True)
class SamplingParams:
    """How tokens are chosen, and where a reply ends. The defaults are greedy, with no filter.

    Biases and penalties apply first, then `top_k`, `top_p` and `min_p`, and the temperature last.
    Raises InvalidInputError for a value out of range, or a schema that can't be enforced.
    """

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    """Weakens the last 64 text tokens, of the prompt and of the reply."""
    seed: int | None = None
    stop: Sequence[str] = ()
    max_tokens: int | None = None
    """None leaves the limit to the chat, or to the context."""
    json_schema: Mapping[str, Any] | None = field(default=None, hash=False)
    """The reply is JSON that fits this schema, unless a limit or a stop string cuts it off."""
    presence_penalty: float = 0.0
    """Taken from the logit of each token that the reply already has."""
    frequency_penalty: float = 0.0
    """Taken from a token's logit once for each time that the reply has it."""
    logit_bias: Mapping[int, float] | None = field(default=None, hash=False)
    """Added to these tokens' logits. -100 bans a token."""
    prediction: str | Sequence[int] | None = field(default=None, repr=False)
    """Text or tokens that the reply probably repeats, whole or in parts. It only affects speed."""

    def __post_init__(self) -> None:
        for name, lowest, highest in (
            ("temperature", 0, 1e6),
            ("top_p", 0, 1),
            ("min_p", 0, 1),
            ("repetition_penalty", 1e-6, 1e6),
            ("presence_penalty", -MAX_BIAS, MAX_BIAS),
            ("frequency_penalty", -MAX_BIAS, MAX_BIAS),
        ):
            value = getattr(self, name)
            if not isinstance(value, Real) or not lowest <= float(value) <= highest:
                raise InvalidInputError(
                    f"{name} is {value!r}. Give a number from {lowest:g} to {highest:g}."
                )
        require_count("top_k", self.top_k, minimum=0)
        if self.max_tokens is not None:
            require_count("max_tokens", self.max_tokens)
        if self.seed is not None and not isinstance(self.seed, Integral):
            raise InvalidInputError(f"seed is {self.seed!r}. Give a whole number, or None.")
        stop = () if self.stop is None else self.stop
        stop = (stop,) if isinstance(stop, str) else stop
        if not isinstance(stop, Sequence) or not all(isinstance(text, str) for text in stop):
            raise InvalidInputError(f"stop is {self.stop!r}. Give a string or a list of strings.")
        object.__setattr__(self, "stop", tuple(stop))
        checked_stops(stop)
        if not isinstance(self.prediction, str | None):
            object.__setattr__(self, "prediction", _checked_tokens(self.prediction))
        if self.logit_bias is not None:
            object.__setattr__(self, "logit_bias", _checked_bias(self.logit_bias))
        if self.json_schema is not None:
            check_schema(self.json_schema)
            object.__setattr__(self, "json_schema", copy.deepcopy(dict(self.json_schema)))

    def tokens_left(self, tokens: int, reasoning_tokens: int) -> float:
        """How many more tokens a reply of so many may have, if its reasoning ends now."""
        if isinstance(self.max_tokens, DefaultLimit):
            tokens -= min(reasoning_tokens, MAX_REASONING_TOKENS)
        return (self.max_tokens or math.inf) - tokens


def _checked_tokens(given: object) -> tuple[int, ...]:
    if not isinstance(given, list | tuple):
        raise InvalidInputError(f"prediction is {given!r:.60}. Give text or a list of token ids.")
    return tuple(require_count("A token id in prediction", token, minimum=0) for token in given)


def _checked_bias(given: object) -> dict[int, float]:
    if not isinstance(given, Mapping):
        raise InvalidInputError(f"logit_bias is {given!r:.60}. Give a dict from token id to bias.")
    checked = {}
    for key, bias in given.items():
        # JSON's keys are strings.
        token = int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 12 else key
        if not isinstance(bias, Real) or not abs(float(bias)) <= MAX_BIAS:
            raise InvalidInputError(
                f"logit_bias[{key!r:.20}] is {bias!r:.20}. "
                f"Give a number from -{MAX_BIAS} to {MAX_BIAS}."
            )
        checked[require_count("A token id in logit_bias", token, minimum=0)] = float(bias)
    return checked


def suggested_sampling(metadata: Mapping[str, Any], thinking: bool = False) -> dict[str, Any]:
    """The fields that a file's `general.sampling.*` keys set, over its family's published ones.

    A key that is out of range is left out.
    """
    published = _PUBLISHED.get(str(metadata.get("general.architecture")), ({}, {}))
    fields: dict[str, Any] = dict(published[thinking])
    for key, name in _SUGGESTED.items():
        value = metadata.get(f"general.sampling.{key}")
        if isinstance(value, float):
            value = float(f"{value:.6g}")  # The file holds float32.
        with suppress(InvalidInputError):
            fields[name] = getattr(SamplingParams(**{name: value}), name)  # type: ignore[arg-type]
    return fields if fields.keys() & _FILTERS.keys() else _FILTERS | fields


def given_or_default(params: SamplingParams | None) -> SamplingParams:
    if params is None:
        return SamplingParams()
    require_type("params", params, SamplingParams)
    return params
