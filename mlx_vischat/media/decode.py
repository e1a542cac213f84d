"""Turn a file, bytes, a PIL image or an array into upright 8-bit sRGB pixels."""

import hashlib
import io
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from mlx_vischat.errors import ImageError
from mlx_vischat.media.colour import to_eight_bits, to_srgb
from mlx_vischat.media.formats import (
    IMAGE_EXTENSIONS,
    misread_kind,
    pillow_allowing,
    readable_formats,
)

__all__ = [
    "IMAGE_EXTENSIONS",
    "MAX_PIXELS",
    "ImageSource",
    "VisionImage",
    "load_image_rgb",
    "load_thumbnail",
]

MAX_PIXELS = 250_000_000
# Resizing costs memory in step with the longer side, however few the pixels.
MAX_SIDE = 262_144

_BAND_PIXELS = 1 << 21
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True, eq=False)
class VisionImage:
    """An upright sRGB picture. `pixels` is a read-only uint8 array [height, width, 3]."""

    pixels: np.ndarray

    def __post_init__(self) -> None:
        pixels = np.asarray(self.pixels)
        if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3 or not pixels.size:
            raise ImageError(
                f"VisionImage needs uint8 pixels [height, width, 3], not {pixels.dtype} "
                f"{list(pixels.shape)}. Use load_image_rgb() to convert them."
            )
        if pixels.flags.writeable or not (pixels.flags.owndata and pixels.flags.c_contiguous):
            pixels = pixels.copy()
            pixels.flags.writeable = False
        object.__setattr__(self, "pixels", pixels)

    def __repr__(self) -> str:
        return f"VisionImage({self.width}x{self.height})"

    @property
    def width(self) -> int:
        return self.pixels.shape[1]

    @property
    def height(self) -> int:
        return self.pixels.shape[0]

    @cached_property
    def digest(self) -> str:
        """A hash of the size and the pixels, for use as a cache key."""
        content = hashlib.sha256(f"{self.width}x{self.height}:".encode())
        content.update(self.pixels.data)
        return content.hexdigest()


ImageSource: TypeAlias = (
    str
    | os.PathLike[str]
    | bytes
    | bytearray
    | memoryview
    | IO[bytes]
    | Image.Image
    | np.ndarray
    | VisionImage
)


def load_image_rgb(source: ImageSource, *, max_pixels: int = MAX_PIXELS) -> VisionImage:
    """Decode a picture as a viewer shows it: upright, in sRGB, transparency on white.

    A picture of more than `max_pixels` is refused from its header. Safe on any thread.
    """
    if isinstance(source, VisionImage):
        _check_size(source.width, source.height, "The picture", max_pixels)
        return source
    if isinstance(source, str | os.PathLike):
        return _load_path(source, max_pixels)
    if isinstance(source, bytes | bytearray | memoryview):
        return _decode(io.BytesIO(source), "The picture data", max_pixels)
    if isinstance(source, Image.Image):
        return _decode(source, getattr(source, "filename", "") or "The PIL image", max_pixels)
    if isinstance(source, io.TextIOBase):
        raise ImageError("The picture's file is open as text. Open it with mode 'rb'.")
    if isinstance(source, np.ndarray) or not hasattr(source, "read"):
        return _decode(_image_from_array(source, max_pixels), "The array", max_pixels)
    name = getattr(source, "name", None)
    return _decode(source, name if isinstance(name, str) else "The picture data", max_pixels)


def load_thumbnail(path: str | os.PathLike[str], side: int) -> Image.Image:
    """A preview at most `side` pixels a side. A JPEG is decoded at reduced size."""
    thumbnail = Image.fromarray(_load_path(path, MAX_PIXELS, side).pixels)
    thumbnail.thumbnail((side, side))
    return thumbnail


def _load_path(path: str | os.PathLike[str], max_pixels: int, draft_side: int = 0) -> VisionImage:
    name = os.fspath(path)
    if name.startswith(("http://", "https://", "data:")):
        raise ImageError(f"{name[:80]}: this is an address. Save the picture and give its path.")
    try:
        with Path(os.path.expanduser(name)).open("rb") as file:  # noqa: PTH111 (never raises)
            return _decode(file, name, max_pixels, draft_side)
    except FileNotFoundError:
        raise ImageError(f"{name}: no such file. Check the picture's path.") from None
    except IsADirectoryError:
        raise ImageError(f"{name}: this is a folder. Name a picture inside it.") from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ImageError(
            f"{name[:300]}: cannot be opened ({cause}). Check the path and its permissions."
        ) from error


