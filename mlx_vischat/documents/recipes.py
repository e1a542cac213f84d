"""How each model is asked to read a page."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mlx_vischat.documents.doctags import parse_doctags
from mlx_vischat.documents.elements import Element
from mlx_vischat.documents.markdown import parse_markdown

if TYPE_CHECKING:
    from mlx_vischat.api.pair import Pair

DEFAULT_READER = "granite-docling"
MARKDOWN_PROMPT = (
    "Convert this page to Markdown. Copy its text exactly, in reading order, with its headings, "
    "lists and tables. Write formulas in LaTeX. Answer with the Markdown alone."
)


@dataclass(frozen=True)
class Recipe:
    prompt: str = MARKDOWN_PROMPT
    parse: Callable[[str], list[Element]] = parse_markdown
    page_side: int | None = None
    """None leaves the size to the tower."""
    table_prompt: str = ""
    """For a table that is cut out of its page, if the model was trained on those."""
    most_doubt: float | None = None
    """The mean negative log-probability of words, above which the model is guessing at a scan."""
    system: str = ""
    opening: str = ""


DOCLING = Recipe(
    "Convert this page to docling.", parse_doctags, 2048, "Convert table to OTSL.", 0.3
)


def recipe_for(pair: Pair) -> Recipe:
    """The makers' prompt and page size for a reading model, or else a plain Markdown prompt."""
    family = pair.require_embedder().family
    if pair.model.tokenizer.token_id("<doctag>") is not None:
        return DOCLING
    if family == "lightonocr":
        return Recipe("", page_side=1540)
    if family == "glmocr":
        return Recipe("Text Recognition:", page_side=2339)  # A4 at 200 dpi
    return Recipe()
