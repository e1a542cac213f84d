"""A decoder file, loaded: its network, tokenizer and template."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_vischat.api.session import Session
from mlx_vischat.decoder.cache import Cache
from mlx_vischat.decoder.draft_heads import load_head
from mlx_vischat.decoder.lora import apply_adapters, read_deltas
from mlx_vischat.decoder.model import Decoder, Trace, join_rows
from mlx_vischat.engine.drafts import Drafter
from mlx_vischat.engine.engine import DEFAULT_SLOTS, Engine
from mlx_vischat.engine.job import Resources
from mlx_vischat.engine.media_encoder import DEFAULT_WORKERS, MediaEncoder
from mlx_vischat.engine.memory import Memory
from mlx_vischat.engine.params import SamplingParams, suggested_sampling
from mlx_vischat.engine.prefix_cache import PrefixCache
from mlx_vischat.engine.sequence import SequenceState
from mlx_vischat.errors import InvalidInputError, VischatError, require_count
from mlx_vischat.hub.draft_files import find_draft
from mlx_vischat.hub.fit import cache_budget
from mlx_vischat.kernels import Kernels
from mlx_vischat.kernels.device import refuse_gradient, require_own_process, set_memory_limits
from mlx_vischat.prompt.layout import Rows, TextRowIds
from mlx_vischat.prompt.prompter import MEDIA_MARKER, Prompter
from mlx_vischat.text.message import Fragment, Markup, MediaSlot
from mlx_vischat.vision.soft_tokens import Part, SoftTokens
from mlx_vischat.weights.adapter import Adapter, adapters_key
from mlx_vischat.weights.gguf_file import GGUFFile
from mlx_vischat.weights.gguf_header import corrupt
from mlx_vischat.weights.loader import Weights, require_memory


@dataclass(frozen=True, eq=False)
class ForwardOutput:
    """What `Model.forward` returns."""

    logits: mx.array
    """float32 [rows, vocabulary]."""
    hidden_states: list[mx.array]
    """Each layer's output, [rows, width], if they were asked for."""


