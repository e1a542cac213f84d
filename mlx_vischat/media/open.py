"""The one entrance for media: tell what a source holds, by its content, and open it as that."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from PIL import Image

from mlx_vischat.errors import ImageError
from mlx_vischat.media import ffmpeg
from mlx_vischat.media.files import (
    MediaFile,
    container_of,
    is_file_source,
    is_pdf,
    is_playlist,
    time_span,
)
from mlx_vischat.media.image.decode import VisionImage, decode_picture, load_image_rgb, open_picture
from mlx_vischat.media.image.formats import count_frames, is_tiff
from mlx_vischat.media.pages import Pages, load_pages, page_ranges
from mlx_vischat.media.sound import Audio, load_audio
from mlx_vischat.media.video.clip import VisionVideo, load_video

Media: TypeAlias = MediaFile | VisionImage | VisionVideo | Pages | Audio
"""A MediaFile here is a picture that is not decoded yet."""


@dataclass(frozen=True)
class MediaOptions:
    """Which part of a clip, a recording or a document to take."""

    fps: float | None = None
    max_frames: int | None = None
    pages: str | None = None
    start: float | None = None
    end: float | None = None
    no_sound: bool = False

    def __post_init__(self) -> None:
        page_ranges(self.pages)
        time_span(self.start, self.end)


def open_media(source: Any, options: MediaOptions | None = None, *, as_clip: bool = False) -> Media:
    """Open a path, bytes, a binary file, a PIL image or an array. Only a file's headers are read.

    An animation is a picture, unless `as_clip` or the options ask for frames. What is already open
    is returned as it is. Raises ImageError, and InvalidInputError for pages that the file lacks.
    """
    if isinstance(source, VisionVideo) or (isinstance(source, Pages | Audio) and not as_clip):
        return source
    if not (as_clip or is_file_source(source)):
        return load_image_rgb(source)
    options = options or MediaOptions()
    file = MediaFile.of(source, "clip" if as_clip else "picture")
    kind = "video" if as_clip else media_kind(file)
    if isinstance(source, bytes) and not as_clip:
        file = MediaFile.of(source, kind)  # Errors then call it by its kind.
    if kind == "document" or (kind == "picture" and options.pages and is_tiff(file.head())):
        return load_pages(file, options.pages)
    if kind == "sound":
        return load_audio(file, options.start, options.end)
    frames = options.fps, options.max_frames, options.start, options.end
    wants_frames = any(option is not None for option in frames)
    if kind == "video" or (wants_frames and _has_several_frames(file)):
        return load_video(file, *frames, sound=not options.no_sound)
    return file


def file_of(media: object) -> MediaFile | None:
    """The file that open media are read from, if any."""
    return media if isinstance(media, MediaFile) else getattr(media, "file", None)


def media_kind(source: object) -> Literal["picture", "video", "sound", "document"]:
    """What a path or bytes hold. Raises ImageError if the file can't be opened.

    A document is a PDF, or a TIFF of several pages. Anything unknown counts as a picture, so that
    `load_image_rgb` says what is wrong with it.
    """
    file = MediaFile.of(source)
    head = file.head()
    if container_of(head):
        with suppress(ImageError), ffmpeg.open_container(file) as container:
            if ffmpeg.video_stream(container) is None and container.streams.audio:
                return "sound"
        return "video"
    if is_playlist(head):
        return "video"
    if is_pdf(head) or (is_tiff(head) and _has_several_frames(file)):
        return "document"
    return "picture"


def load_thumbnail(source: object, side: int) -> Image.Image:
    """A picture, one frame of a clip, or a document's first page, at most `side` pixels a side."""
    file = MediaFile.of(source)
    match open_media(file):
        case Pages() as pages:
            return pages.with_default_side(side)[0].thumbnail(side)
        case Audio():
            raise ImageError(f"{file.name}: a recording has no picture.")
        case VisionVideo():
            return load_video(file, max_frames=1).frames[0].thumbnail(side)
    return decode_picture(file, draft_side=side).thumbnail(side)


def _has_several_frames(file: MediaFile) -> bool:
    with suppress(ImageError), open_picture(file) as image:
        try:
            return count_frames(image, file.name) > 1
        except ImageError:  # It is cut off after the first, which `load_pages` will report.
            return True
    return False
