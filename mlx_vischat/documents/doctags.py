"""Parse DocTags, the notation of granite-docling. Its tables are in OTSL."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from mlx_vischat.documents.elements import RUNNING, Element, Kind, TableCell, list_item, table
from mlx_vischat.media.text_layer import Box

_GRID = 500
_MARGIN = 0.15
_SKEW = 0.01
_FLOATING = ("figure", "caption", "footnote", *RUNNING)  # Text may flow around these.
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("title", *(f"section_header_level_{n}" for n in range(1, 7))), "heading"),
    **dict.fromkeys(("text", "paragraph", "reference", "key_value_region", "form"), "text"),
    **dict.fromkeys(("checkbox_selected", "checkbox_unselected"), "text"),
    **dict.fromkeys(("otsl", "document_index"), "table"),
    **dict.fromkeys(("picture", "chart"), "figure"),
    **{kind: kind for kind in ("list_item", "formula", "code", "caption", "footnote", *RUNNING)},  # type: ignore[misc]
}
_BOXES = {"checkbox_selected": "☑ ", "checkbox_unselected": "☐ "}
_TAG = re.compile(rf"<(/?)({'|'.join(_KINDS)}|(?:un)?ordered_list|doctag)>")
_LOCATION = re.compile(r"<loc_(\d{1,4})>" * 4)
# Tags that carry no text, and the start of one at the end of a reply that was cut off.
_OTHER_TAGS = re.compile(
    r"(?:</?(?:(?:loc|key|value|link)_\d+|inline|group|references|smiles|page_break)>|<[a-z_\d]*\Z)+"
)
_LANGUAGE = re.compile(r"<_([\w#+]+)_>")
_CELL = re.compile(r"<(fcel|ecel|ched|rhed|srow|lcel|ucel|xcel)>")


def is_doctags(reply: str) -> bool:
    return _TAG.search(reply) is not None


def parse_doctags(reply: str) -> list[Element]:
    """No text is dropped, even where the notation is broken."""
    lead, *parts = _TAG.split(reply)
    elements: dict[Element, None] = {}  # An element that is repeated in one place counts once.
    lists: list[int | None] = []  # For each open list, its last number. None is for bullets.
    in_figure = False
    for closes, tag, body in zip(
        ["/", *parts[::3]], ["", *parts[1::3]], [lead, *parts[2::3]], strict=True
    ):
        if tag.endswith("_list"):
            lists = lists[:-1] if closes else [*lists, 0 if tag == "ordered_list" else None]
        kind = "text" if closes else _KINDS.get(tag, "text")
        if _KINDS.get(tag) == "figure":
            in_figure = not closes
        box = _box(body)
        if kind == "figure":
            element = Element(kind, box=box)
        elif kind == "table":
            if in_figure and box is None:  # A chart's values are estimated, not read.
                continue
            element = table(_cells(body), box)
        elif kind == "code":
            language = "".join(_LANGUAGE.findall(body)[:1]).lower().replace("unknown", "")
            text = _LANGUAGE.sub("", _LOCATION.sub("", body), count=1).strip("\n")
            element = Element(kind, text, box, language=language)
        elif kind == "list_item":
            if lists and lists[-1] is not None:
                lists[-1] += 1
            marker = f"{lists[-1]}." if lists and lists[-1] else ""
            element = list_item(_text(body), box, max(len(lists), 1), marker)
        else:
            if (
                kind in RUNNING
                and box
                and box.overlaps(Box(_MARGIN, _MARGIN, 1 - _MARGIN, 1 - _MARGIN))
            ):
                kind = "text"  # Markdown would leave it out, though it is part of the page's body.
            level = 0 if kind != "heading" else 1 if tag == "title" else min(int(tag[-1]) + 1, 6)
            element = Element(kind, _BOXES.get(tag, "") * (not closes) + _text(body), box, level)
        if element.text.strip() or kind == "figure":
            elements[element] = None
    return in_reading_order(elements)


def without_repeats(elements: Sequence[Element]) -> list[Element]:
    """Drop what was read twice: an element whose place and words all lie in a longer one."""
    kept: dict[int, Element] = {}
    for index, element in sorted(enumerate(elements), key=lambda item: -len(item[1].text)):
        words, box = set(element.text.split()), element.box
        around = (one for one in kept.values() if box and one.box and one.box.holds(box))
        if not (words and any(words <= set(one.text.split()) for one in around)):
            kept[index] = element
    return [kept[index] for index in sorted(kept)]


def in_reading_order(elements: Iterable[Element]) -> list[Element]:
    """The model's order, except that nothing follows text that lies right below it.

    The model often skips the top of a second column, and adds it after the rest of the page.
    """
    ordered: list[Element] = []
    for element in elements:
        below = (
            index
            for index, other in enumerate(ordered)
            if other.kind not in _FLOATING and _is_above(element.box, other.box)
        )
        place = next(below, len(ordered))
        # A short heading may lie below the element too, though off to one side.
        if 0 < place < len(ordered) and (heading := ordered[place - 1]).kind == "heading":
            column = ordered[place].box
            if heading.box and column and _is_above(heading.box, column):
                place -= _is_above(element.box, column._replace(top=heading.box.top))
        ordered.insert(place, element)
    return ordered


def _is_above(first: Box | None, second: Box | None) -> bool:
    if first is None or second is None:
        return False
    shared = min(first.right, second.right) - max(first.left, second.left)
    narrower = min(first.right - first.left, second.right - second.left)
    return first.bottom <= second.top + _SKEW and first.top < second.top and shared > narrower / 4


def _text(body: str) -> str:
    return _OTHER_TAGS.sub(" ", body).strip()


def _box(body: str) -> Box | None:
    found = _LOCATION.match(body)
    if not found:
        return None
    left, top, right, bottom = (min(int(number) / _GRID, 1) for number in found.groups())
    return Box(min(left, right), min(top, bottom), max(left, right), max(top, bottom))


def _cells(body: str) -> list[TableCell]:
    cells: list[TableCell] = []
    owners: dict[tuple[int, int], int] = {}
    for row, line in enumerate(body.split("<nl>")):
        lead, *parts = _CELL.split(line)
        if _text(lead):
            parts = ["fcel", lead, *parts]
        for column, (tag, content) in enumerate(zip(parts[::2], parts[1::2], strict=True)):
            text = " ".join(_text(content).split())
            joined = {
                "lcel": (row, column - 1),
                "xcel": (row, column - 1),
                "ucel": (row - 1, column),
            }
            owner = None if text else owners.get(joined.get(tag, (-1, -1)))
            if owner is None:
                owners[row, column] = len(cells)
                cells.append(TableCell(text, row, column, is_header=tag == "ched"))
                continue
            owners[row, column], cell = owner, cells[owner]
            if cell.row == row:
                cells[owner] = cell._replace(columns=column - cell.column + 1)
            elif cell.column == column:
                cells[owner] = cell._replace(rows=row - cell.row + 1)
    # The model often ends rows with empty cells that the page does not have.
    width = max((cell.column + 1 for cell in cells if cell.text), default=0)
    kept = (cell for cell in cells if cell.column < width)
    return [cell._replace(columns=min(cell.columns, width - cell.column)) for cell in kept]
