"""Which formats are read, and the state that Pillow needs while it reads them."""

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

# An allow list: EPS starts Ghostscript, and IPTC hands its payload to any format.
# TGA has no signature, so it is tried last.
_EXTENSIONS_BY_FORMAT = {
    "JPEG": ".jpg .jpeg .jpe .jfif .mpo",
    "PNG": ".png .apng",
    "WEBP": ".webp",
    "AVIF": ".avif",
    "HEIF": ".heic .heif .hif",
    "GIF": ".gif",
    "BMP": ".bmp",
    "DIB": ".dib",
    "TIFF": ".tif .tiff",
    "JPEG2000": ".jp2 .j2k .jpf .jpx",
    "PPM": ".pbm .pgm .ppm .pnm .pfm",
    "PSD": ".psd",
    "QOI": ".qoi",
    "ICO": ".ico",
    "ICNS": ".icns",
    "DDS": ".dds",
    "PCX": ".pcx",
    "SGI": ".sgi",
    "SUN": ".ras",
    "XBM": ".xbm",
    "XPM": ".xpm",
    **dict.fromkeys(("BLP", "CUR", "DCX", "FITS", "FLI", "FTEX", "GBR", "IM", "MSP"), ""),
    **dict.fromkeys(("MCIDAS", "PCD", "PIXAR", "SPIDER", "XVTHUMB"), ""),
    "TGA": ".tga",
}

# What a folder walk takes for a picture. Decoding goes by content, whatever the name.
IMAGE_EXTENSIONS = frozenset(" ".join(_EXTENSIONS_BY_FORMAT.values()).split())


@cache
def readable_formats() -> tuple[str, ...]:
    """Pillow's names for the formats that decode here without an outside program."""
    import pi_heif

    Image.init()
    if "HEIF" not in Image.OPEN:  # leave an application's own HEIF plugin in place
        pi_heif.register_heif_opener()
    return tuple(name for name in _EXTENSIONS_BY_FORMAT if name in Image.OPEN)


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
        try:
            image.seek(frame)
        except EOFError:
            return pages
        except Exception:  # Pillow has the tags even of a frame that it can't decode.
            if not image.tag_v2:
                raise ImageError(
                    f"{name}: the TIFF is cut off or damaged after page {len(pages)}. "
                    "Copy or export it again."
                ) from None
        tags = image.tag_v2
        if tag.ImageWidth in tags and not tags.get(tag.NewSubfileType, 0) & _THUMBNAIL_OR_MASK:
            pages[frame] = tags[tag.ImageWidth], tags.get(tag.ImageLength, 0)
    raise ImageError(f"{name}: it is over the limit of {MAX_PAGES:,} pages. Split it.")


def unread_kind(file: IO[bytes]) -> str | None:
    """What the file is, if it is a TIFF whose channels and depth Pillow has no mode for."""
    file.seek(0)
    head, tag = file.read(16), ExifTags.Base
    with suppress(Exception):
        tags = TiffImagePlugin.ImageFileDirectory_v2(head[: 16 if b"+" in head[2:4] else 8])
        file.seek(tags.next)
        tags.load(file)
        bits, channels = tags[tag.BitsPerSample][0], tags.get(tag.SamplesPerPixel, 1)
        if tag.DNGVersion in tags:
            return "a camera raw file"
        if bits != 8 or channels not in (1, 3):
            kind = "float" if 3 in tags.get(tag.SampleFormat, ()) else "integer"
            return f"a TIFF with {channels} channels of {bits}-bit {kind} samples"
    return None


def misread_kind(image: Image.Image) -> str | None:
    """What the file is, if Pillow would open it as a TIFF and give the wrong pixels."""
    tags, tag = getattr(image, "tag_v2", {}), ExifTags.Base
    is_preview = tags.get(tag.NewSubfileType) == 1 and tag.SubIFDs in tags
    if tag.DNGVersion in tags or is_preview:
        return "a camera raw file"
    is_planar = tags.get(tag.PlanarConfiguration) == 2 and len(image.getbands()) > 1
    if is_planar and tags.get(tag.Compression, 1) == 1 and 16 in tags.get(tag.BitsPerSample, ()):
        return "a 16-bit TIFF stored channel by channel"
    return None


class _PillowSettings:
    """Pillow's size limits and warnings are global: the first decoder in sets them, and the
    last one out puts them back."""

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
