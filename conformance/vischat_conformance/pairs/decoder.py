"""The keys and tensors of a decoder file, as llama.cpp's converter names them."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from vischat_conformance.pairs import qwen35
from vischat_conformance.pairs.seeded import Tensor, bias, matrix, scale
from vischat_conformance.pairs.spec import DecoderSpec
from vischat_conformance.pairs.vocabulary import tokenizer_metadata, vocabulary_size

LOGIT_STD = 2.5


def decoder_metadata(spec: DecoderSpec) -> dict[str, Any]:
    layers = range(spec.layers)
    keys: dict[str, Any] = {
        "block_count": spec.layers + spec.mtp_blocks,
        "context_length": spec.context,
        "embedding_length": spec.width,
        "feed_forward_length": _scalar_if_equal([spec.ffn_at(n) for n in layers]) or None,
        "attention.head_count": spec.heads,
        "attention.head_count_kv": _scalar_if_equal([spec.kv_heads_at(n) for n in layers]),
        "attention.layer_norm_rms_epsilon": float(spec.epsilon),
        "attention.sliding_window": spec.window or None,
        "rope.freq_base": float(spec.rope_base),
        "rope.dimension_sections": list(spec.sections) or None,
        "final_logit_softcapping": float(spec.soft_cap) or None,
        "expert_count": spec.experts or None,
        "expert_used_count": spec.experts_used or None,
        "expert_feed_forward_length": spec.expert_ffn or None,
        **_arch_keys(spec),
    }
    return {
        "general.architecture": spec.arch,
        "general.type": "model",
        "general.quantization_version": 2,
        **{f"{spec.arch}.{key}": value for key, value in keys.items()},
        **tokenizer_metadata(spec.dialect, spec.vocab_size, spec.suppressed),
    }


def _scalar_if_equal(values: list[int]) -> int | list[int]:
    return values[0] if len(set(values)) == 1 else values


def _arch_keys(spec: DecoderSpec) -> dict[str, Any]:
    if spec.arch.startswith("qwen2"):
        return {}
    keys: dict[str, Any] = {
        "attention.key_length": spec.head_size,
        "attention.value_length": spec.head_size,
    }
    if spec.arch == "gemma3":
        keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
        keys["rope.freq_base_swa"] = 1e4
    elif spec.arch == "gemma4":
        keys |= {
            "rope.freq_base_swa": 1e4,
            "rope.dimension_count": spec.head_size,
            "rope.dimension_count_swa": spec.sliding_head_size,
            "attention.key_length_swa": spec.sliding_head_size,
            "attention.value_length_swa": spec.sliding_head_size,
            "attention.shared_kv_layers": spec.shared_layers,
            "attention.sliding_window_pattern": [spec.is_sliding(n) for n in range(spec.layers)],
            "embedding_length_per_layer_input": spec.per_layer_width,
        }
    elif spec.arch in ("llama", "mistral3"):
        keys["vocab_size"] = vocabulary_size(spec.dialect, spec.vocab_size)
        keys["rope.dimension_count"] = spec.head_size
    elif spec.state_size:
        keys |= qwen35.metadata(spec)
    elif spec.arch == "glm4":
        keys["rope.dimension_count"] = spec.rotated or spec.head_size
        keys["nextn_predict_layers"] = spec.mtp_blocks
    elif spec.sections:
        keys["n_deepstack_layers"] = spec.deepstack
    return keys


def decoder_tensors(spec: DecoderSpec) -> Iterator[Tensor]:
    vocab = vocabulary_size(spec.dialect, spec.vocab_size)
    root = math.sqrt(spec.width)
    table_std = spec.embedding_gain / (root if spec.arch.startswith("gemma") else 1)
    yield Tensor("token_embd.weight", (vocab, spec.width), table_std)
    if not spec.tied:
        yield matrix("output.weight", vocab, spec.width)
    # Signs are mixed so that a tied model does not just repeat its last token.
    output_gain = table_std * root if spec.tied else 1
    yield Tensor("output_norm.weight", (spec.width,), LOGIT_STD / output_gain)
    if spec.arch == "gemma4":
        pairs = spec.head_size // 2
        divisors = (1.0,) * (pairs // 4) + (1e30,) * (pairs - pairs // 4)
        yield Tensor("rope_freqs.weight", (pairs,), values=divisors)
    if spec.slowed_pairs:
        pairs = spec.head_size // 2
        divisors = tuple(min(max(pair - pairs / 4, 1.0), 8.0) for pair in range(pairs))
        yield Tensor("rope_freqs.weight", (pairs,), values=divisors)
    if spec.per_layer_width:
        total = spec.layers * spec.per_layer_width
        yield Tensor(
            "per_layer_token_embd.weight", (vocab, total), 1 / math.sqrt(spec.per_layer_width)
        )
        yield matrix("per_layer_model_proj.weight", total, spec.width)
        yield scale("per_layer_proj_norm.weight", spec.per_layer_width)
    for layer in range(spec.layers + spec.mtp_blocks):
        mixer = qwen35.delta_net if spec.is_recurrent(layer) else _attention
        for part in (mixer, _feed_forward, _post_norms, qwen35.extras):
            for tensor in part(spec, layer):
                yield replace(tensor, name=f"blk.{layer}.{tensor.name}")


def _attention(spec: DecoderSpec, layer: int) -> Iterator[Tensor]:
    head = spec.head_size_at(layer)
    queries, keys = spec.heads * head, spec.kv_heads_at(layer) * head
    has_keys = spec.owns_kv(layer) or spec.junk_shared_kv
    value_from_key = spec.global_kv_heads and not spec.is_sliding(layer)
    # Qwen3.5 follows each query with a gate, which halves the layer's output on average.
    gating = 2 if spec.state_size else 1
    sizes = {"q": gating * queries}
    if spec.fused_qkv:
        sizes = {"qkv": gating * queries + 2 * keys}
    elif has_keys:
        sizes |= {"k": keys} if value_from_key else {"k": keys, "v": keys}

    yield scale("attn_norm.weight", spec.width)
    for name, size in sizes.items():
        yield matrix(f"attn_{name}.weight", size, spec.width, gain=math.sqrt(spec.score_std))
        if spec.arch.startswith("qwen2"):
            yield bias(f"attn_{name}.bias", size)
    yield matrix("attn_output.weight", spec.width, queries, gain=gating * spec.attention_gain)
    if spec.arch.startswith(("gemma", "qwen3")):
        # Gemma 4 does not scale its scores, so its query norm has to.
        gain = spec.score_std / (math.sqrt(head) if spec.arch == "gemma4" else 1)
        yield scale("attn_q_norm.weight", head, gain)
        if has_keys:
            yield scale("attn_k_norm.weight", head)


def _feed_forward(spec: DecoderSpec, layer: int) -> Iterator[Tensor]:
    width, experts, hidden = spec.width, spec.experts, spec.expert_ffn
    yield scale("post_attention_norm.weight" if spec.state_size else "ffn_norm.weight", width)
    if spec.arch == "glm4":
        yield matrix("ffn_up.weight", 2 * spec.ffn, width)  # the gate's rows come first
        yield matrix("ffn_down.weight", width, spec.ffn)
    elif not spec.arch.endswith("moe"):
        yield matrix("ffn_gate.weight", spec.ffn_at(layer), width)
        gain = spec.ffn_down_gains[layer] if spec.ffn_down_gains else 1.0
        yield matrix("ffn_up.weight", spec.ffn_at(layer), width, gain=1 / gain)
        yield matrix("ffn_down.weight", width, spec.ffn_at(layer), gain=gain)
    if not experts:
        return
    router = matrix("ffn_gate_inp.weight", experts, width, gain=spec.router_gain)
    yield replace(router, always_f32=True)
    yield matrix("ffn_down_exps.weight", experts, width, hidden)
    if spec.fused_experts or spec.arch == "gemma4":
        yield matrix("ffn_gate_up_exps.weight", experts, 2 * hidden, width)
    else:
        yield matrix("ffn_gate_exps.weight", experts, hidden, width)
        yield matrix("ffn_up_exps.weight", experts, hidden, width)
    if spec.arch != "gemma4":
        return
    yield scale("ffn_gate_inp.scale", width, math.sqrt(width))
    yield Tensor("ffn_down_exps.scale", (experts,), std=0.45, mean=1.0)
    for name in ("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"):
        yield scale(f"{name}.weight", width)


def _post_norms(spec: DecoderSpec, layer: int) -> Iterator[Tensor]:
    if not spec.arch.startswith(("gemma", "glm")):
        return
    # Each branch is normalised, so smaller ones keep a deep stack from amplifying noise.
    branch = min(0.35, 1.5 / math.sqrt(spec.layers))
    attention_gain = spec.attention_gain * (spec.residual_gain if layer else 1)
    if spec.arch == "gemma3" and not spec.is_sliding(layer):
        attention_gain *= 3  # global layers are few, and a wrong mask in them must still show
    yield scale("post_attention_norm.weight", spec.width, branch * attention_gain)
    yield scale("post_ffw_norm.weight", spec.width, branch * spec.residual_gain)
    if spec.arch == "gemma4":
        yield Tensor("layer_output_scale.weight", (1,), std=0.06, mean=0.9)
    if spec.per_layer_width:
        yield matrix("inp_gate.weight", spec.per_layer_width, spec.width)
        yield matrix("proj.weight", spec.width, spec.per_layer_width)
        yield scale("post_norm.weight", spec.width, branch / 2)
