"""Parse a model's Markdown into elements. Its tables may be HTML, as OCR models write them."""

from __future__ import annotations

import re
from html.parser import HTMLParser

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from mlx_vischat.documents.elements import INLINE_MATH, Element, TableCell, table

# Only blocks are parsed. Inline rules would take the stars out of 2*3*4, and brackets for links.
_BLOCKS = MarkdownIt("zero").enable(["heading", "lheading", "list", "fence", "table", "blockquote"])
_BLOCKS.enable("hr").disable("inline")
_WRAPPER = re.compile(r"\s*```(?:markdown|md)\n(.*?)(?:\n```\s*)?", re.DOTALL)
_ISLAND = re.compile(
    r"^(?P<code>(?P<fence>`{3,}).*?(?:^(?P=fence)|\Z))"
    r"|(?P<table><table[\s>].*?(?:</table>|\Z))"
    r"|^[ \t]*(?:\$\$(?P<math>.+?)\$\$|\\\[[ \n](?P<bracketed>.+?)\\\])[ \t]*$",
    re.DOTALL | re.MULTILINE,
)
_IMAGE = re.compile(r"!\[[^\]\n]*\]\([^)\n]*\)[\d, ]*")
_EMPHASIS = re.compile(r"(?<![\w*\\])(\*{1,3})(?=[^\s*])([^*\n]+)(?<![\s\\])\1(?![\w*])")
_ESCAPE = re.compile(r"\\([!-/:-@\[\]^_`{-~])")
_MOST_SPAN = 100


def parse_markdown(reply: str) -> list[Element]:
    if wrapped := _WRAPPER.fullmatch(reply):
        reply = wrapped[1]
    parsed, start = _Parsed(), 0
    for island in _ISLAND.finditer(reply):
        if island["code"]:
            continue
        parsed.add_text(reply[start : island.start()])
        if island["table"]:
            parsed.elements.append(_HtmlTable(island["table"]).element)
        else:
            parsed.elements.append(
                Element("formula", (island["math"] or island["bracketed"]).strip())
            )
        start = island.end()
    parsed.add_text(reply[start:])
    return [one for one in parsed.elements if one.text.strip() or one.kind == "figure"]


def parse_plain(reply: str) -> list[Element]:
    """The reply as one element, with its own line breaks."""
    return [Element("text", reply.strip())] if reply.strip() else []


class _Parsed:
    def __init__(self) -> None:
        self.elements: list[Element] = []

    def add_text(self, text: str) -> None:
        self._lines = text.split("\n")
        self._add(SyntaxTreeNode(_BLOCKS.parse(text)), 0)

    def _add(self, node: SyntaxTreeNode, depth: int) -> None:
        children = node.children
        if node.type == "heading":
            self.elements.append(Element("heading", _inline(node), level=int(node.tag[1])))
        elif node.type == "paragraph":
            is_figure = _IMAGE.fullmatch(children[0].content)
            self.elements.append(Element("figure") if is_figure else Element("text", _inline(node)))
        elif node.type == "fence":
            language = "".join(node.info.split()[:1])
            self.elements.append(Element("code", node.content.rstrip("\n"), language=language))
        elif node.type == "table":
            self._add_table(node)
        else:
            if node.type == "list_item":
                depth += 1
                marker = node.info and node.info + node.markup
                if children and children[0].type == "paragraph":
                    text, children = _inline(children[0]), children[1:]
                    self.elements.append(Element("list_item", text, None, depth, marker))
                else:  # A number alone on its line, such as "2024."
                    self.elements.append(Element("text", marker))
            for child in children:
                self._add(child, depth)

    def _add_table(self, node: SyntaxTreeNode) -> None:
        cells = []
        for row, line in enumerate(line for part in node.children for line in part.children):
            # The parser would drop the cells that the header has no column for.
            source = self._lines[line.map[0]] if line.map else ""
            texts = re.split(r"(?<!\\)\|", source.strip().removeprefix("|").removesuffix("|"))
            if len(texts) <= len(line.children):
                texts = [cell.children[0].content for cell in line.children]
            for column, text in enumerate(texts):
                cells.append(
                    TableCell(" ".join(_plain(text).split()), row, column, is_header=not row)
                )
        self.elements.append(table(cells))


def _inline(node: SyntaxTreeNode) -> str:
    return _plain(node.children[0].content)


def _plain(text: str) -> str:
    """Without emphasis and escapes. LaTeX stays as it is."""
    parts = INLINE_MATH.split(
        re.sub(r" *(?:<br ?/?>\n?|\\?\n) *", "\n", _EMPHASIS.sub(r"\2", text))
    )
    parts[::2] = [_ESCAPE.sub(r"\1", part) for part in parts[::2]]
    return "".join(parts).strip()


class _HtmlTable(HTMLParser):
    def __init__(self, markup: str) -> None:
        super().__init__()
        self._cells: list[TableCell] = []
        self._taken: set[tuple[int, int]] = set()
        self._row = self._column = 0
        self.feed(markup)
        self.close()
        height = max((cell.row + 1 for cell in self._cells), default=0)
        self.element = table(
            [
                cell._replace(
                    text=" ".join(cell.text.split()), rows=min(cell.rows, height - cell.row)
                )
                for cell in self._cells
            ]
        )

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "tr" and self._cells:
            self._row, self._column = self._row + 1, 0
        elif tag in ("td", "th"):
            while (self._row, self._column) in self._taken:
                self._column += 1
            row, column = self._row, self._column
            rows, columns = (_span(dict(attrs).get(name)) for name in ("rowspan", "colspan"))
            self._taken.update((row + i, column + j) for i in range(rows) for j in range(columns))
            self._cells.append(TableCell("", row, column, rows, columns, tag == "th"))
        else:
            self.handle_data(" ")

    def handle_data(self, data: str) -> None:
        if not self._cells and data.strip():  # a <caption>
            self.handle_starttag("td", [])
        if self._cells:
            self._cells[-1] = self._cells[-1]._replace(text=self._cells[-1].text + data)


def _span(value: str | None) -> int:
    return min(max(int(value[:9]), 1), _MOST_SPAN) if value and value.isdecimal() else 1
