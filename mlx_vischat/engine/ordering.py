"""Requests end in any order. This gives their last events in the order of the requests."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from mlx_vischat.engine.engine import Update
from mlx_vischat.engine.events import Event, LastEvent


class InOrder:
    def __init__(self) -> None:
        self._early: dict[int, LastEvent] = {}
        self._next = 0

    @classmethod
    def of(cls, updates: Iterable[Update]) -> Iterator[LastEvent]:
        order = cls()
        for _, number, event in updates:
            yield from order.add(number, event)

    def add(self, number: int, event: Event) -> Iterator[LastEvent]:
        """The events that are due now."""
        if isinstance(event, LastEvent):
            self._early[number] = event
        while self._next in self._early:
            self._next += 1
            yield self._early.pop(self._next - 1)
