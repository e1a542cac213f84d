"""Check a JSON Schema against the limits, and put it in the form that grammars are built from.

llguidance compiles schemas recursively in native code, where too deep a schema ends the process.
So every limit is checked here first.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any
from urllib.parse import unquote

from mlx_vischat.errors import InvalidInputError

MAX_CHARACTERS = 200_000
MAX_NESTING = 64
MAX_REFERENCE_LEVELS = 200
MAX_PARTS = 5_000
MAX_COMBINATIONS = 40_000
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
    {"title", "default", "examples", "deprecated", "readOnly", "writeOnly"}
    | {"$comment", "$schema", "$id", "$anchor", "$defs", "definitions", "x-guidance"}
)
# Nor do these keywords with these values, which llguidance would refuse.
_NO_EFFECT: dict[str, list[Any]] = {
    "uniqueItems": [False],
    "propertyNames": [True, {}, {"type": "string"}],
    "format": ["binary", "directory-path", "file-path", "password", "path"],
}
_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
    list: "array",
    dict: "object",
}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
# What each keyword's value must be.
_VALUE_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(_HOLDS_MAP, (dict,)),
    **dict.fromkeys((*_COMBINES, "prefixItems", "required", "enum"), (list,)),
    **dict.fromkeys(("pattern", "format", "description"), (str,)),
    **dict.fromkeys((*_COUNTS, *_BOUNDS), (int, float)),
    "type": (str, list),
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
    """A schema within the limits, with all its references in one table.

    An object that lists its properties gets no others unless the schema asks for them. Small models
    otherwise invent keys without end. Unless it is `strict`, a broken keyword is left out.
    """

    def __init__(self, schema: object, subject: str, strict: bool = True) -> None:
        text = json_text(schema, subject)
        self.subject, self.strict = subject, strict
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
        self._combinations = 0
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

    def give_up(self, cause: str) -> None:
        """Note that some part will not be enforced, which only a strict schema forbids."""
        if self.strict:
            raise unenforceable(self.subject, cause)

    def alternatives(self, node: Subschema, within: tuple[str, ...] = ()) -> list[dict[str, Any]]:
        """Schemas of one `type` each, of which a value must fit one.

        They hold no reference and no combination. `within` is the `$ref` of each outer schema.
        """
        if not isinstance(node, dict):
            return [] if node is False else _by_type({})
        if node.get("$ref") in within:
            return []
        own = {key: value for key, value in node.items() if key not in (*_COMBINES, "$ref")}
        inner = (*within, node.get("$ref", ""))
        groups = [[self.target(node["$ref"])]] if "$ref" in node else []
        groups += [[part] for part in node.get("allOf", ())]
        groups += [node[key] for key in ("anyOf", "oneOf") if key in node]
        found = _by_type(own)
        self._combinations = self._combinations if within else 0
        for group in groups:
            if self._combinations <= MAX_COMBINATIONS:
                options = [option for part in group for option in self.alternatives(part, inner)]
                self._combinations += 1 + len(found) * len(options)
            if self._combinations > MAX_COMBINATIONS:
                self.give_up(f"its subschemas combine in more than {MAX_COMBINATIONS:,} ways")
                return _by_type(own)
            found = [both for one in found for other in options if (both := self._both(one, other))]
        return found

    def objects(self) -> list[dict[str, Any]]:
        """The root's alternatives that are objects."""
        return [node for node in self.alternatives(self.root) if node["type"] == "object"]

    def member(self, node: dict[str, Any], key: str) -> Subschema:
        """The schema of an object's value at `key`. For a key pattern it may allow too much."""
        if key in node.get("properties", {}):
            return node["properties"][key]
        others = [*node.get("patternProperties", {}).values(), node.get("additionalProperties", {})]
        return {"anyOf": others}

    def _both(self, one: dict[str, Any], other: dict[str, Any]) -> dict[str, Any] | None:
        """The schema of the values that fit two alternatives, if they have a type in common."""
        kinds = {one["type"], other["type"]}
        if len(kinds) > 1 and kinds != {"integer", "number"}:
            return None
        both = other | one | {"type": min(kinds)}
        for key in one.keys() & other.keys() - {"type", "description"}:
            first, second = one[key], other[key]
            if key in _HOLDS_MAP:
                shared = {
                    name: _all_of(first[name], second[name]) for name in first.keys() & second
                }
                both[key] = first | second | shared
            elif key in ("items", "additionalProperties"):
                both[key] = _all_of(first, second)
            elif key == "required":
                both[key] = first + second
            elif key == "enum":
                both[key] = [value for value in first if value in second]
            elif key in (*_COUNTS, *_BOUNDS):
                both[key] = (max if "min" in key.lower() else min)(first, second)
            elif first != second:
                self.give_up(f"it has two values of {key} for one place")
        return None if both.get("enum") == [] else both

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
        if level > 1 and copy.get("not") == {}:  # How Zod writes that a value may be left out.
            return False
        self._parts.append(copy)
        self._limit(len(self._parts), MAX_PARTS, "subschemas")
        self._check_keywords(copy)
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

    def _check_keywords(self, node: dict[str, Any]) -> None:
        """Put older drafts' and OpenAPI's forms in today's, and leave out what is malformed."""
        if isinstance(node.get("items"), list):
            node["prefixItems"], node["items"] = node["items"], node.pop("additionalItems", True)
        for bound, exclusive in zip(_BOUNDS[:2], _BOUNDS[2:], strict=True):
            if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
                node[exclusive] = node.pop(bound)
        for key in node.keys() & _VALUE_TYPES:
            value = node[key]
            items = value if isinstance(value, list) else [value]
            if (
                type(value) not in _VALUE_TYPES[key]
                or (key in _COUNTS and (value < 0 or value % 1))
                or (key == "required" and not all(isinstance(item, str) for item in items))
                or (key == "type" and not all(item in _TYPES.values() for item in items))
            ):
                del node[key]
                if key != "description":
                    self.give_up(f"{key} can't be {value!r:.80}")
        if node.pop("nullable", False) is True and isinstance(node.get("type"), str):
            node["type"] = [node["type"], "null"]

    def _check_sizes(self, node: dict[str, Any]) -> None:
        for key in node.keys() & _COUNTS:
            count = node[key] = int(node[key])
            # A string's length is counted as it is written, and costs nothing to compile.
            most = _UNREACHABLE if "Length" in key else MAX_COUNT
            if key.startswith("max") and count >= _UNREACHABLE:
                del node[key]
            elif count > most:
                self.give_up(f"it has more than {most:,} as {key}")
                del node[key]
        if len(node.get("pattern", "")) > MAX_PATTERN_LENGTH and not self.strict:
            del node["pattern"]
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
            self.give_up(f"$ref {reference!r:.80} is outside it, and vischat does not fetch")
            return True
        anchor, *steps = unquote(reference[1:]).split("/")
        try:
            node = self._anchors[anchor] if anchor else self._source
            for step in steps:
                key = step.replace("~1", "/").replace("~0", "~")
                node = node[int(key) if isinstance(node, list) else key]
        except (LookupError, ValueError, TypeError):
            self.give_up(f"$ref {reference!r:.80} names nothing")
            return True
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


