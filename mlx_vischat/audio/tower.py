"""What every audio tower shares: its interface, and convolutions as matrix products."""

from __future__ import annotations

from itertools import product

import mlx.core as mx
import numpy as np

from mlx_vischat.kernels.module import Module
from mlx_vischat.kernels.specs import Array
from mlx_vischat.layers import Linear
from mlx_vischat.vision.tower import Steps, Trace, finish
from mlx_vischat.weights.gguf_header import corrupt
from mlx_vischat.weights.loader import Weights

TAPS = 3
_VALUES_A_PATCH = 2048


class AudioTower(Module):
    """Features [pieces, frames, bins] in, rows [pieces, rows, row width] out."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        file, self.kernels = weights.file, weights.kernels
        self.bins = file.integer("clip.audio.num_mel_bins")
        self.width = file.integer("clip.audio.embedding_length")
        self.layers = file.integer("clip.audio.block_count", minimum=0)
        self.heads = file.integer("clip.audio.attention.head_count") if self.layers else 1
        if self.width % self.heads:
            raise corrupt(file.path, "its audio tower's heads do not divide its width")

    @staticmethod
    def count_rows(frames: int) -> int:
        raise NotImplementedError

    def steps(self, features: np.ndarray, trace: Trace | None = None) -> Steps[mx.array]:
        """The forward pass, pausing after each layer."""
        raise NotImplementedError

    def __call__(self, features: np.ndarray, trace: Trace | None = None) -> mx.array:
        return finish(self.steps(features, trace))


class Convolution(Module):
    """Three taps on each axis of [batch, *axes, channels], with one zero of padding at each end.

    The file's kernel is [outputs, inputs, *axes]. All taps go through one matrix product.
    """

    def __init__(self, weights: Weights, name: str, inputs: int, axes: int, stride: int) -> None:
        super().__init__()
        kernel = weights.tensor(f"{name}.weight", (None, inputs, *[TAPS] * axes)).floats()
        self.kernels, self.stride, self.outputs = weights.kernels, stride, len(kernel)
        matrix = np.moveaxis(kernel, 1, -1).reshape(self.outputs, -1)
        # Under a name of its own, as the file's bias has a shape that Linear would refuse.
        self.taps = Linear(weights, f"{name}.taps", self.outputs, None, weight=matrix)
        if f"{name}.bias" in weights:
            self.taps.bias = weights.constant(weights.tensor(f"{name}.bias").floats().ravel())

    def __call__(self, x: Array) -> Array:
        xp, stride = self.kernels.xp, self.stride
        padded = xp.pad(x, [(0, 0), *[(1, 1)] * (x.ndim - 2), (0, 0)])
        # The taps take several times the input's memory, so they are gathered a band at a time.
        values = x.size // x.shape[1] * (TAPS / stride) ** (x.ndim - 2)
        band = stride * max(1, int(self.kernels.tower_patches * _VALUES_A_PATCH / values / stride))
        bands = [self._band(padded[:, top : top + band + 2]) for top in range(0, x.shape[1], band)]
        return bands[0] if len(bands) == 1 else xp.concatenate(bands, axis=1)

    def _band(self, padded: Array) -> Array:
        shifts = [
            [slice(tap, tap + side - 2, self.stride) for tap in range(TAPS)]
            for side in padded.shape[1:-1]
        ]
        taps = [padded[:, *shift] for shift in product(*shifts)]
        return self.taps(self.kernels.xp.concatenate(taps, axis=-1))


def halved(length: int, times: int) -> int:
    """What is left of an axis after so many convolutions of stride 2."""
    return -(-length // 2**times)
