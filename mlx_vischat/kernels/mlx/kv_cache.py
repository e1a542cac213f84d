"""Keys and values in 8 bits, for `kv_bits=8`, and attention over them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from mlx_vischat.kernels.mlx.attention import Visibility
from mlx_vischat.kernels.mlx.matrices import GROUP_SIZE

BITS = 8
FEW_QUERIES = 16
"""Up to here, attention reads the quantised rows. For more, it unpacks them once."""


class QuantisedBuffer:
    """Acts as a [sequences, heads, rows, size] array that is sliced along its first three axes."""

    def __init__(self, parts: Sequence[mx.array]) -> None:
        self.parts = list(parts)
        """MLX's affine groups: words, scales and offsets."""

    @classmethod
    def zeros(cls, shape: Sequence[int], dtype: mx.Dtype) -> QuantisedBuffer:
        *rows, size = shape
        words = mx.zeros((*rows, size * BITS // 32), mx.uint32)
        return cls([words, *(mx.zeros((*rows, size // GROUP_SIZE), dtype) for _ in range(2))])

    @property
    def shape(self) -> tuple[int, ...]:
        *rows, groups = self.parts[1].shape
        return (*rows, groups * GROUP_SIZE)

    def __len__(self) -> int:
        return len(self.parts[0])

    def __getitem__(self, index: Any) -> QuantisedBuffer:
        return QuantisedBuffer([part[index] for part in self.parts])

    def __setitem__(self, index: Any, rows: mx.array | QuantisedBuffer) -> None:
        given = mx.quantize(rows, GROUP_SIZE, BITS) if isinstance(rows, mx.array) else rows.parts
        for part, values in zip(self.parts, given, strict=True):
            part[index] = values

    def unpacked(self) -> mx.array:
        words, scales, offsets = self.parts
        return mx.dequantize(words, scales, offsets, GROUP_SIZE, BITS)


def quantised_attention(
    q: mx.array, k: QuantisedBuffer, v: QuantisedBuffer, scale: float, sees: Visibility
) -> mx.array:
    """For a few queries. The scores are float32, and the keys and values are never unpacked."""
    (batch, _, queries, size), (_, key_heads, keys, _) = q.shape, k.shape
    seen = slice(None), slice(None), slice(*sees.key_range(0, queries, queries, keys))

    def product(x: mx.array, buffer: QuantisedBuffer, transpose: bool) -> mx.array:
        words, scales, offsets = buffer[seen].parts
        return mx.quantized_matmul(x, words, scales, offsets, transpose, GROUP_SIZE, BITS)

    # The queries of one key head go as the rows of one product.
    scores = product(q.astype(mx.float32).reshape(batch, key_heads, -1, size) * scale, k, True)
    rule = sees.block_mask(0, queries, queries, keys)
    if (mask := sees.unpadded if rule is None else mx.array(rule)) is not None:
        by_head = scores.reshape(batch, -1, queries, scores.shape[-1])
        scores = mx.where(mask, by_head, -mx.inf).reshape(scores.shape)
    return product(mx.softmax(scores, axis=-1), v, False).reshape(q.shape).astype(q.dtype)
