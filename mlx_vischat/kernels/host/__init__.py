"""The `host` kernel set, for machines without a GPU: C loops over the mapped file's weights."""

from __future__ import annotations

import functools
import warnings

from mlx_vischat.kernels.host.build import NO_LOOPS, CompileError, chosen_instruction_set
from mlx_vischat.kernels.host.kernels import HostKernels
from mlx_vischat.kernels.host.loops import load_loops
from mlx_vischat.kernels.host.numpy_kernels import NumpyKernels

__all__ = ["HostKernels", "NumpyKernels", "host_kernels"]


def host_kernels(dtype: object = None) -> HostKernels | NumpyKernels:
    """The C loops if they can be compiled, else NumPy, with a warning."""
    chosen = chosen_instruction_set()
    return HostKernels(dtype) if chosen != NO_LOOPS and _compiles(chosen) else NumpyKernels(dtype)


@functools.cache
def _compiles(instruction_set: str) -> bool:
    try:
        load_loops(instruction_set)
    except CompileError as error:
        warnings.warn(
            f"The CPU loops could not be compiled ({error}), so models will run many times "
            "slower. Install GCC or Clang, or name a C compiler in CC.",
            RuntimeWarning,
            stacklevel=1,
        )
        return False
    return True
