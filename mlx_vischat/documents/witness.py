"""Compare what a model read with the text that the PDF itself draws.

The file's order is often not the reading order, so runs of words are matched wherever they lie,
longest first. What is left over on either side is what differs.
"""

from __future__ import annotations

import unicodedata
from bisect import bisect
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

import numpy as np
import regex

from mlx_vischat.documents.elements import INLINE_MATH, RUNNING, Element
from mlx_vischat.media.text_layer import Box, TextLayer

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}"
_TOKEN = regex.compile(
    r"(?:(?<![\w.,)%])[-−–])?\d+(?:[.,]\d+)*"
    rf"|[{_UNSPACED}]"
    # A hyphen may come from a line end, so a word is the same without it.
    rf"|(?:(?![{_UNSPACED}])[\p{{L}}\p{{M}}]|(?<=\p{{L}})[-‐\xad'’]\s?(?=\p{{L}}))+"
)
_DASHES = ("-", "−", "–")
_RUN_LENGTHS = (32, 8, 4, 2)
_LONGEST_CHANGE = 12
_LEAST_WORDS = 2
_PAIRED_AS_A_RUN = -1
_LEAST_CONTRAST = 24
# Running headers and footers lie outside the first, and page numbers outside the second.
_BODY, _NUMBERED_BODY = Box(0, 0.05, 1, 0.95), Box(0, 0.15, 1, 0.85)


@dataclass(eq=False)
class _Token:
    text: str
    following: str  # the spaces and signs up to the next token
    is_optional: bool
    follows_dash: bool
    partner: int | None = None

    def __post_init__(self) -> None:
        self.is_number = self.text[-1].isdigit()
        self.is_negative = self.text.startswith(_DASHES)
        self.key = _squeezed(self.text).lstrip("-")


@dataclass(frozen=True)
class Difference:
    """Words of the PDF, and what the model has for them. Either may be empty."""

    printed: str
    read: str

    def __str__(self) -> str:
        printed, read = (
            text if len(text) <= 80 else text[:77] + "..." for text in (self.printed, self.read)
        )
        if printed and read:
            return f'the PDF has "{printed}" where the output has "{read}"'
        return f'the output leaves out "{printed}"' if printed else f'the output adds "{read}"'


def has_ink(pixels: np.ndarray, box: Box) -> bool:
    height, width, _ = pixels.shape
    rows = slice(max(int(box.top * height) - 1, 0), int(box.bottom * height) + 2)
    area = pixels[rows, max(int(box.left * width) - 1, 0) : int(box.right * width) + 2]
    return bool(area.size) and any(np.ptp(area[..., c]) >= _LEAST_CONTRAST for c in range(3))


def differences(
    elements: Sequence[Element], layer: TextLayer, pixels: np.ndarray
) -> list[Difference]:
    """The numbers, and the runs of two or more words, that are changed, left out or added."""
    printed = _printed_tokens(elements, layer)
    read, formula_signs = _read_tokens(elements, layer, pixels)
    for length in _RUN_LENGTHS:
        _match(read, printed, length)
    found = list(_changes(read, printed))
    _match(read, printed, 1)
    found += _changed_signs(read, printed)
    for token in printed:
        signs = Counter(filter(str.isascii, token.key))
        if token.partner is None and formula_signs and signs <= formula_signs:
            formula_signs -= signs if token.is_number else Counter()
            token.is_optional = True
    missing, added = _leftovers(printed), _leftovers(read)
    # The same characters, spaced in another way.
    both = {_squeezed(_text(run)) for run in missing} & {_squeezed(_text(run)) for run in added}
    for runs, is_missing in ((missing, True), (added, False)):
        texts = (_text(run) for run in runs if _counts(run) and _squeezed(_text(run)) not in both)
        found += (Difference(text, "") if is_missing else Difference("", text) for text in texts)
    return found


def _printed_tokens(elements: Sequence[Element], layer: TextLayer) -> list[_Token]:
    figures = [one.box for one in elements if one.kind == "figure" and one.box]
    pieces = []
    for index, (text, box) in enumerate(layer.words):
        may_be_page_number = index in (0, len(layer.words) - 1) and text.isdigit()
        body = _NUMBERED_BODY if may_be_page_number else _BODY
        pieces.append((text, not body.holds(box) or any(one.holds(box) for one in figures)))
    return _tokens(pieces)


def _read_tokens(
    elements: Sequence[Element], layer: TextLayer, pixels: np.ndarray
) -> tuple[list[_Token], Counter[str]]:
    """The tokens, and the characters of the formulas, whose LaTeX has no words to compare."""
    pieces, formulas = [], []
    for element in elements:
        if element.kind == "formula":
            formulas.append(element.text)
            continue
        if (box := element.box) is None:
            is_unseen = bool(layer.pictures)
        else:  # Text may also be drawn as outlines.
            has_words = any(box.holds(word.box) for word in layer.words)
            is_outline = not has_words and has_ink(pixels, box)
            is_unseen = is_outline or any(map(box.overlaps, layer.pictures))
        parts = INLINE_MATH.split(element.text)
        formulas += parts[1::2]
        is_optional = is_unseen or element.kind in RUNNING
        pieces += [(element.marker, True), (" ".join(parts[::2]), is_optional)]
    return _tokens(pieces), Counter("".join(formulas).casefold())


