"""Which picture formats are read, what their headers say, and Pillow's settings for them."""

import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import IO

from PIL import ExifTags, Image, PngImagePlugin, TiffImagePlugin

from mlx_vischat.errors import ImageError

MAX_PAGES = 10_000
_THUMBNAIL_OR_MASK = 0b101
_SPARE_BYTES = 8  # Some scanners point to a next page at the file's very end, and write none.

# An allow list: EPS starts Ghostscript, and IPTC hands its payload to any format.
# TGA has no signature, so it is tried last.
_FORMATS = (
    "JPEG PNG WEBP AVIF HEIF GIF BMP DIB TIFF JPEG2000 PPM PSD QOI ICO ICNS DDS PCX SGI SUN XBM "
    "XPM BLP CUR DCX FITS FLI FTEX GBR IM MSP MCIDAS PCD PIXAR SPIDER XVTHUMB TGA"
)
_EXTENSIONS = (
    ".jpg .jpeg .jpe .jfif .mpo .png .apng .webp .avif .heic .heif .hif .gif .bmp .dib .tif .tiff "
    ".jp2 .j2k .jpf .jpx .pbm .pgm .ppm .pnm .pfm .psd .qoi .ico .icns .dds .pcx .sgi .ras .xbm "
    ".xpm .tga"
)
IMAGE_EXTENSIONS = frozenset(_EXTENSIONS.split())
"""What a folder walk takes for a picture. Decoding goes by content, whatever the name."""

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Pixels count as not square between these ratios. Less can't be seen; more is a writer's mistake.
_LEAST_ASPECT, _MOST_ASPECT = 1.05, 4.5


@cache
def readable_formats() -> tuple[str, ...]:
    """Pillow's names for the formats that decode here without an outside program."""
    import pillow_heif

    Image.init()
    if "HEIF" not in Image.OPEN:  # leave an application's own HEIF plugin in place
        pillow_heif.register_heif_opener()
    return tuple(name for name in _FORMATS.split() if name in Image.OPEN)


def is_picture(head: bytes) -> bool:
    """Whether a file starts with the signature of a readable format."""
    checks = (Image.OPEN[name][1] for name in readable_formats())
    return any(check(head.ljust(32)) for check in checks if check is not None)


def is_tiff(head: bytes) -> bool:
    return head.startswith(tuple(TiffImagePlugin.PREFIXES))


def count_frames(image: Image.Image, name: str) -> int:
    """Pages or frames. A JPEG's further pictures and a PSD's layers are neither."""
    if image.format == "TIFF":
        return len(tiff_pages(image, name))
    return 1 if image.format in ("MPO", "PSD") else getattr(image, "n_frames", 1)


def tiff_pages(image: Image.Image, name: str) -> dict[int, tuple[int, int]]:
    """Each page's size, by Pillow's frame number. Thumbnails and masks are left out."""
    assert isinstance(image, TiffImagePlugin.TiffImageFile)
    pages, tag = {0: image.size}, ExifTags.Base
    for frame in range(1, MAX_PAGES + 1):
        following = image.tag_v2.next
        try:
            image.seek(frame)
        except EOFError:
            return pages
        except Exception:  # Pillow has the tags even of a frame that it can't decode.
            if not image.tag_v2:
                if image.fp and 0 <= image.fp.seek(0, os.SEEK_END) - following < _SPARE_BYTES:
                    return pages
                raise ImageError(
                    f"{name}: the TIFF is cut off or damaged after page {len(pages)}. "
                    "Copy or export it again."
                ) from None
        tags = image.tag_v2
        if tag.ImageWidth in tags and not tags.get(tag.NewSubfileType, 0) & _THUMBNAIL_OR_MASK:
            pages[frame] = tags[tag.ImageWidth], tags.get(tag.ImageLength, 0)
    raise ImageError(f"{name}: it is over the limit of {MAX_PAGES:,} pages. Split it.")


def turn_to_upright(image: Image.Image) -> Image.Transpose | None:
    with suppress(Exception):
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def pixel_aspect(image: Image.Image) -> float:
    """A pixel's width over its height, as `load` will lay the picture out. Call it before that."""
    with suppress(Exception):
        keys = ("dpi", "aspect", "jfif_density", "resolution")
        across, down = next(image.info[key] for key in keys if key in image.info)
        aspect = float(down) / float(across)
        if image.format == "TIFF":
            tags = image.getexif()
            if ExifTags.Base.XResolution not in tags or ExifTags.Base.YResolution not in tags:
                return 1
            if tags.get(ExifTags.Base.Orientation, 1) >= 5:  # Loading turns a TIFF upright.
                aspect = 1 / aspect
        if _LEAST_ASPECT < max(aspect, 1 / aspect) < _MOST_ASPECT:
            return aspect
    return 1


def check_tiff(file: IO[bytes], name: str, opens: bool) -> None:
    """Name the kind of a TIFF that Pillow can't open, or that it `opens` to the wrong pixels."""
    place, tag, kind = file.tell(), ExifTags.Base, None
    file.seek(0)
    head = file.read(16)
    with suppress(Exception):  # It is no TIFF, or a damaged one, which the caller reports.
        tags = TiffImagePlugin.ImageFileDirectory_v2(head[: 16 if b"+" in head[2:4] else 8])
        file.seek(tags.next)
        tags.load(file)
        bits, channels = tags.get(tag.BitsPerSample, (1,))[0], tags.get(tag.SamplesPerPixel, 1)
        is_planar = tags.get(tag.PlanarConfiguration) == 2 and channels > 1
        if tag.DNGVersion in tags or (tags.get(tag.NewSubfileType) == 1 and tag.SubIFDs in tags):
            kind = "a camera raw file"
        elif is_planar and bits == 16 and tags.get(tag.Compression, 1) == 1:
            kind = "a 16-bit TIFF stored channel by channel"
        elif not opens and (bits != 8 or channels not in (1, 3)):
            number = "float" if 3 in tags.get(tag.SampleFormat, ()) else "integer"
            kind = f"a TIFF with {channels} channels of {bits}-bit {number} samples"
    file.seek(place)
    if kind:
        raise ImageError(f"{name}: {kind} is not supported. Export it as JPEG or PNG.")


class _PillowSettings:
    """Pillow's limits and warnings are global. They are changed only while a picture decodes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._decoders = 0
        self._restore = ExitStack()

    @contextmanager
    def allowing(self, max_pixels: int) -> Iterator[None]:
        with self._lock:
            if self._decoders == 0:
                self._restore.callback(setattr, Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)
                # Photoshop's compressed history in a PNG can pass Pillow's limit for one chunk.
                chunk = PngImagePlugin.MAX_TEXT_CHUNK
                self._restore.callback(setattr, PngImagePlugin, "MAX_TEXT_CHUNK", chunk)
                PngImagePlugin.MAX_TEXT_CHUNK = max(chunk, PngImagePlugin.MAX_TEXT_MEMORY)
                self._restore.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", module=r"PIL\.")
            self._decoders += 1
            if Image.MAX_IMAGE_PIXELS is not None:
                Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, max_pixels)
        try:
            yield
        finally:
            with self._lock:
                self._decoders -= 1
                if self._decoders == 0:
                    self._restore.close()


pillow_allowing = _PillowSettings().allowing
