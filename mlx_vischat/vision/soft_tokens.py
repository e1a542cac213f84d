"""An encoded picture, clip or sound: rows that a decoder reads in place of token embeddings."""

from __future__ import annotations

import hashlib
import json
import operator
import os
import zipfile
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import mlx.core as mx
import numpy as np

from mlx_vischat.atomic import replacing
from mlx_vischat.errors import InvalidInputError

FORMAT_VERSION = 3  # A picture is version 1, a clip version 2, and whatever tells of sound, 3.
NO_GRID = (0, 0)


@dataclass(frozen=True)
class Timeline:
    """When each view of a clip was taken. A view is a frame, or for Qwen a pair of frames."""

    times: tuple[float, ...]
    """Seconds from the clip's start; for a pair, midway between its frames."""
    duration: float
    positions: tuple[int, ...] | None = None
    """Each view's M-RoPE time, in the families that write no stamps."""


@dataclass(frozen=True, eq=False)
class SoftTokens:
    """Media as a decoder reads them, from `encode_image`, `encode_video` or `encode_audio`.

    Give it to a chat in place of the picture, or `save` it to encode a picture only once.
    Raises InvalidInputError if the rows are not finite or do not fit the other fields.
    """

    rows: mx.array
    """float32 [rows, width]. Views follow each other: tiles and then the overview, or frames."""
    grid: tuple[int, int] = NO_GRID
    """Columns and rows of one view for M-RoPE; (0, 0) in families without it."""
    tile_grid: tuple[int, int] | None = None
    """Columns and rows of tiles if this is a whole tiled picture; (0, 0) for its overview alone."""
    family: str = ""
    timeline: Timeline | None = None
    """Set if this is a clip."""
    seconds: float | None = None
    """Set if this is a sound: its length."""
    sound: SoftTokens | None = None
    """A clip's track. Its rows are not among `rows`, but `len` counts them."""
    is_muted: bool = False
    """Whether this is a clip whose track was left out. The prompt then says so."""

    def __post_init__(self) -> None:
        rows = checked_rows(self.rows)
        object.__setattr__(self, "rows", rows)
        if self.tile_grid is not None:
            object.__setattr__(self, "tile_grid", _pair(self.tile_grid, "tile_grid"))
        views = self._view_count
        positions = self.timeline and self.timeline.positions
        if not views or len(rows) % views or (positions and len(positions) != views):
            parts = (
                f"{views - 1} tiles and an overview" if self.timeline is None else f"{views} views"
            )
            raise InvalidInputError(
                f"{len(rows)} rows do not divide into {parts}. "
                "Pass the SoftTokens that the embedder gave."
            )
        on_grid = len(rows) if self.timeline is None else len(rows) // views
        object.__setattr__(self, "grid", checked_grid(self.grid, on_grid))

    def __len__(self) -> int:
        return len(self.rows) + (0 if self.sound is None else len(self.sound))

    def __repr__(self) -> str:
        facts = [f"{len(self)} rows of {self.rows.shape[1]}", self.family]
        if self.grid != NO_GRID:
            facts.append(f"grid={self.grid}")
        if self.tile_grid is not None:
            facts.append(f"tile_grid={self.tile_grid}")
        if self.timeline is not None:
            facts.append(f"{self._view_count} views of a {self.timeline.duration:g} s clip")
        if (heard := self.sound or self).seconds is not None:
            facts.append(f"{heard.seconds:g} s of sound")
        return f"SoftTokens({', '.join(filter(None, facts))})"

    @property
    def _view_count(self) -> int:
        columns, rows = self.tile_grid or NO_GRID
        return columns * rows + 1 if self.timeline is None else len(self.timeline.times)

    @property
    def is_picture(self) -> bool:
        """Whether a chat template gets this as a picture part."""
        return self.timeline is None and self.seconds is None

    @property
    def is_stamped(self) -> bool:
        """Whether this is a clip with a time stamp before each view."""
        return self.timeline is not None and self.timeline.positions is None

    @cached_property
    def views(self) -> tuple[SoftTokens, ...]:
        """One for each tile and one for the overview, or one for each frame or pair of frames."""
        size = len(self.rows) // self._view_count
        return tuple(
            SoftTokens(
                self.rows[start : start + size], self.grid, None, self.family, seconds=self.seconds
            )
            for start in range(0, len(self.rows), size)
        )

    @property
    def positions(self) -> np.ndarray:
        """[3, rows]: each row's time, y and x, counted from the first row.

        Stamps or tile labels, which a prompt puts between the views, are not counted.
        """
        if self.timeline is None or self.grid == NO_GRID:
            return grid_positions(len(self.rows), self.grid)
        view = grid_positions(len(self.rows) // self._view_count, self.grid)
        if self.timeline.positions is None:
            return np.hstack([view + index * max(self.grid) for index in range(self._view_count)])
        return np.hstack([view + np.array([[time], [0], [0]]) for time in self.timeline.positions])

    @cached_property
    def digest(self) -> bytes:
        """A hash of the content, for use as a cache key."""
        layout = (
            self.rows.shape,
            self.grid,
            self.tile_grid,
            self.timeline,
            self.seconds,
            self.is_muted,
            self.sound and self.sound.digest,
        )
        content = hashlib.sha256(repr(layout).encode())
        content.update(np.ascontiguousarray(self.rows).data)
        return content.digest()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an .npz archive at exactly this path, atomically. Raises InvalidInputError."""
        try:
            with replacing(Path(path)) as file:
                self.write(file)
        except OSError as error:
            raise InvalidInputError(f"{path} can't be written: {error.strerror}.") from None

    def write(self, file: IO[bytes]) -> None:
        """Write what `save` does to an open binary file."""
        about = {
            "version": 1,
            "grid": self.grid,
            "tile_grid": self.tile_grid,
            "family": self.family,
        }
        arrays: dict[str, Any] = {"rows": np.asarray(self.rows)}
        if self.timeline is not None:
            about |= {"version": 2, "timeline": asdict(self.timeline)}
        if self.seconds is not None or self.is_muted:
            about |= {"version": 3, "seconds": self.seconds, "is_muted": self.is_muted}
        if (sound := self.sound) is not None:
            about |= {"version": 3, "sound": {"family": sound.family, "seconds": sound.seconds}}
            arrays["sound_rows"] = np.asarray(sound.rows)
        np.savez(file, soft_tokens=json.dumps(about), **arrays)

    @classmethod
    def load(cls, path: str | os.PathLike[str] | IO[bytes]) -> SoftTokens:
        """Read what `save` wrote, from a path or an open file. Raises InvalidInputError."""
        name = path if isinstance(path, str | os.PathLike) else "The file"
        try:
            with np.lib.npyio.NpzFile(path) as archive:  # type: ignore[arg-type]
                about = json.loads(str(archive["soft_tokens"]))
                if (version := about["version"]) <= FORMAT_VERSION:
                    timeline = _timeline(**about["timeline"]) if "timeline" in about else None
                    track = about.get("sound") and cls(
                        checked_rows(archive["sound_rows"]), **about["sound"]
                    )
                    return cls(
                        checked_rows(archive["rows"]),
                        about["grid"],
                        about["tile_grid"],
                        about["family"],
                        timeline,
                        None if about.get("seconds") is None else float(about["seconds"]),
                        track,
                        bool(about.get("is_muted")),
                    )
        except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise InvalidInputError(
                f"{name} does not hold soft tokens ({error}). Give a file from SoftTokens.save."
            ) from None
        raise InvalidInputError(
            f"{name} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade mlx-vischat."
        )


Part = list[int] | SoftTokens
"""A piece of a prompt."""


def grid_positions(rows: int, grid: tuple[int, int]) -> np.ndarray:
    """[3, rows] positions from 0: on the grid, or consecutive like text if there is none."""
    if grid == NO_GRID:
        return np.tile(np.arange(rows), (3, 1))
    y, x = np.divmod(np.arange(rows), grid[0])
    return np.stack([np.zeros_like(y), y, x])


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


def _timeline(times: list[float], duration: float, positions: list[int] | None) -> Timeline:
    whole = None if positions is None else tuple(map(operator.index, positions))
    return Timeline(tuple(map(float, times)), float(duration), whole)


def _pair(value: Any, name: str) -> tuple[int, int]:
    try:
        x, y = map(operator.index, value)
    except (TypeError, ValueError):
        x = y = -1
    if min(x, y) < 0:
        raise InvalidInputError(f"{name} is {value!r}. Give two whole numbers from 0 up: (x, y).")
    return x, y
