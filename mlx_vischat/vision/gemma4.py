"""Gemma 4's two encoders: a ViT with 2D RoPE, and the 12B model's embedder with no tower."""

from __future__ import annotations

import math

import mlx.core as mx
import numpy as np

from mlx_vischat.errors import ImageError
from mlx_vischat.kernels.mlx.rotary import JointRotation
from mlx_vischat.layers import LayerNorm, Linear
from mlx_vischat.media.image.geometry import DynamicSize, Sizing
from mlx_vischat.vision.blocks import BlockStyle, Encoder, planar_rotary
from mlx_vischat.vision.tower import CHANNELS, Steps, TokenLimits, Tower, Trace, group_cells
from mlx_vischat.weights.loader import Weights

_TOKEN_LIMITS = (70, 1120)
_ROPE_BASE = 100.0
_PATCH_NORM_EPS = 1e-5
_STYLE = BlockStyle(
    uses_rms_norm=True, activation="gelu", attention_scale=1.0, normalises_values=True
)


class Gemma4Encoder(Tower):
    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        width = self.config.width
        self.merge = weights.file.integer("clip.vision.projector.scale_factor", 3)
        self.cell = self.config.patch * self.merge
        self.position_embd = weights.array("v.position_embd.weight", (2, None, width))
        self.projection = Linear(weights, "mm.input_projection", None, width)

    def sizing(self, limits: TokenLimits) -> Sizing:
        return DynamicSize(self.cell, *limits.over(*_TOKEN_LIMITS), ties_to_even=False)

    def grid(self, width: int, height: int) -> tuple[int, int]:
        return width // self.cell, height // self.cell

    def add_positions(self, x: mx.array) -> mx.array:
        rows, columns = x.shape[1:3]
        if max(rows, columns) > self.position_embd.shape[1]:
            raise ImageError(
                f"The picture is {columns} by {rows} patches, and {self.path} has positions for "
                f"{self.position_embd.shape[1]} a side. Crop it, or lower max_tokens."
            )
        return x + self.position_embd[0, :columns] + self.position_embd[1, :rows, None]

    def project(self, x: mx.array) -> mx.array:
        return self.projection(self.kernels.rms_norm(x, None, self.config.eps))


class Gemma4Tower(Gemma4Encoder):
    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        config = self.config
        self.patch_embd = self.patch_embedding(weights, "v.patch_embd.weight")
        self.encoder = Encoder(weights, config, _STYLE)
        self.rotary = planar_rotary(_ROPE_BASE, config.head_size)
        self.std_bias = weights.optional("v.std_bias", (config.width,), mx.float32)
        self.std_scale = weights.optional("v.std_scale", (config.width,), mx.float32)

    def steps(self, views: np.ndarray, trace: Trace | None = None) -> Steps[mx.array]:
        x = self.add_positions(self.patch_embd(2 * self.patches(views, self.config.patch) - 1))
        encoded = yield from self.encoder.steps(
            x.flatten(1, 2), trace, self._rotation(*x.shape[1:3])
        )
        x = group_cells(encoded.reshape(x.shape), self.merge).mean(axis=2) * math.sqrt(
            self.config.width
        )
        if self.std_bias is not None and self.std_scale is not None:
            x = (x - self.std_bias) * self.std_scale
        return self.project(x)

    def _rotation(self, rows: int, columns: int) -> JointRotation:
        y, x = np.indices((rows, columns)).reshape(2, -1)
        turn = self.kernels.joint_rotation(self.rotary, np.stack([x, y]))

        def pair_across_halves(heads: mx.array) -> mx.array:
            # The model pairs values within each half of a head. Swapping the middle quarters
            # pairs them across it, and Q and K need no swapping back: their product is the same.
            quarters = heads.reshape(*heads.shape[:-1], 2, 2, -1).swapaxes(-2, -3)
            return quarters.reshape(heads.shape)

        return lambda *arrays: turn(*map(pair_across_halves, arrays))


class Gemma4Unified(Gemma4Encoder):
    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        width, values = self.config.width, CHANNELS * self.cell**2
        self.patch_embd = Linear(weights, "v.patch_embd", width, values, dtype=mx.float32)
        self.pixel_norm, self.patch_norm, self.position_norm = (
            LayerNorm(weights, f"v.patch_norm.{number}", size, _PATCH_NORM_EPS)
            for number, size in ((1, values), (2, width), (3, width))
        )

    def steps(self, views: np.ndarray, trace: Trace | None = None) -> Steps[mx.array]:
        x = self.patch_norm(self.patch_embd(self.pixel_norm(self.patches(views, self.cell))))
        yield
        return self.project(self.position_norm(self.add_positions(x))).flatten(1, 2)
