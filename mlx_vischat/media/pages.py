"""Documents: the pages of a PDF or a TIFF, rendered one at a time."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from math import ceil
from typing import Any, overload

from mlx_vischat.errors import ImageError, InvalidInputError, require_count
from mlx_vischat.media.files import FileSource, MediaFile, is_pdf
from mlx_vischat.media.image.decode import (
    VisionImage,
    as_shown,
    check_size,
    load_image_rgb,
    open_picture,
)
from mlx_vischat.media.image.formats import MAX_PAGES, tiff_pages
from mlx_vischat.media.image.geometry import Size

PAGE_SIDE = 2048
"""Pixels along a PDF page's longer side, unless a model needs fewer: 175 dpi for A4."""

_PDFIUM = threading.Lock()  # PDFium allows one call at a time, even for different documents.
_TAIL_BYTES = 1 << 16


class Pages(Sequence[VisionImage]):
    """Chosen pages of a document. Each is rendered when it is asked for, and is not kept.

    `numbers` holds their page numbers, from 1, and `total` counts the document's pages.
    """

    def __init__(self, reader: _Pdf | _Tiff, numbers: Sequence[int], long_side: int | None) -> None:
        self._reader, self._long_side = reader, long_side
        self.file, self.name = reader.file, reader.file.name
        self.numbers, self.total = tuple(numbers), reader.count
        self.cache_key = self.file.cache_key and (self.file.cache_key, self.numbers, long_side)

    def __len__(self) -> int:
        return len(self.numbers)

    def __repr__(self) -> str:
        return f"Pages({self.name!r}, {len(self)} of {self.total})"

    @overload
    def __getitem__(self, index: int) -> VisionImage: ...
    @overload
    def __getitem__(self, index: slice) -> Pages: ...
    def __getitem__(self, index: int | slice) -> VisionImage | Pages:
        if isinstance(index, slice):
            return Pages(self._reader, self.numbers[index], self._long_side)
        return self._reader.render(self.numbers[index] - 1, self._long_side or PAGE_SIDE)

    def with_default_side(self, long_side: int) -> Pages:
        """The same pages, rendered at `long_side` unless `load_pages` was given one."""
        return Pages(self._reader, self.numbers, self._long_side or long_side)

    def sizes(self) -> list[Size]:
        """Each page's width and height in pixels, without rendering it."""
        indices = [number - 1 for number in self.numbers]
        return self._reader.sizes(indices, self._long_side or PAGE_SIDE)


def load_pages(
    source: FileSource | MediaFile,
    pages: str | int | Iterable[int] | None = None,
    *,
    long_side: int | None = None,
) -> Pages:
    """The pages of a PDF or a TIFF, as a lazy sequence of VisionImages. A picture is one page.

    `source` is a path, bytes or a binary file. `pages` counts from 1: a text such as "1-3,7,10-",
    a number, or several. PDF pages are rendered `long_side` pixels long: by default 2,048, or what
    a model can use if it is given them all. Scans keep their size.

    Raises ImageError for a damaged or locked file, and InvalidInputError for pages that it does
    not have. Safe on any thread.
    """
    file = MediaFile.of(source, "document")
    if long_side is not None:
        check_size(require_count("long_side", long_side), long_side, f"A page of {file.name}")
    reader = _Pdf(file) if is_pdf(file.head()) else _Tiff(file)
    numbers: list[int] = []
    for first, last in page_ranges(pages):
        if (beyond := max(first, last or 0)) > reader.count:
            raise InvalidInputError(
                f"{file.name} has {reader.count} page{'s' * (reader.count != 1)}, so there is no "
                f"page {beyond}. Choose pages from 1 to {reader.count}."
            )
        numbers += range(first, (last or reader.count) + 1)
    return Pages(reader, list(dict.fromkeys(numbers)), long_side)


