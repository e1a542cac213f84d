"""Trained heads that guess a decoder's next tokens: Qwen3.5's MTP block and Gemma 4's assistant.

A head takes a token and the decoder's output for the row before it, and gives logits for the next
token with an output of its own, from which it can guess again. Its states follow the decoder's in
`Cache.layers`, so they are forked, checkpointed and counted with them.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count, islice
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_vischat.decoder.cache import Cache
from mlx_vischat.decoder.config import POSITION_AXES, AttentionConfig, DecoderConfig, read_config
from mlx_vischat.decoder.feed_forward import residual_dtype, residual_norm
from mlx_vischat.decoder.layout import Group, Layout
from mlx_vischat.decoder.model import Block, Decoder, join_rows
from mlx_vischat.decoder.segment import Segment
from mlx_vischat.decoder.state import KeyValues, LastOutput, LayerState
from mlx_vischat.errors import PairMismatchError
from mlx_vischat.kernels.mlx.attention import Visibility
from mlx_vischat.kernels.module import Module
from mlx_vischat.kernels.specs import Array, CacheView
from mlx_vischat.layers import Linear
from mlx_vischat.weights.gguf_file import GGUFFile
from mlx_vischat.weights.gguf_header import Metadata
from mlx_vischat.weights.loader import Weights

_ASSISTANT = "gemma4-assistant"


class DraftHead(Module):
    reads_every_row = False
    """Whether `follow` needs the decoder's output for all of a prompt's rows."""

    def __init__(self, weights: Weights, target: DecoderConfig) -> None:
        super().__init__()
        self.kernels, self.target = weights.kernels, target

    def has_followed(self, cache: Cache) -> bool:
        """Whether the head has seen the sequence from its first row, and so can draft for it."""
        return len(cache.layers) > len(self.target.stateful_layers)

    def follow(self, decoder: Decoder, segments: Mapping[Segment, mx.array | None]) -> None:
        """Stage what the head keeps of a decoder pass, given each segment's output rows."""
        outputs = {}
        for segment, rows in segments.items():
            cache = segment.cache
            if not cache.length and not self.has_followed(cache):
                cache.layers = [*cache.layers, *self._empty_states()]
            if rows is not None and self.has_followed(cache):
                outputs[segment] = rows
                _last_output(cache).stage(cache.length, len(segment), rows)
        if outputs:
            self._store(decoder, outputs)

    def draft(
        self, decoder: Decoder, cache: Cache, position: int, token: int, length: int
    ) -> list[int]:
        """The `length` likeliest tokens in turn after `token`, which is not yet in the cache."""
        guesses = islice(self.guesses(decoder, cache, position, token), length)
        tokens: Any = mx.concatenate([token for token, _ in guesses]).tolist()
        return tokens

    def guesses(
        self, decoder: Decoder, cache: Cache, position: int, token: int
    ) -> Iterator[tuple[mx.array, mx.array]]:
        """Each guess with its logits, not yet evaluated. No committed row changes."""
        tokens, hidden = mx.array([token], mx.uint32), self._output_before(cache)
        for depth in count():
            logits, hidden = self._step(decoder, cache, position, depth, tokens, hidden)
            tokens = mx.argmax(logits, axis=-1)
            yield tokens, logits[0]

    def _output_before(self, cache: Cache) -> Array:
        row = _last_output(cache).at(cache.length)
        zeros = (1, self.target.width)
        return self.kernels.adopt(mx.zeros(zeros, self.kernels.dtype) if row is None else row)

    def _empty_states(self) -> list[LayerState]:
        return [LastOutput(forgets=False)]

    def _store(self, decoder: Decoder, outputs: Mapping[Segment, mx.array]) -> None:
        """Stage keys and values, if the head has its own."""

    def _step(
        self, decoder: Decoder, cache: Cache, position: int, depth: int, token: mx.array, h: Array
    ) -> tuple[mx.array, Array]:
        raise NotImplementedError


