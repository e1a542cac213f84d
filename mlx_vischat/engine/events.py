"""What the engine answers. A request's last event is Encoded, Finished, Scored or Failed."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from mlx_vischat.engine.requests import Scores
from mlx_vischat.text.message import ToolCall
from mlx_vischat.text.reply.stream import Delta
from mlx_vischat.vision.soft_tokens import SoftTokens

FinishReason = Literal["stop", "length", "context", "cancelled", "error"]


@dataclass
class Usage:
    """What a request cost, in tokens. A row of a picture counts as one."""

    prompt_tokens: int = 0
    """All the rows before the reply, cached ones included."""
    cached_tokens: int = 0
    image_tokens: int = 0
    """Of the rows that were not cached."""
    completion_tokens: int = 0
    drafted_tokens: int = field(default=0, compare=False)
    """Guesses that the model checked. How many are made depends on the machine's speed."""
    accepted_tokens: int = field(default=0, compare=False)
    """The guesses that were right, and so became reply tokens without a pass of their own."""


@dataclass
class Timings:
    """The seconds that a request spent on its media, its prompt and its reply."""

    encode_seconds: float = 0.0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0


@dataclass(frozen=True)
class TokenLogprob:
    token: int
    logprob: float
    top: list[tuple[int, float]]


@dataclass
class Completion:
    """A reply so far. The engine adds to it at each step, until it has a `finish_reason`."""

    text: str = ""
    """The answer, after the opening."""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    reasoning_tokens: int = 0
    """How many of the tokens came before the answer, in a reply that reasons."""
    logprobs: list[TokenLogprob] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    usage: Usage = field(default_factory=Usage)
    timings: Timings = field(default_factory=Timings)
    prediction_drafted: int = 0
    prediction_accepted: int = 0
    """The part of the usage's two counts that came from the request's prediction."""
    warnings: list[str] = field(default_factory=list)
    """What was left out of the request's media, such as a clip's sound."""


@dataclass(frozen=True)
class Started:
    """The prompt is accepted, and its prefill begins."""

    completion: Completion


@dataclass(frozen=True)
class Prefilled:
    """The prompt is in the cache, and the reply begins."""


@dataclass(frozen=True)
class Token:
    """What one step added to a reply. Text that may start a stop string comes in a later one."""

    delta: Delta
    logprob: TokenLogprob | None = None


@dataclass(frozen=True)
class Finished:
    completion: Completion


@dataclass(frozen=True)
class Encoded:
    soft_tokens: list[SoftTokens]


@dataclass(frozen=True)
class Scored:
    scores: Scores
    usage: Usage
    scored_rows: int


@dataclass(frozen=True)
class Failed:
    error: Exception
    had_started: bool = False
    """Whether the prompt had been accepted, so that the request itself was valid."""


Event = Started | Prefilled | Token | Finished | Encoded | Scored | Failed
LastEvent = Finished | Encoded | Scored | Failed
