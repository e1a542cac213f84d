"""Tell pictures, clips and documents apart by their content."""

from __future__ import annotations

from contextlib import suppress
from typing import Literal

from mlx_vischat.errors import ImageError
from mlx_vischat.media.files import FileSource, MediaFile, is_file_source
from mlx_vischat.media.image.decode import open_picture
from mlx_vischat.media.image.formats import count_frames, is_tiff
from mlx_vischat.media.pages import Pages, load_pages
from mlx_vischat.media.signatures import container_of, is_pdf, is_playlist
from mlx_vischat.media.video.clip import VisionVideo, open_reader

MediaKind = Literal["picture", "video", "document"]


def media_kind(source: object) -> MediaKind:
    """What a path, bytes or a loaded object holds. Only headers are read.

    A document is a PDF, or a TIFF of several pages. An animation counts as a picture, and so does
    anything unknown, which `load_image_rgb` then explains. Raises ImageError if a file can't be
    opened.
    """
    if isinstance(source, VisionVideo):
        return "video"
    if isinstance(source, Pages):
        return "document"
    if not is_file_source(source):
        return "picture"
    file = MediaFile.of(source)
    head = file.head()
    if container_of(head) or is_playlist(head):
        return "video"
    if is_pdf(head) or (is_tiff(head) and _goes_on(file)):
        return "document"
    return "picture"


def media_count(source: FileSource | MediaFile) -> int:
    """A document's pages, or the frames of a clip or an animation. A still picture has one.

    Raises ImageError if the file is unreadable.
    """
    file = MediaFile.of(source)
    head = file.head()
    if container_of(head) or is_playlist(head):
        return open_reader(file).frame_count
    if is_pdf(head):
        return len(load_pages(file))
    with open_picture(file) as image:
        return count_frames(image, file.name)


def _goes_on(tiff: MediaFile) -> bool:
    """Whether there is more than a first page. If the rest is cut off, `load_pages` says so."""
    with suppress(ImageError), open_picture(tiff) as image:
        try:
            return count_frames(image, tiff.name) > 1
        except ImageError:
            return True
    return False
