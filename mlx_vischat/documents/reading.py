"""Open a document, and take its pages through an engine in batches."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from mlx_vischat.documents.document import Document, Page
from mlx_vischat.documents.page_reading import PageReading
from mlx_vischat.documents.recipes import recipe_for
from mlx_vischat.engine.engine import Engine
from mlx_vischat.engine.params import SamplingParams, given_or_default
from mlx_vischat.errors import ImageError
from mlx_vischat.media.files import MediaFile
from mlx_vischat.media.image.decode import VisionImage
from mlx_vischat.media.open import file_of, open_media
from mlx_vischat.media.pages import Pages, load_pages

if TYPE_CHECKING:
    from mlx_vischat.api.pair import Pair

Item = TypeVar("Item")


def open_pages(source: Any, pages: str | int | Iterable[int] | None = None) -> Pages | VisionImage:
    """The chosen pages of a document. A picture is a page, whatever `pages` says."""
    media = open_media(source)
    if isinstance(media, MediaFile):
        return load_pages(media)
    if isinstance(media, Pages):
        return media if pages is None else load_pages(media.file, pages)
    if isinstance(media, VisionImage):
        return media
    file = file_of(media)
    raise ImageError(
        f"{file.name if file else 'The source'}: not a PDF or a picture, so it has no pages."
    )


def each_page(document: Pages | VisionImage) -> Iterable[Pages | VisionImage]:
    return [document] if isinstance(document, VisionImage) else document.singly()


def read_pages(
    engine: Engine, readings: Iterable[tuple[Item, PageReading]]
) -> Generator[tuple[Item, Page], None, None]:
    """Each item with its page, as they finish. `readings` is consumed as places come free."""
    fresh = iter(readings)
    again: deque[tuple[Item, PageReading]] = deque()
    ready: deque[tuple[Item, Page]] = deque()

    def due() -> Iterator[tuple[Item, PageReading]]:
        while entry := again.popleft() if again else next(fresh, None):
            if entry[1].page is None:
                yield entry
            else:
                ready.append((entry[0], entry[1].page))

    while True:
        for (item, reading), event in engine.map(
            lambda one: one[1].request(), due(), ordered=False
        ):
            reading.accept(event)
            if reading.page is None:
                again.append((item, reading))
            else:
                ready.append((item, reading.page))
            while ready:
                yield ready.popleft()
        if not again:
            yield from ready
            return


def read_document(
    pair: Pair,
    source: Any,
    pages: str | int | Iterable[int] | None,
    params: SamplingParams | None,
    batch_size: int,
) -> Document:
    recipe, params, document = recipe_for(pair), given_or_default(params), open_pages(source, pages)
    readings = (PageReading(pair, recipe, page, params) for page in each_page(document))
    done = dict(read_pages(pair.model.create_engine(batch_size), enumerate(readings)))
    ordered = [done[index] for index in range(len(done))]
    if all(page.failure for page in ordered):
        raise ImageError(ordered[0].failure)
    return Document(document.name if isinstance(document, Pages) else "picture", ordered)
