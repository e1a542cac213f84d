"""The state of one sequence of rows: its cache, its position and its latest logits."""

from __future__ import annotations

import copy
from typing import Self

import mlx.core as mx
import numpy as np

from mlx_vischat.decoder.cache import Cache
from mlx_vischat.decoder.config import POSITION_AXES
from mlx_vischat.decoder.model import Decoder, Trace
from mlx_vischat.decoder.segment import Segment
from mlx_vischat.errors import ContextOverflowError, InvalidInputError
from mlx_vischat.prompt.layout import Prompt
from mlx_vischat.prompt.prompter import Prompter
from mlx_vischat.prompt.rows import NOT_TEXT
from mlx_vischat.runtime.sampling import PENALTY_WINDOW


class SequenceState:
    def __init__(
        self, decoder: Decoder, prompter: Prompter, context_length: int, trace: Trace | None = None
    ) -> None:
        self.decoder, self.prompter, self.trace = decoder, prompter, trace
        self.context_length = context_length
        self.cache = Cache(decoder)
        self.position = 0
        """The next token's position. After an M-RoPE image it is less than `length`."""
        self.recent: tuple[int, ...] = ()
        self._logits: mx.array | None = None

    @property
    def length(self) -> int:
        """How many rows the sequence holds."""
        return self.cache.length

    @property
    def logits(self) -> mx.array:
        """The last row's raw float32 logits."""
        if self._logits is None:
            raise InvalidInputError("The session has no logits yet. Evaluate some rows first.")
        return self._logits

    @property
    def arrays(self) -> list[mx.array]:
        return self.cache.arrays + ([] if self._logits is None else [self._logits])

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)

    def fork(self) -> Self:
        """An independent copy. Memory is shared until one of the two writes."""
        twin = copy.copy(self)
        twin.cache = self.cache.fork()
        return twin

    def restore(self, saved: Self) -> None:
        """Go back to a fork, which stays usable."""
        vars(self).update(vars(saved.fork()))

    def require_room(self, rows: int) -> None:
        if self.length + rows > self.context_length:
            raise ContextOverflowError(
                f"The prompt needs {self.length + rows:,} tokens, and the context holds "
                f"{self.context_length:,}. Shorten it, start a new chat, or lower the image tokens."
            )

    def chunk_segment(self, chunk: Prompt, wants_output: bool) -> Segment:
        return chunk.segment(self.decoder, self.cache, self.position, wants_output)

    def token_segment(self, token: mx.array) -> Segment:
        return Segment(self.cache, token, np.full((POSITION_AXES, 1), self.position))

    def commit_chunk(self, chunk: Prompt, logits: mx.array | None) -> None:
        tokens = chunk.tokens
        text = tokens[tokens != NOT_TEXT][-PENALTY_WINDOW:].tolist()
        self._commit(len(chunk), chunk.advance, text, logits)

    def commit_token(self, token: int, logits: mx.array) -> None:
        self._commit(1, 1, [token], logits)

    def _commit(self, rows: int, advance: int, text: list[int], logits: mx.array | None) -> None:
        self.cache.commit(rows)
        self.position += advance
        self.recent = (*self.recent, *text)[-PENALTY_WINDOW:]
        self._logits = logits
