"""How a kernel set will hold one tensor. Loading, `inspect` and the memory checks all read it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from mlx_vischat.kernels.mlx.matrices import Matrix


class StoredTensor(Protocol):
    """What a kernel set may read of a tensor. `weights.tensor.TensorInfo` describes each member."""

    @property
    def name(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def type(self) -> GGMLQuantizationType: ...
    @property
    def size(self) -> int: ...
    @property
    def data(self) -> np.ndarray: ...
    def floats(self, index: np.ndarray | slice | int = ...) -> np.ndarray: ...
    def chunks(self, values: int = ...) -> Iterator[tuple[slice, StoredTensor]]: ...


@dataclass(frozen=True)
class Plan:
    """Made from a tensor's type and shape alone, so it is known before the weights download."""

    storage: str
    """The form in memory, in words for `inspect`."""
    nbytes: int
    exact: bool
    """False if the weights are quantised again, so that even float32 would not give the file's."""
    load: Callable[[StoredTensor], Matrix]
    scratch_bytes: int = 0
    """What a product with many rows holds for a moment, beside its result."""


def is_quantised(kind: GGMLQuantizationType) -> bool:
    return GGML_QUANT_SIZES[kind][0] > 1


def file_bytes(kind: GGMLQuantizationType, values: int) -> int:
    block_values, block_bytes = GGML_QUANT_SIZES[kind]
    return values // block_values * block_bytes
