"""Choose the next token from logits, on the device."""

from __future__ import annotations

import hashlib
import math
import secrets
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from mlx_vischat.engine.params import MAX_BIAS, SamplingParams
from mlx_vischat.errors import InvalidInputError, VischatError
from mlx_vischat.text.tokenizer.tokenizer import Tokenizer

PENALTY_WINDOW = 64
# Below this, dividing by the temperature overflows, and the choice is greedy anyway.
_GREEDY_BELOW = 1e-6
# A trained model's top-p tokens nearly always lie among this many.
NUCLEUS_TOKENS = 512
# Far below any logit, yet finite, so that a grammar which allows only banned tokens goes on.
_BANNED = -1e9


def all_finite(logits: mx.array) -> mx.array:
    return mx.isfinite(logits.sum(keepdims=True))


def require_finite(logits_are_finite: bool) -> None:
    if not logits_are_finite:
        raise VischatError(
            "The decoder's output is not finite. Its weights are corrupt, or it overflows this "
            "precision: load it with --dtype bfloat16 or float32 (dtype= in Python)."
        )


class Sampler:
    """A draw depends on the seed and the row alone, so batching and forking can't change it."""

    def __init__(self, params: SamplingParams, tokenizer: Tokenizer) -> None:
        self.params = params
        self._seed = secrets.randbits(64) if params.seed is None else int(params.seed)
        biases = {t: _BANNED if b == -MAX_BIAS else b for t, b in (params.logit_bias or {}).items()}
        if biases and max(biases) >= len(tokenizer):
            raise InvalidInputError(
                f"logit_bias names token {max(biases)}, which is outside the vocabulary. "
                f"Use this model's ids, from 0 to {len(tokenizer) - 1}."
            )
        biases |= dict.fromkeys(tokenizer.suppressed_ids, -math.inf)
        self._bias = None
        if biases:
            bias = np.zeros(len(tokenizer), np.float32)
            bias[list(biases)] = list(biases.values())
            self._bias = mx.array(bias)

    def __call__(
        self,
        logits: mx.array,
        row: int,
        recent: Sequence[int] = (),
        written: Sequence[int] = (),
        unread: mx.array | None = None,
        allowed: np.ndarray | None = None,
        whole_sort: bool = False,
    ) -> mx.array:
        """The token for `row`, not yet evaluated, as the first element of an array.

        `recent` are the last text tokens and `written` the reply's; both are followed by `unread`.
        If there is a second element and it is 1, the token is void: draw it with `whole_sort`.
        """
        params = self.params
        if self._bias is not None:
            logits = logits + self._bias
        if allowed is not None:
            logits = mx.where(mx.array(allowed), logits, -math.inf)
        logits = self._penalised(logits, recent, written, unread)
        if params.temperature < _GREEDY_BELOW:
            return mx.argmax(logits, keepdims=True)
        logits, ids, void = self._filtered(logits, whole_sort)
        choice = mx.random.categorical(logits[None] / float(params.temperature), key=self._key(row))
        token = choice if ids is None else ids[choice]
        return token if void is None else mx.concatenate([token, void.astype(token.dtype)])

    def _penalised(
        self,
        logits: mx.array,
        recent: Sequence[int],
        written: Sequence[int],
        unread: mx.array | None,
    ) -> mx.array:
        params = self.params

        def followed(tokens: Sequence[int]) -> mx.array:
            read = mx.array(list(tokens), mx.uint32)
            return read if unread is None else mx.concatenate([read, unread])

        if params.repetition_penalty != 1 and (ids := followed(recent)[-PENALTY_WINDOW:]).size:
            seen, penalty = logits[ids], float(params.repetition_penalty)
            weakened = mx.where(seen > 0, seen / penalty, seen * penalty)
            logits = mx.put_along_axis(logits, ids, weakened, axis=0)
        presence, frequency = float(params.presence_penalty), float(params.frequency_penalty)
        if (presence or frequency) and (ids := followed(written)).size:
            counts = mx.zeros_like(logits).at[ids].add(1)
            logits = logits - frequency * counts - presence * (counts > 0)
        return logits

    def _filtered(
        self, logits: mx.array, whole_sort: bool
    ) -> tuple[mx.array, mx.array | None, mx.array | None]:
        """The logits that stay, their tokens, and whether top-p may have wanted more than these."""
        params, ids, void = self.params, None, None
        top_k = int(params.top_k) if params.top_k < len(logits) else 0
        if top_k or params.top_p < 1:
            every = logits
            logits, ids = likeliest(every, top_k or (len(every) if whole_sort else NUCLEUS_TOKENS))
            if params.top_p < 1:
                shares = mx.exp(logits - mx.logsumexp(logits if top_k else every))
                mass_before = mx.cumsum(shares, inclusive=False)
                kept = mass_before < max(float(params.top_p), 1e-30)
                logits = mx.where(kept, logits, -math.inf)
        if params.min_p > 0:
            logits = mx.where(logits >= logits.max() + math.log(params.min_p), logits, -math.inf)
        if ids is not None and not top_k and len(ids) < len(every):
            void = logits[-1:] > -math.inf
        return logits, ids, void

    def _key(self, row: int) -> mx.array:
        digest = hashlib.blake2b(f"{self._seed}:{row}".encode(), digest_size=8).digest()
        return mx.random.key(int.from_bytes(digest))


def likeliest(logits: mx.array, count: int) -> tuple[mx.array, mx.array]:
    """The `count` highest logits and their tokens, best first.

    Metal partitions by sorting, so a whole vocabulary is never partitioned. It is cut into blocks
    instead, and the wanted tokens lie in the `count` blocks with the highest maxima.
    """
    size = math.isqrt(len(logits) // count)
    if size < 2:
        ids = mx.argsort(-logits)[:count]
        return logits[ids], ids
    padding = -len(logits) % size
    padded = mx.pad(logits, (0, padding), constant_values=-math.inf) if padding else logits
    blocks = padded.reshape(-1, size)
    best = mx.argsort(-blocks.max(axis=1))[:count]
    candidates = blocks[best].flatten()
    order = mx.argsort(-candidates)[:count]
    return candidates[order], best[order // size] * size + order % size
