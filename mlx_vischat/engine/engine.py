"""The engine's loop: admit jobs, plan a step, run it, and report what happened."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, count
from typing import NamedTuple, TypeVar

import mlx.core as mx

from mlx_vischat.decoder.model import join_rows
from mlx_vischat.decoder.segment import Segment
from mlx_vischat.engine.decode import Decode
from mlx_vischat.engine.events import Event, Failed, LastEvent
from mlx_vischat.engine.handlers import handle
from mlx_vischat.engine.job import Job, Resources, reserved_by
from mlx_vischat.engine.media_encoder import Encode
from mlx_vischat.engine.requests import Request
from mlx_vischat.engine.sampling import Draw, draw_together
from mlx_vischat.engine.scheduler import PendingWork, Scheduler, Work
from mlx_vischat.engine.stages import DecoderStage, Wait
from mlx_vischat.errors import require_count
from mlx_vischat.kernels.device import reporting_exhaustion, require_own_process

DEFAULT_SLOTS = 8
# With nothing to compute, a step waits this long for a worker thread.
_IDLE_SECONDS = 0.005


Item = TypeVar("Item")


@dataclass(eq=False)
class RequestGroup:
    """Requests that were submitted together, with the passes and seconds that they have taken."""

    private: bool = False
    """Whether they share rows with each other only, and leave none in the cache."""
    scope: str = ""
    """Otherwise they share rows with all requests of this scope."""
    passes: Counter[Work] = field(default_factory=Counter)
    seconds: defaultdict[Work, float] = field(default_factory=lambda: defaultdict(float))


class Update(NamedTuple):
    group: RequestGroup
    number: int
    """Which of the group's requests it is about, from 0."""
    event: Event


