"""Turn a file, bytes, a PIL image or an array into upright 8-bit sRGB pixels."""

import hashlib
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import IO, Any, TypeAlias

import numpy as np
from PIL import Image, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

from mlx_vischat.errors import ImageError
from mlx_vischat.media.files import FileSource, MediaFile, container_of, is_file_source, is_pdf
from mlx_vischat.media.image.colour import note_skipped_tags, to_eight_bits, to_srgb
from mlx_vischat.media.image.formats import (
    check_tiff,
    count_frames,
    pillow_allowing,
    pixel_aspect,
    readable_formats,
    turn_to_upright,
)
from mlx_vischat.media.image.mending import PSD_SIGNATURE, mended_copies, plain_psd

MAX_PIXELS = 250_000_000
# Resizing takes memory in proportion to the longer side, however few the pixels.
MAX_SIDE = 262_144

_TOO_LARGE = "is over the limit of {:g} megapixels. Scale it down first."
_BAND_PIXELS = 1 << 21
_PREVIEW_SIDE, _PREVIEW_FRAME_MS = 512, 500


@dataclass(frozen=True, eq=False)
class VisionImage:
    """A decoded picture, upright and in sRGB, as `load_image_rgb` gives it.

    `pixels` is a read-only uint8 array [height, width, 3]; any other array raises ImageError.
    """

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

    def _repr_png_(self) -> bytes:
        return preview_png([self])

    @property
    def width(self) -> int:
        """In pixels."""
        return self.pixels.shape[1]

    @property
    def height(self) -> int:
        """In pixels."""
        return self.pixels.shape[0]

    def thumbnail(self, side: int) -> Image.Image:
        """A PIL image of at most `side` pixels a side."""
        image = Image.fromarray(self.pixels)
        image.thumbnail((side, side))
        return image

    @cached_property
    def digest(self) -> str:
        """A hash of the size and the pixels, for use as a cache key."""
        content = hashlib.sha256(f"{self.width}x{self.height}:".encode())
        content.update(self.pixels.data)
        return content.hexdigest()


ImageSource: TypeAlias = FileSource | MediaFile | Image.Image | np.ndarray | VisionImage


def load_image_rgb(source: ImageSource, *, max_pixels: int = MAX_PIXELS) -> VisionImage:
    """Decode a picture as a viewer shows it: upright, in sRGB, transparency on white.

    `source` is a path, bytes, a binary file, a PIL image or an array. Of several pages or frames
    the first is taken, and a warning is logged. Raises ImageError if the picture is missing,
    damaged, or larger than `max_pixels`, which its header tells. Safe on any thread.
    """
    if isinstance(source, VisionImage):
        check_size(source.width, source.height, "The picture", max_pixels)
        return source
    if is_file_source(source):
        return decode_picture(MediaFile.of(source), max_pixels)
    if not isinstance(source, Image.Image):
        source = _image_from_array(source, max_pixels)
    name = getattr(source, "filename", "") or "The PIL image"
    with _decoding(name, max_pixels):
        if getattr(source, "fp", None) is None and getattr(source, "tile", None):
            raise ImageError(f"{name}: the PIL image is closed. Pass it inside its `with` block.")
        _check_header(source, name, max_pixels)
        return as_shown(source)


def preview_png(frames: Sequence[VisionImage]) -> bytes:
    """What a notebook shows: a small PNG, animated if there are several frames."""
    first, *others = (frame.thumbnail(_PREVIEW_SIDE) for frame in frames)
    others, file = [other.resize(first.size) for other in others], io.BytesIO()
    first.save(file, "PNG", append_images=others, duration=_PREVIEW_FRAME_MS)
    return file.getvalue()


@contextmanager
def open_picture(
    file: MediaFile, max_pixels: int = MAX_PIXELS, frame: int = 0
) -> Iterator[Image.Image]:
    """The file in Pillow, not yet decoded. A failure inside the block becomes an ImageError."""
    name = file.name
    with file.open() as stream, _decoding(name, max_pixels):
        content: IO[bytes] = stream
        if file.head(4) == PSD_SIGNATURE:
            content = plain_psd(stream, name, lambda w, h: check_size(w, h, name, max_pixels))
        try:
            image = _read_header(content, file)
        except UnidentifiedImageError:
            check_tiff(stream, name, opens=False)
            raise ImageError(f"{name}: {_why_unread(file.head())}") from None
        if frame:
            image.seek(frame)
        _check_header(image, name, max_pixels)
        yield image


