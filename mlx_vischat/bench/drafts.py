"""Decode speed with drafts against without, on one loaded pair: for a picture, or for pages."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median
from typing import Any

from mlx_vischat.api.loading import load
from mlx_vischat.api.pair import DEFAULT_QUESTION, Pair
from mlx_vischat.bench.benchmark import Runtime, Workload
from mlx_vischat.documents.page_reading import PageReading
from mlx_vischat.documents.recipes import recipe_for
from mlx_vischat.engine.engine import RequestGroup
from mlx_vischat.engine.events import Completion, Failed, Finished
from mlx_vischat.engine.params import SamplingParams
from mlx_vischat.engine.requests import Attachment, GenerateRequest
from mlx_vischat.engine.scheduler import Work
from mlx_vischat.errors import InvalidInputError
from mlx_vischat.media.open import open_media
from mlx_vischat.media.pages import Pages
from mlx_vischat.text.message import Message

_WRONG = (
    "The harbour is closed to ships in the winter, and there is a fee for each day that one of "
    "them stays in it. The office of the pilot has a list of the tides, which is free to all."
)
# llama.cpp's speed depends on the length of the context, and little on that of the reply.
_RIVAL_TOKENS = 128

Figures = dict[str, Any]


def run_draft_benchmark(
    workload: Workload, draft: str = "auto", rounds: int = 1, rival: Runtime | None = None
) -> dict[str, Figures]:
    """By case, the tokens a second "off" and "on", and their "ratio". A rival joins on pages."""
    pair = load(
        workload.model,
        workload.mmproj,
        dtype=workload.dtype,
        max_image_tokens=workload.image_tokens,
        draft=draft,
    )
    media = open_media(workload.picture)
    if isinstance(media, Pages):
        return {"reading pages": _read(pair, media, rounds, rival)}
    return dict(_describe(pair, Attachment(media), workload, rounds))


def _describe(
    pair: Pair, picture: Attachment, workload: Workload, rounds: int
) -> Iterator[tuple[str, Figures]]:
    def questions(count: int, **options: Any) -> list[GenerateRequest]:
        params = SamplingParams(max_tokens=workload.new_tokens, **options)
        turn = Message("user", [picture, DEFAULT_QUESTION])
        return [
            GenerateRequest([turn], replace(params, seed=n), pair.embedder) for n in range(count)
        ]

    # Free replies are sampled, since a greedy one may fall into a loop, which drafts would win.
    for count in dict.fromkeys([1, workload.sequences or 1]):
        name, options = f", {count} sequences" * (count > 1), {"temperature": 1.0, "top_k": 40}
        plain = _decode(pair, questions(count, **options), rounds, drafts=False)
        for case, prediction in (("free description", None), ("wrong prediction", _WRONG)):
            drafted = _decode(pair, questions(count, prediction=prediction, **options), rounds)
            yield case + name, _compare(plain, drafted)
    plain = _decode(pair, questions(1), rounds, drafts=False)
    drafted = _decode(pair, questions(1, prediction=plain[1][0].tokens), rounds)
    yield "right prediction", _compare(plain, drafted)


def _read(pair: Pair, pages: Pages, rounds: int, rival: Runtime | None) -> Figures:
    """The first attempt of `vischat read` at each page, one page at a time."""
    recipe, params = recipe_for(pair), SamplingParams()
    readings = (PageReading(pair, recipe, pages[n : n + 1], params) for n in range(len(pages)))
    requests = [reading.request() for reading in readings if reading.page is None]
    if not requests:
        raise InvalidInputError(f"{pages.name} has no page to read. Give a PDF with text on it.")
    plain = _decode(pair, requests, rounds, drafts=False, slots=1)
    figures = _compare(plain, _decode(pair, requests, rounds, slots=1))
    if rival is not None:
        rows = median(one.usage.prompt_tokens + len(one.tokens) / 2 for one in plain[1])
        job = {
            "decoder": str(pair.model.file.path),
            "mmproj": str(pair.require_embedder().file.path),
            "context_tokens": max(1, int(rows) - _RIVAL_TOKENS // 2),
            "new_tokens": _RIVAL_TOKENS,
            "longest_span": 0,
            "canvas_tokens": 0,
        }
        speed = median(rival.run(job)["decode_tokens_per_second"] for _ in range(rounds))
        figures |= {"rival": speed, "ratio_to_rival": figures["on"] / speed}
    return figures


def _decode(
    pair: Pair,
    requests: Sequence[GenerateRequest],
    rounds: int,
    drafts: bool = True,
    slots: int = 0,
) -> tuple[float, list[Completion]]:
    """The median speed in tokens a second, and the last round's replies."""
    engine, speeds = pair.model.create_engine(slots or len(requests)), []
    if not drafts:
        engine.resources = replace(engine.resources, drafter=None)
    for _ in range(rounds):
        group, replies = RequestGroup(private=True), []
        for _, event in engine.map(lambda request: request, requests, group):
            if isinstance(event, Failed):
                raise event.error
            assert isinstance(event, Finished)
            replies.append(event.completion)
        speeds.append(sum(len(reply.tokens) for reply in replies) / group.seconds[Work.DECODE])
    return median(speeds), replies


def _compare(
    plain: tuple[float, list[Completion]], drafted: tuple[float, list[Completion]]
) -> Figures:
    (off, expected), (on, replies) = plain, drafted
    return {
        "off": off,
        "on": on,
        "ratio": on / off if off else 1.0,
        "tokens": sum(len(reply.tokens) for reply in replies),
        "drafted": sum(reply.usage.drafted_tokens for reply in replies),
        "accepted": sum(reply.usage.accepted_tokens for reply in replies),
        "same_replies": [one.tokens for one in replies] == [one.tokens for one in expected],
    }
