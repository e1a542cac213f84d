"""Replies for many pictures, which share the engine's steps."""

from collections.abc import Generator, Sequence
from dataclasses import replace
from pathlib import Path

from mlx_vischat.caption.job import Job
from mlx_vischat.caption.replies import Reply, before_loop
from mlx_vischat.engine.events import Completion, Failed, Finished, Started, Token
from mlx_vischat.engine.requests import Attachment, GenerateRequest
from mlx_vischat.errors import ContextOverflowError, ImageError, MemoryLimitError, VischatError
from mlx_vischat.pair import Pair
from mlx_vischat.text.message import Message


def describe(pair: Pair, job: Job, paths: Sequence[Path]) -> Generator[Reply, None, None]:
    """One reply for each path, in the order in which they finish."""
    engine = pair.model.create_engine(job.batch_size, workers=job.workers)
    running: dict[int, Completion] = {}
    for ticket, number, event in engine.run(_request(pair, job, path) for path in paths):
        path = paths[number]
        match event:
            case Started(completion):
                running[number] = completion
            case Token(delta) if delta.text and number in running:
                text = before_loop(running[number].text, verbatim=job.wording.verbatim)
                if text is not None:
                    engine.cancel(ticket, number)
                    del running[number]
                    yield Reply(path, text, "loop")
            case Finished(completion) if running.pop(number, None):
                flag = "" if completion.finish_reason == "stop" else "truncated"
                yield Reply(path, completion.text, flag)
            case Failed(error):
                yield Reply(path, error=_cause(path, error, running.pop(number, None) is not None))


def _request(pair: Pair, job: Job, path: Path) -> GenerateRequest:
    wording = job.wording
    messages = [Message("user", [Attachment(path), wording.prompt_for(path)])]
    if wording.system:
        messages.insert(0, Message("system", [wording.system]))
    return GenerateRequest(
        messages,
        replace(job.params, max_tokens=job.params.max_tokens or wording.max_tokens),
        pair.require_embedder(),
        opening=wording.opening_for(path),
        one_off=True,
    )


def _cause(path: Path, error: Exception, had_started: bool) -> str:
    """What went wrong with this picture. An error that every picture would meet is raised."""
    if isinstance(error, ImageError):
        return str(error)
    if isinstance(error, ContextOverflowError | MemoryLimitError):
        return f"{path}: {str(error).rstrip('.')}. A lower --max-image-tokens may help."
    if had_started and isinstance(error, VischatError):
        return f"{path}: {error}"
    raise error
