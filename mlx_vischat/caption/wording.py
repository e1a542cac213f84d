"""What the model is asked, and what is put around its answer."""

import json
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from mlx_vischat.api.structured import Schema, json_schema_of
from mlx_vischat.caption.columns import (
    CATALOGUE_SCHEMA,
    DESCRIPTION,
    TEXT,
    Column,
    columns_of,
    unique_tags,
    without_tags,
)
from mlx_vischat.caption.embedded import capture_date
from mlx_vischat.errors import InvalidInputError
from mlx_vischat.text.constraints.grammar import check_schema
from mlx_vischat.text.files import read_text_file
from mlx_vischat.text.reply.tidy import cut_unfinished, plain_text, without_thinking
from mlx_vischat.walk import absolute
from mlx_vischat.weights.adapter import Adapter


class Preset(NamedTuple):
    prompt: str
    max_tokens: int


PRESETS = {
    "short": Preset("Describe this image in one short sentence.", 96),
    "detailed": Preset(
        "Describe this image in detail, in one paragraph: the subject, the setting, the colours "
        "and the light.",
        384,
    ),
    "alt": Preset("Write one sentence of alt text that says what this image shows.", 96),
    "tags": Preset("List the main things in this image as keywords, separated by commas.", 96),
    "transcription": Preset("Transcribe the text in this image exactly as it is written.", 4096),
    "catalogue": Preset(
        "Describe this image as JSON, with a title of a few words, a description of one "
        "sentence, and keywords for the main things in it.",
        384,
    ),
}
_OWN_PROMPT_MAX_TOKENS, _SCHEMA_MAX_TOKENS = 384, 1024
_SCHEMA_PROMPT = "Describe this image as JSON that fits this schema:\n"
_PLACEHOLDER = re.compile(r"\{(name|folder|caption|date)\}")


@dataclass(frozen=True, eq=False)
class Subject:
    """A picture, clip or document to caption, with the caption that it has so far.

    `source` is what to read, if that is not the file at `path`.
    """

    path: Path
    caption: str = ""
    source: Any = None

    @cached_property
    def date(self) -> str:
        return capture_date(self.path if self.source is None else self.source)

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def folder(self) -> str:
        return absolute(self.path).parent.name if self.path.name else ""


