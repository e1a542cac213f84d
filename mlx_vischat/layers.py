"""The layers that towers and decoders share, each built from the tensors under one name."""

from __future__ import annotations

import math

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_vischat.kernels.mlx_kernels import Activation
from mlx_vischat.weights.loader import Weights
from mlx_vischat.weights.tensor import TensorInfo

# A feed-forward output can pass float16's 65,504. Working at 1/32 of its size gives it room.
_FLOAT16_HEADROOM = 32.0


class Linear(nn.Module):
    """A matrix with whatever the file stores beside it: a bias, a scale, clamps.

    `rows` takes one projection out of a fused tensor; `weight` replaces the stored one.
    """

    def __init__(
        self,
        weights: Weights,
        name: str,
        outputs: int | None,
        inputs: int | None,
        *,
        dtype: mx.Dtype | None = None,
        rows: range | None = None,
        weight: np.ndarray | None = None,
    ) -> None:
        super().__init__()
        source: TensorInfo | np.ndarray
        source = weights.tensor(f"{name}.weight", (outputs, inputs)) if weight is None else weight
        self.kernels, self.dtype = weights.kernels, dtype or weights.kernels.dtype
        self.bias = None
        if f"{name}.bias" in weights:
            bias = weights.tensor(f"{name}.bias", source.shape[:1]).floats()
            self.bias = weights.constant(bias if rows is None else bias[rows], self.dtype)
        if rows is not None and isinstance(source, TensorInfo):
            source = source.rows(rows.start, rows.stop)
        self.outputs = source.shape[0]
        self.matrix = weights.matrix(source, dtype=self.dtype)
        self.scale = _scalar(weights, f"{name}.scale")
        self.input_limits = _limits(weights, f"{name}.input")
        self.output_limits = _limits(weights, f"{name}.output")

    def __call__(self, x: mx.array, shrunk_by: float = 1.0) -> mx.array:
        """If x was divided by `shrunk_by`, the result is at full size, in float32."""
        if self.input_limits is not None:
            x = mx.clip(x, *(limit / shrunk_by for limit in self.input_limits))
        x = x.astype(self.dtype)
        if shrunk_by == 1 and self.scale is None:
            y = self.matrix(x, self.bias)
        else:
            y = self.matrix(x)
            y = y if shrunk_by == 1 else y.astype(mx.float32)
            y = y * (shrunk_by * (self.scale or 1.0))
            y = y if self.bias is None else y + self.bias
        return y if self.output_limits is None else mx.clip(y, *self.output_limits)

    def some(self, x: mx.array, outputs: mx.array) -> mx.array:
        """Only the given outputs, in float32, from only their rows of the matrix."""
        rows = self.matrix.rows(outputs).astype(mx.float32)
        y = self.kernels.matmul(x.astype(mx.float32), rows.T) * (self.scale or 1.0)
        return y if self.bias is None else y + self.bias[outputs]


class RMSNorm(nn.Module):
    def __init__(
        self, weights: Weights, name: str, width: int, eps: float, dtype: mx.Dtype | None = None
    ) -> None:
        super().__init__()
        self.kernels, self.eps = weights.kernels, eps
        self.weight = weights.array(f"{name}.weight", (width,), dtype)

    def __call__(self, x: mx.array) -> mx.array:
        return self.kernels.rms_norm(x, self.weight, self.eps)


class LayerNorm(nn.Module):
    def __init__(self, weights: Weights, name: str, width: int, eps: float) -> None:
        super().__init__()
        self.kernels, self.eps = weights.kernels, eps
        self.weight = weights.array(f"{name}.weight", (width,), mx.float32)
        self.bias = weights.optional(f"{name}.bias", (width,), mx.float32)

    def __call__(self, x: mx.array) -> mx.array:
        return self.kernels.layer_norm(x, self.weight, self.bias, self.eps)


class FeedForward(nn.Module):
    """down(activation(up(x))), or down(activation(gate(x)) * up(x)) with a gate."""

    def __init__(
        self,
        weights: Weights,
        activation: Activation,
        inputs: int,
        outputs: int | None,
        *,
        up: str,
        down: str,
        gate: str | None = None,
        overflows_half: bool = False,
    ) -> None:
        super().__init__()
        self.kernels, self.activation = weights.kernels, activation
        self.up = Linear(weights, up, None, inputs)
        self.gate = None if gate is None else Linear(weights, gate, self.up.outputs, inputs)
        self.down = Linear(weights, down, outputs, self.up.outputs)
        self.headroom = headroom(weights, overflows_half)

    def __call__(self, x: mx.array) -> mx.array:
        x = x.astype(self.kernels.dtype)
        value, times = (self.up(x), None) if self.gate is None else (self.gate(x), self.up(x))
        hidden = self.kernels.activate(self.activation, value, times, 1 / self.headroom)
        return self.down(hidden, self.headroom)


def headroom(weights: Weights, overflows_half: bool) -> float:
    """What to divide a feed-forward's hidden values by, and multiply its output by."""
    return _FLOAT16_HEADROOM if overflows_half and weights.kernels.dtype == mx.float16 else 1.0


def optional_rms_norm(
    weights: Weights, name: str, width: int, eps: float, dtype: mx.Dtype | None = None
) -> RMSNorm | None:
    return RMSNorm(weights, name, width, eps, dtype) if f"{name}.weight" in weights else None


def projection(
    weights: Weights, block: str, which: str, sizes: dict[str, int], width: int
) -> Linear:
    """A block's "q", "k" or "v" projection, whether the file stores them apart or fused."""
    if f"{block}.attn_qkv.weight" not in weights:
        return Linear(weights, f"{block}.attn_{which}", sizes[which], width)
    start = sum(sizes[earlier] for earlier in "qkv"[: "qkv".index(which)])
    rows = range(start, start + sizes[which])
    return Linear(weights, f"{block}.attn_qkv", sum(sizes.values()), width, rows=rows)


def _scalar(weights: Weights, name: str) -> float | None:
    if name not in weights or weights.tensor(name).size != 1:
        return None
    return float(weights.tensor(name).floats().item())


def _limits(weights: Weights, name: str) -> tuple[float, float] | None:
    low, high = _scalar(weights, f"{name}_min"), _scalar(weights, f"{name}_max")
    if low is None and high is None:
        return None
    return -math.inf if low is None else low, math.inf if high is None else high
