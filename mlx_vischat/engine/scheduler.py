"""Which jobs run, and how many rows each gets in a step. It knows nothing of tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Generic, TypeVar

Job = TypeVar("Job", bound=Hashable)
Client = TypeVar("Client", bound=Hashable)

# Decode steps to run between prefill chunks, so that a long prompt does not stall other replies.
DECODE_STEPS_BETWEEN_TURNS = 8


class Work(Enum):
    WAIT = auto()
    WAIT_FOR_MEMORY = auto()
    ENCODE = auto()
    PREFILL = auto()
    DECODE = auto()
    SCORE = auto()


@dataclass(frozen=True)
class PendingWork:
    """What a job could do now: up to `rows` rows, and no fewer than `min_rows`."""

    kind: Work
    rows: int = 0
    min_rows: int = 1
    held_rows: int = 0
    """The rows that it keeps in memory while it waits to be scored."""


class Scheduler(Generic[Client, Job]):
    """Shares `slots` and each step's rows between clients, each with a stream of jobs.

    Clients take turns, and one client's jobs go in order. A client with many jobs fills the free
    slots but never keeps another out: `slots` clients can always run one job each.
    """

    def __init__(self, slots: int) -> None:
        self.slots = slots
        self.running: dict[Job, Client] = {}
        # In the order of their turns, each client's next job and the ones after it.
        self._queues: dict[Client, tuple[Job | None, Iterator[Job]]] = {}
        self._decode_steps_owed = 0

    def __contains__(self, client: Client) -> bool:
        """Whether the client has a job that runs or waits."""
        return client in self._queues

    def add(self, client: Client, jobs: Iterable[Job]) -> None:
        """Queue the jobs. The iterable is read lazily, one job ahead of admission."""
        rest = iter(jobs)
        if (first := next(rest, None)) is not None:
            self._queues[client] = first, rest

    def admit(self) -> None:
        """Give each free slot to the waiting client that runs the fewest jobs."""
        while waiting := [client for client, queue in self._queues.items() if queue[0] is not None]:
            counts = Counter(self.running.values())
            client = min(waiting, key=counts.__getitem__)
            if len(self.running if counts[client] else counts) >= self.slots:
                return
            job, rest = self._queues[client]
            assert job is not None
            self._queues[client] = next(rest, None), rest
            self.running[job] = client

    def remove(self, job: Job) -> None:
        client = self.running.pop(job)
        if self._queues[client][0] is None and client not in self.running.values():
            del self._queues[client]

    def drop_waiting(self, client: Client) -> None:
        """Forget the client's jobs that have not been admitted."""
        if client in self.running.values():
            self._queues[client] = None, iter(())
        else:
            self._queues.pop(client, None)

    def plan(self, pending: Mapping[Job, PendingWork], budget: int) -> dict[Job, int]:
        """The rows of each job in the next step: one for every reply, and `budget` for the rest.

        Only a first job whose rows can't be divided goes over the budget.
        """
        plan = {job: 1 for job, work in pending.items() if work.kind is Work.DECODE}
        if plan and self._decode_steps_owed:
            self._decode_steps_owed -= 1
            return plan
        turn = self._next_turn(pending, budget)
        served = {self.running[job] for job in turn}
        kept_waiting = served and any(self.running[job] not in served for job in plan)
        self._decode_steps_owed = DECODE_STEPS_BETWEEN_TURNS if kept_waiting else 0
        if turn:
            first = self.running[next(iter(turn))]
            self._queues[first] = self._queues.pop(first)
        return plan | turn

    def _next_turn(self, pending: Mapping[Job, PendingWork], budget: int) -> dict[Job, int]:
        """Fill the budget with tower work or decoder work, whichever the first ready job has."""
        ready = [job for client in self._queues for job in self._ready(client, pending, budget)]
        turn: dict[Job, int] = {}
        for job in ready:
            work = pending[job]
            same_network = (work.kind is Work.ENCODE) == (pending[ready[0]].kind is Work.ENCODE)
            if same_network and (not turn or work.min_rows <= budget):
                turn[job] = max(work.min_rows, min(work.rows, budget))
                budget -= turn[job]
        return turn

    def _ready(self, client: Client, pending: Mapping[Job, PendingWork], budget: int) -> list[Job]:
        own = {job: w for job, w in pending.items() if self.running[job] == client}
        kinds = {Work.ENCODE, Work.PREFILL, Work.SCORE}
        # Hold scoring back while more contexts are on their way, until it fills a pass.
        scoring = sum(w.rows + w.held_rows for w in own.values() if w.kind is Work.SCORE)
        others_follow = any(w.kind in (Work.WAIT, Work.ENCODE, Work.PREFILL) for w in own.values())
        if others_follow and scoring < budget:
            kinds.remove(Work.SCORE)
        return [job for job, work in own.items() if work.kind in kinds]
