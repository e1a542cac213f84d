"""A SmolVLM checkpoint's sizes. Saved configs leave out what equals transformers' defaults."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlx_vischat.errors import ModelFileError, UnsupportedModelError
from mlx_vischat.hub.importer.checkpoint import read_json, reading
from mlx_vischat.weights.gguf_header import corrupt

_MODEL_TYPES = ("smolvlm", "idefics3")
_LIMIT = 1 << 31


@dataclass(frozen=True)
class DecoderConfig:
    layers: int
    width: int
    ffn_width: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    vocabulary: int
    rope_base: float
    epsilon: float
    tied: bool


@dataclass(frozen=True)
class TowerConfig:
    layers: int
    width: int
    ffn_width: int
    heads: int
    image_size: int
    patch_size: int
    scale_factor: int
    epsilon: float


@dataclass(frozen=True)
class Preprocessing:
    mean: list[float]
    std: list[float]
    longest_edge: int


def unsupported(folder: Path, cause: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{checkpoint_name(folder)} ({folder}) is a safetensors checkpoint that can't be imported: "
        f"{cause}. Only SmolVLM and SmolVLM2 can. Give a GGUF version of the model instead (on "
        "the hub, often under the same name with -GGUF), or make one with llama.cpp's converter."
    )


def checkpoint_name(folder: Path) -> str:
    """The folder's name, or the repository's for a snapshot in the hub cache."""
    folder = folder.resolve()
    if folder.parent.name == "snapshots" and folder.parents[1].name.startswith("models--"):
        return folder.parents[1].name.rpartition("--")[2]
    return folder.name


def read_config(folder: Path) -> tuple[DecoderConfig, TowerConfig]:
    """Needs config.json alone, so another kind of model is refused before its weights download."""
    path = folder / "config.json"
    if not path.exists():
        raise unsupported(folder, "it has no config.json")
    config = read_json(path)
    if config.get("model_type") not in _MODEL_TYPES:
        raise unsupported(folder, f"its model type is {config.get('model_type')!r}")
    if config.get("quantization") or config.get("quantization_config"):
        raise unsupported(folder, "its weights are quantised")
    with reading(path):
        return _decoder_config(folder, config), _tower_config(config)


def read_preprocessing(folder: Path, tower: TowerConfig) -> Preprocessing:
    path, settings = folder / "preprocessor_config.json", {}
    if path.exists():
        settings = read_json(path)
    # transformers 5 saves these settings inside the processor's file.
    newer = folder / "processor_config.json"
    if newer.exists() and (nested := read_json(newer).get("image_processor")):
        with reading(newer):
            path, settings = newer, settings | nested
    if not settings:
        raise ModelFileError(f"{path} is missing or empty. Download the whole checkpoint.")
    with reading(path):
        mean, std = (list(map(float, settings[key])) for key in ("image_mean", "image_std"))
        if len(mean) != 3 or len(std) != 3:
            raise corrupt(path, "image_mean and image_std must hold three numbers each")
        edge = _count(settings.get("size", {}), "longest_edge", tower.image_size)
    return Preprocessing(mean, std, edge)


def _decoder_config(folder: Path, config: dict[str, Any]) -> DecoderConfig:
    text = config["text_config"]
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    for what, found, expected in (
        ("decoder", text.get("model_type", "llama"), "llama"),
        ("activation", text.get("hidden_act", "silu"), "silu"),
        ("RoPE scaling", rope.get("rope_type", rope.get("type", "default")), "default"),
    ):
        if found != expected:
            raise unsupported(folder, f"its {what} is {found!r}")
    width, heads = _count(text, "hidden_size", 4096), _count(text, "num_attention_heads", 32)
    return DecoderConfig(
        layers=_count(text, "num_hidden_layers", 32),
        width=width,
        ffn_width=_count(text, "intermediate_size", 11008),
        heads=heads,
        kv_heads=_count(text, "num_key_value_heads", heads),
        head_dim=_count(text, "head_dim", width // heads),
        context=_count(text, "max_position_embeddings", 2048),
        vocabulary=_count(text, "vocab_size", 32000),
        rope_base=_number(text | rope, "rope_theta", 10000.0),
        epsilon=_number(text, "rms_norm_eps", 1e-6),
        tied=bool(config.get("tie_word_embeddings") or text.get("tie_word_embeddings")),
    )


def _tower_config(config: dict[str, Any]) -> TowerConfig:
    vision = config["vision_config"]
    return TowerConfig(
        layers=_count(vision, "num_hidden_layers", 12),
        width=_count(vision, "hidden_size", 1152),
        ffn_width=_count(vision, "intermediate_size", 3072),
        heads=_count(vision, "num_attention_heads", 16),
        image_size=_count(vision, "image_size", 224),
        patch_size=_count(vision, "patch_size", 32),
        scale_factor=_count(config, "scale_factor", 2),
        epsilon=_number(vision, "layer_norm_eps", 1e-6),
    )


def _number(section: dict[str, Any], key: str, default: float) -> float:
    value = default if section.get(key) is None else section[key]
    if not isinstance(value, int | float) or not 0 < value < _LIMIT:
        raise ValueError(f"{key} is {value!r}, not a positive number below {_LIMIT:,}")
    return float(value)


def _count(section: dict[str, Any], key: str, default: int) -> int:
    value = _number(section, key, default)
    if not value.is_integer():
        raise ValueError(f"{key} is {value}, not a whole number")
    return int(value)
