"""Qwen3.5's calls: a tag for the function, and one for each argument.

Strings are written bare and other values as JSON, so only the schema tells 5 from "5".
"""

import re
from collections.abc import Mapping
from typing import Any

from mlx_vischat.text.constraints.json_schema import CheckedSchema, Subschema
from mlx_vischat.text.constraints.rules import Rules, bare_string, literal
from mlx_vischat.text.constraints.tool_formats.base import (
    PYTHON_WORDS,
    ToolFormat,
    expect,
    listed_members,
    read_json,
)
from mlx_vischat.text.constraints.tools import Tool

_END = "\n</parameter>"
_ARGUMENT = re.compile(
    r"<parameter=([^\n]*)>\n(.*?)\n</parameter>\s*(?=<parameter=|</function>)", re.DOTALL
)
_NULL = {"type": "null"}
_WORDS = {"boolean": ("True", "False"), "null": ("None",)}
_TYPE_NAMES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    type(None): {"null"},
    list: {"array"},
    dict: {"object"},
    str: {"string"},
}


class TagCalls(ToolFormat):
    name = "tags"
    open, close = "<tool_call>", "</tool_call>"
    markers = (open, close)
    sample = "\n<function=probe>\n<parameter=key>\nvalue\n</parameter>\n</function>\n"

    def body_rule(self, rules: Rules, tool: Tool) -> str:
        schema = tool.schema
        forms = [_arguments_rule(rules, schema, node) for node in schema.alternatives(schema.root)]
        head = literal(f"\n<function={tool.name}>\n")
        return f'{head} ({" | ".join(forms)}) "</function>\\n"'

    def read_body(self, text: str, tools: Mapping[str, Tool]) -> tuple[str, Any, int]:
        head = expect(r"\s*<function=([^>\n]*)>\s*", text, 0)
        name, position = head[1], head.end()
        arguments: dict[str, Any] = {}
        if text.startswith("{", position):
            arguments, position = read_json(text, position)
        while name in tools and (match := _ARGUMENT.match(text, position)):
            arguments[match[1]] = _typed(match[2], tools[name].schema, match[1])
            position = match.end()
        return name, arguments, expect(r"\s*</function>", text, position).end()


def _arguments_rule(rules: Rules, schema: CheckedSchema, node: Subschema) -> str:
    members = listed_members(node)
    if members is None:
        return f'{rules.json(schema, node)} "\\n"'
    arguments = [
        f"({literal(f'<parameter={key}>' + chr(10))} {_value_rule(rules, schema, value)})"
        + ("" if required else "?")
        for key, value, required in members
    ]
    return " ".join(arguments) or '""'


def _value_rule(rules: Rules, schema: CheckedSchema, node: Subschema) -> str:
    """A value and its closing tag."""
    alternatives, end = schema.alternatives(node), literal(_END + "\n")
    if strings := _bare_strings(alternatives):
        nulls = ['"null"', '"None"'] if _NULL in alternatives else []
        return rules.terminal(f"({' | '.join(strings + nulls)}) {end}")
    forms = [rules.json(schema, {} if node is True else node)]
    for kind, words in _WORDS.items():
        forms += map(literal, words if {"type": kind} in alternatives else ())
    return f"({' | '.join(forms)}) {end}"


def _bare_strings(alternatives: list[Subschema]) -> list[str]:
    """Terminals for a value that can only be a string or null. Other values are all JSON."""
    strings = [bare_string(node, _END) for node in alternatives if node != _NULL]
    return [] if None in strings else list(filter(None, strings))


def _typed(text: str, schema: CheckedSchema, key: str) -> Any:
    alternatives = [
        alternative
        for node in schema.alternatives(schema.root)
        for alternative in schema.alternatives(node.get("properties", {}).get(key, False))
    ]
    if _bare_strings(alternatives):
        return None if _NULL in alternatives and text in ("null", "None") else text
    source = text.strip()
    try:
        value, end = (
            (PYTHON_WORDS[source], len(source)) if source in PYTHON_WORDS else read_json(source)
        )
    except ValueError:
        return text
    kinds = {node.get("type") for node in alternatives} or {None}
    return value if end == len(source) and kinds & {None, *_TYPE_NAMES[type(value)]} else text
