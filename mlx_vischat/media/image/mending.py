"""Copies of a damaged PNG, JPEG, AVIF or HEIC without the damage, where that spares every pixel."""

import re
import struct
import zlib
from collections.abc import Iterator

from mlx_vischat.media.files import container_of

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_NEEDED_CHUNKS = (b"IHDR", b"PLTE", b"IDAT", b"IEND")
_SHOWN_CHUNKS = (*_NEEDED_CHUNKS, b"tRNS", b"eXIf")
# An application segment or a comment, or a table or frame header; not the scan.
_JPEG_SEGMENT = re.compile(rb"\xff+([\xc0-\xcf\xdb-\xfe])(..)", re.S)


def can_mend(head: bytes) -> bool:
    return head.startswith((_PNG_SIGNATURE, b"\xff\xd8")) or _is_heif(head)


def mended_copies(data: bytes) -> Iterator[bytes]:
    """Each leaves out more metadata than the one before."""
    if data.startswith(_PNG_SIGNATURE):
        chunks = [(kind, chunk) for kind, chunk in png_chunks(data) if _is_kept(kind, chunk)]
        yield _PNG_SIGNATURE + b"".join(chunk for _, chunk in chunks)
        yield _PNG_SIGNATURE + b"".join(chunk for kind, chunk in chunks if kind in _SHOWN_CHUNKS)
    elif _is_heif(data):
        # Decoders pass over an item whose type they do not know.
        yield re.sub(rb"(infe.{8,10})Exif", rb"\1skip", data, flags=re.S)
    else:
        # Some phones leave off the end marker, and libjpeg reads a word past the last pixel.
        # Adding the marker itself would make it fill a file that really is cut off with grey.
        data += bytes(8)
        yield data
        yield _jpeg_without_metadata(data, keep=(b"Exif", b"Adobe"))
        yield _jpeg_without_metadata(data, keep=())


def png_chunks(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each chunk's type, and the whole chunk with its length and checksum."""
    start = len(_PNG_SIGNATURE)
    while start + 12 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, start)
        yield kind, data[start : start + length + 12]
        if kind == b"IEND":
            return
        start += length + 12


def _is_heif(head: bytes) -> bool:
    return head[4:8] == b"ftyp" and container_of(head) is None


def _is_kept(kind: bytes, chunk: bytes) -> bool:
    return kind in _NEEDED_CHUNKS or zlib.crc32(chunk[4:-4]).to_bytes(4) == chunk[-4:]


def _jpeg_without_metadata(data: bytes, keep: tuple[bytes, ...]) -> bytes:
    kept, start = [data[:2]], 2
    while segment := _JPEG_SEGMENT.match(data, start):
        end = segment.start(2) + max(2, int.from_bytes(segment[2]))
        if segment[1] < b"\xe0" or data.startswith(keep, segment.end()):
            kept.append(data[start:end])
        start = end
    return b"".join([*kept, data[start:]])
