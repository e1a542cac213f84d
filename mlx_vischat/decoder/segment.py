"""What a decoder pass takes: rows, their positions and who attends to whom."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlx_vischat.decoder.branches import Branches
from mlx_vischat.decoder.cache import Cache
from mlx_vischat.kernels.mlx.attention import SpanAttention, Visibility

__all__ = ["Branches", "Segment", "Span"]


@dataclass(frozen=True)
class Span:
    """Rows [start, stop) of a segment that see each other, as a picture's do in Gemma."""

    start: int
    stop: int
    attention: SpanAttention


@dataclass(frozen=True, eq=False)
class Segment:
    """One sequence's share of a pass. Its results do not depend on the other segments."""

    cache: Cache
    tokens: mx.array
    """An id for each row; 0 where a row is not text."""
    positions: np.ndarray
    """[axes, rows]: time, row and column. A video's times can be fractions."""
    values: mx.array | None = None
    """The input rows; None to look the tokens up."""
    spans: tuple[Span, ...] = ()
    branches: Branches | None = None
    wants_output: bool = True
    """Whether the last row's output is wanted. Branches name their own."""

    def __len__(self) -> int:
        return self.positions.shape[1]

    @property
    def output_rows(self) -> list[int]:
        if self.branches is not None:
            return self.branches.scored.tolist()
        return [len(self) - 1] if self.wants_output else []

    def attention_calls(
        self, keys: int, window: int | None, outputs_only: bool = False
    ) -> Iterator[tuple[int, int, Visibility]]:
        """The rows, or the output rows alone, in runs that each have one rule."""
        if self.branches is not None:
            mask = self.branches.mask(keys - len(self), window)
            mask = mask[self.branches.scored] if outputs_only else mask
            yield 0, len(mask), Visibility(mask=mask)
            return
        done, rows = 0, 1 if outputs_only else len(self)
        for span in () if outputs_only else self.spans:
            if span.attention is SpanAttention.ALL_LAYERS or window is not None:
                if span.start > done:
                    yield done, span.start, Visibility(causal=True, window=window)
                yield span.start, span.stop, Visibility(causal=False, window=window)
                done = span.stop
        if done < rows:
            yield done, rows, Visibility(causal=True, window=window)
