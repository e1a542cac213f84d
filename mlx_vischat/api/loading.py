"""Load a pair, a decoder or an mmproj by name."""

from __future__ import annotations

import os

from mlx_vischat.api.model import Model
from mlx_vischat.api.pair import Pair
from mlx_vischat.audio.embedder import AudioEmbedder, open_embedder, open_vision_embedder
from mlx_vischat.audio.families import check_supported
from mlx_vischat.decoder.config import read_config
from mlx_vischat.errors import InvalidInputError, require_count
from mlx_vischat.hub.fit import check_memory
from mlx_vischat.hub.resolve import resolve_decoder, resolve_mmproj, resolve_pair
from mlx_vischat.kernels import select_kernels
from mlx_vischat.vision.embedder import VisionEmbedder
from mlx_vischat.vision.tower import TokenLimits
from mlx_vischat.weights.adapter import AdapterSource, read_adapters
from mlx_vischat.weights.gguf_file import GGUFFile


def load(
    model: str | os.PathLike[str] | None = None,
    mmproj: str | os.PathLike[str] | None = None,
    *,
    dtype: object = None,
    min_image_tokens: int | None = None,
    max_image_tokens: int | None = None,
    kernels: str | None = None,
    context_length: int | None = None,
    chat_template: str | None = None,
    lora: AdapterSource = None,
    draft: str | os.PathLike[str] = "auto",
    kv_bits: int | None = None,
) -> Pair:
    """Load a decoder and its mmproj, downloading them if needed, and return the Pair.

    `model` is a file, a folder, an alias such as "qwen3.5-4b", or a hub name such as
    "org/repo:Q4_K_M"; None is the default model. `min_image_tokens` and `max_image_tokens` limit
    the rows of each picture. `chat_template` is Jinja text to use in place of the file's. `lora`
    is a GGUF adapter's path, a (path, scale), or a list of either. `draft` is "auto", "off", or a
    file with a draft head. `kv_bits=8` holds the KV cache in 8 bits, on the `mlx` kernels.

    Raises ModelNotFoundError, ModelFileError, UnsupportedModelError, PairMismatchError or
    MemoryLimitError.
    """
    chosen = select_kernels(kernels, dtype, kv_bits)
    limits = _token_limits(min_image_tokens, max_image_tokens)
    adapters = read_adapters(lora)
    paths = resolve_pair(model, mmproj, chosen)
    decoder, *projectors = files = [
        GGUFFile(path) for path in (paths.decoder, paths.mmproj) if path
    ]
    # Refuse what can be refused before any weight is read.
    read_config(decoder)
    for projector in projectors:
        check_supported(projector)
    check_memory(files, chosen, _count("context_length", context_length))
    loaded = Model(decoder, chosen, context_length, chat_template, adapters, draft)
    return Pair(loaded, *(open_embedder(projector, chosen, limits) for projector in projectors))


def load_model(
    decoder: str | os.PathLike[str] | None = None,
    *,
    dtype: object = None,
    kernels: str | None = None,
    context_length: int | None = None,
    chat_template: str | None = None,
    lora: AdapterSource = None,
    draft: str | os.PathLike[str] = "auto",
    kv_bits: int | None = None,
) -> Model:
    """Load a decoder alone, and return the Model. The arguments and errors are those of `load`."""
    chosen = select_kernels(kernels, dtype, kv_bits)
    adapters = read_adapters(lora)
    file = GGUFFile(resolve_decoder(decoder, chosen))
    check_memory([file], chosen, _count("context_length", context_length))
    return Model(file, chosen, context_length, chat_template, adapters, draft)


def load_vision_embedder(
    mmproj: str | os.PathLike[str] | None = None,
    *,
    dtype: object = None,
    min_image_tokens: int | None = None,
    max_image_tokens: int | None = None,
    kernels: str | None = None,
) -> VisionEmbedder:
    """Load an mmproj alone, and return the VisionEmbedder. See `load` for arguments and errors."""
    chosen = select_kernels(kernels, dtype)
    limits = _token_limits(min_image_tokens, max_image_tokens)
    return open_vision_embedder(GGUFFile(resolve_mmproj(mmproj, chosen)), chosen, limits)


def load_audio_embedder(
    mmproj: str | os.PathLike[str], *, dtype: object = None, kernels: str | None = None
) -> AudioEmbedder:
    """Open an mmproj's audio tower alone. See `load` for the arguments and errors."""
    chosen = select_kernels(kernels, dtype)
    return AudioEmbedder(GGUFFile(resolve_mmproj(mmproj, chosen)), chosen)


def _token_limits(least: int | None, most: int | None) -> TokenLimits:
    least, most = _count("min_image_tokens", least), _count("max_image_tokens", most)
    if least and most and least > most:
        raise InvalidInputError(
            f"min_image_tokens ({least}) is above max_image_tokens ({most}). Lower it."
        )
    return TokenLimits(least, most)


def _count(name: str, value: int | None) -> int | None:
    return None if value is None else require_count(name, value)
