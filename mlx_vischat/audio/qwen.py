"""Qwen's two audio towers: Whisper's encoder in Qwen2.5-Omni, and Qwen3's windowed one."""

from __future__ import annotations

import mlx.core as mx
import numpy as np

from mlx_vischat.audio.features import PIECE_FRAMES
from mlx_vischat.audio.tower import AudioTower, Convolution, halved
from mlx_vischat.layers import FeedForward, Linear
from mlx_vischat.vision.blocks import BlockStyle, Encoder
from mlx_vischat.vision.tower import EncoderConfig, Steps, Trace
from mlx_vischat.weights.loader import Weights

_CHUNK_FRAMES = 100
_PATCHES_A_CHUNK = 1024  # Its convolutions take about as much memory as this many patches.
_CHUNK_ROWS = halved(_CHUNK_FRAMES, 3)


class _TransformerTower(AudioTower):
    """Both use exact GELU, whatever activation the file names for its vision tower."""

    def __init__(self, weights: Weights, positions: int) -> None:
        super().__init__(weights)
        eps = weights.file.number("clip.audio.attention.layer_norm_epsilon")
        config = EncoderConfig(self.width, self.layers, self.heads, eps, "exact_gelu")
        self.encoder = Encoder(weights, config, BlockStyle(prefix="a"))
        table = weights.tensor("a.position_embd.weight", (None, self.width))
        self.position_embd = weights.constant(table.floats(np.arange(positions)), mx.float32)


class WhisperTower(_TransformerTower):
    """`qwen2a`: two convolutions, blocks over all 30 seconds, a mean of each two rows, a matrix."""

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights, halved(PIECE_FRAMES, 1))
        self.stem = [
            Convolution(weights, "a.conv1d.1", self.bins, axes=1, stride=1),
            Convolution(weights, "a.conv1d.2", self.width, axes=1, stride=2),
        ]
        self.post_ln, self.encoder.post_ln = self.encoder.post_ln, None  # It follows the mean.
        self.projection = Linear(weights, "mm.a.fc", None, self.width)

    @staticmethod
    def count_rows(frames: int) -> int:
        return frames // 4

    def steps(self, features: np.ndarray, trace: Trace | None = None) -> Steps[mx.array]:
        x = self.kernels.xp.array(features)
        for convolution in self.stem:
            x = self.kernels.activate("exact_gelu", convolution(x))
        x = yield from self.encoder.steps(self.kernels.export(x) + self.position_embd, trace)
        x = (x[:, 0::2] + x[:, 1::2]) / 2
        return self.projection(x if self.post_ln is None else self.post_ln(x))


class Qwen3AudioTower(_TransformerTower):
    """`qwen3a`: three convolutions on each second alone, blocks over the window, and an MLP."""

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights, _CHUNK_ROWS)
        self.stem: list[Convolution] = []
        for number in (1, 2, 3):
            inputs = self.stem[-1].outputs if self.stem else 1
            self.stem.append(Convolution(weights, f"a.conv2d.{number}", inputs, axes=2, stride=2))
        values = self.stem[-1].outputs * halved(self.bins, 3)
        self.conv_out = Linear(weights, "a.conv_out", self.width, values)
        self.projection = FeedForward(
            weights, "exact_gelu", self.width, None, up="mm.a.mlp.1", down="mm.a.mlp.2"
        )

    @staticmethod
    def count_rows(frames: int) -> int:
        chunks, rest = divmod(frames, _CHUNK_FRAMES)
        return chunks * _CHUNK_ROWS + halved(rest, 3)

    def steps(self, features: np.ndarray, trace: Trace | None = None) -> Steps[mx.array]:
        kernels, (windows, frames, _) = self.kernels, features.shape
        padded = np.pad(features, [(0, 0), (0, -frames % _CHUNK_FRAMES), (0, 0)])
        chunks = padded.reshape(-1, _CHUNK_FRAMES, self.bins, 1).swapaxes(1, 2)
        count, stems = max(1, kernels.tower_patches // _PATCHES_A_CHUNK), []
        for start in range(0, len(chunks), count):
            x = kernels.xp.array(chunks[start : start + count])  # [chunks, bins, time, channels]
            for convolution in self.stem:
                x = kernels.activate("exact_gelu", convolution(x))
            stems.append(x.transpose(0, 2, 3, 1).reshape(len(x), _CHUNK_ROWS, -1))
            mx.eval(stems[-1])
            yield
        rows = kernels.export(self.conv_out(kernels.xp.concatenate(stems))) + self.position_embd
        rows = rows.reshape(windows, -1, self.width)[:, : self.count_rows(frames)]
        return self.projection((yield from self.encoder.steps(rows, trace)))
