"""The decoder architectures that are supported, and the refusal of files that are not."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from mlx_vischat.errors import PairMismatchError, UnsupportedModelError
from mlx_vischat.kernels.specs import Activation
from mlx_vischat.weights.gguf_file import GGUFFile


@dataclass(frozen=True)
class Architecture:
    """What an architecture's name implies and no key in the file says."""

    activation: Activation = "silu"
    scales_embeddings: bool = False
    overflows_half: bool = False
    slides: bool = False
    adjacent_pairs: bool = False
    mrope: Literal["sectioned", "interleaved"] | None = None
    normalises_values: bool = False
    attention_scale: float | None = None
    layers_scaled_by_width: int | None = None
    """At exactly this depth, attention is scaled by width / heads instead of the head size."""
    is_hybrid: bool = False
    """Most layers are gated delta nets, and only some attend."""
    gates_attention: bool = False
    ffn_norm: str = "ffn_norm"
    """The name of the norm on the feed-forward's input."""


_QWEN35 = Architecture(
    mrope="interleaved", is_hybrid=True, gates_attention=True, ffn_norm="post_attention_norm"
)

ARCHITECTURES = {
    "llama": Architecture(adjacent_pairs=True),
    "gemma3": Architecture(
        "gelu", scales_embeddings=True, overflows_half=True, slides=True, layers_scaled_by_width=62
    ),
    "gemma4": Architecture(
        "gelu",
        scales_embeddings=True,
        overflows_half=True,
        slides=True,
        normalises_values=True,
        attention_scale=1.0,
    ),
    "qwen2vl": Architecture(mrope="sectioned"),
    "qwen3vl": Architecture(mrope="interleaved"),
    "qwen3vlmoe": Architecture(mrope="interleaved"),
    "qwen35": _QWEN35,
    "qwen35moe": _QWEN35,
}


def architecture_of(file: GGUFFile) -> Architecture:
    """Raises PairMismatchError or UnsupportedModelError if the file is no decoder that can run."""
    name = file.architecture
    if name == "clip":
        raise PairMismatchError(
            f"{file.path} is an mmproj, not a decoder. Were the two files swapped?"
        )
    if name == "qwen4exp":
        raise UnsupportedModelError(
            f"{file.path} has the architecture 'qwen4exp' (Qwen3.8-Flash-Next), whose sparse "
            "attention and parallel residual streams are not supported. "
            "Use a Qwen3.5, 3.6 or later model of the architecture qwen35 or qwen35moe."
        )
    if name not in ARCHITECTURES:
        raise UnsupportedModelError(
            f"{file.path} has the architecture {name!r}, which is not supported. "
            f"Use a model of one of these: {', '.join(ARCHITECTURES)}."
        )
    if any(key.startswith("prism.hadamard.") for key in file.metadata):
        raise UnsupportedModelError(
            f"{file.path} has prism.hadamard keys: its weights are Hadamard-rotated, which is not "
            "supported. Use an ordinary quantisation of the model, such as Q4_K_M."
        )
    return ARCHITECTURES[name]