def as_shown(image: Image.Image) -> VisionImage:
    """Decode the image's current frame, and apply what its metadata says."""
    aspect = pixel_aspect(image)
    # Loading comes next: it turns a TIFF upright and drops its orientation tag.
    image.load()
    turn = turn_to_upright(image)
    image = to_srgb(image)
    if aspect != 1:
        image = image.resize(with_square_pixels(image.size, aspect), Image.Resampling.BICUBIC)
    if turn is not None:
        image = image.transpose(turn)
    return VisionImage(_frozen_pixels(image))


def _read_header(content: IO[bytes], file: MediaFile) -> Image.Image:
    try:
        return Image.open(content, formats=readable_formats())
    except Image.DecompressionBombError:
        raise
    except Exception:
        for data in mended_copies(file):
            with suppress(Exception):
                return Image.open(io.BytesIO(data), formats=readable_formats())
        raise


def decode_picture(
    file: MediaFile, max_pixels: int = MAX_PIXELS, draft_side: int = 0
) -> VisionImage:
    """With `draft_side`, a JPEG is decoded at a reduced size that is no smaller than that."""
    try:
        return _first_frame(file, max_pixels, draft_side)
    except ImageError:  # Damage after the header shows only once the pixels are read.
        for data in mended_copies(file):
            with suppress(ImageError):
                return _first_frame(replace(file, content=data), max_pixels, draft_side)
        raise


def _first_frame(file: MediaFile, max_pixels: int, draft_side: int) -> VisionImage:
    with open_picture(file, max_pixels) as image:
        if draft_side and image.format in ("JPEG", "MPO"):
            image.draft(None, (draft_side, draft_side))
        picture = as_shown(image)
        unit = "pages" if image.format in ("TIFF", "HEIF") else "frames"
        try:
            if not draft_side and (count := count_frames(image, file.name)) > 1:
                file.warn(f"only the first of its {count} {unit} is used.")
        except Exception:  # Damage further on must not cost the first frame.
            file.warn(f"only the first of its {unit} can be read.")
        return picture


@contextmanager
def _decoding(name: str, max_pixels: int) -> Iterator[None]:
    try:
        with pillow_allowing(max_pixels):
            yield
    except ImageError:
        raise
    except Image.DecompressionBombError:
        raise ImageError(f"{name}: the picture {_TOO_LARGE.format(max_pixels / 1e6)}") from None
    except MemoryError:
        raise ImageError(f"{name}: too little memory to decode it. Scale it down first.") from None
    except Exception as error:  # each decoder fails on damaged data with types of its own
        raise ImageError(
            f"{name}: the picture is cut off or damaged ({str(error).strip()}). "
            "Copy or export it again."
        ) from error


def _why_unread(head: bytes) -> str:
    if container_of(head):
        return (
            "this is a clip or a recording, not a picture. Open it with load_video or load_audio."
        )
    if is_pdf(head):
        return "this is a PDF, not a picture. Take its pages with load_pages or `vischat ask`."
    return (
        "not a picture in a known format, or its header is damaged. "
        "Use JPEG, PNG, WebP, HEIC, AVIF, GIF, BMP or TIFF."
    )


def _check_header(image: Image.Image, name: str, max_pixels: int) -> None:
    check_size(*with_square_pixels(image.size, pixel_aspect(image)), name, max_pixels)
    if isinstance(image, TiffImageFile) and image.fp is not None:
        check_tiff(image.fp, name, opens=True)
    note_skipped_tags(image)


def with_square_pixels(size: tuple[int, int], aspect: float) -> tuple[int, int]:
    """The size after stretching along the longer side of a pixel, `aspect` wide for 1 high."""
    return round(size[0] * max(aspect, 1)), round(size[1] / min(aspect, 1))


def check_size(width: int, height: int, name: str, max_pixels: int = MAX_PIXELS) -> None:
    if width < 1 or height < 1:
        raise ImageError(f"{name}: {width}x{height} has no pixels. Give a picture of 1x1 or more.")
    if width * height > max_pixels:
        raise ImageError(f"{name}: {width}x{height} {_TOO_LARGE.format(max_pixels / 1e6)}")
    if max(width, height) > MAX_SIDE:
        raise ImageError(
            f"{name}: {width}x{height} is over the limit of {MAX_SIDE:,} pixels a side. "
            "Crop it or scale it down first."
        )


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
    check_size(values.shape[1], values.shape[0], "The array", max_pixels)
    return Image.fromarray(to_eight_bits(values))
