"""The Qwen families as Hugging Face checkpoints."""

import re

import numpy as np
from PIL.Image import Resampling

from vischat_conformance.hf import delta_net
from vischat_conformance.hf.source import (
    GATED_FFN,
    LLAMA_LAYER,
    Checkpoint,
    Config,
    GgufFile,
    Tensors,
    decoder_names,
    decoder_tensors,
    normalisation,
    prefixed,
    rename,
    text_config,
    tower_tensors,
)

LAYER = {
    **LLAMA_LAYER,
    **delta_net.LAYER,
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_up_exps.weight": "mlp.experts.gate_up_proj",
    "ffn_down_exps.weight": "mlp.experts.down_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{n}_shexp": f"mlp.shared_expert.{n}_proj" for n in ("gate", "up", "down")},
}
TOWER_LAYER = {
    **{f"attn_{part}": f"attn.{part}" for part in ("q", "k", "v", "qkv")},
    "attn_out": "attn.proj",
    "ln1": "norm1",
    "ln2": "norm2",
}
PLAIN_FFN = {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"}
# What a merger calls its norm and its two matrices.
OLD_MERGER, NEW_MERGER = ("ln_q", "mlp.0", "mlp.2"), ("norm", "linear_fc1", "linear_fc2")
# Architecture -> model type, and the start of its class names.
THIRD_GENERATION = {
    "qwen3vl": ("qwen3_vl", "Qwen3VL"),
    "qwen3vlmoe": ("qwen3_vl_moe", "Qwen3VLMoe"),
    "qwen35": ("qwen3_5", "Qwen3_5"),
    "qwen35moe": ("qwen3_5_moe", "Qwen3_5Moe"),
}
OMNI25_TOKENS = {
    "image_token": "<|IMAGE|>",
    "vision_bos_token": "<|vision_bos|>",
    "vision_eos_token": "<|vision_eos|>",
    "video_token": "<|VIDEO|>",
    "audio_token": "<|AUDIO|>",
    "audio_bos_token": "<|audio_bos|>",
    "audio_eos_token": "<|audio_eos|>",
}
OMNI3_TOKENS = {
    "image_token": "<|image_pad|>",
    "vision_bos_token": "<|vision_start|>",
    "vision_eos_token": "<|vision_end|>",
    "video_token": "<|video_pad|>",
    "audio_token": "<|audio_pad|>",
    "audio_bos_token": "<|audio_start|>",
    "audio_eos_token": "<|audio_end|>",
}
ROW_LIMITS = (8, 4096)  # llama.cpp's limits on a picture's rows, where the file sets none
MERGE = 2


def qwen25_vl(text: GgufFile, vision: GgufFile) -> Checkpoint:
    tower = _tower(vision)
    for name in [name for name in tower if ".attn_q." in name]:
        parts = [tower.pop(name.replace("attn_q", f"attn_{part}")) for part in "qkv"]
        tower[name.replace("attn_q", "attn_qkv")] = np.concatenate(parts)
    config = {
        "architectures": ["Qwen2_5_VLForConditionalGeneration"],
        "model_type": "qwen2_5_vl",
        **_text_config(text),
        **_marker_ids(text),
        "vision_config": _vision_config(vision, tower),
    }
    names = decoder_names("model", LAYER) | _tower_names("visual", GATED_FFN, OLD_MERGER)
    tensors = rename(decoder_tensors(text) | tower, names)
    return _checkpoint(vision, config, tensors, "Qwen2_5_VLProcessor", {})


def qwen25_omni(text: GgufFile, vision: GgufFile) -> Checkpoint:
    tower = _tower(vision)
    names = decoder_names("model", LAYER) | _tower_names("visual", GATED_FFN, OLD_MERGER)
    config = {
        "architectures": ["Qwen2_5OmniModel"],
        **_omni_config(text, vision, tower, "qwen2_5_omni"),
    }
    tensors = rename(decoder_tensors(text) | tower, prefixed("", "thinker.", names))
    return _checkpoint(
        vision, config, tensors, "Qwen2_5OmniProcessor", _or_spare(text, OMNI25_TOKENS)
    )


def qwen3(text: GgufFile, vision: GgufFile) -> Checkpoint:
    """Qwen3-VL, Qwen3-Omni and Qwen3.5, which share a projector type."""
    if vision.keys.get("clip.has_audio_encoder"):
        return _qwen3_omni(text, vision)
    model_type, name = THIRD_GENERATION[text.arch]
    decoder, tower, language = decoder_tensors(text), _tower(vision), _text_config(text)
    for gate in [name for name in decoder if ".ffn_gate_exps." in name]:
        parts = [decoder.pop(gate), decoder.pop(gate.replace("gate", "up"))]
        decoder[gate.replace("gate", "gate_up")] = np.concatenate(parts, axis=1)
    if text.arch == "qwen3vlmoe":  # published with each expert as [inputs, outputs]
        decoder |= {name: array.swapaxes(1, 2) for name, array in decoder.items() if "exps" in name}
    if text.arch.startswith("qwen35"):
        decoder, language = delta_net.convert(text, decoder, language)
    config = {
        "architectures": [f"{name}ForConditionalGeneration"],
        "model_type": model_type,
        "tie_word_embeddings": language["tie_word_embeddings"],
        **_marker_ids(text),
        "text_config": {"model_type": f"{model_type}_text", **language},
        "vision_config": {"model_type": model_type, **_vision_config(vision, tower)},
    }
    names = {
        **decoder_names("model.language_model", LAYER),
        **_tower_names("model.visual", PLAIN_FFN, NEW_MERGER),
        **_deepstack_names("model.visual.deepstack_merger_list", tower, NEW_MERGER),
    }
    return _checkpoint(vision, config, rename(decoder | tower, names), "Qwen3VLProcessor", {})


def _qwen3_omni(text: GgufFile, vision: GgufFile) -> Checkpoint:
    decoder, tower = decoder_tensors(text), _tower(vision)
    names = {
        **decoder_names("model", LAYER),
        **_tower_names("visual", PLAIN_FFN, OLD_MERGER),
        **_deepstack_names("visual.merger_list", tower, OLD_MERGER),
    }
    for stacked in [name for name in decoder if "_exps." in name]:  # published one by one
        _, layer, kind, _ = stacked.split(".")
        for number, expert in enumerate(decoder.pop(stacked)):
            name = f"mlp.experts.{number}.{kind.split('_')[1]}_proj.weight"
            decoder[f"blk.{layer}.{name}"] = expert
            names[f"blk.N.{name}"] = f"model.layers.N.{name}"
    config = {
        "architectures": ["Qwen3OmniMoeForConditionalGeneration"],
        **_omni_config(text, vision, tower, "qwen3_omni_moe"),
    }
    tensors = rename(decoder | tower, prefixed("", "thinker.", names))
    return _checkpoint(
        vision, config, tensors, "Qwen3OmniMoeProcessor", _or_spare(text, OMNI3_TOKENS)
    )


def _tower(vision: GgufFile) -> Tensors:
    """The tower's tensors, with the two frames of the patch kernel joined into one 3D kernel."""
    tower = tower_tensors(vision)
    frames = [tower["v.patch_embd.weight"], tower.pop("v.patch_embd.weight.1")]
    return tower | {"v.patch_embd.weight": np.stack(frames, axis=2)}


def _tower_names(root: str, ffn: dict[str, str], merger: tuple[str, ...]) -> dict[str, str]:
    parts = dict(zip(("v.post_ln", "mm.0", "mm.2"), merger, strict=True))
    return {
        "v.patch_embd": f"{root}.patch_embed.proj",
        "v.position_embd": f"{root}.pos_embed",
        **prefixed("v.blk.N.", f"{root}.blocks.N.", TOWER_LAYER | ffn),
        **prefixed("", f"{root}.merger.", parts),
    }


def _deepstack_layers(tower: Tensors) -> list[int]:
    return sorted({int(name.split(".")[2]) for name in tower if name.startswith("v.deepstack.")})


def _deepstack_names(root: str, tower: Tensors, merger: tuple[str, ...]) -> dict[str, str]:
    return {
        f"v.deepstack.{layer}.{old}": f"{root}.{number}.{new}"
        for number, layer in enumerate(_deepstack_layers(tower))
        for old, new in zip(("norm", "fc1", "fc2"), merger, strict=True)
    }


def _text_config(text: GgufFile) -> Config:
    rope = {"rope_type": "default", "mrope_section": text["rope.dimension_sections"][:3]}
    config = text_config(text) | {"hidden_act": "silu", "rope_theta": text["rope.freq_base"]}
    if text.arch == "qwen2vl":
        del config["head_dim"]
        return config | {"rope_scaling": {"type": "default", **rope}}
    config["rope_scaling"] = rope | {"mrope_interleaved": True}
    if text.get("expert_count"):
        config |= {
            "num_experts": text["expert_count"],
            "num_experts_per_tok": text["expert_used_count"],
            "moe_intermediate_size": text["expert_feed_forward_length"],
            "norm_topk_prob": True,
            "decoder_sparse_step": 1,
            "mlp_only_layers": [],
        }
    return config


def _vision_config(vision: GgufFile, tower: Tensors) -> Config:
    depth = vision["block_count"]
    config = {
        "depth": depth,
        "hidden_size": vision["embedding_length"],
        "intermediate_size": len(tower["v.blk.0.ffn_up.weight"]),
        "out_hidden_size": vision["projection_dim"],
        "num_heads": vision["attention.head_count"],
        "in_channels": 3,
        "patch_size": vision["patch_size"],
        "spatial_merge_size": MERGE,
        "temporal_patch_size": 2,
    }
    if every := vision.get("n_wa_pattern"):
        return config | {
            "hidden_act": "silu",
            "window_size": 112,
            "fullatt_block_indexes": list(range(every - 1, depth, every)),
            "tokens_per_second": 2,
        }
    return config | {
        "hidden_act": "gelu_pytorch_tanh",
        "num_position_embeddings": len(tower["v.position_embd.weight"]),
        "deepstack_visual_indexes": _deepstack_layers(tower),
    }


def _marker_ids(text: GgufFile) -> dict[str, int]:
    """Qwen2.5-Omni spells the markers its own way, and a vocabulary has one spelling."""
    return text.token_ids(
        image_token_id="<|IMAGE|>",
        video_token_id="<|VIDEO|>",
        vision_start_token_id="<|vision_bos|>",
        vision_end_token_id="<|vision_eos|>",
    ) | text.token_ids(
        image_token_id="<|image_pad|>",
        video_token_id="<|video_pad|>",
        vision_start_token_id="<|vision_start|>",
        vision_end_token_id="<|vision_end|>",
    )


def _omni_config(text: GgufFile, vision: GgufFile, tower: Tensors, model_type: str) -> Config:
    """An Omni model that does not speak. Its audio encoder has sizes, but no weights."""
    ids = _marker_ids(text)
    if model_type == "qwen2_5_omni":
        ids = {re.sub("^(image|video)_token_id", r"\1_token_index", k): n for k, n in ids.items()}
    audio = {
        "d_model": "embedding_length",
        "encoder_ffn_dim": "feed_forward_length",
        "encoder_layers": "block_count",
        "encoder_attention_heads": "attention.head_count",
        "num_mel_bins": "num_mel_bins",
        "output_dim": "projection_dim",
    }
    thinker = {
        "model_type": f"{model_type}_thinker",
        **ids,
        "text_config": _text_config(text),
        "vision_config": _vision_config(vision, tower),
        "audio_config": {name: vision.keys[f"clip.audio.{key}"] for name, key in audio.items()},
    }
    return {"model_type": model_type, "enable_audio_output": False, "thinker_config": thinker}


def _or_spare(text: GgufFile, tokens: dict[str, str]) -> dict[str, str]:
    """An Omni processor insists on audio and video tokens, which a tiny vocabulary may lack."""
    return {role: each if each in text.tokens else "<|fim_pad|>" for role, each in tokens.items()}


def _checkpoint(
    vision: GgufFile, config: Config, tensors: Tensors, processor: str, tokens: dict[str, str]
) -> Checkpoint:
    least, most = (rows * (vision["patch_size"] * MERGE) ** 2 for rows in ROW_LIMITS)
    image_processor = {
        "image_processor_type": "Qwen2VLImageProcessor",
        **normalisation(vision),
        "resample": Resampling.BICUBIC,
        "patch_size": vision["patch_size"],
        "temporal_patch_size": 2,
        "merge_size": MERGE,
        "min_pixels": vision.get("image_min_pixels", least),
        "max_pixels": vision.get("image_max_pixels", most),
    }
    if "thinker_config" in config:
        image_processor["feature_extractor_type"] = "WhisperFeatureExtractor"
    return Checkpoint(config, tensors, image_processor, {"processor_class": processor}, tokens)
