"""Faults in the decoder's mathematics and masks."""

from dataclasses import replace

import mlx.core as mx
import numpy as np

from mlx_vischat.kernels.mlx.attention import SpanAttention
from support.faults.fault import Fault
from support.patching import (
    architecture,
    around,
    built,
    ignoring_tensors,
    misreading,
    result,
    setting,
    sliding_window,
)

DECODER = "decoder.model.Decoder"


def span(attention):
    return setting("vision.families.Family.span_attention", lambda *_: attention)


def visibility(change):
    """`change(rows, rule)` alters who the rows of one attention call see."""
    return result(
        "decoder.segment.Segment.attention_calls",
        lambda calls: [(start, stop, change(stop - start, rule)) for start, stop, rule in calls],
    )


def deepstack(change):
    return result(f"{DECODER}._inputs", lambda inputs: (inputs[0], change(inputs[1])))


def _unnormalised_shares(original, experts, x, router_input):
    shares = mx.softmax(mx.array(experts.gate_inp(router_input)), axis=-1)
    kept = mx.topk(shares, experts.used, axis=-1).sum(axis=-1, keepdims=True)
    return original(experts, x, router_input) * experts.kernels.xp.array(kept)


# fmt: off
FAULTS = {
    "decoder": [
        Fault("span causal wrongly", "gemma3/wide",
              span(SpanAttention.CAUSAL), "wrong span mask", "layer 0"),
        Fault("span bidirectional wrongly", "qwen3vl/wide",
              span(SpanAttention.ALL_LAYERS), "wrong span mask", "layer 0"),
        Fault("E-series span bidirectional", "gemma4e/wide",
              span(SpanAttention.SLIDING_LAYERS), "wrong span mask"),
        Fault("E-series causal at any width", "gemma4e-narrow/wide",
              span(SpanAttention.CAUSAL), "wrong span mask"),
        Fault("bidirectional in global layers too", "gemma4uv/wide",
              span(SpanAttention.ALL_LAYERS), layer="layer 1"),
        Fault("bidirectional in sliding layers only", "gemma3/wide",
              span(SpanAttention.SLIDING_LAYERS), layer="layer 5"),
        Fault("window ignored in a span", "gemma4uv/wide",
              visibility(lambda _, rule: rule if rule.causal else replace(rule, window=None)),
              layer="layer 0"),
        Fault("window one too long", "gemma3/wide",
              sliding_window(lambda rows: rows + 1)),
        Fault("sectioned for interleaved M-RoPE", "qwen3vl/wide",
              architecture("qwen3vl", mrope="sectioned"), layer="layer 0"),
        Fault("interleaved for sectioned M-RoPE", "qwen25vl/wide",
              architecture("qwen2vl", mrope="interleaved")),
        Fault("pairs 61 and 62 rotate", "qwen3vl-still-pairs/wide",
              result("decoder.config._mrope_axes", lambda axes: np.maximum(axes, 0))),
        Fault("deepstack dropped", "qwen3vl/wide",
              deepstack(lambda _: []), "missing deepstack slice", "layer 0"),
        Fault("deepstack a layer late", "qwen3vl/wide",
              deepstack(lambda slices: [0 * s for s in slices[:1]] + slices),
              "missing deepstack slice", "layer 0"),
        Fault("62-layer scale missed", "gemma3-62-layers/wide",
              architecture("gemma3", layers_scaled_by_width=None)),
        Fault("sliding RoPE base not defaulted", "gemma3-legacy/wide",
              setting("decoder.config._DEFAULT_ROPE_BASE", 1e6)),
        Fault("linear RoPE factor ignored", "gemma3/wide",
              misreading("gemma3.rope.scaling.factor"), layer="layer 5"),
        Fault("rope_freqs ignored", "gemma4uv/wide",
              ignoring_tensors("rope_freqs.weight"), layer="layer 1"),
        Fault("halves rotated for neighbours", "smolvlm/wide",
              architecture("llama", adjacent_pairs=False)),
        Fault("soft cap dropped", "gemma4e/wide", misreading("gemma4.final_logit_softcapping")),
        Fault("layer_output_scale dropped", "gemma4uv/wide", ignoring_tensors("*output_scale*")),
        Fault("junk K and V used", "gemma4e-narrow/wide",
              misreading("gemma4.attention.shared_kv_layers"), layer="layer 3"),
        Fault("per-layer token 1 for image rows", "gemma4e-narrow/wide",
              around("decoder.model.PerLayerInputs.__call__",
                     lambda f, inputs, tokens, *rest: f(inputs, mx.maximum(tokens, 1), *rest))),
        Fault("per-expert scale dropped", "gemma4moe/wide", ignoring_tensors("*_exps.scale")),
        Fault("router scale dropped", "gemma4moe/wide",
              built("decoder.feed_forward.DenseAndRouted",
                    lambda ffn: setattr(ffn, "router_scale", 0 * ffn.router_scale + 1))),
    ],
    "end-to-end": [
        Fault("expert shares not renormalised", "qwen3vlmoe-routing/text-only",
              around("decoder.feed_forward.Experts.__call__", _unnormalised_shares),
              layer="layer 0"),
        Fault("one expert too many", "gemma4moe-routing/text-only",
              misreading("gemma4.expert_used_count", 3)),
        Fault("RMS epsilon 0", "qwen25vl-epsilon/text-only",
              misreading("qwen2vl.attention.layer_norm_rms_epsilon", 0.0)),
    ],
}
# fmt: on
