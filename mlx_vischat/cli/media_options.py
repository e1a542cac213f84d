"""The options that choose a clip's frames and a document's pages."""

from __future__ import annotations

import math
from typing import Annotated

import typer

from mlx_vischat.errors import InvalidInputError
from mlx_vischat.media.pages import page_ranges
from mlx_vischat.media.signatures import PDF_EXTENSIONS, VIDEO_EXTENSIONS

_PANEL = "Clips and documents"
_AS_TRAINED = "as the model was trained"
_INCLUDABLE = {"video": VIDEO_EXTENSIONS, "pdf": PDF_EXTENSIONS}


def included_extensions(include: str | None) -> frozenset[str]:
    """The extensions that `--include` adds to a folder run."""
    kinds = (include or "").lower().replace(",", " ").split()
    if not set(kinds) <= _INCLUDABLE.keys():
        raise typer.BadParameter("Give video, pdf or video,pdf.", param_hint="--include")
    return frozenset(extension for kind in kinds for extension in _INCLUDABLE[kind])


def _checked_fps(fps: float | None) -> float | None:
    if fps is not None and not 0 < fps < math.inf:
        raise typer.BadParameter("Give a number above 0.")
    return fps


def _checked_pages(pages: str | None) -> str | None:
    try:
        page_ranges(pages)
    except InvalidInputError as error:
        raise typer.BadParameter(str(error)) from None
    return pages


IncludeOption = Annotated[
    str | None,
    typer.Option(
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
        callback=_checked_pages,
        help="Pages of a PDF or a TIFF, such as 1-3,7.",
        show_default="all",
        rich_help_panel=_PANEL,
    ),
]
