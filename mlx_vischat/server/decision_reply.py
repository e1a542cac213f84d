"""A decision's reply, for the OpenAPI spec."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel, Field

from mlx_vischat.decision.fields import Value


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
