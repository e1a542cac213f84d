"""The one form that everything takes before the decoder: rows, positions and spans."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np

from mlx_vischat.decoder.cache import Cache
from mlx_vischat.decoder.config import POSITION_AXES
from mlx_vischat.decoder.model import Decoder, join_rows
from mlx_vischat.decoder.segment import Segment, Span
from mlx_vischat.kernels.mlx.attention import SpanAttention
from mlx_vischat.prompt.rows import NOT_TEXT
from mlx_vischat.vision.soft_tokens import NO_GRID, Part, SoftTokens, grid_positions


@dataclass(frozen=True, eq=False)
class Run:
    """Consecutive rows of one kind. Without `values`, the tokens are looked up."""

    tokens: np.ndarray
    values: mx.array | None = None
    grid: tuple[int, int] = NO_GRID
    attention: SpanAttention = SpanAttention.CAUSAL
    positions: np.ndarray | None = None
    """The positions that a picture or a clip carries. Without them, `grid` gives them."""

    @classmethod
    def of_image(cls, image: SoftTokens, attention: SpanAttention) -> Run:
        return cls(
            np.full(len(image), NOT_TEXT), image.rows, image.grid, attention, image.positions
        )

    def __len__(self) -> int:
        return len(self.tokens)

    def cut(self, rows: slice) -> Run:
        values = None if self.values is None else self.values[rows]
        positions = None if self.positions is None else self.positions[:, rows]
        return replace(self, tokens=self.tokens[rows], values=values, positions=positions)

    def offsets(self) -> np.ndarray:
        """[axes, rows] positions, counted from the run's start."""
        return grid_positions(len(self), self.grid) if self.positions is None else self.positions


@dataclass(frozen=True, eq=False)
class Prompt:
    runs: tuple[Run, ...]
    positions: np.ndarray
    """[axes, rows], counted from the position of the session that takes the prompt."""
    advance: int
    """How far the prompt moves that position. After a grid it is less than the row count."""

    def __len__(self) -> int:
        return self.positions.shape[1]

    @property
    def tokens(self) -> np.ndarray:
        return np.concatenate([np.zeros(0, np.int64), *(run.tokens for run in self.runs)])

    @property
    def media_rows(self) -> int:
        return sum(int((run.tokens == NOT_TEXT).sum()) for run in self.runs)

    def chunk_size(self, budget: int) -> int:
        """At most `budget` rows, unless a bidirectional span, which is never split, comes first."""
        start = 0
        for run in self.runs:
            if start < budget < start + len(run) and run.attention is not SpanAttention.CAUSAL:
                return start or len(run)
            start += len(run)
        return min(budget, start)

    def split(self, rows: int) -> tuple[Prompt, Prompt]:
        head, tail, start = [], [], 0
        for run in self.runs:
            if start + len(run) <= rows:
                head.append(run)
            elif start >= rows:
                tail.append(run)
            else:
                head.append(run.cut(slice(rows - start)))
                tail.append(run.cut(slice(rows - start, None)))
            start += len(run)
        moved = int(self.positions[:, :rows].max(initial=-1)) + 1
        return (
            Prompt(tuple(head), self.positions[:, :rows], moved),
            Prompt(tuple(tail), self.positions[:, rows:] - moved, self.advance - moved),
        )

    def segment(self, decoder: Decoder, cache: Cache, position: int, wants_output: bool) -> Segment:
        values = None
        if any(run.values is not None for run in self.runs):
            values = join_rows(
                [
                    decoder.embed(mx.array(run.tokens)) if run.values is None else run.values
                    for run in self.runs
                ]
            )
        starts = np.cumsum([0, *map(len, self.runs)]).tolist()
        spans = tuple(
            Span(start, start + len(run), run.attention)
            for run, start in zip(self.runs, starts, strict=False)
            if run.attention is not SpanAttention.CAUSAL
        )
        tokens = mx.array(np.maximum(self.tokens, 0), mx.uint32)
        positions = self.positions + position
        return Segment(cache, tokens, positions, values, spans, wants_output=wants_output)


def lay_out(runs: Sequence[Run]) -> Prompt:
    """Give every row its position. Each run starts just past the largest position so far."""
    kept = tuple(run for run in runs if len(run))
    positions, advance = [np.zeros((POSITION_AXES, 0), int)], 0
    for run in kept:
        positions.append(run.offsets() + advance)
        advance = int(positions[-1].max()) + 1
    return Prompt(kept, np.hstack(positions), advance)


def join_text(parts: Sequence[Part]) -> list[Part]:
    """The same prompt with neighbouring token lists joined and empty ones dropped."""
    joined: list[Part] = []
    for part in filter(len, parts):
        if isinstance(part, list) and joined and isinstance(joined[-1], list):
            joined[-1] = joined[-1] + part
        else:
            joined.append(part)
    return joined


def shared_length(first: Sequence[int] | np.ndarray, second: Sequence[int] | np.ndarray) -> int:
    """The length of the longest common prefix."""
    length = min(len(first), len(second))
    differs = np.not_equal(first[:length], second[:length])
    return int(differs.argmax()) if differs.any() else length
