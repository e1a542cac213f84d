"""What a kernel set is given: stored tensors, and the weights and shapes of each operation."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import mlx.core as mx
import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from mlx_vischat.kernels.mlx.attention import Visibility
from mlx_vischat.kernels.mlx.matrices import Matrix
from mlx_vischat.kernels.module import Module

Array = Any
"""Activations or state in the kernel set's own array type. Activations are [rows, width]."""

Activation = Literal["silu", "gelu", "quick_gelu", "exact_gelu"]

DeltaState = tuple[Array, Array]
"""The convolution's last inputs and the delta rule's matrices. Axis 0 counts sequences."""


class Norm(Protocol):
    """An RMS norm."""

    weight: mx.array
    eps: float


class Projection(Protocol):
    """A linear layer. If it `is_plain`, it is no more than `matrix(x, bias)`."""

    matrix: Any
    bias: mx.array | None
    dtype: mx.Dtype
    is_plain: bool

    def __call__(self, x: Array, headroom: float = 1.0) -> Array: ...


class JoinedProjection(Protocol):
    """Linear layers with one input. If plain, it is `matrix.split(x, sizes, bias)`."""

    matrix: Any
    bias: mx.array | None
    dtype: mx.Dtype
    sizes: tuple[int, ...]
    is_plain: bool

    def __call__(self, x: Array) -> list[Array]: ...


@dataclass(eq=False, repr=False)
class GatedFeedForward(Module):
    """down(activation(gate(x)) * up(x))."""

    gate_up: JoinedProjection
    down: Projection
    activation: Activation
    headroom: float
    """The hidden values are divided by this, so that the output fits in float16."""


@dataclass(eq=False, repr=False)
class ExpertStack(Module):
    """A matrix for each expert, and a factor for each if the file has them."""

    matrix: Any
    scale: mx.array | None


@dataclass(eq=False, repr=False)
class RoutedFeedForward(Module):
    """A gated feed-forward for each expert, of which a row uses the `used` best."""

    gate_up: list[ExpertStack]
    """One stack with the gate's outputs first, or the gate's stack and then the other."""
    down: ExpertStack
    activation: Activation
    headroom: float
    used: int


@dataclass(eq=False, repr=False)
class Heads(Module):
    """How a layer's projections become attention heads.

    The first projection holds the query heads and then the key heads. The second holds the
    values; without it, the values are the keys before their norm and rotation.
    """

    query_heads: int
    key_heads: int
    """0 in a layer that reads another layer's keys and values."""
    size: int
    scale: float
    gains: mx.array | None
    """[heads of the first projection, size]: the weights of each head's RMS norm, if it has one."""
    eps: float
    normalises_values: bool
    is_gated: bool
    """Each query head is followed by a gate, whose sigmoid multiplies that head's output."""
    scores_fit_half: bool = False
    """Whether the norms keep every attention score within float16's range."""


class CacheView(NamedTuple):
    """Where rows [start, stop) of a pass keep their keys and values, and which ones they see."""

    start: int
    stop: int
    keys: Array
    """[sequences, key heads, capacity, size]. With several sequences, each has one row."""
    values: Array
    end: int
    """The column after the last one that this pass writes."""
    runs: Sequence[tuple[int, int, Visibility]]
    """A sequence's rows, counted from 0, in runs. A run sees no key after its own last row."""


@dataclass(eq=False, repr=False)
class DeltaRule(Module):
    """A gated delta-net layer. Value head h reads key head h mod `key_heads`."""

    key_heads: int
    value_heads: int
    size: int
    eps: float
    conv1d: mx.array
    """[taps, channels] of the causal convolution; the last tap takes the current row."""
    a: mx.array
    """[value heads], negative: the state decays by exp(a * softplus(alpha + dt_bias))."""
    dt_bias: mx.array
    norm: mx.array
    """[size]: the weights of the RMS norm on each head's output."""


class StoredTensor(Protocol):
    """What a kernel set may read of a tensor. `TensorInfo` describes each member."""

    @property
    def name(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def type(self) -> GGMLQuantizationType: ...
    @property
    def size(self) -> int: ...
    @property
    def data(self) -> np.ndarray: ...
    def floats(self, index: np.ndarray | slice | int = ...) -> np.ndarray: ...
    def chunks(self, values: int = ...) -> Iterator[tuple[slice, StoredTensor]]: ...


@dataclass(frozen=True)
class Plan:
    """Made from a tensor's type and shape alone, so it is known before the weights download."""

    storage: str
    """The form in memory, in words for `inspect`."""
    nbytes: int
    exact: bool
    """False if the weights are quantised again, so that even float32 would not give the file's."""
    load: Callable[[StoredTensor], Matrix]
    scratch_bytes: int = 0
    """What a product with many rows holds for a moment, beside its result."""


def is_quantised(kind: GGMLQuantizationType) -> bool:
    return GGML_QUANT_SIZES[kind][0] > 1


def file_bytes(kind: GGMLQuantizationType, values: int) -> int:
    block_values, block_bytes = GGML_QUANT_SIZES[kind]
    return values // block_values * block_bytes
