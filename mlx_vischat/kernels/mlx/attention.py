"""Which keys a query sees, and attention through MLX in bounded memory and time."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import cached_property

import mlx.core as mx
import numpy as np

from mlx_vischat.kernels.device import has_gpu

# An unfused call stores every score, in float32.
SCORES_PER_BLOCK = 16 << 20
# macOS kills GPU work that takes seconds. The slowest Apple GPU's peak is over 2,000 GFLOP/s.
FLOPS_PER_LAUNCH = 150e9

# When Metal runs attention as one kernel, from `has_fused_kernel` and `use_fallback` in MLX
# 0.32.2's backend/metal/scaled_dot_product_attention.cpp.
_FEW_QUERIES = 8
_FUSED_FOR_MANY_QUERIES = (64, 72, 80, 96, 128)
_FUSED_FOR_FEW_QUERIES = (64, 96, 128, 256)
_MAX_FEW_QUERIES_PER_KEY_HEAD = 32
# MLX 0.32.5 adds a kernel for decoding in Gemma 4's global layers (head size, queries, group), for
# long caches. It saves widening the whole cache at every token.
_GEMMA4_STEP, _GEMMA4_STEP_KEYS = (512, 1, 8), 1024


class SpanAttention(Enum):
    """In which layers the rows of an image see the rows after them."""

    CAUSAL = "causal"
    SLIDING_LAYERS = "bidirectional in sliding layers"
    ALL_LAYERS = "bidirectional"


@dataclass(frozen=True, eq=False)
class Visibility:
    """The last query lines up with the last key.

    `window` hides keys that far or further behind a query, never keys ahead of it.
    `mask` ([queries, keys], true where seen) replaces both rules.
    `unpadded` ([batch, 1, 1, keys in the window]) is false at a batch of single queries' padding.
    """

    causal: bool = False
    window: int | None = None
    mask: np.ndarray | None = None
    unpadded: mx.array | None = None

    @cached_property
    def device_mask(self) -> mx.array:
        """`mask`, copied once for all the layers that share it."""
        return mx.array(np.asarray(self.mask))

    def key_range(self, start: int, stop: int, queries: int, keys: int) -> tuple[int, int]:
        """The keys that any of queries [start, stop) can see."""
        past = keys - queries
        first = 0 if self.window is None else max(0, past + start - self.window + 1)
        return first, past + stop if self.causal else keys

    def block_mask(self, start: int, stop: int, queries: int, keys: int) -> np.ndarray | None:
        """The mask of queries [start, stop) over their key range; None if they see it all."""
        if self.mask is not None:
            return self.mask[start:stop]
        if stop - start == 1 or not (self.causal or self.window):
            return None
        own_key = np.arange(start, stop)[:, None] + keys - queries
        behind = own_key - np.arange(*self.key_range(start, stop, queries, keys))
        seen = behind < (self.window or keys)
        return seen & (behind >= 0) if self.causal else seen


def query_blocks(queries: int, scores_per_query: int, budget: int) -> Iterator[tuple[int, int]]:
    size = max(1, budget // scores_per_query)
    return ((start, min(start + size, queries)) for start in range(0, queries, size))


def metal_fuses(head_size: int, queries: int, keys: int, group: int) -> bool:
    """Whether Metal has one kernel for a call. `group` is the query heads for each key head."""
    if queries > _FEW_QUERIES:
        return head_size in _FUSED_FOR_MANY_QUERIES
    return (
        head_size in _FUSED_FOR_FEW_QUERIES
        and queries <= keys
        and queries * group <= _MAX_FEW_QUERIES_PER_KEY_HEAD
    )


def fused_attention(
    q: mx.array, k: mx.array, v: mx.array, scale: float, visibility: Visibility
) -> mx.array:
    """Attention in as few calls as the limits on a call's memory and work allow."""
    batch, heads, queries, head_size = q.shape
    if queries == 1:
        return _attend(q, k, v, scale, visibility, 0, 1)
    keys = k.shape[2]
    budget = int(FLOPS_PER_LAUNCH) // (4 * head_size)
    if not (has_gpu() and metal_fuses(head_size, queries, keys, heads // k.shape[1])):
        budget = min(budget, SCORES_PER_BLOCK)
    blocks = list(query_blocks(queries, batch * heads * keys, budget))
    if len(blocks) == 1:
        return _attend(q, k, v, scale, visibility, 0, queries)
    outputs = []
    for start, stop in blocks:
        outputs.append(_attend(q, k, v, scale, visibility, start, stop))
        # Frees this block's scores, and ends its command buffer, before the next block starts.
        mx.eval(outputs[-1])
    return mx.concatenate(outputs, axis=2)


def _attend(
    q: mx.array, k: mx.array, v: mx.array, scale: float, sees: Visibility, start: int, stop: int
) -> mx.array:
    (_, heads, queries, head_size), (_, kv_heads, keys, _) = q.shape, k.shape
    first, last = sees.key_range(start, stop, queries, keys)
    window_hides = sees.window is not None and keys - queries + stop - first > sees.window
    # MLX's window also hides keys ahead, and lines the block up with the last key.
    window_fits = sees.causal or (stop == queries and stop - start <= (sees.window or 0))
    mask: mx.array | str | None = "causal" if sees.causal and stop - start > 1 else sees.unpadded
    window = -1
    if sees.mask is not None:
        mask = sees.device_mask[start:stop]
    elif window_hides and not window_fits:
        mask = mx.array(np.asarray(sees.block_mask(start, stop, queries, keys)))
    elif window_hides and sees.window is not None:
        window = sees.window
    if stop - start < queries:
        q = q[:, :, start:stop]
    if last - first < keys:
        k, v = k[:, :, first:last], v[:, :, first:last]
    attend, group = mx.fast.scaled_dot_product_attention, heads // kv_heads
    if has_gpu():
        if metal_fuses(head_size, stop - start, last - first, group):
            return attend(q, k, v, scale=scale, mask=mask, window_size=window)
        is_gemma4_step = (head_size, queries, group) == _GEMMA4_STEP and mask is None
        if is_gemma4_step and last - first >= _GEMMA4_STEP_KEYS:
            with suppress(
                ValueError
            ):  # MLX raises this, and never falls back, if it has no kernel.
                return attend(q, k, v, scale=scale, mask=None, force_fused=True)
    # Unfused, the scores have the inputs' type. Qwen2.5's overflow in float16.
    wide = (x.astype(mx.float32) for x in (q, k, v))
    return attend(*wide, scale=scale, mask=mask, window_size=window).astype(q.dtype)
