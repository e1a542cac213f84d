"""Load a decoder or an mmproj by name."""

from __future__ import annotations

import os

from mlx_vischat.api.model import Model
from mlx_vischat.errors import InvalidInputError, require_count
from mlx_vischat.hub.fit import check_memory
from mlx_vischat.hub.resolve import resolve_decoder, resolve_mmproj
from mlx_vischat.kernels import select_kernels
from mlx_vischat.vision.embedder import VisionEmbedder
from mlx_vischat.vision.tower import TokenLimits
from mlx_vischat.weights.gguf_file import GGUFFile


def load_model(
    decoder: str | os.PathLike[str] | None = None,
    *,
    dtype: object = None,
    kernels: str | None = None,
    context_length: int | None = None,
    chat_template: str | None = None,
) -> Model:
    """Load a decoder alone, and return the Model. The arguments and errors are those of `load`."""
    chosen = select_kernels(kernels, dtype)
    file = GGUFFile(resolve_decoder(decoder, chosen))
    check_memory([file], chosen, checked_context(context_length))
    return Model(file, chosen, context_length, chat_template)


def load_vision_embedder(
    mmproj: str | os.PathLike[str] | None = None,
    *,
    dtype: object = None,
    min_image_tokens: int | None = None,
    max_image_tokens: int | None = None,
    kernels: str | None = None,
    min_tokens: int | None = None,
    max_tokens: int | None = None,
) -> VisionEmbedder:
    """Load an mmproj alone, and return the VisionEmbedder. See `load` for arguments and errors."""
    chosen = select_kernels(kernels, dtype)
    limits = token_limits(min_image_tokens, max_image_tokens, min_tokens, max_tokens)
    return VisionEmbedder(GGUFFile(resolve_mmproj(mmproj, chosen)), chosen, limits)


def checked_context(context_length: int | None) -> int | None:
    return None if context_length is None else require_count("context_length", context_length)


def token_limits(
    least: int | None, most: int | None, old_least: int | None, old_most: int | None
) -> TokenLimits:
    least_name, least = _limit("min", least, old_least)
    most_name, most = _limit("max", most, old_most)
    if least and most and least > most:
        raise InvalidInputError(f"{least_name} ({least}) is above {most_name} ({most}). Lower it.")
    return TokenLimits(least, most)


def _limit(side: str, value: int | None, old_value: int | None) -> tuple[str, int | None]:
    name, old_name = f"{side}_image_tokens", f"{side}_tokens"
    if old_value is not None:
        if value not in (None, old_value):
            raise InvalidInputError(f"{old_name} is an older name for {name}. Give only {name}.")
        name, value = old_name, old_value
    return name, None if value is None else require_count(f"The image's {name}", value)
