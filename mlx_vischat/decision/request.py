"""A decision request, checked whole before any model is involved."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from mlx_vischat.decision.checks import checked_choice, checked_flag, checked_text, refusal, shown
from mlx_vischat.decision.schema import Field, parse_schema
from mlx_vischat.errors import InvalidInputError, require_count
from mlx_vischat.prompt.prompter import MEDIA_MARKER
from mlx_vischat.runtime.inline_media import decode_inline

MAX_CONTEXTS = 256
DEFAULT_TREE_MAX = 128
MODES = ("auto", "tree", "greedy")
_KEYS = (
    *("schema", "contexts", "images", "instructions", "mode", "tree_max", "cache_prompt"),
    *("stream", "model", "seed"),
)


class Picture(NamedTuple):
    name: str
    """The request's entry, such as `images[2][0]`."""
    data: Any
    """From the wire, the file's bytes. From Python, an ImageSource or SoftTokens.

    A server puts a function here, which gives what `PictureEncoder.read` did on another thread.
    """


@dataclass(frozen=True)
class Context:
    name: str
    content: tuple[str | Picture, ...]

    @property
    def pictures(self) -> list[Picture]:
        return [item for item in self.content if isinstance(item, Picture)]


@dataclass(frozen=True)
class DecisionRequest:
    fields: tuple[Field, ...]
    contexts: tuple[Context, ...]
    instructions: str = ""
    mode: str = "auto"
    tree_max: int = DEFAULT_TREE_MAX
    cache_prompt: bool = True
    stream: bool = False

    @property
    def pictures(self) -> list[Picture]:
        return [picture for context in self.contexts for picture in context.pictures]

    def uses_tree(self, field: Field) -> bool:
        return self.mode == "tree" or (self.mode == "auto" and len(field.labels) <= self.tree_max)


def parse_request(body: object) -> DecisionRequest:
    """A request from the wire. Its pictures' headers are read, but not their pixels."""
    if not isinstance(body, Mapping):
        raise refusal("The request", body, "Send a JSON object with a schema and contexts")
    for key in body:
        if key not in _KEYS:
            raise InvalidInputError(f"{shown(key)} is not an option. Use: {', '.join(_KEYS)}.")
    return _request(body, _wire_picture, MAX_CONTEXTS)


def python_request(**arguments: object) -> DecisionRequest:
    """As `parse_request`, but `images` holds image sources, and any number of contexts is taken."""
    return _request(arguments, Picture, None)


_ReadPicture = Callable[[str, Any], Picture]


def _request(body: Mapping[str, Any], read: _ReadPicture, most: int | None) -> DecisionRequest:
    tree_max = body.get("tree_max")
    return DecisionRequest(
        fields=parse_schema(body.get("schema")),
        instructions=checked_text("instructions", body.get("instructions")),
        mode=checked_choice("mode", body.get("mode"), MODES, default="auto"),
        tree_max=DEFAULT_TREE_MAX if tree_max is None else require_count("tree_max", tree_max, 0),
        cache_prompt=checked_flag("cache_prompt", body.get("cache_prompt"), True),
        stream=checked_flag("stream", body.get("stream"), False),
        contexts=_contexts(body.get("contexts"), body.get("images"), read, most),
    )


def _wire_picture(name: str, text: object) -> Picture:
    return Picture(name, decode_inline(text, name))


def _contexts(
    contexts: object, images: object, read: _ReadPicture, most: int | None
) -> tuple[Context, ...]:
    if not isinstance(contexts, list | tuple) or not contexts:
        raise refusal("contexts", contexts, "Give a list with a string for each decision")
    if most is not None and len(contexts) > most:
        raise InvalidInputError(f"contexts has {len(contexts):,} entries. Send at most {most}.")
    if images is None:
        images = [None] * len(contexts)
    if not isinstance(images, list | tuple):
        raise refusal("images", images, "Give a list with an entry for each context")
    if len(images) != len(contexts):
        raise InvalidInputError(
            f"images has {len(images)} entries for {len(contexts)} contexts. "
            "Give one for each context: a picture, a list of them, or null."
        )
    return tuple(
        _context(index, context, _pictures(f"images[{index}]", entry, read))
        for index, (context, entry) in enumerate(zip(contexts, images, strict=True))
    )


def _pictures(name: str, entry: object, read: _ReadPicture) -> list[Picture]:
    if isinstance(entry, list | tuple):
        return [read(f"{name}[{index}]", item) for index, item in enumerate(entry)]
    return [] if entry is None else [read(name, entry)]


def _context(index: int, context: object, pictures: list[Picture]) -> Context:
    name = f"contexts[{index}]"
    items = _items(name, context)
    markers = sum(item.count(MEDIA_MARKER) for item in items if isinstance(item, str))
    if markers and markers != len(pictures):
        raise InvalidInputError(
            f"{name} has {markers} {MEDIA_MARKER} markers, and images[{index}] has "
            f"{len(pictures)} pictures. Give one marker for each picture, or none at all."
        )
    content: list[str | Picture] = [] if markers else [*pictures]
    waiting = iter(pictures)
    for item in items:
        if isinstance(item, Picture):
            content.append(item)
            continue
        first, *rest = item.split(MEDIA_MARKER)
        content.append(first)
        for text in rest:
            content += [next(waiting), text]
    if not any(content):
        raise InvalidInputError(f"{name} is empty and has no picture. Give it text or a picture.")
    return Context(name, tuple(filter(None, content)))


def _items(name: str, context: object) -> list[str | Picture]:
    if isinstance(context, str):
        return [context]
    if not isinstance(context, list | tuple):
        raise refusal(name, context, "Give a string, or a list of content parts")
    items: list[str | Picture] = []
    for index, part in enumerate(context):
        item = _content_part(f"{name}[{index}]", part)
        follows_text = isinstance(item, str) and items and isinstance(items[-1], str)
        items.append(f"\n{item}" if follows_text else item)
    return items


def _content_part(name: str, part: object) -> str | Picture:
    if not isinstance(part, Mapping):
        raise refusal(name, part, 'Give a content part such as {"type": "text", "text": "..."}')
    if checked_choice(f"{name}.type", part.get("type"), ("text", "image_url")) == "image_url":
        image = part.get("image_url")
        url = image.get("url") if isinstance(image, Mapping) else image
        return _wire_picture(f"{name}.image_url", url)
    if not isinstance(text := part.get("text"), str):
        raise refusal(f"{name}.text", text, "Give a string")
    return text
