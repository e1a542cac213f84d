"""The decision protocol, for the OpenAPI spec. `decision.request` does the checking."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from mlx_vischat.decision.request import DEFAULT_TREE_MAX, MAX_CONTEXTS
from mlx_vischat.decision.schema import MAX_FIELDS, MAX_VALUES
from mlx_vischat.runtime.openai_format import ContentPart

Value = bool | int | float | str
Choices = Annotated[set[str], Field(min_length=1, max_length=MAX_VALUES)]
_EXAMPLE: Any = {
    "schema": {
        "topic": {"type": "enum", "choices": ["billing", "delivery", "other"]},
        "urgent": {"type": "boolean", "description": "Does it need an answer today?"},
    },
    "contexts": ["I was charged twice this morning."],
}


class _Described(BaseModel):
    description: str = ""


class ChoicesField(_Described):
    type: Literal["enum"]
    choices: Choices


class EnumField(_Described):
    enum: Choices


class BooleanField(_Described):
    type: Literal["boolean"]


class NumericField(_Described):
    """At most 255 values, with both ends on the grid."""

    type: Literal["integer", "number"]
    minimum: float
    maximum: float
    step: float = Field(1, gt=0, description="Also `multipleOf`. A `number` needs one.")
    aggregate: Literal["mode", "median", "mean"] = Field("mode", description="Also `x-aggregate`.")


Fields = dict[str, ChoicesField | EnumField | BooleanField | NumericField]


class ObjectSchema(BaseModel):
    type: Literal["object"] = "object"
    properties: Fields = Field(min_length=1, max_length=MAX_FIELDS)


class DecisionBody(BaseModel):
    model_config = ConfigDict(extra="forbid", json_schema_extra={"examples": [_EXAMPLE]})

    fields: Fields | ObjectSchema = Field(
        alias="schema", description=f"1 to {MAX_FIELDS} fields by name, or a JSON Schema object."
    )
    contexts: list[str | list[ContentPart]] = Field(min_length=1, max_length=MAX_CONTEXTS)
    images: list[str | list[str] | None] | None = Field(
        None, description="For each context: base64 or a data URL, a list of them, or null."
    )
    instructions: str | None = ""
    mode: Literal["auto", "tree", "greedy"] | None = "auto"
    tree_max: int | None = Field(
        DEFAULT_TREE_MAX, ge=0, description="In auto mode, a field with more values is greedy."
    )
    cache_prompt: bool | None = Field(True, description="Reuse the prefix across requests.")
    stream: bool | None = False
    model: Any = Field(None, description="Ignored.")
    seed: Any = Field(None, description="Ignored.")


class FieldAnswer(BaseModel):
    value: Value
    probability: float = Field(description="The model's preference, not the chance of being right.")
    probabilities: dict[str, float] | None = Field(None, description="Absent in greedy mode.")
    interval_p10_p90: list[float] | None = Field(None, description="Numeric tree fields only.")
    scored_nodes: int
    tree: bool


class ContextUsage(BaseModel):
    context_tokens: int
    scored_rows: int


class DecisionResult(BaseModel):
    decision: dict[str, Value]
    fields: dict[str, FieldAnswer]
    usage: ContextUsage


class DecisionUsage(ContextUsage):
    prompt_tokens: int
    cached_tokens: int


class DecisionTimings(BaseModel):
    prefill_ms: float
    scoring_ms: float
    total_ms: float
    rounds: int = Field(description="Scoring passes through the decoder.")
    per_decision_ms: float


class DecisionReply(BaseModel):
    object: Literal["decision"]
    results: list[DecisionResult]
    usage: DecisionUsage
    timings: DecisionTimings
