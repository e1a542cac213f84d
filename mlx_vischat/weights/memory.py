"""How much memory a file's weights take once loaded, known from its header alone."""

from __future__ import annotations

from collections.abc import Sequence

from mlx_vischat.errors import MemoryLimitError
from mlx_vischat.kernels import Kernels
from mlx_vischat.kernels.device import memory_limit
from mlx_vischat.weights.gguf_file import GGUFFile
from mlx_vischat.weights.loader import Weights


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
