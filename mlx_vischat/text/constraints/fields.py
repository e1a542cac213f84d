"""What a model is told of a schema's fields, and which of their values it copies as text.

A grammar that demands 2026-01-05 or 12.75 from a model that is reading "5 Jan 2026" or "12,75"
makes it write 5012-01-01 or 1275. So such a value is asked for as a string, and
`text/reply/values.py` converts it.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

from mlx_vischat.errors import InvalidInputError
from mlx_vischat.text.constraints.json_schema import CheckedSchema, Subschema
from mlx_vischat.text.message import Message
from mlx_vischat.text.reply.values import (
    DATE_ORDERS,
    NUMBER_PATTERN,
    CopiedValue,
    JsonPath,
)

_LONGEST_DATE = 60
# Longer lists and descriptions would crowd the question out of the context.
_MOST_CHOICES, _LONGEST_NOTE = 50, 4_000
# References can describe a tree of any size. The values beyond these limits are not copied.
_MOST_NODES, _MOST_LEVELS = 2_000, 12
_CONSTRAINS_PARTS = frozenset(
    {"$ref", "allOf", "anyOf", "oneOf", "const", "enum", "patternProperties", "prefixItems"}
)
_SIGN_BOUNDS: tuple[dict[str, int], ...] = ({}, {"minimum": 0}, {"exclusiveMinimum": 0})


def with_fields(messages: Sequence[Message], schema: Mapping[str, Any]) -> list[Message]:
    """The messages, with each field's name, description and choices after the last question."""
    told, fields = list(messages), dict.fromkeys(_described(schema, schema))
    asking = [index for index, message in enumerate(messages) if message.role == "user"]
    if fields and asking:
        about = f" {schema['description']}" if schema.get("description") else ""
        copying = " Copy dates and numbers as they are written." if with_copies(schema)[1] else ""
        # Given one field a line, a small model writes the descriptions as the values.
        text = f"\nAnswer in JSON with {', '.join(fields)}.{about}{copying}"
        told[asking[-1]] = replace(told[asking[-1]], content=[*told[asking[-1]].content, text])
    return told


def _described(node: Any, root: Mapping[str, Any]) -> Iterator[str]:
    if isinstance(node, list):
        for item in node:
            yield from _described(item, root)
    elif isinstance(node, Mapping):
        fields = node.get("properties")
        for name, field in fields.items() if isinstance(fields, Mapping) else ():
            notes = "; ".join(dict.fromkeys(_notes(field, root)))
            yield _quoted(name) + (f" ({notes})" if notes else "")
            yield from _described(field, root)
        for key in ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"):
            yield from _described(node.get(key), root)
        yield from _described(list(_definitions(node).values()), root)


def _notes(field: Any, root: Mapping[str, Any], follow: bool = True) -> Iterator[str]:
    if not isinstance(field, Mapping):
        return
    if field.get("description"):
        yield str(field["description"])[:_LONGEST_NOTE].strip().removesuffix(".")
    if isinstance(choices := field.get("enum"), list) and len(choices) <= _MOST_CHOICES:
        yield " or ".join(map(_quoted, choices))
    for part in [field.get("items"), *field.get("anyOf", ()), *field.get("allOf", ())]:
        yield from _notes(part, root, follow)
    if follow and "$ref" in field:
        name = str(field["$ref"]).rpartition("/")[2]
        yield from _notes(_definitions(root).get(name), root, follow=False)


def _definitions(node: Mapping[str, Any]) -> Mapping[str, Any]:
    found = node.get("$defs") or node.get("definitions")
    return found if isinstance(found, Mapping) else {}


