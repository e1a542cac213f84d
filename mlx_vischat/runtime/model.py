"""A decoder file, loaded: its network, tokenizer and template. It holds no request state."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_vischat.decoder.model import Decoder, Trace, join_rows
from mlx_vischat.errors import InvalidInputError, require_count
from mlx_vischat.hub.resolve import resolve_decoder
from mlx_vischat.kernels import Kernels, select_kernels
from mlx_vischat.kernels.device import set_memory_limits
from mlx_vischat.prompt.prompter import MEDIA_MARKER, Prompter
from mlx_vischat.prompt.rows import Rows
from mlx_vischat.runtime.session import Session
from mlx_vischat.text.fragments import Fragment, Markup, MediaSlot
from mlx_vischat.vision.soft_tokens import Part, SoftTokens
from mlx_vischat.weights.gguf_file import GGUFFile
from mlx_vischat.weights.gguf_header import corrupt
from mlx_vischat.weights.loader import Weights
from mlx_vischat.weights.memory import require_memory


class Model:
    def __init__(self, file: GGUFFile, kernels: Kernels, context_length: int | None = None) -> None:
        self.file, self.kernels = file, kernels
        self.prompter = Prompter(file)
        self.config = self.prompter.config
        self.tokenizer, self.template = self.prompter.tokenizer, self.prompter.template
        self.context_length = self.config.context_length
        if context_length is not None:
            self.context_length = require_count("context_length", context_length)
        require_memory([file], kernels)
        set_memory_limits()
        self.decoder = Decoder(Weights(file, kernels), self.config)
        if self.decoder.vocabulary != len(self.tokenizer):
            raise corrupt(
                file.path,
                f"it has {len(self.tokenizer)} tokens but {self.decoder.vocabulary} embeddings",
            )

    def create_session(self, *, trace: Trace | None = None) -> Session:
        """`trace` receives each layer's output rows."""
        return Session(self.decoder, self.prompter, self.context_length, trace)

    def embed_text_rows(self, tokens: Sequence[int] | Any) -> Rows:
        """The rows that these tokens stand for, as wide as image rows."""
        ids = self.prompter.checked_tokens(tokens)
        parts = [mx.zeros((0, self.config.row_width))]
        if len(ids):
            parts.append(self.decoder.embed(mx.array(ids.astype(np.uint32))))
        values = join_rows(parts)
        mx.eval(values)
        return Rows(values, ids, self.config)

    def tokenize_mm(self, text: str, images: Sequence[SoftTokens] = ()) -> list[Part]:
        """Parts for text that is already rendered, with one `<__media__>` for each image.

        Control tokens are parsed, so this is not for text that users typed.
        """
        first, *rest = text.split(MEDIA_MARKER)
        if len(rest) != len(images):
            raise InvalidInputError(
                f"The text has {len(rest)} {MEDIA_MARKER} markers for {len(images)} images. "
                "Give one marker for each image."
            )
        fragments: list[Fragment] = [Markup(first)]
        for image, piece in zip(images, rest, strict=True):
            fragments += [MediaSlot(image), Markup(piece)]
        return self.prompter.parts(fragments, starts_prompt=True)


def load_model(
    decoder: str | os.PathLike[str] | None = None,
    *,
    dtype: object = None,
    kernels: str | None = None,
    context_length: int | None = None,
) -> Model:
    """Load a decoder from a file, a folder or a hub name."""
    chosen = select_kernels(kernels, dtype)
    return Model(GGUFFile(resolve_decoder(decoder)), chosen, context_length)
