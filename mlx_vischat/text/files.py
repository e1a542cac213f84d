"""Read text files as editors, shells and spreadsheets really save them."""

import os
import re
from math import inf
from pathlib import Path

from charset_normalizer import from_bytes

from mlx_vischat.errors import InvalidInputError

# The first that fits counts, as the library's own ranking takes "a → b" in UTF-8 for Windows-1252.
_ENCODINGS = ["utf_16", "utf_8", "cp1252"]
# Nearly any bytes are valid Windows-1252, so such text must also look like a language.
_MOST_CHAOS = 0.5


def read_text_file(path: str | os.PathLike[str]) -> str:
    """The file's text, decoded as `decode_text` does."""
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise InvalidInputError(
            f"{path}: cannot be read ({error.strerror}). Check the path and its permissions."
        ) from error
    return decode_text(data, str(path))


def decode_text(data: bytes, name: str, *, keep_line_ends: bool = False) -> str:
    """Decode UTF-8, UTF-16 with its byte order mark, or Windows-1252. Lines end in \\n by default.

    Raises InvalidInputError, which gives `name`, for anything else.
    """
    matches = from_bytes(data, cp_isolation=_ENCODINGS, threshold=inf, preemptive_behaviour=False)
    match = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    text = str(match).rstrip("\0")  # C programs and power cuts leave zeros at the end.
    if match is None or "\0" in text or (match.encoding == "cp1252" and match.chaos > _MOST_CHAOS):
        raise InvalidInputError(
            f"{name}: not UTF-8, UTF-16 or Windows-1252 text. Save it as UTF-8 text."
        )
    if match.encoding == "cp1252" and (lines := _utf8_lines(data)):
        raise InvalidInputError(
            f"{name}, line {lines[0]}: this line is UTF-8 and others are not, so some accents "
            "would be garbled. Retype those that look wrong, and save the file as UTF-8."
        )
    # Files joined with `cat` carry a mark at the start of each part.
    text = re.sub("(?<![^\r\n])\ufeff+", "", text)
    return text if keep_line_ends else re.sub("\r\r\n|\r\n?", "\n", text)


def _utf8_lines(data: bytes) -> list[int]:
    """The numbers of the lines that are UTF-8 beyond ASCII, or have a Latin letter in it."""
    return [
        number
        for number, line in enumerate(data.splitlines(), 1)
        if re.search(rb"\xc3[\x80-\xbf]", line)
        or (not line.isascii() and line.decode(errors="ignore").encode() == line)
    ]


# What a spreadsheet would run as a formula, or read as a number, a date or a truth value. Such a
# text gets an apostrophe even if it already starts with some, so that it can be read back exactly.
_NOT_TEXT = re.compile(
    r"'*(?:\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]|(?:[\d\s.,:/%$()-]+(?:e\+?\d+)?|true|false)\Z)",
    re.IGNORECASE,
)


def guard_cell(text: str) -> str:
    """The text, after an apostrophe if a spreadsheet would run or convert it."""
    return "'" + text if _NOT_TEXT.match(text) else text


def unguard_cell(cell: str) -> str:
    """The text that `guard_cell` was given."""
    return cell[1:] if cell.startswith("'") and _NOT_TEXT.match(cell) else cell
