"""Gemma 4's two audio encoders: E2B and E4B's conformer, and the 12B model's single matrix."""

from __future__ import annotations

import math

import mlx.core as mx
import numpy as np

from mlx_vischat.audio.features import RAW_FRAME
from mlx_vischat.audio.tower import AudioTower, Convolution, halved
from mlx_vischat.kernels.module import Module
from mlx_vischat.kernels.specs import Array
from mlx_vischat.layers import FeedForward, LayerNorm, Linear, RMSNorm
from mlx_vischat.vision.tower import Steps, Trace
from mlx_vischat.weights.loader import Weights

EPS = 1e-6  # Early conversions state another, which llama.cpp ignores too.
SOFT_CAP = 50.0
_SPAN = 12  # A row attends to itself and to the 11 before it.
_KEY_SCALE = math.log2(1 + math.e)
_LONGEST_PERIOD = 10_000


class Gemma4RawAudio(AudioTower):
    """`gemma4ua`: each 40 ms of samples, normalised, times one matrix."""

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        self.projection = Linear(weights, "mm.a.input_projection", None, RAW_FRAME)

    @staticmethod
    def count_rows(frames: int) -> int:
        return frames

    def steps(self, features: np.ndarray, trace: Trace | None = None) -> Steps[mx.array]:
        yield
        return self.projection(self.kernels.rms_norm(mx.array(features), None, EPS))


class Gemma4Conformer(AudioTower):
    """`gemma4a`: two convolutions, conformer blocks that never look ahead, and two matrices."""

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        first = Convolution(weights, "a.conv1d.0", 1, axes=2, stride=2)
        self.stem = [first, Convolution(weights, "a.conv1d.1", first.outputs, axes=2, stride=2)]
        self.stem_norms = [
            LayerNorm(weights, f"a.conv1d.{number}.norm", convolution.outputs, EPS)
            for number, convolution in enumerate(self.stem)
        ]
        values = self.stem[-1].outputs * halved(self.bins, 2)
        self.input_projection = Linear(weights, "a.input_projection", self.width, values)
        self.blocks = [
            ConformerBlock(weights, f"a.blk.{index}", self.width, self.heads)
            for index in range(self.layers)
        ]
        self.out = Linear(weights, "a.pre_encode.out", None, self.width)
        self.projection = Linear(weights, "mm.a.input_projection", None, self.out.outputs)

    @staticmethod
    def count_rows(frames: int) -> int:
        return halved(frames, 2)

    def steps(self, features: np.ndarray, trace: Trace | None = None) -> Steps[mx.array]:
        kernels = self.kernels
        x = kernels.xp.array(features[..., None])  # [pieces, time, frequency, channels]
        for convolution, norm in zip(self.stem, self.stem_norms, strict=True):
            x = kernels.xp.maximum(norm(convolution(x)), 0)
        x = kernels.cast(self.input_projection(x.reshape(*x.shape[:2], -1)), mx.float32)
        for index, block in enumerate(self.blocks):
            x = block(x)
            mx.eval(x)  # Only one layer's scratch exists at a time.
            if trace is not None:
                trace(index, kernels.export(x))
            yield
        return kernels.export(self.projection(kernels.rms_norm(self.out(x), None, EPS)))


class ConformerBlock(Module):
    """Half a feed-forward, attention, a convolution, another half, and a norm."""

    def __init__(self, weights: Weights, name: str, width: int, heads: int) -> None:
        super().__init__()
        self.first, self.second = (HalfFeedForward(weights, name, end, width) for end in ("", "_1"))
        self.attention = LocalAttention(weights, name, width, heads)
        self.convolution = GatedConvolution(weights, name, width)
        self.norm = _norm(weights, f"{name}.ln2", width)

    def __call__(self, x: Array) -> Array:
        for layer in (self.first, self.attention, self.convolution, self.second):
            x = x + layer(x)
        return self.norm(x)


class HalfFeedForward(Module):
    def __init__(self, weights: Weights, block: str, end: str, width: int) -> None:
        super().__init__()
        self.norm = _norm(weights, f"{block}.ffn_norm{end}", width)
        up, down = f"{block}.ffn_up{end}", f"{block}.ffn_down{end}"
        self.ffn = FeedForward(weights, "silu", width, width, up=up, down=down)
        self.post_norm = _norm(weights, f"{block}.ffn_post_norm{end}", width)

    def __call__(self, x: Array) -> Array:
        return 0.5 * self.post_norm(self.ffn(self.norm(x)))


