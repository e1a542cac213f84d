"""The second half of a block: a dense feed-forward, experts, or both.

Each takes the residual stream x and returns (x + its output) * scale.
"""

from __future__ import annotations

from functools import partial

import mlx.core as mx

from mlx_vischat.decoder.config import DecoderConfig
from mlx_vischat.kernels.module import Module
from mlx_vischat.kernels.specs import Array, ExpertStack, GatedFeedForward, RoutedFeedForward
from mlx_vischat.layers import JoinedLinear, Linear, RMSNorm, float16_headroom
from mlx_vischat.weights.loader import Weights


def residual_dtype(weights: Weights, config: DecoderConfig) -> mx.Dtype:
    return mx.float32 if config.architecture.overflows_half else weights.kernels.dtype


def residual_norm(weights: Weights, config: DecoderConfig, name: str) -> RMSNorm:
    """A norm over the residual stream, in that stream's precision."""
    return RMSNorm(weights, name, config.width, config.eps, residual_dtype(weights, config))


class Experts(RoutedFeedForward):
    def __init__(self, weights: Weights, config: DecoderConfig, block: str) -> None:
        count, width, architecture = config.experts, config.width, config.architecture

        def stack(name: str, outputs: int, inputs: int) -> ExpertStack:
            tensor = weights.tensor(f"{block}.ffn_{name}_exps.weight", (count, outputs, inputs))
            scale = weights.optional(f"{block}.ffn_{name}_exps.scale", (count,))
            return ExpertStack(weights.matrix(tensor), scale)

        hidden = weights.tensor(f"{block}.ffn_down_exps.weight", (count, width, None)).shape[2]
        if f"{block}.ffn_gate_up_exps.weight" in weights:
            gate_up = [stack("gate_up", 2 * hidden, width)]
        else:
            gate_up = [stack("gate", hidden, width), stack("up", hidden, width)]
        headroom = float16_headroom(weights, architecture.overflows_half)
        down = stack("down", width, hidden)
        super().__init__(gate_up, down, architecture.activation, headroom, config.experts_used)
        self.kernels = weights.kernels
        # Close scores decide which experts run, so the router keeps full precision.
        self.gate_inp = Linear(weights, f"{block}.ffn_gate_inp", count, width, dtype=mx.float32)

    def __call__(self, x: Array, router_input: Array) -> Array:
        """The experts' weighted sum, in float32."""
        return self.kernels.experts(x, self.gate_inp(router_input), self)


class _BetweenNorms(Module):
    def __init__(self, weights: Weights, config: DecoderConfig, block: str) -> None:
        super().__init__()
        self.kernels, norm = weights.kernels, partial(residual_norm, weights, config)
        self.norm = norm(f"{block}.{config.architecture.ffn_norm}")
        post = f"{block}.post_ffw_norm"
        self.post_norm = norm(post) if f"{post}.weight" in weights else None


class Dense(_BetweenNorms):
    def __init__(self, weights: Weights, config: DecoderConfig, block: str) -> None:
        super().__init__(weights, config, block)
        self.dense = _gated(weights, config, block)

    def __call__(self, x: Array, scale: mx.array | None) -> Array:
        return self.kernels.add_feed_forward(x, self.norm, self.dense, self.post_norm, scale)


class Routed(_BetweenNorms):
    """Qwen's experts. Qwen3.5 adds a shared one, which every row uses through a gate."""

    def __init__(self, weights: Weights, config: DecoderConfig, block: str) -> None:
        super().__init__(weights, config, block)
        self.experts = Experts(weights, config, block)
        self.shared = None
        if f"{block}.ffn_up_shexp.weight" in weights:
            self.shared = _gated(weights, config, block, "_shexp")
            # One row, which files store as [width] or as [1, width].
            name, width = f"{block}.ffn_gate_inp_shexp", config.width
            is_flat = len(weights.tensor(f"{name}.weight").shape) == 1
            row = weights.tensor(f"{name}.weight", (width,) if is_flat else (1, width)).floats()
            self.shared_gate = Linear(weights, name, 1, width, weight=row.reshape(1, width))

    def __call__(self, x: Array, scale: mx.array | None) -> Array:
        kernels, normed = self.kernels, self.norm(x)
        y = kernels.cast(self.experts(normed, normed), x.dtype)
        if self.shared is not None:
            shared = kernels.feed_forward(x, self.norm, self.shared)
            y = kernels.add_residual(y, kernels.sigmoid_gate(shared, self.shared_gate(normed)))
        return kernels.add_residual(x, y, self.post_norm, scale)


class DenseAndRouted(Dense):
    """Gemma 4's experts, beside a dense feed-forward. Each side has its own norms."""

    def __init__(self, weights: Weights, config: DecoderConfig, block: str) -> None:
        super().__init__(weights, config, block)
        self.experts = Experts(weights, config, block)
        self.post_dense_norm, self.pre_experts_norm, self.post_experts_norm = (
            residual_norm(weights, config, f"{block}.{name}")
            for name in ("post_ffw_norm_1", "pre_ffw_norm_2", "post_ffw_norm_2")
        )
        router_scale = weights.tensor(f"{block}.ffn_gate_inp.scale", (config.width,)).floats()
        self.router_scale = weights.constant(router_scale * config.width**-0.5, mx.float32)

    def __call__(self, x: Array, scale: mx.array | None) -> Array:
        kernels = self.kernels
        router_input = kernels.rms_norm(x, self.router_scale, self.norm.eps)
        routed = self.post_experts_norm(self.experts(self.pre_experts_norm(x), router_input))
        dense = kernels.feed_forward(x, self.norm, self.dense)
        y = kernels.add_residual(routed, dense, self.post_dense_norm)
        return kernels.add_residual(x, y, self.post_norm, scale)


def load_feed_forward(weights: Weights, config: DecoderConfig, block: str) -> Dense | Routed:
    """The kind that the file has tensors for."""
    if f"{block}.ffn_gate_inp.weight" not in weights:
        return Dense(weights, config, block)
    kind = DenseAndRouted if f"{block}.ffn_up.weight" in weights else Routed
    return kind(weights, config, block)


def _gated(
    weights: Weights, config: DecoderConfig, block: str, suffix: str = ""
) -> GatedFeedForward:
    gate, up, down = (f"{block}.ffn_{name}{suffix}" for name in ("gate", "up", "down"))
    hidden = weights.tensor(f"{down}.weight", (config.width, None)).shape[1]
    stored = {up: 2 * hidden} if config.architecture.fuses_gate else {gate: hidden, up: hidden}
    return GatedFeedForward(
        JoinedLinear(weights, stored, config.width, (hidden, hidden)),
        Linear(weights, down, config.width, hidden),
        config.architecture.activation,
        float16_headroom(weights, config.architecture.overflows_half),
    )
