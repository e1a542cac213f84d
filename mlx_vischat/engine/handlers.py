"""The life of each kind of request, top to bottom, as the stages and events that it yields."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, singledispatch
from itertools import takewhile
from typing import Any

import numpy as np

from mlx_vischat.engine.attachments import encode_attachments, encode_messages
from mlx_vischat.engine.decode import Decode
from mlx_vischat.engine.draft_sources import DraftSource, ForcedText, prediction_sources
from mlx_vischat.engine.events import Encoded, Finished, Scored, Started, Usage
from mlx_vischat.engine.job import Job, Result, Steps
from mlx_vischat.engine.prefix_cache import branch_points, media_bounds, row_keys
from mlx_vischat.engine.requests import (
    CountRequest,
    EncodeRequest,
    FeedRequest,
    GenerateRequest,
    Query,
    QueryTree,
    Request,
    ScoreRequest,
)
from mlx_vischat.engine.score import score_tree
from mlx_vischat.engine.sequence import Cursor, SequenceState
from mlx_vischat.engine.stages import Prefill
from mlx_vischat.errors import InvalidInputError
from mlx_vischat.text.constraints.fields import with_copies, with_fields
from mlx_vischat.text.constraints.grammar import reply_constraint
from mlx_vischat.text.constraints.tools import ToolUse
from mlx_vischat.text.message import Message, ToolCall
from mlx_vischat.text.reply.stream import ReplyStream
from mlx_vischat.text.reply.values import ConvertingStream
from mlx_vischat.vision.soft_tokens import Part

# Text longer than this for each token of the context is refused without being tokenised.
MOST_CHARACTERS_PER_TOKEN = 32
_LONG_TEXT, _MANY_PARTS = 20_000, 200


@singledispatch
def handle(request: Request, job: Job) -> Steps[None]:
    raise NotImplementedError(type(request))


@handle.register
def _generate(request: GenerateRequest, job: Job) -> Steps[None]:
    prompter, completion = job.resources.prompter, job.completion
    tools = request.tools
    options = _template_options(request)
    if request.opening and (request.params.json_schema is not None or (tools and tools.required)):
        raise InvalidInputError(
            "A schema or a required tool call shapes the whole reply, so the reply can't have a "
            "given opening. Leave out one of the two."
        )
    request = yield from _with_fields(request, job)

    def render(messages: Sequence[Message]) -> tuple[list[Part], list[int]]:
        parts = prompter.render(messages, opening=request.opening, **options)
        job.resources.require_room(sum(map(len, parts)) + 1)
        if request.one_off or not SequenceState(job.resources.decoder).needs_checkpoints:
            return parts, media_bounds(parts)[:1]
        return parts, branch_points(prompter, messages, parts, **options)

    parts, checkpoints = yield from _render(job, request, render, tools, request.opening)
    prompt = prompter.prompt(parts)
    decode = yield from _decode_stage(job, request, Cursor().after(prompt).recent)
    if request.one_off and checkpoints:
        job.prefix_to_cache = prompt.split(checkpoints[0])[0]
    job.media_rows = prompt.media_rows
    inherited = len(request.pinned.cache.checkpoints) if request.pinned else 0
    saved = inherited + len(set(checkpoints)) + 1
    yield from job.reserve(len(prompt), request.params.max_tokens or math.inf, saved)
    prefill = yield from job.resume(prompt, row_keys(parts), checkpoints, request.pinned)
    yield Started(completion)
    yield prefill
    yield decode.start(prefill.state, job.resources)
    yield from job.reply(decode, prompt)
    yield Finished(completion)


@handle.register
def _count(count: CountRequest, job: Job) -> Steps[None]:
    request, prompter = (yield from _with_fields(count.request, job)), job.resources.prompter
    render = partial(prompter.render, opening=request.opening, **_template_options(request))
    parts = yield from _render(job, request, render, request.tools, request.opening)
    job.completion.usage = Usage(len(prompter.prompt(parts)))
    yield from (Started(job.completion), Finished(job.completion))


def _with_fields(request: GenerateRequest, job: Job) -> Steps[GenerateRequest]:
    """The request, with its schema's fields described in its messages."""
    if (schema := request.params.json_schema) and not request.bare_schema:
        told = yield from job.in_thread(partial(with_fields, request.messages, schema))
        request = replace(request, messages=told)
    return request


def _template_options(request: GenerateRequest) -> dict[str, Any]:
    # An opening begins the answer, so it must not land in an open reasoning block.
    thinking = request.thinking and not request.opening
    return {
        "thinking": thinking,
        "tools": request.tools,
        "preserve_thinking": request.preserve_thinking,
    }


