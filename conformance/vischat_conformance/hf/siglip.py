"""The SigLIP tower of Gemma 3 and SmolVLM."""

from vischat_conformance.hf.source import ATTENTION, Config, GgufFile, Tensors, prefixed

LAYER = {
    **ATTENTION,
    "attn_out": "self_attn.out_proj",
    "ln1": "layer_norm1",
    "ln2": "layer_norm2",
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
}


def siglip_names(root: str) -> dict[str, str]:
    return {
        "v.patch_embd": f"{root}.embeddings.patch_embedding",
        "v.position_embd": f"{root}.embeddings.position_embedding",
        "v.post_ln": f"{root}.post_layernorm",
        **prefixed("v.blk.N.", f"{root}.encoder.layers.N.", LAYER),
    }


def siglip_config(vision: GgufFile, tower: Tensors) -> Config:
    return {
        "hidden_size": vision["embedding_length"],
        "intermediate_size": len(tower["v.blk.0.ffn_up.weight"]),
        "num_hidden_layers": vision["block_count"],
        "num_attention_heads": vision["attention.head_count"],
        "image_size": vision["image_size"],
        "patch_size": vision["patch_size"],
        "layer_norm_eps": vision["attention.layer_norm_epsilon"],
        "hidden_act": "gelu_pytorch_tanh" if vision.keys.get("clip.use_gelu") else "quick_gelu",
    }
