"""Generating a reply, a token at each step.

A token is fed to the decoder, and the next one is drawn, before the token itself is read back.
So the device is never idle, and the host waits for it once a token.

A pass may also stage a draft after that token. Tokens are still drawn and committed one at a time,
exactly as without it, and one that equals the draft's next token merely needs no pass.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import mlx.core as mx
import numpy as np

from mlx_vischat.decoder.segment import Segment
from mlx_vischat.engine.draft_sources import DraftSource, Lookup
from mlx_vischat.engine.drafts import Offer
from mlx_vischat.engine.events import (
    Completion,
    Event,
    FinishReason,
    Prefilled,
    Token,
    TokenLogprob,
)
from mlx_vischat.engine.job import Resources
from mlx_vischat.engine.requests import GenerateRequest
from mlx_vischat.engine.sampling import Draw, Sampler, all_finite, require_finite
from mlx_vischat.engine.scheduler import PendingWork, Work
from mlx_vischat.engine.sequence import SequenceState
from mlx_vischat.engine.stages import DecoderStage
from mlx_vischat.errors import InvalidInputError
from mlx_vischat.text.constraints.grammar import Constraint
from mlx_vischat.text.reply.stream import Delta, ReplyStream
from mlx_vischat.text.tokenizer.tokenizer import Tokenizer

# A reply that has drafted is likely to again, so it stays out of a batch for this many passes.
_PASSES_ALONE = 4


class Decode(DecoderStage):
    """Fills in `completion`. The sequence holds every one of its tokens."""

    def __init__(
        self,
        completion: Completion,
        request: GenerateRequest,
        tokenizer: Tokenizer,
        constraint: Constraint | None,
        stream: ReplyStream,
        sources: Sequence[DraftSource],
    ) -> None:
        self._completion, self._constraint, self._stream = completion, constraint, stream
        self._sampler, self._stop_ids = Sampler(request.params, tokenizer), tokenizer.stop_ids
        self._top_logprobs, self._should_cancel = request.top_logprobs, request.should_cancel
        self._sources, self._draft, self._passes_alone = list(sources), list[int](), 0
        self._draft_is_prediction = False
        self._token: int | None = None
        """The token of `_drawn`, once it has been read."""

    def start(self, state: SequenceState, resources: Resources) -> Prefilled:
        """Draw the first token, from the logits that the prefill left."""
        self.state, self._cursor = state, state.cursor
        self._room = resources.context_length - state.length
        state.draft.clear()
        if resources.drafter is not None and state.trace is None:
            self._sources += resources.drafter.sources(state)
        else:
            self._sources = []  # A trace would show rejected rows.
        self._logits = self._next_logits = state.require_logits()
        require_finite(bool(all_finite(self._logits)))
        self._drawn = self._next_drawn = self._draw(self._logits)
        mx.eval(self._drawn.result)
        return Prefilled()

    @property
    def is_done(self) -> bool:
        return self._completion.finish_reason is not None

    def pending(self) -> PendingWork:
        return PendingWork(Work.DECODE, 1)

    def offer(self) -> Offer:
        """What it could draft. Until the token is read, that starts with a guess of the token."""
        room = 0 if self._token in self._stop_ids else min(self._tokens_left(), self._room_left())
        return Offer(self._sources, int(max(room - 1, 0)))

    def read(self) -> int:
        """Wait for the token that was drawn last, and show it to the grammar and the sources."""
        self._require_same_sequence()
        while (token := self._read_drawn()) is None:
            pass
        return token

    def add_draft(self, source: DraftSource, length: int) -> None:
        """Verify the source's guesses in the next pass. The token before them has been read."""
        self._draft, self._passes_alone = source.draft(length), _PASSES_ALONE
        self._draft_is_prediction = isinstance(source, Lookup) and source.is_prediction
        self._completion.usage.drafted_tokens += length
        self._completion.prediction_drafted += length * self._draft_is_prediction

    def accept_drafted(self) -> Sequence[Event]:
        """If the next token is the one that the last pass staged, commit it."""
        token, (drafted, self._next_logits) = self.read(), self.state.draft.popleft()
        if token != drafted and token not in self._stop_ids:
            self.state.draft.clear()
            return ()
        if token not in self._stop_ids:
            self._completion.usage.accepted_tokens += 1
            self._completion.prediction_accepted += self._draft_is_prediction
        return self._commit(token, has_drawn_next=False)

    def segment(self, rows: int) -> Segment:
        self._require_same_sequence()
        self._passes_alone -= 1
        return self.state.token_segment(self._drawn.result[:1], self._draft, self._passes_alone < 0)

    def queue(self, output: mx.array | None) -> Sequence[mx.array | Draw]:
        assert output is not None
        self._next_logits, *later = logits = list(output)
        self._staged, self._draft = list(zip(self._draft, later, strict=True)), []
        if self._constraint is not None:
            return logits  # What is allowed next depends on the token, which may not be read yet.
        self._next_drawn = self._draw(self._next_logits, unread=self._drawn.result[:1])
        return [self._next_drawn, *logits]

    def settle(self) -> Sequence[Event]:
        if (token := self._read_drawn()) is None:
            return ()  # The row that was just staged is for the wrong token, and is not committed.
        events = self._commit(token, has_drawn_next=self._constraint is None)
        if self._staged and not self.is_done:
            mx.eval(self._drawn.result)  # So that the pass is over when it is timed.
            self.state.draft.extend(self._staged)
        self._staged = []
        return events

    def _require_same_sequence(self) -> None:
        if self.state.cursor is not self._cursor:
            raise InvalidInputError(
                "The session was used while this reply was open, so the reply can't go on. "
                "Read or close a reply first, or generate on a fork of the session."
            )

    def _read_drawn(self) -> int | None:
        """The token, or None if it was void and has been drawn again."""
        if self._token is None:
            token, needs_whole_sort, was_finite = cast("list[int]", self._drawn.result.tolist())
            require_finite(bool(was_finite))
            if needs_whole_sort:
                self._drawn = self._draw(self._logits, whole_sort=True)
                mx.eval(self._drawn.result)
                return None
            self._token = token
            if token not in self._stop_ids:
                if self._constraint is not None:
                    self._constraint.accept(token)
                for source in self._sources:
                    source.observe(token)
        return self._token

    def _commit(self, token: int, has_drawn_next: bool) -> Sequence[Event]:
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
        self._token = None
        if has_drawn_next:
            self._drawn = self._next_drawn
        else:
            self._drawn = self._draw(self._logits)
            mx.async_eval(self._drawn.result)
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
        if self._tokens_left() <= 0:
            return "length"
        return "context" if self._room_left() <= 0 else None

    def _tokens_left(self) -> float:
        completion = self._completion
        return self._sampler.params.tokens_left(len(completion.tokens), completion.reasoning_tokens)

    def _room_left(self) -> int:
        return self._room - len(self._completion.tokens)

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
