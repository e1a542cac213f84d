"""From a layer's projections to its attention heads: normalised, rotated and told apart."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from mlx_vischat.kernels.mlx.compiled import compile_for_decoding
from mlx_vischat.kernels.mlx.rotary import JointRotation, Rotation, TextPositions, rotate_rows
from mlx_vischat.kernels.specs import Heads


class SplitHeads(NamedTuple):
    """Each is [rows, heads, 1, size], as a batch of single rows needs it, or None if absent."""

    queries: mx.array
    keys: mx.array | None
    values: mx.array | None
    gates: mx.array | None


def split_heads(
    projected: Sequence[mx.array], heads: Heads, rotation: TextPositions | JointRotation
) -> SplitHeads:
    form = heads.key_heads, heads.size, heads.eps, heads.normalises_values, heads.is_gated
    values = projected[1] if len(projected) > 1 else None
    if isinstance(rotation, TextPositions):
        return SplitHeads(*_split_text(projected[0], values, heads.gains, form, *rotation))

    def rotate(x: mx.array) -> mx.array:
        return rotation(x.swapaxes(0, 2))[0].swapaxes(0, 2)

    return SplitHeads(*_split(projected[0], values, heads.gains, form, rotate))


_Form = tuple[int, int, float, bool, bool]
_Parts = tuple[mx.array, mx.array | None, mx.array | None, mx.array | None]


@compile_for_decoding
def _split_text(
    x: mx.array,
    values: mx.array | None,
    gains: mx.array | None,
    form: _Form,
    offsets: mx.array,
    periods: mx.array,
    adjacent: bool,
) -> _Parts:
    """`_split` with its rotation as arrays, since a compiled function can't take a closure."""
    return _split(x, values, gains, form, lambda y: rotate_rows(y, offsets, periods, adjacent))


def _split(
    x: mx.array, values: mx.array | None, gains: mx.array | None, form: _Form, rotate: Rotation
) -> _Parts:
    """Queries and keys are normalised and rotated as one array, which halves the launches."""
    key_heads, size, eps, normalises_values, is_gated = form
    x = normed = x.reshape(len(x), -1, 1, size)
    if gains is not None and key_heads:
        normed = mx.fast.rms_norm(x, None, eps) * gains[:, None]
    elif gains is not None:
        normed = mx.fast.rms_norm(x, gains[:1].flatten(), eps)
    rotated, first_key = rotate(normed), x.shape[1] - key_heads
    queries = rotated[:, : first_key : 1 + is_gated]
    gates = x[:, 1:first_key:2] if is_gated else None
    if not key_heads:
        return queries, None, None, gates
    values = x[:, first_key:] if values is None else values.reshape(len(x), -1, 1, size)
    if normalises_values:
        values = mx.fast.rms_norm(values, None, eps)
    return queries, rotated[:, first_key:], values, gates
