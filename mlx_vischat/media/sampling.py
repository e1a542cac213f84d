"""Which frames of a clip are taken."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

Picker = Callable[[int, float, int], np.ndarray]
"""Frame indices, given a clip's number of frames, its frame rate and the most to take."""


@dataclass(frozen=True)
class Sampling:
    """A family's way to choose frames, and how many it takes unless told otherwise."""

    pick: Picker
    max_frames: int


def two_a_second(total: int, rate: float, most: int) -> np.ndarray:
    """Qwen3-VL: at least four, from the first frame to the last."""
    count = min(max(_whole(total / rate * 2), 4), most, total)
    return np.linspace(0, total - 1, count).round().astype(int)


def pairs_each_second(total: int, rate: float, most: int) -> np.ndarray:
    """Qwen2.5-VL and Omni: two a second, at least four, and an even number."""
    count = min(max(_whole(total / rate * 2), 4), most, total)
    return evenly(total, rate, count - count % 2 or 1)


def evenly(total: int, rate: float, most: int) -> np.ndarray:
    """Gemma 4: the first frame of each of so many equal parts, whatever the clip's length."""
    count = min(most, total)
    return np.arange(count) * total // count


def one_a_second(total: int, rate: float, most: int) -> np.ndarray:
    """SmolVLM2: from the first frame to the last, but for a second at each end of a long clip."""
    duration = total / rate
    first, last = 0, total - 1
    if duration - 2 > most:
        first, last = int(rate), min(int(total - rate), last)
    return np.unique(np.linspace(first, last, min(max(round(duration), 1), most), dtype=int))


def _whole(value: float) -> int:
    """Round down, but not for the error of a division."""
    return math.floor(value + 1e-9)
