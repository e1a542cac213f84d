"""A decision request, checked whole before any model is involved.

The Pydantic models that check it also describe the route in the OpenAPI spec.
"""

from __future__ import annotations

import reprlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Annotated, Any, Literal

import pydantic

from mlx_vischat.api.messages import MAX_PARTS, ContentPart, inline_attachment
from mlx_vischat.decision.schema import DecisionSchema, Field, fields_of
from mlx_vischat.engine.requests import Attachment
from mlx_vischat.errors import InvalidInputError
from mlx_vischat.prompt.prompter import MEDIA_MARKER
from mlx_vischat.validation import Strict, validated

MAX_CONTEXTS = 256
DEFAULT_TREE_MAX = 128

Mode = Literal["auto", "tree", "greedy"]
_Context = str | Annotated[list[ContentPart], pydantic.Field(max_length=MAX_PARTS)]
_EXAMPLE: Any = {
    "schema": {
        "topic": {"type": "enum", "choices": ["billing", "delivery", "other"]},
        "urgent": {"type": "boolean", "description": "Does it need an answer today?"},
    },
    "contexts": ["I was charged twice this morning."],
}


@dataclass(frozen=True)
class Context:
    """What one decision is about. `name` is what errors call it."""

    name: str
    content: tuple[str | Attachment, ...]


@dataclass(frozen=True)
class DecisionRequest:
    fields: tuple[Field, ...]
    contexts: tuple[Context, ...]
    instructions: str = ""
    mode: Mode = "auto"
    tree_max: int = DEFAULT_TREE_MAX
    cache_prompt: bool = True
    stream: bool = False

    def uses_tree(self, field: Field) -> bool:
        if self.mode != "auto":
            return self.mode == "tree"
        # A median or a mean needs every value's probability.
        return len(field.labels) <= self.tree_max or field.aggregate != "mode"


class _WithSchema(Strict):
    specs: DecisionSchema = pydantic.Field(alias="schema", description="Fields, or a JSON Schema.")


class _Arguments(_WithSchema):
    """A request from Python: any number of contexts, with pictures from any source."""

    contexts: list[_Context] = pydantic.Field(min_length=1)
    images: list[Any] | None = None
    instructions: str = pydantic.Field("", description="Said before each context.")
    mode: Mode = "auto"
    tree_max: int = pydantic.Field(
        DEFAULT_TREE_MAX, ge=0, description="In auto mode, a field with more values is greedy."
    )
    cache_prompt: bool = pydantic.Field(True, description="Reuse rows across requests.")
    stream: bool = False

    def attachment(self, source: Any, name: str) -> Attachment:
        return Attachment(source, name)

    def request(self) -> DecisionRequest:
        fields = fields_of(self.specs)
        images = [None] * len(self.contexts) if self.images is None else self.images
        if len(images) != len(self.contexts):
            raise InvalidInputError(
                f"images has {len(images)} entries for {len(self.contexts)} contexts. "
                "Give one for each context: a picture, a list of them, or null."
            )
        contexts = tuple(
            _context(index, context, self._attachments(f"images[{index}]", entry))
            for index, (context, entry) in enumerate(zip(self.contexts, images, strict=True))
        )
        options = ("instructions", "mode", "tree_max", "cache_prompt", "stream")
        return DecisionRequest(fields, contexts, **{key: getattr(self, key) for key in options})

    def _attachments(self, name: str, entry: Any) -> list[Attachment]:
        if isinstance(entry, list | tuple):
            return [self.attachment(item, f"{name}[{index}]") for index, item in enumerate(entry)]
        return [] if entry is None else [self.attachment(entry, name)]


class DecisionBody(_Arguments):
    """A finite schema, and the contexts to answer it about."""

    model_config = pydantic.ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})
    hints = frozenset({"seed"})

    model: str | None = None
    contexts: list[_Context] = pydantic.Field(min_length=1, max_length=MAX_CONTEXTS)
    images: list[str | list[str] | None] | None = pydantic.Field(
        None, description="For each context: base64 or a data URL, a list of them, or null."
    )

    def attachment(self, source: str, name: str) -> Attachment:
        return inline_attachment(source, name)


def parse_request(body: object) -> DecisionRequest:
    """A request from the wire. Raises InvalidInputError or ImageError, naming the entry."""
    return validated(DecisionBody, body).request()


def python_request(images: object = None, **arguments: object) -> DecisionRequest:
    """As `parse_request`, but `images` holds image sources, and any number of contexts is taken."""
    sources = list(images) if isinstance(images, tuple) else images
    return validated(_Arguments, {**_as_json(arguments), "images": sources}).request()


def parse_schema(schema: object) -> tuple[Field, ...]:
    """`{name: spec}`, or a JSON Schema object with `properties`."""
    return fields_of(validated(_WithSchema, {"schema": _as_json(schema)}).specs)


def refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` for `json.loads`, which would keep the last of two equal names."""
    if len(members := dict(pairs)) < len(pairs):
        ((name, count),) = Counter(name for name, _ in pairs).most_common(1)
        raise InvalidInputError(
            f"{reprlib.repr(name)} is given {count} times in one object. Keep one, or rename."
        )
    return members


def _as_json(value: Any, depth: int = 8) -> Any:
    """Convert other mappings to dicts, tuples to lists, and NumPy's numbers to Python's."""
    if isinstance(value, Mapping) and depth:
        return {key: _as_json(item, depth - 1) for key, item in value.items()}
    if isinstance(value, list | tuple) and depth:
        return [_as_json(item, depth - 1) for item in value]
    if isinstance(value, Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, Integral) else float(value)
    return value


def _context(index: int, given: str | Sequence[ContentPart], images: list[Attachment]) -> Context:
    name = f"contexts[{index}]"
    items = [given] if isinstance(given, str) else _items(name, given)
    markers = sum(item.count(MEDIA_MARKER) for item in items if isinstance(item, str))
    if markers and markers != len(images):
        raise InvalidInputError(
            f"{name} has {markers} {MEDIA_MARKER} markers, and images[{index}] has "
            f"{len(images)} pictures. Give one marker for each picture, or none at all."
        )
    content: list[str | Attachment] = [] if markers else [*images]
    waiting = iter(images)
    for item in items:
        if isinstance(item, Attachment):
            content.append(item)
            continue
        first, *rest = item.split(MEDIA_MARKER)
        content.append(first)
        for text in rest:
            content += [next(waiting), text]
    if not any(content):
        raise InvalidInputError(f"{name} is empty and has no picture. Give it text or a picture.")
    return Context(name, tuple(filter(None, content)))


def _items(name: str, parts: Sequence[ContentPart]) -> list[str | Attachment]:
    items: list[str | Attachment] = []
    for index, part in enumerate(parts):
        item = part.content(f"{name}[{index}]")
        follows_text = isinstance(item, str) and items and isinstance(items[-1], str)
        items.append(f"\n{item}" if follows_text else item)
    return items
