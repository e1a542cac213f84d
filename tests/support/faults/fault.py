"""A fault that can be planted in the engine."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Fault:
    name: str
    case: str  # the case that must expose it
    plant: Callable  # takes pytest's monkeypatch
    cause: str = ""  # part of the diagnosis; no other cause may be named
    layer: str = ""
    kernels: str = "host"
    also: tuple[str, ...] = ()  # parts of other true causes, for other stages or families
    families: tuple[str, ...] = ()  # those it reaches, if only a case like its own can show that
    cancelled_in: tuple[str, ...] = ()  # families whose mathematics undoes it
