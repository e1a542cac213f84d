"""One sequence of rows: its cache, what each row holds, its position and its latest logits."""

from __future__ import annotations

import copy
from array import array
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_vischat.decoder.cache import Cache
from mlx_vischat.decoder.config import POSITION_AXES
from mlx_vischat.decoder.model import Decoder, Trace
from mlx_vischat.decoder.segment import Segment
from mlx_vischat.engine.sampling import PENALTY_WINDOW
from mlx_vischat.errors import InvalidInputError
from mlx_vischat.prompt.layout import NOT_TEXT, Prompt

UNKNOWN_ROW = -1
"""The key of a row that was fed by hand. No prompt's row has it."""


@dataclass(frozen=True, eq=False)
class Cursor:
    """Where a sequence ends: the next row's position, and the last row's logits."""

    position: int = 0
    recent: tuple[int, ...] = ()
    """The last text tokens."""
    logits: mx.array | None = None

    def after(self, rows: Prompt, logits: mx.array | None = None) -> Cursor:
        tokens = rows.tokens
        text = tokens[tokens != NOT_TEXT][-PENALTY_WINDOW:].tolist()
        return Cursor(self.position + rows.advance, (*self.recent, *text)[-PENALTY_WINDOW:], logits)


class SequenceState:
    """Rows are staged by a decoder pass, and count once they are committed.

    A commit takes effect with its last assignment, the cache's length, and everything else is
    looked up by that length. So Ctrl-C at any point leaves a whole sequence.
    """

    def __init__(self, decoder: Decoder, trace: Trace | None = None) -> None:
        self.decoder, self.trace = decoder, trace
        self.cache = Cache(decoder)
        self._keys = array("q")
        self._cursors = {0: Cursor()}
        self.draft: deque[tuple[int, mx.array]] = deque()
        """The drafted tokens that are staged after the last row, each with its logits."""

    @property
    def length(self) -> int:
        return self.cache.length

    @property
    def cursor(self) -> Cursor:
        return self._cursors[self.cache.length]

    @property
    def keys(self) -> np.ndarray:
        """For each row, the number that identifies its content; see `row_keys`."""
        return np.frombuffer(self._keys[: self.length], np.int64)

    @property
    def nbytes(self) -> int:
        logits = self.cursor.logits
        return self.cache.nbytes + 8 * self.length + (0 if logits is None else logits.nbytes)

    @property
    def needs_checkpoints(self) -> bool:
        """Whether a layer is sliding or recurrent, and so can't be cut back to every length."""
        return any(layer.forgets for layer in self.cache.layers)

    def require_logits(self) -> mx.array:
        if (logits := self.cursor.logits) is None:
            raise InvalidInputError("The session has no logits yet. Evaluate some rows first.")
        return logits

    def fork(self) -> SequenceState:
        """An independent copy. Memory is shared until one of the two writes."""
        return self._copy(self.cache.fork(), self.cursor)

    def fork_at(self, prefix: Prompt) -> SequenceState:
        """A copy cut back to its first rows, `prefix`, whose length must be reusable."""
        return self._copy(self.cache.fork(len(prefix)), Cursor().after(prefix))

    def load(self, keys: np.ndarray, arrays: Mapping[str, Any]) -> None:
        """Take the rows of an exported cache. It has no cursor, so go on with `fork_at`."""
        self.cache.restore(arrays)
        self._keys, self._cursors = array("q", keys.tolist()), {self.length: Cursor()}

    def replace_with(self, saved: SequenceState) -> None:
        """Become `saved`, which must not be used again. Ctrl-C can't interrupt it halfway."""
        vars(self).update(vars(saved))

    def restore(self, cursor: Cursor) -> None:
        """Take back the cursor that it had at this length, before its rows were computed again."""
        self._cursors = {self.length: cursor}

    def chunk_segment(self, chunk: Prompt, wants_output: bool) -> Segment:
        self.draft.clear()
        return chunk.segment(self.decoder, self.cache, self.cursor.position, wants_output)

    def token_segment(
        self, token: mx.array, draft: Sequence[int] = (), joins_batch: bool = True
    ) -> Segment:
        """The next token, and guesses of those after it."""
        self.draft.clear()
        rows = 1 + len(draft)
        return Segment(
            self.cache,
            mx.concatenate([token, mx.array(list(draft), token.dtype)]) if draft else token,
            np.full((POSITION_AXES, rows), self.cursor.position + np.arange(rows)),
            last_rows=rows,
            has_draft=bool(draft),
            joins_batch=joins_batch,
        )

    def commit_chunk(self, chunk: Prompt, keys: np.ndarray, logits: mx.array | None) -> None:
        self._commit(keys.tolist(), self.cursor.after(chunk, logits))

    def commit_token(self, token: int, logits: mx.array) -> None:
        cursor = self.cursor
        self._commit(
            [token], Cursor(cursor.position + 1, (*cursor.recent, token)[-PENALTY_WINDOW:], logits)
        )

    def _commit(self, keys: list[int], cursor: Cursor) -> None:
        length = self.length
        self._keys[length:] = array("q", keys)
        self._cursors = {length: self.cursor, length + len(keys): cursor}
        self.cache.commit(len(keys))
        del self._cursors[length]

    def _copy(self, cache: Cache, cursor: Cursor) -> SequenceState:
        other = copy.copy(self)
        other.cache, other._keys = cache, self._keys[: cache.length]
        other._cursors, other.draft = {cache.length: cursor}, deque()
        return other
