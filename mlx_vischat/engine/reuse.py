"""How a job starts from rows that are already computed, and leaves its own for later jobs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import accumulate, takewhile
from typing import Any

import numpy as np

from mlx_vischat.engine.events import Usage
from mlx_vischat.engine.job import Job, Steps
from mlx_vischat.engine.prefill import Prefill
from mlx_vischat.engine.prefix_cache import last_cut, row_keys, shared_rows
from mlx_vischat.engine.sequence import SequenceState
from mlx_vischat.engine.stages import Wait
from mlx_vischat.errors import MemoryLimitError, TemplateError
from mlx_vischat.kernels.device import reporting_exhaustion
from mlx_vischat.prompt.layout import Prompt
from mlx_vischat.prompt.prompter import Prompter
from mlx_vischat.prompt.rows import NOT_TEXT
from mlx_vischat.text.message import Message
from mlx_vischat.vision.soft_tokens import Part, SoftTokens

# Fewer shared rows than this are quicker to compute again than to copy or to wait for.
_WORTH_REUSING = 8
# A long message often ends in a short part that varies, such as the question after a document.
_VARYING_END, _LONG_PROMPT = 64, 512


def resume(
    job: Job,
    prompt: Prompt,
    keys: np.ndarray,
    checkpoints: Iterable[int],
    pinned: SequenceState | None = None,
    wants_logits: bool = True,
) -> Steps[Prefill]:
    """The prefill of what no kept or running sequence can give. It fills `pinned`, if given."""
    prefixes = job.resources.prefixes
    while True:
        others = [other for other in job.running if other.scope == job.scope]
        live = [pinned] if pinned is not None else []
        live += [other.prefill.state for other in others if other.prefill is not None]
        match = prefixes.match(prompt, keys, job.scope, live)
        if (wait := _wait_for_shared_rows(prompt, keys, match.reusable, others)) is None:
            break
        yield wait
    state = SequenceState(job.resources.decoder)
    if match.state is not None and (match.reusable >= _WORTH_REUSING or match.state is pinned):
        state = match.state
    start, rest = prompt.split(min(match.reusable, state.length))
    if state.length and not (state is pinned and state.length == len(start)):
        state = state.fork_at(start)
    if pinned is not None and state is not pinned:
        pinned.replace_with(state)
        state = pinned
    if state.length:
        state.cache.checkpoint()
        prefixes.drop_starts_of(state, job.scope)
    job.completion.usage = usage(len(start), rest)
    stops = [rows for rows in (*checkpoints, match.shared) if rows >= _WORTH_REUSING]
    job.prefill = Prefill(state, rest, keys, stops, wants_logits)
    return job.prefill


def keep(job: Job, state: SequenceState, start: Prompt | None = None) -> None:
    """Leave the sequence, or only its `start`, in the prefix cache."""
    # A reply is not lost for want of memory to keep its rows.
    with suppress(MemoryLimitError), reporting_exhaustion():
        if start is None:
            job.resources.prefixes.save(state, job.scope)
        elif rows := state.cache.reusable_rows(min(len(start), state.length)):
            job.resources.prefixes.save(state.fork_at(start.split(rows)[0]), job.scope)


def usage(cached: int, rows: Prompt) -> Usage:
    image_rows = int((rows.tokens == NOT_TEXT).sum()) if len(rows) else 0
    return Usage(cached + len(rows), cached, image_rows)


def media_bounds(parts: Sequence[Part]) -> list[int]:
    """The rows before the first picture and up to the end of the last; empty if there is none."""
    ends = list(accumulate(map(len, parts), initial=0))
    places = [index for index, part in enumerate(parts) if isinstance(part, SoftTokens)]
    return [ends[places[0]], ends[places[-1] + 1]] if places else []


def branch_points(
    prompter: Prompter, messages: Sequence[Message], parts: Sequence[Part], **options: Any
) -> list[int]:
    """Where later prompts are likely to part from this one.

    That is after the system prompt, around the media, and after the last message, since a template
    may write a reply's header differently once the reply is in the past.
    """
    keys, points = row_keys(parts), media_bounds(parts)
    if len(keys) > _LONG_PROMPT and len(keys) - _VARYING_END > max(points, default=0):
        points.append(len(keys) - _VARYING_END)
    system = list(takewhile(lambda message: message.role in ("system", "developer"), messages))
    others = [messages]
    if system or options.get("tools"):
        others.append([*system, Message("user", ["\x00"])])
    for other in others:
        with suppress(TemplateError):
            rendered = prompter.render(other, generation_prompt=False, **options)
            points.append(shared_rows(keys, row_keys(rendered)))
    return points


def _wait_for_shared_rows(
    prompt: Prompt, keys: np.ndarray, reusable: int, others: Iterable[Job]
) -> Wait | None:
    """A wait for the job that is about to compute most of this prompt's start, if one is."""
    leader, prefill, most = None, None, reusable + _WORTH_REUSING
    for other in others:
        if other.prefill is not None and other.stage is other.prefill:
            rows = last_cut(prompt, shared_rows(keys[:-1], other.prefill.keys))
            if rows > max(most, other.prefill.state.length):
                leader, prefill, most = other, other.prefill, rows
    if leader is None or prefill is None:
        return None
    prefill.checkpoints.add(most)
    return Wait(lambda: leader.stage is not prefill or prefill.state.length >= most)
