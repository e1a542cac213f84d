"""Replies for many pictures: workers decode and resize ahead, and the decoder runs a batch."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from mlx_vischat.caption.job import Job
from mlx_vischat.caption.replies import Reply, before_loop
from mlx_vischat.errors import ContextOverflowError, ImageError, MemoryLimitError
from mlx_vischat.media.geometry import PreparedImage
from mlx_vischat.pair import Pair
from mlx_vischat.runtime.batch import Batch
from mlx_vischat.runtime.completion import start_completion
from mlx_vischat.runtime.generation import Generation
from mlx_vischat.text.message import Message


def describe(pair: Pair, job: Job, paths: Sequence[Path]) -> Generator[Reply, None, None]:
    """One reply for each path, in the order in which they finish."""
    batch = Batch(job.batch_size)
    running: dict[Generation, Path] = {}
    workers = ThreadPoolExecutor(job.workers, thread_name_prefix="vischat-picture")
    try:
        for path, prepared in _prepared_ahead(pair, job, paths, workers):
            try:
                generation = _start(pair, job, path, prepared.result())
            except ImageError as error:
                yield Reply(path, error=str(error))
            except (ContextOverflowError, MemoryError, MemoryLimitError) as error:
                cause = str(error).rstrip(".") or "out of memory"
                yield Reply(path, error=f"{path}: {cause}. A lower --max-image-tokens may help.")
            else:
                running[generation] = path
                batch.submit(generation)
            while len(batch) == batch.slots:
                yield from _step(batch, running, job.wording.verbatim)
        while running:
            yield from _step(batch, running, job.wording.verbatim)
    finally:
        workers.shutdown(cancel_futures=True)


def _prepared_ahead(
    pair: Pair, job: Job, paths: Sequence[Path], workers: ThreadPoolExecutor
) -> Iterator[tuple[Path, Future[PreparedImage]]]:
    """Far enough ahead to refill a whole batch, and no further, so that memory stays flat."""
    embedder = pair.require_embedder()
    ahead: deque[tuple[Path, Future[PreparedImage]]] = deque()
    for path in paths:
        ahead.append((path, workers.submit(embedder.prepare, path)))
        if len(ahead) > max(job.batch_size, job.workers):
            yield ahead.popleft()
    while ahead:
        yield ahead.popleft()


def _start(pair: Pair, job: Job, path: Path, prepared: PreparedImage) -> Generation:
    wording = job.wording
    (soft_tokens,) = pair.require_embedder().encode_prepared([prepared])
    messages = [Message("user", [soft_tokens, wording.prompt_for(path)])]
    if wording.system:
        messages.insert(0, Message("system", [wording.system]))
    params = replace(job.params, max_tokens=job.params.max_tokens or wording.max_tokens)
    return start_completion(pair.model, messages, params, opening=wording.opening_for(path))


def _step(batch: Batch, running: dict[Generation, Path], verbatim: bool) -> Iterator[Reply]:
    for generation, delta in batch.step():
        if generation.error is not None:
            path = running.pop(generation)
            yield Reply(path, error=f"{path}: {generation.error}")
        elif delta.text and (text := before_loop(generation.text, verbatim=verbatim)) is not None:
            batch.cancel(generation)
            yield Reply(running.pop(generation), text, "loop")
        elif generation.finish_reason is not None:
            flag = "" if generation.finish_reason == "stop" else "truncated"
            yield Reply(running.pop(generation), generation.text, flag)
