"""The grammar of a tool's arguments, in the notation of a model's template.

llguidance's own JSON grammar fixes the order of keys, and knows only JSON's notation. So objects
and arrays are written here, and only numbers and JSON strings are left to it. A keyword that no
grammar can express is left out.
"""

import json
import math
import re
from collections.abc import Iterable
from typing import Any

from llguidance import regex_to_lark

from mlx_vischat.text.constraints.json_schema import CheckedSchema, Subschema
from mlx_vischat.text.constraints.rules import ANY_TEXT, Rules, fault_of, literal, without

Node = dict[str, Any]

_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_STRING_KEYWORDS = ("minLength", "maxLength", "format", "pattern")
_JSON_CHARACTER = r'(?:[^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u00[01][0-9a-fA-F])'
# A rule's parameter has 64 bits: a flag for each key that was written, and then a counter.
_FLAGS, _COUNTER, _MOST_COUNTED = 55, "[55:64]", 511

_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-9])|(?:0[13-9]|1[0-2])-30|(?:0[13578]|1[02])-31)"
_TIME = r"(?:[01]\d|2[0-3]):[0-5]\d:(?:[0-5]\d|60)(?:\.\d+)?(?:[zZ]|[+-](?:[01]\d|2[0-3]):[0-5]\d)"
_BYTE = r"(?:25[0-5]|(?:2[0-4]|1\d|[1-9])?\d)"
_LABEL = r"[a-zA-Z0-9](?:[a-zA-Z0-9-]*[a-zA-Z0-9])?"
_FORMATS = {
    "date": rf"\d{{4}}-{_DAY}",
    "time": _TIME,
    "date-time": rf"\d{{4}}-{_DAY}[tT]{_TIME}",
    "duration": r"P(?:(?:\d+[YMWD])+|(?:\d+[YMWD])*T(?:\d+(?:\.\d+)?[HMS])+)",
    "uuid": r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_BYTE}(?:\.{_BYTE}){{3}}",
    "ipv6": rf"(?:[0-9a-fA-F]{{0,4}}:){{2,8}}(?:[0-9a-fA-F]{{0,4}}|{_BYTE}(?:\.{_BYTE}){{3}})",
    "hostname": rf"{_LABEL}(?:\.{_LABEL})*",
    "email": rf"[\w!#$%&'*+/=?^`{{|}}~.-]+@{_LABEL}(?:\.{_LABEL})*",
    "uri": r"[a-zA-Z][a-zA-Z0-9+.-]*:[\w!#$%&'()*+,/:;=?@\[\]~.-]*",
}
_PATTERN_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)


