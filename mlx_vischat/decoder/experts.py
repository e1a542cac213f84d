"""A routed mixture of experts, on gathered matrix products."""

from __future__ import annotations

import mlx.core as mx
import mlx.nn as nn

from mlx_vischat.decoder.config import DecoderConfig
from mlx_vischat.layers import Linear, headroom
from mlx_vischat.weights.loader import Weights

# From this many products on, grouping them by expert repays the sort.
_SORT_FROM = 64


class RoutedLinear(nn.Module):
    def __init__(
        self, weights: Weights, name: str, experts: int, outputs: int | None, inputs: int | None
    ) -> None:
        super().__init__()
        tensor = weights.tensor(f"{name}.weight", (experts, outputs, inputs))
        self.outputs = tensor.shape[1]
        self.matrices = weights.experts(tensor)
        self.scale = weights.optional(f"{name}.scale", (experts,))

    def __call__(self, x: mx.array, experts: mx.array, is_sorted: bool) -> mx.array:
        y = self.matrices.routed(x, experts, is_sorted)
        return y if self.scale is None else y * self.scale[experts][:, None]


class Experts(nn.Module):
    def __init__(self, weights: Weights, config: DecoderConfig, block: str) -> None:
        super().__init__()
        self.kernels, self.config = weights.kernels, config
        self.headroom = headroom(weights, config.architecture.overflows_half)
        count, width = config.experts, config.width
        # Close scores decide which experts run, so the router keeps full precision.
        self.router = Linear(weights, f"{block}.ffn_gate_inp", count, width, dtype=mx.float32)
        if f"{block}.ffn_gate_up_exps.weight" in weights:
            self.gate = None
            self.up = RoutedLinear(weights, f"{block}.ffn_gate_up_exps", count, None, width)
            hidden = self.up.outputs // 2
        else:
            self.up = RoutedLinear(weights, f"{block}.ffn_up_exps", count, None, width)
            hidden = self.up.outputs
            self.gate = RoutedLinear(weights, f"{block}.ffn_gate_exps", count, hidden, width)
        self.down = RoutedLinear(weights, f"{block}.ffn_down_exps", count, width, hidden)

    def __call__(self, x: mx.array, router_input: mx.array) -> mx.array:
        rows, used = len(x), self.config.experts_used
        scores = self.router(router_input)
        chosen = mx.argpartition(scores, -used, axis=-1)[:, -used:]
        shares = mx.softmax(mx.take_along_axis(scores, chosen, axis=-1), axis=-1)
        shares = shares if self.headroom == 1 else shares * self.headroom
        x, experts = x.astype(self.kernels.dtype), chosen.flatten()
        if rows * used < _SORT_FROM:
            y = self._run(mx.repeat(x, used, axis=0), experts, is_sorted=False)
        else:
            order = mx.argsort(experts)
            y = self._run(x[order // used], experts[order], is_sorted=True)[mx.argsort(order)]
        mixed = (y.reshape(rows, used, -1) * shares[..., None]).sum(axis=1)
        return mixed.astype(router_input.dtype)

    def _run(self, x: mx.array, experts: mx.array, is_sorted: bool) -> mx.array:
        up = self.up(x, experts, is_sorted)
        if self.gate is None:
            gate, up = mx.split(up, 2, axis=-1)
        else:
            gate = self.gate(x, experts, is_sorted)
        activation = self.config.architecture.activation
        hidden = self.kernels.activate(activation, gate, up, 1 / self.headroom)
        return self.down(hidden, experts, is_sorted)