def page_ranges(pages: str | int | Iterable[int] | None) -> list[tuple[int, int | None]]:
    """The first and last page of each range, None standing for the document's end.

    Raises InvalidInputError if `pages` is malformed.
    """
    text = "1-" if pages is None else pages
    if not isinstance(text, str):
        chosen = text if isinstance(text, Iterable) else [text]
        text = ",".join(str(require_count("A page number", number)) for number in chosen)
    ranges = []
    for piece in text.split(","):
        match = re.fullmatch(r"(\d{1,9})?\s*([-–]\s*(\d{1,9})?)?", piece.strip())
        first, last = 0, None
        if match and (match[1] or match[3]):
            first = int(match[1] or 1)
            last = (int(match[3]) if match[3] else None) if match[2] else first
        if first < 1 or (last is not None and last < first):
            raise InvalidInputError(
                f"pages is {pages!r}. Give page numbers from 1 up, such as 2, 1-3 or 1,4-6,9-."
            )
        ranges.append((first, last))
    return ranges


class _Pdf:
    def __init__(self, file: MediaFile) -> None:
        self.file = file
        with file.open() as stream:
            stream.seek(max(0, stream.seek(0, os.SEEK_END) - _TAIL_BYTES))
            tail = stream.read()
        # PDFium would open a cut-off file, and render what is missing as blank pages.
        if tail.rfind(b"%%EOF") <= tail.rfind(b" obj"):
            raise self._damaged("its end is missing")
        with self._document() as document:
            self.count = len(document)
        if self.count > MAX_PAGES:
            raise ImageError(
                f"{file.name}: {self.count:,} pages are over the limit of {MAX_PAGES:,}. "
                "Split the document."
            )

    def sizes(self, indices: Sequence[int], long_side: int) -> list[Size]:
        with self._document() as document:
            points = [document.get_page_size(index) for index in indices]
        scales = [_scale(size, long_side) for size in points]
        return [(ceil(w * s), ceil(h * s)) for (w, h), s in zip(points, scales, strict=True)]

    def render(self, index: int, long_side: int) -> VisionImage:
        with self._document() as document:
            document.init_forms()  # Without this, filled-in fields are blank.
            with closing(document[index]) as page:
                scale = _scale(page.get_size(), long_side)
                with closing(page.render(scale, rev_byteorder=True)) as bitmap:
                    return VisionImage(bitmap.to_numpy()[..., :3])

    @contextmanager
    def _document(self) -> Iterator[Any]:
        import pypdfium2 as pdfium

        try:
            with _PDFIUM, self.file.open() as file, closing(pdfium.PdfDocument(file)) as document:
                yield document
        except pdfium.PdfiumError as error:
            if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
                raise ImageError(
                    f"{self.file.name}: the PDF is encrypted. Open it with its password, and "
                    "export a copy without one."
                ) from None
            raise self._damaged(str(error).rstrip(".")) from error

    def _damaged(self, cause: str) -> ImageError:
        return ImageError(
            f"{self.file.name}: the PDF is cut off or damaged ({cause}). Copy or export it again."
        )


def _scale(points: tuple[float, float], long_side: int) -> float:
    return (long_side - 1e-3) / max(points)  # A little less, as PDFium rounds sizes up.


class _Tiff:
    """A TIFF's pages, or any other picture as a single page."""

    def __init__(self, file: MediaFile) -> None:
        self.file = file
        with open_picture(file) as image:
            first = image.size
            pages = tiff_pages(image, file.name) if image.format == "TIFF" else {}
        self._frames, self._sizes = list(pages), list(pages.values()) or [first]
        self.count = len(self._sizes)

    def sizes(self, indices: Sequence[int], long_side: int) -> list[Size]:
        return [self._sizes[index] for index in indices]

    def render(self, index: int, long_side: int) -> VisionImage:
        if not self._frames:
            return load_image_rgb(self.file)
        name = f"{self.file.name}, page {index + 1}"
        with open_picture(MediaFile(name, self.file.content), frame=self._frames[index]) as image:
            return as_shown(image)
