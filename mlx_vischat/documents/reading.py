"""Read pages with a model: its prompt, a check of each reply, and a second try."""

from __future__ import annotations

import hashlib
import io
import re
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from PIL import Image

from mlx_vischat.documents.doctags import parse_doctags
from mlx_vischat.documents.document import DIFFERS, Document, Page
from mlx_vischat.documents.elements import Element
from mlx_vischat.documents.markdown import parse_markdown
from mlx_vischat.documents.witness import Difference, differences, has_ink
from mlx_vischat.engine.engine import Engine
from mlx_vischat.engine.events import Completion, Failed, Finished, LastEvent
from mlx_vischat.engine.params import SamplingParams, given_or_default
from mlx_vischat.engine.requests import Attachment, GenerateRequest
from mlx_vischat.errors import ContextOverflowError, ImageError, MemoryLimitError, VischatError
from mlx_vischat.media.files import MediaFile
from mlx_vischat.media.image.decode import VisionImage
from mlx_vischat.media.open import file_of, open_media
from mlx_vischat.media.pages import Pages, load_pages
from mlx_vischat.media.text_layer import WHOLE_PAGE, Box, TextLayer
from mlx_vischat.text.message import Message
from mlx_vischat.text.reply.tidy import before_loop, plain_text

if TYPE_CHECKING:
    from mlx_vischat.api.pair import Pair

DEFAULT_READER = "granite-docling"
MARKDOWN_PROMPT = (
    "Convert this page to Markdown. Copy its text exactly, in reading order, with its headings, "
    "lists and tables. Write formulas in LaTeX. Answer with the Markdown alone."
)
_MAX_TOKENS = 8192
_MOST_FLAGS = 8
_WORDS_WORTH_A_RETRY = 4
_WITH_MARGIN = Box(-0.06, -0.06, 1.06, 1.06)
_LOOP = "the model began to repeat itself, so the rest is missing."
_CUT_OFF = "the reply hit the token limit, so the rest is missing."
_IN_HALVES = "the page was read in two halves, so check the order of its text."
_NOTHING_READ = "the model read nothing, though the page is not blank"
_LOCATIONS = re.compile(r"<loc_\d+>|<[loc_\d]*\Z")
_LOOP_CHECK_STEP, _LOOP_CHECK_TAIL = 64, 16_384

Item = TypeVar("Item")


@dataclass(frozen=True)
class Recipe:
    """How a model is asked to read a page. `page_side` None leaves the size to the tower."""

    prompt: str = MARKDOWN_PROMPT
    parse: Callable[[str], tuple[list[Element], str]] = parse_markdown
    page_side: int | None = None
    system: str = ""
    opening: str = ""


def recipe_for(pair: Pair) -> Recipe:
    """The makers' prompt and page size for a reading model, or else a plain Markdown prompt."""
    family = pair.require_embedder().family
    if pair.model.tokenizer.token_id("<doctag>") is not None:
        return Recipe("Convert this page to docling.", parse_doctags, 2048)
    if family == "lightonocr":
        return Recipe("", page_side=1540)
    if family == "glmocr":
        return Recipe("Text Recognition:", page_side=2339)  # A4 at 200 dpi
    return Recipe()


@dataclass
class _Attempt:
    views: deque[Box]
    """The parts of the page that are still to be read."""
    elements: list[Element] = field(default_factory=list)
    faults: dict[str, str] = field(default_factory=dict)
    differences: list[Difference] = field(default_factory=list)

    @property
    def wrong_words(self) -> int:
        return sum(max(len(one.printed.split()), len(one.read.split())) for one in self.differences)

    def rank(self) -> tuple[int, ...]:
        """Lower is better. Of two broken readings of a scan, the longer keeps more."""
        length = sum(len(element.text) + 1 for element in self.elements)
        return not length, self.wrong_words, len(self.faults), -length * bool(self.faults)


