"""What the decoder hands to a kernel set: the weights and shapes of each of its operations."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import mlx.core as mx

from mlx_vischat.kernels.mlx.attention import Visibility

Array = Any
"""Activations or state in the kernel set's own array type. Activations are [rows, width]."""

Activation = Literal["silu", "gelu", "quick_gelu"]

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

    def __call__(self, x: Array, shrunk_by: float = 1.0) -> Array: ...


class JoinedProjection(Protocol):
    """Linear layers with one input. If plain, it is `matrix.split(x, sizes, bias)`."""

    matrix: Any
    bias: mx.array | None
    dtype: mx.Dtype
    sizes: tuple[int, ...]
    is_plain: bool

    def __call__(self, x: Array) -> list[Array]: ...


@dataclass(frozen=True, eq=False)
class GatedFeedForward:
    """down(activation(gate(x)) * up(x))."""

    gate_up: JoinedProjection
    down: Projection
    activation: Activation
    headroom: float
    """The hidden values are divided by this, so that the output fits in float16."""


class ExpertStack(NamedTuple):
    """A matrix for each expert, and a factor for each if the file has them."""

    matrices: Any
    scales: mx.array | None


@dataclass(frozen=True, eq=False)
class RoutedFeedForward:
    """A gated feed-forward for each expert, of which a row uses the `used` best."""

    gate_up: tuple[ExpertStack, ...]
    """One stack with the gate's outputs first, or the gate's stack and then the other."""
    down: ExpertStack
    activation: Activation
    headroom: float
    used: int


@dataclass(frozen=True, eq=False)
class Heads:
    """How a layer's projections become attention heads.

    The first projection holds the query heads and then the key heads. The second holds the
    values; without it, the values are the keys before their norm and rotation.
    """

    queries: int
    keys: int
    """0 in a layer that reads another layer's keys and values."""
    size: int
    scale: float
    gains: mx.array | None
    """[heads of the first projection, size]: the weights of each head's RMS norm, if it has one."""
    eps: float
    normalises_values: bool
    is_gated: bool
    """Each query head is followed by a gate, whose sigmoid multiplies that head's output."""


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


@dataclass(frozen=True, eq=False)
class DeltaRule:
    """A gated delta-net layer. Value head h reads key head h mod `key_heads`."""

    key_heads: int
    value_heads: int
    size: int
    eps: float
    taps: mx.array
    """[taps, channels] of the causal convolution; the last tap takes the current row."""
    decay_rates: mx.array
    """[value heads], negative: the state decays by exp(rate * softplus(alpha + bias))."""
    decay_biases: mx.array
    output_gains: mx.array
    """[size]: the weights of the RMS norm on each head's output."""
