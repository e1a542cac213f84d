"""Likely causes.

A cause is named only if undoing it makes the backend's result llama.cpp's, or if the errors lie
just where that cause puts them. Otherwise the answer is "": a wrong hint costs more than none.
"""

from difflib import SequenceMatcher

import numpy as np

from vischat_conformance import samples
from vischat_conformance.backend import VIEW_TOKEN
from vischat_conformance.golden import Golden, span_bounds
from vischat_conformance.pictures import read_pixels
from vischat_conformance.places import split_by_view
from vischat_conformance.tolerances import logit_errors, pixels_agree, row_errors

SWAPPED_CHANNELS = "swapped channels: red and blue have changed places"
WRONG_MASK = "wrong span mask"
NO_DEEPSTACK = "missing deepstack slice"
DECOYS = {
    "decoy_span_mask": f"{WRONG_MASK}: causal for bidirectional, or the reverse",
    "decoy_no_deepstack": f"{NO_DEEPSTACK}: only the first slice of each row was used",
    "decoy_rows_scaled": "constant scale: the picture's rows were multiplied by sqrt(width)",
}
# A likeness counts when what it leaves unexplained is at most this share of the error.
RESIDUE = 0.1
BLUR = 9  # pixels; wider than the reach of a resize filter


def tokens_cause(got: list[int], want: list[int]) -> str:
    if got[1:] == want:
        return "double BOS" if got[0] == want[0] else "a BOS where llama.cpp adds none"
    if got == want[1:]:
        return "the first token, usually BOS, is missing"
    if got.count(VIEW_TOKEN) != want.count(VIEW_TOKEN):
        return f"{got.count(VIEW_TOKEN)} views instead of {want.count(VIEW_TOKEN)}"
    changes = [c for c in SequenceMatcher(None, got, want).get_opcodes() if c[0] != "equal"]
    if all(VIEW_TOKEN in want[max(start - 1, 0) : stop + 1] for *_, start, stop in changes):
        return "wrong markers: only the tokens that touch a view differ"
    return ""


def span_cause(got: np.ndarray, pixels: np.ndarray | None, golden: Golden, view: int) -> str:
    """`got` is the view's rows, grid x and grid y, and `pixels` its own."""
    want, size = golden["spans"][view], tuple(golden["view_sizes"][view].tolist())
    if pixels is not None and pixels.ndim == 3 and pixels.shape[1::-1] != size:
        sizes = "{}x{}, not {}x{}".format(*pixels.shape[1::-1], *size)
        return f"the picture was sized differently: {sizes}"
    if np.array_equal(got[[0, 2, 1]], want):
        return "transposed grid: it is (x, y), columns first"
    if got[0] == want[0] and got[1:].any() != want[1:].any():
        return "the grid must be (columns, rows) under M-RoPE, and (0, 0) otherwise"
    return ""


def pixels_cause(pixels: np.ndarray, golden: Golden, view: int) -> str:
    """`pixels` has the size of the golden's view."""
    got, want = samples.pixel_lattice(pixels), golden["pixels"][view]
    likenesses = {
        SWAPPED_CHANNELS: pixels[..., ::-1],
        "the picture is upside down": pixels[::-1],
        "the picture is mirrored": pixels[:, ::-1],
    }
    for cause, changed in likenesses.items():
        if pixels_agree(samples.pixel_lattice(changed), want):
            return cause
    if _has_bars(got) != _has_bars(want):
        return "padding for stretching" if _has_bars(got) else "stretching for padding"
    if golden.view_files:
        # Filters spread an edge differently, but leave the mean around it alone.
        difference = pixels - read_pixels(golden.view_files[view])
        if np.abs(_blurred(difference)).mean() <= 2 * RESIDUE * np.abs(difference).mean():
            return "wrong resize filter: the picture is in place, and only fine detail differs"
    return ""


def _has_bars(lattice: np.ndarray) -> bool:
    """Whether the picture lies between two black edges."""
    return bool(lattice.any()) and not (lattice[[0, -1]].any() and lattice[:, [0, -1]].any())


def _blurred(pixels: np.ndarray) -> np.ndarray:
    for _ in range(2):
        sums = pixels.cumsum(axis=0)
        pixels = ((sums[BLUR:] - sums[:-BLUR]) / BLUR).swapaxes(0, 1)
    return pixels


def positions_cause(got: np.ndarray, golden: Golden) -> str:
    want, row_numbers = golden["positions"], np.arange(len(got))[:, None]
    if np.array_equal(got[:, [0, 2, 1]], want):
        return "x and y swapped: the axes are (t, y, x)"
    if (got == row_numbers).all():
        return "the picture has one position a row, where M-RoPE gives it a grid"
    by_row_count = np.repeat(row_numbers, 3, axis=1)
    for start, stop in span_bounds(golden["tokens"], golden["spans"]):
        by_row_count[start:stop] = want[start:stop] - want[start] + start
    if np.array_equal(got, by_row_count):
        return "position advanced by the row count; it advances by max(columns, rows)"
    return ""


