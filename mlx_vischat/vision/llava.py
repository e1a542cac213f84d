"""LLaVA, as JoyCaption has it: a SigLIP or CLIP tower on one square, then a two-layer projector."""

from __future__ import annotations

from dataclasses import replace

import mlx.core as mx
import numpy as np
from PIL.Image import Resampling

from mlx_vischat.errors import UnsupportedModelError
from mlx_vischat.layers import FeedForward
from mlx_vischat.media.image.geometry import FixedSquare, Sizing
from mlx_vischat.vision.blocks import BlockStyle, Encoder
from mlx_vischat.vision.tower import Steps, TokenLimits, Tower, Trace
from mlx_vischat.weights.gguf_file import GGUFFile
from mlx_vischat.weights.loader import Weights

_BACKGROUND = (122, 116, 104)  # CLIP's mean pixel


class LlavaTower(Tower):
    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        config = self.config = replace(self.config, layers=_feature_layer(weights.file))
        self.side = weights.file.integer("clip.vision.image_size", minimum=config.patch)
        self.patch_embd = self.patch_embedding(weights, "v.patch_embd.weight")
        self.class_embd = weights.optional("v.class_embd", (config.width,), mx.float32)
        rows = (self.side // config.patch) ** 2 + (self.class_embd is not None)
        self.position_embd = weights.array(
            "v.position_embd.weight", (rows, config.width), mx.float32
        )
        self.encoder = Encoder(weights, config, BlockStyle(may_swap_ffn_names=True))
        self.projector = FeedForward(weights, "gelu", config.width, None, up="mm.0", down="mm.2")

    def sizing(self, limits: TokenLimits) -> Sizing:
        return FixedSquare(self.side, Resampling.BICUBIC, _BACKGROUND)

    def grid(self, width: int, height: int) -> tuple[int, int]:
        return self.side // self.config.patch, self.side // self.config.patch

    def steps(self, views: np.ndarray, trace: Trace | None = None) -> Steps[mx.array]:
        x = self.patch_embd(self.patches(views, self.config.patch)).flatten(1, 2)
        count = x.shape[1]
        if self.class_embd is not None:
            # As in llama.cpp, CLIP's class row goes last, and yet the first row is dropped.
            x = mx.concatenate([x, mx.tile(self.class_embd, (len(x), 1, 1))], axis=1)
        x = yield from self.encoder.steps(x + self.position_embd, trace)
        return self.projector(x[:, -count:])


def _feature_layer(file: GGUFFile) -> int:
    """How many blocks run: all but the last, unless the file says."""
    blocks = file.integer("clip.vision.block_count")
    layers = np.ravel(file.metadata.get("clip.vision.feature_layer", ())).tolist() or [blocks - 1]
    if len(layers) > 1 or layers[0] not in range(blocks + 1):
        raise UnsupportedModelError(
            f"{file.path} takes its features from the layers {layers} of {blocks}, and only one "
            "layer is supported. Use a LLaVA 1.5 or JoyCaption mmproj."
        )
    return int(layers[0])
