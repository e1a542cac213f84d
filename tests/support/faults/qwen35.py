"""Faults in Qwen3.5's layers: the delta net, gated attention and the shared expert."""

from dataclasses import replace

import mlx.core as mx
import numpy as np

from support.faults.fault import Fault
from support.patching import around, built, ignoring_tensors, misreading, result, setting

DENSE, MOE = "qwen35/text-only", "qwen35moe/text-only"
NET, ATTENTION = "decoder.delta_net.DeltaNet", "decoder.attention.Attention"


def rule(field, change):
    def alter(net):
        net.ssm = replace(net.ssm, **{field: change(getattr(net.ssm, field))})

    return built(NET, alter)


def recurrence(wrapper):
    """Call `wrapper(original, q, k, v, decay, strength, state)` for MLX's delta rule."""
    original = mx.fast.gated_delta_update
    return lambda patch: patch.setattr(
        mx.fast, "gated_delta_update", lambda *arguments: wrapper(original, *arguments)
    )


def mixer_inputs(mixer, change):
    return around(f"{mixer}.__call__", lambda f, own, rows, *rest: f(own, change(own, rows), *rest))


def _key_head_by_division(original, q, k, v, *rest):
    group = v.shape[2] // q.shape[2]
    in_file = np.arange(v.shape[2]).reshape(group, -1).T.flatten()
    key_heads = mx.array(in_file // group)
    return original(q[:, :, key_heads], k[:, :, key_heads], v, *rest)


def _unscaled_queries(original, q, *rest):
    return original(q * q.shape[-1] ** 0.5, *rest)


def _decay_after_the_update(original, q, k, v, decay, strength, state):
    late = mx.concatenate([mx.ones_like(decay[:, :1]), decay[:, :-1]], axis=1)
    y, state = original(q, k, v, late, strength, state)
    return y * decay[..., None], state * decay[:, -1, :, None, None]


def _output_before_the_update(original, q, *rest):
    early, state = original(mx.roll(q, -1, axis=1), *rest)
    return mx.concatenate([0 * early[:, :1], early[:, :-1]], axis=1), state


def _gate_before_the_norm(original, projected, rule, *rest):
    y, state = original(projected, rule, *rest)
    gated = y.reshape(len(y), -1, rule.size) / rule.norm
    return mx.fast.rms_norm(gated, rule.norm, rule.eps).reshape(y.shape), state


def _queries_then_gates(attention, projected):
    if not attention.heads.is_gated:
        return projected
    x, count = projected[0], attention.heads.query_heads
    heads = x.reshape(len(x), -1, attention.heads.size)
    order = [*np.arange(2 * count).reshape(2, -1).T.flatten(), *range(2 * count, heads.shape[1])]
    return [heads[:, mx.array(np.array(order))].reshape(x.shape), *projected[1:]]


def _forgetting(part):
    def forget(state):
        return state and tuple(0 * one if index == part else one for index, one in enumerate(state))

    return result("decoder.state.Recurrence.read", forget)


def _on_mlx(name, case, plant, layer=""):
    return Fault(name, case, plant, layer=layer, kernels="mlx")


# fmt: off
FAULTS = {
    "decoder": [
        _on_mlx("delta-net queries unscaled", "qwen35-epsilon/wide",
                recurrence(_unscaled_queries), "layer 0"),
        _on_mlx("L2 norm with the epsilon of a mean", "qwen35-epsilon/wide",
                around("kernels.mlx.delta_rule._unit_length",
                       lambda f, x, e: f(x, e * x.shape[-1])),
                "layer 0"),
    ],
    "end-to-end": [
        Fault("post_attention_norm applied to the mixer's output", DENSE,
              built("decoder.model.Block",
                    lambda block: setattr(block, "post_attention_norm", block.ffn.norm)),
              layer="layer 0"),
        Fault("1 added to the norms again", DENSE,
              built("layers.RMSNorm", lambda norm: setattr(norm, "weight", norm.weight + 1)),
              layer="layer 0"),
        Fault("ssm_a taken for A_log", DENSE,
              rule("a", lambda rates: -mx.exp(rates)), layer="layer 0"),
        Fault("dt bias dropped", DENSE, rule("dt_bias", mx.zeros_like), layer="layer 0"),
        Fault("convolution taps reversed", DENSE,
              rule("conv1d", lambda taps: mx.contiguous(taps[::-1])), layer="layer 0"),
        Fault("alpha before beta", DENSE,
              mixer_inputs(NET, lambda _, rows: [*rows[:2], rows[3], rows[2]]), layer="layer 0"),
        _on_mlx("key head by division", DENSE, recurrence(_key_head_by_division), "layer 0"),
        _on_mlx("decay after the update", DENSE, recurrence(_decay_after_the_update), "layer 0"),
        _on_mlx("output before the update", DENSE,
                recurrence(_output_before_the_update), "layer 0"),
        _on_mlx("gate before the delta net's norm", DENSE,
                around("kernels.mlx.kernels.delta_rule", _gate_before_the_norm), "layer 0"),
        _on_mlx("all queries before all gates", DENSE,
                mixer_inputs(ATTENTION, _queries_then_gates), "layer 3"),
        _on_mlx("attention gate dropped", DENSE,
                setting("kernels.mlx.compiled.sigmoid_gate", lambda x, _: x), "layer 3"),
        Fault("whole head rotated", DENSE,
              misreading("qwen35.rope.dimension_count"), layer="layer 3"),
        Fault("RoPE frequencies from the head size", DENSE,
              around("decoder.config.geometric_periods", lambda f, b, n: f(b, 2 * n)[:n]),
              layer="layer 3"),
        Fault("shared expert dropped", MOE, ignoring_tensors("*_shexp.*"), layer="layer 0"),
        _on_mlx("shared expert ungated", MOE,
                setting("kernels.mlx.compiled.sigmoid_gate", lambda x, _: x), "layer 0"),
        Fault("MTP block run as a layer", "qwen35moe-routing/text-only",
              misreading("qwen35moe.nextn_predict_layers")),
    ],
    "steps": [
        Fault("convolution inputs lost between passes", DENSE, _forgetting(0)),
        Fault("delta rule's state lost between passes", DENSE, _forgetting(1)),
    ],
}
# fmt: on
