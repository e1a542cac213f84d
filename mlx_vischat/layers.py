"""The layers that towers and decoders share, each built from the tensors under one name."""

from __future__ import annotations

import math

import mlx.core as mx
import numpy as np

from mlx_vischat.kernels.module import Module
from mlx_vischat.kernels.specs import Activation, Array
from mlx_vischat.weights.gguf_file import TensorInfo
from mlx_vischat.weights.loader import Weights

# A feed-forward output can pass float16's 65,504. Working at 1/32 of its size gives it room.
_FLOAT16_HEADROOM = 32.0


class Linear(Module):
    """A matrix with whatever the file stores beside it: a bias, a scale, clamps.

    `name` is the tensor's, less ".weight". `rows` takes one projection out of a fused tensor, and
    `weight` replaces the stored one.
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
        self.name, self.bias = name, None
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
        self.is_plain = (self.scale, self.input_limits, self.output_limits) == (None, None, None)

    def __call__(self, x: Array, headroom: float = 1.0) -> Array:
        """x may come divided by a `headroom`. The result is then multiplied by it, in float32."""
        if self.is_plain and headroom == 1:
            return self.matrix(self.kernels.cast(x, self.dtype), self.bias)
        kernels = self.kernels
        xp = mx if isinstance(x, mx.array) else kernels.xp
        if self.input_limits is not None:
            x = xp.clip(x, *(limit / headroom for limit in self.input_limits))
        y = self.matrix(kernels.cast(x, self.dtype))
        y = y if headroom == 1 else kernels.cast(y, mx.float32)
        if (factor := headroom * (self.scale or 1.0)) != 1:
            y = y * factor
        y = y if self.bias is None else xp.add(y, self.bias)
        return y if self.output_limits is None else xp.clip(y, *self.output_limits)

    def select(self, x: mx.array, outputs: mx.array) -> mx.array:
        """Only the given outputs, in float32, from only their rows of the matrix."""
        rows = self.matrix.rows(outputs).astype(mx.float32)
        y = self.kernels.matmul(x.astype(mx.float32), rows.T) * (self.scale or 1.0)
        return y if self.bias is None else y + self.bias[outputs]


class JoinedLinear(Module):
    """Linear layers with the same input, in one product where their types allow.

    `outputs` has each stored tensor's name and height. Their rows, end to end, are cut into pieces
    of `sizes`, and any that are left over are not loaded.
    """

    def __init__(
        self, weights: Weights, outputs: dict[str, int], inputs: int, sizes: tuple[int, ...]
    ) -> None:
        super().__init__()
        self.kernels, self.dtype, self.sizes = weights.kernels, weights.kernels.dtype, sizes
        self.stored = tuple(outputs.items())
        tensors = [weights.tensor(f"{name}.weight", (n, inputs)) for name, n in outputs.items()]
        if spare := sum(outputs.values()) - sum(sizes):
            tensors[-1] = tensors[-1].rows(0, tensors[-1].shape[0] - spare)
        self.matrix = weights.matrix(*tensors)
        biases = [_bias(weights, name, height) for name, height in outputs.items()]
        scales = [np.full(n, _scalar(weights, f"{name}.scale") or 1) for name, n in outputs.items()]
        bias, scale = (np.concatenate(parts)[: sum(sizes)] for parts in (biases, scales))
        self.is_plain = bool((scale == 1).all())
        self.bias = weights.constant(bias) if bias.any() else None
        self.scale = None if self.is_plain else weights.constant(scale.astype(np.float32))

    def __call__(self, x: Array) -> list[Array]:
        x = self.kernels.cast(x, self.dtype)
        if self.scale is None:
            return self.matrix.split(x, self.sizes, self.bias)
        y = self.kernels.export(self.matrix(x)) * self.scale
        y = y if self.bias is None else y + self.bias
        return [self.kernels.adopt(p) for p in mx.split(y, np.cumsum(self.sizes[:-1]).tolist(), -1)]


class RMSNorm(Module):
    def __init__(
        self, weights: Weights, name: str, width: int, eps: float, dtype: mx.Dtype | None = None
    ) -> None:
        super().__init__()
        self.kernels, self.eps = weights.kernels, eps
        self.weight = weights.array(f"{name}.weight", (width,), dtype)

    def __call__(self, x: Array) -> Array:
        return self.kernels.rms_norm(x, self.weight, self.eps)


class LayerNorm(Module):
    def __init__(self, weights: Weights, name: str, width: int, eps: float) -> None:
        super().__init__()
        self.kernels, self.eps = weights.kernels, eps
        self.weight = weights.array(f"{name}.weight", (width,), mx.float32)
        self.bias = weights.optional(f"{name}.bias", (width,), mx.float32)

    def __call__(self, x: mx.array) -> mx.array:
        return self.kernels.layer_norm(x, self.weight, self.bias, self.eps)


class FeedForward(Module):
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
        self.headroom = float16_headroom(weights, overflows_half)

    def __call__(self, x: mx.array) -> mx.array:
        x = self.kernels.cast(x, self.kernels.dtype)
        value, times = (self.up(x), None) if self.gate is None else (self.gate(x), self.up(x))
        hidden = self.kernels.activate(self.activation, value, times, 1 / self.headroom)
        return self.down(hidden, self.headroom)


def float16_headroom(weights: Weights, overflows_half: bool) -> float:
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


def _bias(weights: Weights, name: str, outputs: int) -> np.ndarray:
    if f"{name}.bias" not in weights:
        return np.zeros(outputs, np.float32)
    return weights.tensor(f"{name}.bias", (outputs,)).floats()


def _scalar(weights: Weights, name: str) -> float | None:
    if name not in weights or weights.tensor(name).size != 1:
        return None
    return float(weights.tensor(name).floats().item())


def _limits(weights: Weights, name: str) -> tuple[float, float] | None:
    low, high = _scalar(weights, f"{name}_min"), _scalar(weights, f"{name}_max")
    if low is None and high is None:
        return None
    return -math.inf if low is None else low, math.inf if high is None else high
