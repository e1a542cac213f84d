"""Half a row at the end of a JSONL file, from a program that was killed while it appended."""

import codecs
import hashlib
import json
import logging
import re
from pathlib import Path

from mlx_vischat.caption.files import rewriting

_ROW_START = re.compile(r'\s*\{\s*(?:"|\Z)')


def split_fragment(data: bytes) -> tuple[bytes, bytes]:
    """The whole lines, and the half row if there is one. The cut may lie inside a character."""
    encoding, errors = _codec_of(data)
    try:
        text = codecs.getincrementaldecoder(encoding)(errors).decode(data)
    except UnicodeError:  # reading the rows reports it
        return data, b""
    start = max(map(text.rfind, "\r\n")) + 1
    last = text[start:].removeprefix("\ufeff")
    if not _ROW_START.match(last) or _is_json(last):
        return data, b""
    end = len(text[:start].encode(encoding, errors))
    return data[:end], data[end:]


def keep_fragment(fragment: bytes, table: Path) -> None:
    # Named by content, so that no fragment replaces another and a rerun makes no second copy.
    path = table.with_name(f"{table.name}.{hashlib.sha256(fragment).hexdigest()[:8]}.fragment")
    with rewriting(path) as file:
        file.write(fragment)
    logging.getLogger(__name__).warning(
        "%s: its last line is not a whole row, and is kept in %s.", table, path
    )


def _codec_of(data: bytes) -> tuple[str, str]:
    """JSONL starts with a mark or an ASCII character. Each handler gives back the same bytes."""
    if data.startswith(codecs.BOM_UTF16_LE) or data[1:2] == b"\0":
        return "utf-16-le", "surrogatepass"
    if data.startswith((codecs.BOM_UTF16_BE, b"\0")):
        return "utf-16-be", "surrogatepass"
    return "utf-8", "surrogateescape"


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True
