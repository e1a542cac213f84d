"""An mmproj file, loaded: pictures in, soft tokens out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from mlx_vischat.errors import MemoryLimitError, require_count
from mlx_vischat.kernels import Kernels
from mlx_vischat.kernels.device import reporting_exhaustion, set_memory_limits
from mlx_vischat.media.decode import ImageSource, load_image_rgb
from mlx_vischat.media.geometry import PreparedImage
from mlx_vischat.vision.families import family_of_mmproj
from mlx_vischat.vision.soft_tokens import NO_GRID, SoftTokens
from mlx_vischat.vision.tower import TokenLimits, Trace
from mlx_vischat.weights.gguf_file import GGUFFile
from mlx_vischat.weights.loader import Weights
from mlx_vischat.weights.memory import require_memory


class VisionEmbedder:
    def __init__(self, file: GGUFFile, kernels: Kernels, limits: TokenLimits) -> None:
        self._family = family_of_mmproj(file)
        require_memory([file], kernels)
        set_memory_limits()
        self.file, self.kernels = file, kernels
        self.family = self._family.name
        self.tower = self._family.tower(Weights(file, kernels))
        self.sizing = self.tower.sizing(limits)

    def encode_image(self, image: ImageSource, *, trace: Trace | None = None) -> SoftTokens:
        return self.encode_prepared([self.prepare(image)], trace=trace)[0]

    def prepare(self, image: ImageSource) -> PreparedImage:
        """Decode and resize. This uses no MLX, so worker threads can run it ahead."""
        return self.sizing.prepare(load_image_rgb(image))

    def count_tokens(self, width: int, height: int) -> int:
        """How many rows a picture of this size becomes."""
        sizes = self.sizing.view_sizes(
            require_count("width", width), require_count("height", height)
        )
        grids = (self.tower.grid(*size) for size in sizes)
        return sum(columns * rows for columns, rows in grids)

    def encode_prepared(
        self, pictures: Sequence[PreparedImage], *, trace: Trace | None = None
    ) -> list[SoftTokens]:
        """Views of one size share passes through the tower, within its memory budget."""
        views = [view for picture in pictures for view in picture.views]
        if trace is None:
            encoded = iter(self._encode_views(views))
        else:
            encoded = (self.tower(view[None], trace)[0] for view in views)
        return [
            self._soft_tokens(picture, [next(encoded) for _ in picture.views])
            for picture in pictures
        ]

    def _encode_views(self, views: list[np.ndarray]) -> list[mx.array]:
        # Equal views, such as blank tiles, or a lone tile and its overview, are encoded once.
        first_seen: dict[tuple[tuple[int, ...], bytes], int] = {}
        originals = [first_seen.setdefault((v.shape, v.tobytes()), i) for i, v in enumerate(views)]
        by_shape = defaultdict(list)
        for (shape, _), index in first_seen.items():
            by_shape[shape].append(index)
        order, batches = [], []
        for (height, width, _), indices in by_shape.items():
            patches = height * width // self.tower.config.patch**2
            step = max(1, self.kernels.tower_patches // patches)
            order += indices
            for start in range(0, len(indices), step):
                batches.append(np.stack([views[index] for index in indices[start : start + step]]))
        passes = self.kernels.run_passes(self._run_tower, batches)
        encoded = dict(zip(order, (rows for batch in passes for rows in batch), strict=True))
        return [encoded[index] for index in originals]

    def _run_tower(self, views: np.ndarray) -> mx.array:
        try:
            with reporting_exhaustion():
                rows = self.tower(views)
                mx.eval(rows)
        except MemoryLimitError:
            if len(views) == 1:
                raise
            rows = mx.concatenate([self._run_tower(view[None]) for view in views])
            mx.eval(rows)
        return rows

    def _soft_tokens(self, picture: PreparedImage, rows: list[mx.array]) -> SoftTokens:
        height, width, _ = picture.views[0].shape
        return SoftTokens(
            mx.concatenate(rows),
            self.tower.grid(width, height) if self._family.uses_mrope else NO_GRID,
            picture.tile_grid if self._family.is_tiled else None,
            self.family,
        )
