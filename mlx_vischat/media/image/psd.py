"""The merged picture of a Photoshop file, in the plain form that Pillow reads correctly.

Pillow takes a saved selection for transparency, loses its place in a compressed file that has
further channels, and reads only 8 bits a sample.
"""

import io
import struct
from collections.abc import Callable
from typing import IO

import numpy as np
from PIL import Image

from mlx_vischat.errors import ImageError

PSD_SIGNATURE = b"8BPS"

_HEADER = struct.Struct(">4sH6xHIIHH")
_GREY, _RGB, _CMYK, _LAB = 1, 3, 4, 9
_COLOUR_CHANNELS = {_RGB: 3, _CMYK: 4, _LAB: 3}
_RAW, _PACKBITS = 0, 1


def plain_psd(file: IO[bytes], name: str, check_size: Callable[[int, int], None]) -> IO[bytes]:
    """An uncompressed 8-bit copy with only the colour channels, and no layers."""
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
