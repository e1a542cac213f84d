"""Read a checkpoint folder's JSON and safetensors files."""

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
    for name in weight_files(folder):
        with reading(folder / name):
            tensors |= _read_header(folder / name)
    return tensors


def _lazy_tensors(path: Path) -> dict[str, mx.array]:
    """MLX reads the file, since the safetensors package has no BF16 for NumPy."""
    return cast(dict[str, mx.array], mx.load(str(path), format="safetensors", stream=mx.cpu))


def _read_header(path: Path) -> dict[str, CheckpointTensor]:
    with path.open("rb") as file:
        if file.read(8) == b"version ":
            raise ModelFileError(f"{path} is a Git LFS pointer, not weights. Run `git lfs pull`.")
    tensors = {}
    for name, array in _lazy_tensors(path).items():
        if array.dtype not in _IMPORTABLE:
            raise UnsupportedModelError(
                f"{path} holds {name} as {dtype_name(array.dtype)}, and only F32, F16 and BF16 can "
                "be imported. Use the unquantised checkpoint, or a GGUF of it."
            )
        tensors[name] = CheckpointTensor(path, name, array.shape)
    return tensors
