"""Qwen3.5's calls: a tag for the function, and one for each argument.

Strings are written bare and other values as JSON, so only the schema tells 5 from "5".
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mlx_vischat.text.constraints.arguments import JsonNotation, Node, one_of
from mlx_vischat.text.constraints.json_schema import CheckedSchema, Subschema
from mlx_vischat.text.constraints.rules import Rules, literal, matches
from mlx_vischat.text.constraints.tool_formats.base import (
    PYTHON_WORDS,
    ToolFormat,
    expect,
    read_json,
)
from mlx_vischat.text.constraints.tools import Tool

_END = "\n</parameter>"
_VALUE = r">\n(.*?)\n</parameter>\s*(?=<parameter=|</function>)"
_OPEN_ENDED = {"minLength", "maxLength", "pattern"}


class TagCalls(ToolFormat):
    name = "tags"
    open, close = "<tool_call>", "</tool_call>"
    markers = (open, close)
    sample = "\n<function=probe>\n<parameter=key>\nvalue\n</parameter>\n</function>\n"

    def body_rule(self, rules: Rules, tool: Tool) -> str:
        head = literal(f"\n<function={tool.name}>\n")
        return f'{head} {_Notation(rules, tool.schema).arguments()} "\\n"'

    def read_body(self, text: str, tools: Mapping[str, Tool]) -> tuple[str, Any, int]:
        head = expect(r"\s*<function=([^>\n]*)>\s*", text, 0)
        name, position = head[1], head.end()
        arguments: dict[str, Any] = {}
        if text.startswith("{", position):
            arguments, position = read_json(text, position)
        if name in tools:
            schema = tools[name].schema
            listed = [key for node in schema.objects() for key in node.get("properties", ())]
            keys = "|".join([*map(re.escape, sorted(listed, key=len, reverse=True)), r"[^\n]*"])
            argument = re.compile(f"<parameter=({keys}){_VALUE}", re.DOTALL)
            while match := argument.match(text, position):
                arguments[match[1]] = _typed(match[2], schema, match[1])
                position = match.end()
        return name, arguments, expect(r"\s*</function>", text, position).end()


class _Notation(JsonNotation):
    """The arguments themselves. Arrays and objects within them are JSON."""

    brackets, comma = ("", "</function>"), ""

    def key(self, name: str) -> str:
        return f"<parameter={name}>\n"

    def any_key(self, names: str) -> str:
        return f'"<parameter=" (/[^\\n>]+/ & {names}) ">\\n"'

    def value(self, node: Subschema) -> str:
        """A value and its closing tag."""
        options = self.schema.alternatives(node) or self.schema.alternatives(True)
        strings = [one for one in options if one["type"] == "string"]
        others = [one for one in options if one["type"] != "string"]
        texts = [word for one in others for word in _words(one)]
        in_json = [one for one in others if not _words(one)]
        if in_json and any(one.keys() & _OPEN_ENDED for one in strings):
            # The lexer never goes back, so it would lose JSON that began like such a string.
            self.schema.give_up("this model's notation can't tell a bounded string from JSON")
            strings = [{}]
        terms = [self.bare_string(one, _END) for one in strings] + (
            [one_of(texts)] if texts else []
        )
        end = literal(_END + "\n")
        forms = [self.rules.terminal(f"({' | '.join(terms)}) {end}")] if terms else []
        is_any_text = any(not one.keys() & {*_OPEN_ENDED, "enum", "format"} for one in strings)
        if in_json and not is_any_text:
            forms.append(f"{JsonNotation(self.rules, self.schema).value({'anyOf': in_json})} {end}")
        return self.rules.rule(" | ".join(forms))


def _words(node: Node) -> list[str]:
    """The texts of a scalar that has few values, in JSON and as Python prints them."""
    values = node.get("enum", {"null": [None], "boolean": [True, False]}.get(node["type"], []))
    return [write(value) for value in values for write in (json.dumps, str)]


def _typed(text: str, schema: CheckedSchema, key: str) -> Any:
    """JSON's reading of `text` if the schema allows that, or else the text."""
    options = schema.alternatives({"anyOf": [schema.member(one, key) for one in schema.objects()]})
    others = [one for one in options if one["type"] != "string"]
    source = text.strip()
    source = json.dumps(PYTHON_WORDS[source]) if source in PYTHON_WORDS else source
    with suppress(ValueError):
        value, end = read_json(source)
        if end < len(source) or isinstance(value, str) or (options and not others):
            return text
        rules = Rules(schema.subject)
        if others == options or (
            text == text.strip()
            and matches(rules.grammar(JsonNotation(rules, schema).value({"anyOf": others})), source)
        ):
            return value
    return text
