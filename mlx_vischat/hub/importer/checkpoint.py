"""Read a checkpoint folder's JSON and safetensors files."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from mlx_vischat.errors import ModelFileError, UnsupportedModelError, VischatError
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
_STORAGE: dict[str, np.dtype] = {
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype("<u2"),
}
_MAX_HEADER_BYTES = 100_000_000  # the safetensors format's own limit


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    start: int
    dtype: str
    shape: tuple[int, ...]

    def read(self) -> np.ndarray:
        with reading(self.path):
            values = np.fromfile(
                self.path, _STORAGE[self.dtype], math.prod(self.shape), offset=self.start
            ).reshape(self.shape)
        if self.dtype == "BF16":
            return np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
        return values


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
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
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


def read_tensors(folder: Path) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for name in weight_files(folder):
        with reading(folder / name):
            tensors |= _read_header(folder / name)
    return tensors


def _read_header(path: Path) -> dict[str, StoredTensor]:
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(8)
        if start == b"version ":
            raise ModelFileError(f"{path} is a Git LFS pointer, not weights. Run `git lfs pull`.")
        header_bytes = int.from_bytes(start, "little")
        if header_bytes > min(_MAX_HEADER_BYTES, size - 8):
            raise corrupt(path, "the header runs past the end of the file")
        header = json.loads(file.read(header_bytes))
    header.pop("__metadata__", None)
    data_start = 8 + header_bytes
    tensors = {}
    for name, entry in header.items():
        dtype, shape = entry["dtype"], tuple(map(int, entry["shape"]))
        if dtype not in _STORAGE:
            raise UnsupportedModelError(
                f"{path} holds {name} as {dtype}, and only F32, F16 and BF16 can be imported. "
                "Use the unquantised checkpoint, or a GGUF of it."
            )
        first, last = (data_start + int(offset) for offset in entry["data_offsets"])
        if first < data_start or last - first != math.prod(shape) * _STORAGE[dtype].itemsize:
            raise corrupt(path, f"the bytes of {name} do not fit its shape")
        if last > size:
            raise corrupt(path, f"{name} ends at byte {last:,}, but the file has only {size:,}")
        tensors[name] = StoredTensor(path, first, dtype, shape)
    return tensors
