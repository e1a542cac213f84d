"""Write the two GGUF files. Their bytes depend on the checkpoint's contents and nothing else."""

from __future__ import annotations

import os
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from gguf import GGML_QUANT_VERSION, GGUFWriter, LlamaFileType

from mlx_vischat.hub.importer.config import (
    DecoderConfig,
    TowerConfig,
    read_config,
    read_preprocessing,
)
from mlx_vischat.hub.importer.tensors import PlannedTensor, plan_tensors
from mlx_vischat.hub.importer.vocabulary import add_vocabulary

# Raise this with any change to the bytes written: older imports are then made again.
FORMAT_VERSION = 1
VERSION_KEY = "vischat.import_version"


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
    decoder, tower = read_config(folder)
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


def _decoder_metadata(folder: Path, config: DecoderConfig) -> GGUFWriter:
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
    add_vocabulary(writer, folder, config.vocabulary)
    return writer


def _mmproj_metadata(folder: Path, config: TowerConfig, decoder_width: int) -> GGUFWriter:
    preprocessing = read_preprocessing(folder, config)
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
    writer.add_vision_image_mean(preprocessing.mean)
    writer.add_vision_image_std(preprocessing.std)
    writer.add_vision_preproc_image_size(preprocessing.longest_edge)
    return writer
