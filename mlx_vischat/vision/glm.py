"""GLM-OCR's tower: Qwen2-VL's with RMS norms, and a projector of its own."""

from __future__ import annotations

import mlx.core as mx

from mlx_vischat.kernels.module import Module
from mlx_vischat.layers import FeedForward, LayerNorm, Linear
from mlx_vischat.media.image.geometry import DynamicSize, Sizing
from mlx_vischat.vision.blocks import BlockStyle
from mlx_vischat.vision.qwen import QwenTower
from mlx_vischat.vision.tower import TokenLimits, TowerConfig
from mlx_vischat.weights.loader import Weights

_TOKEN_LIMITS = (8, 4096)
_POST_NORM_EPS = 1e-5


class GlmMerger(Module):
    """ffn(gelu(norm(fc(convolution(cell)))))."""

    def __init__(self, weights: Weights, config: TowerConfig) -> None:
        super().__init__()
        self.kernels = weights.kernels
        kernel = weights.tensor("mm.patch_merger.weight", (None, config.width, 2, 2)).floats()
        width = len(kernel)
        by_patch = kernel.transpose(0, 2, 3, 1).reshape(width, -1)
        self.patch_merger = Linear(weights, "mm.patch_merger", width, None, weight=by_patch)
        self.fc = Linear(weights, "mm.model.fc", width, width)
        self.post_norm = LayerNorm(weights, "mm.post_norm", width, _POST_NORM_EPS)
        self.ffn = FeedForward(
            weights, config.activation, width, None, up="mm.up", down="mm.down", gate="mm.gate"
        )

    def __call__(self, cells: mx.array) -> mx.array:
        x = self.post_norm(self.fc(self.patch_merger(cells)).astype(mx.float32))
        return self.ffn(self.kernels.activate("exact_gelu", x))


class GlmTower(QwenTower):
    style = BlockStyle(uses_rms_norm=True)

    def load_merger(self, weights: Weights) -> Module:
        return GlmMerger(weights, self.config)

    def sizing(self, limits: TokenLimits) -> Sizing:
        return DynamicSize(self.cell, *limits.over(*_TOKEN_LIMITS), pads=True)
