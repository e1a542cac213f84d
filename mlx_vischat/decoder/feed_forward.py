"""The second half of a block: a dense feed-forward, experts, or both.

Each takes the residual stream x and returns (x + its output) * scale.
"""

from __future__ import annotations

import mlx.core as mx

from mlx_vischat.decoder.config import DecoderConfig
from mlx_vischat.kernels.specs import Array, ExpertStack, GatedFeedForward, RoutedFeedForward
from mlx_vischat.layers import JoinedLinear, Linear, RMSNorm, headroom, optional_rms_norm
from mlx_vischat.weights.loader import Weights


class Experts:
    def __init__(self, weights: Weights, config: DecoderConfig, block: str) -> None:
        self.kernels, self.config = weights.kernels, config
        count, width = config.experts, config.width

        def stack(name: str, outputs: int, inputs: int) -> ExpertStack:
            tensor = weights.tensor(f"{block}.ffn_{name}_exps.weight", (count, outputs, inputs))
            scales = weights.optional(f"{block}.ffn_{name}_exps.scale", (count,))
            return ExpertStack(weights.matrix(tensor), scales)

        hidden = weights.tensor(f"{block}.ffn_down_exps.weight", (count, width, None)).shape[2]
        if f"{block}.ffn_gate_up_exps.weight" in weights:
            gate_up: tuple[ExpertStack, ...] = (stack("gate_up", 2 * hidden, width),)
        else:
            gate_up = stack("gate", hidden, width), stack("up", hidden, width)
        # Close scores decide which experts run, so the router keeps full precision.
        self.router = Linear(weights, f"{block}.ffn_gate_inp", count, width, dtype=mx.float32)
        self.ffn = RoutedFeedForward(
            gate_up,
            stack("down", width, hidden),
            config.architecture.activation,
            headroom(weights, config.architecture.overflows_half),
            config.experts_used,
        )

    def __call__(self, x: Array, router_input: Array) -> Array:
        """The experts' weighted sum, in float32."""
        return self.kernels.experts(x, self.router(router_input), self.ffn)


class BlockNorms:
    """Loads a block's norms over the residual stream, in that stream's precision."""

    def __init__(self, weights: Weights, config: DecoderConfig, block: str) -> None:
        self.dtype = residual_dtype(weights, config)
        self._weights, self._block = weights, block
        self._shape = config.width, config.eps, self.dtype

    def required(self, name: str) -> RMSNorm:
        return RMSNorm(self._weights, f"{self._block}.{name}", *self._shape)

    def optional(self, name: str) -> RMSNorm | None:
        return optional_rms_norm(self._weights, f"{self._block}.{name}", *self._shape)


def residual_dtype(weights: Weights, config: DecoderConfig) -> mx.Dtype:
    return mx.float32 if config.architecture.overflows_half else weights.kernels.dtype


class Dense:
    def __init__(self, weights: Weights, config: DecoderConfig, block: str) -> None:
        norms = BlockNorms(weights, config, block)
        self.kernels = weights.kernels
        self.norm = norms.required(config.architecture.ffn_norm)
        self.post_norm = norms.optional("post_ffw_norm")
        self.ffn = _gated(weights, config, block)

    def __call__(self, x: Array, scale: mx.array | None) -> Array:
        return self.kernels.add_feed_forward(x, self.norm, self.ffn, self.post_norm, scale)


class Routed:
    """Qwen's experts. Qwen3.5 adds a shared one, which every row uses through a gate."""

    def __init__(self, weights: Weights, config: DecoderConfig, block: str) -> None:
        norms = BlockNorms(weights, config, block)
        self.kernels, self.dtype = weights.kernels, norms.dtype
        self.norm = norms.required(config.architecture.ffn_norm)
        self.post_norm = norms.optional("post_ffw_norm")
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
        y = kernels.cast(self.experts(normed, normed), self.dtype)
        if self.shared is not None:
            shared = kernels.feed_forward(x, self.norm, self.shared)
            y = kernels.add_residual(y, kernels.sigmoid_gate(shared, self.shared_gate(normed)))
        return kernels.add_residual(x, y, self.post_norm, scale)


class DenseAndRouted(Dense):
    """Gemma 4's experts, beside a dense feed-forward. Each side has its own norms."""

    def __init__(self, weights: Weights, config: DecoderConfig, block: str) -> None:
        super().__init__(weights, config, block)
        norms, width = BlockNorms(weights, config, block), config.width
        self.experts = Experts(weights, config, block)
        self.dense_norm = norms.required("post_ffw_norm_1")
        self.pre_experts_norm = norms.required("pre_ffw_norm_2")
        self.experts_norm = norms.required("post_ffw_norm_2")
        router_scale = weights.tensor(f"{block}.ffn_gate_inp.scale", (width,)).floats()
        self.router_scale = weights.constant(router_scale * width**-0.5, mx.float32)

    def __call__(self, x: Array, scale: mx.array | None) -> Array:
        kernels = self.kernels
        router_input = kernels.rms_norm(x, self.router_scale, self.norm.eps)
        routed = self.experts_norm(self.experts(self.pre_experts_norm(x), router_input))
        dense = kernels.feed_forward(x, self.norm, self.ffn)
        y = kernels.add_residual(routed, dense, self.dense_norm)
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
    hidden = weights.tensor(f"{up}.weight", (None, config.width)).shape[0]
    return GatedFeedForward(
        JoinedLinear(weights, {gate: hidden, up: hidden}, config.width, (hidden, hidden)),
        Linear(weights, down, config.width, hidden),
        config.architecture.activation,
        headroom(weights, config.architecture.overflows_half),
    )
