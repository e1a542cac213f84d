"""Mistral's calls: [TOOL_CALLS]name[ARGS]{...}. Nothing closes one but the end of its JSON."""

from collections.abc import Mapping
from typing import Any

from mlx_vischat.text.constraints.arguments import JsonNotation
from mlx_vischat.text.constraints.rules import Rules, literal
from mlx_vischat.text.constraints.tool_formats.base import ToolFormat, expect, read_json
from mlx_vischat.text.constraints.tools import Tool

_ID = "[A-Za-z0-9]{9}"


class MistralCalls(ToolFormat):
    """Ministral 3's format. Mistral Small 3.2 may put an id before the arguments."""

    name = "mistral"
    open, close = "[TOOL_CALLS]", ""
    markers = (open, "[CALL_ID]", "[ARGS]")
    sample = '[ARGS]{"key": "value"}'

    def is_written_in(self, text: str) -> bool:
        return f"{self.open}probe" in text and self.sample in text

    def body_rule(self, rules: Rules, tool: Tool) -> str:
        arguments = JsonNotation(rules, tool.schema).arguments()
        head = rules.terminal(f'{literal(tool.name)} ("[CALL_ID]" /{_ID}/)? "[ARGS]"')
        return f"{head} {arguments}"

    def read_body(self, text: str, tools: Mapping[str, Tool]) -> tuple[str, Any, int]:
        head = expect(r"\s*([^\s\[]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*", text, 0)
        return head[1], *read_json(text, head.end())
