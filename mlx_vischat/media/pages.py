"""Documents: the pages of a PDF or a TIFF, rendered one at a time."""

from __future__ import annotations

import mmap
import re
import sys
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from math import ceil
from typing import Any, NamedTuple, overload

import pypdfium2 as pdfium
from pypdfium2 import raw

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
from mlx_vischat.media.text_layer import TextLayer, read_text_layer

PAGE_SIDE = 2048
"""Pixels along a PDF page's longer side, unless a model needs fewer: 175 dpi for A4."""

# PDFium allows one call at a time, even for different documents. The garbage collector may close
# one on a thread that holds the lock.
_PDFIUM = threading.RLock()
# A page more than twice as long as it is wide keeps its width, up to this many times the length.
_MAX_LENGTHENING = 16
_MISSING_SHARE = 0.1  # A page that lacks more of its characters than this is refused.
_MOST_KEPT_BYTES = 16 << 20  # PDFium keeps all that it has read until the document is closed.


class _Side(NamedTuple):
    """Pixels along a PDF page's longer side. Unless that is exact, a very long page gets more."""

    pixels: int
    is_exact: bool = False


class Pages(Sequence[VisionImage]):
    """Chosen pages of a document. Each is rendered when it is asked for, and is not kept.

    `numbers` holds their page numbers, from 1, and `total` counts the document's pages.
    """

    def __init__(self, reader: _Pdf | _Tiff, numbers: Sequence[int], long_side: _Side) -> None:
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
        return self._reader.render(self.numbers[index] - 1, self._long_side)

    def text_layer(self, index: int) -> TextLayer:
        """The words that a page draws. A scan has none."""
        if isinstance(self._reader, _Pdf):
            return self._reader.text_layer(self.numbers[index] - 1)
        return TextLayer()

    def singly(self) -> Iterator[Pages]:
        """Each page alone. A PDF stays open meanwhile, as opening it costs time for every page."""
        with self._reader.kept_open() if isinstance(self._reader, _Pdf) else ExitStack():
            yield from (self[index : index + 1] for index in range(len(self)))

    def with_default_side(self, long_side: int) -> Pages:
        """The same pages, rendered at `long_side` unless `load_pages` was given one."""
        return (
            self
            if self._long_side.is_exact
            else Pages(self._reader, self.numbers, _Side(long_side))
        )

    def sizes(self) -> list[Size]:
        """Each page's width and height in pixels, without rendering it."""
        indices = [number - 1 for number in self.numbers]
        return self._reader.sizes(indices, self._long_side)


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
    return Pages(
        reader, list(dict.fromkeys(numbers)), _Side(long_side or PAGE_SIDE, long_side is not None)
    )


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
        self.file, self.count = file, 1
        self._handles, self._opened, self._uses_left, self._keepers = ExitStack(), None, 0, 0
        if _ends_among_objects(file):
            raise self._damaged("its end is missing")
        with self._document() as document:
            self.count = len(document)
            if document.get_formtype() == raw.FORMTYPE_XFA_FULL:
                raise ImageError(
                    f"{file.name}: this is a dynamic XFA form, whose pages only Adobe Reader can "
                    "draw. Print it to a PDF from there."
                )
        if self.count > MAX_PAGES:
            raise ImageError(
                f"{file.name}: {self.count:,} pages are over the limit of {MAX_PAGES:,}. "
                "Split the document."
            )

    def sizes(self, indices: Sequence[int], long_side: _Side) -> list[Size]:
        with self._document() as document:
            points = [document.get_page_size(index) for index in indices]
        scales = [_scale(size, long_side) for size in points]
        return [(ceil(w * s), ceil(h * s)) for (w, h), s in zip(points, scales, strict=True)]

    def render(self, index: int, long_side: _Side) -> VisionImage:
        with self._document() as document:
            if not document.formenv:
                # Without this, filled-in fields are blank. `init_forms` skips those outside a form.
                settings = raw.FPDF_FORMFILLINFO(version=2)
                forms = raw.FPDFDOC_InitFormFillEnvironment(document, settings)
                document.formenv = pdfium.PdfFormEnv(forms, settings)
            with closing(document[index]) as page:
                self._check_fonts(page, index + 1)
                scale = _scale(page.get_size(), long_side)
                with closing(page.render(scale, rev_byteorder=True)) as bitmap:
                    return VisionImage(bitmap.to_numpy()[..., :3])

    def text_layer(self, index: int) -> TextLayer:
        with self._document() as document, closing(document[index]) as page:
            return read_text_layer(page)

    @contextmanager
    def kept_open(self) -> Iterator[None]:
        self._keepers += 1
        try:
            yield
        finally:
            self._keepers -= 1
            with _PDFIUM:
                self._close()

    def _close(self) -> None:
        self._opened = None
        self._handles.close()

    def _check_fonts(self, page: Any, number: int) -> None:
        """PDFium leaves a character blank if neither the file nor the machine has its font."""
        missing: Counter[str] = Counter()
        with closing(page.get_textpage()) as text:
            total = text.count_chars()
            for index in range(total):
                code = raw.FPDFText_GetUnicode(text, index)
                is_letter = 128 <= code <= sys.maxunicode and chr(code).isalnum()
                if not is_letter or (run := text.get_textobj(index)) is None:
                    continue
                if raw.FPDFTextObj_GetTextRenderMode(run) == raw.FPDF_TEXTRENDERMODE_INVISIBLE:
                    continue
                font = run.get_font()
                if not (
                    raw.FPDFFont_GetIsEmbedded(font) or raw.FPDFFont_GetGlyphPath(font, code, 1)
                ):
                    missing[font.get_base_name()] += 1
        if missing:
            problem = (
                f"{missing.total():,} characters on page {number} can't be drawn, as the font "
                f"{', '.join(missing)} is neither in the file nor installed. Install it, or export "
                "the PDF with its fonts."
            )
            if missing.total() > _MISSING_SHARE * total:
                raise ImageError(f"{self.file.name}: {problem}")
            self.file.warn(problem)

    @contextmanager
    def _document(self) -> Iterator[Any]:
        try:
            with _PDFIUM:
                try:
                    if self._opened is None:
                        file = self._handles.enter_context(self.file.open())
                        self._uses_left = _MOST_KEPT_BYTES * self.count // max(file.seek(0, 2), 1)
                        self._opened = self._handles.enter_context(
                            closing(pdfium.PdfDocument(file))
                        )
                    self._uses_left -= 1
                    yield self._opened
                finally:
                    if not self._keepers or self._uses_left <= 0:
                        self._close()
        except pdfium.PdfiumError as error:
            if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
                raise ImageError(
                    f"{self.file.name}: the PDF is encrypted. Open it with its password, and "
                    "export a copy without one."
                ) from None
            raise self._damaged(str(error).rstrip(".")) from error

    def _damaged(self, cause: str) -> ImageError:
        return ImageError(
            f"{self.file.name}: the PDF is cut off or damaged ({cause}). Copy or export it again."
        )


