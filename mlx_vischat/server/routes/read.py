"""POST /v1/read."""

from __future__ import annotations

import asyncio
import base64
import io
from collections.abc import AsyncIterator, Iterator
from itertools import islice
from typing import Any

from fastapi import APIRouter, Request, Response
from PIL import Image
from pydantic import BaseModel, Field

from mlx_vischat.api.messages import decode_inline
from mlx_vischat.documents.document import Page, render
from mlx_vischat.documents.page_reading import PageReading
from mlx_vischat.documents.reading import each_page, open_pages
from mlx_vischat.documents.recipes import recipe_for
from mlx_vischat.engine.events import Finished
from mlx_vischat.engine.params import SamplingParams
from mlx_vischat.engine.requests import Attachment
from mlx_vischat.errors import InvalidInputError
from mlx_vischat.media.files import MediaFile
from mlx_vischat.media.pages import Pages
from mlx_vischat.server.http.limits import checked_count
from mlx_vischat.server.http.wire import (
    Json,
    JsonReply,
    ServerEvent,
    error_body,
    event_stream,
    operation,
    read_body,
)
from mlx_vischat.server.service import CurrentService, Service
from mlx_vischat.server.worker import ModelLease
from mlx_vischat.validation import Strict, validated

_PREVIEW_SIDE = 1200


class ReadBody(Strict):
    file: str = Field(description="A PDF, a TIFF or a picture, as base64 or a data URL.")
    model: str = ""
    pages: str | None = Field(None, max_length=10_000, description="Such as 1-3,7.")
    max_tokens: int | None = Field(None, ge=1, description="For each page.")
    previews: bool = Field(False, description="Whether to give a picture of each page.")
    stream: bool = False


class ReadPage(BaseModel):
    number: int
    markdown: str = Field(description="With the page's flags before it.")
    flags: list[str]
    elements: list[dict[str, Any]] = Field(description="A figure's `image` is a data URL.")
    preview: str | None = Field(None, description="A data URL, if it was asked for.")


class ReadReply(BaseModel):
    markdown: str
    pages: list[ReadPage]


router = APIRouter(tags=["Documents"])


@router.post("/v1/read", **operation(ReadBody, ReadReply))
async def read(request: Request, service: CurrentService) -> Response:
    """Read a document into Markdown and elements, and flag the pages that need a look.

    A stream has the events `start`, a `page` for each page as it is done, and `done`.
    """
    body, document = await read_body(request, lambda given: _parse(given, service))
    model = await service.acquire(request, body.model)
    pair, params = model.pair, SamplingParams(max_tokens=body.max_tokens)
    recipe = recipe_for(pair)
    readings = (PageReading(pair, recipe, page, params) for page in each_page(document))
    pages = _pages(request, model, readings, body.previews)
    if body.stream:
        events = _events(document, pages)
        return event_stream(
            request, events, lambda error: ServerEvent(error_body(error, request.url.path), "error")
        )
    done = {page["number"]: page async for page in pages}
    ordered = [done[number] for number in document.numbers]
    markdown = "\n".join(filter(None, (page["markdown"] for page in ordered)))
    return JsonReply({"markdown": markdown, "pages": ordered})


def _parse(given: object, service: Service) -> tuple[ReadBody, Pages]:
    body = validated(ReadBody, given)
    data, settings = decode_inline(body.file, "file"), service.settings
    checked_count(Attachment(data, "file"), settings.pixels)
    document = open_pages(MediaFile("file", data), body.pages)
    assert isinstance(document, Pages)  # as for any file
    if len(document) > settings.images and not body.stream:
        raise InvalidInputError(
            f"The request has {len(document):,} pages, and the limit is {settings.images:,}. "
            'Choose fewer with "pages", or set "stream".'
        )
    return body, document


async def _pages(
    request: Request, model: ModelLease, readings: Iterator[PageReading], previews: bool
) -> AsyncIterator[Json]:
    """A few pages are rendered at a time, so memory does not grow with the document."""
    batch: list[PageReading] = []

    def fill() -> None:
        batch.extend(islice(readings, model.settings.slots - len(batch)))

    await asyncio.to_thread(fill)
    while batch:
        for reading in filter(lambda one: one.page, batch):  # blank, or not rendered
            yield await asyncio.to_thread(_as_json, reading, previews)
        batch[:] = [reading for reading in batch if reading.page is None]
        work = [reading.request() for reading in batch]
        async for number, event in model.start(request, work, cache_prompt=False):
            if isinstance(event, Finished):
                await asyncio.to_thread(batch[number].accept, event)
                if batch[number].page:
                    yield await asyncio.to_thread(_as_json, batch[number], previews)
        work.clear()  # The subscription lasts as long as the request.
        batch[:] = [reading for reading in batch if reading.page is None]
        await asyncio.to_thread(fill)


def _as_json(reading: PageReading, preview: bool) -> Json:
    def link(page: Page, name: str) -> str:
        return _data_url("png", page.figures[name])

    assert reading.page is not None
    result = reading.page.to_json(link)
    result["markdown"] = "".join(render("", [reading.page], "markdown"))
    if preview:
        picture = Image.fromarray(reading.pixels)
        picture.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
        picture.save(data := io.BytesIO(), "JPEG", quality=80)
        result["preview"] = _data_url("jpeg", data.getvalue())
    return result


def _data_url(kind: str, data: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


async def _events(document: Pages, pages: AsyncIterator[Json]) -> AsyncIterator[ServerEvent]:
    yield ServerEvent({"count": len(document)}, "start")
    flagged = []
    async for page in pages:
        flagged += [page["number"]] * bool(page["flags"])
        yield ServerEvent(page, "page")
    yield ServerEvent({"flagged": sorted(flagged)}, "done")
