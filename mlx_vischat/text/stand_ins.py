"""Keep users' text out of a template's sight, and put it back into the output afterwards.

The template gets a numbered stand-in for each text and picture, so all else that it writes is its
own markup. The whitespace at a text's ends gets a stand-in made of characters that Python also
counts as whitespace, so `trim` removes it just when it would have removed the real thing.
"""

import re
from collections.abc import Iterable

from mlx_vischat.text.fragments import Fragment, Markup, MediaSlot, Plain

_TO_BLANK = str.maketrans("01", "\x1c\x1d")
_STAND_IN = re.compile("(\ufdd0[01]+\ufdd1|\x1e[\x1c\x1d]+\x1f)")


class StandIns:
    def __init__(self) -> None:
        self._hidden: dict[str, Plain | MediaSlot] = {}

    def hide(self, content: Iterable[object]) -> str:
        """One string that stands for a message's content."""
        return "".join(
            self._hide_text(part) if isinstance(part, str) else self._hide_media(part)
            for part in content
        )

    def missing(self, hidden: str, output: str) -> list[Plain | MediaSlot]:
        """What `hidden` stands for and `output` lacks, whitespace aside."""
        return [
            self._hidden[stand_in]
            for stand_in in _STAND_IN.findall(hidden)
            if not stand_in.isspace() and stand_in not in output
        ]

    def restore(self, output: str) -> list[Fragment]:
        fragments: list[Fragment] = []
        for part in filter(None, _STAND_IN.split(output)):
            fragment = self._hidden.get(part) or Markup(part)
            if isinstance(fragment, Plain) and fragments and isinstance(fragments[-1], Plain):
                fragments[-1] = Plain(fragments[-1].text + fragment.text)
            else:
                fragments.append(fragment)
        return fragments

    def _hide_media(self, media: object) -> str:
        return self._add(media if isinstance(media, MediaSlot) else MediaSlot(media))

    def _hide_text(self, text: str) -> str:
        before = text[: len(text) - len(text.lstrip())]
        core = text.strip()
        after = text[len(before) + len(core) :]
        return "".join(self._add(Plain(part)) for part in (before, core, after) if part)

    def _add(self, fragment: Plain | MediaSlot) -> str:
        number = f"{len(self._hidden):b}"
        if isinstance(fragment, Plain) and fragment.text.isspace():
            stand_in = f"\x1e{number.translate(_TO_BLANK)}\x1f"
        else:
            stand_in = f"\ufdd0{number}\ufdd1"
        self._hidden[stand_in] = fragment
        return stand_in
