"""Takes a Python adapter through one case."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from vischat_conformance.backend import VIEW_TOKEN, Batch, Medium, Pair, Part, Trace, View, to_parts
from vischat_conformance.cases import Case
from vischat_conformance.errors import BadResult
from vischat_conformance.golden import Golden
from vischat_conformance.outcome import Stage
from vischat_conformance.pictures import read_pixels
from vischat_conformance.results import Results
from vischat_conformance.samples import layer_columns

Arrays = dict[str, np.ndarray]
_SESSION_STAGES = {Stage.END_TO_END, Stage.STEPS, Stage.SECOND_TURN}
_SESSION_RESULTS = ("logits", "step_logits", "second_logits")


class LayerRecorder:
    """Keeps the sampled channels of what each layer gives, in order."""

    def __init__(self, is_on: bool = True) -> None:
        self.trace: Trace = self._keep if is_on else ignore_layers
        self._chunks: dict[int, list[np.ndarray]] = defaultdict(list)

    def _keep(self, layer: int, rows: ArrayLike) -> None:
        self._chunks[int(layer)].append(layer_columns(np.asarray(rows)))

    def named(self, prefix: str) -> Arrays:
        return {f"{prefix}_{n}": np.concatenate(rows) for n, rows in sorted(self._chunks.items())}


def ignore_layers(layer: int, rows: ArrayLike) -> None:
    """The trace function of a run that wants no layers. An adapter need not call it."""


def encode_all(
    pair: Pair, media: Sequence[Medium], traced: bool = True
) -> tuple[list[View], Arrays]:
    """The views of all the pictures and clips, and the results that follow from them."""
    tower = LayerRecorder(traced)
    views = [view for medium in media for view in _checked_views(pair.encode(medium, tower.trace))]
    spans = np.array([(len(view.rows), *view.grid) for view in views], np.int32).reshape(-1, 3)
    arrays = {"spans": spans, **tower.named("tower_layer")}
    if views:
        arrays["rows"] = _joined_rows(views)
    for number, view in enumerate(views):
        if view.pixels is not None:
            arrays[f"pixels_{number}"] = np.asarray(view.pixels)
    features = (getattr(view, "features", None) for view in views)
    if heard := [one for one in features if one is not None]:
        arrays["features"] = np.concatenate(heard)
    return views, arrays


def _checked_views(views: Any) -> list[View]:
    if not isinstance(views, Iterable):
        raise BadResult(f"encode returned a {type(views).__name__}, not a list of Views")
    return [_checked_view(view) for view in views]


def _checked_view(view: Any) -> View:
    if not all(hasattr(view, name) for name in ("rows", "grid", "pixels")):
        raise BadResult(f"a view is a {type(view).__name__}, not a View(rows, grid, pixels)")
    rows, grid = np.shape(view.rows), np.asarray(view.grid)
    if len(rows) != 2 or not all(rows):
        raise BadResult(f"View.rows has shape {rows}, not [count, width]")
    if grid.shape != (2,) or grid.dtype.kind not in "iu":
        given = f"has shape {grid.shape}" if grid.size > 4 else f"is {view.grid!r}"
        raise BadResult(f"View.grid {given}, not two integers: (x, y), or (0, 0) without M-RoPE")
    if view.pixels is not None and np.shape(view.pixels)[2:] != (3,):
        raise BadResult(f"View.pixels has shape {np.shape(view.pixels)}, not [height, width, 3]")
    return view


def split_turns(turns: Sequence[Sequence[int]], views: Sequence[View]) -> list[list[Part]]:
    """Each turn's parts. The turns take the views in order, and the last takes all that remain."""
    stops = np.cumsum([list(tokens).count(VIEW_TOKEN) for tokens in turns]).tolist()
    bounds = zip([0, *stops], [*stops[:-1], len(views)], strict=False)
    return [to_parts(tokens, views[a:b]) for tokens, (a, b) in zip(turns, bounds, strict=True)]