class PageReading:
    """One page on its way through a model. Until `page` is set, run `request` and `accept` it.

    The page is rendered at once, with no MLX, so any thread may make one.
    """

    def __init__(
        self, pair: Pair, recipe: Recipe, source: Pages | VisionImage, params: SamplingParams
    ) -> None:
        self._pair, self._recipe = pair, recipe
        self._params = replace(params, max_tokens=params.max_tokens or _MAX_TOKENS)
        self._number, layer = 1, TextLayer()
        self._attempts = [_Attempt(deque([WHOLE_PAGE]))]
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
        if not has_ink(self.pixels, WHOLE_PAGE):  # A model would invent some text.
            self.page = Page(self._number)

    def request(self) -> GenerateRequest:
        recipe, view = self._recipe, self._attempts[-1].views[0]
        picture = VisionImage(self.pixels) if view == WHOLE_PAGE else self._crop(view)
        messages = [Message("user", [Attachment(picture), *filter(None, [recipe.prompt])])]
        if recipe.system:
            messages.insert(0, Message("system", [recipe.system]))
        self._checked = 0  # the reply's length at the last look for a loop
        return GenerateRequest(
            messages,
            replace(self._params, prediction=self._printed or None),
            self._pair.require_embedder(),
            opening=recipe.opening,
            one_off=True,
            should_cancel=self._is_looping,
        )

    def accept(self, event: LastEvent) -> None:
        """Take the last event of `request`. An error that every page would meet is raised."""
        attempt = self._attempts[-1]
        view = attempt.views.popleft()
        if isinstance(event, Failed):
            is_own = isinstance(event.error, ImageError | ContextOverflowError | MemoryLimitError)
            if not (is_own or (event.had_started and isinstance(event.error, VischatError))):
                raise event.error
            attempt.faults["failed"] = str(event.error)
        elif isinstance(event, Finished):
            self._add_reply(attempt, view, event.completion)
        if attempt.views:
            return
        if self._layer.words:
            attempt.differences = differences(attempt.elements, self._layer, self.pixels)
        if len(self._attempts) == 1 and (views := self._other_way(attempt)):
            self._attempts.append(_Attempt(deque(views)))
        else:
            self.page = self._page(min(self._attempts, key=_Attempt.rank))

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

    def _add_reply(self, attempt: _Attempt, view: Box, completion: Completion) -> None:
        recipe, text = self._recipe, completion.text
        if recipe.parse is parse_doctags:  # Its tags are control tokens.
            text = self._pair.model.tokenizer.decode(completion.tokens, special=True)
        text = plain_text(recipe.opening + text)
        if completion.finish_reason != "stop":
            kept = before_loop(text, verbatim=True)
            if kept is not None or completion.finish_reason == "cancelled":
                attempt.faults["loop"] = _LOOP
            else:
                attempt.faults["truncated"] = _CUT_OFF
            text = text if kept is None else kept
        elements, problem = recipe.parse(text)
        if completion.finish_reason == "stop" and (problem or not elements):
            attempt.faults["unparsable"] = f"{problem or _NOTHING_READ}."
        attempt.elements += (
            replace(one, box=one.box and _within(view, one.box)) for one in elements
        )

    def _other_way(self, attempt: _Attempt) -> list[Box]:
        """The views for a second try, if the first needs one."""
        if "truncated" in attempt.faults:  # Each half gets a limit of its own.
            height = len(self.pixels)
            first = height * 2 // 5
            contrast = self.pixels[first : height - first, :, 1].std(axis=1)
            gaps = np.flatnonzero(contrast <= contrast.min() + 1) + first
            cut = float(gaps[np.abs(gaps - height / 2).argmin()]) / height
            return [Box(0, 0, 1, cut), Box(0, cut, 1, 1)]
        # A margin moves every word to other patches, at another scale.
        is_broken = any(kind != "failed" for kind in attempt.faults)
        return [_WITH_MARGIN] if is_broken or attempt.wrong_words >= _WORDS_WORTH_A_RETRY else []

    def _page(self, attempt: _Attempt) -> Page:
        flags = [f"{kind}: {cause}" for kind, cause in attempt.faults.items()]
        first = self._attempts[0]
        if attempt is not first and "truncated" in first.faults and not flags:
            flags.append(f"truncated: {_IN_HALVES}")
        if "failed" not in attempt.faults:
            flags += [f"{DIFFERS}: {one}." for one in attempt.differences[:_MOST_FLAGS]]
            if (more := len(attempt.differences) - _MOST_FLAGS) > 0:
                flags.append(f"{DIFFERS}: in {more:,} more place{'s' * (more > 1)}.")
        elements, figures = [], {}
        for element in attempt.elements:
            if element.kind == "figure" and element.box:
                self._crop(element.box).save(data := io.BytesIO(), "PNG")
                name = f"page-{self._number}-{hashlib.sha256(data.getvalue()).hexdigest()[:8]}.png"
                figures[name], element = data.getvalue(), replace(element, image=name)
            elements.append(element)
        return Page(self._number, elements, flags, figures)

    def _crop(self, box: Box) -> Image.Image:
        """What lies outside the page is white."""
        height, width, _ = self.pixels.shape
        left, top, right, bottom = (
            round(a * b) for a, b in zip(box, (width, height) * 2, strict=True)
        )
        picture = Image.new("RGB", (max(right - left, 1), max(bottom - top, 1)), "white")
        picture.paste(Image.fromarray(self.pixels), (-left, -top))
        return picture


def _within(view: Box, box: Box) -> Box:
    """A box that is given in fractions of `view`, in fractions of the page."""
    origins, sizes = (view.left, view.top) * 2, (view.right - view.left, view.bottom - view.top) * 2
    return Box(*(min(max(o + s * b, 0), 1) for o, s, b in zip(origins, sizes, box, strict=True)))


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
