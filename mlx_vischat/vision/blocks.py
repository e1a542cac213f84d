"""The transformer layers of a tower. Optional parts exist where the file has tensors for them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlx_vischat.kernels.mlx.attention import Visibility
from mlx_vischat.kernels.mlx.rotary import JointRotation, Rotary, geometric_periods
from mlx_vischat.kernels.module import Module
from mlx_vischat.kernels.specs import Activation, Array
from mlx_vischat.layers import (
    FeedForward,
    LayerNorm,
    Linear,
    RMSNorm,
    optional_rms_norm,
    projection,
)
from mlx_vischat.vision.tower import EncoderConfig, Steps, Trace
from mlx_vischat.weights.loader import Weights

Windows = Sequence[tuple[int, int]]
"""Runs of equal windows that cover the patches in order: (windows, patches in each)."""


@dataclass(frozen=True)
class BlockStyle:
    """What a family's layers do that the file does not say."""

    prefix: str = "v"
    """Of the tensors' names: "a" in an audio tower."""
    uses_rms_norm: bool = False
    activation: Activation | None = None
    attention_scale: float | None = None
    normalises_values: bool = False
    may_swap_ffn_names: bool = False

    def norm(self, weights: Weights, name: str, config: EncoderConfig) -> RMSNorm | LayerNorm:
        if self.uses_rms_norm:
            return RMSNorm(weights, name, config.width, config.eps, mx.float32)
        return LayerNorm(weights, name, config.width, config.eps)


class EncoderBlock(Module):
    def __init__(
        self, weights: Weights, config: EncoderConfig, style: BlockStyle, index: int
    ) -> None:
        super().__init__()
        block, width, eps = f"{style.prefix}.blk.{index}", config.width, config.eps
        self.kernels, self.config, self.style = weights.kernels, config, style
        self.ln1 = style.norm(weights, f"{block}.ln1", config)
        self.ln2 = style.norm(weights, f"{block}.ln2", config)
        sizes = dict.fromkeys("qkv", width)
        self.attn_q, self.attn_k, self.attn_v = (
            projection(weights, block, name, sizes, width) for name in "qkv"
        )
        self.attn_out = Linear(weights, f"{block}.attn_out", width, width)
        self.attn_q_norm, self.attn_k_norm = (
            optional_rms_norm(weights, f"{block}.attn_{name}_norm", config.head_size, eps)
            for name in "qk"
        )
        self.attn_post_norm, self.ffn_post_norm = (
            optional_rms_norm(weights, f"{block}.{name}_post_norm", width, eps, mx.float32)
            for name in ("attn", "ffn")
        )
        up, gate, down = (f"{block}.ffn_{name}" for name in ("up", "gate", "down"))
        if style.may_swap_ffn_names and weights.tensor(f"{down}.weight").shape[-1] == width:
            up, down = down, up  # Early conversions exchanged the two names.
        self.ffn = FeedForward(
            weights,
            style.activation or config.activation,
            width,
            width,
            up=up,
            down=down,
            gate=gate if f"{gate}.weight" in weights else None,
            overflows_half=True,
        )

    def __call__(self, x: Array, rotation: JointRotation | None, windows: Windows | None) -> Array:
        mixed = self._attention(
            self.kernels.cast(self.ln1(x), self.kernels.dtype), rotation, windows
        )
        x = x + (mixed if self.attn_post_norm is None else self.attn_post_norm(mixed))
        fed = self.ffn(self.ln2(x))
        return x + (fed if self.ffn_post_norm is None else self.ffn_post_norm(fed))

    def _attention(
        self, x: Array, rotation: JointRotation | None, windows: Windows | None
    ) -> Array:
        by_head = (*x.shape[:2], self.config.heads, self.config.head_size)
        q, k, v = (linear(x).reshape(by_head) for linear in (self.attn_q, self.attn_k, self.attn_v))
        q = q if self.attn_q_norm is None else self.attn_q_norm(q)
        k = k if self.attn_k_norm is None else self.attn_k_norm(k)
        if self.style.normalises_values:
            v = self.kernels.rms_norm(v, None, self.config.eps)
        if rotation is not None:
            q, k = (
                turned.swapaxes(1, 2) for turned in rotation(q.swapaxes(1, 2), k.swapaxes(1, 2))
            )
        scale = self.style.attention_scale or self.config.head_size**-0.5
        mixed, start = [], 0
        for count, size in windows or [(1, x.shape[1])]:
            # Equal windows become batch entries, so none of them needs a mask.
            wq, wk, wv = (
                heads[:, start : start + count * size]
                .reshape(-1, size, *by_head[2:])
                .swapaxes(1, 2)
                for heads in (q, k, v)
            )
            attended = self.kernels.attention(wq, wk, wv, scale, Visibility())
            mixed.append(attended.swapaxes(1, 2).reshape(len(x), count * size, -1))
            start += count * size
        return self.attn_out(
            mixed[0] if len(mixed) == 1 else self.kernels.xp.concatenate(mixed, axis=1)
        )


class Encoder(Module):
    """All of a tower's layers, between the norms that the file puts around them."""

    def __init__(self, weights: Weights, config: EncoderConfig, style: BlockStyle) -> None:
        super().__init__()
        self.kernels = weights.kernels
        self.blocks = [
            EncoderBlock(weights, config, style, index) for index in range(config.layers)
        ]
        self.pre_ln, self.post_ln = (
            style.norm(weights, name, config) if f"{name}.weight" in weights else None
            for name in (f"{style.prefix}.pre_ln", f"{style.prefix}.post_ln")
        )

    def steps(
        self,
        x: mx.array,
        trace: Trace | None,
        rotation: JointRotation | None = None,
        windows_of_layer: Callable[[int], Windows | None] = lambda index: None,
    ) -> Steps[mx.array]:
        x = self.kernels.adopt(x)
        x = x if self.pre_ln is None else self.pre_ln(x)
        for index, block in enumerate(self.blocks):
            x = block(x, rotation, windows_of_layer(index))
            mx.eval(x)  # Only one layer's scratch exists at a time.
            if trace is not None:
                trace(index, self.kernels.export(x))
            yield
        return self.kernels.export(x if self.post_ln is None else self.post_ln(x))


def planar_rotary(base: float, head_size: int) -> Rotary:
    """Half of a head's pairs turn with each of two axes, over the same periods."""
    pairs = head_size // 4
    return Rotary(np.tile(geometric_periods(base, pairs), 2), np.repeat([0, 1], pairs))
