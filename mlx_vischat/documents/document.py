"""Pages that have been read, and their Markdown, HTML and JSON."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from html import escape
from itertools import groupby
from pathlib import Path
from typing import Any
from urllib.parse import quote

from mlx_vischat.atomic import replacing, writing
from mlx_vischat.documents.elements import INLINE_MATH, RUNNING, Element, TableCell
from mlx_vischat.errors import InvalidInputError
from mlx_vischat.media.text_layer import Box

JSON_VERSION = 1
EXTENSIONS = {"markdown": ".md", "html": ".html", "json": ".json"}
FIGURES_ENDING = "_figures"
DIFFERS = "differs"
"""The kind of flag that the PDF's own text gives. Any other kind means that text may be missing."""

Link = Callable[["Page", str], str]
"""Gives the address of a page's figure, from its name."""

_SPECIAL = re.compile(r"[\\`*\[\]<|~$]|(?<![^\W_])_|_(?![^\W_])|&(?=#?\w+;)|#(?=#*$)", re.MULTILINE)
_BLOCK_START = re.compile(
    r"^(\d{1,9}(?=[.)](?:\s|$))|(?=[#>=]|[-+](?:\s|$)|[-: ]*-[-: ]*$))", re.MULTILINE
)
_HEAD = """<!doctype html>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
:root {{ color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif }}
body {{ max-width: 48rem; margin: auto; padding: 1rem }}
section + section {{ border-top: 1px solid #8886 }}
table {{ border-collapse: collapse; margin: 1em 0 }}
td, th {{ border: 1px solid #8888; padding: .2em .6em }}
img {{ max-width: 100% }} pre {{ overflow-x: auto }}
.flag {{ border-left: 4px solid #c77700; padding-left: .6em }}
.caption, .footnote {{ font-size: .9em }} .formula {{ text-align: center }}
</style>
"""


@dataclass(frozen=True)
class Page:
    """One page of a Document. `number` counts from 1, and `elements` are in reading order.

    Each of `flags` is a sentence that starts with its kind: "differs", "loop", "truncated",
    "unparsable", "incomplete", "unsure" or "failed". `figures` holds PNG files by name.
    """

    number: int
    elements: Sequence[Element] = ()
    flags: list[str] = field(default_factory=list)
    figures: Mapping[str, bytes] = field(default_factory=dict, repr=False)

    @property
    def markdown(self) -> str:
        """The page without its flags, and without running headers and footers."""
        return page_markdown(self)

    @property
    def text(self) -> str:
        """All the text, with no markup."""
        lines = (f"{one.marker} {one.text}" if one.marker else one.text for one in self.elements)
        return "\n".join(filter(None, lines))

    @property
    def failure(self) -> str:
        """Why the page could not be rendered, or the model could not run on it. Usually empty."""
        return next((f.removeprefix("failed: ") for f in self.flags if f.startswith("failed")), "")

    def to_json(self, link: Link | None = None) -> dict[str, Any]:
        elements = []
        for element in self.elements:
            values = {key: value for key, value in asdict(element).items() if value}
            if element.cells:
                values["cells"] = [cell._asdict() for cell in element.cells]
            if element.image and link:
                values["image"] = link(self, element.image)
            box = element.box and [round(side, 4) for side in element.box]
            elements.append(values | {"text": element.text, "page": self.number, "box": box})
        return {"number": self.number, "flags": self.flags, "elements": elements}

    @classmethod
    def from_json(cls, values: Mapping[str, Any], figures: Mapping[str, bytes]) -> Page:
        elements = []
        for stored in values["elements"]:
            given = {key: value for key, value in stored.items() if key != "page"}
            given["box"] = given["box"] and Box(*given["box"])
            given["cells"] = tuple(TableCell(**cell) for cell in given.get("cells", ()))
            elements.append(Element(**given))
        return cls(values["number"], elements, values["flags"], figures)


