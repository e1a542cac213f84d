"""The server's limits on a request's media, checked from their headers."""

from __future__ import annotations

from collections.abc import Sequence

from mlx_vischat.engine.attachments import no_mmproj
from mlx_vischat.engine.requests import Attachment, GenerateRequest, ScoreRequest
from mlx_vischat.errors import ImageError, InvalidInputError
from mlx_vischat.media import media_count, media_kind
from mlx_vischat.media.decode import open_picture
from mlx_vischat.media.files import MediaFile
from mlx_vischat.server.service import Service


def check_media(requests: Sequence[GenerateRequest | ScoreRequest], service: Service) -> None:
    """A clip counts as one picture, and a document as its pages."""
    settings = service.settings
    media = [part for one in requests for message in one.messages for part in message.media]
    if media and service.pair.embedder is None:
        raise no_mmproj(media[0].name)
    count = len(media)
    if count <= settings.images:
        count = sum(_checked_count(attachment, settings.pixels) for attachment in media)
    if count > settings.images:
        raise InvalidInputError(
            f"The request has {count:,} pictures, and the limit is {settings.images:,}. "
            "Send fewer, or start the server with a larger --max-images."
        )


def _checked_count(attachment: Attachment, most_pixels: int) -> int:
    file = MediaFile(attachment.name, attachment.source)
    kind = "video" if attachment.is_clip else media_kind(file)
    if kind != "picture":
        return media_count(file) if kind == "document" else 1
    with open_picture(file) as image:
        if image.width * image.height > most_pixels:
            raise ImageError(
                f"{attachment.name}: {image.width}x{image.height} is over the limit of "
                f"{most_pixels:,} pixels. Scale it down, or start the server with a larger "
                "--max-pixels."
            )
    return 1
