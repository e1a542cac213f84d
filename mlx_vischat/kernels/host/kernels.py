"""The `host` kernels on the C loops. Activations and states are float32 NumPy arrays.

MLX hands even a reshape to another thread, which takes longer than one row's work. So the layers
of a pass make no MLX call. Given an MLX array, the towers' operations return an MLX array.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from ctypes import byref
from itertools import accumulate, pairwise
from typing import Any
from weakref import WeakKeyDictionary

import mlx.core as mx
import numpy as np

from mlx_vischat.kernels import device
from mlx_vischat.kernels.host.build import chosen_instruction_set
from mlx_vischat.kernels.host.loops import (
    PACKED_TYPES,
    CDeltaRule,
    CHeads,
    CLinear,
    CRotation,
    CSublayer,
    as_rows,
    floats,
    like,
    load_loops,
    pointer,
    strided,
    thread_count,
)
from mlx_vischat.kernels.host.matrices import HostMatrix, PackedMatrix
from mlx_vischat.kernels.host.numpy_kernels import NumpyKernels
from mlx_vischat.kernels.mlx.attention import Visibility
from mlx_vischat.kernels.mlx.compiled import SIGMOID_TERMS
from mlx_vischat.kernels.mlx.rotary import Rotary, Rotation
from mlx_vischat.kernels.module import Module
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
    Projection,
    RoutedFeedForward,
    StoredTensor,
)

Layer = Projection | JoinedProjection | GatedFeedForward


class Sublayer:
    """A projection or a feed-forward with its norms and residual, bound into one C call.

    It holds the layer's weights and not the layer, which is its weak key.
    """

    def __init__(
        self, loops: ctypes.CDLL, layer: Layer, norm: Norm | None, post_norm: Norm | None
    ) -> None:
        linears = _linears(layer)
        self._run, self._matrices = loops.run_sublayer, [linear.matrix for linear in linears]
        self._inputs, self._outputs = self._matrices[0].width, self._matrices[-1].outputs
        first, *down = (
            CLinear([m.parts, linear.bias], len(m.parts), m.width, m.outputs)
            for linear, m in zip(linears, self._matrices, strict=True)
        )
        gains = [None if one is None else one.weight for one in (norm, post_norm)]
        epsilons = [0 if one is None else one.eps for one in (norm, post_norm)]
        terms = SIGMOID_TERMS[layer.activation] if isinstance(layer, GatedFeedForward) else ()
        structure = CSublayer([*gains, first, down[0] if down else None], *epsilons, *terms)
        self._structure = ctypes.byref(structure)
        edges = pairwise(accumulate(getattr(layer, "sizes", ()), initial=0))
        self.pieces = [np.s_[:, start:stop] for start, stop in edges]
        """Where each of a joined projection's outputs lies."""

    @staticmethod
    def can_run(layer: Layer) -> bool:
        """False with a clamp, a scale, or a weight type that has no C loop."""
        return all(one.is_plain and type(one.matrix) is PackedMatrix for one in _linears(layer))

    def __call__(
        self, x: np.ndarray, residual: np.ndarray | None = None, scale: mx.array | None = None
    ) -> np.ndarray:
        """layer(norm(x)), or with a residual, (residual + post_norm(layer(norm(x)))) * scale."""
        y = np.empty((len(x), self._outputs), np.float32)
        if x.shape[1] != self._inputs or (residual is not None and residual.shape != y.shape):
            raise ValueError(f"A layer of {self._inputs} inputs got rows of {x.shape[1]}.")
        factor = 1 if scale is None else scale.item()
        if not self._run(self._structure, floats(x), len(x), floats(residual), factor, pointer(y)):
            raise MemoryError
        return y


def _linears(layer: Layer) -> list[Projection | JoinedProjection]:
    return [layer.gate_up, layer.down] if isinstance(layer, GatedFeedForward) else [layer]


_SLAB = 32  # As in c/delta_rule.c.


