"""What is compiled on a GPU: elementwise chains, each one launch, and parts of a decoding step."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

import mlx.core as mx

from mlx_vischat.kernels import device
from mlx_vischat.kernels.specs import Activation

Function = TypeVar("Function", bound=Callable[..., Any])

_DECODING_ROWS = 16

# Each activation is x * sigmoid(linear * x + cubic * x**3); "gelu" is the tanh form.
# Zeros stand for the exact GELU, x * (1 + erf(x / sqrt(2))) / 2.
SIGMOID_TERMS: dict[Activation, tuple[float, float]] = {
    "exact_gelu": (0.0, 0.0),
    "silu": (1.0, 0.0),
    "quick_gelu": (1.702, 0.0),
    "gelu": (2 * math.sqrt(2 / math.pi), 2 * math.sqrt(2 / math.pi) * 0.044715),
}


def chain(function: Function) -> Function:
    """Compile a function on a GPU only. On a CPU that would start a C++ compiler."""
    compiled = mx.compile(function, shapeless=True)

    @functools.wraps(function)
    def run(*arguments: Any) -> Any:
        return (compiled if device.acts_as_gpu() else function)(*arguments)

    return cast(Function, run)


def compile_for_decoding(function: Function) -> Function:
    """On a GPU, replay a pure function's graph when its first argument has few rows.

    That takes less time than building it in Python. Each shape is traced anew, so prompts are not.
    """
    # MLX keeps traces for each thread, by the function's address, and erases only those of a
    # compiled object's last caller. Any others would leak, and run for the next function there.
    local = threading.local()

    def run(x: mx.array, *arguments: Any) -> Any:
        if len(x) > _DECODING_ROWS or not device.acts_as_gpu():
            return function(x, *arguments)
        if not hasattr(local, "compiled"):
            local.compiled = mx.compile(functools.partial(function))
        return local.compiled(x, *arguments)

    return cast(Function, run)


@chain
def activate(kind: Activation, x: mx.array, times: mx.array | None, scale: float) -> mx.array:
    """activation(x) * times * scale, in the narrower of the two arrays' types."""
    linear, cubic = SIGMOID_TERMS[kind]
    wide = x.astype(mx.float32)
    if not linear:
        y = wide * (0.5 + 0.5 * mx.erf(wide * math.sqrt(0.5)))
    elif cubic:
        y = wide * mx.sigmoid(wide * (linear + cubic * wide * wide))
    else:
        y = wide * mx.sigmoid(wide if linear == 1 else linear * wide)
    y = y if times is None else y * times
    dtype = x.dtype if times is None or x.itemsize <= times.itemsize else times.dtype
    return (y if scale == 1 else y * scale).astype(dtype)


@chain
def add_scaled(
    x: mx.array, y: mx.array, gains: mx.array | None, scale: mx.array | None
) -> mx.array:
    """(x + y * gains) * scale."""
    x = x + (y if gains is None else y * gains)
    return x if scale is None else x * scale


@chain
def sigmoid_gate(x: mx.array, gate: mx.array) -> mx.array:
    return (x * mx.sigmoid(gate.astype(mx.float32))).astype(x.dtype)


@chain
def convolve(inputs: list[mx.array], taps: list[mx.array]) -> mx.array:
    """SiLU of the sum of each input times its tap, in the taps' precision."""
    total = functools.reduce(mx.add, map(mx.multiply, inputs, taps))
    return total * mx.sigmoid(total)


@chain
def delta_gates(
    beta: mx.array, alpha: mx.array, rates: mx.array, biases: mx.array
) -> tuple[mx.array, mx.array]:
    """How much of the state stays, and how strongly a row is written into it."""
    return mx.exp(rates * mx.logaddexp(alpha + biases, 0)), mx.sigmoid(beta.astype(mx.float32))