class Model:
    """A loaded decoder, with its tokenizer and chat template. Get one from `load_model`.

    It keeps a bounded cache of earlier prompts and pictures. Any thread may use it, but only one
    at a time.
    """

    def __init__(
        self,
        file: GGUFFile,
        kernels: Kernels,
        context_length: int | None = None,
        chat_template: str | None = None,
        adapters: Sequence[Adapter] = (),
        draft: str | os.PathLike[str] = "auto",
    ) -> None:
        self.file, self.kernels, self.name = file, kernels, file.path.stem
        self.prompter = Prompter(file, chat_template)
        self.config = self.prompter.config
        self.tokenizer, self.template = self.prompter.tokenizer, self.prompter.template
        self.context_length = self.config.context_length
        if context_length is not None:
            self.context_length = require_count("context_length", context_length)
        head_file = None if draft == "off" else find_draft(file, self.config, kernels, draft)
        require_memory([file], kernels)
        set_memory_limits()
        self.adapters, self.adapter_key = tuple(adapters), adapters_key(adapters)
        """The key is a hash of the adapters' contents and scales, and empty if there are none."""
        weights = Weights(file, kernels)
        deltas = read_deltas(adapters, weights, self.config.layers)
        self.decoder = Decoder(weights, self.config)
        apply_adapters(self.decoder, deltas)
        if self.decoder.vocabulary != len(self.tokenizer):
            raise corrupt(
                file.path,
                f"it has {len(self.tokenizer)} tokens but {self.decoder.vocabulary} embeddings",
            )
        head = None
        # Under "auto", a head that turns out not to fit is no reason to refuse the model.
        with suppress(VischatError) if draft == "auto" else nullcontext():
            head = load_head(Weights(head_file, kernels), self.decoder) if head_file else None
        self.drafter = None if draft == "off" else Drafter(head, kernels.batches_sequences)
        self.text_row_ids = TextRowIds()
        self._files = [file, head_file] if head_file else [file]
        self.memory = Memory(file, kernels, self.config)
        if head_file:
            self.memory.add(head_file)
        self._prefixes, self._media = _caches(cache_budget([file], kernels))

    def __repr__(self) -> str:
        return (
            f"Model({self.name!r}, architecture={self.config.name!r}, "
            f"context_length={self.context_length}, kernels={self.kernels.name!r})"
        )

    @property
    def suggested_params(self) -> SamplingParams:
        """The sampling that the file recommends, or else the family's makers."""
        return self.sampling_params(greedy=False)

    def sampling_params(
        self, *, thinking: bool = False, greedy: bool = True, **given: Any
    ) -> SamplingParams:
        """SamplingParams of these fields, with the recommended value for each that is left None.

        A temperature of 0 takes no recommendation. A missing one counts as 0 if `greedy`, unless
        the model is to think: greedy reasoning tends to loop.
        """
        given = {name: value for name, value in given.items() if value is not None}
        thinking = bool(thinking) and self.template.reasoning is not None
        suggested = suggested_sampling(self.file.metadata, thinking)
        default = suggested.get("temperature") if thinking or not greedy else 0
        return SamplingParams(**(suggested if given.get("temperature", default) else {}) | given)

    def create_session(self, *, trace: Trace | None = None) -> Session:
        """Start an empty Session. `trace` receives each layer's index and output rows."""
        return Session(self, SequenceState(self.decoder, trace))

    def create_engine(
        self,
        slots: int = DEFAULT_SLOTS,
        *,
        cache_bytes: int | None = None,
        workers: int = DEFAULT_WORKERS,
    ) -> Engine:
        """An engine for `slots` requests at once, with `workers` threads to decode media.

        It shares the model's caches, unless `cache_bytes` gives it its own.
        """
        prefixes, media = self._prefixes, self._media
        if cache_bytes is not None:
            prefixes, media = _caches(cache_bytes)
        if workers != media.workers:
            media = MediaEncoder(media.max_bytes, workers)
        resources = Resources(
            self.decoder,
            self.prompter,
            self.context_length,
            prefixes,
            media,
            self.drafter,
            self.memory,
            self._files,
        )
        return Engine(resources, slots)

    def clear_cache(self) -> None:
        """Free what is kept of earlier prompts and pictures. Chats and sessions keep their own."""
        self._prefixes, self._media = _caches(self._prefixes.max_bytes + self._media.max_bytes)

    def forward(self, parts: Sequence[Part], hidden_states: bool = False) -> ForwardOutput:
        """Every row's logits for a list of token lists and SoftTokens, in one pass.

        On the `mlx` kernels, gradients pass through it. Raises InvalidInputError or
        ContextOverflowError.
        """
        require_own_process()
        self.file.require_unchanged()
        prompt = self.prompter.prompt([parts] if isinstance(parts, SoftTokens) else parts)
        if not len(prompt):
            raise InvalidInputError("parts holds no rows. Give at least one token or picture.")
        self.create_engine().resources.require_room(len(prompt))
        if self.kernels.name == "host":
            refuse_gradient(self.decoder.parameters())
        states: list[mx.array] = []
        segment = prompt.segment(self.decoder, Cache(self.decoder), 0, wants_output=True)
        hidden = self.decoder(
            [replace(segment, last_rows=len(prompt))],
            (lambda _, rows: states.append(rows)) if hidden_states else None,
        )
        assert hidden is not None
        return ForwardOutput(self.decoder.logits(hidden), states)

    def embed_text_rows(self, tokens: Sequence[int] | Any) -> Rows:
        """The rows that these tokens stand for, as wide as image rows."""
        require_own_process()
        self.file.require_unchanged()
        ids = self.prompter.checked_tokens(tokens)
        parts = [mx.zeros((0, self.config.row_width))]
        if len(ids):
            parts.append(self.decoder.embed(mx.array(ids.astype(np.uint32))))
        values = join_rows(parts)
        mx.eval(values)
        rows = Rows(values, ids, self.config)
        if self.config.per_layer_width:
            self.text_row_ids.note(rows)
        return rows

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


def _caches(size: int) -> tuple[PrefixCache, MediaEncoder]:
    return PrefixCache(size - size // 8), MediaEncoder(size // 8)
