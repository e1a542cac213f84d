"""Check a request against a Pydantic model, with errors that name the entry at fault."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from mlx_vischat.errors import InvalidInputError

Checked = TypeVar("Checked", bound=BaseModel)


class Strict(BaseModel):
    """A JSON object that refuses unknown keys. A null counts as left out."""

    model_config = ConfigDict(extra="forbid", strict=True)

    hints: ClassVar[frozenset[str]] = frozenset()
    """Keys that can't change the answer, and are dropped."""
    unsupported: ClassVar[Mapping[str, tuple[list[Any], str]]] = {}
    """Keys that are refused: the values that ask for nothing, and what to send instead."""

    @model_validator(mode="before")
    @classmethod
    def _without_idle_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept = {k: v for k, v in given.items() if v is not None and k not in cls.hints}
        for key, (idle, advice) in cls.unsupported.items():
            if key in kept and kept.pop(key) not in idle:
                raise PydanticCustomError("unsupported", "{advice}", {"key": key, "advice": advice})
        return kept


def validated(model: type[Checked], given: object, strict: bool = True) -> Checked:
    """The model's instance. Raises InvalidInputError for the fault that lies deepest."""
    try:
        return model.model_validate(given, strict=strict)
    except ValidationError as failure:
        # Each side of a union fails in its own way, and the one that got furthest says most.
        errors = failure.errors()
        error = max(errors, key=lambda one: (len(one["loc"]), one["type"] == "unsupported"))
    kind, location = error["type"], error["loc"]
    if kind == "unsupported":
        entry = _entry((*location, error["ctx"]["key"]), given, False)
        raise InvalidInputError(f"{entry} is not supported. {error['msg']}.")
    entry = _entry(location, given, kind == "missing")
    if kind == "missing":
        raise InvalidInputError(f"{entry} is missing. Add it.")
    if kind == "extra_forbidden":
        raise InvalidInputError(f"{entry} is not supported. Leave it out.")
    if kind in ("too_short", "too_long"):
        bound, word = ("min_length", "least") if kind == "too_short" else ("max_length", "most")
        size, limit = len(error["input"]), error["ctx"][bound]
        raise InvalidInputError(f"{entry} has {size:,} entries. Give at {word} {limit:,}.")
    wanted = "Input should be a JSON object" if kind == "model_type" else error["msg"]
    raise InvalidInputError(f"{entry} is {_shown(error['input'])}. {wanted[:300]}.")


def _shown(value: object) -> str:
    # Python refuses to write out an integer of thousands of digits.
    is_huge = isinstance(value, int) and value.bit_length() > 256
    return "a very large number" if is_huge else reprlib.repr(value)


def _entry(location: tuple[int | str, ...], value: Any, is_missing: bool) -> str:
    """Such as `messages[0].content[1].text`, without Pydantic's names for a union's sides."""
    name, tag_passed = "", False
    for depth, key in enumerate(location, 1):
        if isinstance(value, list | tuple) and isinstance(key, int):
            name, value, tag_passed = f"{name}[{key}]", value[key], False
        elif not isinstance(value, dict):
            continue
        elif key == value.get("type") and not tag_passed and depth < len(location):
            tag_passed = True
        elif key in value or (is_missing and depth == len(location)):
            name, value, tag_passed = f"{name}.{key}", value.get(key), False
    return name.removeprefix(".")[:200] or "The request"
