"""An mmproj file, loaded: pictures and clips in, soft tokens out."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import mlx.core as mx
import numpy as np

from mlx_vischat.errors import InvalidInputError, MemoryLimitError, require_count
from mlx_vischat.kernels import Kernels
from mlx_vischat.kernels.device import reporting_exhaustion, require_own_process, set_memory_limits
from mlx_vischat.media.files import FileSource, MediaFile
from mlx_vischat.media.image.decode import ImageSource, load_image_rgb
from mlx_vischat.media.image.geometry import NO_TILES, Grid
from mlx_vischat.media.open import Media, open_media
from mlx_vischat.media.pages import PAGE_SIDE, Pages
from mlx_vischat.media.sound import Audio
from mlx_vischat.media.video.clip import VisionVideo
from mlx_vischat.vision.clips import ClipSizing
from mlx_vischat.vision.families import family_of_mmproj
from mlx_vischat.vision.soft_tokens import NO_GRID, SoftTokens, Timeline
from mlx_vischat.vision.tower import Steps, TokenLimits, Trace, finish
from mlx_vischat.weights.gguf_file import GGUFFile
from mlx_vischat.weights.loader import Weights, require_memory

_LEAST_PAGE_SIDE = 1024  # Small print comes out better if it is rendered larger and scaled down.

Item = TypeVar("Item")


@dataclass(frozen=True, eq=False)
class Prepared:
    """A picture, a clip or a sound, made ready for its tower. It will become `rows` rows."""

    views: tuple[np.ndarray, ...] = field(repr=False)
    """uint8 [height, width, 3] in prompt order. A pair of frames has 6 channels. A sound has its
    front end's pieces."""
    rows: int
    tile_grid: Grid = NO_TILES
    timeline: Timeline | None = field(default=None, repr=False)
    seconds: float | None = None
    sound: Prepared | None = None
    is_muted: bool = False
    """These three are as in `SoftTokens`."""
    view_digests: tuple[bytes, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "view_digests", tuple(map(_digest, self.views)))

    @property
    def digest(self) -> bytes:
        """A hash of everything that decides its soft tokens, for use as a cache key."""
        layout = repr((self.tile_grid, self.timeline, self.seconds, self.is_muted)).encode()
        layout += self.sound.digest if self.sound else b""
        return hashlib.sha256(b"".join([layout, *self.view_digests])).digest()


