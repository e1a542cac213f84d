"""What a picture's own file says about it: title, description, keywords and capture date."""

import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import cast

from PIL import ExifTags, Image, IptcImagePlugin
from PIL.ImageFile import ImageFile

from mlx_vischat.caption.outputs.xmp import HIERARCHIES, read_property
from mlx_vischat.errors import VischatError
from mlx_vischat.media.files import MediaFile
from mlx_vischat.media.image.decode import open_picture
from mlx_vischat.text.files import decode_text

_IPTC = {"title": (2, 5), "description": (2, 120), "subject": (2, 25)}
# Cameras and editors fill the description with their own names.
_FILLER = re.compile(
    r".*digital camera.*|sony dsc|default|dcim[\\/].*|exif_jpeg_\w+|created with gimp|screenshot",
    re.IGNORECASE,
)
_DATE = re.compile(r"([12]\d{3})[:-](\d\d)[:-](\d\d)")
_XMP_DATE = re.compile(rb"(?:DateTimeOriginal|DateCreated)\s*(?:>|=\s*[\"'])([\d:-]{10})")


def embedded_properties(path: Path) -> dict[str, list[str]]:
    """The values for XMP's title, description and keyword lists, from XMP, IPTC or EXIF."""
    found: dict[str, list[str]] = defaultdict(list)
    with suppress(VischatError), open_picture(MediaFile.of(path)) as image:
        for name in (*_IPTC, *HIERARCHIES):
            for source in (_from_xmp, _from_iptc, _from_exif):
                with suppress(Exception):  # Damaged metadata counts as none.
                    values = (value.strip() for value in source(image, name))
                    found[name] = found[name] or [
                        value for value in values if value and not _FILLER.fullmatch(value)
                    ]
    return found


def capture_date(source: object) -> str:
    """As 2024-05-17, or empty if the picture does not say."""
    if isinstance(source, Image.Image):
        return _date_of(source)
    with suppress(VischatError), open_picture(MediaFile.of(source)) as image:
        return _date_of(image)
    return ""


def _date_of(image: Image.Image) -> str:
    texts = [date.decode() for date in _XMP_DATE.findall(_packet(image))]
    with suppress(Exception):  # Damaged metadata counts as none.
        exif, tag = image.getexif().get_ifd(ExifTags.IFD.Exif), ExifTags.Base
        texts[:0] = [str(exif.get(key)) for key in (tag.DateTimeOriginal, tag.DateTimeDigitized)]
    return next(("-".join(date.groups()) for date in map(_DATE.match, texts) if date), "")


def _packet(image: Image.Image) -> bytes:
    packet = image.info.get("xmp") or b""
    return packet.encode() if isinstance(packet, str) else packet


def _from_xmp(image: Image.Image, name: str) -> list[str]:
    return read_property(_packet(image), name, "")


def _from_iptc(image: Image.Image, name: str) -> list[str]:
    value = (IptcImagePlugin.getiptcinfo(cast(ImageFile, image)) or {}).get(
        _IPTC.get(name, (0, 0)), []
    )
    return [decode_text(item, "") for item in (value if isinstance(value, list) else [value])]


def _from_exif(image: Image.Image, name: str) -> list[str]:
    if name != "description":
        return []
    text = image.getexif().get(ExifTags.Base.ImageDescription, "")
    return [decode_text(text.encode("latin-1"), "")]  # Pillow reads it as Latin-1.
