"""A GGUF file as keys and float32 tensors, and the steps that every family's conversion shares."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFReader
from gguf.quants import dequantize

from vischat_conformance.errors import ConformanceError
from vischat_conformance.suite import shards

Config = dict[str, Any]
Tensors = dict[str, np.ndarray]

ATTENTION = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
}
GATED_FFN = {"ffn_gate": "mlp.gate_proj", "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj"}
LLAMA_LAYER = {
    **ATTENTION,
    **GATED_FFN,
    "attn_output": "self_attn.o_proj",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}


@dataclass(frozen=True)
class Checkpoint:
    config: Config
    tensors: Tensors
    image_processor: Config
    processor: Config
    named_tokens: Mapping[str, str]  # the tokenizer attributes that the processor reads


class GgufFile:
    """`file["block_count"]` reads a key of the architecture, or of an mmproj's vision encoder."""

    def __init__(self, path: Path) -> None:
        readers = [GGUFReader(shard) for shard in shards(path)]
        self.path = path
        self.keys = {name: field.contents() for name, field in readers[0].fields.items()}
        self.arch: str = self.keys["general.architecture"]
        self.tensors: Tensors = {
            tensor.name: np.array(dequantize(tensor.data, tensor.tensor_type))
            for reader in readers
            for tensor in reader.tensors
        }
        self._prefix = "clip.vision" if self.arch == "clip" else self.arch

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise ConformanceError(f"{self.path} has no key {self._prefix}.{key}.")
        return value

    def get(self, key: str, default: Any = None) -> Any:
        value = self.keys.get(f"{self._prefix}.{key}", default)
        # The shortest decimal that reads back as this float32: 1e-06, not 9.99999997e-07.
        return float(str(np.float32(value))) if isinstance(value, float) else value

    def per_layer(self, key: str) -> list[Any]:
        value = self[key]
        return value if isinstance(value, list) else [value] * self["block_count"]

    @property
    def tokens(self) -> list[str]:
        return self.keys["tokenizer.ggml.tokens"]

    def token_ids(self, **texts: str) -> dict[str, int]:
        """The id of each of these tokens that the vocabulary has."""
        return {key: self.tokens.index(text) for key, text in texts.items() if text in self.tokens}

    def special_ids(self) -> dict[str, int | None]:
        roles = {"bos": "bos", "eos": "eos", "pad": "padding"}
        return {
            f"{name}_token_id": self.keys.get(f"tokenizer.ggml.{role}_token_id")
            for name, role in roles.items()
        }


def prefixed(source: str, target: str, names: Mapping[str, str]) -> dict[str, str]:
    return {f"{source}{old}": f"{target}{new}" for old, new in names.items()}


def decoder_names(root: str, layer: Mapping[str, str], head: str = "lm_head") -> dict[str, str]:
    return {
        "token_embd": f"{root}.embed_tokens",
        "output_norm": f"{root}.norm",
        "output": head,
        **prefixed("blk.N.", f"{root}.layers.N.", layer),
    }


def rename(tensors: Tensors, names: Mapping[str, str]) -> Tensors:
    """Rename by whole name, or else by the part before `.weight` or `.bias`. N is any layer."""
    renamed = {}
    for name, array in tensors.items():
        layer = re.search(r"(?<=blk\.)\d+", name)
        pattern = name.replace(layer[0], "N", 1) if layer else name
        stem, _, suffix = pattern.rpartition(".")
        if pattern not in names and stem not in names:
            raise ConformanceError(f"The tensor {name} has no place in a Hugging Face checkpoint.")
        new = names.get(pattern) or f"{names[stem]}.{suffix}"
        renamed[new.replace(".N.", f".{layer[0]}.") if layer else new] = array
    return renamed


def text_config(text: GgufFile) -> Config:
    """The keys that all the decoders name alike."""
    heads = text["attention.head_count"]
    return {
        "vocab_size": len(text.tensors["token_embd.weight"]),
        "hidden_size": text["embedding_length"],
        "num_hidden_layers": text["block_count"],
        "num_attention_heads": heads,
        "num_key_value_heads": text.per_layer("attention.head_count_kv")[0],
        "head_dim": text.get("attention.key_length", text["embedding_length"] // heads),
        "intermediate_size": np.ravel(text.get("feed_forward_length", 0))[0].item(),
        "max_position_embeddings": text["context_length"],
        "rms_norm_eps": text["attention.layer_norm_rms_epsilon"],
        "tie_word_embeddings": "output.weight" not in text.tensors,
        **text.special_ids(),
    }


def decoder_tensors(text: GgufFile) -> Tensors:
    """The decoder's tensors, with each attention layer's fused QKV taken apart."""
    tensors, config = dict(text.tensors), text_config(text)
    keys = config["num_key_value_heads"] * config["head_dim"]
    for name in text.tensors:
        block, fused, suffix = name.partition(".attn_qkv.")
        if fused and f"{block}.ssm_a" not in tensors:
            parts = np.split(tensors.pop(name), [-2 * keys, -keys])
            tensors |= {f"{block}.attn_{n}.{suffix}": p for n, p in zip("qkv", parts, strict=True)}
    return tensors


def tower_tensors(vision: GgufFile) -> Tensors:
    """The tower's tensors, without audio, and with the FFN names that old files swap put right."""
    tensors = {n: a for n, a in vision.tensors.items() if not n.startswith(("a.", "mm.a."))}
    down = tensors.get("v.blk.0.ffn_down.weight")
    if down is None or len(down) == vision["embedding_length"]:
        return tensors
    other = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    return {re.sub("ffn_up|ffn_down", lambda m: other[m[0]], n): a for n, a in tensors.items()}


def normalisation(vision: GgufFile) -> Config:
    return {
        "do_convert_rgb": True,
        "do_resize": True,
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": vision["image_mean"],
        "image_std": vision["image_std"],
    }
