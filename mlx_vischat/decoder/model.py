"""The decoder: segments in, the hidden states of the wanted rows out."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import mlx.core as mx

from mlx_vischat.decoder.block import Block
from mlx_vischat.decoder.config import AttentionConfig, DecoderConfig
from mlx_vischat.decoder.feed_forward import residual_dtype
from mlx_vischat.decoder.layout import Layout
from mlx_vischat.decoder.segment import Segment
from mlx_vischat.decoder.state import LayerState
from mlx_vischat.kernels.specs import Array
from mlx_vischat.layers import Linear, RMSNorm
from mlx_vischat.weights.loader import Weights

Trace = Callable[[int, mx.array], None]
"""Called with each layer's index and output."""


class PerLayerInputs:
    """An extra input for every layer: half looked up by token, half projected from the row."""

    def __init__(self, weights: Weights, config: DecoderConfig, vocabulary: int) -> None:
        self.config = config
        total = config.per_layer_width * len(config.layers)
        self.table = weights.matrix(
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
        return ((projected + looked_up) * math.sqrt(0.5)).astype(self.projection.dtype)


class Decoder:
    """A language model's weights and its forward pass. It holds nothing of any sequence."""

    def __init__(self, weights: Weights, config: DecoderConfig) -> None:
        self.kernels, self.config = weights.kernels, config
        self.residual_dtype = residual_dtype(weights, config)
        embeddings = weights.tensor("token_embd.weight", (None, config.width))
        self.vocabulary = embeddings.shape[0]
        is_tied = "output.weight" not in weights
        self.output = Linear(
            weights, "token_embd" if is_tied else "output", self.vocabulary, config.width
        )
        self.token_embd = self.output.matrix if is_tied else weights.matrix(embeddings)
        self.per_layer = (
            PerLayerInputs(weights, config, self.vocabulary) if config.per_layer_width else None
        )
        self.blocks = [Block(weights, config, index) for index in range(len(config.layers))]
        self.output_norm = RMSNorm(
            weights, "output_norm", config.width, config.eps, self.residual_dtype
        )
        # Once this layer has stored its keys and values, only the output rows matter.
        last = config.stateful_layers[-1]
        self._narrowing_layer = last.state_layer if isinstance(last, AttentionConfig) else None

    def empty_states(self) -> list[LayerState]:
        """A state for each layer that has one, for a `Cache` of no rows."""
        owners = self.blocks[: len(self.config.stateful_layers)]
        return [block.mixer.empty_state() for block in owners]

    def embed(self, tokens: mx.array) -> mx.array:
        """The input rows of some tokens."""
        rows = self.token_embd.rows(tokens).astype(self.residual_dtype)
        scales = self.config.architecture.scales_embeddings
        return rows * math.sqrt(self.config.width) if scales else rows

    def __call__(self, segments: Sequence[Segment], trace: Trace | None = None) -> mx.array | None:
        """Stage every row in its cache. Return the wanted rows' outputs in order, or None."""
        kernels, layout = self.kernels, Layout(segments, self.kernels)
        tokens = _join([segment.tokens for segment in layout.segments])
        rows, slices = self._inputs(layout.segments, tokens)
        per_layer = None if self.per_layer is None else kernels.adopt(self.per_layer(tokens, rows))
        x, deepstack = kernels.adopt(rows), [kernels.adopt(extra) for extra in slices]
        for index, block in enumerate(self.blocks):
            if index == self._narrowing_layer and len(wanted := layout.output_rows()) < len(x):
                block.store(x, layout, layout.states(index))
                if not wanted:
                    return None
                layout, x = layout.narrowed(), self._take(x, wanted)
                deepstack = [self._take(extra, wanted) for extra in deepstack]
                per_layer = None if per_layer is None else self._take(per_layer, wanted)
            own_input = None if per_layer is None else per_layer[:, index]
            x = block(x, layout, layout.states(block.state_layer), own_input)
            if index < len(deepstack):
                x = kernels.add_residual(x, deepstack[index])
            if trace is not None:
                trace(index, kernels.export(x))
        wanted = layout.output_rows(as_given=True)
        return kernels.export(self.output_norm(self._take(x, wanted))) if wanted else None

    def logits(self, hidden: mx.array, tokens: mx.array | None = None) -> mx.array:
        """Float32 logits of the whole vocabulary, or of the given tokens alone."""
        logits = self.output(hidden) if tokens is None else self.output.select(hidden, tokens)
        logits, cap = logits.astype(mx.float32), self.config.soft_cap
        return mx.tanh(logits / cap) * cap if cap else logits

    def _inputs(
        self, segments: Sequence[Segment], tokens: mx.array
    ) -> tuple[mx.array, list[mx.array]]:
        """The input rows, and the slices to add after the first layers."""
        if all(segment.values is None for segment in segments):
            return self.embed(tokens), []
        rows = [self.embed(s.tokens) if s.values is None else s.values for s in segments]
        joined = join_rows([part.astype(self.residual_dtype) for part in rows])
        slices = joined.shape[1] // self.config.width
        x, *deepstack = mx.split(joined, slices, axis=1) if slices > 1 else [joined]
        return x, deepstack

    def _take(self, x: Array, rows: list[int]) -> Array:
        xp = self.kernels.xp
        return x if rows == list(range(len(x))) else xp.take(x, xp.array(rows), axis=0)


def join_rows(parts: Sequence[mx.array]) -> mx.array:
    """Stack rows, filling the deepstack slices of narrower ones with zeros."""
    width = max(part.shape[1] for part in parts)
    return _join(
        [p if p.shape[1] == width else mx.pad(p, [(0, 0), (0, width - p.shape[1])]) for p in parts]
    )


def _join(parts: list[mx.array]) -> mx.array:
    return parts[0] if len(parts) == 1 else mx.concatenate(parts)
