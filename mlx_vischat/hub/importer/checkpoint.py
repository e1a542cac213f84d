"""Read a checkpoint folder: its sizes, its preprocessing settings and its tensors."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, cast

import mlx.core as mx
import numpy as np

from mlx_vischat.errors import ModelFileError, UnsupportedModelError, VischatError
from mlx_vischat.kernels.device import dtype_name
from mlx_vischat.weights.gguf_header import corrupt

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
# Beside the weights, these are all the files that an import reads.
SETTINGS_FILES = (
    "config.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    _INDEX,
)
_MODEL_TYPES = ("smolvlm", "idefics3")
_LIMIT = 1 << 31
_IMPORTABLE = (mx.float32, mx.float16, mx.bfloat16)


@dataclass(frozen=True)
class CheckpointTensor:
    path: Path
    name: str
    shape: tuple[int, ...]

    def read(self) -> np.ndarray:
        """As float32. The file is opened again, so that no tensor stays in memory."""
        with reading(self.path):
            return np.asarray(_lazy_tensors(self.path)[self.name].astype(mx.float32))


def is_checkpoint(file_names: Iterable[str]) -> bool:
    return any(
        name.lower().endswith(".safetensors") and not name.startswith(".") for name in file_names
    )


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blames `path` for whatever goes wrong while its contents are read and picked apart."""
    try:
        yield
    except VischatError:
        raise
    except FileNotFoundError:
        raise ModelFileError(f"{path} is missing. Download the whole checkpoint.") from None
    except OSError as error:
        raise ModelFileError(f"{path} can't be read: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise corrupt(path, f"{type(error).__name__}: {error}") from None


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        content = json.loads(path.read_text(encoding="utf-8"))
    if not isinstance(content, dict):
        raise corrupt(path, "it does not hold a JSON object")
    return content


def weight_files(folder: Path) -> list[str]:
    """The names of the files that hold the weights; they need not be there yet."""
    if (folder / _WEIGHTS).exists() or not (folder / _INDEX).exists():
        return [_WEIGHTS]
    with reading(folder / _INDEX):
        names = sorted(set(read_json(folder / _INDEX)["weight_map"].values()))
        if any(PurePosixPath(name).name != name for name in names):
            raise corrupt(folder / _INDEX, "it names a file outside its folder")
    return names


def read_tensors(folder: Path) -> dict[str, CheckpointTensor]:
    tensors: dict[str, CheckpointTensor] = {}
    for path in (folder / name for name in weight_files(folder)):
        with reading(path), path.open("rb") as file:
            if file.read(8) == b"version ":
                raise ModelFileError(f"{path} is a Git LFS pointer. Run `git lfs pull`.")
            arrays = _lazy_tensors(path)
        for name, array in arrays.items():
            if array.dtype not in _IMPORTABLE:
                raise UnsupportedModelError(
                    f"{path} holds {name} as {dtype_name(array.dtype)}, and only F32, F16 and BF16 "
                    "can be imported. Use the unquantised checkpoint, or a GGUF of it."
                )
            tensors[name] = CheckpointTensor(path, name, array.shape)
    return tensors


def _lazy_tensors(path: Path) -> dict[str, mx.array]:
    """MLX reads the file, since the safetensors package has no BF16 for NumPy."""
    return cast(dict[str, mx.array], mx.load(str(path), format="safetensors", stream=mx.cpu))


@dataclass(frozen=True)
class TextSizes:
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
class VisionSizes:
    layers: int
    width: int
    ffn_width: int
    heads: int
    image_size: int
    patch_size: int
    scale_factor: int
    epsilon: float


def unsupported(folder: Path, cause: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{checkpoint_name(folder)} ({folder}) is a safetensors checkpoint that can't be imported: "
        f"{cause}. Only SmolVLM, SmolVLM2 and granite-docling can. Give a GGUF version instead (on "
        "the hub, often under the same name with -GGUF), or make one with llama.cpp's converter."
    )


def checkpoint_name(folder: Path) -> str:
    """The folder's name, or the repository's for a snapshot in the hub cache."""
    folder = folder.resolve()
    if folder.parent.name == "snapshots" and folder.parents[1].name.startswith("models--"):
        return folder.parents[1].name.rpartition("--")[2]
    return folder.name


def read_sizes(folder: Path) -> tuple[TextSizes, VisionSizes]:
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
        return _text_sizes(folder, config), _vision_sizes(config)


def read_preprocessing(folder: Path, tower: VisionSizes) -> tuple[list[float], list[float], int]:
    """The pixels' mean and standard deviation, and the longest edge before tiling."""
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
    return mean, std, edge


def _text_sizes(folder: Path, config: dict[str, Any]) -> TextSizes:
    """Saved configs leave out what equals transformers' defaults, which are repeated here."""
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
    return TextSizes(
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


def _vision_sizes(config: dict[str, Any]) -> VisionSizes:
    vision = config["vision_config"]
    return VisionSizes(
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
