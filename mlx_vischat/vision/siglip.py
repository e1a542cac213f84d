"""The SigLIP tower, with Gemma 3's pooling projector or SmolVLM's pixel shuffle."""

from __future__ import annotations

import mlx.core as mx
import numpy as np

from mlx_vischat.layers import Linear, RMSNorm
from mlx_vischat.media.image.geometry import FixedSquare, Sizing, Tiles
from mlx_vischat.vision.blocks import BlockStyle, Encoder
from mlx_vischat.vision.tower import Steps, TokenLimits, Tower, Trace, group_cells
from mlx_vischat.weights.gguf_header import corrupt
from mlx_vischat.weights.loader import Weights

_MAX_LONG_SIDE = 16384


class SiglipTower(Tower):
    def __init__(self, weights: Weights, default_merge: int | None) -> None:
        super().__init__(weights)
        config, file = self.config, weights.file
        self.side = file.integer("clip.vision.image_size", minimum=config.patch)
        self.merge = file.integer("clip.vision.projector.scale_factor", default_merge)
        self.patches_a_side = self.side // config.patch
        self.patch_embd = self.patch_embedding(weights, "v.patch_embd.weight")
        self.position_embd = weights.array(
            "v.position_embd.weight", (self.patches_a_side**2, config.width), mx.float32
        )
        self.encoder = Encoder(weights, config, BlockStyle(may_swap_ffn_names=True))

    def features(self, views: np.ndarray, trace: Trace | None) -> Steps[mx.array]:
        """[views, rows, columns, width]."""
        x = self.patch_embd(self.patches(views, self.config.patch))
        encoded = yield from self.encoder.steps(x.flatten(1, 2) + self.position_embd, trace)
        return encoded.reshape(x.shape)


class Gemma3Tower(SiglipTower):
    def __init__(self, weights: Weights) -> None:
        super().__init__(weights, default_merge=4)
        width = self.config.width
        self.norm = RMSNorm(weights, "mm.soft_emb_norm", width, self.config.eps, mx.float32)
        transposed = weights.tensor("mm.input_projection.weight", (width, None)).floats()
        self.projection = Linear(weights, "mm.input_projection", None, width, weight=transposed.T)

    def sizing(self, limits: TokenLimits) -> Sizing:
        return FixedSquare(self.side)

    def grid(self, width: int, height: int) -> tuple[int, int]:
        return self.patches_a_side // self.merge, self.patches_a_side // self.merge

    def steps(self, views: np.ndarray, trace: Trace | None = None) -> Steps[mx.array]:
        whole = self.patches_a_side - self.patches_a_side % self.merge
        x = yield from self.features(views, trace)
        cells = group_cells(x[:, :whole, :whole], self.merge)
        return self.projection(self.norm(cells.mean(axis=2)))


class SmolVLMTower(SiglipTower):
    def __init__(self, weights: Weights) -> None:
        super().__init__(weights, default_merge=None)
        self.long_side = weights.file.integer("clip.vision.preproc_image_size", 0, minimum=0)
        if self.long_side > _MAX_LONG_SIDE:
            raise corrupt(self.path, f"it scales pictures to {self.long_side:,} pixels")
        self.cells_a_side = -(-self.patches_a_side // self.merge)
        self.projection = Linear(weights, "mm.model.fc", None, self.config.width * self.merge**2)

    def sizing(self, limits: TokenLimits) -> Sizing:
        rows = self.cells_a_side**2
        max_views = None if limits.most is None else max(1, limits.most // rows)
        return Tiles(self.side, self.long_side or None, max_views)

    def grid(self, width: int, height: int) -> tuple[int, int]:
        return self.cells_a_side, self.cells_a_side

    def steps(self, views: np.ndarray, trace: Trace | None = None) -> Steps[mx.array]:
        missing = (0, -self.patches_a_side % self.merge)
        x = yield from self.features(views, trace)
        x = mx.pad(x, [(0, 0), missing, missing, (0, 0)])
        return self.projection(group_cells(x, self.merge).flatten(2))
