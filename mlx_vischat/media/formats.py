"""Which formats are read, and the state that Pillow needs while it reads them."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from PIL import ExifTags, Image, PngImagePlugin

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
