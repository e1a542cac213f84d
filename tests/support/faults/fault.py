"""A fault that can be planted in the engine."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Fault:
    name: str
    case: str  # the case that must expose it
    plant: Callable  # takes pytest's monkeypatch
    cause: str = ""  # part of the diagnosis
    layer: str = ""
    kernels: str = "host"
