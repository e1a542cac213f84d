"""CSV cells that a spreadsheet shows as text. The page's csv.js follows the same rule."""

import re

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