class HostKernels(NumpyKernels):
    """Unless `dtype` is float32, products round their inputs, and no further than llama.cpp's do.

    Raises CompileError where the loops can't be compiled.
    """

    xp = np

    def __init__(self, dtype: object = None) -> None:
        super().__init__(dtype)
        self.instruction_set = chosen_instruction_set()
        self._loops = load_loops(self.instruction_set)
        is_exact = dtype is not None and device.parse_dtype(dtype) == mx.float32
        self.precision = (
            mx.float32 if is_exact or self.instruction_set == "portable" else mx.float16
        )
        self._bindings: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
        self._bound_at = Module.changes

    @property
    def _bound(self) -> WeakKeyDictionary[Any, Any]:
        """Each module's C structure. They point at weights, so any change drops them all."""
        if self._bound_at != Module.changes:
            self._bindings, self._bound_at = WeakKeyDictionary(), Module.changes
        return self._bindings

    def describe(self) -> str:
        products = "float32" if self.precision == mx.float32 else "rounded products"
        return (
            f"host kernels, {products}, {device.device_name()}, "
            f"{self.instruction_set} loops, threads: {thread_count()}"
        )

    def adopt(self, x: mx.array) -> np.ndarray:
        device.refuse_gradient(x)
        return np.asarray(x)

    def export(self, x: Array) -> mx.array:
        return mx.array(x) if isinstance(x, np.ndarray) else x

    def cast(self, x: Array, dtype: mx.Dtype) -> Array:
        return x if isinstance(x, np.ndarray) else x.astype(dtype)

    def key_value_buffer(self, shape: tuple[int, int, int, int]) -> np.ndarray:
        # NumPy aligns to 16 bytes, so every other vector would straddle two cache lines.
        values = np.zeros(math.prod(shape) + 16, np.float32)
        return values[-values.ctypes.data % 64 // 4 :][: math.prod(shape)].reshape(shape)

    def rms_norm(self, x: Array, weight: mx.array | None, eps: float) -> Array:
        return self._normalise(x, weight, None, eps, is_centred=False)

    def layer_norm(
        self, x: Array, weight: mx.array | None, bias: mx.array | None, eps: float
    ) -> Array:
        return self._normalise(x, weight, bias, eps, is_centred=True)

    def activate(
        self, kind: Activation, x: Array, times: Array | None = None, scale: float = 1.0
    ) -> Array:
        rows, y = as_rows(x), np.empty(x.shape, np.float32)
        factors = (None, 0) if times is None else _with_stride(as_rows(times))
        self._loops.activate(
            *_with_stride(rows), *rows.shape, *factors, *SIGMOID_TERMS[kind], scale, pointer(y)
        )
        return like(x, y)

    def sigmoid_gate(self, x: Array, gate: Array) -> Array:
        return x * (0.5 + 0.5 * np.tanh(gate / 2))  # This form can't overflow.

    def add_residual(
        self, x: Array, y: Array, norm: Norm | None = None, scale: mx.array | None = None
    ) -> Array:
        total = x + (y if norm is None else self.rms_norm(y, norm.weight, norm.eps))
        return total if scale is None else total * np.asarray(scale)

    def project(self, x: Array, norm: Norm, linear: JoinedProjection) -> list[Array]:
        if (sublayer := self._sublayer(linear, norm, None)) is None:
            return super().project(x, norm, linear)
        y = sublayer(x)
        return [y[piece] for piece in sublayer.pieces]

    def add_projection(
        self,
        x: Array,
        y: Array,
        linear: Projection,
        post_norm: Norm | None = None,
        scale: mx.array | None = None,
    ) -> Array:
        if (sublayer := self._sublayer(linear, None, post_norm)) is None:
            return super().add_projection(x, y, linear, post_norm, scale)
        return sublayer(y, x, scale)

    def add_feed_forward(
        self,
        x: Array,
        norm: Norm,
        ffn: GatedFeedForward,
        post_norm: Norm | None = None,
        scale: mx.array | None = None,
    ) -> Array:
        if (sublayer := self._sublayer(ffn, norm, post_norm)) is None:
            return self.add_residual(x, self.feed_forward(x, norm, ffn), post_norm, scale)
        return sublayer(x, x, scale)

    def experts(self, x: Array, scores: Array, ffn: RoutedFeedForward) -> Array:
        chosen = np.argpartition(scores, -ffn.used, axis=-1)[:, -ffn.used :]
        best = np.take_along_axis(scores, chosen, axis=-1)
        shares, experts = np.exp(best - best.max(-1, keepdims=True)), chosen.ravel()

        def product(stack: ExpertStack, x: np.ndarray) -> np.ndarray:
            y = stack.matrix.routed(x, experts, is_sorted=False)
            return y if stack.scale is None else y * np.asarray(stack.scale)[experts, None]

        repeated = np.repeat(x, ffn.used, axis=0)
        parts = [product(stack, repeated) for stack in ffn.gate_up]
        gate, up = parts if len(parts) == 2 else np.split(parts[0], 2, axis=-1)
        y = product(ffn.down, self.activate(ffn.activation, gate, up)).reshape(*chosen.shape, -1)
        return np.einsum("re,rew->rw", shares / shares.sum(-1, keepdims=True), y)

    def decoder_rotation(self, rotary: Rotary, positions: np.ndarray) -> Any:
        angles = rotary.angles(positions)
        table = np.stack([np.cos(angles), np.sin(angles)], axis=1)
        return byref(CRotation([table], len(rotary.periods), rotary.adjacent))

    def rotation(self, rotary: Rotary, positions: np.ndarray) -> Rotation:
        rotation = self.decoder_rotation(rotary, positions)

        def rotate(x: Array) -> Array:
            y = np.empty(x.shape, np.float32)
            for heads, rotated in zip(strided(x), y, strict=True):
                strides = (stride // 4 for stride in heads.strides[:2])
                self._loops.rotate(
                    rotation, pointer(heads), *strides, *heads.shape, pointer(rotated)
                )
            return like(x, y)

        return rotate

    def attention(
        self, q: Array, k: Array, v: Array, scale: float, visibility: Visibility
    ) -> Array:
        batch, heads, rows, size = q.shape
        spec = byref(CHeads([None], heads, size, False, False, scale, 0))
        y = np.empty((batch, rows, heads, size), np.float32)  # By row, as callers will want it.
        arrays = (strided(q), *(np.ascontiguousarray(x, np.float32) for x in (k, v)), y)
        for queries, keys, values, mixed in zip(*arrays, strict=True):
            strides = (stride // 4 for stride in queries.strides[:2])
            arguments = spec, None, pointer(queries), *strides, None, 0, pointer(mixed)
            view = CacheView(
                0, rows, keys[None], values[None], keys.shape[1], [(0, rows, visibility)]
            )
            self._attend_views(arguments, [view], store=False)
        return like(q, y.swapaxes(1, 2))

    def store(
        self, projected: Sequence[Array], heads: Heads, rotation: Any, views: Sequence[CacheView]
    ) -> None:
        no_queries = [(0, 0, Visibility())]
        self.attend(projected, heads, rotation, [v._replace(runs=no_queries) for v in views], True)

    def attend(
        self,
        projected: Sequence[Array],
        heads: Heads,
        rotation: Any,
        views: Sequence[CacheView],
        store: bool,
    ) -> Array:
        if (spec := self._bound.get(heads)) is None:
            flags = heads.normalises_values, heads.is_gated
            spec = self._bound[heads] = byref(
                CHeads([heads.gains], heads.query_heads, heads.size, *flags, heads.scale, heads.eps)
            )
        q, y = (
            projected[0],
            np.empty((len(projected[0]), heads.query_heads * heads.size), np.float32),
        )
        strides = heads.size << heads.is_gated, q.strides[0] // 4
        values = _with_stride(projected[1]) if len(projected) > 1 else (None, 0)
        self._attend_views(
            (spec, rotation, pointer(q), *strides, *values, pointer(y)), views, store
        )
        return y

    def delta_rule(
        self, projected: Sequence[Array], rule: DeltaRule, sequences: int, state: DeltaState | None
    ) -> tuple[Array, DeltaState]:
        qkv, gates, betas, alphas = projected
        rows, (taps, channels) = len(qkv) // sequences, rule.conv1d.shape
        history, before = state or (
            np.zeros((sequences, taps - 1, channels), np.float32),
            np.zeros((sequences, rule.value_heads, -(-rule.size // _SLAB), rule.size, _SLAB), "f4"),
        )
        inputs = np.concatenate([history, qkv.reshape(sequences, rows, channels)], axis=1)
        if (spec := self._bound.get(rule)) is None:
            weights = rule.conv1d, rule.a, rule.dt_bias, rule.norm
            sizes = rule.key_heads, rule.value_heads, rule.size, taps
            spec = self._bound[rule] = byref(CDeltaRule(weights, *sizes, rule.eps))
        results = [np.empty(x.shape, np.float32) for x in (before, qkv, gates)]
        self._loops.delta_rule(
            spec,
            sequences,
            rows,
            *map(floats, (inputs, gates, betas, alphas, before)),
            *map(pointer, results),
        )
        after, _, y = results
        return y, (inputs[:, rows:].copy(), after)

    def _matrix(self, tensors: Sequence[StoredTensor]) -> HostMatrix:
        if not PACKED_TYPES.issuperset(tensor.type for tensor in tensors):
            return HostMatrix(tensors)
        return PackedMatrix(tensors, self.instruction_set, rounds=self.precision != mx.float32)

    def _normalise(
        self, x: Array, gains: Array | None, offsets: Array | None, eps: float, is_centred: bool
    ) -> Array:
        rows, y = as_rows(x), np.empty(x.shape, np.float32)
        weights = floats(gains), floats(offsets)
        self._loops.normalise(
            *_with_stride(rows), *rows.shape, *weights, eps, is_centred, pointer(y)
        )
        return like(x, y)

    def _sublayer(self, layer: Layer, norm: Norm | None, post_norm: Norm | None) -> Sublayer | None:
        """A layer always comes with the same norms, so it is bound to them at its first use."""
        try:
            return self._bound[layer]
        except KeyError:
            bound = (
                Sublayer(self._loops, layer, norm, post_norm) if Sublayer.can_run(layer) else None
            )
            return self._bound.setdefault(layer, bound)

    def _attend_views(self, arguments: tuple, views: Sequence[CacheView], store: bool) -> None:
        """`arguments` are the C function's first ones, which all views share."""
        for first, last, keys, values, end, runs in views:
            cache = pointer(keys), pointer(values), *keys.shape[1:3]
            for start, stop, sees in runs:
                stored = last - first if store and start == 0 else 0
                rows = first + start, stop - start, end - (last - first - stop)
                mask = None if sees.mask is None else pointer(np.ascontiguousarray(sees.mask, bool))
                rules = sees.causal, sees.window or 0, mask
                if not self._loops.attend(*arguments, *cache, stored, *rows, *rules):
                    raise MemoryError


def _with_stride(rows: np.ndarray) -> tuple[Any, int]:
    return pointer(rows), rows.strides[0] // 4
