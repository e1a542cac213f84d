"""The time and memory that one run of a chat template may use."""

import re
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

MAX_SECONDS = 3
MAX_VALUE = 4_000_000
MAX_TOTAL = 100_000_000
MAX_INTEGER_BITS = 4_096


class OverBudgetError(Exception):
    """A template went past a limit. The message completes "The template ..."."""


class Budget:
    """Sizes count characters and items. Time is the thread's CPU time, so load has no effect."""

    def __init__(self) -> None:
        self._deadline = time.thread_time() + MAX_SECONDS
        self._left = MAX_TOTAL
        self._steps = 0

    def step(self) -> None:
        self._steps += 1
        # Reading the clock costs more than most steps do.
        if self._steps % 32 == 0 and time.thread_time() > self._deadline:
            raise OverBudgetError(f"runs for more than {MAX_SECONDS} seconds")

    def steps(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self.step()
            yield item

    def spend(self, size: int, most: int = MAX_TOTAL) -> None:
        self.step()
        self._left -= size
        if size > most or self._left < 0:
            raise OverBudgetError("builds too much text")

    def made(self, value: Any) -> Any:
        """Charge for a value that the template has built, and return it."""
        if isinstance(value, int) and value.bit_length() > MAX_INTEGER_BITS:
            raise OverBudgetError("builds too large a number")
        self.spend(size_of(value), MAX_VALUE)
        return value

    def check_growth(self, subject: Any, arguments: list[Any], *, formats: bool = False) -> None:
        """Refuse an operation before it runs, if its result could be too large.

        Repeating, padding, joining and replacing make at most the subject's size times that of the
        arguments, where a number counts as its value. With `formats`, so do digits, as in "%99d".
        """
        if not arguments:
            return
        factor = sum(abs(item) if isinstance(item, int) else size_of(item) for item in arguments)
        if formats and factor <= MAX_TOTAL:
            widths = re.findall(r"\d{1,12}", f"{subject}{arguments}")
            factor += max(map(int, widths), default=0)
        if size_of(subject) * factor > MAX_TOTAL:
            raise OverBudgetError("builds too much text")


def size_of(value: Any) -> int:
    """About the length of a value when printed. Counting stops once it is past the limit."""
    size, pending = 0, [value]
    while pending and size <= MAX_VALUE:
        item = pending.pop()
        if isinstance(item, str | bytes):
            size += len(item) + 1
        elif isinstance(item, range):
            size += len(item)
        elif isinstance(item, Collection) and type(item).__module__ == "builtins":
            size += 1 + len(item)
            pending += [*item, *item.values()] if isinstance(item, Mapping) else item
        else:
            size += 1
    return size