def _quoted(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def with_copies(schema: Mapping[str, Any]) -> tuple[Mapping[str, Any], dict[JsonPath, CopiedValue]]:
    """The schema for the grammar, with strings for the copied values, and where those lie.

    A value is not copied if a union lets another string stand in its place, since the two could
    not be told apart. Raises InvalidInputError for a schema past the limits.
    """
    checked = CheckedSchema(schema, "json_schema")
    kinds: dict[JsonPath, set[CopiedValue | None]] = defaultdict(set)
    untyped: set[JsonPath] = set()
    nullable: set[JsonPath] = set()

    def survey(path: JsonPath, node: dict[str, Any]) -> dict[str, Any]:
        kind = node.get("type")
        if kind == "null":
            nullable.add(path)
        elif kind in (None, "object", "array"):
            untyped.add(path)  # Any value may lie here or below.
        elif (copied := _copied(node)) or kind == "string":
            kinds[path].add(copied)
        return node

    _map_values(checked, survey)
    copies = {
        path: value._replace(nullable=path in nullable)
        for path, (value, *others) in kinds.items()
        if value and not others and all(path[:end] not in untyped for end in range(len(path) + 1))
    }

    def as_string(path: JsonPath, node: dict[str, Any]) -> dict[str, Any]:
        if path not in copies or not _copied(node):
            return node
        if node["type"] == "string":
            return {"type": "string", "maxLength": _LONGEST_DATE}
        sign = "" if copies[path].bound else "-?"
        return {"type": "string", "pattern": f"^{sign}{NUMBER_PATTERN}$"}

    if copies:
        rewritten = checked.standalone(_map_values(checked, as_string))
        with suppress(InvalidInputError):  # It can outgrow the limits that the schema kept.
            CheckedSchema(rewritten, "json_schema")
            return rewritten, copies
    return schema, {}


def _copied(node: dict[str, Any]) -> CopiedValue | None:
    rest = _constraints(node)
    kind = rest.pop("type", None)
    if kind == "number" and rest in _SIGN_BOUNDS:
        return CopiedValue("number", bound=next(iter(rest), ""))
    form = rest.pop("format", None)
    if kind != "string" or form not in ("date", "time", "date-time") or rest:
        return None
    if (order := node.get("x-date-order")) not in (None, *DATE_ORDERS):
        raise InvalidInputError(
            f"x-date-order is {order!r:.40}. Give one of {', '.join(DATE_ORDERS)}."
        )
    return CopiedValue(form, (order,) if order else DATE_ORDERS)


def _map_values(
    schema: CheckedSchema, change: Callable[[JsonPath, dict[str, Any]], dict[str, Any]]
) -> Subschema:
    """The schema's root, with `change` applied to each part that has no parts of its own."""
    visits = count()

    def visit(node: Subschema, path: JsonPath, refs: tuple[str, ...], order: Any) -> Subschema:
        is_too_far = len(path) + len(refs) > _MOST_LEVELS or next(visits) > _MOST_NODES
        if not isinstance(node, dict) or node.get("$ref") in refs or is_too_far:
            if node is not False:
                change(path, {})
            return node
        order = node.get("x-date-order", order)
        within = partial(visit, path=path, refs=refs, order=order)
        keys = _constraints(node).keys() - {"discriminator"}
        if keys == {"$ref"}:
            target = schema.target(node["$ref"])
            changed = within(target, refs=(*refs, node["$ref"]))
            return node if changed == target else changed
        for key in ("anyOf", "oneOf", "allOf"):
            if keys == {key} and (key == "anyOf" or "discriminator" in node or len(node[key]) == 1):
                return node | {key: list(map(within, node[key]))}
        if isinstance(node.get("type"), list):
            sides = [node | {"type": kind} for kind in node["type"]]
            changed = list(map(within, sides))
            return node if changed == sides else {"anyOf": changed}
        if not keys & _CONSTRAINS_PARTS and node.get("type") != "null":
            if isinstance(fields := node.get("properties"), dict):
                parts = {name: within(fields[name], path=(*path, name)) for name in fields}
                return node | {"properties": parts}
            if isinstance(node.get("items"), dict):
                return node | {"items": within(node["items"], path=(*path, None))}
        return change(path, node | {"x-date-order": order} if order else node)

    return visit(schema.root, (), (), None)


def _constraints(node: dict[str, Any]) -> dict[str, Any]:
    return {key: node[key] for key in node if key != "description" and not key.startswith("x-")}
