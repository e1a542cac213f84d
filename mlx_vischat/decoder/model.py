"""The decoder: segments in, the hidden states of the wanted rows out. It holds no request state."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import mlx.core as mx
import mlx.nn as nn

from mlx_vischat.decoder.attention import KeysAndValues, Layout
from mlx_vischat.decoder.block import Block, residual_dtype
from mlx_vischat.decoder.config import DecoderConfig
from mlx_vischat.decoder.segment import Segment
from mlx_vischat.layers import Linear, RMSNorm
from mlx_vischat.weights.loader import Table, Weights

Trace = Callable[[int, mx.array], None]
"""Receives each layer's index and output rows."""


class PerLayerInputs(nn.Module):
    """An extra input for every layer: half looked up by token, half projected from the row."""

    def __init__(self, weights: Weights, config: DecoderConfig, vocabulary: int) -> None:
        super().__init__()
        self.config = config
        total = config.per_layer_width * len(config.layers)
        self.table = weights.table(
            weights.tensor("per_layer_token_embd.weight", (vocabulary, total))
        )
        self.projection = Linear(weights, "per_layer_model_proj", total, config.width)
        self.norm = RMSNorm(
            weights, "per_layer_proj_norm", config.per_layer_width, config.eps, mx.float32
        )

    def __call__(self, tokens: mx.array, x: mx.array) -> mx.array:
        """[rows, layers, per-layer width]."""
        shape = (len(x), len(self.config.layers), self.config.per_layer_width)
        projected = self.norm(self.projection(x * self.config.width**-0.5).reshape(shape))
        looked_up = self.table.rows(tokens).reshape(shape) * math.sqrt(shape[-1])
        return (projected + looked_up) * math.sqrt(0.5)


class Decoder(nn.Module):
    def __init__(self, weights: Weights, config: DecoderConfig) -> None:
        super().__init__()
        self.kernels, self.config = weights.kernels, config
        self.residual_dtype = residual_dtype(weights, config)
        embeddings = weights.tensor("token_embd.weight", (None, config.width))
        self.vocabulary = embeddings.shape[0]
        is_tied = "output.weight" not in weights
        self.output = Linear(
            weights, "token_embd" if is_tied else "output", self.vocabulary, config.width
        )
        self.token_embd: Table = self.output.matrix if is_tied else weights.table(embeddings)
        self.per_layer = (
            PerLayerInputs(weights, config, self.vocabulary) if config.per_layer_width else None
        )
        self.blocks = [Block(weights, config, index) for index in range(len(config.layers))]
        self.output_norm = RMSNorm(
            weights, "output_norm", config.width, config.eps, self.residual_dtype
        )
        self.last_kv_layer = len(config.kv_layers) - 1

    def embed(self, tokens: mx.array) -> mx.array:
        rows = self.token_embd.rows(tokens).astype(self.residual_dtype)
        scales = self.config.architecture.scales_embeddings
        return rows * math.sqrt(self.config.width) if scales else rows

    def __call__(self, segments: Sequence[Segment], trace: Trace | None = None) -> mx.array | None:
        """Write every row to its cache, uncommitted, and return the output rows, if any."""
        layout = Layout(segments, self.kernels)
        tokens = _join([segment.tokens for segment in segments])
        x, deepstack = self._inputs(segments, tokens)
        per_layer = None if self.per_layer is None else self.per_layer(tokens, x)
        stored: list[KeysAndValues] = []
        for index, block in enumerate(self.blocks):
            normed, queries = block.attention_input(x), None
            if index <= self.last_kv_layer:
                held, queries = block.attention.store(normed, layout, index < self.last_kv_layer)
                stored.append(held)
            if index == self.last_kv_layer:
                # The caches are complete: from here on only the output rows matter.
                wanted = layout.output_rows()
                if len(wanted) == 0:
                    return None
                if len(wanted) < len(x):
                    layout, rows = layout.outputs_only(), mx.array(wanted)
                    x, normed = x[rows], normed[rows]
                    deepstack = [extra[rows] for extra in deepstack]
                    per_layer = None if per_layer is None else per_layer[rows]
            if queries is None:
                queries = block.attention.queries(normed, layout)
            own_input = None if per_layer is None else per_layer[:, index]
            x = block(x, queries, layout, stored[self.config.layers[index].kv_layer], own_input)
            if index < len(deepstack):
                x = x + deepstack[index]
            if trace is not None:
                trace(index, x)
        return self.output_norm(x)

    def logits(self, hidden: mx.array, tokens: mx.array | None = None) -> mx.array:
        """Float32 logits of the whole vocabulary, or of the given tokens alone."""
        logits = self.output(hidden) if tokens is None else self.output.some(hidden, tokens)
        logits, cap = logits.astype(mx.float32), self.config.soft_cap
        return mx.tanh(logits / cap) * cap if cap else logits

    def _inputs(
        self, segments: Sequence[Segment], tokens: mx.array
    ) -> tuple[mx.array, list[mx.array]]:
        """The input rows, and the slices to add after the first layers."""
        given = [segment.values for segment in segments if segment.values is not None]
        if not given:
            return self.embed(tokens), []
        rows = [self.embed(s.tokens) if s.values is None else s.values for s in segments]
        joined = join_rows([part.astype(self.residual_dtype) for part in rows])
        slices = joined.shape[1] // self.config.width
        x, *deepstack = mx.split(joined, slices, axis=1) if slices > 1 else [joined]
        return x, deepstack


def join_rows(parts: Sequence[mx.array]) -> mx.array:
    """Stack rows, filling the deepstack slices of narrower ones with zeros."""
    width = max(part.shape[1] for part in parts)
    return _join(
        [p if p.shape[1] == width else mx.pad(p, [(0, 0), (0, width - p.shape[1])]) for p in parts]
    )


def _join(parts: list[mx.array]) -> mx.array:
    return parts[0] if len(parts) == 1 else mx.concatenate(parts)
