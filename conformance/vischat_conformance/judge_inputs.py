"""The stages that need no model: tokens, resized pixels and positions."""

from collections.abc import Iterable, Sequence
from itertools import groupby

import numpy as np

from vischat_conformance import diagnosis, samples
from vischat_conformance.backend import VIEW_TOKEN
from vischat_conformance.golden import Golden
from vischat_conformance.outcome import Check, ErrorMap, Stage, failure
from vischat_conformance.pictures import read_size
from vischat_conformance.results import Results
from vischat_conformance.tolerances import FEATURES, PIXEL_LEVELS, pixels_agree


def tokens(results: Results, golden: Golden, name: str = "tokens") -> Check:
    size = results.get(name, integer=True).size
    got, want = results.shaped(name, (size,), integer=True).tolist(), golden[name].tolist()
    if got == want:
        return Check(Stage.TOKENS)
    pairs = enumerate(zip(got, want, strict=False))
    at = next((n for n, (a, b) in pairs if a != b), min(len(got), len(want)))
    spellings = golden.spellings()
    shown = [_show_tokens(ids[at : at + 6], spellings) for ids in (got, want)]
    ours, theirs = got.count(VIEW_TOKEN), want.count(VIEW_TOKEN)
    counts = f"; {_wrong_view_count(ours, theirs, results, golden)}" if ours != theirs else ""
    return failure(
        Stage.TOKENS,
        f"{name} differ from index {at}: {shown[0]}, not {shown[1]} "
        f"({len(got)} in all, against {len(want)})" + counts,
        cause=diagnosis.tokens_cause(got, want, golden, first_turn=name == "tokens"),
    )


def _show_tokens(ids: list[int], spellings: Sequence[bytes]) -> str:
    def spelled(token: int) -> str:
        if token == VIEW_TOKEN:
            return "<view>"
        known = 0 <= token < len(spellings)
        return repr(spellings[token].decode(errors="backslashreplace")) if known else "?"

    return f"{ids} = {' '.join(map(spelled, ids))}" if ids and spellings else str(ids)


def _wrong_view_count(got: int, want: int, results: Results, golden: Golden) -> str:
    def summary(views: Iterable[tuple[Sequence[int], Sequence[int]]]) -> str:
        described = (
            (f"{size[0]}x{size[1]} pixels, " if size else "")
            + f"{count} rows"
            + (f" on a grid of {x}x{y}" if x else "")
            for size, (count, x, y) in views
        )
        runs = (f"{len(list(run))} of {text}" for text, run in groupby(described))
        return ", then ".join(runs) or "none"

    message = f"{got} views instead of {want}"
    if "view_sizes" not in golden:
        return message
    pictures = ", ".join("{}x{}".format(*read_size(file)) for file in golden.picture_files)
    theirs = summary(zip(golden["view_sizes"].tolist(), golden["spans"].tolist(), strict=True))
    message += f". For pictures of {pictures}" if pictures else ". In all"
    message += f", llama.cpp has {theirs}"
    spans = results.arrays.get("spans", np.zeros(0))
    if spans.shape[1:] == (3,):
        sizes = (np.shape(results.arrays.get(f"pixels_{n}", ()))[1::-1] for n in range(len(spans)))
        message += f"; the backend has {summary(zip(sizes, spans.tolist(), strict=True))}"
    return message


def positions(results: Results, golden: Golden) -> Check:
    want = golden["positions"]
    got = results.shaped("positions", want.shape, integer=True)
    if np.array_equal(got, want):
        return Check(Stage.POSITIONS)
    row = int(np.flatnonzero((got != want).any(axis=1))[0])
    return failure(
        Stage.POSITIONS,
        f"prompt row {row} has position (t, y, x) = {got[row].tolist()}, not {want[row].tolist()}",
        cause=diagnosis.positions_cause(got, golden),
    )


def geometry(results: Results, golden: Golden) -> Check:
    # A clip's frames are given at size, so there is no resizing to judge.
    resized = range(0 if "is_video" in golden or golden.is_sound else len(golden["spans"]))
    pixel_faults = filter(None, (_pixels(results, golden, view) for view in resized))
    return _spans(results, golden) or next(pixel_faults, Check(Stage.GEOMETRY))


def front_end(results: Results, golden: Golden) -> Check:
    index, want = golden["feature_index"], golden["features"]
    got = results.shaped("features", (int(index[-1]) + 1, want.shape[1]))[index]
    errors = np.abs(got - want) / want.std()
    if errors.max() <= FEATURES:
        return Check(Stage.FRONT_END, error=float(errors.max()), limit=FEATURES)
    row, column = np.unravel_index(errors.argmax(), errors.shape)
    only_quiet = (want[errors > FEATURES] < want.min() + want.std()).all()
    return failure(
        Stage.FRONT_END,
        f"frame {index[row]}, bin {column} is {got[row, column]:.4g}, not {want[row, column]:.4g}; "
        f"{(errors > FEATURES).mean():.0%} of the sampled values are off"
        + ", all of them near the log's floor"
        * bool(only_quiet),
        error=float(errors.max()),
        limit=FEATURES,
    )


def view_pixels(results: Results, golden: Golden, view: int) -> np.ndarray:
    width, height = golden["view_sizes"][view].tolist()
    return results.shaped(f"pixels_{view}", (height, width, 3), integer=True)


def _spans(results: Results, golden: Golden) -> Check | None:
    size = results.get("spans", integer=True).size
    got, want = results.shaped("spans", (size // 3, 3), integer=True), golden["spans"]
    if np.array_equal(got, want):
        return None
    if len(got) != len(want):
        return failure(Stage.GEOMETRY, _wrong_view_count(len(got), len(want), results, golden))
    view = int(np.flatnonzero((got != want).any(axis=1))[0])
    return failure(
        Stage.GEOMETRY,
        f"view {view} has (rows, grid x, grid y) = {got[view].tolist()}, not {want[view].tolist()}",
        cause=""
        if golden.is_sound
        else diagnosis.span_cause(got[view], results.arrays.get(f"pixels_{view}"), golden, view),
    )


def _pixels(results: Results, golden: Golden, view: int) -> Check | None:
    pixels = view_pixels(results, golden, view)
    got, want = samples.pixel_lattice(pixels), golden["pixels"][view].astype(np.int64)
    if pixels_agree(got, want):
        return None
    errors = np.abs(got - want).max(axis=-1)
    y, x = np.unravel_index(errors.argmax(), errors.shape)
    ys, xs = (samples.lattice_lines(side) for side in pixels.shape[:2])
    return failure(
        Stage.GEOMETRY,
        f"pixel ({xs[x]}, {ys[y]}) of view {view} is {got[y, x].tolist()}, not "
        f"{want[y, x].tolist()}; {(errors > PIXEL_LEVELS).mean():.0%} of the sampled pixels "
        f"are more than {PIXEL_LEVELS} levels off{diagnosis.pixels_pattern(pixels, golden, view)}",
        error=float(errors.max() / 255),
        limit=PIXEL_LEVELS / 255,
        cause=diagnosis.pixels_cause(pixels, golden, view),
        maps=(ErrorMap(f"view {view}", pixels, errors / 255),),
    )
