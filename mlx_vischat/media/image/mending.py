"""Copies of picture files that Pillow would refuse or misread, with every pixel kept."""

import io
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import IO

import numpy as np
from PIL import Image

from mlx_vischat.errors import ImageError
from mlx_vischat.media.files import MediaFile, container_of

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_NEEDED_CHUNKS = (b"IHDR", b"PLTE", b"IDAT", b"IEND")
_SHOWN_CHUNKS = (*_NEEDED_CHUNKS, b"tRNS", b"eXIf")
# An application segment or a comment, or a table or frame header; not the scan.
_JPEG_SEGMENT = re.compile(rb"\xff+([\xc0-\xcf\xdb-\xfe])(..)", re.S)

PSD_SIGNATURE = b"8BPS"
_HEADER = struct.Struct(">4sH6xHIIHH")
_GREY, _RGB, _CMYK, _LAB = 1, 3, 4, 9
_COLOUR_CHANNELS = {_RGB: 3, _CMYK: 4, _LAB: 3}
_RAW, _PACKBITS = 0, 1


def mended_copies(file: MediaFile) -> Iterator[bytes]:
    """Copies of a PNG, JPEG, AVIF or HEIC. Each leaves out more metadata than the one before."""
    head = file.head()
    is_heif = head[4:8] == b"ftyp" and container_of(head) is None
    if not (is_heif or head.startswith((_PNG_SIGNATURE, b"\xff\xd8"))):
        return
    with file.open() as stream:
        data = stream.read()
    if data.startswith(_PNG_SIGNATURE):
        chunks = [(kind, chunk) for kind, chunk in png_chunks(data) if _is_kept(kind, chunk)]
        yield _PNG_SIGNATURE + b"".join(chunk for _, chunk in chunks)
        yield _PNG_SIGNATURE + b"".join(chunk for kind, chunk in chunks if kind in _SHOWN_CHUNKS)
    elif is_heif:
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


def plain_psd(file: IO[bytes], name: str, check_size: Callable[[int, int], None]) -> IO[bytes]:
    """A Photoshop file's merged picture: uncompressed, 8 bits deep, with only its colour channels.

    Pillow takes a saved selection for transparency, and misreads further or deeper channels.
    """
    _, version, stored, height, width, depth, mode = _HEADER.unpack(file.read(_HEADER.size))
    check_size(width, height)
    if version != 1:
        raise _unsupported(name, "in the large document format (PSB)")
    if depth not in (1, 8, 16):
        raise _unsupported(name, f"with {depth} bits a channel")
    palette, resources = _section(file), _section(file)
    layers = int.from_bytes(file.read(4))
    # A negative number of layers says that the first further channel is transparency.
    is_transparent = layers >= 6 and file.read(6)[4] >= 0x80 and mode in (_GREY, _RGB)
    file.seek(_HEADER.size + len(palette) + len(resources) + 4 + layers)
    colours = _COLOUR_CHANNELS.get(mode, 1)
    wanted = min(stored, colours + is_transparent)
    size = ((width * depth + 7) // 8, wanted * height)
    compression = int.from_bytes(file.read(2))
    if compression == _RAW:
        rows = Image.frombytes("L", size, file.read(size[0] * size[1]))
    elif compression == _PACKBITS:
        lengths = np.frombuffer(file.read(2 * stored * height), ">u2")[: size[1]]
        rows = Image.frombytes("L", size, file.read(int(lengths.sum())), "packbits", "L")
    else:
        raise _unsupported(name, "with a zipped merged picture")
    planes = np.asarray(rows).reshape(wanted, height, -1)[..., :: 2 if depth == 16 else 1]
    if wanted > colours:
        # Photoshop has already put the picture on white. This does it for writers that have not.
        planes = np.maximum(planes[:colours], 255 - planes[colours])
    header = _HEADER.pack(PSD_SIGNATURE, 1, len(planes), height, width, min(depth, 8), mode)
    return io.BytesIO(b"".join([header, palette, resources, bytes(6), planes.tobytes()]))


def _section(file: IO[bytes]) -> bytes:
    length = file.read(4)
    return length + file.read(int.from_bytes(length))


def _unsupported(name: str, kind: str) -> ImageError:
    return ImageError(f"{name}: a Photoshop file {kind} is not supported. Export it as PNG.")