@handle.register
def _score(request: ScoreRequest, job: Job) -> Steps[None]:
    parts = yield from _render(job, request, request.render, name=request.name)
    prompt, tree = job.resources.prompter.prompt(parts), request.queries
    job.resources.require_room(len(prompt) + tree.depth, request.name)
    checkpoints = [request.shared_rows, *media_bounds(parts)[1:]]
    job.media_rows = prompt.media_rows
    branches = min(len(tree), job.resources.decoder.kernels.prefill_rows)
    yield from job.reserve(len(prompt) + branches, checkpoints=len(checkpoints) + 1)
    prefill = yield from job.resume(prompt, row_keys(parts), checkpoints, wants_logits=False)
    yield prefill
    scores: dict[Query, np.ndarray] = {}
    rows = 0
    while len(tree):
        scores |= yield from score_tree(prefill.state, tree, request.over_vocabulary)
        rows += len(tree)
        tree = QueryTree(request.follow_up(scores) if request.follow_up else ())
    yield Scored(scores, job.completion.usage, rows)


@handle.register
def _feed(request: FeedRequest, job: Job) -> Steps[None]:
    state, rows, completion = request.state, request.rows, job.completion
    job.resources.require_room(state.length + len(rows) + (request.params is not None))
    decode = None
    if request.params is not None:
        recent = state.cursor.after(rows).recent
        decode = yield from _decode_stage(job, GenerateRequest((), request.params), recent)
    yield from job.reserve(state.length + len(rows), math.inf if decode else 0)
    completion.usage = Usage(state.length + len(rows), state.length, rows.media_rows)
    yield Started(completion)
    yield Prefill(state, rows)
    if decode is not None:
        yield decode.start(state, job.resources)
        yield from job.reply(decode, None)
    yield Finished(completion)


@handle.register
def _encode(request: EncodeRequest, job: Job) -> Steps[None]:
    (soft,) = yield from encode_attachments(
        job, [request.attachment], request.embedder, request.rows_before, request.text_rows
    )
    yield Encoded(soft)


def _decode_stage(job: Job, request: GenerateRequest, recent: Sequence[int]) -> Steps[Decode]:
    """Made before the prefill, so that options that can't be met are refused before any work."""
    template, tokenizer = job.resources.prompter.template, job.resources.prompter.tokenizer
    params, tools = request.params, request.tools
    schema = params.json_schema
    make_stream: Callable[..., ReplyStream] = ReplyStream
    if schema and not request.bare_schema:
        schema, copies = yield from job.in_thread(partial(with_copies, schema))
        make_stream = partial(ConvertingStream, copies) if copies else ReplyStream
    constrain = partial(
        reply_constraint,
        template,
        tokenizer,
        json_schema=schema,
        tools=tools,
        prompt_tail=recent,
        thinking=request.thinking,
        ask_for_tool=not request.opening and not _follows_result(request.messages),
    )
    constraint = (yield from job.in_thread(constrain)) if tools or schema else constrain()
    stream = make_stream(
        tokenizer,
        stop=params.stop,
        reasoning=template.reasoning,
        prompt_tail=recent,
        keep_leading_space=bool(request.opening),
        tools=tools,
        **({"tool_format": template.tool_format} if tools else {}),
    )
    sources: list[DraftSource] = [] if constraint is None else [ForcedText(constraint, tokenizer)]
    if params.prediction and job.resources.drafter is not None:
        predict = partial(prediction_sources, params.prediction, tokenizer)
        is_long = len(params.prediction) > _LONG_TEXT
        sources += (yield from job.in_thread(predict)) if is_long else predict()
    return Decode(job.completion, request, tokenizer, constraint, stream, sources)


def _follows_result(messages: Sequence[Message]) -> bool:
    """Some clients send a tool's pictures in a user message after its result."""
    unanswered = takewhile(lambda message: message.role != "assistant", reversed(messages))
    return any(message.role == "tool" for message in unanswered)


def _render(
    job: Job,
    request: GenerateRequest | ScoreRequest,
    render: Callable[[Sequence[Message]], Result],
    tools: ToolUse | None = None,
    opening: str = "",
    name: str = "",
) -> Steps[Result]:
    """Encode the media and call `render`: on a worker thread, if it would hold up other jobs."""
    parts = [part for message in request.messages for part in message.parts()]
    texts = [opening, *(part for part in parts if isinstance(part, str | ToolCall))]
    texts += [str(tool.definition()) for tool in tools.tools] if tools else []
    characters = sum(len(str(text)) for text in texts)
    job.resources.require_room(characters // MOST_CHARACTERS_PER_TOKEN, name, at_least=True)
    messages = yield from encode_messages(job, request.messages, request.embedder)
    if not tools and characters <= _LONG_TEXT and len(messages) + len(parts) <= _MANY_PARTS:
        return render(messages)
    for soft in (soft for message in messages for soft in message.media):
        if soft.tile_grid is not None or soft.is_stamped:
            _ = soft.views  # Computed and cached here, since a worker thread must not run MLX.
    return (yield from job.in_thread(partial(render, messages)))
