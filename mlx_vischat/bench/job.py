"""The work that every engine is given, prepared so that all see the same number of tokens."""

from __future__ import annotations

from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mlx_vischat.api.loading import load_model, load_vision_embedder
from mlx_vischat.api.pair import DEFAULT_QUESTION
from mlx_vischat.errors import ModelNotFoundError
from mlx_vischat.hub.resolve import default_model, resolve_decoder, resolve_pair
from mlx_vischat.hub.user_cache import cache_folder
from mlx_vischat.kernels.device import dtype_name
from mlx_vischat.kernels.mlx.attention import SpanAttention
from mlx_vischat.media.image.decode import VisionImage, load_image_rgb
from mlx_vischat.prompt.prompter import MEDIA_MARKER, Prompter
from mlx_vischat.text.message import Fragment, MediaSlot, Message
from mlx_vischat.vision.embedder import VisionEmbedder
from mlx_vischat.weights.gguf_file import GGUFFile

SAMPLE_PICTURE = str(files("mlx_vischat") / "assets" / "cat.jpg")
_FOLLOW_UP = "What colours do you see?"


@dataclass(frozen=True)
class Workload:
    """What to time. `model`, `mmproj` and `dtype` are as for `load`."""

    model: str | None = None
    mmproj: str | None = None
    dtype: str | None = None
    picture: str = SAMPLE_PICTURE
    image_tokens: int | None = None
    new_tokens: int = 64
    pictures: int = 0
    """If not 0, caption this many pictures instead of holding one conversation."""
    sequences: int = 8
    """How many replies mlx-vischat then writes at once. 0 leaves that out."""

    def checkpoint(self) -> str | None:
        """The model's name, if it names safetensors, which other MLX engines can load too."""
        name = self.model or default_model()
        was_imported = resolve_decoder(name).is_relative_to(cache_folder())
        return name if was_imported and not name.lower().endswith(".gguf") else None


def prepare_job(workload: Workload, scratch: Path) -> dict[str, Any]:
    """What each engine's script reads, as JSON values. Its pictures are written to `scratch`."""
    picture = load_image_rgb(workload.picture)
    found = resolve_pair(workload.model, workload.mmproj)
    if found.mmproj is None:
        raise ModelNotFoundError(f"No mmproj was found for {found.decoder}. Name it with --mmproj.")
    embedder = load_vision_embedder(
        found.mmproj, dtype=workload.dtype, max_tokens=workload.image_tokens
    )
    if embedder.kernels.name == "host":
        load_model(found.decoder, dtype=workload.dtype)  # Compiles its loops, once for a machine.
    prompter = Prompter(GGUFFile(found.decoder))
    rows = embedder.count_tokens(picture.width, picture.height)
    is_limited = workload.image_tokens is not None
    canvas, canvas_tokens = _canvas(embedder, picture) if is_limited else (picture.pixels, 0)
    # Shifted copies, so that no cache can tell that they are one picture.
    paths = [scratch / f"{number:04}.png" for number in range(max(1, workload.pictures))]
    for number, path in enumerate(paths):
        Image.fromarray(np.roll(canvas, 3 * number, axis=1)).save(path, compress_level=1)
    turns = [
        Message("user", [MediaSlot(0), DEFAULT_QUESTION]),
        Message("assistant", [""]),
        Message("user", [_FOLLOW_UP]),
    ]
    template, tokenizer = prompter.template, prompter.tokenizer
    bos = tokenizer.text_of(tokenizer.bos_id or 0) if tokenizer.adds_bos else ""
    is_causal = prompter.span_attention(None, embedder.family) is SpanAttention.CAUSAL
    return {
        "decoder": str(found.decoder),
        "mmproj": str(found.mmproj),
        "dtype": workload.dtype,
        "compute_dtype": dtype_name(embedder.kernels.dtype),
        "picture": str(paths[0]),
        "folder": list(map(str, paths)) if workload.pictures else [],
        "image_tokens": rows if is_limited else None,
        "canvas_tokens": canvas_tokens,
        "canvas_side": max(canvas.shape),
        "longest_span": 0 if is_causal else rows,
        "new_tokens": workload.new_tokens,
        "sequences": workload.sequences,
        "question": DEFAULT_QUESTION,
        "follow_up": _FOLLOW_UP,
        "rendered": bos + _as_text(template.render(turns[:1])).removeprefix(bos),
        "rendered_follow_up": _as_text(template.render_continuation(turns)),
    }


def _canvas(embedder: VisionEmbedder, picture: VisionImage) -> tuple[np.ndarray, int]:
    """The picture at the size that the token limit gives it, and its rows without an overview.

    Engines read a token limit differently, but agree on a picture that is already at size.
    """
    prepared = embedder.prepare(picture)
    columns, rows = (max(1, count) for count in prepared.tile_grid)
    lines = [prepared.views[row * columns : (row + 1) * columns] for row in range(rows)]
    per_view = embedder.count_tokens(picture.width, picture.height) // len(prepared.views)
    return np.vstack([np.hstack(line) for line in lines]), per_view * columns * rows


def _as_text(fragments: list[Fragment]) -> str:
    return "".join(MEDIA_MARKER if isinstance(f, MediaSlot) else f.text for f in fragments)
