"""Answers that fit a schema, as Python values."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema

from mlx_vischat.api.reply import Reply, cut_off_message
from mlx_vischat.errors import IncompleteReplyError, InvalidInputError

Schema = Mapping[str, Any] | type[BaseModel]


class _DecimalsAsNumbers(GenerateJsonSchema):
    """Pydantic also allows a string for a Decimal, which would keep it from being copied."""

    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        written = super().decimal_schema(schema)
        return written["anyOf"][0] if "anyOf" in written else written


def json_schema_of(schema: object) -> Mapping[str, Any]:
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        return schema.model_json_schema(schema_generator=_DecimalsAsNumbers)
    if not isinstance(schema, Mapping):
        raise InvalidInputError(
            f"schema is a {type(schema).__name__}. Give a Pydantic class or a JSON Schema dict."
        )
    return schema


def is_cut_off(reply: Reply) -> bool:
    try:
        value = json.loads(reply.text)
    except ValueError:
        return True
    # Only a number can be cut short and still be JSON.
    return type(value) in (int, float) and reply.finish_reason != "stop"


def parsed(reply: Reply, schema: Schema) -> Any:
    """An instance of a Pydantic class, or plain values for a dict."""
    if is_cut_off(reply):
        raise IncompleteReplyError(cut_off_message(reply, "The JSON"), reply.text)
    if isinstance(schema, Mapping):
        return json.loads(reply.text)
    return schema.model_validate_json(reply.text)
