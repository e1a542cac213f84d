"""Read one page: a check of each reply, the second tries, and the flags."""

from __future__ import annotations

import hashlib
import io
import re
from collections.abc import Generator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from PIL import Image

from mlx_vischat.documents.doctags import (
    in_reading_order,
    is_doctags,
    parse_doctags,
    without_repeats,
)
from mlx_vischat.documents.document import DIFFERS, Page
from mlx_vischat.documents.elements import Element
from mlx_vischat.documents.ink import fitted_to_ink, in_pixels, unread_blocks
from mlx_vischat.documents.recipes import Recipe
from mlx_vischat.documents.scan import Sheet, straightened
from mlx_vischat.documents.table_shape import printed_shape
from mlx_vischat.documents.witness import Difference, differences, has_ink
from mlx_vischat.engine.events import Completion, Failed, Finished, LastEvent
from mlx_vischat.engine.params import SamplingParams
from mlx_vischat.engine.requests import Attachment, GenerateRequest
from mlx_vischat.errors import ContextOverflowError, ImageError, MemoryLimitError, VischatError
from mlx_vischat.media.image.decode import VisionImage
from mlx_vischat.media.pages import Pages
from mlx_vischat.media.text_layer import WHOLE_PAGE, Box, TextLayer
from mlx_vischat.text.message import Message
from mlx_vischat.text.reply.tidy import before_loop, plain_text

if TYPE_CHECKING:
    from mlx_vischat.api.pair import Pair

_MAX_TOKENS = 8192
_MOST_FLAGS = 8
_WORDS_WORTH_A_RETRY = 4
_WITH_MARGIN = WHOLE_PAGE.grown(0.06)
_FEW_PIECES = 20  # One odd name on a title page is no sign of guessing.
_MOST_BLOCKS = 3
_TABLE_MARGIN = 0.008
_TABLE_ROWS = (None, 256)  # A table is read at full size, and then small. They fail differently.
_LOOP = "the model began to repeat itself, so the rest is missing."
_CUT_OFF = "the reply hit the token limit, so the rest is missing."
_IN_HALVES = "the page was read in two halves, so check the order of its text."
_NOTHING_READ = "the model read nothing, though the page is not blank."
_RAGGED = "a table's rows differ in length."
_INCOMPLETE = "the model skipped some lines, so text may be missing or out of order."
_SHORT_TABLE = "a table seems to have more rows or columns than were read."
_UNSURE = "the model was guessing at many words, so compare the text with the page."
_LOCATIONS = re.compile(r"<loc_\d+>|<[loc_\d]*\Z")
_LOOP_CHECK_STEP, _LOOP_CHECK_TAIL = 64, 16_384

Result = TypeVar("Result")
Steps = Generator[GenerateRequest, LastEvent, Result]
"""Yields each request, is sent its last event, and returns a result."""


@dataclass
class _Attempt:
    sheet: Sheet
    elements: list[Element] = field(default_factory=list)
    """Their boxes are in fractions of the sheet."""
    faults: dict[str, str] = field(default_factory=dict)
    differences: list[Difference] = field(default_factory=list)
    has_short_table: bool = False

    @property
    def length(self) -> int:
        return sum(len(element.text) + 1 for element in self.elements)

    @property
    def wrong_words(self) -> int:
        return sum(max(len(one.printed.split()), len(one.read.split())) for one in self.differences)

    def on_page(self) -> list[Element]:
        return [replace(one, box=one.box and self.sheet.on_page(one.box)) for one in self.elements]

    def rank(self) -> tuple[int, ...]:
        """Lower is better. Of two broken readings of a scan, the longer keeps more."""
        return not self.length, self.wrong_words, len(self.faults), -self.length * bool(self.faults)


