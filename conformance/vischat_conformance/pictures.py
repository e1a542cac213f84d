"""The built-in pictures and clips, and plain copies of a user's."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from vischat_conformance.backend import Clip, Medium, Sound
from vischat_conformance.cases import CLIP_SUFFIX, SOUND_SUFFIX
from vischat_conformance.errors import ConformanceError

# 144 is 4.5 cells of 32 pixels and 182 is 6.5 of 28, so rounding a tie up or to even shows.
# For Qwen, "wide" is widened and shortened at once, and has both whole and partial windows.
SIZES = {
    "wide": (215, 144),
    "tall": (121, 182),
    "tiny": (7, 5),
    "strip": (420, 26),
    "large": (2100, 1300),  # over Gemma 4's 1120 rows
}
# These have flat colours, so that they stay small once they are resized: (size, size of a block).
CARDS = tuple(f"card-{number}.png" for number in range(9))
FLAT = {
    "photo.png": ((2900, 3100), (151, 131)),  # over every family's limit
    "panorama.png": ((6000, 120), (131, 47)),  # grids of over 128 columns
    **dict.fromkeys(CARDS, ((320, 80), (71, 43))),  # of one size, which must not confuse a cache
}
FRAME_SIZE, FRAMES = (160, 96), 7
# Each frame's second. A pair's stamp is their mean, and 0.25 is a tie that rounds to "0.2".
CLIPS = {
    "clip.json": (0.0, 0.5, 1.0, 1.5),
    "odd-clip.json": (0.0, 0.9, 4.2, 9.0, 12.4),
    "long-clip.json": tuple(2.0 * frame for frame in range(70)),
}
ORIENTED = tuple(f"orientation-{number}.jpg" for number in range(1, 9))
COLOUR_MODES = ("palette.png", "grey.png", "cmyk.jpg", "progressive.jpg")
HALF_TRANSPARENT = ("half-alpha.png", "palette-alpha.png")
NEAR_TWINS = ("twin-0.png", "twin-1.png")
# Flat and wide, so that every family gives these few rows or tiles.
SAVED_SIZE, SAVED_BLOCK = (96, 32), (24, 16)


def draw(width: int, height: int, seed: int) -> np.ndarray:
    """Blocks of colour under a gradient and fine stripes, so that any resize or flip shows."""
    y, x = np.mgrid[:height, :width]
    block = max(2, min(width, height) // 6)
    colours = (np.random.PCG64(seed).random_raw(64 * 64 * 3) % 160).reshape(64, 64, 3)
    pixels = colours[y // block % 64, x // (block + block // 2) % 64].astype(np.int64)
    pixels[..., 0] += x * 50 // width
    pixels[..., 2] += y * 50 // height
    pixels += ((x + 2 * y) // 3 % 2 * 45)[..., None]
    return pixels.astype(np.uint8)


def draw_flat(size: tuple[int, int], block: tuple[int, int], seed: int) -> np.ndarray:
    lines, columns = (
        np.arange(side) // step for side, step in zip(size[::-1], block[::-1], strict=True)
    )
    colours = np.random.PCG64(seed).random_raw((lines[-1] + 1, columns[-1] + 1, 3)) % 192 + 32
    return colours.astype(np.uint8)[np.ix_(lines, columns)]


def read_pixels(path: Path) -> np.ndarray:
    with Image.open(path) as picture:
        return np.array(picture)


def open_rgb(path: Path) -> Image.Image:
    """As llama.cpp reads it: not turned, and with any alpha dropped."""
    with Image.open(path) as picture:
        return picture.convert("RGBA").convert("RGB")


def read_size(path: Path) -> tuple[int, int]:
    with Image.open(path) as picture:
        return picture.size


def open_medium(path: Path) -> Medium:
    """The path of a picture as it is, or the clip or sound that the file holds."""
    if path.suffix == SOUND_SUFFIX:
        return Sound(path)
    if path.suffix != CLIP_SUFFIX:
        return path
    listed = json.loads(path.read_text(encoding="utf-8"))
    return Clip(tuple(path.with_name(name) for name in listed["frames"]), tuple(listed["times"]))


def write_built_in(folder: Path) -> None:
    for seed, (name, (size, block)) in enumerate(FLAT.items(), 20):
        Image.fromarray(draw_flat(size, block, seed)).save(folder / name)
    for frame in range(FRAMES):
        Image.fromarray(draw(*FRAME_SIZE, 40 + frame)).save(folder / f"frame-{frame}.png")
    for name, times in CLIPS.items():
        frames = [f"frame-{frame % FRAMES}.png" for frame in range(len(times))]
        (folder / name).write_text(json.dumps({"frames": frames, "times": times}), encoding="utf-8")

    for seed, (name, size) in enumerate(SIZES.items()):
        Image.fromarray(draw(*size, seed)).save(folder / f"{name}.png")

    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(draw(128, 96, 10)).save(folder / "rotated.png", exif=exif)

    alpha = np.full((96, 128, 1), 255, np.uint8)
    alpha[20:70, 50:] = 0
    Image.fromarray(np.dstack([draw(128, 96, 11), alpha])).save(folder / "transparent.png")
    _write_as_people_save(folder)


def _write_as_people_save(folder: Path) -> None:
    pixels = draw_flat(SAVED_SIZE, SAVED_BLOCK, 60)
    picture = Image.fromarray(pixels)
    # Colours change at the edges of JPEG's blocks, so that its decoders agree to a level or two.
    jpeg: dict[str, Any] = {"quality": 95, "subsampling": 0}
    for number, name in enumerate(ORIENTED, 1):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = number
        stored = picture.transpose(Image.Transpose.TRANSPOSE) if number > 4 else picture
        stored.save(folder / name, exif=exif, **jpeg)

    picture.quantize(8).save(folder / "palette.png")
    picture.convert("L").save(folder / "grey.png")
    black = np.broadcast_to(np.arange(SAVED_SIZE[0]) // 32 * 50, SAVED_SIZE[::-1])
    inks = np.dstack([255 - pixels, black]).astype(np.uint8)
    Image.frombytes("CMYK", SAVED_SIZE, inks.tobytes()).save(folder / "cmyk.jpg", **jpeg)
    picture.save(folder / "progressive.jpg", progressive=True, **jpeg)

    alpha = np.broadcast_to(np.arange(SAVED_SIZE[0]) // 12 * 28 + 30, SAVED_SIZE[::-1])
    Image.fromarray(np.dstack([pixels, alpha]).astype(np.uint8)).save(folder / "half-alpha.png")
    picture.quantize(8).save(folder / "palette-alpha.png", transparency=bytes(range(30, 255, 30)))

    # The spot lies off the corners, edges and middle, where a weak cache key would sample.
    twin = pixels.copy()
    twin[19:25, 57:63] ^= 0x80
    for name, each in zip(NEAR_TWINS, (pixels, twin), strict=True):
        Image.fromarray(each).save(folder / name)


def write_plain(source: Path, target: Path) -> None:
    """Copy as an upright, opaque, 8-bit PNG, which every decoder reads alike."""
    with suppress(ImportError):  # the suite runs without it
        import pillow_heif

        pillow_heif.register_heif_opener()
    try:
        with Image.open(source) as opened:
            upright = ImageOps.exif_transpose(opened)
            if upright.mode.startswith("I;16"):
                upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
            layer = upright.convert("RGBA")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise ConformanceError(
            f"{source} cannot be read as a picture ({error}). Save it as PNG or JPEG."
        ) from error
    flat = Image.alpha_composite(Image.new("RGBA", layer.size, "white"), layer)
    Image.fromarray(np.asarray(flat)[..., :3]).save(target, "PNG")
