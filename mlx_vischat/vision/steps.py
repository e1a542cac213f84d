"""Work that pauses between bounded pieces, so that its caller can do other things, or stop."""

from collections.abc import Generator
from typing import TypeAlias, TypeVar

Result = TypeVar("Result")
Steps: TypeAlias = Generator[None, None, Result]
"""Yields after each piece of work, and returns the result."""


def finish(steps: Steps[Result]) -> Result:
    """Run all the pieces."""
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value
