"""Read an animated GIF, WebP, PNG or AVIF as a clip, with Pillow."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np
from PIL import Image

from mlx_vischat.errors import ImageError
from mlx_vischat.media.files import MediaFile, stop_if_cancelled
from mlx_vischat.media.image.decode import VisionImage, as_shown, open_picture
from mlx_vischat.media.image.formats import count_frames

# Each frame is drawn over the one before, so all of them are decoded.
MAX_ANIMATION_PIXELS = 2_000_000_000
MAX_ANIMATION_FRAMES = 20_000

# Browsers show a frame for 100 ms if its own time is 10 ms or less.
_TOO_SHORT_MS, _USUAL_MS = 10, 100


class AnimationReader:
    """An animation, played once. A still picture is an animation of one frame."""

    has_sound, origin = False, 0.0

    def __init__(self, file: MediaFile) -> None:
        self.file = file
        with open_picture(file) as image:
            count = count_frames(image, file.name)
            pixels = count * image.width * image.height
            if count > MAX_ANIMATION_FRAMES or pixels > MAX_ANIMATION_PIXELS:
                raise ImageError(
                    f"{file.name}: {count:,} frames of {image.width}x{image.height} are over the "
                    f"limit of {MAX_ANIMATION_FRAMES:,} frames or {MAX_ANIMATION_PIXELS / 1e9:g} "
                    "gigapixels in an animation. Convert it to MP4."
                )
            self.height, self.width, _ = as_shown(image).pixels.shape
            lengths = [_milliseconds(image, index) for index in range(count)]
        *self.starts, self.duration = (np.cumsum([0, *lengths]) / 1000).tolist()
        self.rate = count / self.duration

    def read(
        self, times: Iterable[float], long_side: int | None = None
    ) -> Iterator[tuple[float, VisionImage]]:
        """The frame on show at each of these ascending times, with its own time, each once."""
        indices = np.searchsorted(self.starts, np.array(list(times)) + 1e-6, "right") - 1
        with open_picture(self.file) as image:
            for index in np.unique(indices).tolist():
                stop_if_cancelled()
                if index:
                    image.seek(index)
                yield self.starts[index], as_shown(image)


def _milliseconds(image: Image.Image, index: int) -> float:
    stop_if_cancelled()
    if index:
        image.seek(index)
    image.load()  # WebP and AVIF tell a frame's length only now.
    length = image.info.get("duration") or 0
    return length if length > _TOO_SHORT_MS else _USUAL_MS
