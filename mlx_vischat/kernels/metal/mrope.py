"""M-RoPE for Q and K in one launch. Stock RoPE takes a launch for each array and axis."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_vischat.kernels.metal.self_check import SelfCheck
from mlx_vischat.kernels.mlx.rotary import (
    NO_AXIS,
    JointRotation,
    Rotary,
    fused_rotation,
    geometric_periods,
    one_by_one,
)

_HEADS_A_THREAD = 4
_THREADS_A_GROUP = 256

# A thread rotates one pair in a few heads of one row, so neighbouring threads touch neighbouring
# values. The axes are already folded into `cos_sin`, which all layers share.
_PROLOGUE = """
  const uint pair = thread_position_in_grid.x;
  const uint first_head = thread_position_in_grid.y * HEADS_A_THREAD;
  const uint row = thread_position_in_grid.z;
  const uint angle = ((row % uint(cos_sin_shape[0])) * PAIRS + pair) * 2;
  const float cosine = cos_sin[angle];
  const float sine = cos_sin[angle + 1];
  const uint first = ADJACENT ? 2 * pair : pair;
  const uint second = ADJACENT ? first + 1 : first + PAIRS;
"""
_ROTATE_ONE_ARRAY = """
  #pragma clang loop unroll(full)
  for (uint step = 0; step < HEADS_A_THREAD; ++step) {
    const uint head = first_head + step;
    if (head < HEADS@) {
      const size_t start = (size_t(row) * HEADS@ + head) * HEAD_SIZE;
      const float a = static_cast<float>(source@[start + first]);
      const float b = static_cast<float>(source@[start + second]);
      rotated@[start + first] = static_cast<T>(a * cosine - b * sine);
      rotated@[start + second] = static_cast<T>(a * sine + b * cosine);
      for (uint still = 2 * PAIRS + pair; still < HEAD_SIZE; still += PAIRS) {
        rotated@[start + still] = source@[start + still];
      }
    }
  }
"""


@functools.cache
def _kernel(arrays: int) -> Any:
    numbers = [str(number) for number in range(arrays)]
    return mx.fast.metal_kernel(
        name=f"vischat_mrope{arrays}",
        input_names=["cos_sin", *(f"source{number}" for number in numbers)],
        output_names=[f"rotated{number}" for number in numbers],
        source=_PROLOGUE + "".join(_ROTATE_ONE_ARRAY.replace("@", number) for number in numbers),
    )


def kernel_rotation(rotary: Rotary, positions: np.ndarray) -> JointRotation:
    angles = rotary.angles(positions)
    cos_sin = mx.array(np.stack([np.cos(angles), np.sin(angles)], axis=-1).astype(np.float32))
    pairs = len(rotary.periods)

    def rotate(*arrays: mx.array) -> list[mx.array]:
        batch, _, rows, head_size = arrays[0].shape
        # Projections give rows before heads, so this order is the one in memory: nothing is copied.
        sources = [array.swapaxes(1, 2) for array in arrays]
        head_groups = -(-max(array.shape[1] for array in arrays) // _HEADS_A_THREAD)
        group_width = min(pairs, _THREADS_A_GROUP)
        group_height = min(head_groups, _THREADS_A_GROUP // group_width)
        rotated = _kernel(len(arrays))(
            inputs=[cos_sin, *sources],
            template=[
                ("T", arrays[0].dtype),
                ("PAIRS", pairs),
                ("HEAD_SIZE", head_size),
                ("ADJACENT", rotary.adjacent),
                ("HEADS_A_THREAD", _HEADS_A_THREAD),
                *((f"HEADS{number}", array.shape[1]) for number, array in enumerate(arrays)),
            ],
            grid=(pairs, head_groups, batch * rows),
            threadgroup=(group_width, group_height, 1),
            output_shapes=[source.shape for source in sources],
            output_dtypes=[array.dtype for array in arrays],
        )
        return [array.swapaxes(1, 2) for array in rotated]

    return rotate


def checked_rotation(rotary: Rotary, positions: np.ndarray) -> JointRotation:
    """The kernel wherever it has passed its check, else stock RoPE."""
    kernel = functools.cache(lambda sign: kernel_rotation(rotary, sign * positions))
    plain = functools.cache(lambda: one_by_one(fused_rotation(rotary, positions)))

    # A Metal kernel has no vjp. That of a rotation is the rotation back.
    turn: Any = mx.custom_function(lambda arrays: kernel(1)(*arrays))
    turn.vjp(lambda _, cotangents, __: kernel(-1)(*cotangents))

    def rotate(*arrays: mx.array) -> Sequence[mx.array]:
        passes = CHECK.passes(arrays[0].dtype, len(arrays), rotary.adjacent)
        return turn(list(arrays)) if passes else plain()(*arrays)

    return rotate


def _probe(
    dtype: mx.Dtype, count: int, adjacent: bool
) -> tuple[Sequence[mx.array], Sequence[mx.array]]:
    random, rows = np.random.default_rng(0), 7
    rotary = Rotary(geometric_periods(100.0, 36), np.resize([0, 1, 2, NO_AXIS], 36), adjacent)
    positions = random.integers(0, 50, (3, rows))
    arrays = [
        mx.array(random.standard_normal((2, heads, rows, 80), np.float32)).astype(dtype)
        for heads in (6, 2)[:count]
    ]
    plain = one_by_one(fused_rotation(rotary, positions))
    return kernel_rotation(rotary, positions)(*arrays), plain(*arrays)


CHECK = SelfCheck("M-RoPE", _probe, [(1, False), (2, False), (1, True), (2, True)])
