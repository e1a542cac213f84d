"""One decoder layer. Its optional parts exist where the file has tensors for them."""

from __future__ import annotations

import mlx.core as mx
import mlx.nn as nn

from mlx_vischat.decoder.attention import Attention, KeysAndValues, Layout
from mlx_vischat.decoder.config import DecoderConfig
from mlx_vischat.decoder.experts import Experts
from mlx_vischat.layers import FeedForward, Linear, RMSNorm, optional_rms_norm
from mlx_vischat.weights.loader import Weights


def residual_dtype(weights: Weights, config: DecoderConfig) -> mx.Dtype:
    return mx.float32 if config.architecture.overflows_half else weights.kernels.dtype


class Block(nn.Module):
    def __init__(self, weights: Weights, config: DecoderConfig, index: int) -> None:
        super().__init__()
        block, width, dtype = f"blk.{index}", config.width, residual_dtype(weights, config)
        self.kernels, self.config = weights.kernels, config

        def norm(name: str) -> RMSNorm:
            return RMSNorm(weights, f"{block}.{name}", width, config.eps, dtype)

        def optional_norm(name: str) -> RMSNorm | None:
            return optional_rms_norm(weights, f"{block}.{name}", width, config.eps, dtype)

        self.attn_norm, self.ffn_norm = norm("attn_norm"), norm("ffn_norm")
        self.attention = Attention(weights, config, index)
        self.post_attention_norm = optional_norm("post_attention_norm")
        self.post_ffw_norm = optional_norm("post_ffw_norm")
        is_routed = f"{block}.ffn_gate_inp.weight" in weights
        self.experts = Experts(weights, config, block) if is_routed else None
        self.dense = None
        if not is_routed or f"{block}.ffn_up.weight" in weights:
            self.dense = FeedForward(
                weights,
                config.architecture.activation,
                width,
                width,
                up=f"{block}.ffn_up",
                gate=f"{block}.ffn_gate",
                down=f"{block}.ffn_down",
                overflows_half=config.architecture.overflows_half,
            )
        if is_routed and self.dense is not None:
            self.dense_norm, self.experts_norm = norm("post_ffw_norm_1"), norm("post_ffw_norm_2")
            self.pre_experts_norm = norm("pre_ffw_norm_2")
            router_scale = weights.tensor(f"{block}.ffn_gate_inp.scale", (width,)).floats()
            self.router_scale = weights.constant(router_scale * width**-0.5, mx.float32)
        if config.per_layer_width:
            self.inp_gate = Linear(
                weights, f"{block}.inp_gate", config.per_layer_width, width, dtype=dtype
            )
            self.proj = Linear(weights, f"{block}.proj", width, config.per_layer_width)
            self.post_norm = norm("post_norm")
        self.output_scale = weights.optional(f"{block}.layer_output_scale.weight", (1,), dtype)

    def attention_input(self, x: mx.array) -> mx.array:
        return self.attn_norm(x).astype(self.kernels.dtype)

    def __call__(
        self,
        x: mx.array,
        queries: mx.array,
        layout: Layout,
        stored: KeysAndValues,
        per_layer_input: mx.array | None,
    ) -> mx.array:
        mixed = self.attention(queries, layout, stored)
        mixed = mixed if self.post_attention_norm is None else self.post_attention_norm(mixed)
        x = self.kernels.add(x, mixed)
        fed = self._feed_forward(x)
        x = self.kernels.add(x, fed if self.post_ffw_norm is None else self.post_ffw_norm(fed))
        if per_layer_input is not None:
            gated = self.kernels.activate("gelu", self.inp_gate(x), per_layer_input)
            x = x + self.post_norm(self.proj(gated))
        return x if self.output_scale is None else x * self.output_scale

    def _feed_forward(self, x: mx.array) -> mx.array:
        normed = self.ffn_norm(x)
        if self.experts is None:
            assert self.dense is not None
            return self.dense(normed)
        if self.dense is None:
            return self.experts(normed, normed)
        router_input = self.kernels.rms_norm(x, self.router_scale, self.config.eps)
        routed = self.experts(self.pre_experts_norm(x), router_input)
        return self.dense_norm(self.dense(normed)) + self.experts_norm(routed)
