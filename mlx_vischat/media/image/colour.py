"""Bring any depth, colour space and transparency to opaque 8-bit sRGB.

A file names its colour space by an ICC profile, or by the code points of ITU-T H.273 (CICP).
"""

from __future__ import annotations

import io
import itertools
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from PIL import ExifTags, Image, ImageCms

from mlx_vischat.media.image.mending import png_chunks

Chromaticities = tuple[float, ...]
"""x and y of white, red, green and blue."""

_D65 = (0.3127, 0.329)
SRGB_PRIMARIES = (*_D65, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
_ADOBE_PRIMARIES = (*_D65, 0.64, 0.33, 0.21, 0.71, 0.15, 0.06)
_P3 = (0.68, 0.32, 0.265, 0.69, 0.15, 0.06)
_PRIMARIES = {
    9: (*_D65, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046),  # BT.2020
    11: (0.314, 0.351, *_P3),
    12: (*_D65, *_P3),
}
_TRANSFERS: dict[int, str | float] = {8: 1.0, 16: "pq", 17: 2.6, 18: "hlg"}

_HDR_WHITE_NITS = 203  # ITU-R BT.2408: the white of paper and graphics in an HDR signal
_HLG_PEAK_NITS = 1000
_BT2020_LUMINANCE = np.array([0.2627, 0.678, 0.0593], np.float32)
_KNEE = 0.85  # Light above this share of white is compressed, so highlights keep some detail.
_BAND_PIXELS = 1 << 18
_GREY_MODES = ("1", "L", "LA")
_DEEP_MODES = ("I", "F", "I;16", "I;16L", "I;16B", "I;16N")
_STRAIGHT_ALPHA = {"La": "LA", "RGBa": "RGBA"}
# A profile that changes colours by less than this many levels, on average, is taken for sRGB.
_SRGB_LIKENESS = 0.5
_HEADER_BYTES = 1 << 16
_CICP_CHUNK_BYTES = 16
_LEVELS = np.linspace(0, 1, 1 << 16)


@dataclass(frozen=True)
class ColourSpace:
    """Primaries and a transfer curve: "srgb", "pq", "hlg", or a power that gives linear light."""

    primaries: Chromaticities = SRGB_PRIMARIES
    transfer: str | float = "srgb"

    def to_srgb(self, pixels: np.ndarray) -> np.ndarray:
        """uint8 sRGB pixels for uint8 or uint16 ones, [height, width, 3]."""
        light_of = self._light[:: 257 if pixels.dtype == np.uint8 else 1]
        result = np.empty(pixels.shape, np.uint8)
        step = max(1, _BAND_PIXELS // pixels.shape[1])
        for top in range(0, len(pixels), step):
            light = light_of[pixels[top : top + step]]
            if self.transfer == "hlg":  # The display's own gamma, 1.2, acts on luminance.
                gain = (light @ _BT2020_LUMINANCE) ** 0.2 * (_HLG_PEAK_NITS / _HDR_WHITE_NITS)
                light *= gain[..., None]
            light = light @ self._matrix
            if self.transfer in ("pq", "hlg"):
                light = _tone_mapped(light)
            result[top : top + step] = _SRGB_OF[(light.clip(0, 1) * 65535 + 0.5).astype(np.uint16)]
        return result

    @cached_property
    def _light(self) -> np.ndarray:
        curve = self.transfer
        light = _CURVES[curve](_LEVELS) if isinstance(curve, str) else _LEVELS**curve
        return light.astype(np.float32)

    @cached_property
    def _matrix(self) -> np.ndarray:
        matrix = np.linalg.solve(_to_xyz(SRGB_PRIMARIES), _to_xyz(self.primaries))
        return (matrix / matrix.sum(axis=1, keepdims=True)).T.astype(np.float32)  # White to white.


SRGB = ColourSpace()
ADOBE_RGB = ColourSpace(_ADOBE_PRIMARIES, 2.2)


@lru_cache(maxsize=8)
def from_code_points(primaries: int, transfer: int) -> ColourSpace:
    """The space for two CICP codes. Television's ordinary ones count as sRGB, as in browsers."""
    return ColourSpace(_PRIMARIES.get(primaries, SRGB_PRIMARIES), _TRANSFERS.get(transfer, "srgb"))


def _to_xyz(chromaticities: Chromaticities) -> np.ndarray:
    x, y = np.reshape(chromaticities, (4, 2)).T
    white, *primaries = np.stack([x, y, 1 - x - y], axis=1)
    columns = np.transpose(primaries)
    return columns * np.linalg.solve(columns, white / white[1])


def _tone_mapped(light: np.ndarray) -> np.ndarray:
    """Bring highlights below white. All three channels shrink alike, which keeps the hue."""
    red, green, blue = np.moveaxis(light, -1, 0)
    peak = np.maximum(np.maximum(red, green), np.maximum(blue, _KNEE))
    excess, room = peak - _KNEE, 1 - _KNEE
    return light * ((_KNEE + room * excess / (excess + room)) / peak)[..., None]


def _pq(signal: np.ndarray) -> np.ndarray:
    power = signal ** (1 / 78.84375)
    ratio = np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)
    return ratio ** (1 / 0.1593017578125) * 10_000 / _HDR_WHITE_NITS


def _hlg(signal: np.ndarray) -> np.ndarray:
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    return np.where(signal <= 0.5, signal**2 / 3, bright)


def _srgb(signal: np.ndarray) -> np.ndarray:
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


_CURVES: dict[str, Callable[[np.ndarray], np.ndarray]] = {"srgb": _srgb, "pq": _pq, "hlg": _hlg}
_SRGB_OF = np.searchsorted(_srgb((np.arange(255) + 0.5) / 255), _LEVELS).astype(np.uint8)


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


def to_srgb(image: Image.Image) -> Image.Image:
    """The image in mode RGB, on white. The argument is never changed, but may be returned."""
    space, profile = colour_space(image), image.info.get("icc_profile")
    colour, alpha = _split_alpha(image)
    transform = None
    if space is None and isinstance(profile, bytes):
        transform = _transform_to_srgb(profile, colour.mode)
    if transform is not None:
        colour = transform.apply(colour)
    elif colour.mode != "RGB":
        colour = colour.convert("RGB")
    if space is not None and space != SRGB:
        colour = Image.fromarray(space.to_srgb(np.asarray(colour)))
    if alpha is None:
        return colour
    canvas = Image.new("RGB", colour.size, "white")
    canvas.paste(colour, mask=alpha)
    return canvas


def to_eight_bits(values: np.ndarray) -> np.ndarray:
    """Scale samples to uint8. Where the type does not give the range, the values do."""
    if values.dtype == np.uint8:
        return values
    if values.dtype == np.bool_:
        return values.astype(np.uint8) * np.uint8(255)
    if values.dtype.kind == "u" and values.dtype.itemsize == 2:
        return (values >> 8).astype(np.uint8)
    levels = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
    low, high = _value_range(float(levels.min()), float(levels.max()), values.dtype.kind == "f")
    levels -= low
    levels *= 255 / (high - low)
    levels[np.isposinf(values)] = 255
    return np.rint(levels.clip(0, 255, out=levels), out=levels).astype(np.uint8)


def _value_range(lowest: float, highest: float, is_float: bool) -> tuple[float, float]:
    # Filters overshoot a float range a little; that must not pick the next range up.
    margin = 0.25 if is_float else 0.0
    for top in (1, 255, 65535) if is_float else (255, 65535):
        if lowest >= -margin * top and highest <= (1 + margin) * top:
            if lowest >= 0 or highest > -2 * lowest:
                return 0, top
            break
    return (lowest, highest) if highest > lowest else (min(lowest, 0), max(highest, 0))


def _split_alpha(image: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    """The colour channels as L, RGB or CMYK, and the opacity if there is any."""
    if image.mode in _DEEP_MODES:
        return _split_deep_grey(image)
    if image.mode in _STRAIGHT_ALPHA:
        image = image.convert(_STRAIGHT_ALPHA[image.mode])
    if image.mode == "CMYK":
        return image, None
    base = "L" if image.mode in _GREY_MODES else "RGB"
    if not image.has_transparency_data or _has_padding_for_alpha(image):
        return (image if image.mode == base else image.convert(base)), None
    if image.mode != base + "A":
        image = image.convert(base + "A")
    return image.convert(base), image.getchannel("A")


def _has_padding_for_alpha(image: Image.Image) -> bool:
    """32-bit TGA files may leave their fourth byte at zero, and then declare no alpha bits."""
    return image.info.get("alpha_bits") == 0 and image.mode == "RGBA" and image.getbbox() is None


def _split_deep_grey(image: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    # Pillow's own conversion clips these modes at 255, which turns a scan white.
    values = np.asarray(image)
    clear = image.info.get("transparency")
    alpha = Image.fromarray(to_eight_bits(values != clear)) if isinstance(clear, int) else None
    tags = getattr(image, "tag_v2", {})
    if image.mode == "I" and image.format in ("PPM", "PNG"):
        values = values.astype(np.uint16)
    elif tags.get(ExifTags.Base.BitsPerSample) == (12,):
        values = values << 4
    levels = to_eight_bits(values)
    white_is_zero = tags.get(ExifTags.Base.PhotometricInterpretation) == 0
    return Image.fromarray(255 - levels if white_is_zero else levels), alpha


@lru_cache(maxsize=16)
def _transform_to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that is sRGB already, broken, or meant for another mode."""
    try:
        transform = ImageCms.buildTransform(
            ImageCms.ImageCmsProfile(io.BytesIO(profile)),
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            flags=ImageCms.Flags.NOCACHE,  # so that threads can share it
        )
    except (ImageCms.PyCMSError, OSError, ValueError):
        return None
    colours = list(itertools.product(range(0, 256, 51), repeat=Image.getmodebands(mode)))
    probe = Image.frombytes(mode, (len(colours), 1), np.array(colours, np.uint8).tobytes())
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"), int)
    return transform if np.abs(change).mean() >= _SRGB_LIKENESS else None
