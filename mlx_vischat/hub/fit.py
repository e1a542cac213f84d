"""Whether a model fits in this machine's memory, with its KV cache and scratch, from headers."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlx_vischat.decoder.config import read_config
from mlx_vischat.kernels import Kernels
from mlx_vischat.kernels.device import memory_limit
from mlx_vischat.vision.families import is_mmproj
from mlx_vischat.weights.gguf_file import GGUFFile
from mlx_vischat.weights.loader import Weights, gigabytes, require_memory, weight_bytes

# A cache grows with its conversation, so a model's whole context would raise a false alarm.
TYPICAL_CONTEXT = 8192
# A feed-forward holds gate, up and their product, and the GPU runs ahead of what is freed.
_ARRAYS_ALIVE = 4
_SMALLEST_CACHE, _LARGEST_CACHE = 32 << 20, 2 << 30


@dataclass(frozen=True)
class MemoryBudget:
    """In bytes. `cache` is for one conversation of `context` tokens; `scratch` is an estimate."""

    weights: int
    cache: int
    scratch: int
    limit: int
    context: int

    @property
    def needed(self) -> int:
        return self.weights + self.cache + self.scratch

    @property
    def spare(self) -> int:
        """What remains for keeping other conversations and pictures."""
        return max(0, self.limit - self.needed)


class Scratch(NamedTuple):
    """What a pass holds: the widest layer's activations, and the largest unpacked matrix."""

    per_row: int
    unpacked: int

    def of(self, rows: int) -> int:
        return rows * self.per_row + self.unpacked


def memory_budget(
    files: Sequence[GGUFFile], kernels: Kernels, context_length: int | None = None
) -> MemoryBudget:
    """For a decoder, an mmproj or both. `context_length` is the one that the user asked for."""
    cache = context = 0
    for config in (read_config(file) for file in files if not is_mmproj(file)):
        context = context_length or min(config.context_length, TYPICAL_CONTEXT)
        cache += config.cache_bytes(context, kernels)
    weights = sum(weight_bytes(file, kernels) for file in files)
    rows = {True: kernels.tower_patches, False: kernels.prefill_rows}
    scratch = max((scratch_of(f, kernels).of(rows[is_mmproj(f)]) for f in files), default=0)
    return MemoryBudget(weights, cache, scratch, memory_limit(), context)


def cache_budget(files: Sequence[GGUFFile], kernels: Kernels, spare: int | None = None) -> int:
    """Bytes for earlier prompts and pictures. Half of the spare memory stays for running ones."""
    size = sum(path.stat().st_size for file in files for path in file.paths)
    spare = memory_budget(files, kernels).spare if spare is None else spare
    return max(min(size, spare // 2, _LARGEST_CACHE), _SMALLEST_CACHE)


def check_memory(
    files: Sequence[GGUFFile], kernels: Kernels, context_length: int | None = None
) -> None:
    """Raises MemoryLimitError if the weights don't fit, and warns if nothing else would."""
    require_memory(files, kernels)
    budget = memory_budget(files, kernels, context_length)
    if budget.needed > budget.limit:
        warnings.warn(
            f"{files[0].path.name} barely fits: its weights take {gigabytes(budget.weights)}, a KV "
            f"cache of {budget.context:,} tokens {gigabytes(budget.cache)} and scratch about "
            f"{gigabytes(budget.scratch)}, and this machine offers {gigabytes(budget.limit)}. "
            "Large pictures and long conversations may be refused. Lower --max-image-tokens "
            "and --context, or use a smaller model or quantisation.",
            RuntimeWarning,
            stacklevel=2,
        )


def scratch_of(file: GGUFFile, kernels: Kernels) -> Scratch:
    plans = Weights(file, kernels).plans()
    layers = [file.tensors[name] for name in plans if "blk." in name]
    used = file.integer(f"{file.architecture}.expert_used_count", 1, minimum=0)
    widths = (max(t.shape[-2:]) * (used if len(t.shape) == 3 else 1) for t in layers)
    return Scratch(
        _ARRAYS_ALIVE * max(widths, default=0) * kernels.dtype.size,
        max((plans[tensor.name].scratch_bytes for tensor in layers), default=0),
    )
