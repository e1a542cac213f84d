"""The `mlx` kernel set: what a Mac runs, and what MLX's CPU backend runs in the tests."""

from __future__ import annotations

import os
from collections.abc import Sequence

import mlx.core as mx
import numpy as np
from gguf import GGMLQuantizationType

from mlx_vischat.kernels import device
from mlx_vischat.kernels.metal import describe_custom_kernels
from mlx_vischat.kernels.metal.mrope import checked_rotation
from mlx_vischat.kernels.mlx import compiled as chains
from mlx_vischat.kernels.mlx import storage as mlx_plan
from mlx_vischat.kernels.mlx.attention import Visibility, fused_attention
from mlx_vischat.kernels.mlx.matrices import Matrix, fuse
from mlx_vischat.kernels.mlx.operations import DecoderOperations
from mlx_vischat.kernels.mlx.rotary import (
    JointRotation,
    Rotary,
    Rotation,
    axes_agree,
    fused_rotation,
    one_by_one,
)
from mlx_vischat.kernels.plan import Plan
from mlx_vischat.kernels.specs import Activation

__all__ = ["Activation", "Kernels"]


class Kernels(DecoderOperations):
    """Matrices, the small operations that towers use, and the decoder's operations."""

    name = "mlx"

    def __init__(self, dtype: object = None) -> None:
        self.dtype = device.parse_dtype(dtype)
        self.precision = self.dtype
        """The type whose rounding the results have. It may be coarser than the arrays' `dtype`."""
        if self.dtype == mx.float32 and device.has_gpu():
            # The newest GPUs would multiply float32 with a 10-bit mantissa. MLX reads this once.
            os.environ.setdefault("MLX_ENABLE_TF32", "0")
        # How many rows go through a decoder, and how many patches through a tower, at once.
        self.prefill_rows = 2048 if device.has_gpu() else 512
        self.tower_patches = 16384 if device.has_gpu() else 1024

    @property
    def uses_metal(self) -> bool:
        return self.name == "mlx" and device.has_gpu()

    def describe(self) -> str:
        text = f"{self.name} kernels, {device.dtype_name(self.dtype)}, {device.device_name()}"
        return f"{text}; custom kernels: {describe_custom_kernels()}" if self.uses_metal else text

    def plan(self, kind: GGMLQuantizationType, shape: tuple[int, ...], dtype: mx.Dtype) -> Plan:
        """How a tensor of this type and shape will be held."""
        return mlx_plan.plan(kind, shape, dtype)

    def join(self, matrices: Sequence[Matrix]) -> Matrix:
        """One matrix with the outputs of all, side by side."""
        return fuse(matrices)

    def matmul(self, a: mx.array, b: mx.array) -> mx.array:
        return a @ b

    def rms_norm(self, x: mx.array, weight: mx.array | None, eps: float) -> mx.array:
        return mx.fast.rms_norm(x, weight, eps)

    def layer_norm(
        self, x: mx.array, weight: mx.array | None, bias: mx.array | None, eps: float
    ) -> mx.array:
        return mx.fast.layer_norm(x, weight, bias, eps)

    def activate(
        self, kind: Activation, x: mx.array, times: mx.array | None = None, scale: float = 1.0
    ) -> mx.array:
        """activation(x) * times * scale, in float32 throughout so that no step overflows."""
        return chains.activate(kind, x, times, scale)

    def rotation(self, rotary: Rotary, positions: np.ndarray) -> Rotation:
        return fused_rotation(rotary, positions)

    def joint_rotation(self, rotary: Rotary, positions: np.ndarray) -> JointRotation:
        if self.uses_metal and not axes_agree(positions):
            return checked_rotation(rotary, positions)
        return one_by_one(self.rotation(rotary, positions))

    def attention(
        self, q: mx.array, k: mx.array, v: mx.array, scale: float, visibility: Visibility
    ) -> mx.array:
        """Arrays are [batch, heads, rows, head size]; k and v may have fewer heads than q."""
        return fused_attention(q, k, v, scale, visibility)
