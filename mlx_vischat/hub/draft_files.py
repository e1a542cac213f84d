"""Which file holds a decoder's draft head: its own, one beside it, or the one that is named."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from mlx_vischat.decoder.config import DecoderConfig
from mlx_vischat.decoder.draft_heads import head_class
from mlx_vischat.errors import ModelNotFoundError, PairMismatchError, VischatError, require_type
from mlx_vischat.hub.fit import memory_budget
from mlx_vischat.hub.quant_names import is_gguf_name
from mlx_vischat.kernels import Kernels
from mlx_vischat.weights.gguf_file import GGUFFile
from mlx_vischat.weights.loader import require_memory

_HEAD_NAME = re.compile(r"(?<![a-z])(?:mtp|assistant)(?![a-z])", re.IGNORECASE)
# A head is a small part of its model. With less spare memory than this share, "auto" leaves it.
_LARGEST_SHARE = 0.15


def find_draft(
    decoder: GGUFFile, config: DecoderConfig, kernels: Kernels, draft: str | os.PathLike[str]
) -> GGUFFile | None:
    """`draft` is "auto", which may find none, or a path, which must hold a head that fits."""
    if draft == "auto":
        found = next((file for file in _candidates(decoder) if head_class(file, config)), None)
        fits = found and memory_budget([decoder], kernels).spare > _LARGEST_SHARE * decoder.nbytes
        return found if fits else None
    require_type("draft", os.fspath(draft) if isinstance(draft, os.PathLike) else draft, str)
    if not Path(draft).expanduser().is_file():
        raise ModelNotFoundError(
            f"The draft {os.fspath(draft)!r} is not a file. Give auto, off, or a GGUF file's path."
        )
    file = GGUFFile(draft)
    if head_class(file, config) is None:
        raise PairMismatchError(
            f"{file.path} has no draft head for {decoder.path.name}. Give the MTP file of the same "
            "Qwen3.5 or 3.6 model, or the assistant file of the same Gemma 4 model."
        )
    require_memory([decoder, file] if file.paths != decoder.paths else [file], kernels)
    return file


def _candidates(decoder: GGUFFile) -> Iterator[GGUFFile]:
    """The decoder's file, then those that are named like a head, smallest first."""
    yield decoder
    folder = decoder.path.parent
    paths = [*folder.glob("*"), *folder.glob("[Mm][Tt][Pp]/*")]
    names = {path: str(path.relative_to(folder)) for path in paths}
    named = [p for p, name in names.items() if is_gguf_name(name) and _HEAD_NAME.search(name)]
    for path in sorted(filter(Path.is_file, named), key=lambda path: path.stat().st_size):
        with suppress(VischatError):  # A broken file that nobody asked for must not stop a load.
            yield GGUFFile(path)
