"""The base class of every layer: an MLX module that knows when it was last changed."""

from __future__ import annotations

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_vischat.kernels.device import refuse_gradient


class Module(nn.Module):
    """Whatever is derived from weights (a trace, a cached prompt) is kept with their `version`.

    Modules compare and hash by identity, so they can be weak keys. A subclass may be a dataclass.
    """

    changes = 0
    """How often any module has been changed."""
    is_quantised = False
    _changed_at = _version = _version_at = 0

    __hash__, __eq__, __ne__ = object.__hash__, object.__eq__, object.__ne__  # type: ignore[assignment]

    def __post_init__(self) -> None:
        super().__init__()

    @property
    def version(self) -> int:
        """A number that rises when anything in this module's tree is assigned or updated."""
        if (now := Module.changes) != self._version_at:
            self._version = max(getattr(module, "_changed_at", 0) for module in self.modules())
            self._version_at = now
        return self._version

    def __setitem__(self, key: str, value: Any) -> None:
        if isinstance(value, mx.array) and "kernels" in vars(self) and self.kernels.name == "host":
            refuse_gradient(value)
        super().__setitem__(key, value)
        # MLX finds children in `__getattr__`, which would cost a small model a tenth of its speed.
        vars(self).pop(key, None)
        if isinstance(value, nn.Module):
            vars(self)[key] = value
        self._mark_changed()

    def __delitem__(self, key: str) -> None:
        self[key] = None
        super().__delitem__(key)

    def __setattr__(self, key: str, value: Any) -> None:
        super().__setattr__(key, value)
        if not key.startswith("_"):
            self._mark_changed()

    # These two may only change lists, or modules of other classes.
    def update(self, parameters: dict, strict: bool = True) -> nn.Module:  # type: ignore[override]
        self._mark_changed()
        return super().update(parameters, strict)

    def update_modules(self, modules: dict, strict: bool = True) -> nn.Module:
        self._mark_changed()
        return super().update_modules(modules, strict)

    @staticmethod
    def trainable_parameter_filter(module: nn.Module, key: str, value: Any) -> bool:
        """Packed bits have no gradient, so they stay out even after `unfreeze()`."""
        is_quantised = getattr(module, "is_quantised", False)
        return not is_quantised and nn.Module.trainable_parameter_filter(module, key, value)

    def _mark_changed(self) -> None:
        self._changed_at = Module.changes = Module.changes + 1
