"""A gated delta-net layer between its projections, around `mx.fast.gated_delta_update`."""

from __future__ import annotations

from collections.abc import Sequence

import mlx.core as mx

from mlx_vischat.kernels.mlx import compiled as chains
from mlx_vischat.kernels.specs import DeltaRule, DeltaState


def delta_rule(
    projected: Sequence[mx.array], rule: DeltaRule, sequences: int, state: DeltaState | None
) -> tuple[mx.array, DeltaState]:
    """See `Kernels.delta_rule`. All but the inputs and the output is float32."""
    weights = [rule.conv1d, rule.a, rule.dt_bias, rule.norm]
    qkv, z, beta, alpha = projected
    y, history, matrices = _layer(
        qkv, z, beta, alpha, weights, rule.key_heads, rule.eps, sequences, *(state or (None, None))
    )
    return y, (history, matrices)


@chains.compile_for_decoding
def _layer(
    qkv: mx.array,
    z: mx.array,
    beta: mx.array,
    alpha: mx.array,
    weights: list[mx.array],
    key_heads: int,
    eps: float,
    sequences: int,
    history: mx.array | None,
    matrices: mx.array | None,
) -> tuple[mx.array, mx.array, mx.array]:
    taps, rates, biases, gains = weights
    size = len(gains)
    qkv, beta, alpha = (x.reshape(sequences, -1, x.shape[-1]) for x in (qkv, beta, alpha))
    convolved, history = _convolve(qkv, history, taps)
    heads = convolved.reshape(*qkv.shape[:2], -1, size)
    q, k = mx.split(_unit_length(heads[:, :, : 2 * key_heads], eps), 2, axis=2)
    v = _group_by_key_head(heads[:, :, 2 * key_heads :], key_heads)
    gate_inputs = beta, alpha, rates[None, None], biases[None, None]
    decay, strength = chains.delta_gates(*(_group_by_key_head(x, key_heads) for x in gate_inputs))
    y, matrices = mx.fast.gated_delta_update(
        q, k, v.flatten(2, 3), decay.flatten(2, 3), strength.flatten(2, 3), matrices
    )
    # The outputs lack their factor of 1 / sqrt(size), which the norm's epsilon makes up for.
    y = mx.fast.rms_norm(y, gains, eps * size).reshape(v.shape).swapaxes(2, 3)
    return chains.activate("silu", z.reshape(y.shape), y, 1.0).reshape(z.shape), history, matrices


def _convolve(x: mx.array, history: mx.array | None, taps: mx.array) -> tuple[mx.array, mx.array]:
    """The activated causal convolution, and the inputs that later rows will need."""
    sequences, rows, channels = x.shape
    if history is None:
        history = mx.zeros((sequences, len(taps) - 1, channels), x.dtype)
    joined = mx.concatenate([history, x], axis=1)
    y = chains.convolve([joined[:, tap : tap + rows] for tap in range(len(taps))], list(taps))
    # A slice would keep all of a long pass's rows alive.
    return y, joined[:, rows:] if rows == 1 else mx.contiguous(joined[:, rows:])


def _unit_length(x: mx.array, eps: float) -> mx.array:
    """x / sqrt(sum of squares + eps)."""
    size = x.shape[-1]
    return mx.fast.rms_norm(x, None, eps / size) * size**-0.5


def _group_by_key_head(x: mx.array, key_heads: int) -> mx.array:
    """Axis 2, the value heads, becomes [key heads, the value heads that read it].

    MLX expects a key head's value heads side by side, and the file interleaves them. Repeating
    the key heads instead would give head counts for which Metal has no kernel.
    """
    return x.reshape(*x.shape[:2], -1, key_heads, *x.shape[3:]).swapaxes(2, 3)
