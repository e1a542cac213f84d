"""The seam between model code and the device: the only package that knows where work runs."""

from __future__ import annotations

import os
from collections.abc import Callable

from mlx_vischat.errors import InvalidInputError
from mlx_vischat.kernels.device import acts_as_gpu, require_own_process
from mlx_vischat.kernels.host import HostKernels, host_kernels
from mlx_vischat.kernels.mlx.kernels import Kernels

__all__ = ["HostKernels", "Kernels", "select_kernels"]

_KERNEL_SETS: dict[str, Callable[[object], Kernels]] = {"mlx": Kernels, "host": host_kernels}


def select_kernels(
    name: str | None = None, dtype: object = None, kv_bits: int | None = None
) -> Kernels:
    """The kernel set called `name`, else the one in VISCHAT_KERNELS, else the device's best."""
    require_own_process()
    chosen = name or os.environ.get("VISCHAT_KERNELS") or ("mlx" if acts_as_gpu() else "host")
    if chosen not in _KERNEL_SETS:
        source = "kernels" if name else "VISCHAT_KERNELS"
        raise InvalidInputError(f"{source} is {chosen!r}. Use 'mlx' or 'host'.")
    if kv_bits is None:
        return _KERNEL_SETS[chosen](dtype)
    if kv_bits != 8:
        raise InvalidInputError(f"kv_bits is {kv_bits!r}. Use 8, or leave it out.")
    if chosen != "mlx":
        raise InvalidInputError(
            "The 8-bit KV cache needs the mlx kernels, and these are the host kernels. "
            "Leave out --kv-bits (kv_bits= in Python), or set VISCHAT_KERNELS=mlx."
        )
    return Kernels(dtype, kv_bits)
