"""The loss and its gradient, for LoRA factors on a decoder whose own weights never change."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_vischat.api.model import Model
from mlx_vischat.decoder.cache import Cache
from mlx_vischat.decoder.config import AttentionConfig
from mlx_vischat.decoder.layout import Layout
from mlx_vischat.decoder.lora import attached, targets
from mlx_vischat.decoder.model import Block, Decoder
from mlx_vischat.errors import MemoryLimitError
from mlx_vischat.kernels import select_kernels
from mlx_vischat.kernels.device import acts_as_gpu, memory_limit
from mlx_vischat.kernels.host.blas import RECURRENT_ROWS, BlasKernels
from mlx_vischat.kernels.mlx.matrices import LowRank
from mlx_vischat.prompt.layout import Prompt
from mlx_vischat.weights.loader import Weights, gigabytes, weight_bytes

# Attention, recurrences and dense feed-forwards. Routers and experts stay as they are.
_ADAPTED = {
    *("attn_q", "attn_k", "attn_v", "attn_qkv", "attn_output", "attn_gate", "attn_qkv_gate"),
    *("ssm_out", "ffn_gate", "ffn_up", "ffn_down"),
    *("ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp"),
}
ALPHA_PER_RANK = 2.0
_ROWS_OF_LOGITS = 64  # At up to a megabyte a row.
# Layers keep their activations up to this much, and the others compute theirs again.
_MOST_KEPT_BYTES = 1 << 30
# The factors, their gradients and Adam's two moments, and the new ones beside the old.
_COPIES_OF_FACTORS = 8


class Factors(nn.Module):
    """A and B for each adapted tensor. B starts at zero, so the model starts as it was."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], rank: int, seed: int) -> None:
        super().__init__()
        self.names, random = tuple(shapes), np.random.default_rng(seed)
        self.a = [
            mx.array(random.uniform(-1, 1, (rank, inputs)).astype(np.float32) * inputs**-0.5)
            for _, inputs in shapes.values()
        ]
        self.b = [mx.zeros((outputs, rank)) for outputs, _ in shapes.values()]

    def deltas(self) -> dict[str, LowRank]:
        pairs = zip(self.names, self.a, self.b, strict=True)
        return {name: LowRank(a, b * ALPHA_PER_RANK) for name, a, b in pairs}


