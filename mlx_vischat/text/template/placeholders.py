"""Keep users' text out of a template's sight, and put it back into the output afterwards.

The template gets a numbered placeholder for each text and picture, so all else that it writes is
its own markup. The whitespace at a text's ends gets a placeholder of characters that Python also
counts as whitespace, so `trim` removes it just when it would have removed the real thing.
"""

import re
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

from mlx_vischat.text.message import Fragment, Markup, MediaSlot, Plain

# Unicode keeps U+FDD0 to U+FDEF for a program's own use.
_TO_RESERVED = str.maketrans("0123456789abcdef", "".join(map(chr, range(0xFDE0, 0xFDF0))))
_TO_BLANK = str.maketrans("01", "\x1c\x1d")
_PLACEHOLDER = re.compile("(\ufdd0[\ufde0-\ufdef]+\ufdd1|\x1e[\x1c\x1d]+\x1f)")
# Templates look for these words in a tool's definition, and none of them can be markup.
_SCHEMA_WORDS = frozenset(
    {"function", "name", "description", "parameters", "type", "properties", "required", "items"}
    | {"enum", "nullable", "default", "title", "anyOf", "oneOf", "additionalProperties"}
    | {"string", "number", "integer", "boolean", "array", "object", "null"}
)


class Placeholders:
    """The placeholders of one rendering."""

    def __init__(self) -> None:
        self._hidden: dict[str, Plain | MediaSlot] = {}
        self._by_text: dict[str, str] = {}
        self._revealed: set[str] = set()

    def hide(self, content: Iterable[Any]) -> str:
        """One string that stands for a message's text and media."""
        hidden = []
        for is_text, run in groupby(content, lambda part: isinstance(part, str)):
            if is_text:
                hidden.append(self._hide_text("".join(run)))
            else:
                hidden += [self._add(m if isinstance(m, MediaSlot) else MediaSlot(m)) for m in run]
        return "".join(hidden)

    def split_at_pictures(self, text: str) -> tuple[list[dict[str, str]], list[str]]:
        """Hidden content as typed parts, and the placeholder of each picture among them."""
        parts, pictures = [], []
        for is_picture, run in groupby(_PLACEHOLDER.findall(text), self._is_picture):
            if is_picture:
                pictures += (found := list(run))
                parts += [{"type": "image"} for _ in found]
            else:
                parts.append({"type": "text", "text": "".join(run)})
        return parts, pictures

    def _is_picture(self, placeholder: str) -> bool:
        slot = self._hidden[placeholder]
        return isinstance(slot, MediaSlot) and getattr(slot.media, "is_picture", False)

    def hide_json(self, value: Any, keys_are_names: bool = False) -> Any:
        """A JSON value with its keys and strings hidden. Equal strings get equal placeholders.

        A property's name is hidden even if it is a schema's word, which Gemma 4's template skips.
        """
        if isinstance(value, str):
            return value if value in _SCHEMA_WORDS else self._hide_once(value)
        if isinstance(value, Mapping):
            hide_key = self._hide_once if keys_are_names else self.hide_json
            return {
                hide_key(key): self.hide_json(item, key == "properties" and not keys_are_names)
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self.hide_json(item) for item in value]
        return value

    def reveal(self, value: Any) -> Any:
        """A value with its real text back, for filters that sort or escape. Media are left out."""
        if isinstance(value, str):
            return _PLACEHOLDER.sub(self._text_of, value)
        if isinstance(value, Mapping):
            return {self.reveal(key): self.reveal(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.reveal(item) for item in value]
        return value

    def missing(self, texts: Iterable[str], output: str) -> list[list[Plain | MediaSlot]]:
        """For each of `texts`, the parts that `output` leaves out. Whitespace does not count."""
        shown = self._revealed.union(_PLACEHOLDER.findall(output))
        return [
            [self._hidden[s] for s in _PLACEHOLDER.findall(text) if s.strip() and s not in shown]
            for text in texts
        ]

    def size(self, text: str) -> int:
        """How many characters the placeholders in `text` stand for."""
        hidden = map(self._hidden.get, _PLACEHOLDER.findall(text))
        return sum(len(fragment.text) for fragment in hidden if isinstance(fragment, Plain))

    def restore(self, output: str) -> list[Fragment]:
        parts = (
            self._hidden.get(part) or Markup(part) for part in _PLACEHOLDER.split(output) if part
        )
        fragments: list[Fragment] = []
        for is_plain, group in groupby(parts, lambda part: isinstance(part, Plain)):
            run: list[Any] = list(group)
            fragments += [Plain("".join(part.text for part in run))] if is_plain else run
        return fragments

    def _text_of(self, match: re.Match[str]) -> str:
        fragment = self._hidden.get(match[0])
        if not isinstance(fragment, Plain):
            return ""
        self._revealed.add(match[0])
        return fragment.text

    def _hide_once(self, text: str) -> str:
        if text not in self._by_text:
            self._by_text[text] = self._hide_text(str(text))
        return self._by_text[text]

    def _hide_text(self, text: str) -> str:
        before = text[: len(text) - len(text.lstrip())]
        core = text.strip()
        after = text[len(before) + len(core) :]
        return "".join(self._add(Plain(part)) for part in (before, core, after) if part)

    def _add(self, fragment: Plain | MediaSlot) -> str:
        number = len(self._hidden)
        if isinstance(fragment, Plain) and fragment.text.isspace():
            placeholder = "\x1e" + f"{number:b}".translate(_TO_BLANK) + "\x1f"
        else:
            placeholder = "\ufdd0" + f"{number:x}".translate(_TO_RESERVED) + "\ufdd1"
        self._hidden[placeholder] = fragment
        return placeholder
