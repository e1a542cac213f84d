"""Rotary position embedding on one or several position axes, through MLX's fused RoPE."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_vischat.kernels.device import has_gpu

NO_AXIS = -1

Rotation = Callable[[mx.array], mx.array]
"""Rotates [batch, heads, rows, head size] by the positions that it was made for."""

JointRotation = Callable[..., Sequence[mx.array]]
"""Rotates Q and K, or either alone. They have one dtype, and may differ only in their heads."""


@dataclass(frozen=True, eq=False)
class Rotary:
    """Pair i of a head rotates by position[axes[i]] / periods[i], or never if its axis is NO_AXIS.

    A pair is two neighbours if `adjacent`, else one value from each half of the rotated values.
    """

    periods: np.ndarray
    axes: np.ndarray
    adjacent: bool = False

    def angles(self, positions: np.ndarray) -> np.ndarray:
        """[rows, pairs] angles for [axes, rows] positions."""
        return np.where(self.axes == NO_AXIS, 0, positions[self.axes].T / self.periods)


def geometric_periods(base: float, pairs: int) -> np.ndarray:
    return base ** (np.arange(pairs) / pairs)


def axes_agree(positions: np.ndarray) -> bool:
    return bool((positions == positions[0]).all())


def one_by_one(rotation: Rotation) -> JointRotation:
    return lambda *arrays: [rotation(array) for array in arrays]


class TextPositions(NamedTuple):
    """The arguments of `rotate_rows` for rows whose axes agree on a whole number, as text's do."""

    offsets: mx.array
    periods: mx.array
    adjacent: bool


def text_positions(rotary: Rotary, positions: np.ndarray) -> TextPositions | None:
    if not axes_agree(positions) or (positions[0] % 1).any():
        return None
    offsets = mx.array(positions[0].astype(np.int32))
    return TextPositions(offsets, _periods(rotary, rotary.axes != NO_AXIS), rotary.adjacent)


def rotate_rows(x: mx.array, offsets: mx.array, periods: mx.array, adjacent: bool) -> mx.array:
    """Rotate [rows, heads, 1, size]. Fused RoPE takes one offset for each entry of axis 0."""
    # The CPU backend computes angles in the input's type, which half precision can't hold.
    wide = x if has_gpu() else x.astype(mx.float32)
    return mx.fast.rope(
        wide,
        2 * len(periods),
        traditional=adjacent,
        base=None,
        scale=1.0,
        offset=offsets,
        freqs=periods,
    ).astype(x.dtype)


def fused_rotation(rotary: Rotary, positions: np.ndarray) -> Rotation:
    """One fused call for each axis."""
    if (positions % 1).any():
        return _tabled_rotation(rotary, positions)
    calls = [
        (mx.array(offsets.astype(np.int32)), _periods(rotary, rotary.axes == axis))
        for axis, offsets in enumerate(positions)
    ]

    def rotate(x: mx.array) -> mx.array:
        batch, heads, rows, size = x.shape
        x = x.transpose(2, 0, 1, 3).reshape(rows, batch * heads, 1, size)
        for offsets, periods in calls:
            x = rotate_rows(x, offsets, periods, rotary.adjacent)
        return x.reshape(rows, batch, heads, size).transpose(1, 2, 0, 3)

    return rotate


def _periods(rotary: Rotary, pairs: np.ndarray) -> mx.array:
    """An infinite period leaves the other pairs as they are."""
    return mx.array(np.where(pairs, rotary.periods, np.inf).astype(np.float32))


def _tabled_rotation(rotary: Rotary, positions: np.ndarray) -> Rotation:
    """From cosines and sines, for a video's fractional times: fused RoPE takes only integers."""
    angles, pairs = rotary.angles(positions), len(rotary.periods)
    cos, sin = (mx.array(function(angles).astype(np.float32)) for function in (np.cos, np.sin))

    def rotate(x: mx.array) -> mx.array:
        paired, rest = x[..., : 2 * pairs], x[..., 2 * pairs :]
        a, b = (paired[..., ::2], paired[..., 1::2]) if rotary.adjacent else paired.split(2, -1)
        y = mx.stack([a * cos - b * sin, a * sin + b * cos], axis=-1 if rotary.adjacent else -2)
        return mx.concatenate([y.flatten(-2).astype(x.dtype), rest], axis=-1)

    return rotate