class VisionEmbedder:
    """The vision half of a model, from `load_vision_embedder` or `pair.embedder`."""

    def __init__(self, file: GGUFFile, kernels: Kernels, limits: TokenLimits) -> None:
        self._family = family_of_mmproj(file)
        require_memory([file], kernels)
        set_memory_limits()
        self.file, self.kernels = file, kernels
        self.family = self._family.name
        self.tower = self._family.tower(Weights(file, kernels))
        self.sizing = self.tower.sizing(limits)
        self._limits = limits
        self._clips = ClipSizing(self._family.video_format(file), self.tower, limits)

    def __repr__(self) -> str:
        return f"VisionEmbedder({self.file.path.name!r}, family={self.family!r})"

    @property
    def version(self) -> int:
        """It rises whenever the weights are changed."""
        return self.tower.version

    def encode_image(self, image: ImageSource, *, trace: Trace | None = None) -> SoftTokens:
        """The soft tokens of anything that `load_image_rgb` takes. Raises ImageError.

        `trace` receives each tower layer's output.
        """
        return self.encode_prepared([self.prepare(load_image_rgb(image))], trace=trace)[0]

    def encode_video(
        self,
        video: VisionVideo | FileSource,
        *,
        max_rows: int | None = None,
        trace: Trace | None = None,
    ) -> SoftTokens:
        """The soft tokens of a VisionVideo, or of anything that `load_video` takes.

        `.rows` holds every frame's rows, in order, and `max_rows` is as in `prepare`.
        Raises ImageError.
        """
        clip = open_media(video, as_clip=True)
        return self.encode_prepared([self.prepare(clip, max_rows)], trace=trace)[0]

    def prepare(
        self,
        image: ImageSource | Media,
        max_rows: int | None = None,
        room: int | None = None,
    ) -> Prepared:
        """Decode and resize a picture or a clip. This uses no MLX, so worker threads can run it.

        `max_rows` scales the result down, as far as the family allows; for a clip it is 16,384
        by default. `room` is the number of tokens left in the context, of which a clip takes at
        most three quarters. Raises ImageError.
        """
        if max_rows is not None:
            max_rows = require_count("max_rows", max_rows)
        source = open_media(image)
        if isinstance(source, Pages):  # Of several pages, `load_image_rgb` takes one or refuses.
            source = (
                source.with_default_side(self.page_side)[0] if len(source) == 1 else source.file
            )
        if isinstance(source, Audio):
            return self._prepare_sound(source, room)
        if isinstance(source, VisionVideo):
            return self._prepare_clip(source, max_rows, room)
        picture, sizing = load_image_rgb(source), self.sizing
        if max_rows is not None and self.count_tokens(picture.width, picture.height) > max_rows:
            least = self._limits.least and min(self._limits.least, max_rows)
            sizing = self.tower.sizing(TokenLimits(least, max_rows))
        resized = sizing.prepare(picture)
        return Prepared(resized.views, self._count_rows(resized.views), resized.tile_grid)

    def count_tokens(self, width: int, height: int) -> int:
        """How many rows a picture of this size becomes."""
        sizes = self.sizing.view_sizes(
            require_count("width", width), require_count("height", height)
        )
        return sum(self.tower.count_rows(*size) for size in sizes)

    @property
    def page_side(self) -> int:
        """The `long_side` for `load_pages` that gives this model all the detail that it takes."""
        return min(max(self.sizing.page_side(), _LEAST_PAGE_SIDE), PAGE_SIDE)

    def encode_prepared(
        self, pictures: Sequence[Prepared], *, trace: Trace | None = None
    ) -> list[SoftTokens]:
        """The soft tokens of each result of `prepare`. Raises MemoryLimitError."""
        return finish(self.encode_steps(pictures, trace))

    def encode_steps(
        self, media: Sequence[Prepared], trace: Trace | None = None
    ) -> Steps[list[SoftTokens]]:
        """`encode_prepared` as a generator that yields after each layer of the tower.

        Views of one size share passes, within the tower's memory budget. Equal views, such as
        blank tiles or the frames of a still scene, are encoded once.
        """
        require_own_process()
        self.file.require_unchanged()
        if trace is not None:
            return [
                self.soft_tokens(one, [self.tower(view[None], trace)[0] for view in one.views])
                for one in media
            ]
        views = {
            digest: view
            for one in media
            for digest, view in zip(one.view_digests, one.views, strict=True)
        }
        encoded: dict[bytes, mx.array] = {}
        for batch in self._batches(views):
            rows = yield from self._pass(np.stack([views[digest] for digest in batch]))
            encoded.update(zip(batch, rows, strict=True))
            yield
        return [
            self.soft_tokens(one, [encoded[digest] for digest in one.view_digests]) for one in media
        ]

    def _prepare_clip(self, video: VisionVideo, max_rows: int | None, room: int | None) -> Prepared:
        sound = None if video.sound is None else self._prepare_track(video.sound, room)
        if isinstance(sound, str):
            (video.file or MediaFile("The clip", b"")).warn(f"its sound was left out, as {sound}.")
            sound = None
        heard = sound.rows if sound else 0
        frames, timeline = self._clips.prepare(video, max_rows, room and room - heard)
        rows, is_muted = self._count_rows(frames) + heard, video.has_sound and sound is None
        return Prepared(tuple(frames), rows, timeline=timeline, sound=sound, is_muted=is_muted)

    def _prepare_track(self, track: Audio, room: int | None) -> Prepared | str:
        """A clip's sound, or why it is left out."""
        return "this model can't hear"

    def _prepare_sound(self, sound: Audio, room: int | None) -> Prepared:
        raise cannot_hear(sound.name)

    def _batches(self, views: dict[bytes, np.ndarray]) -> list[list[bytes]]:
        """The views of each pass. A view too large for a pass runs alone."""
        by_shape = defaultdict(list)
        for digest, view in views.items():
            by_shape[view.shape].append(digest)
        batches = []
        for (height, width, _), digests in by_shape.items():
            patches = height * width // self.tower.config.patch**2
            batches += _chunks(digests, max(1, self.kernels.tower_patches // patches))
        return batches

    def _pass(self, views: np.ndarray) -> Steps[mx.array]:
        try:
            with reporting_exhaustion():
                rows = yield from self.tower.steps(views)
                mx.eval(rows)
        except MemoryLimitError:
            if len(views) == 1:
                raise
            singles = []
            for view in views:
                singles.append((yield from self._pass(view[None])))
            rows = mx.concatenate(singles)
            mx.eval(rows)
        return rows

    def _count_rows(self, views: Sequence[np.ndarray]) -> int:
        return sum(self.tower.count_rows(view.shape[1], view.shape[0]) for view in views)

    def soft_tokens(self, media: Prepared, rows: list[mx.array]) -> SoftTokens:
        """From the tower's output for each view."""
        height, width, _ = media.views[0].shape
        return SoftTokens(
            mx.concatenate(rows),
            self.tower.grid(width, height) if self._family.uses_mrope else NO_GRID,
            media.tile_grid if self._family.is_tiled and media.timeline is None else None,
            self.family,
            media.timeline,
            is_muted=media.is_muted,
        )


def cannot_hear(subject: str) -> InvalidInputError:
    return InvalidInputError(
        f"{subject}: this model can't hear. Use one that can: gemma4-e2b, gemma4-e4b, gemma4-12b, "
        "Qwen2.5-Omni, Qwen3-Omni or Qwen3-ASR."
    )


def _digest(view: np.ndarray) -> bytes:
    content = hashlib.sha256(repr(view.shape).encode())
    content.update(np.ascontiguousarray(view).data)
    return content.digest()


def _chunks(items: list[Item], size: int) -> list[list[Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