def _by_type(node: dict[str, Any]) -> list[dict[str, Any]]:
    """A schema for each type of value that `node` allows. Only scalars keep an `enum`."""
    kinds = node.get("type", [kind for kind in _TYPES.values() if kind != "integer"])
    kinds = [kinds] if isinstance(kinds, str) else kinds
    if not node.keys() & {"const", "enum"}:
        return [node | {"type": kind} for kind in kinds]
    found, scalars = [], defaultdict(list)
    for value in [node["const"]] if "const" in node else node["enum"]:
        if isinstance(value, dict):
            members = {key: {"const": item} for key, item in value.items()}
            closed = {"required": list(value), "additionalProperties": False}
            found.append({"type": "object", "properties": members, **closed})
        elif isinstance(value, list):
            items = [{"const": item} for item in value]
            found.append(
                {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
            )
        else:
            scalars[_TYPES[type(value)]].append(value)
    found += [{"type": kind, "enum": values} for kind, values in scalars.items()]
    described = {"description": node["description"]} if "description" in node else {}
    allowed = {*kinds, "integer"} if "number" in kinds else kinds
    return [one | described for one in found if one["type"] in allowed]


def _all_of(*nodes: Subschema) -> Subschema:
    """Flat and without repeats, so that recursive schemas have only finitely many of these."""
    parts: list[Subschema] = []
    for node in nodes:
        parts += node["allOf"] if isinstance(node, dict) and node.keys() == {"allOf"} else [node]
    return {"allOf": list({repr(part): part for part in parts}.values())}


def _needs_open_objects(node: dict[str, Any]) -> bool:
    """Whether closing the objects that this combines would change what it means."""
    # Closed alternatives can exclude each other where the open ones overlap.
    if "allOf" in node or ("oneOf" in node and "discriminator" not in node):
        return True
    # Where several schemas describe one object, each must leave room for the others' keys.
    combined = node.keys() & {*_COMBINES, "$ref"}
    return bool(combined) and node.keys() - {"type", "discriminator", "description"} > combined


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
