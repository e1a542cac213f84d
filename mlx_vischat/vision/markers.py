"""The tokens and text that surround the rows of a picture or a clip in a prompt."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

from mlx_vischat.text.message import Markup
from mlx_vischat.text.tokenizer.tokenizer import Tokenizer
from mlx_vischat.vision.soft_tokens import Part, SoftTokens, Timeline

Stamps = Callable[[Timeline], list[str]]
"""The text before each view, and then the text after the last."""

_SMALL_NUMBERS = (  # noqa: SIM905
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen"
).split()
_TENS = ("", "", "twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")


def qwen_stamps(timeline: Timeline) -> list[str]:
    return [*(f"<{time:.1f} seconds>" for time in timeline.times), ""]


def clock_stamps(timeline: Timeline) -> list[str]:
    first, *rest = (f"{_clock(time)} " for time in timeline.times)
    return [first, *(f" {stamp}" for stamp in rest), ""]


def _smolvlm_stamps(timeline: Timeline) -> list[str]:
    count, length = in_words(len(timeline.times)), timedelta(seconds=int(timeline.duration + 1e-6))
    opening = f"You are provided the following series of {count} frames from a {length} [H:MM:SS] video.\n"  # noqa: E501
    first, *rest = (f"\nFrame from {_clock(time)}:" for time in timeline.times)
    return [opening + first, *rest, "\n\n"]


def in_words(number: int) -> str:
    """British English, as SmolVLM2 was trained on: "one hundred and twenty-one"."""
    if number < 20:
        return _SMALL_NUMBERS[number]
    if number < 100:
        tens, rest = divmod(number, 10)
        return _TENS[tens] + (f"-{in_words(rest)}" if rest else "")
    size, name = (100, "hundred") if number < 1000 else (1000, "thousand")
    count, rest = divmod(number, size)
    joint = " and " if rest < 100 else ", "
    return f"{in_words(count)} {name}" + (joint + in_words(rest) if rest else "")


def _clock(seconds: float) -> str:
    return "{:02d}:{:02d}".format(*divmod(int(seconds), 60))


@dataclass(frozen=True)
class Brackets:
    """A token before the rows and one after, or "": the first pair that the vocabulary has."""

    spellings: tuple[tuple[str, str], ...]
    stamps: Stamps = clock_stamps

    def are_in(self, tokenizer: Tokenizer) -> bool:
        return any(_has_tokens(tokenizer, *pair) for pair in self.spellings)

    def around_view(self, tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
        known = (pair for pair in self.spellings if _has_tokens(tokenizer, *pair))
        before, after = next(known, self.spellings[0])
        return tokenizer.encode(before, special=True), tokenizer.encode(after, special=True)

    def inner(self, tokenizer: Tokenizer, picture: SoftTokens) -> list[Part]:
        return [picture]


class TileLabels:
    """Each tile after its row and column, a newline between rows, and the overview last."""

    stamps = staticmethod(_smolvlm_stamps)

    def are_in(self, tokenizer: Tokenizer) -> bool:
        return _has_tokens(tokenizer, "<fake_token_around_image>")

    def around_view(self, tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
        """The tokens around the overview, or around a clip's frame."""
        label = tokenizer.encode("<fake_token_around_image><global-img>", special=True)
        return label, tokenizer.encode("<fake_token_around_image>", special=True)

    def inner(self, tokenizer: Tokenizer, picture: SoftTokens) -> list[Part]:
        if picture.tile_grid is None:
            return [picture]
        *tiles, overview = picture.views
        parts: list[Part] = []
        for index, tile in enumerate(tiles):
            row, column = divmod(index, picture.tile_grid[0])
            label = f"<fake_token_around_image><row_{row + 1}_col_{column + 1}>"
            newline = _newlines(tokenizer, 1) if row and not column else []
            parts += [newline + tokenizer.encode(label, special=True), tile]
        before, after = self.around_view(tokenizer)
        return [*parts, _newlines(tokenizer, 2) + before, overview, after]


Markers = Brackets | TileLabels


def media_pieces(markers: Markers, tokenizer: Tokenizer, media: SoftTokens) -> list[Markup | Part]:
    """All that stands for a picture or a clip in a prompt: tokens, runs of rows, and stamps.

    Stamps stay text, to be tokenised together with whatever text is next to them.
    """
    before, after = markers.around_view(tokenizer)
    if media.timeline is None or not media.is_stamped:
        inner = markers.inner(tokenizer, media)
        return [*inner] if isinstance(markers, TileLabels) else [before, *inner, after]
    *stamps, closing = markers.stamps(media.timeline)
    pieces: list[Markup | Part] = []
    for stamp, view in zip(stamps, media.views, strict=True):
        pieces += [Markup(stamp), before, view, after]
    return [*pieces, Markup(closing)]


def _has_tokens(tokenizer: Tokenizer, *spellings: str) -> bool:
    return all(tokenizer.token_id(text) is not None for text in spellings if text)


def _newlines(tokenizer: Tokenizer, count: int) -> list[int]:
    """The one token for this many newlines, even where no merge leads to it."""
    spelled = (tokenizer.token_id(newline * count) for newline in ("\n", "Ċ"))
    known = [token for token in spelled if token is not None]
    return [min(known)] if known else tokenizer.encode("\n" * count)
