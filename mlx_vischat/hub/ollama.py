"""Recognise Ollama's own vision models: sound GGUF files, in a layout that is not llama.cpp's."""

from __future__ import annotations

from mlx_vischat.errors import UnsupportedModelError
from mlx_vischat.hub.aliases import ALIASES
from mlx_vischat.vision.families import is_mmproj
from mlx_vischat.weights.gguf_file import GGUFFile

_LLAMA_CPP_NAMES = {"qwen25vl": "qwen2vl"}


def refuse_ollama_layout(file: GGUFFile) -> GGUFFile:
    """The file, unless it is a decoder with its tower inside. That raises UnsupportedModelError."""
    if is_mmproj(file) or not (
        f"{file.architecture}.vision.block_count" in file.metadata
        or any(name.startswith("v.") for name in file.tensors)
    ):
        return file
    architecture = _LLAMA_CPP_NAMES.get(file.architecture, file.architecture)
    distances = {
        name: abs(alias.download_bytes - file.nbytes)
        for name, alias in ALIASES.items()
        if alias.architecture == architecture
    }
    nearest = min(distances, key=distances.__getitem__, default=None)
    example = f", such as {ALIASES[nearest].repo} (-m {nearest})" if nearest else ""
    raise UnsupportedModelError(
        f"{file.path} is in Ollama's layout, with the vision tower inside the decoder's file and "
        f"keys of its own. Use a decoder and mmproj made for llama.cpp{example}. "
        "`vischat models` lists some."
    )
