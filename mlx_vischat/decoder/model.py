"""The decoder: segments in, the hidden states of the wanted rows out."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_vischat.decoder.attention import Attention
from mlx_vischat.decoder.config import AttentionConfig, DecoderConfig
from mlx_vischat.decoder.delta_net import DeltaNet
from mlx_vischat.decoder.feed_forward import load_feed_forward, residual_dtype, residual_norm
from mlx_vischat.decoder.layout import Layout
from mlx_vischat.decoder.segment import Segment
from mlx_vischat.decoder.state import LayerState
from mlx_vischat.kernels.device import acts_as_gpu
from mlx_vischat.kernels.mlx.compiled import compile_for_decoding
from mlx_vischat.kernels.module import Module
from mlx_vischat.kernels.specs import Array
from mlx_vischat.layers import Linear, RMSNorm
from mlx_vischat.weights.loader import Weights

Trace = Callable[[int, mx.array], None]
"""Called with each layer's index and output."""


class Block(Module):
    """Attention or a recurrence, then a feed-forward. The file's tensors decide the other parts."""

    def __init__(self, weights: Weights, config: DecoderConfig, index: int) -> None:
        super().__init__()
        block, layer, width = f"blk.{index}", config.layers[index], config.width
        norm, dtype = partial(residual_norm, weights, config), residual_dtype(weights, config)
        self.kernels, self.state_layer = weights.kernels, layer.state_layer
        self.attn_norm = norm(f"{block}.attn_norm")
        self.attn = (
            Attention(weights, config, layer, index)
            if isinstance(layer, AttentionConfig)
            else DeltaNet(weights, config, layer, index)
        )
        post = "post_attention_norm"  # Qwen3.5 gives this name to the feed-forward's norm.
        has_post = config.architecture.ffn_norm != post and f"{block}.{post}.weight" in weights
        self.post_attention_norm = norm(f"{block}.{post}") if has_post else None
        self.ffn = load_feed_forward(weights, config, block)
        if size := config.per_layer_width:
            self.inp_gate = Linear(weights, f"{block}.inp_gate", size, width, dtype=dtype)
            self.proj = Linear(weights, f"{block}.proj", width, size)
            self.post_norm = norm(f"{block}.post_norm")
        self.output_scale = weights.optional(f"{block}.layer_output_scale.weight", (1,), dtype)
        self._compile()

    def __call__(
        self, x: Array, layout: Layout, states: Sequence[Any], per_layer_input: Array | None = None
    ) -> Array:
        """The rows after this layer. `states` has this layer's, for each group of sequences."""
        project, finish = self._project, self._finish
        # A trace hides the weights from a gradient, so a pass from scratch is never compiled.
        if layout.continues and self.kernels.name == "mlx":
            if self._compiled_version != self.version:
                mx.eval(self.parameters())  # Or the trace would repeat the work of an update.
                self._compile()
            project, finish = self._compiled_project, self._compiled_finish
        mixed = self.attn(project(x), layout, states)
        return finish(x, mixed, per_layer_input, self.output_scale)

    def store(self, x: Array, layout: Layout, states: Sequence[Any]) -> None:
        """Stage the rows in an attention layer's states, and do none of the layer's other work."""
        assert isinstance(self.attn, Attention)
        self.attn.store(self._project(x), layout, states)

    def _project(self, x: Array) -> list[Array]:
        return self.kernels.project(x, self.attn_norm, self.attn.qkv)

    def _finish(
        self, x: Array, mixed: Array, per_layer_input: Array | None, scale: mx.array | None
    ) -> Array:
        # `scale` is an argument because a constant would compile to a new kernel for each layer.
        kernels = self.kernels
        x = kernels.add_projection(x, mixed, self.attn.output, self.post_attention_norm)
        if per_layer_input is None:
            return self.ffn(x, scale)
        x = self.ffn(x, None)
        gated = kernels.activate("gelu", self.inp_gate(x), per_layer_input)
        return kernels.add_projection(x, gated, self.proj, self.post_norm, scale)

    def _compile(self) -> None:
        """A trace keeps the weights that it was made with, so each version is traced anew."""
        this: Any = weakref.proxy(self)  # A cycle would keep a dropped model's weights.
        self._compiled_project = compile_for_decoding(partial(Block._project, this))
        self._compiled_finish = compile_for_decoding(partial(Block._finish, this))
        self._compiled_version = self.version


