"""Self-attention over several sequences at once, each against its own cache."""

from __future__ import annotations

from collections.abc import Sequence

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_vischat.decoder.config import DecoderConfig
from mlx_vischat.decoder.segment import Segment
from mlx_vischat.kernels import Kernels
from mlx_vischat.kernels.rotary import JointRotation, Rotary
from mlx_vischat.layers import Linear, optional_rms_norm, projection
from mlx_vischat.weights.loader import Weights

KeysAndValues = list[tuple[mx.array, mx.array]]
"""For each segment, everything that its cache holds for one layer."""


class Layout:
    """The segments of a pass, laid end to end."""

    def __init__(self, segments: Sequence[Segment], kernels: Kernels) -> None:
        self.segments = segments
        self.starts: list[int] = np.cumsum([0, *map(len, segments)]).tolist()
        self._kernels = kernels
        self._positions = np.hstack([segment.positions for segment in segments])
        self._rotations: dict[Rotary, JointRotation] = {}

    def rotation(self, rotary: Rotary) -> JointRotation:
        if rotary not in self._rotations:
            self._rotations[rotary] = self._kernels.joint_rotation(rotary, self._positions)
        return self._rotations[rotary]

    def output_rows(self) -> np.ndarray:
        return np.concatenate(
            [s.output_rows + start for s, start in zip(self.segments, self.starts, strict=False)]
        )

    def outputs_only(self) -> Layout:
        return Layout([segment.outputs_only() for segment in self.segments], self._kernels)


class Attention(nn.Module):
    def __init__(self, weights: Weights, config: DecoderConfig, index: int) -> None:
        super().__init__()
        block, layer, width = f"blk.{index}", config.layers[index], config.width
        self.kernels, self.config, self.layer = weights.kernels, config, layer
        kv_size = layer.kv_heads * layer.head_size
        sizes = {"q": layer.heads * layer.head_size, "k": kv_size, "v": kv_size}
        self.q = projection(weights, block, "q", sizes, width)
        self.q_norm = optional_rms_norm(
            weights, f"{block}.attn_q_norm", layer.head_size, config.eps
        )
        self.output = Linear(weights, f"{block}.attn_output", width, sizes["q"])
        if layer.kv_layer != index:
            return  # Some files carry keys and values for shared layers too; they are never used.
        self.k = projection(weights, block, "k", sizes, width)
        self.k_norm = optional_rms_norm(
            weights, f"{block}.attn_k_norm", layer.head_size, config.eps
        )
        stores_v = f"{block}.attn_v.weight" in weights or f"{block}.attn_qkv.weight" in weights
        takes_v_from_k = config.architecture.normalises_values and not stores_v
        self.v = None if takes_v_from_k else projection(weights, block, "v", sizes, width)

    def store(
        self, x: mx.array, layout: Layout, with_queries: bool
    ) -> tuple[KeysAndValues, mx.array | None]:
        """Write the rows' keys and values into each segment's cache.

        `with_queries` also gives the rows' queries, which then turn in the keys' launch.
        """
        k = self._split_heads(self.k(x))
        v = k if self.v is None else self._split_heads(self.v(x))
        if self.k_norm is not None:
            k = self.k_norm(k)
        if self.config.architecture.normalises_values:
            v = self.kernels.rms_norm(v, None, self.config.eps)
        turn = layout.rotation(self.layer.rotary)
        q, k = turn(self._unturned_queries(x), k) if with_queries else (None, turn(k)[0])
        stored = [
            segment.cache.layers[self.layer.kv_layer].write(
                segment.cache.length,
                _rows(k, start, start + len(segment)),
                _rows(v, start, start + len(segment)),
            )
            for segment, start in zip(layout.segments, layout.starts, strict=False)
        ]
        return stored, q

    def queries(self, x: mx.array, layout: Layout) -> mx.array:
        return layout.rotation(self.layer.rotary)(self._unturned_queries(x))[0]

    def __call__(self, q: mx.array, layout: Layout, stored: KeysAndValues) -> mx.array:
        mixed = []
        for segment, first, (k, v) in zip(layout.segments, layout.starts, stored, strict=False):
            for start, stop, visibility in segment.attention_calls(k.shape[2], self.layer.window):
                keys = k.shape[2] - (len(segment) - stop)
                mixed.append(
                    self.kernels.attention(
                        _rows(q, first + start, first + stop),
                        _rows(k, 0, keys),
                        _rows(v, 0, keys),
                        self.layer.scale,
                        visibility,
                    )
                )
        joined = mixed[0] if len(mixed) == 1 else mx.concatenate(mixed, axis=2)
        return self.output(self.kernels.merge_heads(joined))

    def _unturned_queries(self, x: mx.array) -> mx.array:
        q = self._split_heads(self.q(x))
        return q if self.q_norm is None else self.q_norm(q)

    def _split_heads(self, x: mx.array) -> mx.array:
        return self.kernels.split_heads(x, self.layer.head_size)


def _rows(x: mx.array, start: int, stop: int) -> mx.array:
    return x if stop - start == x.shape[2] else x[:, :, start:stop]