class LocalAttention(Module):
    """score(i, j) = cap * tanh(q[i] . (k[j] + k_rel(sinusoid(i - j))) / cap), for i - j in 0..11.

    Rows go in blocks of 12, and each block of queries meets its own keys and the block before.
    """

    def __init__(self, weights: Weights, block: str, width: int, heads: int) -> None:
        super().__init__()
        self.kernels, self.width, self.heads = weights.kernels, width, heads
        self.norm = _norm(weights, f"{block}.attn_pre_norm", width)
        self.q, self.k, self.v, self.k_rel, self.out = (
            Linear(weights, f"{block}.attn_{name}", width, width)
            for name in ("q", "k", "v", "k_rel", "out")
        )
        self.per_dim_scale = weights.array(
            f"{block}.per_dim_scale.weight", (width // heads,), mx.float32
        )
        self.post_norm = _norm(weights, f"{block}.attn_post_norm", width)

    def __call__(self, x: Array) -> Array:
        kernels, xp = self.kernels, self.kernels.xp
        normed, (pieces, rows, _) = self.norm(x), x.shape
        q, k, v = (self._blocks(linear(normed)) for linear in (self.q, self.k, self.v))
        q = q * (kernels.adopt(self.per_dim_scale) / (math.sqrt(q.shape[-1]) * math.log(2)))
        k, v = (self._with_block_before(one) for one in (k * _KEY_SCALE, v))

        distance = np.arange(_SPAN)[:, None] + _SPAN - np.arange(2 * _SPAN)
        first_rows = _SPAN * np.arange(q.shape[2])[:, None, None]
        own_rows = first_rows + np.arange(_SPAN)[:, None]
        is_seen = (distance >= 0) & (distance < _SPAN) & (distance <= own_rows)
        by_distance = q @ self._blocks(self.k_rel(xp.array(self._sinusoids()))).swapaxes(-1, -2)
        index = xp.array(distance.clip(0, _SPAN - 1)[None, None, None])
        scores = q @ k.swapaxes(-1, -2) + xp.take_along_axis(by_distance, index, axis=-1)

        scores = xp.where(xp.array(is_seen), SOFT_CAP * xp.tanh(scores / SOFT_CAP), -math.inf)
        shares = xp.exp(scores - scores.max(axis=-1, keepdims=True))
        mixed = shares @ v / shares.sum(axis=-1, keepdims=True)
        mixed = mixed.transpose(0, 2, 3, 1, 4).reshape(pieces, -1, self.width)[:, :rows]
        return self.post_norm(self.out(mixed))

    def _blocks(self, x: Array) -> Array:
        """[pieces, rows, width] to float32 [pieces, heads, blocks, 12, head size]."""
        x = self.kernels.cast(x, mx.float32)
        x = self.kernels.xp.pad(x, [(0, 0), (0, -x.shape[1] % _SPAN), (0, 0)])
        x = x.reshape(len(x), -1, _SPAN, self.heads, self.width // self.heads)
        return x.transpose(0, 3, 1, 2, 4)

    def _with_block_before(self, x: Array) -> Array:
        xp = self.kernels.xp
        before = xp.pad(x[:, :, :-1], [(0, 0), (0, 0), (1, 0), (0, 0), (0, 0)])
        return xp.concatenate([before, x], axis=3)

    def _sinusoids(self) -> np.ndarray:
        """[1, distances, width]: sines, then cosines."""
        periods = np.geomspace(1, _LONGEST_PERIOD, self.width // 2)
        angles = np.arange(_SPAN)[:, None] / periods
        return np.hstack([np.sin(angles), np.cos(angles)]).astype(np.float32)[None]


class GatedConvolution(Module):
    """A gated linear unit, then a causal convolution of each channel alone, SiLU and a matrix."""

    def __init__(self, weights: Weights, block: str, width: int) -> None:
        super().__init__()
        self.kernels, self.width = weights.kernels, width
        self.norm = _norm(weights, f"{block}.conv_norm", width)
        self.up = Linear(weights, f"{block}.conv_pw1", 2 * width, width)
        taps = weights.tensor(f"{block}.conv_dw.weight", (width, None)).floats()
        self.taps = weights.constant(np.ascontiguousarray(taps.T), mx.float32)
        self.inner_norm = _norm(weights, f"{block}.norm_conv", width)
        self.down = Linear(weights, f"{block}.conv_pw2", width, width)

    def __call__(self, x: Array) -> Array:
        kernels, rows, taps = self.kernels, x.shape[1], self.kernels.adopt(self.taps)
        y = self.up(self.norm(x))
        y = kernels.sigmoid_gate(y[..., : self.width], y[..., self.width :])
        y = kernels.xp.pad(y, [(0, 0), (len(taps) - 1, 0), (0, 0)])
        y = sum(y[:, shift : shift + rows] * taps[shift] for shift in range(len(taps)))
        return self.down(kernels.activate("silu", self.inner_norm(y)))


def _norm(weights: Weights, name: str, width: int) -> RMSNorm:
    return RMSNorm(weights, name, width, EPS, mx.float32)