def _tokens(pieces: Sequence[tuple[str, bool]]) -> list[_Token]:
    """From texts, each with whether it may go unmatched."""
    texts = [unicodedata.normalize("NFKC", text) + " " for text, _ in pieces]
    whole, ends = "".join(texts), list(accumulate(map(len, texts)))
    found = list(_TOKEN.finditer(whole))
    starts = [match.start() for match in found[1:]] + [len(whole)]
    tokens: list[_Token] = []
    for match, start in zip(found, starts, strict=False):
        is_optional = pieces[bisect(ends, match.start())][1]
        follows_dash = whole[max(match.start() - 2, 0) : match.start()].rstrip().endswith(_DASHES)
        tokens.append(_Token(match[0], whole[match.end() : start], is_optional, follows_dash))
    return tokens


def _squeezed(text: str) -> str:
    """Letters and digits without case and accents, and the signs that are part of a number."""
    text = regex.sub(r"[\s\p{M}]", "", unicodedata.normalize("NFKD", text).casefold())
    text = regex.sub("^[−–]", "-", text)
    return "".join(regex.findall(r"^-(?=\d)|[^\W_]|(?<=\d)[.,](?=\d)", text))


def _match(read: Sequence[_Token], printed: Sequence[_Token], length: int) -> None:
    """Pair up equal runs of at least `length` tokens that have no partner yet."""

    def run_at(tokens: Sequence[_Token], start: int) -> tuple[str, ...] | None:
        run = tokens[start : start + length]
        is_free = len(run) == length and all(token.partner is None for token in run)
        return tuple(token.key for token in run) if is_free else None

    starts: dict[tuple[str, ...] | None, deque[int]] = defaultdict(deque)
    for j in range(len(printed)):
        starts[run_at(printed, j)].append(j)
    for i in range(len(read)):
        candidates = starts[run] if (run := run_at(read, i)) else deque()
        while candidates and not run_at(printed, candidates[0]):
            candidates.popleft()
        if not candidates:
            continue
        for k, j in zip(range(i, len(read)), range(candidates[0], len(printed)), strict=False):
            if read[k].key != printed[j].key or (read[k].partner, printed[j].partner) != (
                None,
                None,
            ):
                break
            read[k].partner, printed[j].partner = j, k


def _changes(read: Sequence[_Token], printed: Sequence[_Token]) -> Iterator[Difference]:
    """Unmatched tokens between the same neighbours on both sides stand for each other."""
    before, start = -1, 0
    for index, after in enumerate([*(token.partner for token in read), len(printed)]):
        if after is None:
            continue
        ours = read[start:index]
        theirs = printed[before + 1 : after] if after - before <= _LONGEST_CHANGE else []
        before, start = after, index + 1
        if not (ours and theirs) or any(token.partner is not None for token in theirs):
            continue
        if _squeezed(_text(ours)) != _squeezed(_text(theirs)):
            numbers = [[token.key for token in run if token.is_number] for run in (ours, theirs)]
            is_optional = any(token.is_optional for token in (*ours, *theirs))
            if is_optional or not all(numbers) or numbers[0] == numbers[1]:
                continue
            yield Difference(_text(theirs), _text(ours))
        for token in (*ours, *theirs):
            token.partner = _PAIRED_AS_A_RUN


def _changed_signs(read: Sequence[_Token], printed: Sequence[_Token]) -> Iterator[Difference]:
    """Numbers are matched without their signs, as "0 -150" may be the range "0-150"."""
    for ours in read:
        if ours.partner is None or ours.partner == _PAIRED_AS_A_RUN:
            continue
        pair = printed[ours.partner], ours
        if any(
            a.is_negative and not (b.is_negative or b.follows_dash) for a, b in (pair, pair[::-1])
        ):
            yield Difference(pair[0].text, ours.text)


def _leftovers(tokens: Sequence[_Token]) -> list[list[_Token]]:
    groups = groupby(tokens, lambda token: token.partner is None)
    return [list(run) for is_unmatched, run in groups if is_unmatched]


def _counts(run: Sequence[_Token]) -> bool:
    required = [token for token in run if not token.is_optional]
    words = [t for t in required if len(t.key) > 1 or unicodedata.category(t.text[0]) == "Lo"]
    return len(words) >= _LEAST_WORDS or any(token.is_number for token in required)


def _text(run: Sequence[_Token]) -> str:
    return " ".join(("".join(t.text + t.following for t in run[:-1]) + run[-1].text).split())
