"""The kernel set that trains on a CPU: MLX's operations, with the products done outside MLX.

MLX's Linux wheel multiplies matrices a hundred times slower than NumPy's BLAS, and quantised ones
slower still. Here a product is a custom function. Its forward pass is the `host` kernels', on the
mapped file, and its vjp is NumPy's. Both run at once, not lazily.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np
from gguf import GGMLQuantizationType
from mlx.utils import tree_map

from mlx_vischat.kernels.host.matrices import HostMatrix
from mlx_vischat.kernels.mlx.attention import Visibility, query_blocks
from mlx_vischat.kernels.mlx.compiled import SIGMOID_TERMS
from mlx_vischat.kernels.mlx.kernels import Kernels
from mlx_vischat.kernels.mlx.matrices import AdaptedMatrix, Deltas, Matrix
from mlx_vischat.kernels.specs import Activation, Array, DeltaRule, DeltaState, Plan

RECURRENT_ROWS = 32
_SCORES_PER_BLOCK = 1 << 19
_VALUES_PER_BLOCK = 1 << 15  # So that a chain of NumPy calls stays in the cache.


def _call(forward: Callable[..., Any], vjp: Callable[..., Sequence[Any]], *arrays: mx.array) -> Any:
    """forward(*arrays), where vjp(cotangent, *arrays) gives their gradients. Both get NumPy's."""
    function = mx.custom_function(lambda given: mx.array(forward(*map(np.asarray, given))))
    function.vjp(
        lambda given, cotangent, _: [
            mx.array(gradient) for gradient in vjp(*map(np.asarray, [cotangent, *given]))
        ]
    )
    return function(list(arrays))


class BlasMatrix(Matrix):
    def __init__(self, mapped: HostMatrix) -> None:
        super().__init__(mapped.outputs)
        self.mapped = mapped

    def __call__(self, x: mx.array, bias: mx.array | None = None) -> mx.array:
        y = _call(self.mapped, lambda g, _: [self.mapped.transposed(g)], x)
        return y if bias is None else y + bias

    def rows(self, ids: mx.array) -> mx.array:
        return self.mapped.rows(ids)

    def routed(self, x: mx.array, experts: mx.array, is_sorted: bool) -> mx.array:
        chosen = np.array(experts)

        def vjp(cotangent: np.ndarray, rows: np.ndarray) -> list[np.ndarray]:
            gradient = np.empty(rows.shape, np.float32)
            for expert in np.unique(chosen).tolist():
                own = chosen == expert
                gradient[own] = self.mapped.transposed(cotangent[own], expert)
            return [gradient]

        return _call(lambda rows: self.mapped.routed(rows, chosen, is_sorted), vjp, x)