class PerLayerInputs(Module):
    """An extra input for every layer: half looked up by token, half projected from the row."""

    def __init__(self, weights: Weights, config: DecoderConfig, vocabulary: int) -> None:
        super().__init__()
        self.config = config
        total = config.per_layer_width * len(config.layers)
        self.token_embd: Any = weights.matrix(
            weights.tensor("per_layer_token_embd.weight", (vocabulary, total))
        )
        self.model_proj = Linear(weights, "per_layer_model_proj", total, config.width)
        self.proj_norm = RMSNorm(
            weights, "per_layer_proj_norm", config.per_layer_width, config.eps, mx.float32
        )

    def __call__(self, tokens: mx.array, x: mx.array, later: ExitStack | None) -> mx.array:
        """[rows, layers, per-layer width]. With `later`, it is valid only once that has closed.

        The table stays in the file, so this thread must read the tokens. In decoding the GPU is
        still drawing them: the pass's graph is built meanwhile, on rows that are filled in last.
        """
        shape = (len(x), len(self.config.layers), self.config.per_layer_width)
        projected = self.proj_norm(self.model_proj(x * self.config.width**-0.5).reshape(shape))
        rows = mx.array(np.zeros(shape, np.float32))

        def look_up() -> None:
            ids, places = np.unique(np.asarray(tokens), return_inverse=True)
            np.array(rows, copy=False)[:] = self.token_embd.rows(ids)[places].reshape(shape)

        if later is None:
            look_up()
        else:
            later.callback(look_up)
        looked_up = rows * math.sqrt(shape[-1])
        return ((projected + looked_up) * math.sqrt(0.5)).astype(self.model_proj.dtype)


class Decoder(Module):
    """A language model's weights and its forward pass. It holds nothing of any sequence."""

    def __init__(self, weights: Weights, config: DecoderConfig) -> None:
        super().__init__()
        self.kernels, self.config = weights.kernels, config
        self.residual_dtype = residual_dtype(weights, config)
        self.token_embd = Linear(weights, "token_embd", None, config.width)
        self.vocabulary = self.token_embd.outputs
        self.per_layer = (
            PerLayerInputs(weights, config, self.vocabulary) if config.per_layer_width else None
        )
        self.blocks = [Block(weights, config, index) for index in range(len(config.layers))]
        self.output_norm = residual_norm(weights, config, "output_norm")
        self.output = None  # Tied: `token_embd` gives the logits.
        if "output.weight" in weights:
            self.output = Linear(weights, "output", self.vocabulary, config.width)
        # Once this layer has stored its keys and values, only the output rows matter.
        last = config.stateful_layers[-1]
        self._narrowing_layer = last.state_layer if isinstance(last, AttentionConfig) else None
        mx.eval(self.parameters())

    def empty_states(self) -> list[LayerState]:
        """A state for each layer that has one, for a `Cache` of no rows."""
        owners = self.blocks[: len(self.config.stateful_layers)]
        return [block.attn.empty_state() for block in owners]

    def embed(self, tokens: mx.array) -> mx.array:
        """The input rows of some tokens."""
        rows = self.token_embd.matrix.rows(tokens).astype(self.residual_dtype)
        scales = self.config.architecture.scales_embeddings
        return rows * math.sqrt(self.config.width) if scales else rows

    def __call__(self, segments: Sequence[Segment], trace: Trace | None = None) -> mx.array | None:
        """Stage every row in its cache. Return the wanted rows' outputs in order, or None."""
        layout = Layout(segments, self.kernels)
        # Only then is nothing evaluated before the pass returns.
        is_lazy = (
            layout.continues and trace is None and self.kernels.name == "mlx" and acts_as_gpu()
        )
        with ExitStack() as later:
            return self._pass(layout, trace, later if is_lazy else None)

    def _pass(
        self, layout: Layout, trace: Trace | None, later: ExitStack | None
    ) -> mx.array | None:
        kernels = self.kernels
        tokens = _join([segment.tokens for segment in layout.segments])
        rows, slices = self._inputs(layout.segments, tokens)
        per_layer = None
        if self.per_layer is not None:
            per_layer = kernels.adopt(self.per_layer(tokens, rows, later))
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
        output = self.token_embd if self.output is None else self.output
        logits = output(hidden) if tokens is None else output.select(hidden, tokens)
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
