"""Gemma 3 and Gemma 4 as Hugging Face checkpoints."""

import numpy as np
from PIL.Image import Resampling

from vischat_conformance.errors import ConformanceError
from vischat_conformance.hf.siglip import siglip_config, siglip_names
from vischat_conformance.hf.source import (
    ATTENTION,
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

GEMMA3_LAYER = {
    **LLAMA_LAYER,
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
GEMMA3_NAMES = {
    **decoder_names("language_model.model", GEMMA3_LAYER, "language_model.lm_head"),
    **siglip_names("vision_tower.vision_model"),
    "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
    "mm.input_projection.weight": "multi_modal_projector.mm_input_projection_weight",
}
GEMMA3_TOKENS = {
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_soft_token>",
}

GEMMA4_LAYER = {
    **GEMMA3_LAYER,
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "ffn_gate_up_exps.weight": "experts.gate_up_proj",
    "ffn_down_exps.weight": "experts.down_proj",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
}
_TOWER_MODULES = {**ATTENTION, **GATED_FFN, "attn_out": "self_attn.o_proj"}
GEMMA4_TOWER_LAYER = {
    **_TOWER_MODULES,
    # A matrix sits one level below its clamps.
    **{
        f"{old}.weight": f"{new}.linear.weight"
        for old, new in _TOWER_MODULES.items()
        if "proj" in new
    },
    "ln1": "input_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
}
GEMMA4_SHARED_NAMES = {
    **decoder_names("model.language_model", GEMMA4_LAYER),
    "per_layer_token_embd": "model.language_model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.language_model.per_layer_model_projection",
    "per_layer_proj_norm": "model.language_model.per_layer_projection_norm",
    "mm.input_projection": "model.embed_vision.embedding_projection",
}
GEMMA4_NAMES = {
    **GEMMA4_SHARED_NAMES,
    **prefixed("v.blk.N.", "model.vision_tower.encoder.layers.N.", GEMMA4_TOWER_LAYER),
    "v.patch_embd": "model.vision_tower.patch_embedder.input_proj",
    "v.position_embd.weight": "model.vision_tower.patch_embedder.position_embedding_table",
    "v.std_bias": "model.vision_tower.std_bias",
    "v.std_scale": "model.vision_tower.std_scale",
}
UNIFIED_NAMES = {
    **GEMMA4_SHARED_NAMES,
    "v.patch_norm.1": "model.vision_embedder.patch_ln1",
    "v.patch_embd": "model.vision_embedder.patch_dense",
    "v.patch_norm.2": "model.vision_embedder.patch_ln2",
    "v.position_embd.weight": "model.vision_embedder.pos_embedding",
    "v.patch_norm.3": "model.vision_embedder.pos_norm",
    "mm.a.input_projection": "model.embed_audio.embedding_projection",
}
GEMMA4_TOKENS = {
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
    "image_token": "<|image|>",
    "boa_token": "<|audio>",
    "eoa_token": "<audio|>",
}
GEMMA4_TURNS = {"sot_token": "<|turn>", "eot_token": "<turn|>", "think_token": "<|think|>"}
CAUSAL_WIDTHS = (1536, 2560)  # how llama.cpp knows E2B and E4B, whose pictures are causal
SOFT_TOKENS = 280  # the published budget of rows for a picture


def gemma3(text: GgufFile, vision: GgufFile) -> Checkpoint:
    decoder, tower, language = decoder_tensors(text), tower_tensors(vision), text_config(text)
    # Gemma 3's RMS norm multiplies by 1 + weight, and the converter has added the 1.
    tensors = {
        name: array - 1 if name.endswith("norm.weight") else array
        for name, array in (decoder | tower).items()
    }
    side = vision["image_size"]
    rows = (side // vision["patch_size"] // vision.get("projector.scale_factor", 4)) ** 2
    query_scale = language["head_dim"]
    if language["num_hidden_layers"] == 62:  # how llama.cpp knows the 27B model
        query_scale = language["hidden_size"] // language["num_attention_heads"]
    config = {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "mm_tokens_per_image": rows,
        "image_token_index": len(text.tokens),  # unless the vocabulary has it
        **text.token_ids(**{f"{name}_index": token for name, token in GEMMA3_TOKENS.items()}),
        "text_config": {
            "model_type": "gemma3_text",
            **language,
            "mm_tokens_per_image": rows,  # where mlx-vlm looks for it
            "query_pre_attn_scalar": query_scale,
            "sliding_window": text["attention.sliding_window"],
            "sliding_window_pattern": text.get("attention.sliding_window_pattern", 6),
            "rope_theta": text["rope.freq_base"],
            "rope_local_base_freq": text.get("rope.freq_base_swa", 1e4),
            "rope_scaling": {"rope_type": "linear", "factor": text.get("rope.scaling.factor", 1.0)},
        },
        "vision_config": {
            "model_type": "siglip_vision_model",
            **siglip_config(vision, tower),
            "vision_use_head": False,
        },
    }
    image_processor = {
        "image_processor_type": "Gemma3ImageProcessor",
        **normalisation(vision),
        "resample": Resampling.BILINEAR,
        "size": {"height": side, "width": side},
        "image_seq_length": rows,
    }
    processor = {"processor_class": "Gemma3Processor", "image_seq_length": rows}
    tensors = rename(tensors, GEMMA3_NAMES)
    return Checkpoint(config, tensors, image_processor, processor, GEMMA3_TOKENS)


def gemma4(text: GgufFile, vision: GgufFile) -> Checkpoint:
    tower = tower_tensors(vision)
    width, heads = vision["embedding_length"], vision["attention.head_count"]
    tower["v.patch_embd.weight"] = _channels_last(tower["v.patch_embd.weight"].reshape(width, -1))
    tower |= {name: array[0] for name, array in tower.items() if name.endswith(("_min", "_max"))}
    vision_config = {
        "hidden_size": width,
        "intermediate_size": vision["feed_forward_length"],
        "num_hidden_layers": vision["block_count"],
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_dim": width // heads,
        "position_embedding_size": tower["v.position_embd.weight"].shape[1],
        "use_clipped_linears": "v.blk.0.attn_q.input_min" in tower,
        "standardize": "v.std_bias" in tower,
    }
    config = {"model_type": "gemma4", "vision_config": vision_config, "audio_config": None}
    causal = text["embedding_length"] in CAUSAL_WIDTHS
    return _gemma4(text, vision, "Gemma4", config, rename(tower, GEMMA4_NAMES), causal)


def gemma4_unified(text: GgufFile, vision: GgufFile) -> Checkpoint:
    tower = dict(vision.tensors)  # audio too: here it is a single matrix
    for name in ("v.patch_embd.weight", "v.patch_norm.1.weight", "v.patch_norm.1.bias"):
        tower[name] = _channels_last(tower[name])
    tower["v.position_embd.weight"] = tower["v.position_embd.weight"].swapaxes(0, 1)
    width, audio = vision["embedding_length"], tower["mm.a.input_projection.weight"].shape[1]
    audio_sizes = ("audio_embed_dim", "audio_samples_per_token", "hidden_size", "output_proj_dims")
    config = {
        "model_type": "gemma4_unified",
        "vision_config": {
            "mm_embed_dim": width,
            "output_proj_dims": width,
            "mm_posemb_size": len(tower["v.position_embd.weight"]),
        },
        "audio_config": {"model_type": "gemma4_unified_audio", **dict.fromkeys(audio_sizes, audio)},
    }
    tensors = rename(tower, UNIFIED_NAMES)
    return _gemma4(text, vision, "Gemma4Unified", config, tensors, causal=False)


def _channels_last(array: np.ndarray) -> np.ndarray:
    """Reorder a flattened patch, on the last axis, from RR..GG..BB.. to RGBRGB.."""
    return array.reshape(*array.shape[:-1], 3, -1).swapaxes(-1, -2).reshape(array.shape)


def _gemma4(
    text: GgufFile, vision: GgufFile, name: str, own: Config, tower: Tensors, causal: bool
) -> Checkpoint:
    """Completes a Gemma 4 checkpoint. `name` starts the names of its transformers classes."""
    patches = {
        "patch_size": vision["patch_size"],
        "pooling_kernel_size": vision.get("projector.scale_factor", 3),
    }
    tokens = {**GEMMA4_TOKENS, "audio_token": "<|audio|>", "video_token": "<|video|>"}
    config = {
        "architectures": [f"{name}ForConditionalGeneration"],
        **own,
        **text.token_ids(**{f"{role}_id": token for role, token in tokens.items()}),
        "text_config": {
            "model_type": f"{own['model_type']}_text",
            **_gemma4_text_config(text),
            "use_bidirectional_attention": None if causal else "vision",
        },
        "vision_config": {
            "model_type": f"{own['model_type']}_vision",
            **own["vision_config"],
            **patches,
            "rms_norm_eps": vision["attention.layer_norm_epsilon"],
        },
    }
    image_processor = {
        "image_processor_type": f"{name}ImageProcessor",
        "feature_extractor_type": f"{name}AudioFeatureExtractor",
        **normalisation(vision),
        **patches,
        "resample": Resampling.BICUBIC,
        "max_soft_tokens": SOFT_TOKENS,
    }
    processor = {"processor_class": f"{name}Processor", "image_seq_length": SOFT_TOKENS}
    decoder = decoder_tensors(text)
    del decoder["rope_freqs.weight"]  # it becomes partial_rotary_factor
    tensors = rename(decoder, GEMMA4_SHARED_NAMES) | tower
    return Checkpoint(config, tensors, image_processor, processor, GEMMA4_TOKENS | GEMMA4_TURNS)


def _gemma4_text_config(text: GgufFile) -> Config:
    config, sliding = text_config(text), text["attention.sliding_window_pattern"]
    ffn, shared = text.per_layer("feed_forward_length"), text.get("attention.shared_kv_layers", 0)
    if ffn[-1] not in (ffn[0], 2 * ffn[0]):
        raise ConformanceError(
            f"No Hugging Face config describes {text.path}: the FFN of Gemma 4's last layers "
            "must be as wide as the first layer's, or twice as wide."
        )
    first_global = sliding.index(False)
    value_from_key = f"blk.{first_global}.attn_v.weight" not in text.tensors
    return config | {
        "layer_types": ["sliding_attention" if each else "full_attention" for each in sliding],
        "sliding_window": text["attention.sliding_window"],
        "head_dim": text["attention.key_length_swa"],
        "global_head_dim": text["attention.key_length"],
        "attention_k_eq_v": value_from_key,
        "num_global_key_value_heads": (
            text.per_layer("attention.head_count_kv")[first_global] if value_from_key else None
        ),
        "num_kv_shared_layers": shared,
        "use_double_wide_mlp": ffn[-1] != ffn[0],
        "hidden_size_per_layer_input": text.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "final_logit_softcapping": text.get("final_logit_softcapping"),
        "enable_moe_block": bool(text.get("expert_count")),
        "num_experts": text.get("expert_count"),
        "top_k_experts": text.get("expert_used_count"),
        "moe_intermediate_size": text.get("expert_feed_forward_length"),
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": text["rope.freq_base_swa"]},
            "full_attention": {
                "rope_type": "proportional",
                "rope_theta": text["rope.freq_base"],
                "partial_rotary_factor": float(np.mean(text.tensors["rope_freqs.weight"] == 1)),
            },
        },
    }
