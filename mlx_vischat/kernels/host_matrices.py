"""Weight matrices as the `host` kernels hold them."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import platform
from collections.abc import Callable
from types import ModuleType

import mlx.core as mx
import numpy as np

from mlx_vischat.kernels.matrices import Matrix

# Up to this many rows, BLAS does not repay widening the weights for it.
FEW_ROWS = 128
# Smaller matrices do not repay the compiler's start.
_LARGE_VALUES = 1 << 16
_BLOCK_VALUES = 1 << 22


def view(x: mx.array) -> np.ndarray:
    return np.array(x, copy=False)


def flat_view(x: mx.array) -> np.ndarray:
    values = np.array(x, copy=False)
    return values if values.ndim == 2 else values.reshape(-1, values.shape[-1])


def uses_loops(values: int) -> bool:
    """Whether an array of this size goes to the compiled loops, as float16 matrices need."""
    return values >= _LARGE_VALUES and _can_compile()


@functools.cache
def _can_compile() -> bool:
    if importlib.util.find_spec("numba") is None:
        return False
    features = importlib.import_module("llvmlite.binding").get_host_cpu_features()
    return platform.machine() in ("aarch64", "arm64") or bool(features.get("f16c"))


@functools.cache
def loops() -> ModuleType:
    return importlib.import_module("mlx_vischat.kernels.host_loops")


class HostMatrix(Matrix):
    """`weight` is float32, or float16 where `uses_loops` allows."""

    def __init__(self, weight: np.ndarray) -> None:
        super().__init__(len(weight))
        self.weight = weight
        if uses_loops(weight.size):
            loops()  # Attention will need them, and the wait belongs to loading, not to a reply.
        self._half = loops() if weight.dtype == np.float16 else None
        self._bits = weight.view(np.uint16)

    def __call__(self, x: mx.array, bias: mx.array | None = None) -> mx.array:
        inputs = flat_view(x)
        if self._half is None:
            y = inputs @ self.weight.T
        elif len(inputs) <= FEW_ROWS:
            y = self._half.multiply(inputs, self._bits)
        else:
            y = self._widened_in_blocks(inputs, self._half)
        if bias is not None:
            y += view(bias)
        return mx.array(y if x.ndim == 2 else y.reshape(*x.shape[:-1], -1))

    def rows(self, ids: mx.array) -> mx.array:
        return mx.array(self.weight[view(ids)].astype(np.float32, copy=False))

    def _widened_in_blocks(self, inputs: np.ndarray, half: ModuleType) -> np.ndarray:
        outputs, width = self.weight.shape
        y = np.empty((len(inputs), outputs), np.float32)
        scratch = np.empty((min(outputs, max(1, _BLOCK_VALUES // width)), width), np.float32)
        for start in range(0, outputs, len(scratch)):
            bits = self._bits[start : start + len(scratch)]
            half.widen(bits, scratch)
            np.matmul(inputs, scratch[: len(bits)].T, out=y[:, start : start + len(bits)])
        return y


class HostLookup(Matrix):
    """A table or a stack of experts that stays in its file; only the entries used are unpacked."""

    def __init__(
        self, entries_as_floats: Callable[[np.ndarray | int], np.ndarray], outputs: int
    ) -> None:
        super().__init__(outputs)
        self._source = entries_as_floats

    def rows(self, ids: mx.array) -> mx.array:
        return mx.array(self._source(view(ids)))

    def routed(self, x: mx.array, experts: mx.array, is_sorted: bool) -> mx.array:
        inputs, chosen = view(x), view(experts)
        products = [inputs[chosen == e] @ self._source(int(e)).T for e in np.unique(chosen)]
        return mx.array(np.concatenate(products)[np.argsort(np.argsort(chosen, kind="stable"))])
