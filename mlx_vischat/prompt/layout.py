"""The one form that everything takes before the decoder: rows, positions and spans."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_vischat.decoder.cache import Cache
from mlx_vischat.decoder.config import POSITION_AXES, DecoderConfig
from mlx_vischat.decoder.model import Decoder, join_rows
from mlx_vischat.decoder.segment import Segment, Span
from mlx_vischat.errors import InvalidInputError
from mlx_vischat.kernels.mlx.attention import SpanAttention
from mlx_vischat.vision.soft_tokens import NO_GRID, Part, SoftTokens, checked_rows, grid_positions

NOT_TEXT = -1


@dataclass(frozen=True, eq=False)
class Rows:
    """A matrix with a token id for each row, which per-layer embeddings need.

    Slicing keeps the ids.
    """

    values: mx.array
    tokens: np.ndarray
    config: DecoderConfig | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of rows, and their width."""
        return tuple(self.values.shape)

    def __len__(self) -> int:
        return len(self.values)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype)

    def __getitem__(self, index: Any) -> Rows | mx.array:
        picked = self.values[index]
        mx.eval(picked)  # A lazy array belongs to the thread that made it.
        row_index = index[0] if isinstance(index, tuple) else index
        if picked.ndim == 2 and isinstance(row_index, slice):
            return Rows(picked, self.tokens[row_index], self.config)
        return picked


class TextRowIds:
    """The token of each text row that was given out, to find it again in a plain array."""

    def __init__(self) -> None:
        self._by_hash: dict[int, int] = {}

    def note(self, rows: Rows) -> None:
        self._by_hash.update(zip(self._hashes(rows), rows.tokens.tolist(), strict=True))

    def restore(self, rows: Rows) -> Rows:
        if not self._by_hash:
            return rows
        found = [self._by_hash.get(key, NOT_TEXT) for key in self._hashes(rows)]
        return replace(rows, tokens=np.where(rows.tokens == NOT_TEXT, found, rows.tokens))

    @staticmethod
    def _hashes(rows: Rows) -> list[int]:
        return [hash(row.tobytes()) for row in np.array(rows.values.astype(mx.float32))]


def as_rows(rows: Any) -> Rows:
    if isinstance(rows, Rows):
        return rows
    if isinstance(rows, SoftTokens) and (rows.tile_grid is not None or rows.timeline):
        cause = (
            "A clip has times between its frames"
            if rows.timeline
            else "A tiled picture has text between its tiles"
        )
        raise InvalidInputError(
            f"{cause}, so it can't be spliced as bare rows. "
            "Pass its SoftTokens to decode_parts or add_user_image_rows."
        )
    values = rows.rows if isinstance(rows, SoftTokens) else checked_rows(rows)
    return Rows(values, np.full(len(values), NOT_TEXT))


def check_width(width: int, config: DecoderConfig, *, allow_narrow: bool) -> None:
    """Narrow rows are the input slice alone, without the deepstack slices."""
    if width != config.row_width and not (allow_narrow and width == config.width):
        slices = 1 + config.deepstack_layers
        detail = f" ({slices} deepstack slices of {config.width})" if slices > 1 else ""
        raise InvalidInputError(
            f"The rows are {width} wide, and this decoder takes rows {config.row_width} "
            f"wide{detail}. Pass whole rows from the mmproj that belongs to it."
        )


def concat_rows(*parts: Any) -> Rows:
    """Join text rows and image rows (NumPy, MLX or SoftTokens) in order."""
    if not parts:
        raise InvalidInputError("concat_rows got nothing to join. Give it at least one matrix.")
    rows = [as_rows(part) for part in parts]
    config = next((part.config for part in rows if part.config is not None), None)
    widths = sorted({part.shape[1] for part in rows})
    if config is not None:
        for width in widths:
            check_width(width, config, allow_narrow=True)
    elif len(widths) > 1:
        raise InvalidInputError(f"The rows have the widths {widths}. Join rows of one width.")
    values = join_rows([part.values for part in rows])
    mx.eval(values)
    return Rows(values, np.concatenate([part.tokens for part in rows]), config)


@dataclass(frozen=True, eq=False)
class Run:
    """Consecutive rows of one kind. Without `values`, the tokens are looked up."""

    tokens: np.ndarray
    values: mx.array | None = None
    grid: tuple[int, int] = NO_GRID
    attention: SpanAttention = SpanAttention.CAUSAL
    positions: np.ndarray | None = None
    """The positions that a picture or a clip carries. Without them, `grid` gives them."""
    is_sound: np.ndarray | None = None
    """Which rows are sound, if any are."""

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
        is_sound = None if self.is_sound is None else self.is_sound[rows]
        return replace(
            self, tokens=self.tokens[rows], values=values, positions=positions, is_sound=is_sound
        )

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
        if decoder.config.architecture.mrope and any(r.is_sound is not None for r in self.runs):
            # As in llama.cpp, sound also moves along M-RoPE's fourth axis, where all else is at 0.
            is_sound = [
                np.zeros(len(r), bool) if r.is_sound is None else r.is_sound for r in self.runs
            ]
            positions = np.vstack([positions, positions[0] * np.concatenate(is_sound)])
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
