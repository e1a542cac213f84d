"""What a picture's metadata says about showing it. Damaged metadata says nothing."""

import re
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image

from mlx_vischat.media.image.cicp import (
    ADOBE_RGB,
    SRGB,
    SRGB_PRIMARIES,
    ColourSpace,
    from_code_points,
)
from mlx_vischat.media.image.mending import png_chunks

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_HEADER_BYTES = 1 << 16
_CICP_CHUNK_BYTES = 16
# A pixel's width over its height counts between these, or their inverses. Less can't be seen, and
# more is a writer's mistake.
_LEAST_ASPECT, _MOST_ASPECT = 1.05, 4.5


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


def note_skipped_tags(image: Image.Image) -> None:
    """Add to `image.info` what Pillow passes over: CICP codes, and a TGA's number of alpha bits."""
    file = getattr(image, "fp", None)
    if image.format not in ("PNG", "AVIF", "TGA") or file is None:
        return
    place = file.tell()
    file.seek(0)
    head = file.read(_HEADER_BYTES)
    file.seek(place)
    if image.format == "TGA":
        image.info["alpha_bits"] = head[17] & 0x0F
    elif image.format == "PNG":
        if len(chunk := dict(png_chunks(head)).get(b"cICP", b"")) == _CICP_CHUNK_BYTES:
            image.info["cicp"] = tuple(chunk[8:10])
    elif box := re.search(rb"colrnclx\0(.)\0(.)", head, re.S):
        image.info["cicp"] = ord(box[1]), ord(box[2])


def colour_space(image: Image.Image) -> ColourSpace | None:
    """The space that the picture names without a profile, or None if its profile decides."""
    info = image.info
    # In a PNG the codes outrank the profile; in the other formats it is the other way round.
    if info.get("icc_profile") and not (image.format == "PNG" and "cicp" in info):
        return None
    with suppress(Exception):
        if "cicp" in info:
            return from_code_points(*info["cicp"])
        if nclx := info.get("nclx_profile"):
            return from_code_points(nclx["color_primaries"], nclx["transfer_characteristics"])
        if image.format == "PNG":
            return (
                SRGB if "srgb" in info else _png_space(info.get("gamma"), info.get("chromaticity"))
            )
        # Cameras set to Adobe RGB embed no profile, and say so in this way.
        exif = image.getexif()
        is_srgb = exif.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.ColorSpace) == 1
        if not is_srgb and exif.get_ifd(ExifTags.IFD.Interop).get(1) == "R03":
            return ADOBE_RGB
    return SRGB


def _png_space(gamma: float | None, primaries: tuple[float, ...] | None) -> ColourSpace:
    # Many programs write sRGB as a gamma of 1 / 2.2 with sRGB's primaries.
    power = 1 / gamma if gamma and 0.2 < gamma < 1.5 and abs(1 / gamma - 2.2) > 0.1 else None
    if primaries is None or not 0.01 < np.abs(np.subtract(primaries, SRGB_PRIMARIES)).max() < 0.25:
        primaries = SRGB_PRIMARIES  # No real primaries are further off than that.
    return ColourSpace(tuple(primaries), power or "srgb")
