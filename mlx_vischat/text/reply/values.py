"""Convert the dates and numbers that a model copied as text into the form that JSON Schema has."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import date
from decimal import Decimal
from typing import Any, NamedTuple

from mlx_vischat.errors import UnreadableValueError
from mlx_vischat.text.reply.stream import Delta, ReplyStream
from mlx_vischat.text.tokenizer.tokenizer import Tokenizer

JsonPath = tuple[str | None, ...]
"""The keys that lead to a value, with None for each array on the way."""

DATE_ORDERS = ("DMY", "MDY", "YMD")
_DIGITS = "[0-9]{1,20}"
_GROUPED = (
    rf"(,[0-9]{{2,3}}){{0,5}},[0-9]{{3}}(\.{_DIGITS})?",  # 1,234.56 and 1,23,456
    rf"(\.[0-9]{{3}}){{1,6}}(,{_DIGITS})?",  # 1.234,56
    rf"([ '][0-9]{{3}}){{1,6}}([.,]{_DIGITS})?",  # 1 234,56 and 1'234.56
)
NUMBER_PATTERN = (
    f"[$€£¥]?([0-9]{{1,3}}({'|'.join(_GROUPED)})|{_DIGITS}([.,]{_DIGITS})?([eE][+-]?[0-9]{{1,2}})?)"
)
_NAMED_MONTH = re.compile(r"\d[ ./-]*[^\W\d]{3,}[ .,/-]*\d")


class CopiedValue(NamedTuple):
    kind: str
    """"number", or the format of a date or a time."""
    date_orders: tuple[str, ...] = ()
    bound: str = ""
    """"minimum" or "exclusiveMinimum", if a number has 0 as one."""
    nullable: bool = False


class ValueReader:
    """Passes a JSON reply on as it comes, but holds each copied value back until it is whole."""

    def __init__(self, copies: Mapping[JsonPath, CopiedValue]) -> None:
        self._copies = copies
        self._path: list[str | None] = []
        self._expects_key = False
        self._string = ""
        """The string that is open, from its first quote."""
        self._is_escaped = False

    def feed(self, text: str, final: bool) -> str:
        """Raises UnreadableValueError for a value that has no reading, or several."""
        out = "".join(map(self._read, text))
        return out + self._string if final and self._copied() else out

    def _copied(self) -> CopiedValue | None:
        return None if self._expects_key else self._copies.get(tuple(self._path))

    def _read(self, character: str) -> str:
        if not self._string and character != '"':
            self._follow(character)
            return character
        is_end = character == '"' and self._string and not self._is_escaped
        self._is_escaped = character == "\\" and not self._is_escaped
        copied = self._copied()
        # Of any other string, the opening quote is enough to show that it is open.
        self._string = self._string + character if copied or self._expects_key else '"'
        if is_end:
            literal, self._string = self._string, ""
            if self._expects_key:
                self._path[-1] = json.loads(literal)
            elif copied:
                name = ".".join(filter(None, self._path)) or "The answer"
                return _as_json(name, json.loads(literal).strip(), copied)
        return "" if copied else character

    def _follow(self, mark: str) -> None:
        if mark in "{[":
            self._path.append("" if mark == "{" else None)
        elif mark in "}]" and self._path:
            self._path.pop()
        if mark in "{[,:}]":
            self._expects_key = mark in "{," and self._path[-1:] not in ([None], [])


class ConvertingStream(ReplyStream):
    """A ReplyStream whose answer goes through a ValueReader."""

    def __init__(
        self, copies: Mapping[JsonPath, CopiedValue], tokenizer: Tokenizer, **options: Any
    ) -> None:
        super().__init__(tokenizer, **options)
        self._values = ValueReader(copies)

    def push(self, token: int) -> Delta:
        delta = super().push(token)
        return replace(delta, text=self._values.feed(delta.text, final=False))

    def finish(self) -> Delta:
        delta = super().finish()
        return replace(delta, text=self._values.feed(delta.text, final=True))


def _as_json(name: str, text: str, value: CopiedValue) -> str:
    if value.kind == "number":
        number = _number(text)
        if value.bound == "exclusiveMinimum" and not number:
            raise UnreadableValueError(f"{name} is {text!r}, and must be above 0. Allow 0 too.")
        return str(number)
    if value.nullable and not any(map(str.isdigit, text)):
        return "null"
    readings = _readings(text, value)
    if len(readings) > 1:
        raise UnreadableValueError(
            f"{name} is {text!r}, which can be read as {' or '.join(readings)}. Give the field an "
            f'"x-date-order" ({", ".join(DATE_ORDERS)}), or make it a plain string.',
            readings,
        )
    if not readings:
        raise UnreadableValueError(
            f"{name} is {text!r}, which is not a whole {value.kind}. "
            "Make the field a plain string to get the text as it is."
        )
    return json.dumps(readings[0])


def _number(text: str) -> Decimal:
    """The last separator is the decimal mark, unless it repeats or is the comma of 1,234."""
    text = re.sub("[$€£¥]", "", text)
    marks = re.findall("[.,]", text)
    only_groups = marks[-1:] == marks[-2:-1] or re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text)
    whole, _, fraction = (text, "", "") if only_groups else text.rpartition(marks[-1])
    return Decimal(re.sub("[., ']", "", whole) + (f".{fraction}" if fraction else ""))


def _readings(text: str, value: CopiedValue) -> list[str]:
    """Each distinct value that the text can mean, in ISO 8601. No missing part is filled in."""
    if value.kind == "date":
        with suppress(ValueError):
            return [date.fromisoformat(text).isoformat()]
    from dateparser.date import DateDataParser  # slow to import

    readings = set()
    # Before a month's name, two digits are the day.
    for order in value.date_orders[: 2 if _NAMED_MONTH.search(text) else None]:
        settings = {
            "PARSERS": ["absolute-time"],
            "DATE_ORDER": order,
            "PREFER_LOCALE_DATE_ORDER": False,
            "STRICT_PARSING": value.kind != "time",
            "RETURN_TIME_AS_PERIOD": True,
        }
        found = DateDataParser(settings=settings).get_date_data(text)
        if (moment := found.date_obj) and (value.kind == "date" or found.period == "time"):
            parts = {"date": moment.date(), "time": moment.timetz()}
            readings.add(parts.get(value.kind, moment).isoformat())
    return sorted(readings)