def width_cause(got: np.ndarray, golden: Golden) -> str:
    want, width = golden["rows"].shape[1], int(golden["width"])
    if got.ndim == 2 and len(got) == golden["spans"][:, 0].sum():
        slices, rest = divmod(got.shape[1], width)
        if 0 < slices < want // width and not rest:
            return f"{NO_DEEPSTACK}: a row is {want // width} slices of {width}, not {slices}"
    return ""


def rows_cause(rows: np.ndarray, golden: Golden, limit: float) -> str:
    """`rows` are all of the case's, in the right shape."""
    want = golden["rows"].astype(np.float64)
    got = rows[golden["row_index"]] if "row_index" in golden else rows

    def alike(left: np.ndarray, right: np.ndarray) -> bool:
        return bool(row_errors(left, right).max() <= limit)

    if alike(got, want):
        return ""
    if cause := _zero_slices(got, want, int(golden["width"]), limit):
        return cause
    factor = (got * want).sum() / (want * want).sum()
    if factor and row_errors(got / factor, want).max() <= min(limit, RESIDUE * abs(factor - 1)):
        return f"constant scale: the rows are {factor:.4g} times llama.cpp's"
    if not golden.has_all_rows:
        return ""
    if "decoy_bgr_rows" in golden:
        decoy = golden["decoy_bgr_rows"]
        if alike(got[: len(decoy)], decoy) and not alike(want[: len(decoy)], decoy):
            return SWAPPED_CHANNELS
    by_column = [
        cells.swapaxes(0, 1).reshape(-1, want.shape[1]) for cells in split_by_view(golden, want)
    ]
    if alike(got, np.concatenate(by_column)):
        return "transposed grid: the rows run down the columns instead of across"
    nearest = ((want * want).sum(axis=1) - 2 * got @ want.T).argmin(axis=1)
    if len(set(nearest.tolist())) == len(want) and alike(got, want[nearest]):
        moved = int(np.flatnonzero(nearest != np.arange(len(want)))[0])
        return f"permuted rows: all are right, but row {moved} holds row {nearest[moved]}"
    return ""


def _zero_slices(got: np.ndarray, want: np.ndarray, width: int, limit: float) -> str:
    if want.shape[1] <= width:
        return ""
    ours, theirs = (rows.reshape(len(rows), -1, width) for rows in (got, want))
    wrong = np.flatnonzero(row_errors(ours, theirs).max(axis=0) > 2 * limit).tolist()
    if wrong and 0 not in wrong and not ours[:, wrong].any():
        return f"{NO_DEEPSTACK}: slices {wrong} are zero"
    return ""


def logits_cause(got: np.ndarray, want: np.ndarray, limit: float) -> str:
    """For any stage that compares logits."""
    got, want = (logits - logits.mean(axis=-1, keepdims=True) for logits in (got, want))
    factor = (got * want).sum() / (want * want).sum()
    residue = min(limit, RESIDUE * logit_errors(got, want).max())
    if factor and logit_errors(got / factor, want).max() <= residue:
        return f"constant scale: the logits are {factor:.4g} times llama.cpp's"
    return ""


def decoy_cause(got: np.ndarray, golden: Golden) -> str:
    error = logit_errors(got, golden["logits"]).max()
    for name, cause in DECOYS.items():
        if name in golden and logit_errors(got, golden[name]).max() <= RESIDUE * error:
            return cause
    return ""


def layer_cause(got: np.ndarray, golden: Golden, layer: int, limit: float) -> str:
    """`got` is the sample of the first decoder layer that diverges."""
    index, want = golden["decoder_rows"], golden["decoder_layers"][layer]
    bounds = span_bounds(golden["tokens"], golden["spans"])
    errors = row_errors(got, want)
    if not bounds or np.isnan(errors).any():
        return ""
    start, stop = bounds[0]
    noise = min(limit, RESIDUE * errors.max())
    # Text, and a span's last row, see the same keys whatever the mask inside the span.
    masked = np.any([(index >= a) & (index < b - 1) for a, b in bounds], axis=0)
    if errors[~masked].max() <= noise and (errors[masked] > limit).all():
        return f"{WRONG_MASK} in layer {layer}: of the picture's rows, only the last is right"
    width = int(golden["width"])
    if golden.has_all_rows and golden["rows"].shape[1] > width * (layer + 1):
        inside = (index >= start) & (index < stop)
        added = golden["rows"][index[inside] - start, width * (layer + 1) : width * (layer + 2)]
        if row_errors(got[inside] + samples.layer_columns(added), want[inside]).max() <= noise:
            return f"{NO_DEEPSTACK}: slice {layer + 1} must be added to the output of layer {layer}"
    return ""
