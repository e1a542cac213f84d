"""LoRA adapters in llama.cpp's GGUF format."""

from __future__ import annotations

import hashlib
import math
import os
import warnings
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path

import numpy as np
from gguf import GGUFWriter

from mlx_vischat.atomic import replacing
from mlx_vischat.errors import (
    InvalidInputError,
    ModelFileError,
    PairMismatchError,
    UnsupportedModelError,
)
from mlx_vischat.weights.gguf_file import GGUFFile
from mlx_vischat.weights.gguf_header import corrupt
from mlx_vischat.weights.loader import Weights

_Path = str | os.PathLike[str]
AdapterSource = _Path | tuple[_Path, float] | Sequence[_Path | tuple[_Path, float]] | None
"""A file, a (file, scale), or a list of either."""

_NOTES = "vischat.tune."
_NOTES_VERSION = 1


def is_adapter(file: GGUFFile) -> bool:
    return file.metadata.get("general.type") == "adapter"


def refuse_adapter(file: GGUFFile) -> GGUFFile:
    """Returns the file. Raises PairMismatchError if it is an adapter."""
    if is_adapter(file):
        raise PairMismatchError(
            f"{file.path} is an adapter, not a model. Give it as --lora (lora= in Python), with "
            f"the {file.architecture} model that it was trained on."
        )
    return file


class Adapter:
    """An adapter file and its scale. Its `key` depends on both, and not on the file's name."""

    def __init__(self, path: _Path, scale: float = 1.0) -> None:
        self.file = file = GGUFFile(path)
        self.path, self.scale = file.path, float(scale)
        if not is_adapter(file):
            raise ModelFileError(
                f"{file.path} is not an adapter. Give a file from `vischat tune` or from "
                "llama.cpp's convert_lora_to_gguf.py."
            )
        if (kind := file.text("adapter.type", "")) != "lora":
            raise UnsupportedModelError(f"{file.path} is a {kind!r} adapter. Use a LoRA.")
        if "adapter.alora.invocation_tokens" in file.metadata:
            raise UnsupportedModelError(
                f"{file.path} is an activated LoRA (aLoRA), which starts only at certain tokens. "
                "That is not supported: use a plain LoRA."
            )
        self._alpha = file.number("adapter.lora.alpha", 0)
        content = hashlib.sha256(repr((self._alpha, self.scale)).encode())
        for name, tensor in sorted(file.tensors.items()):
            content.update(name.encode())
            content.update(tensor.data.data)
        self.key = content.hexdigest()[:16]

    def __repr__(self) -> str:
        return f"Adapter({str(self.path)!r}, scale={self.scale:g})"

    def note(self, name: str) -> str:
        """What `vischat tune` recorded: the "preset", "prompt", "system" or "run". May be empty."""
        return self.file.text(_NOTES + name, "")

    def factors(self, weights: Weights) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """For each tensor, less ".weight", its A and its B, with every scale folded into B."""
        stored, factors = Weights(self.file, weights.kernels), {}
        if norms := [name for name in self.file.tensors if name.endswith("_norm.weight")]:
            warnings.warn(
                f"{self.path}: its norm tensors, such as {norms[0]}, are ignored, as in llama.cpp.",
                stacklevel=2,
            )
        for name in sorted(self.file.tensors.keys() - norms):
            base, _, which = name.partition(".weight.lora_")
            if which not in ("a", "b"):
                raise corrupt(self.path, f"tensor {name} ends in neither .lora_a nor .lora_b")
            if base in factors:
                continue
            a, b = (stored.tensor(f"{base}.weight.lora_{side}").floats() for side in "ab")
            if not (np.isfinite(a).all() and np.isfinite(b).all()):
                raise corrupt(self.path, f"the tensors for {base}.weight hold NaN or infinity")
            # An alpha of 0 stands for no factor at all.
            factors[base] = a.copy(), b * np.float32(self.scale * (self._alpha / b.shape[-1] or 1))
        if not factors:
            raise corrupt(self.path, "it holds no LoRA tensors")
        return factors


def read_adapters(lora: AdapterSource) -> tuple[Adapter, ...]:
    """Open the files of a `lora=` argument."""
    entries = [] if lora is None else lora
    if not isinstance(entries, list | tuple) or (entries[1:] and isinstance(entries[1], Real)):
        entries = [entries]  # type: ignore[list-item]
    adapters = []
    for entry in entries:
        match entry if isinstance(entry, list | tuple) else (entry, 1.0):
            case (str() | os.PathLike() as path, Real() as scale) if math.isfinite(scale):
                adapters.append(Adapter(path, float(scale)))
            case _:
                raise InvalidInputError(
                    f"lora holds {entry!r:.100}. Give a path, a (path, finite scale), or a list."
                )
    return tuple(adapters)


def adapters_key(adapters: Sequence[Adapter]) -> str:
    """Equal for adapters that give the same model. Empty for none."""
    return "+".join(sorted(adapter.key for adapter in adapters if adapter.scale))


def write_adapter(
    path: Path,
    architecture: str,
    alpha: float,
    factors: Mapping[str, tuple[np.ndarray, np.ndarray]],
    notes: Mapping[str, str],
) -> None:
    """Replace `path` in one step. `factors` has each tensor's A and its unscaled B."""
    writer = GGUFWriter(None, architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", alpha)
    writer.add_uint32(_NOTES + "version", _NOTES_VERSION)
    for name, text in notes.items():
        writer.add_string(_NOTES + name, text)
    for name, pair in factors.items():
        for side, values in zip("ab", pair, strict=True):
            writer.add_tensor(f"{name}.weight.lora_{side}", np.asarray(values, np.float32))
    with replacing(path) as file:
        writer.write_header_to_file(Path(file.name))
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
