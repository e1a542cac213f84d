"""What Qwen3.5 adds to a decoder file: delta-net layers, a shared expert and an MTP block."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from vischat_conformance.pairs.seeded import Tensor, matrix, scale
from vischat_conformance.pairs.spec import DecoderSpec


def metadata(spec: DecoderSpec) -> dict[str, Any]:
    blocks = range(spec.layers + spec.mtp_blocks)
    return {
        "expert_shared_feed_forward_length": spec.shared_expert_ffn or None,
        "ssm.conv_kernel": spec.conv_taps,
        "ssm.state_size": spec.state_size,
        "ssm.group_count": spec.key_heads,
        "ssm.time_step_rank": spec.value_heads,
        "ssm.inner_size": spec.value_heads * spec.state_size,
        "attention.recurrent_layers": [spec.is_recurrent(block) for block in blocks],
        "full_attention_interval": spec.global_every,
        "rope.dimension_count": spec.rotated,
        "nextn_predict_layers": spec.mtp_blocks or None,
    }


def delta_net(spec: DecoderSpec, layer: int) -> Iterator[Tensor]:
    width, heads = spec.width, spec.value_heads
    values = heads * spec.state_size
    channels = 2 * spec.key_heads * spec.state_size + values
    sizes = {"attn_qkv": channels, "attn_gate": values, "ssm_beta": heads, "ssm_alpha": heads}
    if spec.fused_delta:
        sizes = {"attn_qkv_gate": channels + values, "ssm_beta_alpha": 2 * heads}

    yield scale("attn_norm.weight", width)
    for name, size in sizes.items():
        yield matrix(f"{name}.weight", size, width, gain=1.25)
    yield replace(matrix("ssm_conv1d.weight", channels, spec.conv_taps), always_f32=True)
    yield Tensor("ssm_dt.bias", (heads,), std=1.0, mean=spec.dt_bias)
    # Heads remember from two tokens to hundreds, so both the decay and a lost state show.
    slowed = 1 + spec.dt_bias
    rates = tuple(-1 / (2 << (3 * head + layer) % 8) / slowed for head in range(heads))
    yield Tensor("ssm_a", (heads,), values=rates)
    yield scale("ssm_norm.weight", spec.state_size, spec.delta_gain)
    yield matrix("ssm_out.weight", width, values)


def extras(spec: DecoderSpec, layer: int) -> Iterator[Tensor]:
    width, hidden = spec.width, spec.shared_expert_ffn
    if hidden:
        shape = (width,) if spec.flat_shared_gate else (1, width)
        yield replace(matrix("ffn_gate_inp_shexp.weight", *shape, gain=1.5), always_f32=True)
        yield matrix("ffn_gate_shexp.weight", hidden, width)
        yield matrix("ffn_up_shexp.weight", hidden, width)
        yield matrix("ffn_down_shexp.weight", width, hidden, gain=1.5)
    if layer >= spec.layers:
        yield matrix("nextn.eh_proj.weight", width, 2 * width)
        for name in ("enorm", "hnorm", "shared_head_norm"):
            yield scale(f"nextn.{name}.weight", width)
