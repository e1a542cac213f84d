"""One decoder layer. Its optional parts exist where the file has tensors for them."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import partial
from typing import cast

import mlx.core as mx

from mlx_vischat.decoder.attention import Attention
from mlx_vischat.decoder.config import AttentionConfig, DecoderConfig
from mlx_vischat.decoder.delta_net import DeltaNet
from mlx_vischat.decoder.feed_forward import BlockNorms, load_feed_forward
from mlx_vischat.decoder.layout import Layout
from mlx_vischat.decoder.state import LayerState
from mlx_vischat.kernels.specs import Array
from mlx_vischat.layers import Linear
from mlx_vischat.weights.loader import Weights

States = Sequence[Sequence[LayerState]]
"""One layer's state for each sequence, in the layout's groups."""


class Block:
    """A mixer, which is attention or a recurrence, and then a feed-forward."""

    def __init__(self, weights: Weights, config: DecoderConfig, index: int) -> None:
        block, layer, width = f"blk.{index}", config.layers[index], config.width
        norms = BlockNorms(weights, config, block)
        self.kernels, self.state_layer = weights.kernels, layer.state_layer
        self.norm = norms.required("attn_norm")
        self.mixer = (
            Attention(weights, config, layer, index)
            if isinstance(layer, AttentionConfig)
            else DeltaNet(weights, config, layer, index)
        )
        is_ffn_input = config.architecture.ffn_norm == "post_attention_norm"
        self.post_mixer_norm = None if is_ffn_input else norms.optional("post_attention_norm")
        self.feed_forward = load_feed_forward(weights, config, block)
        if size := config.per_layer_width:
            self.input_gate = Linear(weights, f"{block}.inp_gate", size, width, dtype=norms.dtype)
            self.input_projection = Linear(weights, f"{block}.proj", width, size)
            self.input_norm = norms.required("post_norm")
        self.scale = weights.optional(f"{block}.layer_output_scale.weight", (1,), norms.dtype)
        # Bound methods would make a cycle, and a dropped model would keep its weights for a while.
        this = cast(Block, weakref.proxy(self))
        self._before_mixer = self.kernels.compile(partial(Block._project, this))
        self._after_mixer = self.kernels.compile(partial(Block._finish, this))

    def __call__(
        self, x: Array, layout: Layout, states: States, per_layer_input: Array | None = None
    ) -> Array:
        """The rows after this layer. It stages them in `states`, if those are its own."""
        mixed = self.mixer(self._before_mixer(x), layout, states)
        return self._after_mixer(x, mixed, per_layer_input, self.scale)

    def store(self, x: Array, layout: Layout, states: States) -> None:
        """Stage the rows in an attention layer's states, and do none of the layer's other work."""
        assert isinstance(self.mixer, Attention)
        self.mixer.store(self._project(x), layout, states)

    def _project(self, x: Array) -> list[Array]:
        return self.kernels.project(x, self.norm, self.mixer.inputs)

    def _finish(
        self, x: Array, mixed: Array, per_layer_input: Array | None, scale: mx.array | None
    ) -> Array:
        # `scale` is an argument because a constant would compile to a new kernel for each layer.
        kernels = self.kernels
        x = kernels.add_projection(x, mixed, self.mixer.output, self.post_mixer_norm)
        if per_layer_input is None:
            return self.feed_forward(x, scale)
        x = self.feed_forward(x, None)
        gated = kernels.activate("gelu", self.input_gate(x), per_layer_input)
        return kernels.add_projection(x, gated, self.input_projection, self.input_norm, scale)
