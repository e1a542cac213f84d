"""Small PNGs by which a notebook shows a picture or a clip."""

import io
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps

_SHEET_SIDE = 768
_MOST_PICTURES = 16


def contact_sheet_png(pictures: Sequence[np.ndarray]) -> bytes:
    """Up to 16 of the pictures, evenly chosen, in a grid."""
    chosen = np.linspace(0, len(pictures) - 1, min(len(pictures), _MOST_PICTURES), dtype=int)
    columns = math.ceil(math.sqrt(len(chosen)))
    first = Image.fromarray(pictures[0])
    first.thumbnail((_SHEET_SIDE // columns,) * 2)
    width, height = first.size
    sheet = Image.new("RGB", (columns * width, math.ceil(len(chosen) / columns) * height), "white")
    for place, index in enumerate(chosen):
        row, column = divmod(place, columns)
        cell = ImageOps.fit(Image.fromarray(pictures[index]), first.size)
        sheet.paste(cell, (column * width, row * height))
    file = io.BytesIO()
    sheet.save(file, "PNG")
    return file.getvalue()
