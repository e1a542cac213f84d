"""Gemma 4's calls: like JSON, but with bare keys, and unescaped strings between markers."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from mlx_vischat.text.constraints.arguments import JsonNotation, Node
from mlx_vischat.text.constraints.json_schema import CheckedSchema, Subschema
from mlx_vischat.text.constraints.rules import Rules, literal
from mlx_vischat.text.constraints.tool_formats.base import (
    PYTHON_WORDS,
    ToolFormat,
    expect,
    read_json,
)
from mlx_vischat.text.constraints.tools import Tool

_QUOTE = '<|"|>'
# A key may hold a colon, but not one that a value could follow.
_ANY_KEY = r'/[^\s:{}"<][^:{}]*(?::[^\s:{}\[<"0-9tfnN-][^:{}]*)*/'
_KEY = r'(.*?):(?=\s*(?:<\|"\|>|[{\["]|(?:-?\d[\d.eE+-]*|true|false|null|True|False|None)\s*[,}]))'
_DESCRIBED_BY = {"object": "properties", "array": "items"}
_MOST_SHOWN = 2_000


class GemmaCalls(ToolFormat):
    name = "gemma4"
    open, close = "<|tool_call>", "<tool_call|>"
    sample = f"call:probe{{key:{_QUOTE}value{_QUOTE}}}"
    markers = (open, close, _QUOTE)

    def definition(self, tool: Tool) -> dict[str, Any]:
        definition = tool.definition()
        if tool.parameters and not _is_shown({"type": "object", **tool.parameters}):
            root = {"anyOf": tool.schema.objects()}
            inlined = _inlined(tool.schema, root, (), iter(range(_MOST_SHOWN)))
            definition["function"]["parameters"] = inlined
        return definition

    def body_rule(self, rules: Rules, tool: Tool) -> str:
        return f"{literal(f'call:{tool.name}')} {_Notation(rules, tool.schema).arguments()}"

    def read_body(self, text: str, tools: Mapping[str, Tool]) -> tuple[str, Any, int]:
        head = expect(r"\s*call:([^{\s]+)\s*(?=\{)", text, 0)
        return head[1], *_read_value(text, head.end())


class _Notation(JsonNotation):
    comma, nulls = ",", ("null", "None")

    def string(self, node: Node) -> str:
        quote = literal(_QUOTE)
        return self.rules.terminal(f"{quote} {self.bare_string(node, _QUOTE)} {quote}")

    def key(self, name: str) -> str:
        return f"{name}:"

    def any_key(self, names: str) -> str:
        return f'({_ANY_KEY} & {names}) ":"'

    def usual_order(self, names: Iterable[str]) -> list[str]:
        return sorted(names, key=str.lower)


def _is_shown(node: Subschema) -> bool:
    """Whether the template can show a schema as it is. It reads only the simplest keywords."""
    if not isinstance(node, dict) or node.keys() & {"$ref", "anyOf", "oneOf", "allOf", "const"}:
        return False
    listed = node.get("properties", {})
    if not isinstance(node.get("type"), str) or not isinstance(listed, dict):
        return False
    if (
        node["type"] == "object"
        and "properties" not in node
        and node.keys() - {"type", "description"}
    ):
        return False  # It would take these keywords for properties.
    return all(map(_is_shown, [*listed.values(), *([node["items"]] if "items" in node else [])]))


def _inlined(
    schema: CheckedSchema, node: Subschema, parents: tuple[object, ...], budget: Iterator[int]
) -> Node:
    """A schema of one type, with no reference or union. Other types go in its description."""
    options = schema.alternatives(node)
    # A schema that names no type allows all, but means the one that its keywords describe.
    options.sort(key=lambda one: _DESCRIBED_BY.get(one["type"]) not in one)
    kinds = list(dict.fromkeys(one["type"] for one in options if one["type"] != "null")) or ["null"]
    alike = [one for one in options if one["type"] == kinds[0]]
    shown: Node = {"type": kinds[0]}
    notes = [one["description"] for one in options if "description" in one][:1]
    if kinds[1:]:
        notes.append(f"May also be: {', '.join(kinds[1:])}.")
    if len(alike) < len(options) and any(one["type"] == "null" for one in options):
        shown["nullable"] = True
    if alike and all("enum" in one for one in alike):
        shown["enum"] = [value for one in alike for value in one["enum"]]
        if kinds[0] != "string":
            notes.append(f"One of {json.dumps(shown['enum'])}.")
    if notes:
        shown["description"] = " ".join(notes)
    # A recursive schema is shown down to where it repeats.
    alike = [one for one in alike if _shape(one) not in parents and next(budget, None) is not None]
    parents += tuple(map(_shape, alike))
    if items := [one["items"] for one in alike if one.get("items") and kinds[0] == "array"]:
        shown["items"] = _inlined(schema, {"anyOf": items}, parents, budget)
    if kinds[0] == "object":
        listed = [one.get("properties", {}) for one in alike]
        shown["properties"] = {
            key: _inlined(schema, {"anyOf": [p[key] for p in listed if key in p]}, parents, budget)
            for key in dict.fromkeys(key for properties in listed for key in properties)
        }
        shown["required"] = [
            key
            for key in shown["properties"]
            if all(key in one.get("required", ()) for one in alike)
        ]
    return shown


def _shape(node: Node) -> object:
    return node.get("properties"), node.get("items")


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
                position = expect(r"\s*:", text, position).end()
            else:
                bare = expect(_KEY, text, position)
                key, position = bare[1], bare.end()
            keys.append(key)
        value, position = _read_value(text, position)
        values.append(value)
        position = expect(rf"\s*(?:,\s*|(?=\{close}))", text, position).end()
    return dict(zip(keys, values, strict=True)) if is_object else values, position + 1
