"""What Qwen3.5's decoder needs beyond Qwen3-VL's: its gated delta-net layers, and its norms."""

import numpy as np

from vischat_conformance.hf.source import Config, GgufFile, Tensors

LAYER = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_a": "linear_attn.A_log",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}


def convert(text: GgufFile, tensors: Tensors, config: Config) -> tuple[Tensors, Config]:
    """The tensors as published, still under their GGUF names, and the whole text config."""
    layers = config["num_hidden_layers"] - text.get("nextn_predict_layers", 0)
    # Blocks after the last layer only draft tokens.
    drafting = tuple(f"blk.{n}." for n in range(layers, config["num_hidden_layers"]))
    tensors = {name: array for name, array in tensors.items() if not name.startswith(drafting)}
    recurrent = [f"blk.{layer}.ssm_a" in tensors for layer in range(layers)]
    for layer in np.flatnonzero(recurrent):
        _convert_layer(text, tensors, f"blk.{layer}.")
    for name, array in tensors.items():
        if name.endswith("norm.weight") and "ssm_norm" not in name:
            tensors[name] = array - 1  # the norm multiplies by 1 + weight
        elif name.endswith("ffn_gate_inp_shexp.weight"):
            tensors[name] = array.reshape(1, -1)

    config = config | {
        "num_hidden_layers": layers,
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
        "full_attention_interval": text.get("full_attention_interval", 4),
        "linear_conv_kernel_dim": text["ssm.conv_kernel"],
        "linear_key_head_dim": text["ssm.state_size"],
        "linear_value_head_dim": text["ssm.state_size"],
        "linear_num_key_heads": text["ssm.group_count"],
        "linear_num_value_heads": text["ssm.time_step_rank"],
    }
    config["rope_parameters"] = config.pop("rope_scaling") | {
        "rope_theta": config.pop("rope_theta"),
        "partial_rotary_factor": text["rope.dimension_count"] / config["head_dim"],
    }
    if shared := text.get("expert_shared_feed_forward_length"):
        config["shared_expert_intermediate_size"] = shared
    return tensors, config


def _convert_layer(text: GgufFile, tensors: Tensors, block: str) -> None:
    key_heads, value_heads = text["ssm.group_count"], text["ssm.time_step_rank"]
    values = text["ssm.inner_size"]
    for fused, first, second, size in (
        ("attn_qkv_gate", "attn_qkv", "attn_gate", values),
        ("ssm_beta_alpha", "ssm_beta", "ssm_alpha", value_heads),
    ):
        if (weight := tensors.pop(f"{block}{fused}.weight", None)) is not None:
            tensors[f"{block}{first}.weight"] = weight[:-size]
            tensors[f"{block}{second}.weight"] = weight[-size:]

    def grouped(array: np.ndarray, rows: int) -> np.ndarray:
        """Reorder the value heads in the last `rows`, from cycling over key heads to grouped."""
        heads = array[-rows:].reshape(value_heads // key_heads, key_heads, -1).swapaxes(0, 1)
        return np.concatenate([array[:-rows], heads.reshape(rows, *array.shape[1:])])

    for name in ("attn_qkv.weight", "attn_gate.weight", "ssm_conv1d.weight"):
        tensors[block + name] = grouped(tensors[block + name], values)
    for name in ("ssm_beta.weight", "ssm_alpha.weight", "ssm_dt.bias", "ssm_a"):
        tensors[block + name] = grouped(tensors[block + name], value_heads)
    tensors[f"{block}ssm_out.weight"] = grouped(tensors[f"{block}ssm_out.weight"].T, values).T
    tensors[f"{block}ssm_conv1d.weight"] = tensors[f"{block}ssm_conv1d.weight"][:, None]
    tensors[f"{block}ssm_a"] = np.log(-tensors[f"{block}ssm_a"])
