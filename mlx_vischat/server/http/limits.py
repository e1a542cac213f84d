"""The server's limits on a request's media, checked from their headers."""

from __future__ import annotations

from collections.abc import Sequence

from mlx_vischat.engine.attachments import no_mmproj
from mlx_vischat.engine.requests import Attachment, GenerateRequest, ScoreRequest
from mlx_vischat.errors import ImageError, InvalidInputError
from mlx_vischat.media import load_video, media_count, media_kind
from mlx_vischat.media.files import MediaFile
from mlx_vischat.media.image.decode import open_picture
from mlx_vischat.media.image.formats import is_picture, tiff_pages
from mlx_vischat.media.signatures import is_pdf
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
    kind = media_kind(file)
    if is_pdf(file.head()):  # Its pages are rendered at the size that the model takes.
        return media_count(file)
    if kind == "video" or (attachment.is_clip and not is_picture(file.head())):
        clip = load_video(file)
        sizes = [(clip.width, clip.height)]
    else:
        with open_picture(file) as image:
            sizes = [image.size]
            for frame in tiff_pages(image, file.name)[1:] if kind == "document" else ():
                image.seek(frame)
                sizes.append(image.size)
    for width, height in sizes:
        if width * height > most_pixels:
            raise ImageError(
                f"{file.name}: {width}x{height} is over the limit of {most_pixels:,} pixels. "
                "Scale it down, or start the server with a larger --max-pixels."
            )
    return len(sizes)