def _decode(
    source: IO[bytes] | Image.Image, name: str, max_pixels: int, draft_side: int = 0
) -> VisionImage:
    try:
        with pillow_allowing(max_pixels):
            if isinstance(source, Image.Image):
                image = source
            else:
                image = Image.open(source, formats=readable_formats())
            _check_size(image.width, image.height, name, max_pixels)
            if kind := misread_kind(image):
                raise ImageError(f"{name}: {kind} is not supported. Export it as JPEG or PNG.")
            if draft_side and image.format in ("JPEG", "MPO"):
                image.draft(None, (draft_side, draft_side))
            # Loading comes first: it turns a TIFF upright and drops its orientation tag.
            image = _loaded(image, name)
            turn = _turn_to_upright(image)
            image = to_srgb(image)
            if turn is not None:
                image = image.transpose(turn)
            return VisionImage(_frozen_pixels(image))
    except ImageError:
        raise
    except UnidentifiedImageError:
        raise ImageError(
            f"{name}: not a picture in a known format, or its header is damaged. "
            "Use JPEG, PNG, WebP, HEIC, AVIF, GIF, BMP or TIFF."
        ) from None
    except Image.DecompressionBombError:
        raise _too_large(name, "the picture", max_pixels) from None
    except MemoryError:
        raise ImageError(f"{name}: too little memory to decode it. Scale it down first.") from None
    except Exception as error:  # each decoder fails on damaged data with types of its own
        raise ImageError(
            f"{name}: the picture is cut off or damaged ({str(error).strip()}). "
            "Copy or export it again."
        ) from error


def _loaded(image: Image.Image, name: str) -> Image.Image:
    file = getattr(image, "fp", None)
    if file is None and getattr(image, "tile", None):
        raise ImageError(f"{name}: the PIL image is closed. Pass it inside its `with` block.")
    try:
        image.load()
    except OSError:
        if image.format != "JPEG" or file is None:
            raise
        # Some phones leave off the end marker, and libjpeg reads a word past the last pixel.
        # Adding the marker itself would make it fill a file that really is cut off with grey.
        file.seek(0)
        image = Image.open(io.BytesIO(file.read() + bytes(8)), formats=["JPEG"])
        image.load()
    return image


def _check_size(width: int, height: int, name: str, max_pixels: int) -> None:
    if width < 1 or height < 1:
        raise ImageError(f"{name}: {width}x{height} has no pixels. Give a picture of 1x1 or more.")
    if width * height > max_pixels:
        raise _too_large(name, f"{width}x{height}", max_pixels)
    if max(width, height) > MAX_SIDE:
        raise ImageError(
            f"{name}: {width}x{height} is over the limit of {MAX_SIDE:,} pixels a side. "
            "Crop it or scale it down first."
        )


def _too_large(name: str, size: str, max_pixels: int) -> ImageError:
    limit = f"{max_pixels / 1e6:g} megapixels"
    return ImageError(f"{name}: {size} is over the limit of {limit}. Scale it down first.")


def _turn_to_upright(image: Image.Image) -> Image.Transpose | None:
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # broken metadata must not cost the picture
        return None


def _frozen_pixels(image: Image.Image) -> np.ndarray:
    """Copy out in bands, as converting the whole image at once holds two more copies."""
    pixels = np.empty((image.height, image.width, 3), np.uint8)
    step = max(1, _BAND_PIXELS // image.width)
    for top in range(0, image.height, step):
        bottom = min(top + step, image.height)
        pixels[top:bottom] = np.asarray(image.crop((0, top, image.width, bottom)))
    pixels.flags.writeable = False
    return pixels


def _image_from_array(source: Any, max_pixels: int) -> Image.Image:
    try:
        values = np.asarray(source)
    except (TypeError, ValueError, RuntimeError):
        values = np.asarray(None)
    if values.dtype.kind not in "buif" or values.ndim == 0:
        raise ImageError(
            f"Cannot read a picture from this {type(source).__name__}. "
            "Give a path, bytes, a binary file, a PIL image or an array of numbers."
        )
    if values.ndim == 3 and values.shape[2] == 1:
        values = values[:, :, 0]
    if not (values.ndim == 2 or (values.ndim == 3 and 2 <= values.shape[2] <= 4)):
        raise ImageError(
            f"The array has shape {list(values.shape)}. A picture is [height, width] or "
            "[height, width, channels] with 1 to 4 channels: move the channels last."
        )
    _check_size(values.shape[1], values.shape[0], "The array", max_pixels)
    return Image.fromarray(to_eight_bits(values))
