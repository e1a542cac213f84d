"""Which keys a query sees, and attention through MLX in bounded memory and time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from itertools import product

import mlx.core as mx
import numpy as np

from mlx_vischat.kernels.device import acts_as_gpu, has_gpu

# An unfused call stores every score, in float32 or in half precision.
SCORES_PER_BLOCK, HALF_SCORES_PER_BLOCK = 16 << 20, 64 << 20
# macOS kills GPU work that takes seconds. The slowest Apple GPU's peak is over 2,000 GFLOP/s.
FLOPS_PER_LAUNCH = 150e9

# When Metal runs attention as one kernel, from `has_fused_kernel` and `use_fallback` in MLX
# 0.32.2's backend/metal/scaled_dot_product_attention.cpp.
_FEW_QUERIES = 8
_FUSED_FOR_MANY_QUERIES = (64, 72, 80, 96, 128)
_FUSED_FOR_FEW_QUERIES = (64, 96, 128, 256)
_MAX_FEW_QUERIES_PER_KEY_HEAD = 32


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
    q: mx.array,
    k: mx.array,
    v: mx.array,
    scale: float,
    visibility: Visibility,
    scores_fit_half: bool = False,
) -> mx.array:
    """Attention in as few calls as the limits on a call's memory and work allow."""
    _, heads, queries, _ = q.shape
    group, stays_half = heads // k.shape[1], scores_fit_half and q.itemsize == 2 and acts_as_gpu()
    head_step, row_step = (heads, 1) if queries == 1 else _block_shape(q, k, stays_half)
    if (head_step, row_step) == (heads, queries):
        return _attend(q, k, v, scale, visibility, 0, queries, stays_half)
    blocks: list[mx.array] = []
    for head, start in product(range(0, heads, head_step), range(0, queries, row_step)):
        own = q[:, head : head + head_step]
        if blocks and acts_as_gpu():
            own = mx.depends(own, blocks[-1])  # Or MLX could make all blocks' scores at once.
        elif blocks:
            mx.eval(blocks[-1])  # A CPU loses nothing by waiting, and it frees the scores.
        shared = slice(None), slice(head // group, (head + head_step - 1) // group + 1)
        stop = min(start + row_step, queries)
        blocks.append(
            _attend(own, k[shared], v[shared], scale, visibility, start, stop, stays_half)
        )
    if row_step == queries:
        return mx.concatenate(blocks, axis=1)
    # Where the rows are cut, a block has one head or all of them.
    return mx.concatenate(blocks, axis=2).reshape(q.shape)


def _block_shape(q: mx.array, k: mx.array, stays_half: bool) -> tuple[int, int]:
    """The heads and the queries of one call."""
    (batch, heads, queries, size), (_, key_heads, keys, _) = q.shape, k.shape
    group, budget = heads // key_heads, int(FLOPS_PER_LAUNCH) // (4 * size)
    if not (acts_as_gpu() and metal_fuses(size, queries, keys, group)):
        # A draft's rows take a few fused calls, where an unfused one would widen the whole cache.
        few = min(_FEW_QUERIES, _MAX_FEW_QUERIES_PER_KEY_HEAD // group)
        if (
            acts_as_gpu()
            and queries <= 2 * _FEW_QUERIES
            and few
            and metal_fuses(size, few, keys, group)
        ):
            return heads, few
        budget = min(budget, HALF_SCORES_PER_BLOCK if stays_half else SCORES_PER_BLOCK)
        if stays_half and batch * heads * queries * keys > budget:
            # MLX's kernels for head sizes 256 and 512 start at 1,024 queries, so cut the heads.
            fitting = range(max(1, budget // (batch * queries * keys)), 0, -1)
            step = next(n for n in fitting if heads % n == 0 and (n % group == 0 or group % n == 0))
            return step, _even_block(queries, budget // (batch * step * keys))
    return heads, min(queries, max(1, budget // (batch * heads * keys)))


def scratch_bytes(heads: int, key_heads: int, size: int, queries: int, keys: int) -> int:
    """About what `fused_attention` holds: three arrays of scores, and keys and values widened."""
    scores, is_fused = heads * queries * keys, metal_fuses(size, queries, keys, heads // key_heads)
    if is_fused and has_gpu():
        return 0
    if not (is_fused and acts_as_gpu()):
        scores = min(scores, HALF_SCORES_PER_BLOCK // 2 if acts_as_gpu() else SCORES_PER_BLOCK)
    return 4 * (3 * scores + 2 * key_heads * size * keys)


def _even_block(queries: int, most: int) -> int:
    return -(-queries // -(-queries // max(1, most)))


def _attend(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    scale: float,
    sees: Visibility,
    start: int,
    stop: int,
    stays_half: bool,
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
    attend = mx.fast.scaled_dot_product_attention
    # A fused kernel keeps its scores in float32. Unfused, as always on a CPU, they have the
    # inputs' type, and without Q and K norms they can overflow float16, as Qwen2.5's do.
    shape = head_size, stop - start, last - first, heads // kv_heads
    if stays_half or (has_gpu() and metal_fuses(*shape)):
        return attend(q, k, v, scale=scale, mask=mask, window_size=window)
    wide = (x.astype(mx.float32) for x in (q, k, v))
    return attend(*wide, scale=scale, mask=mask, window_size=window).astype(q.dtype)
