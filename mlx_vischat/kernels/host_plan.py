"""How the `host` kernels hold each tensor."""

from __future__ import annotations

import math

import numpy as np
from gguf import GGMLQuantizationType as Type

from mlx_vischat.kernels.host_matrices import HostLookup, HostMatrix, uses_loops
from mlx_vischat.kernels.plan import Plan, Role, StoredTensor, file_bytes


def plan(kind: Type, shape: tuple[int, ...], role: Role) -> Plan:
    values = math.prod(shape)
    mapped = file_bytes(kind, values)
    if role != "matrix":
        return Plan("mapped file", mapped, True, lambda t: HostLookup(t.floats, t.shape[-2]))
    if kind == Type.F32:
        return Plan("mapped file", mapped, True, lambda t: HostMatrix(t.floats()))
    if kind == Type.F16 and uses_loops(values):
        return Plan("mapped file", mapped, True, lambda t: HostMatrix(t.data.view(np.float16)))
    return Plan("float32", 4 * values, True, _expanded)


def _expanded(tensor: StoredTensor) -> HostMatrix:
    weight = np.empty(tensor.shape, np.float32)
    for rows, chunk in tensor.chunks():
        weight[rows] = chunk.floats()
    return HostMatrix(weight)
