"""A routed mixture of experts."""

from __future__ import annotations

import mlx.core as mx

from mlx_vischat.decoder.config import DecoderConfig
from mlx_vischat.kernels.specs import Array, ExpertStack, RoutedFeedForward
from mlx_vischat.layers import Linear, headroom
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
