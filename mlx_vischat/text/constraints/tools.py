"""The tools that a request offers to the model, and how the model may use them."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mlx_vischat.errors import InvalidInputError
from mlx_vischat.text.constraints.json_schema import CheckedSchema, json_text, unenforceable
from mlx_vischat.text.constraints.rules import check_enforceable

MAX_TOOLS = 512
# Every format writes a name without quoting it.
_NAME = re.compile(r"[\w.:/-]{1,128}")


@dataclass(frozen=True)
class Tool:
    """A function that the model may call.

    `parameters` is the JSON Schema of its arguments, which are an object. Without it, the tool
    takes none. As much of the schema is enforced as can be. Raises InvalidInputError for a bad
    name, or for a `strict` schema that can't be enforced in full.
    """

    name: str
    description: str = ""
    parameters: Mapping[str, Any] | None = field(default=None, hash=False)
    strict: bool = False
    schema: CheckedSchema = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not _NAME.fullmatch(self.name):
            raise InvalidInputError(
                f"A tool's name can't be {self.name!r:.140}. "
                "Use 1 to 128 letters, digits and the characters _ - . : /"
            )
        subject = f"The schema of the tool {self.name!r}"
        if self.parameters is not None:
            object.__setattr__(self, "parameters", json.loads(json_text(self.parameters, subject)))
        try:
            schema = self._checked(subject)
        except InvalidInputError:
            if self.strict:
                raise
            schema = CheckedSchema({"type": "object"}, subject, strict=False)
        object.__setattr__(self, "schema", schema)

    def _checked(self, subject: str) -> CheckedSchema:
        schema = CheckedSchema(self.parameters or {"properties": {}}, subject, self.strict)
        # An empty list of properties is how clients write a tool without arguments.
        stated = {key for key, value in schema.root.items() if value}
        if "properties" in schema.root and stated <= {"type", "description"}:
            schema.root.setdefault("additionalProperties", False)
        if not schema.objects():
            raise unenforceable(subject, "arguments are an object, so its type must be 'object'")
        if self.strict:
            check_enforceable(schema)
        return schema

    def definition(self) -> dict[str, Any]:
        """The tool as OpenAI's API writes it, which is what chat templates expect."""
        function: dict[str, Any] = {"name": self.name}
        if self.description:
            function["description"] = self.description
        if self.parameters is not None:
            function["parameters"] = self.parameters
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class ToolUse:
    """The tools of one request.

    `choice` says whether the reply may hold calls ("auto"), must ("required") or must not ("none").
    `name` requires one call of that tool. Without `parallel`, a reply holds one call at most.
    Raises InvalidInputError if these contradict each other or two tools share a name.
    """

    tools: Sequence[Tool]
    choice: str = "auto"
    name: str | None = None
    parallel: bool = True

    def __post_init__(self) -> None:
        names = [tool.name for tool in self.tools]
        for name, count in Counter(names).items():
            if count > 1:
                raise InvalidInputError(f"Two tools are named {name!r}. Rename one.")
        if self.required and (not names or self.choice == "none"):
            raise InvalidInputError(
                "tool_choice requires a call, but no tool may be called. Give tools, or use 'auto'."
            )
        if self.name is not None and self.name not in names:
            raise InvalidInputError(
                f"tool_choice names {self.name!r:.140}, which is not among the tools. "
                f"Use one of: {', '.join(names)}."
            )

    @property
    def required(self) -> bool:
        """Whether the reply must be a call."""
        return self.choice == "required" or self.name is not None

    @property
    def offered(self) -> list[Tool]:
        """The tools that this reply may call."""
        if self.choice == "none":
            return []
        return [tool for tool in self.tools if self.name in (None, tool.name)]