def drive(
    pair: Pair,
    case: Case,
    golden: Golden,
    media: Mapping[str, Medium],
    stages: Collection[Stage] = tuple(Stage),
    *,
    traced: bool = True,
    tracebacks: bool = False,
) -> Results:
    """Make the calls that `stages` need.

    Each part of the backend is given llama.cpp's input (pixels, rows or tokens) where the golden
    has it, so that each stage fails on its own.
    """
    results, wanted = Results(tracebacks=tracebacks), set(stages)
    arrays = results.arrays
    views: list[View] | None = None
    if wanted & {Stage.GEOMETRY, Stage.FRONT_END, Stage.TOWER, Stage.ROWS, *_SESSION_STAGES}:
        with results.attempt("spans", "features", "rows", *_SESSION_RESULTS):
            views, encoded = encode_all(pair, [media[name] for name in case.pictures], traced)
            arrays |= encoded
    if golden.view_files and wanted & {Stage.TOWER, *_SESSION_STAGES}:
        with results.attempt("golden_pixels_rows"):
            views = _encode_golden_pixels(pair, golden, views, arrays, traced) or views

    if Stage.TOKENS in wanted:
        with results.attempt("tokens"):
            arrays["tokens"] = _tokenize(pair, case, media, 0)
    if Stage.SECOND_TURN in wanted and len(case.turns) > 1:
        with results.attempt("second_tokens"):
            later = [_tokenize(pair, case, media, turn) for turn in range(1, len(case.turns))]
            arrays["second_tokens"] = np.concatenate(later)
    if Stage.POSITIONS in wanted:
        with results.attempt("positions"):
            arrays["positions"] = np.array(pair.positions(golden.parts()))

    if Stage.DECODER in wanted and golden.has_all_rows:
        with results.attempt("golden_rows_logits"):
            decoder = LayerRecorder(traced)
            session = pair.start(decoder.trace)
            arrays["golden_rows_logits"] = np.array(session.feed(golden.parts()))
            arrays |= decoder.named("decoder_layer")
    if views is not None and wanted & _SESSION_STAGES:
        with results.attempt(*_SESSION_RESULTS):
            # With all the golden rows, it is the decoder stage that names a layer.
            decoder = LayerRecorder(traced and not golden.has_all_rows)
            _converse(pair, golden, views, wanted, arrays, decoder)
    # One short case of each family is enough for these, which take several prefills.
    if views is not None and Stage.STEPS in wanted and len(case.turns) > 1 and not case.reply:
        with results.attempt("grouped_logits"):
            arrays["grouped_logits"] = _feed_in_groups(pair, golden, views)
        if hasattr(pair, "start_batch"):
            with results.attempt("batch_logits"):
                arrays["batch_logits"] = _feed_in_a_batch(pair.start_batch, golden, views)
    return results


def _joined_rows(views: Sequence[View]) -> np.ndarray:
    if len(widths := {np.shape(view.rows)[1] for view in views}) > 1:
        raise BadResult(f"the views' rows differ in width: {sorted(widths)}")
    return np.concatenate([np.asarray(view.rows) for view in views])


def _tokenize(pair: Pair, case: Case, media: Mapping[str, Medium], number: int) -> np.ndarray:
    turn = case.turns[number]
    return np.array(pair.tokenize(turn.text, [media[name] for name in turn.pictures], number == 0))


def _encode_golden_pixels(
    pair: Pair, golden: Golden, own: list[View] | None, arrays: Arrays, traced: bool
) -> list[View] | None:
    """The tower's views of llama.cpp's pixels, or None if the adapter cannot be given them."""
    views = own
    if not own or not golden.has_pixels([view.pixels for view in own]):
        tower, views = LayerRecorder(traced), []
        for file in golden.view_files:
            if (view := _encode_view(pair, file, tower.trace)) is None:
                return None
            views.append(view)
        arrays |= tower.named("tower_layer")
    arrays["golden_pixels_rows"] = _joined_rows(views or ())
    return views


def _encode_view(pair: Any, file: Path, trace: Trace) -> View | None:
    pixels = read_pixels(file)
    if hasattr(pair, "encode_pixels"):
        return _checked_view(pair.encode_pixels(pixels, trace))
    # A picture that is already at size passes unchanged through any resizer that does not tile.
    views = pair.encode(file, trace)
    return views[0] if len(views) == 1 and np.array_equal(views[0].pixels, pixels) else None


def _converse(
    pair: Pair,
    golden: Golden,
    views: list[View],
    stages: set[Stage],
    arrays: Arrays,
    decoder: LayerRecorder,
) -> None:
    """The prompt, the further tokens one at a time, then each later turn, in one session."""
    first, *later = split_turns(golden.turn_tokens(), views)
    session = pair.start(decoder.trace)
    arrays["logits"] = np.array(session.feed(first))
    arrays |= decoder.named("decoder_layer")
    if stages & {Stage.STEPS, Stage.SECOND_TURN}:
        steps = [np.array(session.feed([[token]])) for token in golden["step_tokens"].tolist()]
        arrays["step_logits"] = np.stack(steps)
    if later and Stage.SECOND_TURN in stages:
        arrays["second_logits"] = [np.array(session.feed(parts)) for parts in later][-1]


def _feed_in_groups(pair: Pair, golden: Golden, views: list[View]) -> np.ndarray:
    """Runtimes often have a path of their own for a few rows, between one and a prompt."""
    *prompt, last = golden["tokens"].tolist()
    session = pair.start(ignore_layers)
    session.feed(to_parts(prompt, views[: prompt.count(VIEW_TOKEN)]))
    groups = np.split([last, *golden["step_tokens"]], golden.group_ends() + 2)[:-1]
    return np.stack([np.array(session.feed([group.tolist()])) for group in groups])


def _feed_in_a_batch(
    start_batch: Callable[[int], Batch], golden: Golden, views: list[View]
) -> np.ndarray:
    """The prompt twice, some tokens apart, between a shorter and a longer text of other tokens."""
    prompt, steps = golden["tokens"].tolist(), golden["step_tokens"].tolist()
    own, order = views[: prompt.count(VIEW_TOKEN)], golden.batch_steps()
    text = [token for token in reversed(prompt) if token != VIEW_TOKEN]
    longer = np.resize(text, len(golden["positions"]) + len(steps) + 3).tolist()
    batch = start_batch(4)
    judged = (to_parts(prompt + steps[:first], own) for first in order[0])
    batch.feed([[text[:3]], *judged, [longer]])
    passes = [(text[0], steps[a], steps[b], text[-1]) for a, b in order]
    return np.stack([np.array(batch.feed([[[t]] for t in tokens]))[1:3] for tokens in passes])