def _ends_among_objects(file: MediaFile) -> bool:
    """Whether no index follows the last object. PDFium would draw the missing ones as blank."""
    with file.open() as stream:
        data: Any = file.content
        if not isinstance(data, bytes):
            data = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        last = max(data.rfind(b"endobj"), data.rfind(b" 0 obj"), 0)
        return all(data.find(word, last) < 0 for word in (b"%%EOF", b"xref", b"trailer"))


def _scale(points: tuple[float, float], side: _Side) -> float:
    lengthening = min(max(max(points) / min(points) / 2, 1), _MAX_LENGTHENING)
    pixels = side.pixels * (1 if side.is_exact else lengthening)
    return (pixels - 1e-3) / max(points)  # A little less, as PDFium rounds sizes up.


class _Tiff:
    """A TIFF's pages, or any other picture as a single page."""

    def __init__(self, file: MediaFile) -> None:
        self.file = file
        with open_picture(file) as image:
            first = image.size
            pages = tiff_pages(image, file.name) if image.format == "TIFF" else {}
        self._frames, self._sizes = list(pages), list(pages.values()) or [first]
        self.count = len(self._sizes)

    def sizes(self, indices: Sequence[int], long_side: _Side) -> list[Size]:
        return [self._sizes[index] for index in indices]

    def render(self, index: int, long_side: _Side) -> VisionImage:
        if not self._frames:
            return load_image_rgb(self.file)
        name = f"{self.file.name}, page {index + 1}"
        with open_picture(MediaFile(name, self.file.content), frame=self._frames[index]) as image:
            return as_shown(image)
