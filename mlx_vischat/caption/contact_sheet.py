"""Self-contained HTML pages that show each picture with its caption."""

import base64
import io
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from html import escape
from pathlib import Path
from urllib.parse import quote

from mlx_vischat.atomic import locked, rewriting, writing
from mlx_vischat.errors import OutputError, VischatError
from mlx_vischat.media.open import load_thumbnail
from mlx_vischat.walk import FoundFile

CARDS_A_PAGE = 500

_THUMBNAIL_SIDE = 360
_SIGNATURE = '<meta name="generator" content="mlx-vischat contact sheet">'
FLAG_CAUSES = {
    "truncated": "hit the token limit",
    "loop": "began to repeat itself",
    "changed": "the picture has changed since",
    "differs": "differs from the PDF's own text",
    "unparsable": "a page's answer made no sense",
    "incomplete": "part of a scan was skipped",
    "unsure": "the model was guessing at a scan's words",
}
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif;
  --page: #f4f4f2; --card: #fff; --faint: #62625e; --flag: #8a5300; --fail: #b3261e }
@media (prefers-color-scheme: dark) {
  :root { --page: #171717; --card: #252525; --faint: #a8a8a4; --flag: #f0b45a; --fail: #ff8a80 } }
body { margin: 0; padding: 1.25rem; background: var(--page) }
h1 { margin: 0; font-size: 1.4rem }
header { display: flex; flex-wrap: wrap; gap: .25rem 1.5rem; align-items: baseline }
nav { display: flex; flex-wrap: wrap; gap: .75rem }
main { display: grid; gap: 1rem; margin-top: 1rem;
  grid-template-columns: repeat(auto-fill, minmax(min(17rem, 100%), 1fr)) }
figure { margin: 0; background: var(--card); border-radius: 8px; overflow: hidden }
img, .missing { display: grid; place-content: center; width: 100%; height: 13rem;
  object-fit: contain; background: #8882; color: var(--faint) }
figcaption { padding: .6rem .75rem .75rem; overflow-wrap: anywhere }
p { margin: .2rem 0 0; white-space: pre-wrap }
.name { color: var(--faint); font-size: .85rem }
.note { font-weight: 600; font-size: .85rem }
.flagged { outline: 2px solid var(--flag) } .flagged .note { color: var(--flag) }
.failed { outline: 2px solid var(--fail) } .failed .note { color: var(--fail) }
body:has(#review:checked) .fine { display: none }
"""


@dataclass(frozen=True)
class Card:
    text: str
    flag: str = ""
    error: str = ""


def page_paths(path: Path, pictures: int) -> list[Path]:
    """`path`, and further pages beside it as name-2.html and so on."""
    count = math.ceil(pictures / CARDS_A_PAGE)
    return [path, *(path.with_stem(f"{path.stem}-{number}") for number in range(2, count + 1))]


def check_replaceable(path: Path) -> None:
    """Only an earlier contact sheet may be replaced."""
    with writing(path):
        if not path.exists():
            return
        with path.open("rb") as file:
            start = file.read(400)
    if start and _SIGNATURE.encode() not in start:
        raise OutputError(f"{path}: exists and is no contact sheet. Give --html another name.")


def write_contact_sheet(
    path: Path, pictures: Sequence[FoundFile], card_for: Callable[[FoundFile], Card], workers: int
) -> None:
    pages = page_paths(path, len(pictures))
    for index, page in enumerate(pages):
        check_replaceable(page)
        shown = pictures[index * CARDS_A_PAGE : (index + 1) * CARDS_A_PAGE]
        cards = [card_for(picture) for picture in shown]
        with ThreadPoolExecutor(workers) as pool:
            parts = [_head(cards, len(pictures), pages, page), *pool.map(_figure, shown, cards)]
        with locked([page.parent]), rewriting(page) as file:
            file.writelines(part.encode(errors="replace") for part in parts)
            file.write(b"</main>\n</html>\n")


def _head(cards: list[Card], total: int, pages: list[Path], page: Path) -> str:
    links = [
        f'<a href="{quote(other.name, errors="surrogateescape")}">{number}</a>'
        if other != page
        else f"<b>{number}</b>"
        for number, other in enumerate(pages, 1)
    ]
    navigation = f"<nav>Page {''.join(links)}</nav>" if len(pages) > 1 else ""
    shown = f"{len(cards):,} of {total:,}" if len(pages) > 1 else f"{total:,}"
    to_review = sum(bool(card.flag or card.error) for card in cards)
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
{_SIGNATURE}
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Captions</title>
<style>{_STYLE}</style>
<header><h1>Captions</h1><span>{shown} {"picture" if total == 1 else "pictures"}</span>
<label><input type="checkbox" id="review"> Only flagged and failed ({to_review:,})</label>
{navigation}</header>
<main>
"""


def _figure(picture: FoundFile, card: Card) -> str:
    kind = "failed" if card.error else "flagged" if card.flag else "fine"
    note = card.error or FLAG_CAUSES.get(card.flag, card.flag)
    note = note if card.error else note[:1].upper() + note[1:]
    return (
        f'<figure class="{kind}">{_thumbnail(picture)}<figcaption>'
        f'<p class="name" dir="auto">{escape(picture.relative)}</p>'
        f'<p class="caption" dir="auto">{escape(card.text)}</p>'
        + (f'<p class="note">{escape(note)}</p>' if note else "")
        + "</figcaption></figure>\n"
    )


def _thumbnail(picture: FoundFile) -> str:
    data = io.BytesIO()
    try:
        load_thumbnail(picture.path, _THUMBNAIL_SIDE).save(data, "JPEG", quality=78)
    except VischatError:
        return '<div class="missing">No preview</div>'
    return f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(data.getvalue()).decode()}">'
