"""Where an adapter's tensors belong in a decoder, whose matrices join several of the file's."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_vischat.decoder.config import AttentionConfig
from mlx_vischat.decoder.feed_forward import Experts
from mlx_vischat.decoder.model import Decoder
from mlx_vischat.errors import PairMismatchError
from mlx_vischat.kernels import Kernels
from mlx_vischat.kernels.mlx.matrices import LowRank, Matrix
from mlx_vischat.kernels.module import Module
from mlx_vischat.layers import JoinedLinear, Linear
from mlx_vischat.weights.adapter import Adapter
from mlx_vischat.weights.loader import Weights

# A converter writes some tensors fused or apart, and an adapter need not agree with its base.
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
_IGNORED_BY_LLAMA_CPP = ("per_layer_token_embd", "per_layer_model_proj")


@dataclass(frozen=True)
class Target:
    """A module with a `matrix`, and the names and heights of the tensors in that matrix."""

    module: Any
    stored: tuple[tuple[str, int], ...]


def targets(root: Module) -> Iterator[Target]:
    """Every matrix in a decoder, or in one of its blocks."""
    for module in root.modules():
        if isinstance(module, Linear):
            yield Target(module, ((module.name, module.outputs),))
        elif isinstance(module, JoinedLinear):
            *whole, (name, _) = module.stored  # The last may be loaded only in part.
            yield Target(module, (*whole, (name, sum(module.sizes) - sum(n for _, n in whole))))
        elif isinstance(module, Experts):
            block = module.gate_inp.name.rpartition(".")[0]
            names = ("gate", "up", "down") if module.gate_up[1:] else ("gate_up", "down")
            for name, stack in zip(names, [*module.gate_up, module.down], strict=True):
                yield Target(stack, ((f"{block}.ffn_{name}_exps", stack.matrix.outputs),))


def _adapted(
    kernels: Kernels, found: Sequence[Target], deltas: Mapping[str, LowRank], dtype: mx.Dtype | None
) -> Iterator[tuple[Module, Matrix]]:
    """Each module that the deltas change, with a matrix that adds B(Ax) to its outputs."""
    for target in found:
        if not any(name in deltas for name, _ in target.stored):
            continue
        module, parts, start = target.module, [], 0
        for name, outputs in target.stored:
            delta = deltas.get(name)
            if delta is not None:
                b = delta.b[..., :outputs, :]
                # The layer multiplies its matrix's outputs by the file's scale, but not a LoRA's.
                if isinstance(scale := module.scale, mx.array):
                    is_stack = b.ndim == 3
                    scale = scale[:, None, None] if is_stack else scale[start:][:outputs, None]
                delta = LowRank(delta.a, b if scale is None else b / mx.where(scale, scale, 1))
            parts.append((outputs, delta))
            start += outputs
        own = dtype or getattr(module, "dtype", kernels.dtype)
        yield module, kernels.adapt(module.matrix, parts, own)


@contextmanager
def attached(
    kernels: Kernels, found: Sequence[Target], deltas: Mapping[str, LowRank]
) -> Iterator[None]:
    """Apply deltas for the length of a block, in float32."""
    bases = [target.module.matrix for target in found]
    try:
        for module, matrix in _adapted(kernels, found, deltas, mx.float32):
            module.matrix = matrix
        yield
    finally:
        for target, base in zip(found, bases, strict=True):
            target.module.matrix = base


def apply_adapters(decoder: Decoder, deltas: Mapping[str, LowRank]) -> None:
    """Apply what `read_deltas` gave, for good."""
    found = list(targets(decoder))
    if "token_embd" in deltas and decoder.output is None:
        decoder.output = copy(decoder.token_embd)  # A LoRA of the embeddings leaves the logits be.
    for module, matrix in _adapted(decoder.kernels, found, deltas, None):
        mx.eval(matrix.parameters())
        module.matrix = matrix


def read_deltas(
    adapters: Sequence[Adapter], weights: Weights, layers: Sequence[object]
) -> dict[str, LowRank]:
    """The adapters' sum for each of the base's tensors. It reads none of the base's weights.

    Raises PairMismatchError, naming the first tensor that does not fit.
    """
    terms: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {}
    for adapter in adapters:
        for name, (a, b) in adapter.factors(weights).items():
            if name == "token_embd":  # Stored as [vocabulary, rank] and [width, rank].
                a, b = b.T, a
            pieces = _pieces(adapter, weights, layers, name, a, b)
            if name in _IGNORED_BY_LLAMA_CPP:
                message = f"{adapter.path}: its LoRA of {name} is ignored, as in llama.cpp."
                warnings.warn(message, stacklevel=2)
            elif adapter.scale:
                for stored, piece in pieces:
                    terms.setdefault(stored, []).append((a, piece))
        if adapter.file.architecture != weights.file.architecture:
            raise _mismatch(adapter, weights, "its tensors fit, but mean something else")
    # A sum of products is one product of a higher rank.
    return {
        name: LowRank(
            mx.array(np.concatenate([a for a, _ in pairs], axis=-2)),
            mx.array(np.concatenate([b for _, b in pairs], axis=-1)),
        )
        for name, pairs in terms.items()
    }


def _pieces(
    adapter: Adapter,
    weights: Weights,
    layers: Sequence[object],
    name: str,
    a: np.ndarray,
    b: np.ndarray,
) -> list[tuple[str, np.ndarray]]:
    """The base's tensors that a LoRA covers, each with the B of all its outputs."""
    block, _, kind = name.rpartition(".")
    tensors = weights.file.tensors

    def shape(kind: str) -> tuple[int, ...]:
        found = tensors.get(f"{block}.{kind}.weight".removeprefix("."))
        return () if found is None else (1, *found.shape)[-max(2, len(found.shape)) :]

    def check(*expected: int) -> None:
        *stack, outputs, inputs = expected
        rank = b.shape[-1]
        if (a.shape, b.shape) != ((*stack, rank, inputs), (*stack, outputs, rank)):
            raise _mismatch(
                adapter,
                weights,
                f"for {name}.weight it has factors of {list(b.shape)} and {list(a.shape)}, and "
                f"the model has {list(expected)}",
            )

    if shape(kind):
        check(*shape(kind))
        return [(name, b)]
    if kind in _FUSED and all(map(shape, apart := _FUSED[kind])):
        *stack, _, inputs = shape(apart[0])
        heights = [shape(part)[-2] for part in apart]
        check(*stack, sum(heights), inputs)
        cut = np.split(b, np.cumsum(heights[:-1]), axis=-2)
        return [(f"{block}.{part}", piece) for part, piece in zip(apart, cut, strict=True)]
    for fused, apart in _FUSED.items():
        index = int(block.removeprefix("blk.")) if shape(fused) and kind in apart else len(layers)
        if index < len(layers) and (heights := _heights(fused, shape(fused)[-2], layers[index])):
            *stack, outputs, inputs = shape(fused)
            place = apart.index(kind)
            check(*stack, heights[place], inputs)
            whole = np.zeros((*stack, outputs, b.shape[-1]), np.float32)
            whole[..., sum(heights[:place]) : sum(heights[: place + 1]), :] = b
            return [(f"{block}.{fused}", whole)]
    raise _mismatch(adapter, weights, f"it has a LoRA of {name}.weight, which the model lacks")


def _heights(fused: str, total: int, layer: Any) -> list[int]:
    """The outputs of each tensor in a fused one. Empty if this layer's is not fused."""
    if fused == "attn_qkv":  # In a recurrent layer, the name stands for a single tensor.
        keys = layer.kv_heads * layer.head_size if isinstance(layer, AttentionConfig) else 0
        return [total - 2 * keys, keys, keys] if keys else []
    first = layer.channels if fused == "attn_qkv_gate" else total // 2
    return [first, total - first]


def _mismatch(adapter: Adapter, weights: Weights, cause: str) -> PairMismatchError:
    own, base = adapter.file.architecture, weights.file.architecture
    cause += f". It adapts a {own!r} model, and this is a {base!r}" if own != base else ""
    return PairMismatchError(
        f"{adapter.path} is not an adapter for {weights.file.path}: {cause}. "
        "Load it with the model that it was trained on."
    )