@dataclass(frozen=True)
class Document:
    """What `Pair.read` returns."""

    name: str
    pages: Sequence[Page]

    @property
    def markdown(self) -> str:
        """Every page, each after its flags. A figure is a comment; `save` links them."""
        return "".join(render(self.name, self.pages, "markdown"))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a .md, .html or .json file, with its figures in a folder beside it.

        Replaces the file if it exists. Raises InvalidInputError and OutputError.
        """
        path = Path(path)
        form = next((k for k, ending in EXTENSIONS.items() if ending == path.suffix.lower()), None)
        if form is None:
            raise InvalidInputError(f"{path}: end the name with .md, .html or .json.")
        with writing(path), replacing(path) as file:
            file.writelines(map(str.encode, render(self.name, self.pages, form, save_beside(path))))


def save_beside(output: Path) -> Link:
    """A Link that saves each figure in the output's folder of figures."""
    folder = output.with_name(output.stem + FIGURES_ENDING)

    def link(page: Page, name: str) -> str:
        if not (folder / name).exists():  # Its name comes from its content, or it was retouched.
            folder.mkdir(exist_ok=True)
            with replacing(folder / name) as file:
                file.write(page.figures[name])
        return quote(f"{folder.name}/{name}", errors="surrogateescape")

    return link


def render(name: str, pages: Iterable[Page], form: str, link: Link | None = None) -> Iterator[str]:
    """The document in pieces, so that only one page need be in memory."""
    name = name.encode(errors="replace").decode()
    if form == "json":
        yield f'{{"version": {JSON_VERSION}, "source": {json.dumps(name)}, "pages": ['
        for index, page in enumerate(pages):
            yield "," * bool(index) + "\n" + json.dumps(page.to_json(link), ensure_ascii=False)
        yield "\n]}\n"
    elif form == "html":
        yield _HEAD.format(title=escape(name))
        for page in pages:
            flags = (f'<p class="flag">Page {page.number}, {escape(f)}</p>\n' for f in page.flags)
            body = "".join(flags) + page_html(page, link)
            yield f'<section id="page-{page.number}">\n{body}</section>\n'
    else:
        texts = (
            "\n\n".join(
                [*(_flag_note(page, flag) for flag in page.flags), page_markdown(page, link)]
            )
            for page in pages
        )
        for index, text in enumerate(filter(None, map(str.strip, texts))):
            yield "\n" * bool(index) + text + "\n"


def page_markdown(page: Page, link: Link | None = None) -> str:
    blocks = []
    for is_list, group in groupby(_body(page), lambda element: element.kind == "list_item"):
        if is_list:
            blocks.append(_markdown_list(group))
        else:
            blocks += (_markdown_block(element, page, link) for element in group)
    return "\n\n".join(blocks)


def page_html(page: Page, link: Link | None = None) -> str:
    parts: list[str] = []
    lists: list[str] = []

    def close_lists(depth: int) -> None:
        while len(lists) > depth:
            parts.append(f"</{lists.pop()}>")

    for element in _body(page):
        if element.kind != "list_item":
            close_lists(0)
            parts.append(_html_block(element, page, link))
            continue
        tag = "ol" if element.marker else "ul"
        close_lists(element.level - (lists[element.level - 1 : element.level] != [tag]))
        if len(lists) < element.level:
            lists.append(tag)
            parts.append(f"<{tag}>")
        number = f' value="{int(element.marker[:-1])}"' if element.marker else ""
        parts.append(f"<li{number}>{_html_text(element.text)}")
    close_lists(0)
    return "".join(f"{part}\n" for part in parts)


def _body(page: Page) -> Iterator[Element]:
    return (element for element in page.elements if element.kind not in RUNNING)


def _flag_note(page: Page, flag: str) -> str:
    """A difference is a comment. A page that may be incomplete says so where readers see it."""
    if flag.startswith(DIFFERS):
        return f"<!-- Page {page.number}, {escape(flag, quote=False).replace('--', '- -')} -->"
    return f"> **Page {page.number}**, {_markdown_line(flag)}"


