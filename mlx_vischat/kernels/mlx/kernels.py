"""The `mlx` kernel set: what a Mac runs, and what MLX's CPU backend runs in the tests.

The decoder's operations are coarse, four to a dense layer, so that another kernel set can run each
as one native call on its own kind of array.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from gguf import GGMLQuantizationType

from mlx_vischat.kernels import device
from mlx_vischat.kernels.metal import describe_custom_kernels
from mlx_vischat.kernels.metal.mrope import checked_rotation
from mlx_vischat.kernels.mlx import compiled as chains
from mlx_vischat.kernels.mlx import kv_cache, storage
from mlx_vischat.kernels.mlx.attention import Visibility, fused_attention, scratch_bytes
from mlx_vischat.kernels.mlx.delta_rule import delta_rule
from mlx_vischat.kernels.mlx.heads import SplitHeads, split_heads
from mlx_vischat.kernels.mlx.matrices import GROUP_SIZE, AdaptedMatrix, Deltas, Matrix, fuse
from mlx_vischat.kernels.mlx.rotary import (
    JointRotation,
    Rotary,
    Rotation,
    axes_agree,
    fused_rotation,
    one_by_one,
    text_positions,
)
from mlx_vischat.kernels.specs import (
    Activation,
    Array,
    CacheView,
    DeltaRule,
    DeltaState,
    ExpertStack,
    GatedFeedForward,
    Heads,
    JoinedProjection,
    Norm,
    Plan,
    Projection,
    RoutedFeedForward,
)

# From this many products on, grouping them by expert repays the sort.
_SORT_FROM = 64
_ALL = slice(None)


class Kernels:
    """Matrices, the small operations that towers use, and the decoder's operations."""

    name = "mlx"
    xp: Any = mx
    """The module of the set's arrays, for `array`, `take` and `concatenate`."""
    batches_sequences = True
    """Whether sequences that decode together share buffers, and so one call of each operation."""

    def __init__(self, dtype: object = None, kv_bits: int | None = None) -> None:
        self.dtype, self.kv_bits = device.parse_dtype(dtype), kv_bits
        self.precision = self.dtype
        """The type whose rounding the results have. It may be coarser than the arrays' `dtype`."""
        if self.dtype == mx.float32 and device.has_gpu():
            # The newest GPUs would multiply float32 with a 10-bit mantissa. MLX reads this once.
            os.environ.setdefault("MLX_ENABLE_TF32", "0")
        # How many rows go through a decoder, and how many patches through a tower, at once.
        is_gpu = self.name == "mlx" and device.acts_as_gpu()
        self.prefill_rows, self.tower_patches = (2048, 16384) if is_gpu else (512, 1024)

    @property
    def uses_metal(self) -> bool:
        return self.name == "mlx" and device.has_gpu()

    def describe(self) -> str:
        text = f"{self.name} kernels, {device.dtype_name(self.dtype)}, {device.device_name()}"
        text += f", {self.kv_bits}-bit KV cache" if self.kv_bits else ""
        return f"{text}; custom kernels: {describe_custom_kernels()}" if self.uses_metal else text

    def plan(self, kind: GGMLQuantizationType, shape: tuple[int, ...], dtype: mx.Dtype) -> Plan:
        """How a tensor of this type and shape will be held."""
        return storage.plan(kind, shape, dtype)

    def join(self, matrices: Sequence[Matrix]) -> Matrix:
        """One matrix with the outputs of all, side by side."""
        return fuse(matrices)

    def adapt(self, matrix: Matrix, deltas: Deltas, dtype: mx.Dtype) -> Matrix:
        """The matrix with a LoRA's changes. It shares its weights, which stay as they are."""
        return AdaptedMatrix(matrix, deltas, dtype)

    def checkpoint(self, function: Callable[..., mx.array]) -> Callable[..., mx.array]:
        """A function of arrays that keeps only those for the backward pass, and runs again."""
        return mx.checkpoint(function)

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

    def adopt(self, x: mx.array) -> Array:
        """An MLX array in this set's array type."""
        return x

    def export(self, x: Array) -> mx.array:
        """An array of this set's type as an MLX array."""
        return x

    def cast(self, x: Array, dtype: mx.Dtype) -> Array:
        return x.astype(dtype)

    def key_value_buffer(self, shape: tuple[int, int, int, int]) -> Array:
        """Zeros of [sequences, key heads, capacity, size], which can be assigned to in slices."""
        if self._quantises(shape[-1]):
            return kv_cache.QuantisedBuffer.zeros(shape, self.dtype)
        return mx.zeros(shape, self.dtype)

    def head_bytes(self, size: int) -> int:
        """What one head of a key or a value takes in such a buffer."""
        if self._quantises(size):
            return size * kv_cache.BITS // 8 + 2 * size // GROUP_SIZE * self.dtype.size
        return size * self.dtype.size

    def attention_bytes(self, heads: int, key_heads: int, size: int, rows: int, keys: int) -> int:
        """About how much a layer's attention holds while it runs."""
        if self.name != "mlx":
            return 0
        unpacked = 2 * key_heads * size * keys * self.dtype.size if self._quantises(size) else 0
        return unpacked + scratch_bytes(heads, key_heads, size, rows, keys)

    def _quantises(self, head_size: int) -> bool:
        return self.kv_bits is not None and head_size % GROUP_SIZE == 0

    def decoder_rotation(self, rotary: Rotary, positions: np.ndarray) -> Any:
        """What `store` and `attend` need to rotate a pass's rows. All its layers share it."""
        return text_positions(rotary, positions) or self.joint_rotation(rotary, positions)

    def project(self, x: Array, norm: Norm, linear: JoinedProjection) -> list[Array]:
        """The projections of the normalised rows."""
        return linear(self.rms_norm(x, norm.weight, norm.eps))

    def add_residual(
        self, x: Array, y: Array, norm: Norm | None = None, scale: mx.array | None = None
    ) -> Array:
        """(x + norm(y)) * scale."""
        if norm is not None:
            return chains.add_scaled(x, self.rms_norm(y, None, norm.eps), norm.weight, scale)
        return x + y if scale is None else chains.add_scaled(x, y, None, scale)

    def add_projection(
        self,
        x: Array,
        y: Array,
        linear: Projection,
        post_norm: Norm | None = None,
        scale: mx.array | None = None,
    ) -> Array:
        """(x + post_norm(linear(y))) * scale."""
        return self.add_residual(x, linear(y), post_norm, scale)

    def feed_forward(self, x: Array, norm: Norm, ffn: GatedFeedForward) -> Array:
        """ffn(norm(x))."""
        return ffn.down(self._hidden(x, norm, ffn), ffn.headroom)

    def add_feed_forward(
        self,
        x: Array,
        norm: Norm,
        ffn: GatedFeedForward,
        post_norm: Norm | None = None,
        scale: mx.array | None = None,
    ) -> Array:
        """(x + post_norm(ffn(norm(x)))) * scale."""
        if post_norm is None or ffn.down.bias is not None:
            return self.add_residual(x, self.feed_forward(x, norm, ffn), post_norm, scale)
        # A norm cancels the division by the headroom, if its epsilon is divided by the square.
        scaled = ffn.down(self._hidden(x, norm, ffn))
        normed = self.rms_norm(scaled, None, post_norm.eps / ffn.headroom**2)
        return chains.add_scaled(x, normed, post_norm.weight, scale)

    def sigmoid_gate(self, x: Array, gate: Array) -> Array:
        """x * sigmoid(gate)."""
        return chains.sigmoid_gate(x, gate)

    def experts(self, x: Array, scores: Array, ffn: RoutedFeedForward) -> Array:
        """In float32, each row's best experts, weighted by the softmax of just their scores."""
        rows, used = len(x), ffn.used
        chosen = mx.argpartition(mx.stop_gradient(scores), -used, axis=-1)[:, -used:]
        shares = mx.softmax(mx.take_along_axis(scores, chosen, axis=-1), axis=-1)
        shares = shares if ffn.headroom == 1 else shares * ffn.headroom
        x, experts = x.astype(self.dtype), chosen.flatten()
        if rows * used < _SORT_FROM:
            y = self._run_experts(mx.repeat(x, used, axis=0), experts, ffn, is_sorted=False)
        else:
            order = mx.argsort(experts)
            y = self._run_experts(x[order // used], experts[order], ffn, is_sorted=True)
            y = y[mx.argsort(order)]
        return (y.reshape(rows, used, -1) * shares[..., None]).sum(axis=1)

    def store(
        self, projected: Sequence[Array], heads: Heads, rotation: Any, views: Sequence[CacheView]
    ) -> None:
        """Normalise and rotate the keys, and write them and the values into each view."""
        _write(split_heads(projected, heads, rotation), views)

    def attend(
        self,
        projected: Sequence[Array],
        heads: Heads,
        rotation: Any,
        views: Sequence[CacheView],
        store: bool,
    ) -> Array:
        """Each row's attention over its view, after writing its keys and values if `store`."""
        split, mixed = split_heads(projected, heads, rotation), []
        if store:
            _write(split, views)
        for view in views:
            q = _of_view(split.queries, view)
            rows = q.shape[2]
            for start, stop, visibility in view.runs:
                seen = _ALL, _ALL, slice(view.end - (rows - stop))
                run = q if stop - start == rows else q[:, :, start:stop]
                y = self._attend_cache(run, view.keys[seen], view.values[seen], heads, visibility)
                mixed.append(y if stop - start == 1 else y.swapaxes(0, 2))
        y = mixed[0] if len(mixed) == 1 else mx.concatenate(mixed)
        return (y if split.gates is None else self.sigmoid_gate(y, split.gates)).flatten(1)

    def delta_rule(
        self, projected: Sequence[Array], rule: DeltaRule, sequences: int, state: DeltaState | None
    ) -> tuple[Array, DeltaState]:
        """The gated outputs of sequences of one length, laid end to end, and their new state.

        `projected` is qkv, z, beta and alpha. `state` is None at first, and is never written to.
        """
        return delta_rule(projected, rule, sequences, state)

    def _attend_cache(
        self, q: mx.array, k: Array, v: Array, heads: Heads, visibility: Visibility
    ) -> mx.array:
        if self.name != "mlx":
            return self.attention(q, k, v, heads.scale, visibility)
        if isinstance(k, kv_cache.QuantisedBuffer):
            if q.shape[2] <= kv_cache.FEW_QUERIES:
                return kv_cache.quantised_attention(q, k, v, heads.scale, visibility)
            k, v = k.unpacked(), v.unpacked()
        return fused_attention(q, k, v, heads.scale, visibility, heads.scores_fit_half)

    def _hidden(self, x: mx.array, norm: Norm, ffn: GatedFeedForward) -> mx.array:
        gate, up = self.project(x, norm, ffn.gate_up)
        return self.activate(ffn.activation, gate, up, 1 / ffn.headroom)

    def _run_experts(
        self, x: mx.array, experts: mx.array, ffn: RoutedFeedForward, is_sorted: bool
    ) -> mx.array:
        def product(stack: ExpertStack, x: mx.array) -> mx.array:
            y = stack.matrix.routed(x, experts, is_sorted)
            return y if stack.scale is None else y * stack.scale[experts][:, None]

        parts = [product(stack, x) for stack in ffn.gate_up]
        gate, up = parts if len(parts) == 2 else mx.split(parts[0], 2, axis=-1)
        return product(ffn.down, self.activate(ffn.activation, gate, up, 1 / ffn.headroom))


def _write(split: SplitHeads, views: Sequence[CacheView]) -> None:
    assert split.keys is not None
    assert split.values is not None
    for view in views:
        keys = _of_view(split.keys, view)
        columns = _ALL, _ALL, slice(view.end - keys.shape[2], view.end)
        view.keys[columns], view.values[columns] = keys, _of_view(split.values, view)


def _of_view(x: mx.array, view: CacheView) -> mx.array:
    """A view's part of [rows, heads, 1, size], as [sequences, heads, rows of each, size]."""
    rows = view.stop - view.start
    if rows < len(x):
        x = x[view.start : view.stop]
    return x if rows == len(view.keys) else x.swapaxes(0, 2)
