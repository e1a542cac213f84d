"""A decoder with its mmproj: the one-line way in."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from mlx_vischat.decision.engine import DecisionEngine
from mlx_vischat.decision.request import DEFAULT_TREE_MAX, python_request
from mlx_vischat.decoder.config import read_config
from mlx_vischat.errors import ModelNotFoundError
from mlx_vischat.hub.resolve import resolve_pair
from mlx_vischat.kernels import select_kernels
from mlx_vischat.media.decode import ImageSource
from mlx_vischat.runtime.chat import DEFAULT_MAX_TOKENS, Chat, create_chat
from mlx_vischat.runtime.loading import token_limits
from mlx_vischat.runtime.model import Model
from mlx_vischat.runtime.sampling import SamplingParams
from mlx_vischat.vision.embedder import VisionEmbedder
from mlx_vischat.vision.families import family_of_mmproj
from mlx_vischat.vision.soft_tokens import SoftTokens
from mlx_vischat.weights.gguf_file import GGUFFile
from mlx_vischat.weights.memory import require_memory

DEFAULT_QUESTION = "Describe this image."

_Picture = ImageSource | SoftTokens


class Pair:
    """`embedder` is None for a decoder with no mmproj, which handles text alone."""

    def __init__(self, model: Model, embedder: VisionEmbedder | None = None) -> None:
        self.model, self.embedder = model, embedder

    def require_embedder(self) -> VisionEmbedder:
        if self.embedder is None:
            raise ModelNotFoundError(
                f"No mmproj was found for {self.model.file.path}, so it can't read pictures. "
                "Put the mmproj file beside it, or name it with --mmproj (mmproj= in Python)."
            )
        return self.embedder

    def create_chat(
        self,
        system: str = "",
        max_tokens: int | None = DEFAULT_MAX_TOKENS,
        *,
        thinking: bool = False,
    ) -> Chat:
        return create_chat(self.model, self.embedder, system, max_tokens, thinking=thinking)

    def ask(
        self,
        images: ImageSource | Sequence[ImageSource] | None,
        question: str = DEFAULT_QUESTION,
        params: SamplingParams | None = None,
        *,
        system: str = "",
        max_tokens: int | None = DEFAULT_MAX_TOKENS,
        thinking: bool = False,
    ) -> str:
        """The answer about one picture, a list of them, or none."""
        chat = self.create_chat(system, max_tokens, thinking=thinking)
        sources: Any = [] if images is None else images
        for image in sources if isinstance(sources, list | tuple) else [sources]:
            self.require_embedder()
            chat.add_user_image(image)
        chat.add_user(question)
        reply = chat.respond(params)
        if not reply.read() and reply.reasoning and reply.finish_reason != "stop":
            warnings.warn(
                "The reasoning used up the token limit before the answer began. Raise max_tokens.",
                stacklevel=2,
            )
        return reply.text

    @cached_property
    def decision_engine(self) -> DecisionEngine:
        return DecisionEngine(self.model, self.embedder)

    def decide_batch(
        self,
        schema: Mapping[str, Any],
        contexts: Sequence[str | Sequence[Mapping[str, Any]]],
        images: Sequence[_Picture | Sequence[_Picture] | None] | None = None,
        instructions: str = "",
        *,
        mode: str = "auto",
        tree_max: int = DEFAULT_TREE_MAX,
        cache_prompt: bool = True,
    ) -> dict[str, Any]:
        """Answer the schema about each context, as `POST /decision` does.

        `images` has an entry for each context: a picture or its SoftTokens, a list, or None.
        """
        request = python_request(
            schema=schema,
            contexts=contexts,
            images=images,
            instructions=instructions,
            mode=mode,
            tree_max=tree_max,
            cache_prompt=cache_prompt,
        )
        return self.decision_engine.decide(request)


def load(
    model: str | os.PathLike[str] | None = None,
    mmproj: str | os.PathLike[str] | None = None,
    *,
    dtype: object = None,
    min_tokens: int | None = None,
    max_tokens: int | None = None,
    kernels: str | None = None,
    context_length: int | None = None,
) -> Pair:
    """Load a decoder file, a folder or a hub name such as "org/repo:Q4_K_M", with its mmproj.

    `min_tokens` and `max_tokens` limit the rows of each picture.
    """
    chosen, limits = select_kernels(kernels, dtype), token_limits(min_tokens, max_tokens)
    paths = resolve_pair(model, mmproj)
    decoder = GGUFFile(paths.decoder)
    if paths.mmproj is None:
        return Pair(Model(decoder, chosen, context_length))
    projector = GGUFFile(paths.mmproj)
    # Refuse what can be refused before any weight is read.
    read_config(decoder)
    family_of_mmproj(projector)
    require_memory([decoder, projector], chosen)
    return Pair(Model(decoder, chosen, context_length), VisionEmbedder(projector, chosen, limits))
