"""The server's limits on a request's media, checked from their headers."""

from __future__ import annotations

from collections.abc import Sequence

from mlx_vischat.engine.attachments import no_mmproj
from mlx_vischat.engine.requests import Attachment, GenerateRequest, ScoreRequest
from mlx_vischat.errors import ImageError, InvalidInputError
from mlx_vischat.media.files import MediaFile
from mlx_vischat.media.image.decode import open_picture
from mlx_vischat.media.open import open_media
from mlx_vischat.media.pages import Pages
from mlx_vischat.media.sound import Audio
from mlx_vischat.server.worker import ModelLease


def check_media(requests: Sequence[GenerateRequest | ScoreRequest], model: ModelLease) -> None:
    """A clip or a sound counts as one picture, and a document as its pages."""
    settings = model.settings
    media = [part for one in requests for message in one.messages for part in message.media]
    if media and model.pair.media_embedder is None:
        raise no_mmproj(media[0].name)
    count = len(media)
    if count <= settings.images:
        count = sum(checked_count(attachment, settings.pixels) for attachment in media)
    if count > settings.images:
        raise InvalidInputError(
            f"The request has {count:,} pictures, and the limit is {settings.images:,}. "
            "Send fewer, or start the server with a larger --max-images."
        )


def checked_count(attachment: Attachment, most_pixels: int) -> int:
    # An animation is opened as a picture, as opening it as a clip decodes it.
    media = open_media(MediaFile(attachment.name, attachment.source))
    if isinstance(media, Audio):
        return 1
    if isinstance(media, Pages):
        sizes = media.with_default_side(1).sizes()  # Only a scan has pixels of its own.
    elif isinstance(media, MediaFile):
        with open_picture(media) as image:
            sizes = [image.size]
    else:
        sizes = [(media.width, media.height)]
    for width, height in sizes:
        if width * height > most_pixels:
            raise ImageError(
                f"{attachment.name}: {width}x{height} is over the limit of {most_pixels:,} pixels. "
                "Scale it down, or start the server with a larger --max-pixels."
            )
    return len(sizes)