class PageReading:
    """One page on its way through a model. Until `page` is set, run `request` and `accept` it.

    The page is rendered at once, with no MLX, so any thread may make one.
    """

    def __init__(
        self, pair: Pair, recipe: Recipe, source: Pages | VisionImage, params: SamplingParams
    ) -> None:
        self._pair, self._recipe = pair, recipe
        self._number, layer = 1, TextLayer()
        self.page: Page | None = None
        self.pixels = np.zeros((1, 1, 3), np.uint8)
        if isinstance(source, Pages):
            self._number = source.numbers[0]
            side = recipe.page_side or pair.require_embedder().page_side
            try:
                layer, source = source.text_layer(0), source.with_default_side(side)[0]
            except ImageError as error:
                self.page = Page(self._number, flags=[f"failed: {error}"])
                return
        self.pixels = source.pixels
        # Text that is white on white, or under a black bar, can't be read.
        shown = tuple(word for word in layer.words if has_ink(self.pixels, word.box))
        self._layer = replace(layer, words=shown)
        self._printed = " ".join(word.text for word in shown)
        self._params = replace(
            params, max_tokens=params.max_tokens or _MAX_TOKENS, prediction=self._printed or None
        )
        if not has_ink(self.pixels, WHOLE_PAGE):  # A model would invent some text.
            self.page = Page(self._number)
            return
        self._steps = self._read()
        self._request: GenerateRequest | None = next(self._steps)

    def request(self) -> GenerateRequest:
        assert self._request is not None
        return self._request

    def accept(self, event: LastEvent) -> None:
        """Take the last event of `request`. An error that every page would meet is raised."""
        try:
            self._request = self._steps.send(event)
        except StopIteration as end:
            self._request, self.page = None, self._page(end.value)

    def _read(self) -> Steps[_Attempt]:
        pixels = self.pixels
        sheet = Sheet(pixels, pixels) if self._layer.is_typeset else straightened(pixels)
        best = yield from self._attempt(sheet, [WHOLE_PAGE])
        if "unsure" in best.faults:
            turned = yield from self._attempt(sheet.upside_down(), [WHOLE_PAGE])
            if not turned.faults.keys() & {"unsure", "failed"} and turned.length > best.length / 2:
                best = turned
        if views := _other_way(best):
            second = yield from self._attempt(best.sheet, views)
            best = min(best, second, key=_Attempt.rank)
            if best is second and len(views) > 1 and not best.faults:
                best.faults["truncated"] = _IN_HALVES
            if "incomplete" in best.faults or (best.differences and not best.faults):
                best = yield from self._with_the_rest(best)
        return best

    def _attempt(self, sheet: Sheet, views: list[Box]) -> Steps[_Attempt]:
        attempt = _Attempt(sheet)
        for view in views:
            yield from self._ask(attempt, view, self._recipe.prompt)
        if self._recipe.table_prompt and not attempt.faults:
            for index in range(len(attempt.elements)):
                attempt = yield from self._with_table_mended(attempt, index)
        attempt.elements = in_reading_order(without_repeats(attempt.elements))
        self._compare(attempt)
        if attempt.faults:
            return attempt
        if any(element.is_ragged for element in attempt.elements):
            attempt.faults["unparsable"] = _RAGGED
        if not self._layer.is_typeset and unread_blocks(sheet.pixels, attempt.elements)[1]:
            attempt.faults["incomplete"] = _INCOMPLETE
        return attempt

    def _with_the_rest(self, attempt: _Attempt) -> Steps[_Attempt]:
        """A model may skip a list or a table, and yet read it if nothing else is shown."""
        pixels, blocks = unread_blocks(attempt.sheet.pixels, attempt.elements)
        for block in blocks[:_MOST_BLOCKS]:
            rest = _Attempt(replace(attempt.sheet, pixels=pixels))
            yield from self._ask(rest, block, self._recipe.prompt)
            whole = replace(attempt, elements=in_reading_order([*attempt.elements, *rest.elements]))
            self._compare(whole)
            if not rest.faults and whole.wrong_words <= attempt.wrong_words:
                attempt = whole
        return attempt

    def _with_table_mended(self, attempt: _Attempt, index: int) -> Steps[_Attempt]:
        """A table that has fewer rows or columns than its ink is read again, on its own.

        That can also break a right table, so the new one must fit the ink better.
        """
        table, pixels = attempt.elements[index], attempt.sheet.pixels
        if table.kind != "table" or table.box is None:
            return attempt
        view = table.box.grown(_TABLE_MARGIN)
        shape = printed_shape(np.asarray(_crop(pixels, view).convert("L")), max(pixels.shape))
        attempt.elements[index] = shape.with_group_titles(table)
        for max_rows in _TABLE_ROWS:
            if not (shortfall := shape.shortfall(attempt.elements[index])):
                break
            alone = _Attempt(attempt.sheet)
            yield from self._ask(alone, view, self._recipe.table_prompt, max_rows)
            tables = [one for one in alone.elements if one.kind == "table"]
            if alone.faults or len(tables) != 1 or tables[0].is_ragged:
                continue
            mended = replace(attempt, elements=[*attempt.elements])
            new = mended.elements[index] = shape.with_group_titles(
                replace(tables[0], box=table.box)
            )
            self._compare(attempt)
            self._compare(mended)
            if shape.shortfall(new) < shortfall and mended.wrong_words <= attempt.wrong_words:
                attempt = mended
        attempt.has_short_table |= shape.shortfall(attempt.elements[index]) > 0
        return attempt

    def _compare(self, attempt: _Attempt) -> None:
        if self._layer.words:
            attempt.differences = differences(attempt.on_page(), self._layer, self.pixels)

    def _ask(
        self, attempt: _Attempt, view: Box, prompt: str, max_rows: int | None = None
    ) -> Steps[None]:
        """Add what the model reads in this part of the sheet."""
        recipe, pixels = self._recipe, attempt.sheet.pixels
        picture = VisionImage(pixels if view == WHOLE_PAGE else np.asarray(_crop(pixels, view)))
        messages = [Message("user", [Attachment(picture, "", max_rows), *filter(None, [prompt])])]
        if recipe.system:
            messages.insert(0, Message("system", [recipe.system]))
        self._checked = 0  # the reply's length at the last look for a loop
        event = yield GenerateRequest(
            messages,
            self._params,
            self._pair.require_embedder(),
            opening=recipe.opening,
            one_off=True,
            top_logprobs=None if recipe.most_doubt is None or self._layer.is_typeset else 0,
            should_cancel=self._is_looping,
        )
        if isinstance(event, Failed):
            is_own = isinstance(event.error, ImageError | ContextOverflowError | MemoryLimitError)
            if not (is_own or (event.had_started and isinstance(event.error, VischatError))):
                raise event.error
            attempt.faults["failed"] = str(event.error)
        elif isinstance(event, Finished):
            elements = fitted_to_ink(picture.pixels, self._parse(event.completion, attempt.faults))
            attempt.elements += (
                replace(one, box=one.box and _within(view, one.box)) for one in elements
            )

    def _is_looping(self, text: str) -> bool:
        """Not before the reply is longer than the PDF's text, since tables do repeat their rows."""
        if len(text) < self._checked + _LOOP_CHECK_STEP:
            return False
        self._checked = len(text)
        lines = text[-_LOOP_CHECK_TAIL:].split("\n")[-4:-1]
        if len(lines) == 3 and len(set(lines)) == 1 and "<loc_" in lines[0]:
            return True  # The same element, in the same place.
        words = _LOCATIONS.sub("", text)
        is_long = len(words) > 1.5 * len(self._printed)
        return is_long and before_loop(words[-_LOOP_CHECK_TAIL:], verbatim=True) is not None

    def _parse(self, completion: Completion, faults: dict[str, str]) -> list[Element]:
        """Adds to `faults` what is wrong with the reply."""
        recipe, text = self._recipe, completion.text
        if has_tags := recipe.parse is parse_doctags:  # Its tags are control tokens.
            text = self._pair.model.tokenizer.decode(completion.tokens, special=True)
        text = plain_text(recipe.opening + text)
        if completion.finish_reason != "stop":
            kept = before_loop(text, verbatim=True)
            if kept is not None or completion.finish_reason == "cancelled":
                faults["loop"] = _LOOP
            else:
                faults["truncated"] = _CUT_OFF
            text = text if kept is None else kept
        elements = recipe.parse(text)
        if completion.finish_reason == "stop" and not elements:
            faults["unparsable"] = _NOTHING_READ
        elif completion.finish_reason == "stop" and has_tags and not is_doctags(text):
            faults["unparsable"] = "the reply is not in DocTags."
        if recipe.most_doubt is not None and self._doubt(completion) > recipe.most_doubt:
            faults["unsure"] = _UNSURE
        return elements

    def _doubt(self, completion: Completion) -> float:
        """Over the first use of each piece of a word, since a model is sure of what it repeats."""
        piece = self._pair.model.tokenizer.piece
        first = {one.token: one.logprob for one in reversed(completion.logprobs)}
        words = [token for token in first if piece(token).decode(errors="ignore").strip().isalpha()]
        return -sum(first[token] for token in words) / max(len(words), _FEW_PIECES)

    def _page(self, attempt: _Attempt) -> Page:
        flags = [f"{kind}: {cause}" for kind, cause in attempt.faults.items()]
        if attempt.has_short_table and not (flags or self._layer.is_typeset):
            flags.append(f"incomplete: {_SHORT_TABLE}")
        if "failed" not in attempt.faults:
            flags += [f"{DIFFERS}: {one}." for one in attempt.differences[:_MOST_FLAGS]]
            if (more := len(attempt.differences) - _MOST_FLAGS) > 0:
                flags.append(f"{DIFFERS}: in {more:,} more place{'s' * (more > 1)}.")
        elements, figures = attempt.on_page(), {}
        for index, element in enumerate(attempt.elements):
            if element.kind == "figure" and element.box:
                _crop(attempt.sheet.unbleached, element.box).save(data := io.BytesIO(), "PNG")
                name = f"page-{self._number}-{hashlib.sha256(data.getvalue()).hexdigest()[:8]}.png"
                figures[name] = data.getvalue()
                elements[index] = replace(elements[index], image=name)
        return Page(self._number, elements, flags, figures)


