"""The Qwen towers: 2's, 2.5's with windowed layers, and 3's with a position table and deepstack."""

from __future__ import annotations

import math

import mlx.core as mx
import numpy as np

from mlx_vischat.kernels.mlx.rotary import JointRotation
from mlx_vischat.kernels.module import Module
from mlx_vischat.layers import FeedForward, LayerNorm
from mlx_vischat.media.image.geometry import DynamicSize, Sizing
from mlx_vischat.vision.blocks import BlockStyle, Encoder, Windows, planar_rotary
from mlx_vischat.vision.tower import (
    CHANNELS,
    Steps,
    TokenLimits,
    Tower,
    TowerConfig,
    Trace,
    group_cells,
)
from mlx_vischat.weights.loader import Weights

_MERGE = 2
_PATCHES_A_CELL = _MERGE * _MERGE
_TOKEN_LIMITS = (8, 4096)
_ROPE_BASE = 10000.0
_WINDOW_PIXELS = 112


class QwenTower(Tower):
    """Qwen2-VL's. Patches travel in cells of 2 x 2, each of which becomes one row."""

    style = BlockStyle(may_swap_ffn_names=True)

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        config = self.config
        self.cell = config.patch * _MERGE
        self.own_limits = [
            weights.file.integer(key, 0, minimum=0) / self.cell**2 or tokens
            for key, tokens in zip(
                ("clip.vision.image_min_pixels", "clip.vision.image_max_pixels"),
                _TOKEN_LIMITS,
                strict=True,
            )
        ]
        # The two kernels are for a pair of frames. A picture is both frames.
        kernels = ("v.patch_embd.weight", "v.patch_embd.weight.1")
        self.patch_embd = self.patch_embedding(weights, *kernels)
        self.pair_embd = self.patch_embedding(weights, *kernels, paired=True)
        self.encoder = Encoder(weights, config, self.style)
        self.rotary = planar_rotary(_ROPE_BASE, config.head_size)
        self.merger = self.load_merger(weights)

    def load_merger(self, weights: Weights) -> Module:
        return _merger(weights, self.config, "mm.0", "mm.2")

    def sizing(self, limits: TokenLimits) -> Sizing:
        return DynamicSize(self.cell, *limits.over(*self.own_limits), ties_to_even=True)

    def grid(self, width: int, height: int) -> tuple[int, int]:
        return width // self.cell, height // self.cell

    def embed_patches(self, views: np.ndarray) -> mx.array:
        embedding = self.patch_embd if views.shape[-1] == CHANNELS else self.pair_embd
        return embedding(self.patches(views, self.config.patch))

    def rotation(self, rows: int, columns: int, cell_order: np.ndarray | slice) -> JointRotation:
        """For a grid of patches whose cells come in the given order."""
        by_cell = np.indices((rows, columns)).reshape(2, rows // _MERGE, _MERGE, -1, _MERGE)
        positions = by_cell.swapaxes(2, 3).reshape(2, -1, _PATCHES_A_CELL)[:, cell_order]
        return self.kernels.joint_rotation(self.rotary, positions.reshape(2, -1))

    def steps(self, views: np.ndarray, trace: Trace | None = None) -> Steps[mx.array]:
        x = self.embed_patches(views)
        rotation = self.rotation(x.shape[1], x.shape[2], slice(None))
        x = yield from self.encoder.steps(group_cells(x, _MERGE).flatten(1, 2), trace, rotation)
        return self.merger(_cells(x))


class Qwen25Tower(QwenTower):
    style = BlockStyle(uses_rms_norm=True, may_swap_ffn_names=True)

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        self.global_period = weights.file.integer("clip.vision.n_wa_pattern", minimum=0) or 1

    def steps(self, views: np.ndarray, trace: Trace | None = None) -> Steps[mx.array]:
        x = self.embed_patches(views)
        rows, columns = x.shape[1:3]
        window_side = max(1, _WINDOW_PIXELS // self.cell)
        order, windows = window_order(rows // _MERGE, columns // _MERGE, window_side)
        restore = mx.array(np.argsort(order))

        def trace_in_raster_order(index: int, patches: mx.array) -> None:
            if trace is not None:
                trace(index, _cells(patches)[:, restore].reshape(patches.shape))

        x = yield from self.encoder.steps(
            group_cells(x, _MERGE)[:, mx.array(order)].flatten(1, 2),
            trace_in_raster_order,
            self.rotation(rows, columns, order),
            lambda index: windows if (index + 1) % self.global_period else None,
        )
        return self.merger(_cells(x))[:, restore]


class DeepstackMerger(Module):
    def __init__(self, weights: Weights, config: TowerConfig, name: str) -> None:
        super().__init__()
        self.norm = LayerNorm(weights, f"{name}.norm", config.width * _PATCHES_A_CELL, config.eps)
        self.merger = _merger(weights, config, f"{name}.fc1", f"{name}.fc2")

    def __call__(self, patches: mx.array) -> mx.array:
        return self.merger(self.norm(_cells(patches)))


class Qwen3Tower(QwenTower):
    style = BlockStyle()

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        config, name = self.config, "v.position_embd.weight"
        self.table_side = math.isqrt(weights.tensor(name).shape[0])
        self.position_embd = weights.array(name, (self.table_side**2, config.width), mx.float32)
        self.deepstack = [
            DeepstackMerger(weights, config, f"v.deepstack.{index}")
            if f"v.deepstack.{index}.fc1.weight" in weights
            else None
            for index in range(config.layers)
        ]

    def embed_patches(self, views: np.ndarray) -> mx.array:
        x = super().embed_patches(views)
        rows, columns = x.shape[1:3]
        table = self.position_embd.reshape(self.table_side, self.table_side, -1)
        return x + _resample(_resample(table, rows).swapaxes(0, 1), columns).swapaxes(0, 1)

    def steps(self, views: np.ndarray, trace: Trace | None = None) -> Steps[mx.array]:
        slices = []

        def tap(index: int, patches: mx.array) -> None:
            if (merger := self.deepstack[index]) is not None:
                slices.append(merger(patches))
                mx.eval(slices[-1])
            if trace is not None:
                trace(index, patches)

        rows = yield from super().steps(views, tap)
        return mx.concatenate([rows, *slices], axis=-1)


def window_order(rows: int, columns: int, side: int) -> tuple[np.ndarray, Windows]:
    """An order of the cells in which each window is one run, and equal windows are neighbours."""
    row, column = np.indices((rows, columns)).reshape(2, -1) // side
    window = row * columns + column
    size = np.bincount(window)[window]
    sizes, cells = np.unique(size, return_counts=True)
    runs = [(int(n // s), int(s) * _PATCHES_A_CELL) for s, n in zip(sizes, cells, strict=True)]
    return np.lexsort((window, size)), runs


def _merger(weights: Weights, config: TowerConfig, up: str, down: str) -> FeedForward:
    return FeedForward(weights, "gelu", config.width * _PATCHES_A_CELL, None, up=up, down=down)


def _cells(patches: mx.array) -> mx.array:
    return patches.reshape(len(patches), -1, _PATCHES_A_CELL * patches.shape[-1])


def _resample(table: mx.array, length: int) -> mx.array:
    """Linear interpolation along the first axis, with both ends kept in place."""
    places = np.linspace(0, len(table) - 1, length)
    below, above = (mx.array(edge(places).astype(np.int32)) for edge in (np.floor, np.ceil))
    share = mx.array(places % 1, mx.float32)[:, None, None]
    return table[below] * (1 - share) + table[above] * share
