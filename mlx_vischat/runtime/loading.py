"""Load an mmproj by name."""

from __future__ import annotations

import os

from mlx_vischat.errors import InvalidInputError, require_count
from mlx_vischat.hub.resolve import resolve_mmproj
from mlx_vischat.kernels import select_kernels
from mlx_vischat.vision.embedder import VisionEmbedder
from mlx_vischat.vision.tower import TokenLimits
from mlx_vischat.weights.gguf_file import GGUFFile


def token_limits(min_tokens: int | None, max_tokens: int | None) -> TokenLimits:
    for name, limit in (("min_tokens", min_tokens), ("max_tokens", max_tokens)):
        if limit is not None:
            require_count(f"The image's {name}", limit)
    if min_tokens and max_tokens and min_tokens > max_tokens:
        raise InvalidInputError(
            f"min_tokens ({min_tokens}) is above max_tokens ({max_tokens}). Lower it."
        )
    return TokenLimits(min_tokens, max_tokens)


def load_vision_embedder(
    mmproj: str | os.PathLike[str] | None = None,
    *,
    dtype: object = None,
    min_tokens: int | None = None,
    max_tokens: int | None = None,
    kernels: str | None = None,
) -> VisionEmbedder:
    """Load an mmproj from a file, a folder or a hub name. The limits replace the family's own."""
    chosen, limits = select_kernels(kernels, dtype), token_limits(min_tokens, max_tokens)
    return VisionEmbedder(GGUFFile(resolve_mmproj(mmproj)), chosen, limits)
