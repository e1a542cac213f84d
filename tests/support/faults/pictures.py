"""Faults in decoding and resizing pictures."""

from dataclasses import replace

from PIL.Image import Resampling

from mlx_vischat.media.image.geometry import PreparedImage, letterbox, stretch
from support.faults.fault import Fault
from support.patching import (
    misreading,
    result,
    setting,
)

GEOMETRY = "media.image.geometry"


def _padded(sizing, image):
    (size,) = sizing.view_sizes(image.width, image.height)
    return PreparedImage((letterbox(image.pixels, size, Resampling.BICUBIC),))


padding_for_stretching = setting(f"{GEOMETRY}.DynamicSize.prepare", _padded)

# fmt: off
FAULTS = {
    "geometry": [
        Fault("bilinear for bicubic", "qwen3vl/wide",
              setting(f"{GEOMETRY}.stretch", lambda p, s, _: stretch(p, s, Resampling.BILINEAR)),
              "resize filter"),
        Fault("bicubic for Lanczos", "smolvlm/wide",
              setting(f"{GEOMETRY}.stretch", lambda p, s, _: stretch(p, s, Resampling.BICUBIC)),
              also=("resize filter",)),
        Fault("padding for stretching", "qwen3vl/wide",
              padding_for_stretching, "padding for stretching"),
        Fault("stretching for padding", "gemma3/wide",
              setting(f"{GEOMETRY}.letterbox", lambda *given: stretch(*given[:3])),
              "stretching for padding"),
        Fault("BGR pixels", "qwen3vl/wide",
              result(f"{GEOMETRY}.stretch", lambda pixels: pixels[..., ::-1]), "swapped channels"),
        Fault("bottom-up pixels", "qwen3vl/wide",
              result(f"{GEOMETRY}.stretch", lambda pixels: pixels[::-1]), "upside down"),
        Fault("ties rounded up for Qwen", "qwen3vl/wide",
              result("vision.qwen.QwenTower.sizing", lambda s: replace(s, ties_to_even=False)),
              "sized differently"),
        Fault("pixel limits ignored", "qwen3vl-still-pairs/wide",
              misreading("clip.vision.image_max_pixels"), "sized differently"),
        Fault("EXIF ignored", "qwen3vl/exif",
              setting("media.image.decode.turn_to_upright", lambda _: None), "sized differently"),
        Fault("alpha dropped", "qwen3vl/alpha",
              result("media.image.colour._split_alpha", lambda split: (split[0], None))),
        Fault("grid given as (y, x)", "qwen25vl/wide",
              result("vision.qwen.QwenTower.grid", lambda grid: grid[::-1]), "transposed grid"),
    ],
}
# fmt: on
