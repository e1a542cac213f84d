"""Decoder input rows that remember which tokens they came from."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_vischat.decoder.config import DecoderConfig
from mlx_vischat.decoder.model import join_rows
from mlx_vischat.errors import InvalidInputError
from mlx_vischat.vision.soft_tokens import SoftTokens, checked_rows

NOT_TEXT = -1


@dataclass(frozen=True, eq=False)
class Rows:
    """A matrix with a token id for each row, which per-layer embeddings need.

    Slicing keeps the ids. Converting to a plain array drops them, and every row then counts as
    an image row.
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
