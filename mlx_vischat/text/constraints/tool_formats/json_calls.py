"""Calls whose arguments are JSON: Qwen's format, and ours for models that were taught none."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from mlx_vischat.text.constraints.arguments import JsonNotation
from mlx_vischat.text.constraints.rules import Rules, literal
from mlx_vischat.text.constraints.tool_formats.base import ToolFormat, expect, read_json
from mlx_vischat.text.constraints.tools import Tool, ToolUse
from mlx_vischat.text.message import ToolCall


class JsonCalls(ToolFormat):
    """The format of Qwen2.5, Qwen3 and Qwen3-VL."""

    name = "json"
    open, close = "<tool_call>", "</tool_call>"
    markers = (open, close)
    sample = '\n{"name": "probe", "arguments": {"key": "value"}}\n'

    def body_rule(self, rules: Rules, tool: Tool) -> str:
        head = literal(f'\n{{"name": "{tool.name}", "arguments": ')
        return f'{head} {JsonNotation(rules, tool.schema).arguments()} "}}\\n"'

    def read_body(self, text: str, tools: Mapping[str, Tool]) -> tuple[str, Any, int]:
        call, end = read_json(text, expect(r"\s*(?=\{)", text, 0).end())
        arguments = call.get("arguments", {})
        if isinstance(arguments, str):
            arguments, _ = read_json(arguments)
        return str(call.get("name")), arguments, end


class PlainCalls(ToolFormat):
    """One line of JSON, for templates without tools. It also writes their earlier calls."""

    name = "plain"
    open, close = '{"tool":', "}"
    sample = ' "probe", "arguments": {"key": "value"}'
    # A small model likes to start a new line, and would then have to write another call.
    separator = " "
    # A small model never starts a call by itself, so it is made to name a tool, or "none".
    no_call = ' "none"}\nAnswer:'

    def body_rule(self, rules: Rules, tool: Tool) -> str:
        head = literal(f' "{tool.name}", "arguments": ')
        return f"{head} {JsonNotation(rules, tool.schema).arguments()}"

    def read_body(self, text: str, tools: Mapping[str, Tool]) -> tuple[str, Any, int]:
        head = expect(r'\s*"([^"]*)"\s*,\s*"arguments"\s*:\s*', text, 0)
        return head[1], *read_json(text, head.end())

    def write_call(self, call: ToolCall) -> str:
        return _json({"tool": call.name, "arguments": dict(call.arguments)})

    def write_result(self, name: str, content: Sequence[Any]) -> tuple[Any, ...]:
        # Without the last sentence, a small model only repeats its call.
        return (f"The tool {name} returned: ", *content, "\nNow answer in plain words.")

    def instructions(self, use: ToolUse) -> str:
        """The text for the system message."""
        lines = ["You can call these tools:"]
        lines += [_json(tool.definition()["function"]) for tool in use.offered]
        if not use.required:
            lines.append(_json({"name": "none", "description": "Chat or answer without a tool."}))
        return "\n".join([*lines, 'Reply with JSON: {"tool": "NAME", "arguments": {...}}'])


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
