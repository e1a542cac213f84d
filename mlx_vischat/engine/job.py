"""A running request: its stages, and the cached rows that it starts from and leaves behind."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import TypeVar

import numpy as np

from mlx_vischat.decoder.cache import MAX_CHECKPOINTS
from mlx_vischat.decoder.model import Decoder
from mlx_vischat.decoder.state import MAX_DRAFT
from mlx_vischat.engine.drafts import Drafter
from mlx_vischat.engine.events import Completion, Event, Usage
from mlx_vischat.engine.media_encoder import MediaEncoder, Pool
from mlx_vischat.engine.memory import Memory, Reservation
from mlx_vischat.engine.prefix_cache import PrefixCache, last_cut
from mlx_vischat.engine.sequence import SequenceState
from mlx_vischat.engine.stages import DecoderStage, Prefill, Stage, Wait, WaitForMemory
from mlx_vischat.errors import ContextOverflowError, MemoryLimitError
from mlx_vischat.kernels.device import reporting_exhaustion
from mlx_vischat.prompt.layout import Prompt, Run, lay_out, shared_length
from mlx_vischat.prompt.prompter import Prompter
from mlx_vischat.weights.gguf_file import GGUFFile

Result = TypeVar("Result")
Steps = Generator[Stage | Event, None, Result]

# Fewer shared rows than this are quicker to compute again than to copy or to wait for.
_WORTH_REUSING = 8
# A reply reserves memory for this many tokens at first, and then for as many again as it has.
REPLY_ROWS = 1024
# A step stages a token and its draft.
_SPARE_ROWS = MAX_DRAFT + 1


@dataclass(frozen=True)
class Resources:
    """A model and its caches, which hold no state of a running request."""

    decoder: Decoder
    prompter: Prompter
    context_length: int
    prefixes: PrefixCache
    media: MediaEncoder
    drafter: Drafter | None
    """None if drafts are off."""
    memory: Memory
    files: Sequence[GGUFFile]
    """Those that the decoder and its drafter read."""

    def free_bytes(self, jobs: Iterable[Job]) -> int:
        """What these jobs and the cached pictures leave, for a pass and for cached prompts."""
        return self.memory.room() - self.memory.held(*reserved_by(jobs)) - self.media.nbytes

    def require_room(self, rows: int, name: str = "", at_least: bool = False) -> None:
        if rows > self.context_length:
            raise ContextOverflowError(
                f"{name or 'The prompt'} needs {'at least ' * at_least}{rows:,} tokens, and the "
                f"context holds {self.context_length:,}. Shorten it, start a new chat, or lower "
                "the image tokens."
            )


class Job:
    """`handler` gives its steps. It may reuse the rows of the `running` jobs of its `scope`."""

    def __init__(
        self,
        handler: Callable[[Job], Steps[None]],
        number: int,
        resources: Resources,
        scope: Hashable,
        running: Iterable[Job],
    ) -> None:
        self.number, self.resources, self.scope, self.running = number, resources, scope, running
        self.completion = Completion()
        self.stage: Stage | None = None
        self.prefill: Prefill | None = None
        """The prefill of its prompt, from when that begins until the job ends."""
        self.prefix_to_cache: Prompt | None = None
        """If set, the prefix cache gets only these first rows of the sequence."""
        self.reservation: Reservation | None = None
        self.media_rows = 0
        """The soft tokens that it holds, even while it waits for memory."""
        self._pauses_at = math.inf
        self._ended = threading.Event()
        self._steps = handler(self)

    @property
    def must_advance(self) -> bool:
        """Whether its stage is over, or its reply has filled the memory that it reserved."""
        if isinstance(stage := self.stage, DecoderStage) and not stage.state.draft:
            return stage.is_done or stage.state.length >= self._pauses_at
        return stage is None or stage.is_done

    def advance(self) -> Iterator[Event]:
        """Go on to the next stage that has work to do. At the end, `stage` is None."""
        while self.must_advance:
            self.stage, item = None, next(self._steps, None)
            if item is None:
                return
            if isinstance(item, Stage):
                self.stage = item
            else:
                yield item

    def submit(self, compute: Callable[[], Result], pool: Pool) -> Future[Result]:
        """Start work on a worker thread. Decoding there stops when the job ends."""
        return self.resources.media.submit(compute, pool, self._ended)

    def in_thread(self, compute: Callable[[], Result], pool: Pool = "text") -> Steps[Result]:
        """Compute on a worker thread, while other jobs go on."""
        future = self.submit(compute, pool)
        try:
            yield Wait(future.done, future)
        finally:
            future.cancel()  # If the job has ended, work that has not begun is dropped.
        return future.result()

    def reserve(self, rows: int, reply_rows: float = 0, checkpoints: int = 0) -> Steps[None]:
        """Wait until there is memory for `rows`, and for the start of a reply after them.

        Jobs are served in the order of their arrival. Raises MemoryLimitError if the rows would
        not fit even alone.
        """
        wanted = self._affordable(rows, min(reply_rows, REPLY_ROWS), checkpoints)
        if not self._may_have(wanted):
            yield WaitForMemory(partial(self._may_have, wanted))
        self.reservation = wanted

    def reply(self, decode: DecoderStage, prompt: Prompt | None) -> Steps[None]:
        """Decode, reserving more memory as the reply grows.

        If other jobs hold that memory, the reply gives up its own, so that they can't all wait
        for each other. When its turn comes, it computes the `prompt` and its tokens again.
        """
        state, tokens = decode.state, self.completion.tokens
        while True:
            assert self.reservation is not None
            self._pauses_at = self.reservation.rows - _SPARE_ROWS + 1
            yield decode
            self._pauses_at = math.inf
            if decode.is_done:
                return
            wanted = self._affordable(state.length, len(tokens), self.reservation.checkpoints)
            if prompt is None or self._may_have(wanted):
                self.reservation = wanted
                self.resources.prefixes.trim(self.resources.free_bytes(self.running))
                continue
            cursor, keys, self.reservation = state.cursor, state.keys, None
            state.replace_with(SequenceState(state.decoder))
            yield WaitForMemory(partial(self._may_have, wanted))
            self.reservation = wanted
            for rows in (prompt, lay_out([Run(np.array(tokens))])):
                yield Prefill(state, rows, keys, wants_logits=False)
            state.restore(cursor)

    def _affordable(self, rows: int, more: float, checkpoints: int) -> Reservation:
        """`rows`, and as many of `more` as would fit if the job ran alone."""
        memory, left = self.resources.memory, max(self.resources.context_length - rows, 0)
        least = Reservation(rows + _SPARE_ROWS, min(checkpoints, MAX_CHECKPOINTS))
        return memory.extended(least, int(min(more, left)), self.media_rows)

    def _may_have(self, wanted: Reservation) -> bool:
        earlier = takewhile(lambda job: job is not self, self.running)
        if self.reservation is None and any(isinstance(j.stage, WaitForMemory) for j in earlier):
            return False
        others, media_rows = reserved_by(job for job in self.running if job is not self)
        memory, media_rows = self.resources.memory, media_rows + self.media_rows
        return not others or memory.fits([*others, wanted], media_rows, self.resources.media.nbytes)

    def resume(
        self,
        prompt: Prompt,
        keys: np.ndarray,
        checkpoints: Iterable[int],
        pinned: SequenceState | None = None,
        wants_logits: bool = True,
    ) -> Steps[Prefill]:
        """The prefill of the rows that no cached or running sequence has. It fills `pinned`."""
        prefixes = self.resources.prefixes
        while True:
            others = {job: job.prefill for job in self.running if job.prefill}
            others = {job: prefill for job, prefill in others.items() if job.scope == self.scope}
            live = ([pinned] if pinned else []) + [prefill.state for prefill in others.values()]
            best, reusable, shared = prefixes.match(prompt, keys, self.scope, live)
            if (wait := _wait_for_prefix(prompt, keys, reusable, others)) is None:
                break
            yield wait
        state = SequenceState(self.resources.decoder)
        if best and (reusable >= _WORTH_REUSING or best is pinned):
            state = best
        cached, rest = prompt.split(min(reusable, state.length))
        if state.length and not (state is pinned and state.length == len(cached)):
            state = state.fork_at(cached)
        if pinned and state is not pinned:
            pinned.replace_with(state)
            state = pinned
        if state.length:
            state.cache.checkpoint()
            prefixes.drop_prefixes_of(state, self.scope)
        self.completion.usage = Usage(len(prompt), len(cached), rest.media_rows)
        stops = [rows for rows in (*checkpoints, shared) if rows >= _WORTH_REUSING]
        self.prefill = Prefill(state, rest, keys, stops, wants_logits)
        return self.prefill

    def close(self, failed: bool = False) -> None:
        """End the job. Unless it failed, its sequence goes into the prefix cache."""
        completion = self.completion
        completion.finish_reason = completion.finish_reason or ("error" if failed else "cancelled")
        self._ended.set()
        self._steps.close()
        prefill, self.prefill, self.stage = self.prefill, None, None
        if prefill is None or failed:
            return
        # Running out of memory here must not lose the reply.
        with suppress(MemoryLimitError), reporting_exhaustion():
            state = prefill.state
            # A sequence that leaves a batch is copied, and the batch keeps its buffers for now.
            is_copied = any(len(array) > 1 for array in state.cache.arrays)
            room = self.resources.free_bytes(j for j in self.running if is_copied or j is not self)
            if (prefix := self.prefix_to_cache) is None:
                self.resources.prefixes.save(state, self.scope, room)
            elif rows := state.cache.reusable_rows(min(len(prefix), state.length)):
                self.resources.prefixes.save(state.fork_at(prefix.split(rows)[0]), self.scope, room)


def reserved_by(jobs: Iterable[Job]) -> tuple[list[Reservation], int]:
    """The jobs' reservations, and their rows of soft tokens."""
    jobs = list(jobs)
    return [job.reservation for job in jobs if job.reservation], sum(j.media_rows for j in jobs)


def _wait_for_prefix(
    prompt: Prompt, keys: np.ndarray, reusable: int, others: dict[Job, Prefill]
) -> Wait | None:
    """If another job is now prefilling a longer prefix of this prompt, a wait until it has it."""
    leader, most = None, reusable + _WORTH_REUSING
    for job, prefill in others.items():
        if job.stage is prefill:
            rows = last_cut(prompt, shared_length(keys[:-1], prefill.keys))
            if rows > max(most, prefill.state.length):
                leader, most = job, rows
    if leader is None:
        return None
    prefill = others[leader]
    prefill.checkpoints.add(most)
    return Wait(lambda: leader.stage is not prefill or prefill.state.length >= most)
