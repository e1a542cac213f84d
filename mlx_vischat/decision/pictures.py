"""A context's pictures, from their sources to soft tokens."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Sequence
from dataclasses import dataclass

from mlx_vischat.decision.debug import trace
from mlx_vischat.decision.request import Picture
from mlx_vischat.decision.wire_images import decode_picture
from mlx_vischat.errors import ImageError, InvalidInputError
from mlx_vischat.media.decode import VisionImage, load_image_rgb
from mlx_vischat.media.geometry import PreparedImage
from mlx_vischat.prompt.prompter import Prompter
from mlx_vischat.runtime.caches import ByteBoundedCache
from mlx_vischat.vision.embedder import VisionEmbedder
from mlx_vischat.vision.soft_tokens import SoftTokens


@dataclass(frozen=True, eq=False)
class Resized:
    """A picture that waits for the tower. Its full-size pixels are already dropped."""

    digest: str
    prepared: PreparedImage
    rows: int

    def __len__(self) -> int:
        return self.rows


class PictureEncoder:
    """Keeps soft tokens by content, so that a second question about a picture is quick."""

    def __init__(
        self, prompter: Prompter, embedder: VisionEmbedder | None, cache_bytes: int
    ) -> None:
        self._prompter, self._embedder = prompter, embedder
        self._encoded: ByteBoundedCache[str, SoftTokens] = ByteBoundedCache(cache_bytes)
        self._lock = threading.Lock()

    def check(self, picture: Picture) -> None:
        if isinstance(picture.data, SoftTokens):
            try:
                self._prompter.check_whole_picture(picture.data)
            except InvalidInputError as error:
                raise InvalidInputError(f"{picture.name}: {error}") from None
        elif self._embedder is None:
            raise InvalidInputError(
                f"{picture.name} is a picture, and the model has no mmproj. Leave it out, "
                "or load the model with --mmproj (mmproj= in Python)."
            )

    def read(self, picture: Picture) -> Resized | SoftTokens:
        """Safe on any thread. A file whose bytes are known is not even decoded."""
        if isinstance(picture.data, SoftTokens):
            return picture.data
        if callable(picture.data):
            return picture.data()
        assert self._embedder is not None
        image = None if isinstance(picture.data, bytes) else _pixels(picture)
        digest = image.digest if image else hashlib.sha256(picture.data).hexdigest()
        if (known := self._known(digest)) is not None:
            return known
        image = image or _pixels(picture)
        rows = self._embedder.count_tokens(image.width, image.height)
        return Resized(digest, self._embedder.prepare(image), rows)

    def encode(self, pictures: Sequence[Resized]) -> dict[str, SoftTokens]:
        """By digest. The embedder batches within its budget, and falls back to one at a time."""
        known = {one.digest: soft for one in pictures if (soft := self._known(one.digest))}
        distinct = {one.digest: one.prepared for one in pictures if one.digest not in known}
        if not distinct:
            return known
        assert self._embedder is not None
        trace(f"encoding: views {[len(prepared.views) for prepared in distinct.values()]}")
        encoded = self._embedder.encode_prepared(list(distinct.values()))
        with self._lock:
            for digest, soft in zip(distinct, encoded, strict=True):
                self._encoded.put(digest, soft, soft.rows.nbytes)
        return known | dict(zip(distinct, encoded, strict=True))

    def _known(self, digest: str) -> SoftTokens | None:
        with self._lock:
            return self._encoded.get(digest)


def _pixels(picture: Picture) -> VisionImage:
    if isinstance(picture.data, bytes):
        return decode_picture(picture.data, picture.name)
    try:
        return load_image_rgb(picture.data)
    except ImageError as error:
        if str(error).startswith(picture.name):
            raise
        raise ImageError(f"{picture.name}: {error}") from error
