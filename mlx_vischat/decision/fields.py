"""A field of a decision: a name with its finite list of values."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Literal

Value = str | bool | int | float
Kind = Literal["enum", "boolean", "integer", "number"]
Aggregate = Literal["mode", "median", "mean"]


@dataclass(frozen=True)
class Field:
    name: str
    kind: Kind
    labels: tuple[str, ...]
    """Each value as text. Numbers are in rising order."""
    description: str = ""
    aggregate: Aggregate = "mode"
    is_range: bool = False
    """Whether the schema gave its numbers by their ends, and not one by one."""

    @property
    def is_numeric(self) -> bool:
        return self.kind in ("integer", "number")

    def value(self, index: int) -> Value:
        label = self.labels[index]
        return label if self.kind == "enum" else json.loads(label)

    def label_of(self, value: Value) -> str:
        return next(label for i, label in enumerate(self.labels) if self.value(i) == value)
