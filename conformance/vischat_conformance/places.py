"""Where a soft-token row lies in its picture."""

import math

import numpy as np

from vischat_conformance.golden import Golden


def view_grid(golden: Golden, view: int) -> tuple[int, int]:
    """(columns, rows) of cells. Without M-RoPE it follows from the view's shape."""
    count, columns, _ = golden["spans"][view].tolist()
    if golden.is_sound:
        return count, 1
    width, height = golden["view_sizes"][view].tolist()
    columns = columns or round(math.sqrt(count * width / height))
    return (columns, count // columns) if columns and count % columns == 0 else (count, 1)


def split_by_view(golden: Golden, values: np.ndarray) -> list[np.ndarray]:
    """One entry for each row of the case -> a [rows, columns, ...] array for each view."""
    pieces = np.split(values, golden["spans"][:-1, 0].cumsum())
    return [
        piece.reshape(*view_grid(golden, view)[::-1], *values.shape[1:])
        for view, piece in enumerate(pieces)
    ]


def place_of(golden: Golden, row: int) -> str:
    stops = golden["spans"][:, 0].cumsum()
    view = int(np.searchsorted(stops, row, side="right"))
    columns, lines = view_grid(golden, view)
    y, x = divmod(int(row - stops[view] + columns * lines), columns)
    if golden.is_sound:
        return f"sound {view}, row {x} of {columns}"
    width, height = golden["view_sizes"][view].tolist()
    left, top = x * width // columns, y * height // lines
    return (
        f"view {view}, cell x={x} y={y} of {columns}x{lines}, "
        f"from pixel ({left}, {top}) of {width}x{height}"
    )
