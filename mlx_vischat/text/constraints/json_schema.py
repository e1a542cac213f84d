"""Check a JSON Schema against the limits, and put it in the form that grammars are built from.

llguidance compiles schemas recursively in native code, where too deep a schema ends the process.
So every limit is checked here first.
"""

import json
from collections.abc import Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any
from urllib.parse import unquote

from mlx_vischat.errors import InvalidInputError

MAX_CHARACTERS = 200_000
MAX_NESTING = 64
MAX_REFERENCE_LEVELS = 200
MAX_PARTS = 5_000
MAX_PROPERTIES = 500
MAX_COUNT = 10_000
MAX_PATTERN_LENGTH = 1_000
MAX_PATTERNS = 100
# llguidance compares every two of an object's key patterns.
MAX_KEY_PATTERNS = 8
# No reply is this long, so an upper bound from here on, such as 2**31 - 1, bounds nothing.
_UNREACHABLE = 1_000_000

# A schema is a dict, or True or False.
Subschema = Any

_HOLDS_MAP = ("properties", "patternProperties")
_HOLDS_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "not")
_COMBINES = ("allOf", "anyOf", "oneOf")
_COUNTS = ("minItems", "minLength", "minProperties", "maxItems", "maxLength", "maxProperties")
# These say nothing about which values fit. `x-guidance` would set llguidance's own options.
_IGNORED = frozenset(
    {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
    | {"$comment", "$schema", "$id", "$anchor", "$defs", "definitions", "x-guidance"}
)
# Nor do these keywords with these values, which llguidance would refuse.
_NO_EFFECT: dict[str, list[Any]] = {
    "uniqueItems": [False],
    "propertyNames": [True, {}, {"type": "string"}],
    "format": ["binary", "directory-path", "file-path", "password", "path"],
}


def unenforceable(subject: str, cause: str) -> InvalidInputError:
    return InvalidInputError(f"{subject} can't be enforced: {cause}. Correct or remove that part.")


def json_text(value: object, subject: str) -> str:
    """A dict as JSON. Raises InvalidInputError if it is not JSON or is nested too deeply."""
    if not isinstance(value, Mapping):
        raise InvalidInputError(f"{subject} is a {type(value).__name__}. Give a dict.")
    try:
        text = json.dumps(dict(value), allow_nan=False, ensure_ascii=False)
        text.encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInputError(f"{subject} is not JSON ({error}). Use plain values.") from None
    if any(depth > MAX_NESTING for depth, _ in _containers(dict(value))):
        raise InvalidInputError(
            f"{subject} is nested more than {MAX_NESTING} levels deep. Make it flatter."
        )
    return text


class CheckedSchema:
    """A schema within the limits, without annotations, and with all references in one table.

    An object that lists its properties gets no others unless the schema asks for them. Small models
    otherwise invent keys without end.
    """

    def __init__(self, schema: object, subject: str) -> None:
        text = json_text(schema, subject)
        self.subject = subject
        self._limit(len(text), MAX_CHARACTERS, "characters")
        self._source = json.loads(text)
        self._anchors = {
            str(node["$anchor"]): node
            for _, node in _containers(self._source)
            if isinstance(node, dict) and "$anchor" in node
        }
        self._references: list[str] = []
        self._parts: list[dict[str, Any]] = []
        self._patterns: set[str] = set()
        # For the root and then each definition: the definitions that it names, and how deep down.
        self._links: list[dict[int, int]] = [{}]
        self.root = self._copy(self._source, 1)
        self._definitions: list[Subschema] = []
        for reference in self._references:  # Copying a definition can add references.
            self._links.append({})
            self._definitions.append(self._copy(self._look_up(reference), 1))
        self._limit(_reference_levels(self._links), MAX_REFERENCE_LEVELS, "levels of $ref")
        self._close_objects()

    def target(self, reference: str) -> Subschema:
        """The definition that a `$ref` within `root` names."""
        return self._definitions[int(reference.rpartition("/")[2])]

    def alternatives(self, node: Subschema) -> list[Subschema]:
        """Schemas of which a value must fit one: references followed and unions opened."""
        found, seen, pending = [], set(), [node]
        while pending:
            node = pending.pop()
            keys = set(node) if isinstance(node, dict) else set()
            if keys == {"$ref"}:
                if node["$ref"] not in seen:
                    seen.add(node["$ref"])
                    pending.append(self.target(node["$ref"]))
            elif keys == {"anyOf"}:
                pending += node["anyOf"]
            elif "type" in keys and isinstance(node["type"], list):
                pending += [node | {"type": kind} for kind in node["type"]]
            elif node is not False:
                found.append({} if node is True else node)
        return found[::-1]

    def standalone(self, node: Subschema) -> dict[str, Any]:
        """A part of `root`, with the definitions that it needs."""
        definitions, pending = {}, [node]
        while pending:
            part = pending.pop()
            if isinstance(part, dict):
                pending += _children(part)
                if "$ref" in part and (name := part["$ref"].rpartition("/")[2]) not in definitions:
                    definitions[name] = self.target(name)
                    pending.append(definitions[name])
        return {**node, "$defs": definitions}

    def _limit(self, count: float, most: int, what: str) -> None:
        if count > most:
            raise unenforceable(self.subject, f"it has more than {most:,} {what}")

    def _copy(self, node: Subschema, level: int) -> Subschema:
        if isinstance(node, list):
            return [self._copy(item, level) for item in node]
        if not isinstance(node, dict):
            return node
        copy = {
            k: v for k, v in node.items() if k not in _IGNORED and v not in _NO_EFFECT.get(k, ())
        }
        if level > 1 and copy == {"not": {}}:  # How Zod writes that a value may be left out.
            return False
        self._parts.append(copy)
        self._limit(len(self._parts), MAX_PARTS, "subschemas")
        self._check_sizes(copy)
        for key, value in copy.items():
            if key in _HOLDS_MAP and isinstance(value, dict):
                copy[key] = {name: self._copy(item, level + 1) for name, item in value.items()}
            elif key in _HOLDS_SCHEMAS + _COMBINES:
                copy[key] = self._copy(value, level + 1)
            elif key == "$ref":
                if value not in self._references:
                    self._references.append(value)
                number, links = self._references.index(value), self._links[-1]
                links[number + 1] = max(level, links.get(number + 1, 0))
                copy[key] = f"#/$defs/{number}"
        return copy

    def _check_sizes(self, node: dict[str, Any]) -> None:
        for key in _COUNTS:
            if isinstance(count := node.get(key), int | float):
                if key.startswith("max") and count >= _UNREACHABLE:
                    del node[key]
                else:
                    # A string's length is counted as it is written, and costs nothing to compile.
                    self._limit(count, _UNREACHABLE if "Length" in key else MAX_COUNT, f"as {key}")
        for key in ("properties", "required", "prefixItems", *_COMBINES):
            if isinstance(node.get(key), dict | list):
                self._limit(len(node[key]), MAX_PROPERTIES, f"entries in one {key}")
        patterns = [str(node["pattern"])] if "pattern" in node else []
        if isinstance(by_key := node.get("patternProperties"), dict):
            self._limit(len(by_key), MAX_KEY_PATTERNS, "entries in one patternProperties")
            patterns += by_key
        self._patterns.update(patterns)
        self._limit(len(self._patterns), MAX_PATTERNS, "patterns")
        self._limit(
            max(map(len, patterns), default=0), MAX_PATTERN_LENGTH, "characters in a pattern"
        )

    def _look_up(self, reference: object) -> Subschema:
        if not isinstance(reference, str) or not reference.startswith("#"):
            raise unenforceable(
                self.subject, f"$ref {reference!r:.80} is outside it, and vischat does not fetch"
            )
        anchor, *steps = unquote(reference[1:]).split("/")
        try:
            node = self._anchors[anchor] if anchor else self._source
            for step in steps:
                key = step.replace("~1", "/").replace("~0", "~")
                node = node[int(key) if isinstance(node, list) else key]
        except (LookupError, ValueError, TypeError):
            raise unenforceable(self.subject, f"$ref {reference!r:.80} names nothing") from None
        return node

    def _close_objects(self) -> None:
        if any(map(_needs_open_objects, self._parts)):
            return
        for part in self._parts:
            listed, required = part.get("properties"), part.get("required", [])
            if (
                isinstance(listed, dict)
                and listed
                and isinstance(required, list)
                and all(str(key) in listed for key in required)
                and not part.keys() & {"minProperties", "const", "enum"}
            ):
                part.setdefault("additionalProperties", False)


def _needs_open_objects(node: dict[str, Any]) -> bool:
    """Whether closing the objects that this combines would change what it means."""
    # Closed alternatives can exclude each other where the open ones overlap.
    if "allOf" in node or ("oneOf" in node and "discriminator" not in node):
        return True
    # Where several schemas describe one object, each must leave room for the others' keys.
    combined = node.keys() & {*_COMBINES, "$ref"}
    return bool(combined) and node.keys() - {"type", "discriminator"} > combined


def _reference_levels(links: list[dict[int, int]]) -> int:
    """How deep a chain of references from the root can go, passing each definition once at most."""
    others = {number: named.keys() - {number} for number, named in enumerate(links)}
    levels: dict[int, int] = {}
    try:
        for number in TopologicalSorter(others).static_order():
            levels[number] = max((links[number][n] + levels[n] for n in others[number]), default=0)
    except CycleError:
        return sum(max(named.values(), default=0) for named in links)
    return levels[0]


def _children(node: dict[str, Any]) -> Iterator[Subschema]:
    for key, value in node.items():
        if key in _HOLDS_MAP and isinstance(value, dict):
            yield from value.values()
        elif key in _HOLDS_SCHEMAS + _COMBINES:
            yield from value if isinstance(value, list) else [value]


def _containers(value: object) -> Iterator[tuple[int, Any]]:
    """Every dict and list within a JSON value, with its depth."""
    pending = [(1, value)]
    while pending:
        depth, node = pending.pop()
        if isinstance(node, dict | list | tuple):
            yield depth, node
            pending += [
                (depth + 1, item) for item in (node.values() if isinstance(node, dict) else node)
            ]
