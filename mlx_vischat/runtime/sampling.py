"""Choose the next token from logits, on the device."""

from __future__ import annotations

import copy
import hashlib
import math
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_vischat.errors import InvalidInputError, VischatError, require_count, require_type
from mlx_vischat.text.grammar import schema_grammar

PENALTY_WINDOW = 64
# Below this, dividing by the temperature overflows, and the choice is greedy anyway.
_GREEDY_BELOW = 1e-6


@dataclass(frozen=True)
class SamplingParams:
    """The defaults are greedy, with every filter off. Filters apply before the temperature."""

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

    def __post_init__(self) -> None:
        for name, lowest, highest in (
            ("temperature", 0, 1e6),
            ("top_p", 0, 1),
            ("min_p", 0, 1),
            ("repetition_penalty", 1e-6, 1e6),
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
        if self.json_schema is not None:
            schema_grammar(self.json_schema)
            object.__setattr__(self, "json_schema", copy.deepcopy(dict(self.json_schema)))


def all_finite(logits: mx.array) -> mx.array:
    return mx.isfinite(logits.sum(keepdims=True))


def require_finite(logits_are_finite: bool) -> None:
    if not logits_are_finite:
        raise VischatError(
            "The decoder's logits are not finite. Its weights are corrupt, or it overflows "
            'this precision: load it with dtype="bfloat16" or "float32".'
        )


class Sampler:
    """A draw depends on the seed and the row alone, so batching and forking can't change it."""

    def __init__(self, params: SamplingParams, suppressed: Sequence[int]) -> None:
        self._params = params
        self._seed = secrets.randbits(64) if params.seed is None else int(params.seed)
        self._suppressed = mx.array(list(suppressed)) if suppressed else None

    @property
    def penalises(self) -> bool:
        return self._params.repetition_penalty != 1

    def __call__(
        self, logits: mx.array, row: int, recent: mx.array | None, allowed: np.ndarray | None = None
    ) -> mx.array:
        """A one-element array, not yet evaluated."""
        params = self._params
        if self._suppressed is not None:
            logits = mx.put_along_axis(logits, self._suppressed, mx.array(-math.inf), axis=0)
        if allowed is not None:
            logits = mx.where(mx.array(allowed), logits, -math.inf)
        if self.penalises and recent is not None and recent.size:
            seen, penalty = logits[recent], float(params.repetition_penalty)
            weakened = mx.where(seen > 0, seen / penalty, seen * penalty)
            logits = mx.put_along_axis(logits, recent, weakened, axis=0)
        if params.temperature < _GREEDY_BELOW:
            return mx.argmax(logits, keepdims=True)
        ids = None
        if 0 < params.top_k < len(logits):
            ids = mx.argpartition(-logits, int(params.top_k) - 1)[: int(params.top_k)]
            logits = logits[ids]
        if params.top_p < 1:
            order = mx.argsort(-logits)
            ids, logits = order if ids is None else ids[order], logits[order]
            mass_before = mx.cumsum(mx.softmax(logits), inclusive=False)
            logits = mx.where(mass_before < max(float(params.top_p), 1e-30), logits, -math.inf)
        if params.min_p > 0:
            logits = mx.where(logits >= logits.max() + math.log(params.min_p), logits, -math.inf)
        choice = mx.random.categorical(logits[None] / float(params.temperature), key=self._key(row))
        return choice if ids is None else ids[choice]

    def _key(self, row: int) -> mx.array:
        digest = hashlib.blake2b(f"{self._seed}:{row}".encode(), digest_size=8).digest()
        return mx.random.key(int.from_bytes(digest))


def given_or_default(params: SamplingParams | None) -> SamplingParams:
    if params is None:
        return SamplingParams()
    require_type("params", params, SamplingParams)
    return params
