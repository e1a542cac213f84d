"""A single reply, as an iterator of text, and the score of a given one."""

from __future__ import annotations

import reprlib
import warnings
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from mlx_vischat.api.messages import written_message
from mlx_vischat.engine.engine import Engine, RequestGroup
from mlx_vischat.engine.events import (
    Completion,
    Event,
    Failed,
    FinishReason,
    Prefilled,
    Started,
    Timings,
    Token,
    Usage,
)
from mlx_vischat.engine.params import DefaultLimit, SamplingParams
from mlx_vischat.engine.requests import FeedRequest, GenerateRequest
from mlx_vischat.text.message import ToolCall
from mlx_vischat.text.reply.stream import Delta


@dataclass(frozen=True)
class Score:
    """An answer's tokens, each with the natural logarithm of its probability."""

    tokens: list[int]
    logprobs: list[float]

    @property
    def total(self) -> float:
        """The log-probability of the whole answer."""
        return sum(self.logprobs)


class Reply:
    """A model's reply, which is generated as it is read.

    Iterate over it for the answer's pieces, or call `read` for all of it. Reading raises a
    VischatError if the model overflows its precision or the memory.
    """

    def __init__(
        self,
        completion: Completion,
        params: SamplingParams | None,
        run: tuple[Engine, RequestGroup] | None = None,
    ) -> None:
        self._completion, self._run = completion, run
        self._has_default_limit = isinstance(params and params.max_tokens, DefaultLimit)
        self._events: deque[Event] = deque()

    @property
    def warnings(self) -> list[str]:
        """What was left out of the request's media, such as a clip's sound."""
        return self._completion.warnings

    @classmethod
    def start(cls, engine: Engine, request: GenerateRequest | FeedRequest) -> Reply:
        """Prefill the request's prompt, and stop before its first token."""
        reply = cls(Completion(), request.params, (engine, engine.submit([request])))
        while (event := reply._next_event()) and not isinstance(event, Prefilled):
            if isinstance(event, Started):
                reply._completion = event.completion
        return reply

    @property
    def text(self) -> str:
        """The answer so far."""
        return self._completion.text

    @property
    def reasoning(self) -> str:
        """What the model thought before it answered."""
        return self._completion.reasoning

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The calls that the model made, each with `.name`, `.arguments` (a dict) and `.id`."""
        return self._completion.tool_calls

    @property
    def message(self) -> dict[str, Any]:
        """The reply as an OpenAI-style message, to append to those given to `Pair.complete`."""
        return written_message(self._completion)

    @property
    def tokens(self) -> list[int]:
        """The tokens so far, those of the reasoning included."""
        return self._completion.tokens

    @property
    def finish_reason(self) -> FinishReason | None:
        """Why it ended: "stop", "length", "context", "cancelled" or "error". None until then."""
        return self._completion.finish_reason

    @property
    def usage(self) -> Usage:
        """The counts of prompt, cached, image and reply tokens."""
        return self._completion.usage

    @property
    def timings(self) -> Timings:
        """The seconds spent on encoding, prefill and decoding."""
        return self._completion.timings

    def __repr__(self) -> str:
        text = reprlib.Repr()
        text.maxstring = 80
        calls = f"tool_calls={[call.name for call in self.tool_calls]}, " if self.tool_calls else ""
        return (
            f"Reply({text.repr(self.text)}, {calls}finish_reason={self.finish_reason!r}, "
            f"tokens={len(self.tokens)})"
        )

    def __iter__(self) -> Iterator[str]:
        return (delta.text for delta in self.deltas() if delta.text)

    def __next__(self) -> str:
        while event := self._next_event():
            if isinstance(event, Token) and event.delta.text:
                return event.delta.text
        raise StopIteration

    def deltas(self) -> Iterator[Delta]:
        """Generate the rest, in pieces with `.text` and `.reasoning`. Leaving the loop ends it."""
        try:
            while event := self._next_event():
                if isinstance(event, Token) and event.delta != Delta():
                    yield event.delta
        finally:
            self.close()

    def read(self) -> str:
        """Generate the rest, and return the whole answer.

        Warns if the context or a default limit has cut it off.
        """
        for _ in self.deltas():
            pass
        if self.finish_reason == "context" or self._has_default_limit:
            warn_if_cut_off(self)
        return self.text

    def close(self) -> None:
        """End the reply now. What it has so far stays."""
        run, self._run = self._run, None
        self._completion.finish_reason = self.finish_reason or "cancelled"
        self._events.clear()
        if run is not None:
            run[0].cancel(run[1])

    def _next_event(self) -> Event | None:
        try:
            while not self._events and self._run and self._run[1] in self._run[0]:
                self._events += (update.event for update in self._run[0].step())
        except BaseException:
            self.close()
            raise
        event = self._events.popleft() if self._events else None
        if isinstance(event, Failed):
            raise event.error
        return event


def cut_off_message(reply: Reply, subject: str = "The answer") -> str:
    cause, way_out = {
        "length": ("the token limit", "Raise max_tokens"),
        "context": ("the end of the context", "Shorten the prompt, or lower the image tokens"),
    }.get(reply.finish_reason or "", ("a stop string", "Leave out that stop string"))
    if reply.reasoning and not reply.text:
        return f"The reasoning reached {cause} before the answer began. {way_out}."
    return f"{subject} was cut off by {cause} after {len(reply.tokens):,} tokens. {way_out}."


def warn_if_cut_off(reply: Reply) -> None:
    if reply.finish_reason in ("length", "context"):
        warnings.warn(cut_off_message(reply), stacklevel=3)
