"""Tell apart GGUF files that have the same shape: one model at two precisions, or two models."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
from gguf import GGMLQuantizationType, dequantize

from mlx_vischat.weights.gguf_file import GGUFFile, TensorInfo

# From the most telling to the least. Size labels are left out: an mmproj's counts its own weights.
_IDENTITIES = (
    ("uuid",),
    ("name",),
    ("source.repo_url",),
    ("source.url",),
    ("basename", "finetune", "version"),
    ("base_model.0.repo_url",),
    ("base_model.0.name",),
    ("basename",),
)
# Bounds on what storing a row in each type does to it, relative to the row's norm.
_ROUNDING = {"F32": 1e-6, "F16": 2**-10, "BF16": 2**-7, "Q8_0": 0.025}
_COARSE_ROUNDING = 0.25
_UNDERFLOW = 2.0**-17  # what a block can lose when its F16 scale is subnormal
_SAMPLED_ROWS = 8


def named_like(decoder: GGUFFile, mmprojs: Sequence[GGUFFile]) -> list[GGUFFile]:
    """The mmproj files whose general.* metadata agrees best with the decoder's; all, if none do."""
    agreeing = list(mmprojs)
    for keys in _IDENTITIES:
        wanted = _identity(decoder, keys)
        if wanted[0]:
            agreeing = [file for file in agreeing if _identity(file, keys) == wanted] or agreeing
    return agreeing


def same_shapes(first: GGUFFile, second: GGUFFile) -> bool:
    return first.architecture == second.architecture and _shapes(first) == _shapes(second)


def same_weights(first: GGUFFile, second: GGUFFile) -> bool:
    """Whether a sample of every tensor agrees, as far as the two files' types allow."""
    return same_shapes(first, second) and all(
        _same_values(tensor, second.tensors[name]) for name, tensor in first.tensors.items()
    )


def main_type(file: GGUFFile) -> str:
    """The type of most of its matrices, leaving out F32, which every precision mixes in."""
    counts = Counter(tensor.type.name for tensor in file.tensors.values())
    del counts["F32"]
    return counts.most_common(1)[0][0] if counts else "F32"


def _identity(file: GGUFFile, keys: Sequence[str]) -> list[str]:
    values = (str(file.metadata.get(f"general.{key}", "")) for key in keys)
    return [re.sub(r"[\s_-]", "", value).casefold() for value in values]


def _shapes(file: GGUFFile) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in file.tensors.items()}


def _same_values(first: TensorInfo, second: TensorInfo) -> bool:
    rows = _sample(first), _sample(second)
    if first.type == second.type and np.array_equal(*rows):
        return True
    try:
        a, b = _values(rows[0], first.type), _values(rows[1], second.type)
    except NotImplementedError:
        return False
    rounding = sum(_ROUNDING.get(tensor.type.name, _COARSE_ROUNDING) for tensor in (first, second))
    allowed = rounding * np.linalg.norm(a) + _UNDERFLOW * np.sqrt(a.size)
    return bool(np.linalg.norm(a - b) <= allowed)


def _sample(tensor: TensorInfo) -> np.ndarray:
    rows = tensor.data.reshape(-1, tensor.data.shape[-1])
    return np.ascontiguousarray(rows[:: max(1, len(rows) // _SAMPLED_ROWS)])


def _values(rows: np.ndarray, kind: GGMLQuantizationType) -> np.ndarray:
    return dequantize(rows, kind).astype(np.float64)
