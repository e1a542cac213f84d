"""How vocabularies spell spaces and bytes."""

SPACE_MARK = "▁"


def raw_bytes(spelling: str) -> bytes:
    return spelling.encode("utf-8", "surrogateescape")


def unmark_spaces(spelling: str) -> bytes:
    return raw_bytes(spelling.replace(SPACE_MARK, " "))


def byte_spelling(byte: int) -> str:
    return f"<0x{byte:02X}>"
