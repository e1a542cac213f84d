"""One reply in progress: what it needs from each decoder pass, and what it makes of the result.

A token is fed to the decoder, and the next one is drawn, before the token itself is read back.
So the device is never idle, and the host waits for it once a token.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, cast

import mlx.core as mx
import numpy as np

from mlx_vischat.decoder.segment import Segment
from mlx_vischat.errors import InvalidInputError, MemoryLimitError, VischatError
from mlx_vischat.kernels.device import reporting_exhaustion
from mlx_vischat.prompt.layout import Prompt
from mlx_vischat.runtime.sampling import (
    PENALTY_WINDOW,
    Sampler,
    SamplingParams,
    all_finite,
    require_finite,
)
from mlx_vischat.runtime.sequence import SequenceState
from mlx_vischat.text.grammar import JsonConstraint
from mlx_vischat.text.stream import Delta, ReplyStream

FinishReason = Literal["stop", "length", "context", "cancelled", "error"]
Checkpoints = Mapping[int, Callable[[SequenceState], None]]
"""What to call with a fork of the sequence once it holds that many rows of the prompt."""


@dataclass
class Usage:
    prompt_tokens: int = 0
    """All the rows before the reply, cached ones included."""
    cached_tokens: int = 0
    image_tokens: int = 0
    """Of the rows that were not cached."""
    completion_tokens: int = 0


@dataclass
class Timings:
    encode_seconds: float = 0.0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0


@dataclass(frozen=True)
class TokenLogprob:
    token: int
    logprob: float
    top: list[tuple[int, float]]


class Generation:
    """Run it in a `Batch`, or alone in a `Reply`. The sequence holds every token in `tokens`."""

    def __init__(
        self,
        state: SequenceState,
        prompt: Prompt,
        params: SamplingParams,
        *,
        opening: str = "",
        checkpoints: Checkpoints | None = None,
        top_logprobs: int | None = None,
    ) -> None:
        state.require_room(len(prompt) + 1)
        self.state, self.params = state, params
        self.text = ""
        """The answer so far, after the opening."""
        self.reasoning = ""
        self.tokens: list[int] = []
        self.logprobs: list[TokenLogprob] = []
        self.finish_reason: FinishReason | None = None
        self.error: VischatError | None = None
        self.on_finish: list[Callable[[Generation], None]] = []
        image_rows = int((prompt.tokens < 0).sum()) if len(prompt) else 0
        self.usage = Usage(state.length + len(prompt), state.length, image_rows)
        self.timings = Timings()
        self._prompt, self._opening, self._checkpoints = prompt, opening, dict(checkpoints or {})
        self._constraint, self._top_logprobs = _constraint(state, params, opening), top_logprobs
        self._sampler = Sampler(params, state.prompter.tokenizer.suppressed_ids)
        self._chunk: Prompt | None = None
        self._stream: ReplyStream | None = None
        self._clock: float | None = None
        self._token = self._next_token = self._next_logits = mx.array(0)
        if not len(prompt):
            self._start_decoding()

    @property
    def is_prefilling(self) -> bool:
        return self._stream is None and self.finish_reason is None

    @property
    def hit_stop_string(self) -> bool:
        return self._stream is not None and self._stream.stopped

    def next_segment(self, budget: int) -> Segment:
        """The next chunk of the prompt, of about `budget` rows, or the next token."""
        self._clock = self._clock or time.perf_counter()
        if not self.is_prefilling:
            return self.state.token_segment(self._token[:1])
        done = self.state.length - self.usage.cached_tokens
        size = min([budget, *(rows - done for rows in self._checkpoints if rows > done)])
        self._chunk, self._prompt = self._prompt.split(self._prompt.chunk_size(size))
        return self.state.chunk_segment(self._chunk, wants_output=not len(self._prompt))

    def queue(self, logits: mx.array | None) -> list[mx.array]:
        """Take the pass's result. Returns what the device should start on."""
        if self._chunk is not None:
            self.state.commit_chunk(self._chunk, logits)
            return self.state.arrays
        assert logits is not None
        self._next_logits = logits
        if self._constraint is not None:
            return [logits]  # What is allowed next depends on the token that is not yet read.
        self._next_token = self._draw(logits, self._token[:1])
        return [self._next_token, logits]

    def settle(self) -> Delta:
        """Wait for the earlier work, and return the text that it adds."""
        try:
            return self._read_token() if self._chunk is None else self._finish_chunk()
        except VischatError as error:
            return self.fail(error)

    def fail(self, error: VischatError) -> Delta:
        self.error = error
        return self.finish("error")

    def finish(self, reason: FinishReason) -> Delta:
        if self.finish_reason is not None:
            return Delta()
        self.finish_reason = reason
        # Nothing lazy is left for another thread to meet. Work that did not fit fails again here.
        with suppress(MemoryLimitError), reporting_exhaustion():
            mx.eval(self.state.arrays)
        held_back = self._stream is not None and reason != "cancelled"
        delta = self._record(self._stream.finish()) if self._stream and held_back else Delta()
        for callback in self.on_finish:
            callback(self)
        self.on_finish.clear()
        return delta

    def _finish_chunk(self) -> Delta:
        self._chunk = None
        mx.eval(self.state.arrays)
        if save := self._checkpoints.pop(self.state.length - self.usage.cached_tokens, None):
            save(self.state.fork())
        if not len(self._prompt):
            self._start_decoding()
        self.timings.prefill_seconds += self._lap()
        return Delta()

    def _start_decoding(self) -> None:
        require_finite(bool(all_finite(self.state.logits)))
        prompter = self.state.prompter
        self._token = self._draw(self.state.logits, None)
        mx.eval(self._token)
        self._stream = ReplyStream(
            prompter.tokenizer,
            stop=self.params.stop,
            reasoning=prompter.template.reasoning,
            prompt_tail=self.state.recent,
            keep_leading_space=bool(self._opening),
        )

    def _draw(self, logits: mx.array, unread: mx.array | None) -> mx.array:
        """[token, whether the logits were finite], so that one read gives both."""
        recent = None
        if self._sampler.penalises:
            recent = mx.array(self.state.recent, mx.uint32)
            if unread is not None:
                recent = mx.concatenate([recent, unread])[-PENALTY_WINDOW:]
        allowed = None if self._constraint is None else self._constraint.allowed()
        token = self._sampler(logits, self.state.length + (unread is not None), recent, allowed)
        return mx.concatenate([token, all_finite(logits).astype(token.dtype)])

    def _read_token(self) -> Delta:
        assert self._stream is not None
        token, was_finite = cast("list[int]", self._token.tolist())
        require_finite(bool(was_finite))
        self.timings.decode_seconds += self._lap()
        if token in self.state.prompter.tokenizer.stop_ids:
            return self.finish("stop")
        if self._top_logprobs is not None:
            self.logprobs.append(_logprob(self.state.logits, token, self._top_logprobs))
        self.state.commit_token(token, self._next_logits)
        self.tokens.append(token)
        self.usage.completion_tokens += 1
        delta = self._record(self._stream.push(token))
        if reason := self._reason_to_end():
            rest = self.finish(reason)
            return Delta(delta.text + rest.text, delta.reasoning + rest.reasoning)
        if self._constraint is None:
            self._token = self._next_token
        else:
            self._constraint.accept(token)
            self._token = self._draw(self._next_logits, None)
            mx.async_eval(self._token)
        return delta

    def _reason_to_end(self) -> FinishReason | None:
        if self.hit_stop_string:
            return "stop"
        if len(self.tokens) == self.params.max_tokens:
            return "length"
        return "context" if self.state.length >= self.state.context_length else None

    def _record(self, delta: Delta) -> Delta:
        self.text += delta.text
        self.reasoning += delta.reasoning
        return delta

    def _lap(self) -> float:
        before, self._clock = self._clock, time.perf_counter()
        return self._clock - (before or self._clock)


def _constraint(
    state: SequenceState, params: SamplingParams, opening: str
) -> JsonConstraint | None:
    if params.json_schema is None:
        return None
    if opening:
        raise InvalidInputError(
            "json_schema shapes the whole reply, so the reply can't have a given opening. "
            "Leave out one of the two."
        )
    return JsonConstraint(params.json_schema, state.prompter.tokenizer)


def _logprob(logits: mx.array, token: int, top: int) -> TokenLogprob:
    values = np.array(logits, np.float64)
    values -= values.max()
    values -= np.log(np.exp(values).sum())
    best = np.argpartition(-values, min(top, len(values) - 1))[:top].tolist()
    ranked = sorted(((i, float(values[i])) for i in best), key=lambda entry: -entry[1])
    return TokenLogprob(token, float(values[token]), ranked)
