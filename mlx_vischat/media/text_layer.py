"""The text that a PDF page draws, with its positions."""

from __future__ import annotations

import ctypes
import unicodedata
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

from pypdfium2 import raw

_DEVICE_SIDE = 1 << 16  # PDFium maps points to whole pixels.
_MOST_GARBLED = 0.1
_MOST_STAMPED = 30


class Box(NamedTuple):
    """A rectangle in fractions of the upright page, from its top left corner."""

    left: float
    top: float
    right: float
    bottom: float

    def holds(self, other: Box) -> bool:
        """Whether the other's centre lies in this box."""
        x, y = (other.left + other.right) / 2, (other.top + other.bottom) / 2
        return self.left <= x <= self.right and self.top <= y <= self.bottom

    def grown(self, margin: float) -> Box:
        return Box(self.left - margin, self.top - margin, self.right + margin, self.bottom + margin)

    def overlaps(self, other: Box) -> bool:
        across = max(self.left, other.left) < min(self.right, other.right)
        return across and max(self.top, other.top) < min(self.bottom, other.bottom)


WHOLE_PAGE = Box(0, 0, 1, 1)


class Word(NamedTuple):
    text: str
    box: Box


@dataclass(frozen=True)
class TextLayer:
    """A page's visible words in the file's order. A scan has none, even after OCR."""

    words: tuple[Word, ...] = ()
    pictures: tuple[Box, ...] = ()
    """Images, form fields and annotations, which may show text that is not among the words."""

    @property
    def is_typeset(self) -> bool:
        """Whether the words are upright, and not just a stamp on a scan."""
        shapes = [(b.right - b.left, b.bottom - b.top) for text, b in self.words if len(text) > 3]
        is_sideways = sum(width < height for width, height in shapes) > len(shapes) / 2
        is_scan = len(self.words) < _MOST_STAMPED and any(
            (box.right - box.left) * (box.bottom - box.top) > 0.5 for box in self.pictures
        )
        return bool(self.words) and not (is_sideways or is_scan)


def read_text_layer(page: Any) -> TextLayer:
    """The layer of a pypdfium2 page. It is empty if the fonts do not say what their glyphs mean."""
    paint_order, images = {}, []
    for order, item in enumerate(page.get_objects()):
        if item.type == raw.FPDF_PAGEOBJ_IMAGE:
            images.append((order, _box(page, *_bounds_on_page(item))))
        elif raw.FPDFTextObj_GetTextRenderMode(item) != raw.FPDF_TEXTRENDERMODE_INVISIBLE:
            paint_order[ctypes.addressof(item.raw.contents)] = order
    words, garbled = [], 0
    with closing(page.get_textpage()) as text_page:
        for text, first, last in _words(text_page):
            owner = raw.FPDFText_GetTextObject(text_page, first)
            order = paint_order.get(ctypes.addressof(owner.contents), -1) if owner else -1
            corners = text_page.get_charbox(first), text_page.get_charbox(last)
            low, high = map(min, *corners), map(max, *corners)
            box = _box(page, *list(low)[:2], *list(high)[2:])
            # OCR programs make their text invisible, or paint the scan over it.
            is_hidden = order < 0 or any(at > order and image.holds(box) for at, image in images)
            if is_hidden or not WHOLE_PAGE.holds(box):
                continue
            is_unmapped = raw.FPDFText_HasUnicodeMapError(text_page, first) == 1
            if is_unmapped or any(unicodedata.category(c) in ("Co", "Cc", "Cn") for c in text):
                garbled += len(text) > 1  # A lone sign is a bullet or a mathematical symbol.
            else:
                words.append(Word(text, box))
    if garbled > _MOST_GARBLED * len(words):
        return TextLayer()
    return TextLayer(tuple(words), (*(box for _, box in images), *_annotations(page)))


def _words(text_page: Any) -> Iterator[tuple[str, int, int]]:
    """Each word, with the indexes of its first and last characters."""
    letters: list[str] = []
    count = text_page.count_chars()
    for index in range(count + 1):
        code = raw.FPDFText_GetUnicode(text_page, index) if index < count else ord(" ")
        is_line_end = code == 2 and raw.FPDFText_IsHyphen(text_page, index) == 1
        letter = "-" if is_line_end else chr(min(code, 0x10FFFF))
        if not letter.isspace():
            letters.append(letter)
        if letters and (letter.isspace() or is_line_end):
            last = index - letter.isspace()
            # A character beyond 16 bits may come as two surrogates.
            text = "".join(letters).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            yield text, last + 1 - len(letters), last
            letters = []


def _bounds_on_page(item: Any) -> tuple[float, ...]:
    bounds = item.get_bounds()
    while (item := item.container) is not None:
        bounds = item.get_matrix().on_rect(*bounds)
    return bounds


def _annotations(page: Any) -> Iterator[Box]:
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation, area = raw.FPDFPage_GetAnnot(page, index), raw.FS_RECTF()
        is_link = raw.FPDFAnnot_GetSubtype(annotation) == raw.FPDF_ANNOT_LINK
        has_area = raw.FPDFAnnot_GetRect(annotation, area)
        raw.FPDFPage_CloseAnnot(annotation)
        if has_area and not is_link:
            yield _box(page, area.left, area.bottom, area.right, area.top)


def _box(page: Any, *corners: float) -> Box:
    """From two opposite corners in points. PDFium applies the page's crop and rotation."""
    xs, ys, x, y = [], [], ctypes.c_int(), ctypes.c_int()
    for point in (corners[:2], corners[2:]):
        raw.FPDF_PageToDevice(page, 0, 0, _DEVICE_SIDE, _DEVICE_SIDE, 0, *point, x, y)
        xs.append(x.value / _DEVICE_SIDE)
        ys.append(y.value / _DEVICE_SIDE)
    return Box(min(xs), min(ys), max(xs), max(ys))
