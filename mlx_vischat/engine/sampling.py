"""Choose the next token from logits, on the device."""

from __future__ import annotations

import hashlib
import math
import secrets
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_vischat.engine.params import MAX_BIAS, SamplingParams
from mlx_vischat.errors import InvalidInputError, VischatError
from mlx_vischat.kernels.mlx.compiled import compile_for_decoding
from mlx_vischat.text.tokenizer.tokenizer import Tokenizer

PENALTY_WINDOW = 64
# Below this, dividing by the temperature overflows, and the choice is greedy anyway.
_GREEDY_BELOW = 1e-6
# A trained model's top-p tokens nearly always lie among this many.
NUCLEUS_TOKENS = 512
# Far below any logit, yet finite, so that a grammar which allows only banned tokens goes on.
_BANNED = -1e9


def all_finite(logits: mx.array) -> mx.array:
    return mx.isfinite(logits.sum(axis=-1, keepdims=True))


def require_finite(logits_are_finite: bool) -> None:
    if not logits_are_finite:
        raise VischatError(
            "The decoder's output is not finite. Its weights are corrupt, or it overflows this "
            "precision: load it with --dtype bfloat16 or float32 (dtype= in Python)."
        )


class _Filters(NamedTuple):
    """What shapes a draw's graph. Draws that agree on it share their launches."""

    is_greedy: bool = True
    sorted_tokens: int = 0
    has_top_k: bool = False
    has_top_p: bool = False
    has_min_p: bool = False


@dataclass(eq=False)
class Draw:
    """A token that is still to be drawn, alone or by `draw_together`."""

    raw: mx.array
    logits: mx.array
    """`raw` after the biases, the grammar and the penalties."""
    filters: _Filters = _Filters()  # noqa: RUF009
    numbers: tuple[float, float, float] = (1, 1, 0)
    """The temperature, top-p and the logarithm of min-p."""
    key: tuple[int, int] = (0, 0)
    _result: mx.array | None = None

    @property
    def result(self) -> mx.array:
        """[token, is void, logits are finite]. A void token is drawn again with `whole_sort`."""
        if self._result is None:
            draw_together([self])
        assert self._result is not None
        return self._result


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
    ) -> Draw:
        """The draw of the token for `row`.

        `recent` are the last text tokens and `written` the reply's; both are followed by `unread`.
        """
        params, raw = self.params, logits
        if self._bias is not None:
            logits = logits + self._bias
        if allowed is not None:
            logits = mx.where(mx.array(allowed), logits, -math.inf)
        logits = self._penalised(logits, recent, written, unread)
        if params.temperature < _GREEDY_BELOW:
            return Draw(raw, logits)
        top_k = int(params.top_k) if params.top_k < len(logits) else 0
        has_top_p = params.top_p < 1
        nucleus = (len(logits) if whole_sort else NUCLEUS_TOKENS) if has_top_p else 0
        filters = _Filters(False, top_k or nucleus, top_k > 0, has_top_p, params.min_p > 0)
        numbers = params.temperature, max(params.top_p, 1e-30), math.log(params.min_p or 1)
        digest = hashlib.blake2b(f"{self._seed}:{row}".encode(), digest_size=8).digest()
        return Draw(raw, logits, filters, numbers, divmod(int.from_bytes(digest), 1 << 32))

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


def draw_together(draws: Sequence[Draw]) -> list[mx.array]:
    """Give each draw its result, from as few graphs as can be. Returns what to evaluate."""
    groups = defaultdict(list)
    for draw in draws:
        groups[draw.filters].append(draw)
    results = []
    for filters, group in groups.items():
        raw = _stack([draw.raw for draw in group])
        is_raw = all(draw.logits is draw.raw for draw in group)
        logits = None if is_raw else _stack([draw.logits for draw in group])
        numbers = mx.array(np.array([draw.numbers for draw in group], np.float32))
        keys = mx.array(np.array([draw.key for draw in group], np.uint32))
        drawn = _draw(raw, logits, numbers, keys, *filters)
        for draw, result in zip(group, drawn, strict=True):
            draw._result = result
            results.append(result)
    return results


def _stack(rows: list[mx.array]) -> mx.array:
    return rows[0][None] if len(rows) == 1 else mx.stack(rows)


@compile_for_decoding
def _draw(
    raw: mx.array, adjusted: mx.array | None, numbers: mx.array, keys: mx.array, *shape: int
) -> mx.array:
    """A `Draw.result` for each row. A row's does not depend on the other rows."""
    filters = _Filters._make(shape)
    logits = every = raw if adjusted is None else adjusted
    ids, void = None, mx.zeros((len(raw), 1), mx.bool_)
    temperature, top_p, log_min_p = mx.split(numbers, 3, axis=1)
    if filters.sorted_tokens:
        logits, ids = likeliest(every, filters.sorted_tokens)
    if filters.has_top_p:
        total = mx.logsumexp(logits if filters.has_top_k else every, axis=1, keepdims=True)
        mass_before = mx.cumsum(mx.exp(logits - total), axis=1, inclusive=False)
        logits = mx.where(mass_before < top_p, logits, -math.inf)
    if filters.has_min_p:
        floor = logits.max(axis=1, keepdims=True) + log_min_p
        logits = mx.where(logits >= floor, logits, -math.inf)
    if not filters.has_top_k and logits.shape != every.shape:
        void = logits[:, -1:] > -math.inf  # Top-p may have wanted more than the sorted tokens.
    if not filters.is_greedy:
        noise = mx.vmap(lambda key: mx.random.gumbel(logits.shape[1:], key=key))(keys)
        logits = logits / temperature + noise
    tokens = mx.argmax(logits, axis=1, keepdims=True)
    tokens = tokens if ids is None else mx.take_along_axis(ids, tokens, axis=1)
    return mx.concatenate([tokens, void, all_finite(raw)], axis=1)


def likeliest(logits: mx.array, count: int) -> tuple[mx.array, mx.array]:
    """Each row's `count` highest logits and their tokens, best first.

    Metal partitions by sorting, so a whole vocabulary is never partitioned. It is cut into blocks
    instead, and the wanted tokens lie in the `count` blocks with the highest maxima.
    """
    rows, vocabulary = logits.shape
    size = math.isqrt(vocabulary // count)
    if size < 2:
        ids = mx.argsort(-logits, axis=1)[:, :count]
        return mx.take_along_axis(logits, ids, axis=1), ids
    if padding := -vocabulary % size:
        logits = mx.pad(logits, [(0, 0), (0, padding)], constant_values=-math.inf)
    blocks = logits.reshape(rows, -1, size)
    best = mx.argsort(-blocks.max(axis=2), axis=1)[:, :count]
    candidates = mx.take_along_axis(blocks, best[..., None], axis=1).flatten(1)
    order = mx.argsort(-candidates, axis=1)[:, :count]
    ids = mx.take_along_axis(best, order // size, axis=1) * size + order % size
    return mx.take_along_axis(candidates, order, axis=1), ids
