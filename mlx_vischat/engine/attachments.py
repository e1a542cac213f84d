"""The steps that turn a job's attachments into soft tokens."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain, dropwhile, islice
from typing import Any

from mlx_vischat.audio.embedder import Embedder
from mlx_vischat.engine.job import Job, Resources, Steps
from mlx_vischat.engine.media_encoder import Encode, Resized, naming
from mlx_vischat.engine.requests import Attachment
from mlx_vischat.engine.stages import Wait
from mlx_vischat.errors import ContextOverflowError, InvalidInputError
from mlx_vischat.media.open import file_of
from mlx_vischat.media.pages import Pages
from mlx_vischat.media.sound import Audio
from mlx_vischat.media.video.clip import VisionVideo
from mlx_vischat.text.message import Message, ToolResult
from mlx_vischat.text.tokenizer.tokenizer import Tokenizer
from mlx_vischat.vision.embedder import VisionEmbedder
from mlx_vischat.vision.soft_tokens import SoftTokens

_TEXT_STEPS = 16
_SHARE_FOR_PAGES = 0.8  # Advice leaves the rest for tile labels, the question and the reply.


def encode_messages(
    job: Job, messages: Sequence[Message], embedder: Embedder | None
) -> Steps[list[Message]]:
    """The messages, with soft tokens in place of their attachments."""
    media = [part for message in messages for part in message.media]
    attachments = [part for part in media if isinstance(part, Attachment)]
    rows = sum(len(part) for part in media if isinstance(part, SoftTokens))
    if not attachments:
        return list(messages)
    tokenizer = job.resources.prompter.tokenizer
    text_rows = yield from job.in_thread(lambda: _text_rows(messages, tokenizer))
    groups = yield from encode_attachments(job, attachments, embedder, rows, text_rows)
    replacements = iter(groups)
    return [replace(one, content=list(_swapped(one.content, replacements))) for one in messages]


def _text_rows(messages: Sequence[Message], tokenizer: Tokenizer) -> int:
    """Turns after the last media are left out, so that a new turn never resamples a clip."""
    earlier = dropwhile(lambda message: not message.media, reversed(messages))
    texts = [part for message in earlier for part in message.parts() if isinstance(part, str)]
    return len(tokenizer.encode("".join(texts)))


def _swapped(parts: Sequence[Any], replacements: Iterator[list[SoftTokens]]) -> Iterator[Any]:
    for part in parts:
        if isinstance(part, Attachment):
            yield from next(replacements)
        elif isinstance(part, ToolResult):
            yield replace(part, content=list(_swapped(part.content, replacements)))
        else:
            yield part


def encode_attachments(
    job: Job,
    attachments: Sequence[Attachment],
    embedder: Embedder | None,
    rows: int,
    text_rows: int,
) -> Steps[list[list[SoftTokens]]]:
    """The soft tokens of each attachment: one, or one for each page of a document.

    `rows` of the context are certainly taken, and about `text_rows` more.
    """
    groups = yield from job.in_thread(
        lambda: [_opened(one, embedder, job.resources) for one in attachments], "pictures"
    )
    encoded = iter((yield from _encode(job, list(chain(*groups)), embedder, rows, text_rows)))
    files = filter(None, (file_of(group[0].source) for group in groups))
    job.completion.warnings += [f"{file.name}: {text}" for file in files for text in file.warnings]
    return [list(islice(encoded, len(group))) for group in groups]


def _opened(
    attachment: Attachment, embedder: Embedder | None, resources: Resources
) -> list[Attachment]:
    """The attachment with its source opened, or one for each page of a document."""
    with naming(attachment.name):
        if isinstance(attachment.source, SoftTokens):
            resources.prompter.check_whole_picture(attachment.source)
            return [attachment]
        if embedder is None:
            raise no_mmproj(attachment.name)
        media = attachment.open()
        if not (isinstance(media, Pages) and isinstance(embedder, VisionEmbedder)):
            return [replace(attachment, source=media)]
        _check_fit(media, embedder, resources.context_length)
    return [replace(attachment, source=media[page : page + 1]) for page in range(len(media))]


def _check_fit(pages: Pages, embedder: VisionEmbedder, context: int) -> None:
    """Refuse before the tower has spent minutes on pages that can't all be used."""
    sizes = pages.with_default_side(embedder.page_side).sizes()
    totals = list(accumulate(embedder.count_tokens(*size) for size in sizes))
    if len(totals) > 1 and totals[-1] >= context:
        fitting = sum(total <= _SHARE_FOR_PAGES * context for total in totals)
        raise ContextOverflowError(
            f"{pages.name}: {len(pages)} pages of about {totals[-1] // len(pages):,} tokens each "
            f"do not fit in the context of {context:,}. Choose up to {max(fitting, 1)} pages with "
            "--pages (load_pages in Python), make each smaller with --max-image-tokens, or read "
            "them one at a time with `vischat caption --preset transcription`."
        )


def _encode(
    job: Job,
    attachments: Sequence[Attachment],
    embedder: Embedder | None,
    rows: int,
    text_rows: int,
) -> Steps[list[SoftTokens]]:
    """Workers decode a few attachments ahead, and those that are ready share the tower."""
    resources, unread = job.resources, iter(attachments)
    # Each clip gets an equal part of what is left of the context. Text counts in coarse steps, so
    # that another question gets the same frames, which are already encoded.
    text_rows -= text_rows % max(1, resources.context_length // _TEXT_STEPS)
    room = (resources.context_length - rows - text_rows) // max(1, len(attachments))
    reading: deque[tuple[Attachment, Future[Resized | SoftTokens]]] = deque()
    results: list[SoftTokens] = []

    def read(one: Attachment) -> Resized | SoftTokens:
        if embedder is None or isinstance(one.source, SoftTokens):
            return one.source
        # A sound can't shrink to an equal part, so it may take whatever is left.
        own_room = resources.context_length if isinstance(one.source, Audio) else room
        return resources.media.read(one, embedder, own_room)

    def read_ahead() -> None:
        for one in islice(unread, resources.media.workers - len(reading)):
            is_long = isinstance(one.source, VisionVideo | Audio)
            reading.append(
                (one, job.submit(partial(read, one), "clips" if is_long else "pictures"))
            )

    try:
        read_ahead()
        while reading:
            yield Wait(reading[0][1].done, reading[0][1])
            ready: list[Resized | SoftTokens] = []
            while reading and reading[0][1].done():
                attachment, future = reading.popleft()
                ready.append(item := future.result())
                rows += item.prepared.rows if isinstance(item, Resized) else len(item)
                if rows > resources.context_length:
                    with naming(attachment.name):
                        raise _too_many(rows, len(attachments), resources)
            read_ahead()
            yield (stage := Encode([item for item in ready if isinstance(item, Resized)]))
            if stage.error is not None:
                raise stage.error
            results += [stage.results[i.key] if isinstance(i, Resized) else i for i in ready]
    finally:
        for _, future in reading:
            future.cancel()
    return results


def _too_many(rows: int, pictures: int, resources: Resources) -> ContextOverflowError:
    fewer = "Give fewer pictures or pages, start" if pictures > 1 else "Start"
    return ContextOverflowError(
        f"The prompt needs at least {rows:,} tokens, and the context holds "
        f"{resources.context_length:,}. {fewer} a new chat, or lower --max-image-tokens "
        "(max_image_tokens= in Python)."
    )


def no_mmproj(name: str) -> InvalidInputError:
    return InvalidInputError(
        f"{name or 'The attachment'} is no text, and the model has no mmproj. Leave "
        "it out, or load the model with --mmproj (mmproj= in Python)."
    )
