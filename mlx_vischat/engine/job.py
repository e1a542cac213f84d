"""A running request: its stages, and the cached rows that it starts from and leaves behind."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from mlx_vischat.decoder.model import Decoder
from mlx_vischat.engine.drafts import Drafter
from mlx_vischat.engine.events import Completion, Event, Usage
from mlx_vischat.engine.media_encoder import MediaEncoder, Pool
from mlx_vischat.engine.prefix_cache import PrefixCache, last_cut
from mlx_vischat.engine.sequence import SequenceState
from mlx_vischat.engine.stages import Prefill, Stage, Wait
from mlx_vischat.errors import ContextOverflowError, MemoryLimitError
from mlx_vischat.kernels.device import reporting_exhaustion
from mlx_vischat.prompt.layout import Prompt, shared_length
from mlx_vischat.prompt.prompter import Prompter
from mlx_vischat.weights.gguf_file import GGUFFile

Result = TypeVar("Result")
Steps = Generator[Stage | Event, None, Result]

# Fewer shared rows than this are quicker to compute again than to copy or to wait for.
_WORTH_REUSING = 8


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
    files: Sequence[GGUFFile]
    """Those that the decoder and its drafter read."""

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
        self._ended = threading.Event()
        self._steps = handler(self)

    def advance(self) -> Iterator[Event]:
        """Go on to the next stage that has work to do. At the end, `stage` is None."""
        while self.stage is None or self.stage.is_done:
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
            if (prefix := self.prefix_to_cache) is None:
                self.resources.prefixes.save(state, self.scope)
            elif rows := state.cache.reusable_rows(min(len(prefix), state.length)):
                self.resources.prefixes.save(state.fork_at(prefix.split(rows)[0]), self.scope)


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
