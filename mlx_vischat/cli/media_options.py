"""The options that choose a clip's frames and a document's pages."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from mlx_vischat.errors import InvalidInputError
from mlx_vischat.media.files import MediaFile, included_extensions
from mlx_vischat.media.image.decode import load_image_rgb
from mlx_vischat.media.open import Media, MediaOptions, open_media
from mlx_vischat.media.pages import page_ranges

_PANEL = "Clips and documents"
_AS_TRAINED = "as the model was trained"


def open_named(name: str | os.PathLike[str], options: MediaOptions, as_clip: bool = False) -> Media:
    """Open a file that the user named, and decode it if it is a picture. "-" is standard input."""
    source = MediaFile("Standard input", sys.stdin.buffer.read()) if name == "-" else name
    media = open_media(source, options, as_clip=as_clip)
    return load_image_rgb(media) if isinstance(media, MediaFile) else media


def _checked_by(check: Callable[[str], object]) -> Callable[[str], str]:
    def checked(value: str) -> str:
        try:
            check(value)
        except InvalidInputError as error:
            raise typer.BadParameter(str(error)) from None
        return value

    return checked


def _checked_fps(fps: float | None) -> float | None:
    if fps is not None and not 0 < fps < math.inf:
        raise typer.BadParameter("Give a number above 0.")
    return fps


IncludeOption = Annotated[
    str,
    typer.Option(
        callback=_checked_by(included_extensions),
        show_default=False,
        metavar="KINDS",
        help="Also take these from folders: video, pdf or video,pdf.",
        rich_help_panel=_PANEL,
    ),
]
FpsOption = Annotated[
    float | None,
    typer.Option(
        callback=_checked_fps,
        help="Frames to take from each second of a clip.",
        show_default=_AS_TRAINED,
        rich_help_panel=_PANEL,
    ),
]
MaxFramesOption = Annotated[
    int | None,
    typer.Option(
        min=1,
        help="The most frames to take, spread over the clip.",
        show_default=_AS_TRAINED,
        rich_help_panel=_PANEL,
    ),
]
PagesOption = Annotated[
    str | None,
    typer.Option(
        callback=_checked_by(page_ranges),
        help="Pages of a PDF or a TIFF, such as 1-3,7.",
        show_default="all",
        rich_help_panel=_PANEL,
    ),
]
