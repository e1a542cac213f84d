"""Causes of a failure.

A cause is named only if it is proved: undoing it gives llama.cpp's result, or doing it gives the
backend's. Otherwise the answer is "", as a wrong hint costs more than none. A pattern in the
errors proves nothing, so it is only described.
"""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image

from vischat_conformance import samples
from vischat_conformance.backend import MEDIA_MARKER, VIEW_TOKEN
from vischat_conformance.golden import Golden, span_bounds
from vischat_conformance.pictures import open_rgb, read_pixels
from vischat_conformance.places import split_by_view
from vischat_conformance.tolerances import logit_errors, pixels_agree, row_errors

SWAPPED_CHANNELS = "swapped channels: red and blue have changed places"
NO_DEEPSTACK = "missing deepstack slice"
DECOYS = {
    "decoy_span_mask": "wrong span mask: causal for bidirectional, or the reverse",
    "decoy_no_deepstack": f"{NO_DEEPSTACK}: only the first slice of each row was used",
    "decoy_rows_scaled": "constant scale: the picture's rows were multiplied by sqrt(width)",
}
# A likeness counts when what it leaves unexplained is at most this share of the error.
RESIDUE = 0.1
BLUR = 9  # pixels; wider than the reach of a resize filter
_VIEW = b"\xff"  # is in no UTF-8 text


def tokens_cause(got: list[int], want: list[int], golden: Golden, first_turn: bool) -> str:
    spellings = golden.spellings()
    if not spellings or not all(VIEW_TOKEN <= token < len(spellings) for token in got):
        return ""
    ours, theirs = (_spell(tokens, spellings) for tokens in (got, want))
    if ours == theirs:
        return "the same text is cut into other tokens: the pre-tokenizer, merges or special tokens"
    # A BOS is a special token that stands before the prompt's own text.
    opening = golden.text.partition(MEDIA_MARKER)[0].encode() if first_turn else b""
    if got[1:] == want and re.fullmatch(rb"<.+>", spellings[got[0]]):
        return "double BOS" if got[0] == want[0] else "a BOS where llama.cpp adds none"
    if got == want[1:] and opening and ours.startswith(opening) and not theirs.startswith(opening):
        return "the first token, the BOS, is missing"
    if not first_turn or got.count(VIEW_TOKEN) != want.count(VIEW_TOKEN):
        return ""
    changes = [c for c in SequenceMatcher(None, got, want, False).get_opcodes() if c[0] != "equal"]
    touch_a_view = all(VIEW_TOKEN in want[max(a - 1, 0) : b + 1] for *_, a, b in changes)
    around_views = [re.escape(text.encode()) for text in golden.text.split(MEDIA_MARKER)]
    if touch_a_view and re.search((b".*" + _VIEW + b".*").join(around_views), ours, re.DOTALL):
        return "wrong markers: the prompt's own text is whole, but not what is put around a view"
    return ""


def _spell(tokens: list[int], spellings: Sequence[bytes]) -> bytes:
    return b"".join(_VIEW if token == VIEW_TOKEN else spellings[token] for token in tokens)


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
    want = golden["pixels"][view]
    likenesses = {
        SWAPPED_CHANNELS: pixels[..., ::-1],
        "the picture is upside down": pixels[::-1],
        "the picture is mirrored": pixels[:, ::-1],
        "the picture is turned by 180 degrees": pixels[::-1, ::-1],
        "the picture is a negative": 255 - pixels,
    }
    for cause, changed in likenesses.items():
        if pixels_agree(samples.pixel_lattice(changed), want):
            return cause
    if len(golden.picture_files) != len(golden["spans"]):
        return ""  # tiles are not simply the picture resized
    ways = _resizings(golden.picture_files[view], pixels.shape[1::-1])
    ours, theirs = (
        [way for way, lattice in ways.items() if pixels_agree(lattice, target)]
        for target in (samples.pixel_lattice(pixels), want)
    )
    if not ours or not theirs:
        return ""
    (our_fit, our_filter), (their_fit, their_filter) = ours[0], theirs[0]
    if not {fit for fit, _ in ours} & {fit for fit, _ in theirs}:
        return f"{our_fit} for {their_fit}"
    if not set(ours) & set(theirs):
        return f"wrong resize filter: {our_filter} for {their_filter}"
    return ""


def _resizings(file: Path, size: tuple[int, ...]) -> dict[tuple[str, str], np.ndarray]:
    """The lattice that each usual way of resizing gives, by its fit and its filter."""
    picture = open_rgb(file)
    width, height = size
    scale = min(width / picture.width, height / picture.height)
    inner = np.minimum(np.ceil(np.multiply(picture.size, scale) - 1e-4), size).astype(int).tolist()
    fits, ways = {"stretching": (width, height), "padding": inner}, {}
    for (fit, (across, down)), method in product(fits.items(), Image.Resampling):
        resized = picture.resize((across, picture.height), method).resize((across, down), method)
        canvas = Image.new("RGB", (width, height))
        canvas.paste(resized, ((width - across) // 2, (height - down) // 2))
        ways[fit, method.name.lower()] = samples.pixel_lattice(np.asarray(canvas).astype(np.int64))
    return ways


def pixels_pattern(pixels: np.ndarray, golden: Golden, view: int) -> str:
    if not golden.view_files:
        return ""
    difference = pixels - read_pixels(golden.view_files[view])
    if np.abs(_blurred(difference)).mean() <= 2 * RESIDUE * np.abs(difference).mean():
        return "; the picture is in place, and only fine detail differs"
    return ""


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


def layer_pattern(errors: np.ndarray, golden: Golden, limit: float) -> str:
    """`errors` are those of the sampled rows, in the first decoder layer that diverges."""
    index, bounds = golden["decoder_rows"], span_bounds(golden["tokens"], golden["spans"])
    if not bounds or np.isnan(errors).any():
        return ""
    # Text, and a span's last row, see the same keys whatever the mask inside the span.
    masked = np.any([(index >= a) & (index < b - 1) for a, b in bounds], axis=0)
    is_rest_right = errors[~masked].max() <= min(limit, RESIDUE * errors.max())
    if is_rest_right and (errors[masked] > limit).all():
        return "; the wrong rows are just those that a span mask can change"
    return ""


def layer_cause(got: np.ndarray, golden: Golden, layer: int, limit: float) -> str:
    """`got` is the sample of the first decoder layer that diverges."""
    index, want = golden["decoder_rows"], golden["decoder_layers"][layer]
    bounds, width = span_bounds(golden["tokens"], golden["spans"]), int(golden["width"])
    if not bounds or not golden.has_all_rows or golden["rows"].shape[1] <= width * (layer + 1):
        return ""
    start, stop = bounds[0]
    inside = (index >= start) & (index < stop)
    added = golden["rows"][index[inside] - start, width * (layer + 1) : width * (layer + 2)]
    noise = min(limit, RESIDUE * row_errors(got[inside], want[inside]).max())
    if row_errors(got[inside] + samples.layer_columns(added), want[inside]).max() <= noise:
        return f"{NO_DEEPSTACK}: slice {layer + 1} must be added to the output of layer {layer}"
    return ""
