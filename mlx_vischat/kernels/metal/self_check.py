"""A custom kernel runs only after it has agreed with its plain version on this machine's GPU."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Hashable, Sequence

import mlx.core as mx
import numpy as np

from mlx_vischat.kernels.device import dtype_name, has_gpu

Probe = Callable[..., tuple[Sequence[mx.array], Sequence[mx.array]]]
"""Given a dtype and a variant, the kernel's and the plain version's results on one input."""

# Of the largest result. Plain versions round between steps, and the newest GPUs multiply in TF32.
_TOLERANCES = {"float32": 2e-3, "float16": 4e-3, "bfloat16": 3e-2}


class SelfCheck:
    """One kernel's record of passes and failures. `variants` are all that `probe` takes."""

    def __init__(self, name: str, probe: Probe, variants: Sequence[tuple[Hashable, ...]]) -> None:
        self.name, self.probe, self.variants = name, probe, variants
        self._passed: set[tuple[Hashable, ...]] = set()
        self._failure: str | None = None

    @property
    def is_switched_off(self) -> bool:
        return os.environ.get("VISCHAT_METAL_KERNELS") == "0"

    def passes(self, dtype: mx.Dtype, *variant: Hashable) -> bool:
        """Whether to use the kernel. One failure retires it for every dtype and variant."""
        if self._failure or not has_gpu() or self.is_switched_off:
            return False
        if (dtype, *variant) in self._passed:
            return True
        self._failure = self._fault(dtype, variant)
        if self._failure:
            warnings.warn(
                f"The {self.name} Metal kernel {self._failure}. MLX's stock operations run in "
                "its place: the results are the same, but slower.",
                RuntimeWarning,
                stacklevel=2,
            )
            return False
        self._passed.add((dtype, *variant))
        return True

    def faults(self, dtype: mx.Dtype) -> list[str]:
        """What goes wrong in each variant that fails. This needs a GPU."""
        found = (self._fault(dtype, variant) for variant in self.variants)
        return list(dict.fromkeys(filter(None, found)))

    def describe(self) -> str:
        if self._failure:
            return f"{self.name} fell back (it {self._failure})"
        if self.is_switched_off:
            return f"{self.name} switched off"
        return f"{self.name} {'in use' if self._passed else 'not needed so far'}"

    def _fault(self, dtype: mx.Dtype, variant: Sequence[Hashable]) -> str | None:
        name = dtype_name(dtype)
        try:
            # Metal compiles a kernel when its result is first evaluated.
            got, wanted = (_values(results) for results in self.probe(dtype, *variant))
        except (RuntimeError, ValueError) as error:
            lines = str(error).splitlines() or [type(error).__name__]
            cause = next((line for line in lines if "error:" in line), lines[0])
            return f"failed to compile or run in {name}: {cause.strip().rstrip('.')}"
        gap = np.abs(got - wanted).max() / np.abs(wanted).max()
        return None if gap <= _TOLERANCES[name] else f"disagreed with plain MLX in {name}"


def _values(results: Sequence[mx.array]) -> np.ndarray:
    flat = mx.concatenate([result.astype(mx.float32).flatten() for result in results])
    mx.eval(flat)
    return np.array(flat)
