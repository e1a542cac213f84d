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
    needed, limit = sum(weight_bytes(file, kernels) for file in files), memory_limit()
    if needed > limit:
        names = " and ".join(str(file.path) for file in files)
        raise MemoryLimitError(
            f"The weights of {names} need {needed / 1e9:.3g} GB of memory on the {kernels.name} "
            f"kernels, and this machine offers {limit / 1e9:.3g} GB. Use a smaller model or "
            "quantisation, or raise the limit with VISCHAT_MEMORY_GB."
        )