class Trainer:
    """On a GPU it uses the model's own decoder, and on a CPU another view of the mapped file."""

    def __init__(
        self, model: Model, rank: int, layers: int, seed: int, other_bytes: int = 0
    ) -> None:
        """It adapts the last `layers`. `other_bytes` of memory are in use beside the model."""
        self._model, self.decoder = model, model.decoder
        is_host = model.kernels.name == "host"
        if is_host or not acts_as_gpu():
            host = model.kernels if is_host else select_kernels("host", model.kernels.dtype)
            self.decoder = Decoder(Weights(model.file, BlasKernels(host)), model.config)
        self._targets = [list(targets(block)) for block in self.decoder.blocks]
        self._first = max(0, len(self._targets) - layers)
        adapted = [target for own in self._targets[self._first :] for target in own]
        names = [name for target in adapted for name, _ in target.stored]
        shapes = {
            name: model.file.tensors[f"{name}.weight"].shape
            for name in sorted(names)
            if name.rpartition(".")[2] in _ADAPTED
        }
        state = _COPIES_OF_FACTORS * 4 * rank * sum(map(sum, shapes.values()))
        logits = 6 * _ROWS_OF_LOGITS * 4 * self.decoder.vocabulary
        self._fixed_bytes = weight_bytes(model.file, model.kernels) + other_bytes + state + logits
        self.plan(0, 0, "Training")
        self.factors = Factors(shapes, rank, seed)

    def plan(self, rows: int, answer_rows: int, name: str) -> set[int]:
        """The layers to checkpoint in a pass. Raises MemoryLimitError if none would be enough."""
        layers = self._model.config.layers
        readers = Counter(layer.state_layer for layer in layers)
        last = max(readers)  # After it, only the answer's rows go on.
        sizes = [self._bytes(i, rows if i <= last else answer_rows) for i in range(len(layers))]
        # A layer can run again if no other reads its state.
        free = [i for i in range(self._first, last) if readers[i] == 1]
        inputs = 2 * rows * self._model.config.row_width * 4 * len(layers)
        kept = sum(sizes[self._first :]) - sum(sizes[i] for i in free)
        needed = self._fixed_bytes + inputs + kept + max(sizes)
        if needed > memory_limit():
            raise MemoryLimitError(
                f"{name} needs about {gigabytes(needed)} of memory, and this machine offers "
                f"{gigabytes(memory_limit())}. Lower --max-image-tokens or --rank, shorten the "
                "longest example, or use a smaller model or quantisation."
            )
        spare = min(_MOST_KEPT_BYTES - kept, (memory_limit() - needed) // 2)
        while free and (spare := spare - sizes[free[-1]]) >= 0:
            free.pop()
        return set(free)

    def _bytes(self, index: int, rows: int) -> int:
        """About what a layer's forward and backward pass hold, were nothing freed."""
        config, kernels = self._model.config, self.decoder.kernels
        layer, values = config.layers[index], 16 * config.width
        for target in self._targets[index]:
            is_stack = "_exps" in target.stored[0][0]
            values += 5 * target.module.matrix.outputs * (config.experts_used if is_stack else 1)
        if not isinstance(layer, AttentionConfig):
            values += (
                12 * layer.channels + 6 * layer.value_heads * layer.head_size**2 // RECURRENT_ROWS
            )
        elif kernels.name == "mlx":  # MLX's attention keeps its scores for the backward pass.
            values += 6 * layer.heads * rows
        return rows * values * kernels.dtype.size

    def loss(self, prompt: Prompt, rows: np.ndarray, tokens: np.ndarray) -> mx.array:
        """The mean cross-entropy of `tokens` after `rows`, as a function of `factors`."""
        deltas = self.factors.deltas()
        decoder: Any = copy(self.decoder)
        checkpointed = self.plan(len(prompt), len(prompt) - rows[0], "Training")
        decoder.blocks = [
            _Checkpointed(block, self._targets[i], deltas) if i in checkpointed else block
            for i, block in enumerate(decoder.blocks)
        ]
        others = [t for i, own in enumerate(self._targets) if i not in checkpointed for t in own]
        with attached(decoder.kernels, others, deltas):
            return _loss(decoder, prompt, rows, tokens)

    def evaluate(self, passes: Iterable[tuple[Prompt, np.ndarray, np.ndarray]]) -> float:
        """The mean loss for each token of some passes, with no gradient."""
        is_host = self._model.kernels.name == "host"
        decoder, total, count = self._model.decoder if is_host else self.decoder, 0.0, 0
        with attached(decoder.kernels, list(targets(decoder)), self.factors.deltas()):
            for prompt, rows, tokens in passes:
                total += float(_loss(decoder, prompt, rows, tokens)) * len(rows)
                count += len(rows)
        return total / count


def _loss(decoder: Decoder, prompt: Prompt, rows: np.ndarray, tokens: np.ndarray) -> mx.array:
    segment = prompt.segment(decoder, Cache(decoder), 0, wants_output=True)
    hidden = decoder([replace(segment, last_rows=len(prompt) - int(rows[0]))])
    assert hidden is not None

    def summed(wanted: np.ndarray, hidden: mx.array) -> mx.array:
        return nn.losses.cross_entropy(decoder.logits(hidden), mx.array(wanted), reduction="sum")

    total, blocks = mx.array(0.0), math.ceil(len(rows) / _ROWS_OF_LOGITS)
    for own in np.array_split(np.arange(len(rows)), blocks):
        function: Any = partial(summed, tokens[own])
        function = decoder.kernels.checkpoint(function) if blocks > 1 else function
        total = total + function(hidden[mx.array(rows[own] - rows[0])])
    return total / len(rows)


class _Checkpointed:
    """Stands in for a block. It keeps no activations, and the backward pass runs it again."""

    def __init__(self, block: Block, found: Sequence[Any], deltas: Mapping[str, LowRank]) -> None:
        self._block, self._targets = block, found
        self.attn, self.state_layer = block.attn, block.state_layer
        self._deltas = {n: deltas[n] for target in found for n, _ in target.stored if n in deltas}

    def __call__(self, x: mx.array, layout: Layout, _: Any, extra: mx.array | None) -> mx.array:
        kernels, inputs = self._block.kernels, [x] if extra is None else [x, extra]

        # Whatever needs a gradient must be an argument.
        def run(*arrays: mx.array) -> mx.array:
            factors = arrays[len(inputs) :]
            deltas = dict(zip(self._deltas, map(LowRank, factors[::2], factors[1::2]), strict=True))
            with attached(kernels, self._targets, deltas):
                states = [[self.attn.empty_state()]]
                return self._block(arrays[0], layout, states, *arrays[1 : len(inputs)])

        factors = (factor for delta in self._deltas.values() for factor in delta)
        return kernels.checkpoint(run)(*inputs, *factors)