class MultiTokenBlock(DraftHead):
    """One attention block with its own KV cache, on eh_proj([enorm(embedding), hnorm(h)])."""

    reads_every_row = True

    def __init__(self, weights: Weights, target: DecoderConfig, vocabulary: int) -> None:
        super().__init__(weights, target)
        index, width = len(target.layers), target.width
        name, layer = f"blk.{index}.nextn", replace(target.attention_layers[-1], state_layer=index)
        self.block = Block(weights, replace(target, layers=(*target.layers, layer)), index)
        self.enorm = residual_norm(weights, target, f"{name}.enorm")
        self.hnorm = residual_norm(weights, target, f"{name}.hnorm")
        self.eh_proj = Linear(weights, f"{name}.eh_proj", width, 2 * width)
        # Without one of these, the block uses the decoder's.
        self.embed_tokens, self.shared_head_head = (
            Linear(weights, table, vocabulary, width) if f"{table}.weight" in weights else None
            for table in (f"{name}.embed_tokens", f"{name}.shared_head_head")
        )
        self.shared_head_norm = None
        if f"{name}.shared_head_norm.weight" in weights:
            self.shared_head_norm = residual_norm(weights, target, f"{name}.shared_head_norm")

    def _empty_states(self) -> list[LayerState]:
        return [self.block.attn.empty_state(), LastOutput(forgets=True)]

    def _store(self, decoder: Decoder, outputs: Mapping[Segment, mx.array]) -> None:
        """Keys and values depend on the block's input alone, so the rest of it is not run."""
        layout, hidden = Layout(list(outputs), self.kernels), []
        for segment in layout.segments:
            hidden.append(self._output_before(segment.cache))
            if len(segment) > 1:
                hidden.append(self.kernels.adopt(outputs[segment])[:-1])
        x = self._input(decoder, layout.segments, self.kernels.xp.concatenate(hidden))
        self.block.store(x, layout, layout.states(self.block.state_layer))

    def _step(
        self, decoder: Decoder, cache: Cache, position: int, depth: int, token: mx.array, h: Array
    ) -> tuple[mx.array, Array]:
        ahead = copy.copy(cache)  # It has the same states, and counts the guesses so far.
        ahead.length += depth
        layout = Layout([_one_row(ahead, token, position + depth)], self.kernels)
        x = self._input(decoder, layout.segments, h)
        x = self.block(x, layout, layout.states(self.block.state_layer))
        h = (decoder.output_norm if self.shared_head_norm is None else self.shared_head_norm)(x)
        output = decoder.logits if self.shared_head_head is None else self.shared_head_head
        return output(self.kernels.export(h)), h

    def _input(self, decoder: Decoder, segments: Sequence[Segment], hidden: Array) -> Array:
        """A picture's row stands in for the embedding."""
        embed = decoder.embed if self.embed_tokens is None else self.embed_tokens.matrix.rows
        if all(segment.values is None for segment in segments):
            rows = embed(mx.concatenate([segment.tokens for segment in segments]))
        else:
            parts = [(embed(one.tokens), one.tokens[:, None] > 0, one.values) for one in segments]
            rows = join_rows([e if v is None else mx.where(text, e, v) for e, text, v in parts])
        halves = self.enorm(self.kernels.adopt(rows)), self.hnorm(hidden)
        return self.eh_proj(self.kernels.xp.concatenate(halves, axis=1))


