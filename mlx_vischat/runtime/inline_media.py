"""Media as requests carry them: base64 or a data URL, never a path or another URL."""

from __future__ import annotations

import base64
import re
import reprlib

from mlx_vischat.errors import ImageError, InvalidInputError

_DATA_URL = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
_OTHER_URL = re.compile(r"\s*[a-z][a-z0-9+.-]{0,30}:", re.IGNORECASE)
_STANDARD_ALPHABET = str.maketrans("-_", "+/", " \t\r\n")
_WAY_OUT = "Send the file's bytes as base64, or as a data:image/...;base64, URL"


def decode_inline(text: object, name: str) -> bytes:
    """The bytes of base64 that may be wrapped in lines, URL-safe, unpadded or in a data URL."""
    if not isinstance(text, str):
        raise InvalidInputError(f"{name} is {reprlib.repr(text)}. {_WAY_OUT}.")
    if prefix := _DATA_URL.match(text):
        text = text[prefix.end() :]
    elif _OTHER_URL.match(text):
        raise ImageError(f"{name}: a URL is never fetched, and this is no base64. {_WAY_OUT}.")
    digits = text.translate(_STANDARD_ALPHABET).rstrip("=")
    try:
        data = base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
    except ValueError:
        raise ImageError(f"{name}: not valid base64. {_WAY_OUT}.") from None
    if not data:
        raise ImageError(f"{name}: the picture is empty. {_WAY_OUT}.")
    return data
