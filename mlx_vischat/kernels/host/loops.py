"""The C loops' functions and structures as ctypes sees them, and arrays as their arguments."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import sys
from collections.abc import Callable, Sequence
from ctypes import c_bool, c_char, c_float, c_long, c_void_p
from pathlib import Path
from typing import Any, cast

import mlx.core as mx
import numpy as np
from gguf import GGMLQuantizationType as Type

from mlx_vischat.kernels.device import refuse_gradient
from mlx_vischat.kernels.host.build import load_library
from mlx_vischat.kernels.mlx.sub_blocks import FORMATS, grid_of
from mlx_vischat.kernels.specs import Array

PACKED_TYPES = frozenset(
    Type[name]
    for names in (
        ("F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"),
        ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4"),
        ("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"),
    )
    for name in names
)
"""The types that c/blocks.h describes."""

_C_TYPES: dict[str, Any] = {"p": c_void_p, "l": c_long, "f": c_float}
# Each function's arguments in order: p for a pointer, l for a long and f for a float.
_ARGUMENTS = {
    "set_up_pool": "l",
    "multiply": "pll pl ppp",
    "decode_rows": "pl pl p",
    "normalise": "pl ll pp fl p",
    "activate": "pl ll pl fff p",
    "run_sublayer": "p pl pf p",
    "rotate": "p pll lll p",
    "attend": "pp pll pl p ppll l lll llp",
    "delta_rule": "pll pppp pp pp",
}
_ALLOCATING = ("multiply", "run_sublayer", "attend")
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_FLOAT32 = np.dtype(np.float32)
_as_bytes: Callable[[np.ndarray], Any] = cast(Any, c_char * 0).from_buffer


class _Structure(ctypes.Structure):
    """A C structure that starts with pointers, and keeps their targets alive.

    A target is a ctypes object, an array that is read as float32, or None for NULL.
    """

    def __init__(self, targets: Sequence[Any], *numbers: float) -> None:
        self.targets = [
            x if isinstance(x, _Structure | ctypes.Array) else floats(x) for x in targets
        ]
        super().__init__(*map(_address, self.targets), *numbers)


def _address(target: Any) -> int | None:
    if isinstance(target, _Structure | ctypes.Array):
        return ctypes.addressof(target)
    return target and target.data


def _fields(**names_by_type: str) -> list[tuple[str, Any]]:
    return [(name, _C_TYPES[t]) for t, names in names_by_type.items() for name in names.split()]


class CMatrix(ctypes.Structure):
    _fields_ = _fields(p="format weights", l="outputs row_bytes may_round rank") + _fields(p="a b")


class CLinear(_Structure):
    _fields_ = _fields(p="matrices bias", l="count inputs outputs")


class CSublayer(_Structure):
    _fields_ = _fields(p="gains post_gains first down", f="eps post_eps linear cubic")


class CHeads(_Structure):
    _fields_ = _fields(p="gains", l="queries size normalises_values is_gated", f="scale eps")


class CRotation(_Structure):
    _fields_ = _fields(p="table", l="pairs is_adjacent")


class CDeltaRule(_Structure):
    _fields_ = _fields(
        p="taps decay_rates decay_biases output_gains",
        l="key_heads value_heads size tap_count",
        f="eps",
    )


def thread_count() -> int:
    """OMP_NUM_THREADS, as for BLAS, else one for each core that this process may use."""
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    if chosen.isdecimal() and int(chosen):
        return int(chosen)
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    # A container sees all of its host's cores, whatever share of their time it is allowed.
    quota, period = _CPU_QUOTA.read_text().split() if _CPU_QUOTA.is_file() else ("max", "")
    return cores if quota == "max" else min(cores, math.ceil(int(quota) / int(period)))


@functools.cache
def load_loops(instruction_set: str) -> ctypes.CDLL:
    """The library of c/loops.c. Its calls release the GIL."""
    loops = load_library("loops.c", instruction_set)
    for name, arguments in _ARGUMENTS.items():
        function = getattr(loops, name)
        function.argtypes = [_C_TYPES[letter] for letter in arguments.replace(" ", "")]
        function.restype = c_bool if name in _ALLOCATING else None
    loops.set_up_pool(thread_count())
    return loops


@functools.cache
def format_address(kind: Type, instruction_set: str) -> int:
    """Where a weight type's `Format` lies. Only the types that files use are ever compiled."""
    library = load_library("format.c", instruction_set, kind.name)
    if kind in FORMATS and FORMATS[kind].grid_unit:
        grid = grid_of(FORMATS[kind]).tobytes()
        (c_char * len(grid)).in_dll(library, "grid").raw = grid
    return ctypes.addressof(c_char.in_dll(library, "format"))


def pointer(x: np.ndarray) -> Any:
    """An array's first value as an argument, which keeps the array alive."""
    return _as_bytes(x) if x.flags.carray else x.ctypes  # The first is quicker.


def floats(x: Array | None) -> Any:
    """As `pointer`, to contiguous float32 values. None is NULL."""
    return None if x is None else pointer(np.ascontiguousarray(x, _FLOAT32))


def strided(x: Array) -> np.ndarray:
    """Float32 values that are contiguous along the last axis, copied only if they were not."""
    values = np.asarray(x, np.float32)
    return values if values.strides[-1] == 4 else values.copy()


def as_rows(x: Array) -> np.ndarray:
    """As `strided`, with all but the last axis joined."""
    values = strided(x)
    return values if values.ndim == 2 else values.reshape(-1, values.shape[-1])


def like(x: Array, y: np.ndarray) -> Array:
    """The result y, as an MLX array if the input x was one."""
    if isinstance(x, np.ndarray):
        return y
    refuse_gradient(x)
    return mx.array(y)
