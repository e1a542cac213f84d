"""Write the two GGUF files. Their bytes depend on the checkpoint's contents and nothing else."""

from __future__ import annotations

import os
import re
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import GGML_QUANT_VERSION, GGUFWriter, LlamaFileType, SpecialVocab, TokenType

from mlx_vischat.hub.importer.checkpoint import (
    TextSizes,
    VisionSizes,
    read_json,
    read_preprocessing,
    read_sizes,
    reading,
    unsupported,
)
from mlx_vischat.hub.importer.tensors import PlannedTensor, plan_tensors
from mlx_vischat.weights.gguf_header import corrupt

# Raise this with any change to the bytes written: older imports are then made again.
FORMAT_VERSION = 1
VERSION_KEY = "vischat.import_version"

# llama.cpp takes these for control tokens even where a checkpoint does not mark them special.
_LOOKS_SPECIAL = re.compile(r"<\|.*\|>|<unused.*>|<pad>|<mask>")
_SWITCHES = {
    "add_prefix_space": "tokenizer.ggml.add_space_prefix",
    "clean_up_tokenization_spaces": "tokenizer.ggml.clean_spaces",
}


@dataclass(frozen=True)
class PlannedFile:
    writer: GGUFWriter
    tensors: list[PlannedTensor]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def write(self, path: Path) -> None:
        with closing(self.writer) as writer:
            for tensor in self.tensors:
                writer.add_tensor_info(
                    tensor.name, tensor.source.shape, tensor.dtype, tensor.nbytes
                )
            writer.write_header_to_file(path)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        # The writer's own tensor output goes through ndarray.tofile, which drops the error code.
        with path.open("ab") as file:
            file.write(bytes(-file.tell() % writer.data_alignment))
            for tensor in self.tensors:
                file.write(tensor.convert().data)
                file.write(bytes(-tensor.nbytes % writer.data_alignment))
            file.flush()
            os.fsync(file.fileno())


def plan_pair(folder: Path) -> tuple[PlannedFile, PlannedFile]:
    """Checks the whole checkpoint, short of reading its weights."""
    decoder, tower = read_sizes(folder)
    decoder_tensors, tower_tensors = plan_tensors(folder, decoder, tower)
    return (
        PlannedFile(_decoder_metadata(folder, decoder), decoder_tensors),
        PlannedFile(_mmproj_metadata(folder, tower, decoder.width), tower_tensors),
    )


def _new_writer(architecture: str, kind: str) -> GGUFWriter:
    writer = GGUFWriter(None, architecture)
    writer.add_type(kind)
    writer.add_file_type(LlamaFileType.MOSTLY_F16)
    writer.add_quantization_version(GGML_QUANT_VERSION)
    writer.add_uint32(VERSION_KEY, FORMAT_VERSION)
    return writer


def _decoder_metadata(folder: Path, config: TextSizes) -> GGUFWriter:
    writer = _new_writer("llama", "model")
    writer.add_block_count(config.layers)
    writer.add_context_length(config.context)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.ffn_width)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_base)
    writer.add_layer_norm_rms_eps(config.epsilon)
    writer.add_vocab_size(config.vocabulary)
    _add_vocabulary(writer, folder, config.vocabulary)
    return writer


def _mmproj_metadata(folder: Path, config: VisionSizes, decoder_width: int) -> GGUFWriter:
    mean, std, longest_edge = read_preprocessing(folder, config)
    writer = _new_writer("clip", "mmproj")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("idefics3")
    writer.add_vision_projection_dim(decoder_width)
    writer.add_vision_projector_scale_factor(config.scale_factor)
    writer.add_vision_block_count(config.layers)
    writer.add_vision_embedding_length(config.width)
    writer.add_vision_feed_forward_length(config.ffn_width)
    writer.add_vision_head_count(config.heads)
    writer.add_vision_attention_layernorm_eps(config.epsilon)
    writer.add_vision_use_gelu(True)
    writer.add_vision_image_size(config.image_size)
    writer.add_vision_patch_size(config.patch_size)
    writer.add_vision_image_mean(mean)
    writer.add_vision_image_std(std)
    writer.add_vision_preproc_image_size(longest_edge)
    return writer


def _add_vocabulary(writer: GGUFWriter, folder: Path, size: int) -> None:
    path = folder / "tokenizer.json"
    tokenizer, settings = read_json(path), read_json(folder / "tokenizer_config.json")
    with reading(path):
        if not (pre := _pre_tokenizer(tokenizer)):
            raise unsupported(folder, "its tokenizer is neither SmolLM's nor granite-docling's")
        entries = _entries(tokenizer)
        if min(entries) < 0 or max(entries) >= size:
            raise corrupt(path, f"its token ids do not fit the model's {size:,} embedding rows")
    rows = [entries.get(index, (f"[PAD{index}]", TokenType.UNUSED)) for index in range(size)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list([text for text, _ in rows])
    writer.add_token_types([kind for _, kind in rows])
    # SpecialVocab also reads the template's own file, the only one not yet checked.
    jinja = folder / "chat_template.jinja"
    with reading(jinja if jinja.exists() else jinja.with_suffix(".json")):
        special = SpecialVocab(folder, load_merges=True)
        # SmolVLM2's config.json names a padding token beyond its vocabulary.
        special.special_token_ids = {
            kind: index for kind, index in special.special_token_ids.items() if index < size
        }
        special.add_to_gguf(writer, quiet=True)
    for setting, key in _SWITCHES.items():
        if isinstance(settings.get(setting), bool):
            writer.kv_data[0].pop(key, None)  # a newer gguf has written it, in another order
            writer.add_bool(key, settings[setting])


def _pre_tokenizer(tokenizer: dict[str, Any]) -> str:
    """llama.cpp's name for the way that the tokenizer splits text. Empty if it is unknown."""
    if tokenizer["model"].get("type", "BPE") != "BPE" or tokenizer.get("normalizer"):
        return ""
    splitter = tokenizer.get("pre_tokenizer") or {}
    steps = [step.get("type") for step in splitter.get("pretokenizers", [splitter])]
    if steps != ["ByteLevel"]:
        return "smollm" if steps == ["Digits", "ByteLevel"] else ""
    # Saving through GPT2Tokenizer drops SmolLM's digit step; the vocabulary still shows it.
    if not any(re.search("[0-9]{2}", token) for token in tokenizer["model"]["vocab"]):
        return "smollm"
    added = {token["content"] for token in tokenizer.get("added_tokens", [])}
    return "granite-docling" if "<doctag>" in added else ""


def _entries(tokenizer: dict[str, Any]) -> dict[int, tuple[str, TokenType]]:
    entries = {
        index: (text, TokenType.NORMAL) for text, index in tokenizer["model"]["vocab"].items()
    }
    for added in tokenizer.get("added_tokens", []):
        text = added["content"]
        control = _LOOKS_SPECIAL.fullmatch(text) or added.get("special")
        entries[added["id"]] = (text, TokenType.CONTROL if control else TokenType.USER_DEFINED)
    return entries
