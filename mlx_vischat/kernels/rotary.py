"""Rotary position embedding on one or several position axes, through MLX's fused RoPE."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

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


def fused_rotation(rotary: Rotary, positions: np.ndarray) -> Rotation:
    """One fused call where the axes agree, as in text; else one call for each axis."""
    if (positions % 1).any():
        return _tabled_rotation(rotary, positions)
    if axes_agree(positions):
        calls = [(rotary.axes != NO_AXIS, positions[0])]
    else:
        calls = [(rotary.axes == axis, row) for axis, row in enumerate(positions)]
    # An infinite period leaves a pair as it is.
    periods = [mx.array(np.where(pairs, rotary.periods, np.inf), mx.float32) for pairs, _ in calls]
    counts_up = len(calls) == 1 and (np.diff(positions[0]) == 1).all()
    offsets = [int(row[0]) if counts_up else mx.array(row.astype(np.int32)) for _, row in calls]
    # The CPU backend computes angles in the input's type, which half precision can't hold.
    widen = not has_gpu()

    def rotate(x: mx.array) -> mx.array:
        dtype = x.dtype
        x = x.astype(mx.float32) if widen else x
        for period, offset in zip(periods, offsets, strict=True):
            x = mx.fast.rope(
                x,
                2 * len(rotary.periods),
                traditional=rotary.adjacent,
                base=None,
                scale=1.0,
                offset=offset,
                freqs=period,
            )
        return x.astype(dtype) if widen else x

    def rotate_each_row(x: mx.array) -> mx.array:
        # Fused RoPE takes one offset for each batch entry, so the rows become the batch.
        batch, heads, rows, size = x.shape
        if batch == 1:
            return rotate(x.swapaxes(0, 2)).swapaxes(0, 2)
        x = rotate(x.transpose(2, 0, 1, 3).reshape(rows, batch * heads, 1, size))
        return x.reshape(rows, batch, heads, size).transpose(1, 2, 0, 3)

    return rotate if counts_up else rotate_each_row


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
