"""What the machine offers: a GPU or not, how much memory, and which precision suits it."""

from __future__ import annotations

import functools
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from mlx_vischat.errors import GPUTimeoutError, InvalidInputError, MemoryLimitError, VischatError

_DTYPES = {
    "half": mx.float16,
    "float16": mx.float16,
    "bfloat16": mx.bfloat16,
    "float32": mx.float32,
}
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_EXHAUSTED = re.compile(r"malloc|alloc(ate|ation)|memory", re.IGNORECASE)
_TIMED_OUT = re.compile(r"GPU (Timeout|Hang)|Impacting ?Interactivity|CallbackError(Timeout|Hang)")
# MLX keeps freed buffers for reuse, by default up to nearly all of the machine's memory.
_GPU_BUFFER_CACHE_BYTES = 1 << 30
_CPU_BUFFER_CACHE_BYTES = 64 << 20


def obey_gpu_switch() -> None:
    """VISCHAT_GPU=0 keeps MLX off a GPU that does not work, as in some virtual machines."""
    if os.environ.get("VISCHAT_GPU") == "0":
        mx.set_default_device(mx.cpu)


obey_gpu_switch()


def has_gpu() -> bool:
    return mx.metal.is_available() and mx.default_device() == mx.gpu


def acts_as_gpu() -> bool:
    """Whether to take a GPU's branches. VISCHAT_GPU=rehearse takes them on MLX's CPU backend."""
    return has_gpu() or os.environ.get("VISCHAT_GPU") == "rehearse"


def device_name() -> str:
    name = mx.device_info().get("device_name", "unknown")
    kind = "Metal" if has_gpu() else "CPU, rehearsing for a GPU" if acts_as_gpu() else "CPU"
    return f"{name} ({kind})"


def dtype_name(dtype: mx.Dtype) -> str:
    return str(dtype).rpartition(".")[2]


def parse_dtype(dtype: object) -> mx.Dtype:
    if dtype is None:
        return mx.float16 if acts_as_gpu() else mx.float32
    name = dtype_name(dtype) if isinstance(dtype, mx.Dtype) else str(dtype)
    if name not in _DTYPES:
        raise InvalidInputError(f"dtype is {dtype!r}. Use one of: {', '.join(_DTYPES)}.")
    return _DTYPES[name]


def memory_limit() -> int:
    """The bytes that a model may take. VISCHAT_MEMORY_GB overrides what the machine reports."""
    if override := os.environ.get("VISCHAT_MEMORY_GB"):
        try:
            return math.floor(float(override) * 1e9)
        except (ValueError, OverflowError):
            raise InvalidInputError(
                f"VISCHAT_MEMORY_GB is {override!r}. Give a number of gigabytes."
            ) from None
    if has_gpu():
        return _working_set_bytes()
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in map(Path, _CGROUP_LIMITS):
        if path.is_file() and (text := path.read_text().strip()).isdigit():
            limits.append(int(text))
    return min(limits)


@functools.cache
def set_memory_limits() -> None:
    """Bound the buffer cache and, on Metal, keep the weights from being paged out."""
    if has_gpu():
        mx.synchronize()
        mx.set_wired_limit(_working_set_bytes())
    mx.set_cache_limit(buffer_cache_bytes(memory_limit()))


def buffer_cache_bytes(spare: int) -> int:
    """How much of the memory that the weights leave is for MLX's cache of freed buffers."""
    most = _GPU_BUFFER_CACHE_BYTES if acts_as_gpu() else _CPU_BUFFER_CACHE_BYTES
    return min(max(spare, 0) // 8, most)


def limit_buffers(limit: int, cache: int) -> None:
    """Past its memory limit, MLX lets queued work finish before it allocates for more."""
    mx.set_cache_limit(cache)
    mx.set_memory_limit(max(limit - cache, 0))


@contextmanager
def reporting_exhaustion() -> Iterator[None]:
    """Turn MLX's RuntimeError for a failed allocation, or for Metal's time-out, into advice."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if _TIMED_OUT.search(str(error)):
            raise GPUTimeoutError(
                "macOS stopped the GPU because one piece of work held it for too long. Lower the "
                "image tokens (--max-image-tokens), shorten the conversation, close other programs "
                "that use the GPU, or use a smaller model."
            ) from error
        if isinstance(error, RuntimeError) and not _EXHAUSTED.search(str(error)):
            raise
        mx.clear_cache()
        raise MemoryLimitError(
            "The machine ran out of memory. Lower the image tokens, shorten the conversation, "
            "or use a smaller model."
        ) from error


def _working_set_bytes() -> int:
    return int(mx.device_info()["max_recommended_working_set_size"])


_owner: int | None = None


def require_own_process() -> None:
    """Call before any work with MLX. The first process to do so is the only one that may."""
    global _owner
    _owner = _owner or os.getpid()
    if _owner != os.getpid():
        raise VischatError(
            "This process was forked from one that had used a model, and MLX can't run after a "
            'fork. Start workers with multiprocessing.get_context("spawn"), and load the model '
            "in each."
        )


def refuse_gradient(*trees: Any) -> None:
    """The `host` kernels work through NumPy, where MLX would silently give zeros as gradients."""
    leaves: Any = tree_flatten(trees, destination={})
    try:
        # MLX has no test for being inside a transformation, but it refuses this in one.
        mx.async_eval(mx.depends(mx.array(0), [*leaves.values()]))
    except ValueError as error:
        raise InvalidInputError(
            'The host kernels have no gradients. Load the model with kernels="mlx".'
        ) from error
