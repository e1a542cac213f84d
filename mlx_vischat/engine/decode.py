"""Generating a reply, a token at each step.

A token is fed to the decoder, and the next one is drawn, before the token itself is read back.
So the device is never idle, and the host waits for it once a token.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import mlx.core as mx
import numpy as np

from mlx_vischat.decoder.segment import Segment
from mlx_vischat.engine.events import (
    Completion,
    Event,
    FinishReason,
    Prefilled,
    Token,
    TokenLogprob,
)
from mlx_vischat.engine.requests import GenerateRequest
from mlx_vischat.engine.sampling import Draw, Sampler, all_finite, require_finite
from mlx_vischat.engine.scheduler import PendingWork, Work
from mlx_vischat.engine.sequence import SequenceState
from mlx_vischat.engine.stages import DecoderStage
from mlx_vischat.errors import InvalidInputError
from mlx_vischat.text.constraints.grammar import Constraint
from mlx_vischat.text.reply.stream import Delta, ReplyStream
from mlx_vischat.text.tokenizer.tokenizer import Tokenizer


class Decode(DecoderStage):
    """Fills in `completion`. The sequence holds every one of its tokens."""

    def __init__(
        self,
        completion: Completion,
        request: GenerateRequest,
        tokenizer: Tokenizer,
        constraint: Constraint | None,
        stream: ReplyStream,
    ) -> None:
        self._completion, self._constraint, self._stream = completion, constraint, stream
        self._sampler, self._stop_ids = Sampler(request.params, tokenizer), tokenizer.stop_ids
        self._top_logprobs, self._should_cancel = request.top_logprobs, request.should_cancel

    def start(self, state: SequenceState, context_length: int) -> tuple[Prefilled, Decode]:
        """Draw the first token, from the logits that the prefill left."""
        self.state, self._cursor, self._room = state, state.cursor, context_length - state.length
        self._logits = self._next_logits = state.require_logits()
        require_finite(bool(all_finite(self._logits)))
        self._token = self._next_token = self._draw(self._logits)
        mx.eval(self._token.result)
        return Prefilled(), self

    @property
    def is_done(self) -> bool:
        return self._completion.finish_reason is not None

    def pending(self) -> PendingWork:
        return PendingWork(Work.DECODE, 1)

    def segment(self, rows: int) -> Segment:
        if self.state.cursor is not self._cursor:
            raise InvalidInputError(
                "The session was used while this reply was open, so the reply can't go on. "
                "Read or close a reply first, or generate on a fork of the session."
            )
        return self.state.token_segment(self._token.result[:1])

    def queue(self, output: mx.array | None) -> Sequence[mx.array | Draw]:
        assert output is not None
        self._next_logits = output
        if self._constraint is not None:
            return [output]  # What is allowed next depends on the token that is not yet read.
        self._next_token = self._draw(output, unread=self._token.result[:1])
        return [self._next_token, output]

    def settle(self) -> Sequence[Event]:
        token, needs_whole_sort, was_finite = cast("list[int]", self._token.result.tolist())
        require_finite(bool(was_finite))
        if needs_whole_sort:
            # The row that was just staged is for the wrong token, and is never committed.
            self._token = self._draw(self._logits, whole_sort=True)
            mx.eval(self._token.result)
            return ()
        if token in self._stop_ids:
            return [self._finish("stop")]
        completion, logprob = self._completion, None
        if self._top_logprobs is not None:
            completion.logprobs.append(logprob := _logprob(self._logits, token, self._top_logprobs))
        self.state.commit_token(token, self._next_logits)
        self._cursor, self._logits = self.state.cursor, self._next_logits
        completion.tokens.append(token)
        completion.usage.completion_tokens += 1
        event = Token(self._record(self._stream.push(token)), logprob)
        if event.delta.text and self._should_cancel and self._should_cancel(completion.text):
            completion.finish_reason = "cancelled"
            return [event]
        if reason := self._reason_to_end():
            return [event, self._finish(reason)]
        if self._constraint is None:
            self._token = self._next_token
        else:
            self._constraint.accept(token)
            self._token = self._draw(self._logits)
            mx.async_eval(self._token.result)
        return [event]

    def _draw(
        self, logits: mx.array, unread: mx.array | None = None, whole_sort: bool = False
    ) -> Draw:
        return self._sampler(
            logits,
            self.state.length + (unread is not None),
            self._cursor.recent,
            self._completion.tokens,
            unread,
            None if self._constraint is None else self._constraint.allowed(),
            whole_sort,
        )

    def _reason_to_end(self) -> FinishReason | None:
        if self._stream.stopped:
            return "stop"
        completion = self._completion
        if (
            self._sampler.params.tokens_left(len(completion.tokens), completion.reasoning_tokens)
            <= 0
        ):
            return "length"
        return "context" if len(self._completion.tokens) >= self._room else None

    def _finish(self, reason: FinishReason) -> Token:
        held_back = self._record(self._stream.finish())
        self._completion.finish_reason = reason
        return Token(held_back)

    def _record(self, delta: Delta) -> Delta:
        completion = self._completion
        completion.text += delta.text
        completion.reasoning += delta.reasoning
        completion.tool_calls += delta.tool_calls
        if delta.reasoning:
            completion.reasoning_tokens = len(completion.tokens)
        return delta


def _logprob(logits: mx.array, token: int, top: int) -> TokenLogprob:
    values = np.array(logits, np.float64)
    values -= values.max()
    values -= np.log(np.exp(values).sum())
    best = np.argpartition(-values, min(top, len(values) - 1))[:top].tolist()
    ranked = sorted(((i, float(values[i])) for i in best), key=lambda entry: -entry[1])
    return TokenLogprob(token, float(values[token]), ranked)
