"""Bring a file's tensors into memory, each by the plan that the kernel set makes for it."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import mlx.core as mx
import numpy as np
from gguf import GGML_QUANT_SIZES, dequantize
from gguf import GGMLQuantizationType as Type

from mlx_vischat.errors import MemoryLimitError, ModelFileError, UnsupportedModelError
from mlx_vischat.kernels import Kernels
from mlx_vischat.kernels.device import memory_limit
from mlx_vischat.kernels.host.matrices import HostMatrix
from mlx_vischat.kernels.mlx.matrices import Matrix
from mlx_vischat.kernels.specs import Plan
from mlx_vischat.weights.gguf_file import GGUFFile, TensorInfo

Shape = Sequence[int | None]
"""An expected shape; None stands for any length."""

_AUDIO_PREFIXES = ("a.", "mm.a.")
# A token reads one row of it, and it is half of the file, so it is not copied to the device.
_PER_LAYER_TABLE = "per_layer_token_embd.weight"


class Weights:
    """A file's tensors on one kernel set. What it returns is queued, for any thread to use."""

    def __init__(self, file: GGUFFile, kernels: Kernels) -> None:
        self.file = file
        self.kernels = kernels

    def __contains__(self, name: str) -> bool:
        return name in self.file.tensors

    def tensor(self, name: str, shape: Shape | None = None) -> TensorInfo:
        if name not in self:
            raise ModelFileError(
                f"{self.file.path} lacks the tensor {name}. Download or convert it again."
            )
        tensor = self.file.tensors[name]
        if shape is not None and not _fits(tensor.shape, shape):
            expected = ", ".join("any" if length is None else str(length) for length in shape)
            raise ModelFileError(
                f"{self.file.path}: tensor {name} has the shape {list(tensor.shape)}, but the "
                f"metadata calls for [{expected}]. Download or convert it again."
            )
        if not _can_dequantise(tensor.type):
            raise UnsupportedModelError(
                f"{self.file.path}: tensor {name} has the type {tensor.type.name}, which the gguf "
                "package can't dequantise. Use another quantisation, such as Q4_K_M."
            )
        return tensor

    def array(self, name: str, shape: Shape | None, dtype: mx.Dtype | None = None) -> mx.array:
        return self.constant(self.tensor(name, shape).floats(), dtype)

    def optional(self, name: str, shape: Shape, dtype: mx.Dtype | None = None) -> mx.array | None:
        return self.array(name, shape, dtype) if name in self else None

    def constant(self, values: np.ndarray, dtype: mx.Dtype | None = None) -> mx.array:
        array = mx.array(values).astype(dtype or self.kernels.dtype)
        mx.async_eval(array)
        return array

    def matrix(self, *sources: TensorInfo | np.ndarray, dtype: mx.Dtype | None = None) -> Matrix:
        """One matrix whose outputs are those of the sources, side by side.

        A source may also be a table of embeddings or a stack of experts. Sources share one
        product where their types allow.
        """
        tensors = [TensorInfo.of(s) if isinstance(s, np.ndarray) else s for s in sources]
        matrices = [self.plan(tensor, dtype).load(tensor) for tensor in tensors]
        return matrices[0] if len(matrices) == 1 else self.kernels.join(matrices)

    def plan(self, tensor: TensorInfo, dtype: mx.Dtype | None = None) -> Plan:
        if tensor.name == _PER_LAYER_TABLE and self.kernels.name == "mlx":
            return Plan("mapped file", 0, True, lambda table: HostMatrix([table]))
        return self.kernels.plan(tensor.type, tensor.shape, dtype or self.kernels.dtype)

    def plans(self) -> dict[str, Plan]:
        """The plan of every tensor that a model loads. It reads no weights."""
        unused = (*_AUDIO_PREFIXES, *self._unused_prefixes())
        return {
            name: self.plan(tensor)
            for name, tensor in self.file.tensors.items()
            if not name.startswith(unused)
        }

    def _unused_prefixes(self) -> list[str]:
        """Layers that only draft, and the keys and values of layers that share another's."""
        layers, drafts, sharing = (
            self.file.integer(f"{self.file.architecture}.{key}", 0, minimum=0)
            for key in ("block_count", "nextn_predict_layers", "attention.shared_kv_layers")
        )
        last = {"": drafts, "attn_k": sharing, "attn_v": sharing}
        return [
            f"blk.{i}.{part}" for part, n in last.items() for i in range(max(layers - n, 0), layers)
        ]


def _fits(actual: Sequence[int], expected: Shape) -> bool:
    return len(actual) == len(expected) and all(
        wanted in (None, length) for length, wanted in zip(actual, expected, strict=True)
    )


@functools.cache
def _can_dequantise(kind: Type) -> bool:
    try:
        dequantize(np.zeros(GGML_QUANT_SIZES[kind][1], np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def weight_bytes(file: GGUFFile, kernels: Kernels) -> int:
    return sum(plan.nbytes for plan in Weights(file, kernels).plans().values())


def require_memory(files: Sequence[GGUFFile], kernels: Kernels) -> None:
    """Raises MemoryLimitError if the weights alone exceed the machine's memory."""
    needed = sum(weight_bytes(file, kernels) for file in files)
    if needed > memory_limit():
        names = " and ".join(str(file.path) for file in files)
        raise too_large(names, f"{gigabytes(needed)} of memory on the {kernels.name} kernels")


def too_large(names: str, need: str) -> MemoryLimitError:
    return MemoryLimitError(
        f"The weights of {names} need {need}, and this machine offers {gigabytes(memory_limit())}. "
        "Use a smaller model or quantisation (`vischat models` shows what fits), or raise the "
        "limit with VISCHAT_MEMORY_GB."
    )


def gigabytes(count: float) -> str:
    return f"{count / 1e9:.3g} GB"
