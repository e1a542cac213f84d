"""Files named on the command line or in a chat, added to a turn as what their content is."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass

from mlx_vischat.api.chat import Chat
from mlx_vischat.api.pair import Pair
from mlx_vischat.cli.output import note
from mlx_vischat.errors import ContextOverflowError, VischatError
from mlx_vischat.media import (
    Pages,
    VisionImage,
    VisionVideo,
    load_image_rgb,
    load_pages,
    load_video,
    media_count,
    media_kind,
)
from mlx_vischat.media.files import MediaFile
from mlx_vischat.media.image.formats import is_tiff

Media = VisionImage | VisionVideo | Pages

_SHARE_FOR_PAGES = 0.8  # Advice leaves the rest for tile labels, the question and the reply.


@dataclass(frozen=True)
class MediaChoice:
    """What `--fps`, `--max-frames` and `--pages` ask for."""

    fps: float | None
    max_frames: int | None
    pages: str | None

    def open(self, name: str | os.PathLike[str], as_clip: bool = False) -> Media:
        """Load a picture, or check a clip or a document. "-" is standard input."""
        file = (
            MediaFile("Standard input", sys.stdin.buffer.read())
            if name == "-"
            else MediaFile.of(name)
        )
        kind = media_kind(file)
        if kind == "document" or (self.pages is not None and is_tiff(file.head())):
            return load_pages(file, self.pages)
        wants_frames = self.fps is not None or self.max_frames is not None
        if as_clip or kind == "video" or (wants_frames and media_count(file) > 1):
            return load_video(file, self.fps, self.max_frames)
        return load_image_rgb(file)


def add_to_turn(pair: Pair, chat: Chat, media: Media) -> None:
    """Encode the media into the chat's open turn. A document's pages become pictures."""
    embedder = pair.require_embedder()
    if isinstance(media, VisionVideo):
        chat.add_user_video(media)
    elif isinstance(media, Pages):
        pages = media.at_size(embedder.page_side)
        _check_fit(pair, pages)
        try:
            for page in pages:
                chat.add_user_image(page)
        except (VischatError, KeyboardInterrupt):
            chat.discard_turn()  # Part of a document would pass for all of it.
            note("[the open turn was dropped, as not every page could be added]")
            raise
    else:
        chat.add_user_image(media)


def _check_fit(pair: Pair, pages: Pages) -> None:
    """Refuse before the tower has spent minutes on pages that can't all be used."""
    embedder, context = pair.require_embedder(), pair.model.context_length
    rows = fitting = 0
    for count, page in enumerate(pages, 1):
        rows += embedder.count_tokens(page.width, page.height)
        fitting += rows <= _SHARE_FOR_PAGES * context
        if rows >= context:
            raise ContextOverflowError(
                f"{pages.name}: {len(pages)} pages of about {rows // count:,} tokens each do not "
                f"fit in the context of {context:,}. {pages_advice(fitting)}"
            )


def pages_advice(fitting: int | None = None) -> str:
    fewer = f"up to {fitting}" if fitting else "fewer"
    return (
        f"Choose {fewer} pages with --pages, make each smaller with --max-image-tokens, or read "
        "them one at a time with `vischat caption --preset transcription`."
    )