class Assistant(DraftHead):
    """A narrow Gemma 4 with no keys or values, whose layers attend to the decoder's cache."""

    def __init__(self, weights: Weights, target: DecoderConfig, vocabulary: int) -> None:
        super().__init__(weights, target)
        config = _assistant_config(weights.file)
        width, dtype = config.width, residual_dtype(weights, config)
        self._reads = [_layer_read_by(layer, target, weights.file) for layer in config.layers]
        self.pre_projection = Linear(
            weights, "nextn.pre_projection", width, 2 * target.width, dtype=dtype
        )
        self.blocks = [Block(weights, config, index) for index in range(len(config.layers))]
        self.output_norm = residual_norm(weights, config, "output_norm")
        self.token_embd = Linear(weights, "token_embd", vocabulary, width)
        self.post_projection = Linear(weights, "nextn.post_projection", target.width, width)

    def _step(
        self, decoder: Decoder, cache: Cache, position: int, depth: int, token: mx.array, h: Array
    ) -> tuple[mx.array, Array]:
        kernels, segment = self.kernels, _one_row(cache, token, position)  # For every depth.
        layout = Layout([segment], kernels)
        x = self.pre_projection(kernels.xp.concatenate([kernels.adopt(decoder.embed(token)), h], 1))
        for block, read in zip(self.blocks, self._reads, strict=True):
            layout.groups = [_CommittedRows(segment, block.attn.layer.window)]
            x = block(x, layout, layout.states(read))
        x = self.output_norm(x)
        return self.token_embd(kernels.export(x)), self.post_projection(x)


class _CommittedRows(Group):
    """A row that attends to a sequence's cache, and has no key of its own there."""

    def __init__(self, segment: Segment, window: int | None) -> None:
        super().__init__([segment], 0, outputs_only=False)
        self._window = window

    def view(self, states: Sequence[KeyValues]) -> CacheView:
        slot, length = states[0].slot, self.lengths[0]
        assert slot is not None
        seen = min(length - slot.first, self._window - 1 if self._window else length)
        own, runs = slice(slot.sequence, slot.sequence + 1), [(0, 1, Visibility(True, seen))]
        return CacheView(0, 1, slot.keys[own], slot.values[own], length - slot.origin, runs)


def head_class(file: GGUFFile, target: DecoderConfig) -> type[MultiTokenBlock | Assistant] | None:
    """The kind of head that the file holds for this decoder, if it holds one."""
    if file.architecture == _ASSISTANT and target.name == "gemma4":
        width = file.integer(f"{_ASSISTANT}.embedding_length_out", 0, minimum=0)
        return Assistant if width == target.width else None
    # A file may count a block in its keys, and lack the tensors.
    projection = file.tensors.get(f"blk.{len(target.layers)}.nextn.eh_proj.weight")
    if projection is None or file.architecture != target.name or not target.architecture.is_hybrid:
        return None
    return MultiTokenBlock if projection.shape[0] == target.width else None


def load_head(weights: Weights, decoder: Decoder) -> DraftHead:
    kind = head_class(weights.file, decoder.config)
    assert kind is not None
    return kind(weights, decoder.config, decoder.vocabulary)


def _assistant_config(file: GGUFFile) -> DecoderConfig:
    """Its keys are Gemma 4's under another name, but for those that make every layer a drafter."""
    as_decoder = copy.copy(file)
    values = {
        key.replace(_ASSISTANT, "gemma4"): file.metadata[key]
        for key in file.metadata
        if key.startswith(_ASSISTANT) and not key.endswith(("_predict_layers", "_kv_layers"))
    }
    as_decoder.metadata = Metadata(values | {"general.architecture": "gemma4"})
    config = read_config(as_decoder)
    layers = tuple(replace(layer, state_layer=-1) for layer in config.layers)
    return replace(config, layers=layers, per_layer_width=0)


def _layer_read_by(layer: Any, target: DecoderConfig, file: GGUFFile) -> int:
    """A sliding layer reads the decoder's second-last layer, and a global one its last."""
    read = target.layers[-1 if layer.window is None else -2]
    assert isinstance(read, AttentionConfig)
    if layer.head_size != read.head_size or layer.heads % read.kv_heads:
        raise PairMismatchError(
            f"{file.path} has attention heads that do not fit this decoder's. Use the assistant "
            "file that was published with the model."
        )
    return read.state_layer


def _last_output(cache: Cache) -> LastOutput:
    state = cache.layers[-1]
    assert isinstance(state, LastOutput)
    return state


def _one_row(cache: Cache, token: mx.array, position: int) -> Segment:
    return Segment(cache, token, np.full((POSITION_AXES, 1), position))