def _markdown_block(element: Element, page: Page, link: Link | None) -> str:
    match element.kind:
        case "heading":
            return f"{'#' * element.level} {_markdown_line(element.text)}"
        case "figure":
            return (
                f"![]({link(page, element.image)})" if link and element.image else "<!-- figure -->"
            )
        case "formula":
            return "$$\n" + _BLOCK_START.sub(r"{}\1", _inert(element.text)) + "\n$$"
        case "code":
            fence = "`" * max(3, 1 + max(map(len, re.findall("`+", element.text)), default=0))
            language = re.sub(r"[^\w#+-]", "", element.language)
            return f"{fence}{language}\n{element.text}\n{fence}"
        case "table" if any(cell.rows * cell.columns > 1 for cell in element.cells):
            return _html_table(element)  # Markdown's own tables have no merged cells.
        case "table":
            head, *rows = ([_markdown_line(text) for text in row] for row in element.rows)
            return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))
    return _markdown_text(element.text)


def _markdown_list(items: Iterable[Element]) -> str:
    lines: list[str] = []
    widths: list[int] = []
    for item in items:
        marker = f"{item.marker or '-'} "
        widths = [*widths[: item.level - 1], len(marker)]
        text = _markdown_text(item.text).replace("\n", "\n" + " " * sum(widths))
        lines.append(" " * sum(widths[:-1]) + marker + text)
    return "\n".join(lines)


def _markdown_line(text: str) -> str:
    """The text on one line, with nothing in it that Markdown would act on."""
    parts = INLINE_MATH.split(" ".join(text.split()))
    parts[::2] = [_SPECIAL.sub(r"\\\g<0>", part) for part in parts[::2]]
    parts[1::2] = map(_inert, parts[1::2])
    return "".join(parts)


def _markdown_text(text: str) -> str:
    lines = filter(None, map(_markdown_line, text.splitlines()))
    return "  \n".join(_BLOCK_START.sub(r"\1\\", line) for line in lines)


def _inert(latex: str) -> str:
    """The same formula, with no tag, link or cell border for a viewer that knows no LaTeX."""
    latex = " ".join(latex.split()).replace("](", "] (").replace("`", "'").replace("$$", "$ $")
    signs = {"<": r"\lt ", "|": r"\vert ", r"\|": r"\Vert ", "~": r"\ "}
    return re.sub(r"<|\\?\||^~", lambda match: signs[match[0]], latex)


def _html_block(element: Element, page: Page, link: Link | None) -> str:
    match element.kind:
        case "heading":
            return f"<h{element.level}>{_html_text(element.text)}</h{element.level}>"
        case "figure" if link and element.image:
            return f'<figure><img alt="" src="{escape(link(page, element.image))}"></figure>'
        case "figure":
            return "<!-- figure -->"
        case "formula":
            return rf'<p class="formula">\[{escape(element.text)}\]</p>'
        case "code":
            return f"<pre><code>{escape(element.text)}</code></pre>"
        case "table":
            return _html_table(element)
        case "caption" | "footnote":
            return f'<p class="{element.kind}">{_html_text(element.text)}</p>'
    return f"<p>{_html_text(element.text)}</p>"


def _html_table(element: Element) -> str:
    rows = [""] * len(element.rows)
    for cell in element.cells:
        tag = "th" if cell.is_header else "td"
        spans = (("rowspan", cell.rows), ("colspan", cell.columns))
        attributes = "".join(f' {name}="{count}"' for name, count in spans if count > 1)
        rows[cell.row] += f"<{tag}{attributes}>{_html_text(cell.text)}</{tag}>"
    return "\n".join(["<table>", *(f"<tr>{row}</tr>" for row in rows), "</table>"])


def _html_text(text: str) -> str:
    return "<br>".join(escape(text, quote=False).splitlines())
