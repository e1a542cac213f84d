"""The text that tells a model when each view of a clip was taken."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta

from mlx_vischat.vision.soft_tokens import Timeline

Stamps = Callable[[Timeline], list[str]]
"""The text before each view, and then the text after the last."""

_SMALL_NUMBERS = (  # noqa: SIM905
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen"
).split()
_TENS = ("", "", "twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")


def qwen_stamps(timeline: Timeline) -> list[str]:
    return [*(f"<{time:.1f} seconds>" for time in timeline.times), ""]


def gemma_stamps(timeline: Timeline) -> list[str]:
    first, *rest = (f"{_clock(time)} " for time in timeline.times)
    return [first, *(f" {stamp}" for stamp in rest), ""]


def smolvlm_stamps(timeline: Timeline) -> list[str]:
    count, length = in_words(len(timeline.times)), timedelta(seconds=int(timeline.duration + 1e-6))
    opening = f"You are provided the following series of {count} frames from a {length} [H:MM:SS] video.\n"  # noqa: E501
    first, *rest = (f"\nFrame from {_clock(time)}:" for time in timeline.times)
    return [opening + first, *rest, "\n\n"]


def in_words(number: int) -> str:
    """British English, as SmolVLM2 was trained on: "one hundred and twenty-one"."""
    if number < 20:
        return _SMALL_NUMBERS[number]
    if number < 100:
        tens, rest = divmod(number, 10)
        return _TENS[tens] + (f"-{in_words(rest)}" if rest else "")
    size, name = (100, "hundred") if number < 1000 else (1000, "thousand")
    count, rest = divmod(number, size)
    joint = " and " if rest < 100 else ", "
    return f"{in_words(count)} {name}" + (joint + in_words(rest) if rest else "")


def _clock(seconds: float) -> str:
    return "{:02d}:{:02d}".format(*divmod(int(seconds), 60))
