"""Which clips and documents a run takes, and which of their frames and pages."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from mlx_vischat.errors import InvalidInputError
from mlx_vischat.media import load_pages, load_video, media_count, media_kind
from mlx_vischat.media.files import MediaFile, is_file_source
from mlx_vischat.media.pages import page_ranges
from mlx_vischat.media.signatures import PDF_EXTENSIONS, VIDEO_EXTENSIONS

_INCLUDABLE = {"video": VIDEO_EXTENSIONS, "pdf": PDF_EXTENSIONS}


@dataclass(frozen=True)
class MediaChoice:
    """`extensions` are taken from folders besides pictures. The rest are the options so named."""

    extensions: frozenset[str] = frozenset()
    fps: float | None = None
    max_frames: int | None = None
    pages: str | None = None

    def __post_init__(self) -> None:
        page_ranges(self.pages)

    def open(self, source: Any, page_side: int, every_page: bool) -> tuple[list[Any], str]:
        """What to show the model, one item a request, and a note if pages are left unused.

        Only headers are read. With `every_page`, each page of a document is an item.
        """
        if not is_file_source(source):
            return [source], ""
        file = MediaFile.of(source)
        kind = media_kind(file)
        if kind == "document":
            pages = load_pages(file, self.pages, long_side=page_side)
            if every_page:
                return [pages[index : index + 1] for index in range(len(pages))], ""
            if self.pages is not None or len(pages) == 1:
                return [pages], ""
            way_out = "Choose --pages, or --preset transcription for all"
            return [pages[:1]], f"only the first of its {len(pages):,} pages was used. {way_out}"
        wants_frames = self.fps is not None or self.max_frames is not None
        if kind == "video" or (wants_frames and media_count(file) > 1):
            return [load_video(file, self.fps, self.max_frames)], ""
        return [file], ""


def extensions_of(include: str | Iterable[str]) -> frozenset[str]:
    """The extensions that "video", "pdf" or both stand for."""
    kinds = re.findall(r"[^,\s]+", include) if isinstance(include, str) else list(include)
    if not set(kinds) <= _INCLUDABLE.keys():
        raise InvalidInputError(f"include is {include!r}. Give 'video', 'pdf' or 'video,pdf'.")
    return frozenset(extension for kind in kinds for extension in _INCLUDABLE[kind])
