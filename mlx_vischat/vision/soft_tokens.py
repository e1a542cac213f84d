"""An encoded picture: rows that a decoder reads in place of token embeddings."""

from __future__ import annotations

import hashlib
import json
import operator
import os
import zipfile
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_vischat.atomic import replacing
from mlx_vischat.errors import InvalidInputError

FORMAT_VERSION = 1
NO_GRID = (0, 0)


@dataclass(frozen=True, eq=False)
class SoftTokens:
    rows: mx.array
    """float32 [rows, width]. A tiled picture's tiles follow each other, the overview last."""
    grid: tuple[int, int] = NO_GRID
    """Columns and rows for M-RoPE; (0, 0) in families without it."""
    tile_grid: tuple[int, int] | None = None
    """Columns and rows of tiles if this is a whole tiled picture; (0, 0) for its overview alone."""
    family: str = ""

    def __post_init__(self) -> None:
        rows = checked_rows(self.rows)
        object.__setattr__(self, "rows", rows)
        object.__setattr__(self, "grid", checked_grid(self.grid, len(rows)))
        if self.tile_grid is not None:
            columns, tile_rows = _pair(self.tile_grid, "tile_grid")
            if len(rows) % (columns * tile_rows + 1):
                raise InvalidInputError(
                    f"{len(rows)} rows do not divide into {columns} x {tile_rows} tiles and an "
                    "overview. Pass the SoftTokens that encode_image gave."
                )
            object.__setattr__(self, "tile_grid", (columns, tile_rows))

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"SoftTokens({list(self.rows.shape)}, grid={self.grid}, tile_grid={self.tile_grid})"

    @cached_property
    def views(self) -> tuple[SoftTokens, ...]:
        """One for each tile and one for the overview."""
        columns, rows = self.tile_grid or NO_GRID
        size = len(self) // (columns * rows + 1)
        return tuple(
            replace(self, rows=self.rows[start : start + size], tile_grid=None)
            for start in range(0, len(self), size)
        )

    @cached_property
    def digest(self) -> bytes:
        """A hash of the content, for use as a cache key."""
        content = hashlib.sha256(repr(self).encode())
        content.update(np.ascontiguousarray(self.rows).data)
        return content.digest()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an .npz archive at exactly this path, atomically."""
        about = {
            "version": FORMAT_VERSION,
            "grid": self.grid,
            "tile_grid": self.tile_grid,
            "family": self.family,
        }
        try:
            with replacing(Path(path)) as file:
                np.savez(file, rows=np.asarray(self.rows), soft_tokens=json.dumps(about))
        except OSError as error:
            raise InvalidInputError(f"{path} can't be written: {error.strerror}.") from None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> SoftTokens:
        try:
            with Path(path).open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
                about = json.loads(str(archive["soft_tokens"]))
                if (version := about["version"]) <= FORMAT_VERSION:
                    rows = checked_rows(archive["rows"])
                    return cls(rows, about["grid"], about["tile_grid"], about["family"])
        except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise InvalidInputError(
                f"{path} does not hold soft tokens ({error}). Give a file from SoftTokens.save."
            ) from None
        raise InvalidInputError(
            f"{path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade mlx-vischat."
        )


Part = list[int] | SoftTokens
"""A piece of a prompt."""


def checked_rows(rows: Any) -> mx.array:
    """A private float32 copy of a NumPy or MLX matrix with finite values."""
    try:
        matrix = mx.array(rows if isinstance(rows, mx.array) else np.asarray(rows, np.float32))
    except (TypeError, ValueError) as error:
        raise InvalidInputError(f"rows must be a matrix of numbers: {error}.") from None
    if matrix.ndim != 2 or not matrix.size:
        raise InvalidInputError(
            f"rows has the shape {list(matrix.shape)}. Give [rows, width], with at least one row."
        )
    matrix = matrix.astype(mx.float32)
    finite = np.isfinite(matrix).all(axis=1)
    if not finite.all():
        raise InvalidInputError(
            f"rows is not finite: row {finite.argmin()} holds NaN or infinity. "
            'Encode the picture again, with dtype="float32" if it overflowed.'
        )
    return matrix


def checked_grid(grid: Any, rows: int) -> tuple[int, int]:
    x, y = _pair(grid, "grid")
    if (x, y) != NO_GRID and x * y != rows:
        raise InvalidInputError(
            f"grid is {x} x {y}, which makes {x * y} rows, but the image has {rows}. "
            "Pass the grid that came with the rows."
        )
    return x, y


def _pair(value: Any, name: str) -> tuple[int, int]:
    try:
        x, y = map(operator.index, value)
    except (TypeError, ValueError):
        x = y = -1
    if min(x, y) < 0:
        raise InvalidInputError(f"{name} is {value!r}. Give two whole numbers from 0 up: (x, y).")
    return x, y
