"""What every tower shares: its config, and cutting pixels into normalised patches."""

from __future__ import annotations

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

import mlx.core as mx
import numpy as np

from mlx_vischat.kernels.module import Module
from mlx_vischat.kernels.specs import Activation
from mlx_vischat.layers import Linear
from mlx_vischat.media.image.geometry import Sizing
from mlx_vischat.weights.gguf_file import GGUFFile
from mlx_vischat.weights.gguf_header import corrupt
from mlx_vischat.weights.loader import Weights

Result = TypeVar("Result")
Steps: TypeAlias = Generator[None, None, Result]
"""Yields after each piece of work, and returns the result."""


def finish(steps: Steps[Result]) -> Result:
    """Run all the pieces."""
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value


Trace = Callable[[int, mx.array], None]
"""Receives each layer's index and its output, [views, patches, width]."""

CHANNELS = 3


@dataclass(frozen=True)
class EncoderConfig:
    width: int
    layers: int
    heads: int
    eps: float
    activation: Activation

    @property
    def head_size(self) -> int:
        return self.width // self.heads


@dataclass(frozen=True)
class TowerConfig(EncoderConfig):
    patch: int
    mean: np.ndarray
    std: np.ndarray

    @classmethod
    def read(cls, file: GGUFFile) -> TowerConfig:
        activation: Activation = "quick_gelu"
        if file.metadata.get("clip.use_gelu"):
            activation = "gelu"
        elif file.metadata.get("clip.use_silu"):
            activation = "silu"
        layers = file.integer("clip.vision.block_count", minimum=0)
        config = cls(
            width=file.integer("clip.vision.embedding_length"),
            layers=layers,
            heads=file.integer("clip.vision.attention.head_count") if layers else 1,
            patch=file.integer("clip.vision.patch_size"),
            eps=file.number("clip.vision.attention.layer_norm_epsilon"),
            activation=activation,
            mean=np.array(file.numbers("clip.vision.image_mean", CHANNELS)),
            std=np.array(file.numbers("clip.vision.image_std", CHANNELS)),
        )
        if config.width % config.heads or not config.std.all():
            raise corrupt(file.path, "its heads do not divide its width, or image_std holds a 0")
        return config


@dataclass(frozen=True)
class TokenLimits:
    """The user's limits on rows for each picture. None keeps the family's own."""

    least: int | None = None
    most: int | None = None

    def over(self, least: float, most: float) -> tuple[float, float]:
        """The limits in force, given the family's. The user's win where the two conflict."""
        most = self.most or max(most, self.least or 0)
        return min(self.least or least, most), most


class Tower(Module):
    """uint8 views [views, height, width, 3] in, rows [views, rows, row width] out.

    The residual stream is float32 at any precision: several towers outgrow float16.
    """

    cell: int
    """Pixels along a soft token's side, in towers that take views of any size."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.kernels = weights.kernels
        self.config = TowerConfig.read(weights.file)
        self.path = weights.file.path

    def sizing(self, limits: TokenLimits) -> Sizing:
        raise NotImplementedError

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """Columns and rows of soft tokens for a view of this size."""
        raise NotImplementedError

    def steps(self, views: np.ndarray, trace: Trace | None = None) -> Steps[mx.array]:
        """The forward pass, pausing after each layer."""
        raise NotImplementedError

    def __call__(self, views: np.ndarray, trace: Trace | None = None) -> mx.array:
        return finish(self.steps(views, trace))

    def count_rows(self, width: int, height: int) -> int:
        columns, rows = self.grid(width, height)
        return columns * rows

    def patches(self, views: np.ndarray, side: int) -> mx.array:
        """[views, rows, columns, channels * side * side], channel first, less leftover pixels."""
        count, rows, columns = len(views), views.shape[1] // side, views.shape[2] // side
        cells = views[:, : rows * side, : columns * side]
        cells = cells.reshape(count, rows, side, columns, side, -1).transpose(0, 1, 3, 5, 2, 4)
        patches = mx.array(cells.reshape(count, rows, columns, -1)).astype(mx.float32)
        gain, shift = 1 / (255 * self.config.std), -self.config.mean / self.config.std
        gains, shifts = (
            mx.array(np.resize(x, views.shape[-1]).repeat(side * side), mx.float32)
            for x in (gain, shift)
        )
        return patches * gains + shifts

    def patch_embedding(self, weights: Weights, *kernel_names: str, paired: bool = False) -> Linear:
        """The patch convolution as one matrix.

        Several kernels on one picture add up. If `paired`, each reads a frame of its own.
        """
        width, side = self.config.width, self.config.patch
        shape = (width, CHANNELS, side, side)
        kernels = [weights.tensor(name, shape).floats().reshape(width, -1) for name in kernel_names]
        weight = np.hstack(kernels) if paired else np.sum(kernels, axis=0)
        return Linear(weights, "v.patch_embd", width, None, weight=weight, dtype=mx.float32)


def group_cells(x: mx.array, side: int) -> mx.array:
    """[views, rows, columns, width] to [views, cells, side * side, width], all in raster order."""
    views, rows, columns, width = x.shape
    x = x.reshape(views, rows // side, side, columns // side, side, width).swapaxes(2, 3)
    return x.reshape(views, -1, side * side, width)
