"""How large arrays are cut down, the same way for a golden and for a result."""

import hashlib

import numpy as np

PIXEL_LATTICE = 32
LAYER_COLUMNS = 16
TOWER_RANKS = 9
SPREAD_ROWS = 8
SKETCH_VALUES = 4


def spread(total: int, count: int) -> np.ndarray:
    """Up to `count` evenly spaced indices, the first and last included."""
    return np.unique(np.arange(count) * (total - 1) // (count - 1))


def lattice_lines(side: int) -> np.ndarray:
    return np.arange(PIXEL_LATTICE) * (side - 1) // (PIXEL_LATTICE - 1)


def pixel_lattice(pixels: np.ndarray) -> np.ndarray:
    return pixels[np.ix_(*map(lattice_lines, pixels.shape[:2]))]


def pixel_digest(pixels: np.ndarray) -> str:
    content = str(pixels.shape).encode() + pixels.astype(np.uint8).tobytes()
    return hashlib.sha256(content).hexdigest()[:16]


def from_lattice(lattice: np.ndarray, width: int, height: int) -> np.ndarray:
    """A blocky stand-in for the view that the lattice was taken from."""
    return lattice[np.ix_(*(np.arange(side) * PIXEL_LATTICE // side for side in (height, width)))]


def row_sketches(rows: np.ndarray) -> np.ndarray:
    """Each row's length, then its components along a few fixed directions at right angles."""
    groups = np.array_split(rows.astype(np.float64), SKETCH_VALUES, axis=1)
    components = [group.sum(axis=1) / np.sqrt(group.shape[1]) for group in groups]
    return np.stack([np.linalg.norm(rows, axis=1), *components], axis=1)


def sketch_errors(rows: np.ndarray, sketches: np.ndarray) -> np.ndarray:
    """The least that each row's error can be, given the golden row's sketch."""
    difference = row_sketches(rows) - sketches
    least = np.maximum(np.abs(difference[:, 0]), np.linalg.norm(difference[:, 1:], axis=1))
    return least / sketches[:, 0]


def layer_columns(rows: np.ndarray) -> np.ndarray:
    flat = rows.reshape(-1, rows.shape[-1])
    return flat[:, spread(flat.shape[1], LAYER_COLUMNS)].astype(np.float32)


def tower_sample(rows: np.ndarray) -> np.ndarray:
    """Order statistics of a few channels, since each runtime orders patches in its own way."""
    columns = layer_columns(rows)
    return np.sort(columns, axis=0)[spread(len(columns), TOWER_RANKS)]


def decoder_sample(rows: np.ndarray, index: np.ndarray) -> np.ndarray:
    """The rows at `index`, which ends with the prompt's last.

    A layer that did not compute every row gives only that last one; the others are NaN.
    """
    columns = layer_columns(rows)
    if len(columns) == index[-1] + 1:
        return columns[index]
    sample = np.full((len(index), columns.shape[1]), np.nan, np.float32)
    sample[-1] = columns[-1]
    return sample


def decoder_rows(total: int, spans: list[tuple[int, int]]) -> np.ndarray:
    """Rows across the prompt, and those at the first span's edges, where a wrong mask shows."""
    index = spread(total, SPREAD_ROWS)
    for start, stop in spans[:1]:
        index = np.union1d(index, [start - 1, start, (start + stop) // 2, stop - 1, stop])
    return index[(index >= 0) & (index < total)]