def _other_way(attempt: _Attempt) -> list[Box]:
    """The views for a second try, if the first needs one."""
    if "truncated" in attempt.faults:  # Each half gets a limit of its own.
        pixels = attempt.sheet.pixels
        height = len(pixels)
        first = height * 2 // 5
        contrast = pixels[first : height - first, :, 1].std(axis=1)
        gaps = np.flatnonzero(contrast <= contrast.min() + 1) + first
        cut = float(gaps[np.abs(gaps - height / 2).argmin()]) / height
        return [Box(0, 0, 1, cut), Box(0, cut, 1, 1)]
    # A margin moves every word to other patches, at another scale.
    is_broken = attempt.faults.keys() - {"failed", "unsure"}
    return [_WITH_MARGIN] if is_broken or attempt.wrong_words >= _WORDS_WORTH_A_RETRY else []


def _crop(pixels: np.ndarray, box: Box) -> Image.Image:
    """What lies outside the page is white."""
    left, top, right, bottom = in_pixels(box, pixels).tolist()
    picture = Image.new("RGB", (max(right - left, 1), max(bottom - top, 1)), "white")
    picture.paste(Image.fromarray(pixels), (-left, -top))
    return picture


def _within(view: Box, box: Box) -> Box:
    """A box that is given in fractions of `view`, in fractions of the page."""
    origins, sizes = (view.left, view.top) * 2, (view.right - view.left, view.bottom - view.top) * 2
    return Box(*(min(max(o + s * b, 0), 1) for o, s, b in zip(origins, sizes, box, strict=True)))
