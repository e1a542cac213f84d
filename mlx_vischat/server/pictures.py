"""A request's pictures: their limits, and decoding them ahead of the model thread."""

from __future__ import annotations

import io
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait

from PIL import Image

from mlx_vischat.decision.pictures import Resized
from mlx_vischat.decision.request import Picture
from mlx_vischat.errors import ImageError, InvalidInputError
from mlx_vischat.media.decode import MAX_PIXELS
from mlx_vischat.media.formats import pillow_allowing, readable_formats
from mlx_vischat.server.service import Service
from mlx_vischat.vision.soft_tokens import SoftTokens

_PICTURES_AHEAD = 4
_PAUSE_SECONDS = 0.002


def check_pictures(pictures: Sequence[Picture], service: Service) -> None:
    """From the headers alone, which must be known to be sound."""
    settings = service.settings
    if len(pictures) > settings.images:
        raise InvalidInputError(
            f"The request has {len(pictures):,} pictures, and the limit is {settings.images:,}. "
            "Send fewer, or start the server with a larger --max-images."
        )
    for picture in pictures:
        service.encoder.check(picture)
        with pillow_allowing(MAX_PIXELS):
            width, height = Image.open(io.BytesIO(picture.data), formats=readable_formats()).size
        if width * height > settings.pixels:
            raise ImageError(
                f"{picture.name}: {width}x{height} is over the limit of {settings.pixels:,} "
                "pixels. Scale it down, or start the server with a larger --max-pixels."
            )


class ReadAhead:
    """Decodes pictures in order on other threads, a few ahead of the one that is wanted."""

    def __init__(self, pictures: Sequence[Picture], service: Service) -> None:
        self._service, self._unread = service, deque(pictures)
        self._reading: deque[Future[Resized | SoftTokens]] = deque()
        self._fill()

    def until_ready(self) -> Iterator[None]:
        """Empty steps of a job, so that others run while the next picture is decoded."""
        while self._reading and wait([self._reading[0]], _PAUSE_SECONDS).not_done:
            yield None

    def take(self) -> Resized | SoftTokens:
        picture = self._reading.popleft().result()
        self._fill()
        return picture

    def _fill(self) -> None:
        service = self._service
        while self._unread and len(self._reading) < _PICTURES_AHEAD:
            self._reading.append(
                service.decoding.submit(service.encoder.read, self._unread.popleft())
            )
