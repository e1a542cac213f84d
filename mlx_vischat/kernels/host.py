"""The `host` kernel set: the hot operations in BLAS and NumPy, for machines without a GPU.

MLX's Linux wheel multiplies matrices about a hundred times slower than NumPy's BLAS does.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
from gguf import GGMLQuantizationType
from threadpoolctl import ThreadpoolController

from mlx_vischat.kernels import host_plan
from mlx_vischat.kernels.attention import Visibility, query_blocks
from mlx_vischat.kernels.chains import SIGMOID_TERMS
from mlx_vischat.kernels.host_matrices import FEW_ROWS, flat_view, loops, uses_loops, view
from mlx_vischat.kernels.matrices import JoinedMatrix, Matrix
from mlx_vischat.kernels.mlx_kernels import Kernels, Result
from mlx_vischat.kernels.plan import Plan, Role
from mlx_vischat.kernels.rotary import Rotary, Rotation
from mlx_vischat.kernels.specs import Activation

# Blocks that fit in a core's cache.
_SCORES_PER_BLOCK = 1 << 19
_VALUES_PER_BLOCK = 1 << 16
_LARGE_PASS_BYTES = 256 * 256 * 3
_SAFE_TOTAL = 1e25


class HostKernels(Kernels):
    name = "host"
    batches_sequences = False

    def __init__(self, dtype: object = None) -> None:
        super().__init__(dtype)
        self.dtype = mx.float32  # BLAS has no half precision.
        self.prefill_rows = 1024

    def describe(self) -> str:
        """BLAS's choice of kernels can halve the speed, so it is named."""
        blas = _blas().info()
        names = {f"{one['internal_api']} {one.get('architecture') or ''}".strip() for one in blas}
        return ", ".join([super().describe(), *sorted(names)])

    def plan(
        self, kind: GGMLQuantizationType, shape: tuple[int, ...], role: Role, dtype: mx.Dtype
    ) -> Plan:
        return host_plan.plan(kind, shape, role)

    def join(self, matrices: Sequence[Matrix]) -> Matrix:
        return JoinedMatrix(matrices)

    def run_passes(
        self, run: Callable[[np.ndarray], Result], batches: Sequence[np.ndarray]
    ) -> list[Result]:
        """A pass for each core: BLAS would share out the products, but nothing in between."""
        if len(batches) < 2 or batches[0].size < _LARGE_PASS_BYTES:
            return super().run_passes(run, batches)
        blas = _blas()
        cores = max((library["num_threads"] for library in blas.info()), default=1)
        results: list[Result] = []
        even = len(batches) - len(batches) % cores
        for group in filter(len, (batches[:even], batches[even:])):
            with blas.limit(limits=max(1, cores // len(group))):
                results += _pool(cores).map(run, group)
        return results

    def matmul(self, a: mx.array, b: mx.array) -> mx.array:
        return mx.array(view(a) @ view(b))

    def rms_norm(self, x: mx.array, weight: mx.array | None, eps: float) -> mx.array:
        return mx.array(_normalise(view(x), None if weight is None else view(weight), eps))

    def layer_norm(
        self, x: mx.array, weight: mx.array | None, bias: mx.array | None, eps: float
    ) -> mx.array:
        values = flat_view(x)
        gain, offset = (None if array is None else view(array) for array in (weight, bias))

        def normalise(rows: slice, y: np.ndarray) -> None:
            np.subtract(values[rows], values[rows].mean(-1, keepdims=True), out=y)
            _normalise(y, gain, eps, y)
            if offset is not None:
                y += offset

        return _by_rows(x, normalise)

    def activate(
        self, kind: Activation, x: mx.array, times: mx.array | None = None, scale: float = 1.0
    ) -> mx.array:
        linear, cubic = SIGMOID_TERMS[kind]
        values, factors = flat_view(x), None if times is None else flat_view(times)

        def activate(rows: slice, y: np.ndarray) -> None:
            # sigmoid(z) is (1 + tanh(z / 2)) / 2, which can't overflow.
            block = values[rows]
            if cubic:
                np.square(block, out=y)
                y *= cubic / 2
                y += linear / 2
                y *= block
            else:
                np.multiply(block, linear / 2, out=y)
            np.tanh(y, out=y)
            y += 1
            y *= block
            y *= scale / 2
            if factors is not None:
                y *= factors[rows]

        return _by_rows(x, activate)

    def rotation(self, rotary: Rotary, positions: np.ndarray) -> Rotation:
        """Each value times its cosine, plus its partner times a signed sine."""
        angles, pairs = rotary.angles(positions), np.arange(len(rotary.periods))
        first, second = (
            (2 * pairs, 2 * pairs + 1) if rotary.adjacent else (pairs, pairs + len(pairs))
        )
        partners = np.empty(2 * len(pairs), int)
        partners[first], partners[second] = second, first
        cos, sin = np.empty((2, len(angles), len(partners)), np.float32)
        cos[:, first] = cos[:, second] = np.cos(angles)
        sin[:, first], sin[:, second] = -np.sin(angles), np.sin(angles)

        def turn(x: mx.array) -> mx.array:
            values = view(x)
            y = values.take(partners, axis=-1)
            y *= sin
            y += values[..., : len(partners)] * cos
            if len(partners) < values.shape[-1]:
                y = np.concatenate([y, values[..., len(partners) :]], axis=-1)
            return mx.array(y)

        return turn

    def attention(
        self, q: mx.array, k: mx.array, v: mx.array, scale: float, visibility: Visibility
    ) -> mx.array:
        mx.eval(q, k, v)
        batch, queries, keys = q.shape[0], q.shape[2], k.shape[2]
        if batch * queries == 1 and visibility.mask is None and uses_loops(k.size):
            seen = slice(*visibility.key_range(0, 1, 1, keys))
            return mx.array(
                loops().attend(view(q), view(k)[0, :, seen], view(v)[0, :, seen], scale)
            )
        if queries <= FEW_ROWS and (visibility.causal or visibility.mask is not None):
            # The compiled loops multiply a short pass. BLAS's workers, once woken, would go on
            # spinning on their cores.
            with _blas().limit(limits=1):
                return _attend_in_blocks(q, k, v, scale, visibility)
        return _attend_in_blocks(q, k, v, scale, visibility)


@functools.cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@functools.cache
def _pool(threads: int) -> ThreadPoolExecutor:
    """Kept for good, since MLX gives every new thread a stream that outlives it."""
    return ThreadPoolExecutor(threads, thread_name_prefix="vischat-tower")


def _by_rows(like: mx.array, fill: Callable[[slice, np.ndarray], None]) -> mx.array:
    """An array of the same shape, which `fill` writes a block of rows at a time."""
    result = np.empty(like.shape, np.float32)
    rows = result.reshape(-1, like.shape[-1])
    for start, stop in query_blocks(len(rows), rows.shape[1], _VALUES_PER_BLOCK):
        fill(slice(start, stop), rows[start:stop])
    return mx.array(result)


def _normalise(
    values: np.ndarray, gain: np.ndarray | None, eps: float, out: np.ndarray | None = None
) -> np.ndarray:
    squares = np.vecdot(values, values)
    # One row, as in decoding, is quicker as a scalar.
    total = squares.flat[0] if squares.size == 1 else squares[..., None]
    y = np.multiply(values, (total / values.shape[-1] + eps) ** -0.5, out=out)
    if gain is not None:
        y *= gain
    return y


def _attend_in_blocks(
    q: mx.array, k: mx.array, v: mx.array, scale: float, visibility: Visibility
) -> mx.array:
    batch, heads, queries, size = q.shape
    kv_heads, keys = k.shape[1:3]
    group = heads // kv_heads
    all_q = (view(q) * np.float32(scale)).reshape(batch, kv_heads, group, queries, size)
    all_k, all_v = view(k), view(v)
    # Laid out by row, as the caller will want it.
    result = np.empty((batch, queries, kv_heads, group, size), np.float32)
    by_head = result.transpose(0, 2, 3, 1, 4)
    # Fewer than 64 queries at a time would starve the matrix products.
    for start, stop in query_blocks(queries, group * keys, max(_SCORES_PER_BLOCK, 64 * keys)):
        first, last = visibility.key_range(start, stop, queries, keys)
        mask = visibility.block_mask(start, stop, queries, keys)
        penalty = None if mask is None else np.where(mask, np.float32(0), np.float32(-np.inf))
        scores_per_head = batch * group * (stop - start) * (last - first)
        for low, high in query_blocks(kv_heads, scores_per_head, _SCORES_PER_BLOCK):
            by_head[:, low:high, :, start:stop] = _attend(
                all_q[:, low:high, :, start:stop],
                all_k[:, low:high, first:last],
                all_v[:, low:high, first:last],
                penalty,
            )
    return mx.array(result.reshape(batch, queries, heads, size)).swapaxes(1, 2)


def _attend(q: np.ndarray, k: np.ndarray, v: np.ndarray, penalty: np.ndarray | None) -> np.ndarray:
    """q is [batch, kv heads, group, rows, size]: a group's queries share one product."""
    # Scores are rarely near the limits of exp, so two passes over them are saved until they are.
    for shifts in (False, True):
        scores = q.reshape(*q.shape[:2], -1, q.shape[-1]) @ k.swapaxes(-1, -2)
        if penalty is not None:
            by_row = scores.reshape(*q.shape[:-1], -1)
            by_row += penalty
        if shifts:
            scores -= scores.max(-1, keepdims=True)
        with np.errstate(over="ignore", invalid="ignore"):
            totals = np.exp(scores, out=scores) @ np.ones((scores.shape[-1], 1), np.float32)
        if totals.min() > 1 / _SAFE_TOTAL and totals.max() < _SAFE_TOTAL:
            break
    mixed = scores @ v
    mixed /= totals
    return mixed.reshape(q.shape)
