"""A block's self-attention, over several sequences at once, each against its own state."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_vischat.decoder.config import AttentionConfig, DecoderConfig
from mlx_vischat.decoder.layout import Layout
from mlx_vischat.decoder.state import KeyValues
from mlx_vischat.kernels.module import Module
from mlx_vischat.kernels.specs import Array, CacheView, Heads
from mlx_vischat.layers import JoinedLinear, Linear
from mlx_vischat.weights.loader import Weights

_LARGEST_HALF = 65504


class Attention(Module):
    """`qkv` projects the rows, a call mixes them, and `output` projects the result."""

    def __init__(
        self, weights: Weights, config: DecoderConfig, layer: AttentionConfig, index: int
    ) -> None:
        super().__init__()
        block, width, size = f"blk.{index}", config.width, layer.head_size
        architecture = config.architecture
        self.kernels, self.config, self.layer = weights.kernels, config, layer
        # Some files carry keys and values for layers that share another's; they are never used.
        kv_heads = layer.kv_heads if layer.state_layer == index else 0
        query_heads = layer.heads * (2 if architecture.gates_attention else 1)
        q, kv = query_heads * size, kv_heads * size
        sizes = (q + kv, kv) if kv else (q,)
        if f"{block}.attn_qkv.weight" in weights:
            outputs = {f"{block}.attn_qkv": q + 2 * layer.kv_heads * size}
        else:
            outputs = {f"{block}.attn_q": q, f"{block}.attn_k": kv, f"{block}.attn_v": kv}
            if architecture.normalises_values and f"{block}.attn_v.weight" not in weights:
                outputs[f"{block}.attn_v"], sizes = 0, sizes[:1]
        self.qkv = JoinedLinear(weights, {k: n for k, n in outputs.items() if n}, width, sizes)
        self.output = Linear(weights, f"{block}.attn_output", width, layer.heads * size)
        # YaRN's magnitude m scales the rotated values of Q and K. So the scores take m squared,
        # and the values of Q that do not rotate are divided by it.
        squared = layer.rotary_magnitude**2
        undo = np.where(np.arange(size) < 2 * len(layer.rotary.periods), 1, 1 / squared)
        gains = _norm_gains(weights, block, size, {"q": query_heads, "k": kv_heads})
        if gains is not None:
            gains[:query_heads] *= undo
        self._query_gains = None if gains is not None or (undo == 1).all() else undo
        self.heads = Heads(
            query_heads=layer.heads,
            key_heads=kv_heads,
            size=size,
            scale=layer.scale * squared,
            gains=None if gains is None else weights.constant(gains),
            eps=config.eps,
            normalises_values=architecture.normalises_values,
            is_gated=architecture.gates_attention,
            scores_fit_half=_score_bound(weights, layer, index) < _LARGEST_HALF,
        )

    def empty_state(self) -> KeyValues:
        return KeyValues(self.kernels, self.layer)

    def store(self, projected: Sequence[Array], layout: Layout, states: Sequence[Any]) -> None:
        """Only write the rows' keys and values."""
        rotation = layout.rotation(self.layer.rotary)
        self.kernels.store(projected, self.heads, rotation, _views(layout, states))

    def __call__(self, projected: Sequence[Array], layout: Layout, states: Sequence[Any]) -> Array:
        rotation = layout.rotation(self.layer.rotary)
        store = self.heads.key_heads > 0 and not layout.outputs_only
        if self.config.query_temperature or self._query_gains is not None:
            projected = [self._scale_queries(projected[0], layout.positions[0]), *projected[1:]]
        return self.kernels.attend(projected, self.heads, rotation, _views(layout, states), store)

    def _scale_queries(self, x: Array, positions: np.ndarray) -> Array:
        """x has each row's queries and then its keys."""
        laps = positions[:, None, None] // self.config.original_context
        factors = 1 + self.config.query_temperature * np.log1p(laps)
        factors = factors if self._query_gains is None else factors * self._query_gains
        if (factors == 1).all():
            return x
        heads = self.kernels.export(x).reshape(len(x), -1, self.layer.head_size)
        q, k = mx.split(heads, [self.layer.heads], axis=1)
        q = (q * mx.array(factors, mx.float32)).astype(k.dtype)
        return self.kernels.adopt(mx.concatenate([q, k], axis=1).flatten(1))


def _views(layout: Layout, states: Sequence[Sequence[KeyValues]]) -> list[CacheView]:
    return [group.view(own) for group, own in zip(layout.groups, states, strict=True)]


def _norm_gains(
    weights: Weights, block: str, size: int, heads: dict[str, int]
) -> np.ndarray | None:
    """The Q and K norms' weights, repeated for each head, if the file has these norms."""
    names = {f"{block}.attn_{which}_norm.weight": count for which, count in heads.items() if count}
    if not any(name in weights for name in names):
        return None
    gains = [np.tile(weights.tensor(name, (size,)).floats(), (n, 1)) for name, n in names.items()]
    return np.concatenate(gains)


def _score_bound(weights: Weights, layer: AttentionConfig, index: int) -> float:
    """No score is larger: a normed head is at most sqrt(size) times its largest gain in length."""
    names = f"blk.{index}.attn_q_norm.weight", f"blk.{layer.state_layer}.attn_k_norm.weight"
    if not all(name in weights for name in names):
        return math.inf
    gains = (float(np.abs(weights.tensor(name).floats()).max()) for name in names)
    return layer.scale * max(layer.rotary_magnitude**2, 1) * layer.head_size * math.prod(gains)
