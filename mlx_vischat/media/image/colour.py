"""Bring any depth, colour space and transparency to opaque 8-bit sRGB."""

import io
import itertools
from functools import lru_cache

import numpy as np
from PIL import ExifTags, Image, ImageCms

from mlx_vischat.media.image.cicp import SRGB
from mlx_vischat.media.image.tags import colour_space

_GREY_MODES = ("1", "L", "LA")
_DEEP_MODES = ("I", "F", "I;16", "I;16L", "I;16B", "I;16N")
_STRAIGHT_ALPHA = {"La": "LA", "RGBa": "RGBA"}
# Mean change, in levels, below which a profile is one of the many spellings of sRGB.
_SRGB_LIKENESS = 0.5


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
