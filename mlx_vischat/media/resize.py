"""Resampling whose pixels equal llama.cpp's."""

import math

import numpy as np
from PIL import Image

Size = tuple[int, int]  # width, height

_BAND_PIXELS = 1 << 21


def stretch(pixels: np.ndarray, size: Size, method: Image.Resampling) -> np.ndarray:
    """Resize to exactly `size`.

    Pillow may run the vertical pass first, which rounds differently, so each pass is its own
    call. The horizontal one goes band by band and never copies a large picture whole.
    """
    width, height = size
    source_height, source_width = pixels.shape[:2]
    if width != source_width:
        resized = np.empty((source_height, width, 3), np.uint8)
        step = max(1, _BAND_PIXELS // max(source_width, width))
        for top in range(0, source_height, step):
            band = Image.fromarray(pixels[top : top + step])
            resized[top : top + step] = np.asarray(band.resize((width, band.height), method))
        pixels = resized
    if height != source_height:
        pixels = np.asarray(Image.fromarray(pixels).resize(size, method))
    return pixels


def letterbox(pixels: np.ndarray, size: Size, method: Image.Resampling) -> np.ndarray:
    """Fit inside `size` with the shape kept, centred on black."""
    width, height = size
    # float32, as its rounding decides whether the content gains a pixel.
    source_height, source_width = (np.float32(side) for side in pixels.shape[:2])
    scale = min(np.float32(width) / source_width, np.float32(height) / source_height)
    inner_width = min(math.ceil(source_width * scale), width)
    inner_height = min(math.ceil(source_height * scale), height)
    left, top = (width - inner_width) // 2, (height - inner_height) // 2
    canvas = np.zeros((height, width, 3), np.uint8)
    content = stretch(pixels, (inner_width, inner_height), method)
    canvas[top : top + inner_height, left : left + inner_width] = content
    return canvas
