"""What every tool-call format provides, and the helpers that they share."""

import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from mlx_vischat.text.constraints.rules import Rules
from mlx_vischat.text.constraints.tools import Tool

# Templates print these values as Python does, and models copy them.
PYTHON_WORDS = {"True": True, "False": False, "None": None}


class ToolFormat(ABC):
    """A call is `open`, a body and `close`."""

    name: str
    open: str
    close: str
    sample: str
    """The body of a call of `probe` with {"key": "value"}, to recognise a template by."""
    markers: tuple[str, ...] = ()
    """Texts that may be single tokens, and must be readable even if they are control tokens."""
    separator = "\n"
    """What may stand between two calls."""
    no_call: str | None = None
    """What follows `open` when the model, made to choose, answers in text instead."""

    def is_written_in(self, text: str) -> bool:
        """Whether a prompt with the call of `probe` has it in this format."""
        return self.open + self.sample + self.close in text

    def definition(self, tool: Tool) -> dict[str, Any]:
        """The tool as this format's templates can show it."""
        return tool.definition()

    @abstractmethod
    def body_rule(self, rules: Rules, tool: Tool) -> str:
        """The grammar of a body that calls `tool` with arguments that fit its schema."""

    @abstractmethod
    def read_body(self, text: str, tools: Mapping[str, Tool]) -> tuple[str, Any, int]:
        """The name and arguments of the body that `text` starts with, and where it ends.

        Raises ValueError if there is no whole body there.
        """


def expect(pattern: str, text: str, position: int) -> re.Match[str]:
    match = re.compile(pattern, re.DOTALL).match(text, position)
    if match is None:
        raise ValueError(f"expected {pattern} at {position}")
    return match


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a JSON number")
    return number


read_json = json.JSONDecoder(parse_float=_finite, parse_constant=_finite).raw_decode