@dataclass(frozen=True)
class Wording:
    """What the model is asked, and what is put around its answer.

    `prompt` replaces the preset's, and the model continues `opening`. In any of the texts,
    `{name}`, `{folder}`, `{caption}` and `{date}` stand for the picture's file name, its folder's
    name, its existing caption and its capture date. `schema`, a Pydantic class or a JSON Schema
    dict, gives a column for each property. Raises InvalidInputError for an unknown preset, an empty
    prompt, or a schema that can't be enforced.
    """

    preset: str = "short"
    prompt: str | None = None
    system: str = ""
    opening: str = ""
    prefix: str = ""
    suffix: str = ""
    schema: Schema | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        if self.preset not in PRESETS:
            raise InvalidInputError(f"--preset {self.preset}: choose from {', '.join(PRESETS)}.")
        if self.prompt is not None and not self.prompt.strip():
            raise InvalidInputError("The prompt is empty. Write one, or use a --preset.")
        if self.schema is not None:
            object.__setattr__(self, "schema", dict(json_schema_of(self.schema)))
            check_schema(self.schema)
            columns_of(json_schema_of(self.schema))
            if self.preset != "short" or self.prefix or self.suffix:
                raise InvalidInputError(
                    "--schema decides the whole answer. Leave out --preset, --prefix and --suffix."
                )
        if self.json_schema is not None and self.opening:
            raise InvalidInputError("An answer in columns has no --opening. Leave it out.")

    @property
    def json_schema(self) -> Mapping[str, Any] | None:
        """The JSON Schema that a reply must fit, or None if it is free text."""
        if self.schema is not None:
            return json_schema_of(self.schema)
        return CATALOGUE_SCHEMA if self.preset == "catalogue" else None

    @property
    def columns(self) -> list[Column]:
        """The parts of a caption that a table keeps apart."""
        return [TEXT] if self.json_schema is None else columns_of(self.json_schema)

    @property
    def main_column(self) -> Column:
        """The part of a caption that a text file holds."""
        return DESCRIPTION if self.preset == "catalogue" else TEXT

    @property
    def max_tokens(self) -> int:
        """The longest reply, unless the sampling parameters set one."""
        if self.schema is not None:
            return _SCHEMA_MAX_TOKENS
        own = _OWN_PROMPT_MAX_TOKENS if self.prompt else 0
        return max(own, PRESETS[self.preset].max_tokens)

    @property
    def verbatim(self) -> bool:
        """Whether the reply copies text, with its own lines and repeats."""
        return self.preset == "transcription"

    @property
    def uses_caption(self) -> bool:
        """Whether one of the texts has `{caption}` in it."""
        texts = (self.prompt or "", self.system, self.opening, self.prefix, self.suffix)
        return any("{caption}" in text for text in texts)

    def prompt_for(self, subject: Subject) -> str:
        """Return the question about this picture."""
        if self.schema is not None and self.prompt is None:
            return _SCHEMA_PROMPT + json.dumps(self.schema, ensure_ascii=False)
        return fill(self.prompt or PRESETS[self.preset].prompt, subject)

    def opening_for(self, subject: Subject) -> str:
        """Return the first words of the reply about this picture."""
        # Tokens begin with their space, so a trailing one would derail the model.
        return fill(self.opening, subject).rstrip(" ")

    def tidied(self, reply: str, subject: Subject, *, unfinished: bool) -> str:
        """Return the opening and the reply, without thoughts, repeated tags or a broken end."""
        opening = self.opening_for(subject)
        text = plain_text(opening + without_thinking(reply)).lstrip()
        if unfinished and self.preset == "tags":
            text = re.sub(r"[,\n][^,\n]*\Z", "", text.rstrip())  # the last tag may be half a word
        elif unfinished:
            text = cut_unfinished(text, keep=len(opening.strip()), verbatim=self.verbatim)
        text = text.rstrip()
        if text == opening.strip():
            return ""
        if self.preset == "tags":
            return unique_tags(text)
        if self.prompt is None and not self.verbatim:
            return " ".join(text.split())  # trainers read one line as one caption
        return text

    def framed(self, text: str, subject: Subject, *, once: bool = False) -> str:
        """Return the text between the prefix and the suffix. `once` skips those already there."""
        prefix, suffix = fill(self.prefix, subject), fill(self.suffix, subject)
        if once and _starts_with(text, prefix.strip()):
            prefix = ""
        if once and _starts_with(text[::-1], suffix.strip()[::-1]):
            suffix = ""
        if self.preset == "tags":
            text = without_tags(text, f"{prefix},{suffix}")
        if prefix and not prefix[-1].isspace():
            prefix += " "
        if suffix and not re.match(r"[\s,.;:!?]", suffix):
            suffix = " " + suffix
        return (prefix + text + suffix).strip()


def trained_wording(adapters: Sequence[Adapter]) -> Wording:
    """What the last adapter from `vischat tune` was asked in training, or else the default."""
    for adapter in reversed(adapters):
        if adapter.scale and (preset := adapter.note("preset")):
            return Wording(preset, adapter.note("prompt") or None, adapter.note("system"))
    return Wording()


def read_prompt_file(path: str | os.PathLike[str]) -> str:
    """The file's lines, without blank ones and the invisible differences that editors add."""
    text = unicodedata.normalize("NFC", read_text_file(path)).replace("\xa0", " ")
    lines = [line.rstrip() for line in text.split("\n")]
    prompt = "\n".join(filter(None, lines)).strip()
    if not prompt:
        raise InvalidInputError(f"{path}: the prompt file is empty. Write the prompt in it.")
    return prompt


def fill(template: str, subject: Subject) -> str:
    """The template with the picture's values in place of its placeholders."""
    return plain_text(_PLACEHOLDER.sub(lambda match: getattr(subject, match[1]), template))


def _starts_with(text: str, words: str) -> bool:
    """Whole words only: "sksdog" does not start with "sks"."""
    rest = text.removeprefix(words)
    return rest != text and not (words[-1].isalnum() and rest[:1].isalnum())
