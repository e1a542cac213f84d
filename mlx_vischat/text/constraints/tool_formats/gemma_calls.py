"""Gemma 4's calls: like JSON, but with bare, sorted keys and unescaped strings between markers.

A value whose schema this notation's grammar can't express is written as JSON, which is read too.
"""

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

_QUOTE = '<|"|>'
_ARRAY_KEYWORDS = {"type", "items", "minItems", "maxItems"}


class GemmaCalls(ToolFormat):
    name = "gemma4"
    open, close = "<|tool_call>", "<tool_call|>"
    sample = f"call:probe{{key:{_QUOTE}value{_QUOTE}}}"
    markers = (open, close, _QUOTE)

    def body_rule(self, rules: Rules, tool: Tool) -> str:
        return f"{literal(f'call:{tool.name}')} {_value_rule(rules, tool.schema, tool.schema.root)}"

    def read_body(self, text: str, tools: Mapping[str, Tool]) -> tuple[str, Any, int]:
        head = expect(r"\s*call:([^{\s]+)\s*(?=\{)", text, 0)
        return head[1], *_read_value(text, head.end())


def _value_rule(rules: Rules, schema: CheckedSchema, node: Subschema) -> str:
    name, is_new = rules.reserve((schema, repr(node)))
    if is_new:
        forms = [_form(rules, schema, option) for option in schema.alternatives(node)]
        rules.define(name, " | ".join(forms) or rules.json(schema, node))
    return name


def _form(rules: Rules, schema: CheckedSchema, node: Subschema) -> str:
    if (string := bare_string(node, _QUOTE)) is not None:
        return rules.terminal(f"{literal(_QUOTE)} {string} {literal(_QUOTE)}")
    if (members := listed_members(node)) is not None:
        return _object_rule(rules, schema, members)
    if node.get("type") == "array" and node.keys() <= _ARRAY_KEYWORDS:
        items, least, most = node.get("items", True), node.get("minItems", 0), node.get("maxItems")
        if not isinstance(items, list) and items is not False and most != 0:
            item = _value_rule(rules, schema, items)
            counts = f"{max(least - 1, 0)},{'' if most is None else most - 1}"
            more = "" if most == 1 else f'("," {item}){{{counts}}}'
            return f'"[" ({item} {more}){"" if least else "?"} "]"'
    if not node:
        return f"{rules.json(schema, node)} | {_form(rules, schema, {'type': 'string'})}"
    return rules.json(schema, node) + (' | "None"' if node == {"type": "null"} else "")


def _object_rule(
    rules: Rules, schema: CheckedSchema, members: list[tuple[str, Subschema, bool]]
) -> str:
    # For the members from one key on: `first` if nothing precedes them, and `later` after a comma.
    first = later = '""'
    for key, value, required in sorted(members, key=lambda member: member[0].lower())[::-1]:
        member = f"{literal(key + ':')} {_value_rule(rules, schema, value)}"
        first = rules.rule(f"{member} {later}" + ("" if required else f" | {first}"))
        later = rules.rule(f'("," {member}){"" if required else "?"} {later}')
    return f'"{{" {first} "}}"'


def _read_value(text: str, position: int) -> tuple[Any, int]:
    position = expect(r"\s*", text, position).end()
    if text.startswith(_QUOTE, position):
        start = position + len(_QUOTE)
        end = text.index(_QUOTE, start)
        return text[start:end], end + len(_QUOTE)
    if text.startswith(("{", "["), position):
        return _read_container(text, position)
    for word, value in PYTHON_WORDS.items():
        if text.startswith(word, position):
            return value, position + len(word)
    return read_json(text, position)


def _read_container(text: str, position: int) -> tuple[Any, int]:
    is_object = text[position] == "{"
    close = "}" if is_object else "]"
    keys, values = [], []
    position = expect(r".\s*", text, position).end()
    while not text.startswith(close, position):
        if is_object:
            if text.startswith(('"', _QUOTE), position):
                key, position = _read_value(text, position)
            else:
                bare = expect(r"[^:{}]+", text, position)
                key, position = bare[0].rstrip(), bare.end()
            keys.append(key)
            position = expect(r"\s*:", text, position).end()
        value, position = _read_value(text, position)
        values.append(value)
        position = expect(rf"\s*(?:,\s*|(?=\{close}))", text, position).end()
    return dict(zip(keys, values, strict=True)) if is_object else values, position + 1