class Engine:
    """Runs requests on one model, up to `slots` of them at once. Use it from one thread at a time.

    Engines that are given the same `resources` share their caches.
    """

    def __init__(self, resources: Resources, slots: int = DEFAULT_SLOTS) -> None:
        self.resources = resources
        self._scheduler: Scheduler[RequestGroup, Job] = Scheduler(require_count("slots", slots))
        self._updates: list[Update] = []

    def __contains__(self, group: RequestGroup) -> bool:
        """Whether one of its requests has not ended."""
        return group in self._scheduler

    @property
    def running(self) -> set[RequestGroup]:
        """The groups that have a running request. Any thread may ask."""
        return set(self._scheduler.running.copy().values())

    @property
    def memory_bytes(self) -> int:
        """What the weights, the caches and the running requests' reservations take now."""
        resources, memory = self.resources, self.resources.memory
        cached = resources.prefixes.nbytes + resources.media.nbytes
        return memory.weights + cached + memory.held(*reserved_by(self._scheduler.running.copy()))

    def submit(
        self, requests: Iterable[Request], group: RequestGroup | None = None
    ) -> RequestGroup:
        """Queue requests, which are read as slots come free. Nothing runs until `step`."""
        group, running = group or RequestGroup(), self._scheduler.running
        scope = group if group.private else group.scope
        jobs = (
            Job(partial(handle, request), number, self.resources, scope, running)
            for number, request in enumerate(requests)
        )
        self._scheduler.add(group, jobs)
        return group

    def cancel(self, group: RequestGroup) -> None:
        """End the group's requests. They give no more events."""
        self._scheduler.drop_waiting(group)
        for job, owner in list(self._scheduler.running.items()):
            if owner is group:
                self._end(job)

    def map(
        self,
        make_request: Callable[[Item], Request],
        items: Iterable[Item],
        group: RequestGroup | None = None,
        *,
        ordered: bool = True,
    ) -> Generator[tuple[Item, LastEvent], None, None]:
        """Run a request for each item, and give each item with its request's last event.

        Results come in the items' order or, unless `ordered`, as they finish. An error in
        `make_request` is that item's `Failed`. An error in `items` is raised after the results of
        the items before it. Leaving the loop cancels the rest.
        """
        submitted: dict[int, tuple[int, Item]] = {}
        ended: dict[int, tuple[Item, LastEvent]] = {}
        errors: list[Exception] = []

        def requests() -> Iterator[Request]:
            numbers = count()
            try:
                for index, item in enumerate(items):
                    try:
                        request = make_request(item)
                    except Exception as error:
                        ended[index] = item, Failed(error)
                    else:
                        submitted[next(numbers)] = index, item
                        yield request
            except Exception as error:
                errors.append(error)

        group = self.submit(requests(), group)
        try:
            for due in count():
                while not (due in ended if ordered else ended) and group in self:
                    for _, number, event in self.step():
                        if isinstance(event, LastEvent):
                            index, item = submitted.pop(number)
                            ended[index] = item, event
                if not ended:
                    break
                yield ended.pop(due if ordered else next(iter(ended)))
        finally:
            self.cancel(group)
        if errors:
            raise errors[0]

    def step(self) -> list[Update]:
        """Do a bounded piece of work: a token for each reply, and a budget of other rows.

        A request that fails ends with a `Failed` event, and the others go on.
        """
        require_own_process()
        self._scheduler.admit()
        with self._failing(list(self._scheduler.running)):
            for file in self.resources.files:
                file.require_unchanged()
        self._advance()
        if not self._updates:  # Report events before doing work that the caller may cancel.
            self._accept_drafted()
            if not self._updates:
                self._work()
            self._advance()
        updates, self._updates = self._updates, []
        return updates

    def _advance(self) -> None:
        for job, group in list(self._scheduler.running.items()):
            if job.must_advance:
                with self._failing([job]):
                    self._updates += (Update(group, job.number, e) for e in job.advance())
                    if job.stage is None:
                        self._end(job)

    def _accept_drafted(self) -> None:
        """Commit a token of each verified draft. One a step lets a reader stop at any token."""
        for job, group in list(self._scheduler.running.items()):
            if isinstance(stage := job.stage, Decode) and stage.state.draft:
                started = time.perf_counter()
                with self._failing([job]):
                    self._updates += (Update(group, job.number, e) for e in stage.accept_drafted())
                seconds = time.perf_counter() - started
                job.completion.timings.decode_seconds += seconds
                group.seconds[Work.DECODE] += seconds

    def _work(self) -> None:
        stages = {job: job.stage for job in self._scheduler.running if job.stage is not None}
        pending = {job: stage.pending() for job, stage in stages.items()}
        plan = self._scheduler.plan(pending, self._make_room(pending.values()))
        if not plan:
            futures = [s.future for s in stages.values() if isinstance(s, Wait) and s.future]
            wait(futures, _IDLE_SECONDS, FIRST_COMPLETED)
        decoding = {job: s for job in plan if isinstance(s := stages[job], DecoderStage)}
        if decoding:
            with self._timed({job: pending[job] for job in decoding}), self._failing(decoding):
                self._decoder_pass(decoding, plan)
        if chosen := {job: s for job in plan if isinstance(s := stages[job], Encode)}:
            everyone = [stage for stage in stages.values() if isinstance(stage, Encode)]
            with self._timed({job: pending[job] for job in chosen}):
                self.resources.media.step(list(chosen.values()), everyone)

    def _make_room(self, pending: Iterable[PendingWork]) -> int:
        """The rows that the next pass may take from prompts. Cached prompts give way to it."""
        resources, jobs = self.resources, self._scheduler.running
        if not any(work.kind in (Work.PREFILL, Work.SCORE) for work in pending):
            return resources.decoder.kernels.prefill_rows
        (reservations, _), free = reserved_by(jobs), resources.free_bytes(jobs)
        rows = resources.memory.chunk_rows(reservations, free)
        resources.prefixes.trim(free - resources.memory.scratch(reservations, rows))
        return rows

    def _decoder_pass(self, stages: dict[Job, DecoderStage], plan: dict[Job, int]) -> None:
        drafter, started = self.resources.drafter, time.perf_counter()
        replies = {job: stage for job, stage in stages.items() if isinstance(stage, Decode)}
        if drafted := self._add_drafts(replies):
            started = time.perf_counter()
        segments: dict[Job, Segment] = {}
        for job in filter(self._scheduler.running.__contains__, stages):
            with self._failing([job]):
                segments[job] = stages[job].segment(plan[job])
        if not segments:
            return
        outputs = self._outputs(segments, stages[next(iter(segments))])
        queued = [one for job in segments for one in stages[job].queue(outputs.get(job))]
        arrays = [one for one in queued if not isinstance(one, Draw)]
        arrays += draw_together([one for one in queued if isinstance(one, Draw)])
        # Evaluate the caches too, since no other thread can evaluate this one's lazy arrays.
        mx.async_eval(arrays, [stages[job].state.cache.arrays for job in segments])
        for job in segments:
            group = self._scheduler.running[job]
            with self._failing([job]):
                self._updates += (Update(group, job.number, e) for e in stages[job].settle())
        if drafter is not None and len(replies) == len(stages):
            drafter.costs.record(len(replies), drafted, time.perf_counter() - started)

    def _add_drafts(self, replies: dict[Job, Decode]) -> int:
        """Give a draft to each reply for which one pays, and return their total length."""
        if (drafter := self.resources.drafter) is None or not replies:
            return 0
        # Drafting needs the last token, and waiting for that leaves a GPU idle for a moment.
        is_pipelined = self.resources.decoder.kernels.name == "mlx"
        if is_pipelined and not drafter.plan([reply.offer() for reply in replies.values()]):
            return 0
        ready = []
        for job, reply in replies.items():
            with self._failing([job]):
                reply.read()
                ready.append(job)
        drafts = drafter.plan([replies[job].offer() for job in ready])
        for index, (source, length) in drafts.items():
            with self._failing([ready[index]]):
                replies[ready[index]].add_draft(source, length)
        return sum(length for _, length in drafts.values())

    def _outputs(self, segments: dict[Job, Segment], first: DecoderStage) -> dict[Job, mx.array]:
        """Run the pass. One product gives the logits of every sequence that wants them."""
        decoder, drafter = self.resources.decoder, self.resources.drafter
        head = None if drafter is None else drafter.head
        chains = {job: segment for job, segment in segments.items() if segment.branches is None}
        fed = chains | segments  # Trees last.
        if head is not None and head.reads_every_row:
            fed |= {j: replace(s, wants_output=True, last_rows=len(s)) for j, s in chains.items()}
        hidden = decoder(list(fed.values()), first.state.trace)
        counts = {job: len(segment.output_rows) for job, segment in fed.items()}
        outputs = {} if hidden is None else _split(hidden, counts)
        if head is not None:
            head.follow(decoder, {fed[job]: outputs.get(job) for job in chains})
        wanted = {job: len(segment.output_rows) for job, segment in chains.items()}
        if hidden is not None and any(wanted.values()):
            if wanted != counts:
                hidden = join_rows([outputs[job][-rows:] for job, rows in wanted.items() if rows])
            outputs |= _split(decoder.logits(hidden), wanted)
        return {job: rows for job, rows in outputs.items() if wanted.get(job, True)}

    @contextmanager
    def _failing(self, jobs: Iterable[Job]) -> Iterator[None]:
        """An error in the block ends these jobs."""
        try:
            with reporting_exhaustion():
                yield
        except Exception as error:
            for job in jobs:
                if (group := self._scheduler.running.get(job)) is not None:
                    failed = Failed(error, had_started=job.prefill is not None)
                    self._updates.append(Update(group, job.number, failed))
                    self._end(job, failed=True)

    @contextmanager
    def _timed(self, pending: dict[Job, PendingWork]) -> Iterator[None]:
        shares = {(self._scheduler.running[job], work.kind) for job, work in pending.items()}
        kinds = Counter(group for group, _ in shares)
        started = time.perf_counter()
        yield
        seconds = time.perf_counter() - started
        for group, kind in shares:
            group.passes[kind] += 1
            group.seconds[kind] += seconds / kinds[group]
        for job, work in pending.items():
            timings = job.completion.timings
            if work.kind is Work.DECODE:
                timings.decode_seconds += seconds
            elif work.kind is Work.ENCODE:
                timings.encode_seconds += seconds
            else:
                timings.prefill_seconds += seconds

    def _end(self, job: Job, failed: bool = False) -> None:
        group = self._scheduler.running[job]
        try:
            job.close(failed)
        finally:
            self._scheduler.remove(job)
        if group.private and group not in self:
            self.resources.prefixes.drop_scope(job.scope)


def _split(rows: mx.array, counts: dict[Job, int]) -> dict[Job, mx.array]:
    """Each job's share of the rows, for those that have any."""
    counts = {job: size for job, size in counts.items() if size}
    if len(counts) == 1:
        return dict.fromkeys(counts, rows)
    return dict(zip(counts, mx.split(rows, list(accumulate(counts.values()))[:-1]), strict=True))
