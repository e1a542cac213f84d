"""Pixtral's tower, which Mistral Small 3, Ministral 3 and LightOnOCR also use."""

from __future__ import annotations

import math

import mlx.core as mx
import numpy as np

from mlx_vischat.kernels.mlx.rotary import Rotary, geometric_periods
from mlx_vischat.layers import FeedForward, Linear, RMSNorm
from mlx_vischat.media.image.geometry import DynamicSize, LongestEdge, Sizing
from mlx_vischat.vision.blocks import BlockStyle, Encoder
from mlx_vischat.vision.tower import Steps, TokenLimits, Tower, Trace, group_cells
from mlx_vischat.weights.loader import Weights

_TOKEN_LIMITS = (8, 1024)
_ROPE_BASE = 10000.0


class LightOnTower(Tower):
    """Each cell of `merge` x `merge` patches becomes one row."""

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        config, file, width = self.config, weights.file, self.config.width
        self.merge = file.integer("clip.vision.spatial_merge_size", 1)
        self.cell = config.patch * self.merge
        self.long_side = file.integer("clip.vision.preproc_image_size", 0, minimum=0)
        self.image_size = file.integer("clip.vision.image_size")
        self.patch_embd = self.patch_embedding(weights, "v.patch_embd.weight")
        self.encoder = Encoder(weights, config, BlockStyle(uses_rms_norm=True))
        self.rotary = _alternating_rotary(config.head_size)
        self.patch_merger = None
        if self.merge > 1 or "mm.patch_merger.weight" in weights:
            self.input_norm = RMSNorm(weights, "mm.input_norm", width, config.eps, mx.float32)
            self.patch_merger = Linear(weights, "mm.patch_merger", width, width * self.merge**2)
        self.projector = FeedForward(weights, "gelu", width, None, up="mm.1", down="mm.2")

    def sizing(self, limits: TokenLimits) -> Sizing:
        long_side = self.long_side or self.image_size
        return LongestEdge(self.cell, *limits.over(0, math.inf), pads=True, long_side=long_side)

    def grid(self, width: int, height: int) -> tuple[int, int]:
        return width // self.cell, height // self.cell

    def steps(self, views: np.ndarray, trace: Trace | None = None) -> Steps[mx.array]:
        patches = self.patch_embd(self.patches(views, self.config.patch))
        positions = np.indices(patches.shape[1:3]).reshape(2, -1)
        rotation = self.kernels.joint_rotation(self.rotary, positions)
        x = yield from self.encoder.steps(patches.flatten(1, 2), trace, rotation)
        if self.patch_merger is not None:
            cells = group_cells(self.input_norm(x).reshape(patches.shape), self.merge)
            x = self.patch_merger(cells.swapaxes(2, 3).flatten(2))  # channel, row, column
        return self.projector(x)


class PixtralTower(LightOnTower):
    """A learned row, [IMG_BREAK], parts the lines of the grid."""

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        self.img_break = weights.array("v.token_embd.img_break", (self.projector.down.outputs,))

    def sizing(self, limits: TokenLimits) -> Sizing:
        if not self.long_side:
            return DynamicSize(self.cell, *limits.over(*_TOKEN_LIMITS), pads=True)
        tokens = limits.over(0, math.ceil(self.long_side / self.cell) ** 2)
        return LongestEdge(self.cell, *tokens, long_side=self.long_side, floors=True)

    def count_rows(self, width: int, height: int) -> int:
        columns, rows = self.grid(width, height)
        return (columns + 1) * rows - 1

    def steps(self, views: np.ndarray, trace: Trace | None = None) -> Steps[mx.array]:
        x = yield from super().steps(views, trace)
        lines = x.reshape(len(x), views.shape[1] // self.cell, -1, x.shape[-1])
        breaks = mx.broadcast_to(self.img_break, (*lines.shape[:2], 1, x.shape[-1]))
        return mx.concatenate([lines, breaks], axis=2).flatten(1, 2)[:, :-1]


def _alternating_rotary(head_size: int) -> Rotary:
    """Half of a head turns with the row, at every other period, and half with the column."""
    periods = geometric_periods(_ROPE_BASE, head_size // 2)
    axes = np.repeat([0, 1], head_size // 4)
    return Rotary(np.concatenate([periods[::2], periods[1::2]]), axes, adjacent=True)
