"""A projection or a feed-forward with its norms and residual, bound once into one C call.

A small model's token is hundreds of operations of microseconds each, so Python's share matters.
"""

from __future__ import annotations

import ctypes
from itertools import accumulate, pairwise

import mlx.core as mx
import numpy as np

from mlx_vischat.kernels.host.loops import CLinear, CSublayer, floats, pointer
from mlx_vischat.kernels.host.matrices import PackedMatrix
from mlx_vischat.kernels.mlx.compiled import SIGMOID_TERMS
from mlx_vischat.kernels.specs import GatedFeedForward, JoinedProjection, Norm, Projection

Layer = Projection | JoinedProjection | GatedFeedForward


class Sublayer:
    """It holds a layer's weights and not the layer, so the layer can be its weak key."""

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
