"""The parts of a caption: one text, a list of tags, or the properties of a schema."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from mlx_vischat.errors import InvalidInputError

NAME_COLUMN = "file_name"
Kind = Literal["text", "optional text", "list", "json"]
_ARTICLE = re.compile(r"(?:an?|the) ", re.IGNORECASE)

CATALOGUE_SCHEMA = {
    "type": "object",
    "properties": {
        "title": {"type": "string", "minLength": 3, "maxLength": 80},
        "description": {"type": "string", "minLength": 10, "maxLength": 400},
        "keywords": {
            "type": "array",
            "items": {"type": "string", "minLength": 2, "maxLength": 30},
            "minItems": 3,
            "maxItems": 8,
        },
    },
    "required": ["title", "description", "keywords"],
    "additionalProperties": False,
}


@dataclass(frozen=True)
class Column:
    """One part of a caption. Its value is handled as text, and `kind` says how JSON holds it.

    A "list" is keywords with commas between them, and "json" is any other value as JSON text.
    """

    name: str
    kind: Kind = "text"

    def to_json(self, text: str) -> Any:
        if self.kind == "list":
            return split_tags(text)
        if self.kind == "text" or not text:
            return text if self.kind == "text" else None
        try:
            value = json.loads(text) if self.kind == "json" else text
            json.dumps(value, allow_nan=False)
        except ValueError:  # A person typed it into a CSV cell.
            return text
        return value

    def from_json(self, value: object) -> str:
        if value is None or isinstance(value, str):
            return value or ""
        if self.kind == "list" and isinstance(value, list):
            return ", ".join(map(str, value))
        return json.dumps(value, ensure_ascii=False)


TEXT = Column("")
"""The whole caption. In a table, `--column` names it."""
TITLE, DESCRIPTION, KEYWORDS = Column("title"), Column("description"), Column("keywords", "list")


def find_title(titles: Sequence[str], wanted: str) -> int | None:
    """Where a column is. People also write `text` as `Text`, and `file_name` as `File name`."""
    if wanted in titles:
        return titles.index(wanted)
    folded = ["".join(filter(str.isalnum, title)).casefold() for title in (*titles, wanted)]
    return folded.index(folded[-1]) if folded[-1] and folded[-1] in folded[:-1] else None


def split_tags(text: str) -> list[str]:
    return [tag for item in text.replace("\n", ",").split(",") if (tag := item.strip())]


def unique_tags(text: str) -> str:
    """A comma-separated list without repeats, from commas, lines or bullets."""
    tags: dict[str, str] = {}
    for item in re.split(r"[,;\n，、]", text):
        tag = " ".join(re.sub(r"^\s*(?:[-*•]|\d+[.)])\s+", "", item).split()).rstrip(".")
        if tag:
            tags.setdefault(tag.casefold(), tag)
    return ", ".join(tags.values())


def without_tags(text: str, taken: str) -> str:
    """The list `text` without the tags of the list `taken`. It is unchanged if it has none."""
    known, tags = {tag.casefold().rstrip(".") for tag in split_tags(taken)}, split_tags(text)
    kept = [tag for tag in tags if tag.casefold().rstrip(".") not in known]
    return text if kept == tags else ", ".join(kept)


def looks_like_tags(text: str) -> bool:
    """Whether the text is a list of a few words at a time, and has no sentence in it."""
    tags = split_tags(text)
    most_words = 4 if len(tags) > 2 else 2
    is_short = sum(len(tag.split()) for tag in tags) <= most_words * len(tags)
    return (
        is_short and not re.search(r"\w\w[.!?](\s|$)|[。！？]", text) and not _ARTICLE.match(text)
    )


def columns_of(schema: Mapping[str, Any]) -> list[Column]:
    """A column for each property of the schema's object."""
    properties = _resolved(schema, schema).get("properties")
    if not properties:
        raise InvalidInputError(
            'The schema has no "properties", which would be the columns. Give an object such as '
            '{"type": "object", "properties": {"species": {"type": "string"}}}.'
        )
    titles = ["", NAME_COLUMN]
    for name in properties:
        if (place := find_title(titles, name.strip())) is not None:
            cause = f"would be taken for '{titles[place]}'" if place else "can't be a column"
            raise InvalidInputError(f"The schema's property '{name}' {cause}. Rename it.")
        titles.append(name)
    return [Column(name, _kind(name, value, schema)) for name, value in properties.items()]


def _kind(name: str, schema: Any, root: Mapping[str, Any]) -> Kind:
    types = _types(schema, root)
    if types - {"null"} == {"string"}:
        return "optional text" if "null" in types else "text"
    items = _resolved(schema, root).get("items")
    is_keywords = name == KEYWORDS.name and types == {"array"} and _types(items, root) == {"string"}
    return "list" if is_keywords else "json"


def _types(schema: Any, root: Mapping[str, Any]) -> set[str]:
    schema = _resolved(schema, root)
    if sides := schema.get("anyOf") or schema.get("oneOf"):
        return {name for side in sides for name in _types(side, root)}
    if "enum" in schema:
        names = {str: "string", type(None): "null"}
        return {names.get(type(value), "other") for value in schema["enum"]}
    given = schema.get("type", "other")
    return {given} if isinstance(given, str) else set(given)


def _resolved(schema: Any, root: Mapping[str, Any]) -> Mapping[str, Any]:
    if isinstance(schema, Mapping) and "$ref" in schema:
        steps, schema = schema["$ref"].split("/")[1:], root
        for step in steps:
            schema = schema.get(step) if isinstance(schema, Mapping) else None
    return schema if isinstance(schema, Mapping) else {}
