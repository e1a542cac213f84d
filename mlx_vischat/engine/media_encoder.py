"""From attachments to soft tokens: decoded on worker threads, encoded in bounded pieces."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import copy_context
from threading import Event, Lock
from typing import Literal, NamedTuple, TypeVar, get_args

from cachetools import LRUCache

from mlx_vischat.audio.embedder import Embedder
from mlx_vischat.engine.requests import Attachment
from mlx_vischat.engine.scheduler import PendingWork, Work
from mlx_vischat.engine.stages import Stage
from mlx_vischat.errors import VischatError
from mlx_vischat.kernels.device import reporting_exhaustion
from mlx_vischat.media.files import CANCELLED
from mlx_vischat.media.open import file_of
from mlx_vischat.media.video.clip import VisionVideo
from mlx_vischat.vision.embedder import Prepared
from mlx_vischat.vision.soft_tokens import SoftTokens

# Each worker may hold a picture at full size, so there are few.
DEFAULT_WORKERS = min(4, os.cpu_count() or 1)
_REMEMBERED_FILES = 4096

Pool = Literal["text", "pictures", "clips"]
"""Each has threads of its own, so that short work never waits for a long clip or recording."""

_Result = TypeVar("_Result")


class _Key(NamedTuple):
    embedder: Embedder
    version: int
    """Of the tower's weights."""
    digest: bytes


class Resized(NamedTuple):
    """A picture or a clip that waits for the tower. Its full-size pixels are already dropped."""

    key: _Key
    prepared: Prepared


class Encode(Stage):
    """Takes some of a job's media through the tower."""

    def __init__(self, media: Sequence[Resized]) -> None:
        self.media = media
        self.batch: _Batch | None = None
        self.results: dict[_Key, SoftTokens] = {}
        self.error: Exception | None = None
        self.alone = False

    @property
    def missing(self) -> list[Resized]:
        return [one for one in self.media if one.key not in self.results]

    @property
    def is_done(self) -> bool:
        return self.error is not None or not self.missing

    def pending(self) -> PendingWork:
        rows = sum(one.prepared.rows for one in self.missing)
        return PendingWork(Work.ENCODE, rows, min_rows=rows)


class _Batch(NamedTuple):
    """Media that go through one tower together. It ends early if every job leaves it."""

    keys: list[_Key]
    steps: Generator[None, None, list[SoftTokens]]


class MediaEncoder:
    """Keeps up to `max_bytes` of soft tokens by content, so that nothing is encoded twice."""

    def __init__(self, max_bytes: int, workers: int = DEFAULT_WORKERS) -> None:
        self.max_bytes, self.workers = max_bytes, workers
        self._encoded = LRUCache[_Key | None, SoftTokens](max_bytes, _nbytes)
        self._keys_of_files = LRUCache[object, tuple[_Key, list[str]]](_REMEMBERED_FILES)
        self._lock = Lock()
        self._pools = {
            pool: ThreadPoolExecutor(workers, f"vischat-{pool}") for pool in get_args(Pool)
        }

    @property
    def nbytes(self) -> int:
        return int(self._encoded.currsize)

    def submit(
        self, compute: Callable[[], _Result], pool: Pool, cancelled: Event
    ) -> Future[_Result]:
        """Run on a worker thread, or on this one if Python has stopped its pools.

        It does that when the main thread ends, though other threads may still use the model.
        """
        context = copy_context()
        context.run(CANCELLED.set, cancelled)
        with suppress(RuntimeError):
            return self._pools[pool].submit(context.run, compute)
        done: Future[_Result] = Future()
        try:
            done.set_result(compute())
        except Exception as error:
            done.set_exception(error)
        return done

    def step(self, chosen: Sequence[Encode], everyone: Sequence[Encode]) -> None:
        """One piece of tower work for the first chosen stage, which the others may share."""
        for stage in everyone:
            if stage.batch is None:
                self._join(stage, everyone)
        if chosen[0].is_done:
            return
        batch = chosen[0].batch or self._start(chosen)
        members = [stage for stage in everyone if stage.batch is batch]
        try:
            if (encoded := _advance(batch.steps)) is None:
                return
            results = dict(zip(batch.keys, encoded, strict=True))
            with self._lock:
                self._encoded.update(r for r in results.items() if _nbytes(r[1]) <= self.max_bytes)
            for stage in everyone:
                stage.results |= {m.key: results[m.key] for m in stage.media if m.key in results}
        except Exception as error:
            for stage in members:
                # One job's bad picture must not fail the jobs that shared its batch.
                stage.error, stage.alone = error if len(members) == 1 else None, True
        for stage in members:
            stage.batch = None

    def _join(self, stage: Encode, everyone: Sequence[Encode]) -> None:
        """Take what was encoded while the stage waited, and join a batch that has more of it."""
        with self._lock:
            keys = [one.key for one in stage.missing if one.key in self._encoded]
            stage.results |= {key: self._encoded[key] for key in keys}
        wanted = {one.key for one in stage.missing}
        batches = (other.batch for other in everyone if other.batch and not stage.alone)
        stage.batch = next((batch for batch in batches if wanted.intersection(batch.keys)), None)

    def _start(self, chosen: Sequence[Encode]) -> _Batch:
        first, embedder = chosen[0], chosen[0].media[0].key.embedder
        members = [
            stage
            for stage in ([first] if first.alone else chosen)
            if stage.batch is None and stage.media[0].key.embedder is embedder
        ]
        media = {one.key: one.prepared for stage in members for one in stage.missing}
        batch = _Batch(list(media), embedder.encode_steps(list(media.values())))
        for stage in members:
            stage.batch = batch
        return batch

    def read(self, attachment: Attachment, embedder: Embedder, room: int) -> Resized | SoftTokens:
        """Decode and resize, unless the soft tokens are cached. For a worker thread."""
        media, max_rows, version = attachment.source, attachment.max_rows, embedder.version
        # A client sends its media again with every turn. Known bytes are not decoded again.
        content = getattr(media, "cache_key", None)
        sent = embedder, version, content, max_rows, isinstance(media, VisionVideo) and room
        file = file_of(media)
        with self._lock:
            key, warnings = self._keys_of_files.get(sent, (None, []))
            known = self._encoded.get(key)
        if file is not None and known is not None:
            for warning in warnings:
                file.warn(warning)
            return known
        with naming(attachment.name):
            prepared = embedder.prepare(media, max_rows, room)
        key = _Key(embedder, version, prepared.digest)
        with self._lock:
            if content and file is not None:
                self._keys_of_files[sent] = key, file.warnings
            return self._encoded.get(key) or Resized(key, prepared)


def _nbytes(soft: SoftTokens) -> int:
    return soft.rows.nbytes + (0 if soft.sound is None else soft.sound.rows.nbytes)


@reporting_exhaustion()
def _advance(steps: Generator[None, None, list[SoftTokens]]) -> list[SoftTokens] | None:
    try:
        next(steps)
    except StopIteration as end:
        return end.value
    return None


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Start the message of an error in the block with the name of the request's entry."""
    try:
        yield
    except VischatError as error:
        if str(error).startswith(name):
            raise
        raise type(error)(f"{name}: {error}") from None