class JsonNotation:
    """Writes the rules for one schema's values as templates write JSON. Subclasses differ."""

    brackets, comma = ("{", "}"), ", "
    nulls: tuple[str, ...] = ("null",)

    def __init__(self, rules: Rules, schema: CheckedSchema) -> None:
        self.rules, self.schema = rules, schema

    def arguments(self) -> str:
        return self.rules.rule(" | ".join(map(self.object, self.schema.objects())))

    def value(self, node: Subschema) -> str:
        name, is_new = self.rules.reserve((type(self), self.schema, repr(node)))
        if is_new:
            options = self.schema.alternatives(node) or self.schema.alternatives(True)
            self.rules.define(name, " | ".join(map(self.form, options)))
        return name

    def form(self, node: Node) -> str:
        """The values of one of a schema's alternatives."""
        match node["type"]:
            case "object":
                return self.object(node)
            case "array":
                return self._array(node)
            case "string":
                return self.string(node)
            case "null":
                return one_of(self.nulls)
        if "enum" in node or node["type"] == "boolean":
            return one_of(map(json.dumps, node.get("enum", (True, False))))
        return self._number(node)

    def string(self, node: Node) -> str:
        if "enum" in node:
            return one_of(json.dumps(text, ensure_ascii=False) for text in node["enum"])
        if node.keys() & _STRING_KEYWORDS:
            return self._by_llguidance(node, _STRING_KEYWORDS)
        return f'/"{_JSON_CHARACTER}*"/'

    def key(self, name: str) -> str:
        """The text that comes before a member's value."""
        return f"{json.dumps(name, ensure_ascii=False)}: "

    def any_key(self, names: str) -> str:
        """A terminal like `key`, for the names that the terminal `names` matches."""
        return f'"\\"" (/{_JSON_CHARACTER}*/ & {names}) "\\": "'

    def usual_order(self, names: Iterable[str]) -> list[str]:
        return list(names)

    def object(self, node: Node) -> str:
        """Members in any order, each once, and all the required ones.

        Past the flags, required keys must come in their usual order, and others may repeat.
        """
        listed, wanted = node.get("properties", {}), node.get("required", ())
        names = self.usual_order(dict.fromkeys([*listed, *wanted]))
        required = [name for name in names if name in wanted]
        optional = [n for n in listed if n not in wanted and self.schema.alternatives(listed[n])]
        members = [
            (literal(self.key(name)), self.value(self.schema.member(node, name)))
            for name in required + optional
        ] + self._unlisted(node, names)
        is_open = len(members) > len(required + optional)

        # The counter counts the required keys past the flags, or else the keys not required.
        least = node.get("minProperties", 0) - len(required)
        most = node.get("maxProperties", math.inf) - len(required)
        possible = min(most, _MOST_COUNTED if is_open else len(optional))
        if (
            most < 0
            or least > possible
            or (len(required) > _FLAGS and (least > 0 or most < math.inf))
        ):
            self.schema.give_up("its bounds on the number of properties can't be met")
            least, most = 0, math.inf
        first, later = (self.rules.reserve(object())[0] for _ in range(2))
        steps = []
        for number, (_, value) in enumerate(members):
            has_flag = number < min(_FLAGS, len(required + optional))
            change, test = (
                (f"set_bit({number})", f"bit_clear({number})") if has_flag else ("_", "true")
            )
            rest = f"{value} {later}"
            if number < len(required) and not has_flag:
                change, test = f"incr({_COUNTER})", f"eq({_COUNTER}, {number - _FLAGS})"
            elif number >= len(required) and (least > 0 or most < _MOST_COUNTED):
                test = f"and({test}, lt({_COUNTER}, {most}))" if most < _MOST_COUNTED else test
                # With one alternative, llguidance 1.9 would inline this rule and lose the count.
                counted = f"{rest}::incr({_COUNTER}) %if lt({_COUNTER}, {_MOST_COUNTED})"
                body = f"{counted} | {rest}::_ %if eq({_COUNTER}, {_MOST_COUNTED})"
                rest = self.rules.reserve(object())[0]
                self.rules.define(f"{rest}::_", body)
            steps.append(f"{rest}::{change} %if {test}")
        flags = f"is_ones([0:{min(len(required), _FLAGS)}])" if required else "true"
        complete = f"and({flags}, ge({_COUNTER}, {max(least, len(required) - _FLAGS, 0)}))"

        for name, comma in ((first, ""), (later, self.comma)):
            # The comma is part of the key, so that none can come when no key is left.
            lines = [
                f"{self.rules.terminal(f'{literal(comma)} {key}')} {step}"
                for (key, _), step in zip(members, steps, strict=True)
            ]
            self.rules.define(f"{name}::_", "\n | ".join([*lines, f'"" %if {complete}']))
        opening, closing = map(literal, self.brackets)
        return self.rules.rule(f"{opening} {first}::0x0 {closing}")

    def _unlisted(self, node: Node, listed: list[str]) -> list[tuple[str, str]]:
        """(key, value) for the members that `properties` does not list."""
        by_pattern = [
            (self.pattern(pattern), value)
            for pattern, value in node.get("patternProperties", {}).items()
        ]
        rest = " & ".join([ANY_TEXT, *(f"~{names}" for names, _ in by_pattern if names)])
        unlisted = f" & ~{one_of(map(self.key, listed))}" if listed else ""
        return [
            (f"(({self.any_key(names or ANY_TEXT)}){unlisted})", self.value(value))
            for names, value in [*by_pattern, (rest, node.get("additionalProperties", True))]
            if self.schema.alternatives(value)
        ]

    def _array(self, node: Node) -> str:
        leading, rest = node.get("prefixItems", []), node.get("items", True)
        most = node.get("maxItems", math.inf)
        most = most if self.schema.alternatives(rest) else min(most, len(leading))
        least = min(node.get("minItems", 0), most)
        items = [self.value(item) for item in (leading or [rest])[: min(most, len(leading) or 1)]]
        comma, tail = literal(self.comma), ""
        if most > len(items):
            counts = f"{max(least - len(items), 0)},{'' if most == math.inf else most - len(items)}"
            tail = f"({comma} {self.value(rest)}){{{counts}}}"
        for number, item in reversed(list(enumerate(items))):
            tail = self.rules.rule(f"{comma if number else ''} {item} {tail}")
            tail += "" if number < least else "?"
        return self.rules.rule(f'"[" {tail} "]"')

    def _number(self, node: Node) -> str:
        forms = [self._by_llguidance(node, _NUMBER_KEYWORDS)]
        if node["type"] == "number" and "multipleOf" not in node:
            # Python writes these with an exponent, which llguidance bars once there is a bound.
            low = max(node.get(key, -math.inf) for key in ("minimum", "exclusiveMinimum"))
            high = min(node.get(key, math.inf) for key in ("maximum", "exclusiveMaximum"))
            for sign, near, far in (("", low, high), ("-", -high, -low)):
                for exponent, start, end in (
                    ("-(?:0[5-9]|[1-9][0-9])", 0, 1e-4),
                    (r"\+(?:1[6-9]|[2-9][0-9])", 1e15, math.inf),
                ):
                    if near <= start and end <= far and (low, high) != (-math.inf, math.inf):
                        forms.append(rf"/{sign}[1-9](?:\.[0-9]+)?e{exponent}/")
        return " | ".join(forms)

    def _by_llguidance(self, node: Node, keywords: tuple[str, ...]) -> str:
        """A number or a JSON string, with each keyword that llguidance can add to the others."""
        kept = {"type": node["type"]}
        for key in filter(node.__contains__, keywords):
            if not fault_of(
                f'start: " " value\nvalue: %json {json.dumps(kept | {key: node[key]})}'
            ):
                kept[key] = node[key]
        return self.rules.json(self.schema, kept)

    def bare_string(self, node: Node, end: str) -> str:
        """A terminal for the strings of `node` as they are, without quotes. None holds `end`."""
        if texts := [text for text in node.get("enum", ()) if end not in text]:
            return one_of(texts)
        terms = []
        if node.keys() & {"minLength", "maxLength"}:
            terms.append(f"/(?s:.{{{node.get('minLength', 0)},{node.get('maxLength', '')}}})/")
        if node.get("format") in _FORMATS:
            terms.append(f"/{regex_to_lark(_FORMATS[node['format']], 'dw')}/")
        if "pattern" in node:
            terms.append(self.pattern(node["pattern"]))
        kept = without(end)
        for term in filter(None, terms):
            if fault_of(f'start: " " TEXT\nTEXT: ({kept} & {term}) {literal(end)}'):
                self.schema.give_up("a string's bounds and pattern are too costly together")
            else:
                kept += f" & {term}"
        return f"({kept})"

    def pattern(self, pattern: str) -> str:
        """A terminal for the texts in which `pattern` finds a match, or "" if there is none."""
        branches: list[list[str]] = [[]]
        depth = 0
        for piece in _PATTERN_PIECE.findall(pattern):
            depth += (piece == "(") - (piece == ")")
            if piece == "|" and not depth:
                branches.append([])
            else:
                branches[-1].append(piece)
        wholes, has_inner_anchor = [], False
        for pieces in branches:
            starts, ends = pieces[:1] == ["^"], pieces[-1:] == ["$"]
            inner = pieces[starts : len(pieces) - ends]
            has_inner_anchor |= "^" in inner or "$" in inner
            wholes.append("(?s:.*)" * (not starts) + "".join(inner) + "(?s:.*)" * (not ends))
        terminal = f"/(?:{regex_to_lark('|'.join(wholes), 'dw')})/"
        if has_inner_anchor or fault_of(f'start: " " TEXT\nTEXT: {terminal}'):
            self.schema.give_up(f"this model's notation can't hold the pattern {pattern!r:.80}")
            return ""
        return terminal


def one_of(texts: Iterable[str]) -> str:
    return f"({' | '.join(map(literal, texts))})"