class _BlasAdaptedMatrix(AdaptedMatrix):
    def __call__(self, x: mx.array, bias: mx.array | None = None) -> mx.array:
        base = self.base.mapped

        def forward(x: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
            y = base(x)
            y += x @ a.T @ b.T
            return y

        def vjp(g: np.ndarray, x: np.ndarray, a: np.ndarray, b: np.ndarray) -> list[np.ndarray]:
            low = g @ b
            return [base.transposed(g) + low @ a, low.T @ x, g.T @ (x @ a.T)]

        y = _call(forward, vjp, x, self.a, self.b)
        return y if bias is None else y + bias


class BlasKernels(Kernels):
    name = "blas"

    def __init__(self, host: Kernels) -> None:
        super().__init__(mx.float32)
        self._host = host

    def plan(self, kind: GGMLQuantizationType, shape: tuple[int, ...], dtype: mx.Dtype) -> Plan:
        plan: Any = self._host.plan(kind, shape, dtype)
        return replace(plan, load=lambda tensor: BlasMatrix(plan.load(tensor)))

    def join(self, matrices: Sequence[Matrix]) -> Matrix:
        joined: Any = self._host.join([matrix.mapped for matrix in matrices])
        return BlasMatrix(joined)

    def adapt(self, matrix: Matrix, deltas: Deltas, dtype: mx.Dtype) -> Matrix:
        return _BlasAdaptedMatrix(matrix, deltas, dtype)

    def checkpoint(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """MLX keeps what was evaluated under a gradient. Copies of the results let it go."""

        def copied(tree: Any) -> Any:
            mx.eval(tree)
            return tree_map(lambda x: mx.array(np.asarray(x)), tree)

        def vjp(given: list[mx.array], cotangents: Any, _: Any) -> Any:
            listed = cotangents if isinstance(cotangents, list) else [cotangents]
            return copied(mx.vjp(function, copied(given), copied(listed))[1])

        run = mx.custom_function(lambda given: copied(function(*copied(given))))
        run.vjp(vjp)
        return lambda *arrays: run(list(arrays))

    def delta_rule(
        self, projected: Sequence[Array], rule: DeltaRule, sequences: int, state: DeltaState | None
    ) -> tuple[Array, DeltaState]:
        """For one sequence. A CPU keeps every row's state, so it goes in checkpointed chunks."""

        def run(*arrays: mx.array) -> list[mx.array]:
            before = (arrays[4], arrays[5]) if arrays[4:] else None
            y, after = Kernels.delta_rule(self, arrays[:4], rule, 1, before)
            return [y, *after]

        outputs, carried = [], [*(state or ())]
        for start in range(0, len(projected[0]), RECURRENT_ROWS):
            chunk = [x[start : start + RECURRENT_ROWS] for x in projected]
            y, *carried = self.checkpoint(run)(*chunk, *carried)
            outputs.append(y)
        return mx.concatenate(outputs), (carried[0], carried[1])

    def activate(
        self, kind: Activation, x: mx.array, times: mx.array | None = None, scale: float = 1.0
    ) -> mx.array:
        if times is None or x.ndim != 2 or kind not in SIGMOID_TERMS:
            return super().activate(kind, x, times, scale)
        linear, cubic = SIGMOID_TERMS[kind]

        def vjp(cotangent: np.ndarray, gates: np.ndarray, factors: np.ndarray) -> np.ndarray:
            gradients = np.empty((2, *gates.shape), np.float32)
            for start, stop in query_blocks(len(gates), gates.shape[1], _VALUES_PER_BLOCK):
                x, g = gates[start:stop], cotangent[start:stop] * scale
                squares = cubic and cubic * x * x
                sigmoid = 1 / (1 + np.exp(np.minimum(-x * (linear + squares), 80)))
                g *= sigmoid
                slope = 1 + x * (1 - sigmoid) * (linear + 3 * squares)
                gradients[:, start:stop] = g * slope * factors[start:stop], g * x
            return gradients

        def forward(gates: Any, factors: Any) -> np.ndarray:
            host = self._host
            given = [y if host.xp is np else mx.array(y) for y in (gates, factors)]
            return np.asarray(host.activate(kind, *given, scale))  # type: ignore[call-arg,arg-type]

        return _call(forward, vjp, x, times)  # type: ignore[arg-type]

    def attention(
        self, q: mx.array, k: mx.array, v: mx.array, scale: float, visibility: Visibility
    ) -> mx.array:
        return _call(
            lambda *arrays: np.asarray(self._host.attention(*arrays, scale, visibility)),  # type: ignore[call-arg]
            lambda *arrays: _attention_vjp(*arrays, scale, visibility),  # type: ignore[call-arg]
            *(q, k, v),
        )


def _attention_vjp(
    cotangent: np.ndarray,
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    scale: float,
    visibility: Visibility,
) -> list[np.ndarray]:
    """For one sequence. The scores are computed again, for a key head and a block of queries."""
    (_, heads, queries, size), (_, key_heads, keys, _) = q.shape, k.shape
    group = heads // key_heads
    scaled, cotangent = (x.reshape(key_heads, group, queries, size) for x in (q * scale, cotangent))
    dq, dk, dv = (np.zeros(shape, np.float32) for shape in (scaled.shape, k.shape, v.shape))
    for start, stop in query_blocks(queries, group * keys, _SCORES_PER_BLOCK):
        seen = slice(*visibility.key_range(start, stop, queries, keys))
        mask = visibility.block_mask(start, stop, queries, keys)
        hidden = 0 if mask is None else np.tile(np.where(mask, 0, -np.inf).astype("f4"), (group, 1))
        for head in range(key_heads):
            rows, g = (x[head, :, start:stop].reshape(-1, size) for x in (scaled, cotangent))
            shares = rows @ k[0, head, seen].T
            shares += hidden
            shares -= shares.max(-1, keepdims=True)
            np.exp(shares, out=shares)
            g = g / (totals := shares.sum(-1, keepdims=True))
            dv[0, head, seen] += shares.T @ g
            slopes = g @ v[0, head, seen].T
            slopes -= np.vecdot(slopes, shares)[:, None] / totals
            slopes *= shares
            dq[head, :, start:stop] = (slopes @ k[0, head, seen]).reshape(group, -1, size)
            dk[0, head, seen] += slopes.T @ rows
    return [dq.reshape(q.shape) * scale, dk, dv]
