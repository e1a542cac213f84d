"""Which checkpoint tensor becomes which GGUF tensor, in what type and row order."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mlx_vischat.errors import ModelFileError, UnsupportedModelError
from mlx_vischat.hub.importer.checkpoint import (
    CheckpointTensor,
    TextSizes,
    VisionSizes,
    read_tensors,
    unsupported,
)

_OUTPUT = "lm_head.weight"
_KEPT_IN_FLOAT32 = ("v.patch_embd.weight", "v.position_embd.weight")
_ROTATED = ("attn_q.weight", "attn_k.weight")

# The name in the checkpoint, the name in the GGUF file, the shape.
_Layout = Iterator[tuple[str, str, tuple[int, ...]]]


@dataclass(frozen=True)
class PlannedTensor:
    name: str
    source: CheckpointTensor
    rotary_head_dim: int | None = None

    @property
    def dtype(self) -> np.dtype:
        exact = len(self.source.shape) == 1 or self.name in _KEPT_IN_FLOAT32
        return np.dtype("<f4" if exact else "<f2")

    @property
    def nbytes(self) -> int:
        return math.prod(self.source.shape) * self.dtype.itemsize

    def convert(self) -> np.ndarray:
        try:
            with np.errstate(over="raise"):
                values = self.source.read().astype(self.dtype, copy=False)
        except FloatingPointError:
            raise UnsupportedModelError(
                f"{self.source.path}: {self.name} holds values too large for F16. "
                "Convert the checkpoint with llama.cpp and `--outtype bf16`."
            ) from None
        if self.rotary_head_dim is None:
            return values
        # transformers rotates row i of a head with row i + half; `llama` files rotate neighbours.
        rows = np.arange(len(values)).reshape(-1, 2, self.rotary_head_dim // 2)
        return values[np.stack([rows[:, 0], rows[:, 1]], axis=-1).ravel()]


def plan_tensors(
    folder: Path, decoder: TextSizes, tower: VisionSizes
) -> tuple[list[PlannedTensor], list[PlannedTensor]]:
    """The decoder's tensors and the mmproj's. Every stored tensor must find its place."""
    stored = read_tensors(folder)

    def take(layout: _Layout) -> Iterator[tuple[str, CheckpointTensor]]:
        for source, name, shape in layout:
            if source == _OUTPUT and decoder.tied and source not in stored:
                continue
            if source not in stored:
                raise unsupported(folder, f"it lacks the tensor {source}")
            tensor = stored.pop(source)
            if tensor.shape != shape:
                raise ModelFileError(
                    f"{tensor.path}: {source} has the shape {tensor.shape}, but config.json calls "
                    f"for {shape}. Use the config.json that was saved with these weights."
                )
            yield name, tensor

    decoder_plan = [
        PlannedTensor(name, tensor, decoder.head_dim if name.endswith(_ROTATED) else None)
        for name, tensor in take(_decoder_layout(decoder))
    ]
    tower_plan = [PlannedTensor(*found) for found in take(_tower_layout(tower, decoder.width))]
    if stored:
        raise unsupported(folder, f"it holds the unknown tensor {min(stored)}")
    return decoder_plan, tower_plan


def _decoder_layout(config: TextSizes) -> _Layout:
    width, ffn = config.width, config.ffn_width
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    yield "model.text_model.embed_tokens.weight", "token_embd.weight", (config.vocabulary, width)
    for layer in range(config.layers):
        prefix = f"model.text_model.layers.{layer}"
        for source, name, shape in (
            ("input_layernorm", "attn_norm", (width,)),
            ("self_attn.q_proj", "attn_q", (queries, width)),
            ("self_attn.k_proj", "attn_k", (keys, width)),
            ("self_attn.v_proj", "attn_v", (keys, width)),
            ("self_attn.o_proj", "attn_output", (width, queries)),
            ("post_attention_layernorm", "ffn_norm", (width,)),
            ("mlp.gate_proj", "ffn_gate", (ffn, width)),
            ("mlp.up_proj", "ffn_up", (ffn, width)),
            ("mlp.down_proj", "ffn_down", (width, ffn)),
        ):
            yield f"{prefix}.{source}.weight", f"blk.{layer}.{name}.weight", shape
    yield "model.text_model.norm.weight", "output_norm.weight", (width,)
    yield _OUTPUT, "output.weight", (config.vocabulary, width)


def _tower_layout(config: VisionSizes, decoder_width: int) -> _Layout:
    width, ffn, patch = config.width, config.ffn_width, config.patch_size
    yield from _biased("embeddings.patch_embedding", "patch_embd", (width, 3, patch, patch))
    yield (
        "model.vision_model.embeddings.position_embedding.weight",
        "v.position_embd.weight",
        ((config.image_size // patch) ** 2, width),
    )
    for layer in range(config.layers):
        for source, name, shape in (
            ("layer_norm1", "ln1", (width,)),
            ("self_attn.q_proj", "attn_q", (width, width)),
            ("self_attn.k_proj", "attn_k", (width, width)),
            ("self_attn.v_proj", "attn_v", (width, width)),
            ("self_attn.out_proj", "attn_out", (width, width)),
            ("layer_norm2", "ln2", (width,)),
            ("mlp.fc1", "ffn_up", (ffn, width)),
            ("mlp.fc2", "ffn_down", (width, ffn)),
        ):
            yield from _biased(f"encoder.layers.{layer}.{source}", f"blk.{layer}.{name}", shape)
    yield from _biased("post_layernorm", "post_ln", (width,))
    yield (
        "model.connector.modality_projection.proj.weight",
        "mm.model.fc.weight",
        (decoder_width, width * config.scale_factor**2),
    )


def _biased(source: str, name: str, shape: tuple[int, ...]) -> _Layout:
    yield f"model.vision_model.{source}.weight", f"v.{name}.weight", shape
    yield f"model.vision_model.{source}.bias", f"v.{name}.bias", shape[:1]
