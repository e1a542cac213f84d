"""Runs one case through llama.cpp and keeps what a golden holds."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from vischat_conformance import samples
from vischat_conformance.backend import MEDIA_MARKER, VIEW_TOKEN, View
from vischat_conformance.cases import Case, Turn
from vischat_conformance.driver import Arrays, LayerRecorder, encode_all, ignore_layers, split_turns
from vischat_conformance.golden import Golden, span_bounds
from vischat_conformance.pictures import open_medium, open_rgb

if TYPE_CHECKING:
    from vischat_conformance.adapters.llama_cpp import LlamaPair

VIEW_PREFIX = "pixels_"  # of the whole views, which are stored as pictures and not as arrays
SAMPLED_ROWS = 40
SAMPLED_FRAMES = 48
SAMPLED_LOGITS = 1024
SAMPLED_STEP_LOGITS = 24
MOST_ROW_VALUES = 40_000  # a long case with more than this keeps samples of its rows
DECOY_ROWS = 2


def record(
    pair: "LlamaPair", case: Case, pictures: Path, steps: int, markers: Sequence[str] = ()
) -> Arrays:
    """`markers` go before and after each picture, in place of llama.cpp's own."""
    views, encoded = encode_all(pair, [open_medium(pictures / name) for name in case.pictures])
    turns = [_tokenize(pair, turn, pictures, turn is case.turns[0], markers) for turn in case.turns]
    parts, *later = split_turns(turns, views)
    golden = {
        "tokens": np.array(turns[0], np.int32),
        "spans": encoded["spans"],
        "positions": pair.positions(parts),
        **_view_samples(views, encoded),
    }
    if case.has_video:
        golden["is_video"] = np.array(True)
    else:
        golden |= {name: view for name, view in encoded.items() if name.startswith(VIEW_PREFIX)}

    decoder = LayerRecorder()
    session = pair.start(decoder.trace)
    logits = [session.feed(parts)]
    bounds = span_bounds(golden["tokens"], golden["spans"])
    golden["decoder_rows"] = index = samples.decoder_rows(len(golden["positions"]), bounds)
    layers = decoder.named("decoder_layer").values()
    golden["decoder_layers"] = np.stack([samples.decoder_sample(rows, index) for rows in layers])

    golden["width"] = np.array(pair.width, np.int32)
    golden["vocabulary"] = np.array(len(logits[0]), np.int32)

    fed = pair.tokenize(case.reply, [], False) if case.reply else []
    for step in range(len(fed) or steps):
        if not case.reply:
            fed.append(int(logits[-1].argmax()))
        logits.append(session.feed([[fed[step]]]))
    golden["logits"], golden["step_logits"] = logits[0], np.stack(logits[1:])
    golden["step_tokens"] = np.array(fed, np.int32)
    if later:
        golden["second_tokens"] = np.concatenate(turns[1:], dtype=np.int32)
        golden["second_logits"] = [session.feed(parts) for parts in later][-1]
    if len(later) > 1:
        golden["turn_starts"] = np.cumsum([len(tokens) for tokens in turns[1:-1]], dtype=np.int32)
    return golden


def _tokenize(
    pair: "LlamaPair", turn: Turn, pictures: Path, first: bool, markers: Sequence[str]
) -> list[int]:
    if not markers:
        media = [open_medium(pictures / name) for name in turn.pictures]
        return pair.tokenize(turn.text, media, first)
    opening, *rest = turn.text.replace(MEDIA_MARKER, MEDIA_MARKER.join(markers)).split(MEDIA_MARKER)
    tokens = pair.tokenize(opening, [], first)
    for text in rest:
        tokens += [VIEW_TOKEN, *pair.tokenize(text, [], False)]
    return tokens


def _view_samples(views: list[View], encoded: Arrays) -> Arrays:
    if not views:
        return {}
    arrays = {"rows": encoded["rows"]}
    if "features" in encoded:
        index = samples.spread(len(encoded["features"]), SAMPLED_FRAMES)
        arrays |= {"feature_index": index, "features": encoded["features"][index]}
    else:
        pixels = [encoded[f"{VIEW_PREFIX}{number}"] for number in range(len(views))]
        arrays["view_sizes"] = np.array([view.shape[1::-1] for view in pixels], np.int32)
        arrays["pixels"] = np.stack([samples.pixel_lattice(view) for view in pixels])
    layers = [rows for name, rows in encoded.items() if name.startswith("tower_layer")]
    if layers:
        arrays["tower_layers"] = np.stack([samples.tower_sample(rows) for rows in layers])
    return arrays


def record_decoys(pair: "LlamaPair", golden: Arrays, picture: Path, scratch: Path) -> Arrays:
    """What llama.cpp gives when it is made to commit a well-known fault, to recognise it by."""
    parts, width = Golden(golden).parts(), pair.width

    def logits(factors: np.ndarray | float) -> np.ndarray:
        changed = [replace(p, rows=p.rows * factors) if isinstance(p, View) else p for p in parts]
        return pair.start(ignore_layers).feed(changed)

    decoys = {"decoy_rows_scaled": logits(math.sqrt(width))}
    if golden["rows"].shape[1] > width:
        decoys["decoy_no_deepstack"] = logits(np.arange(golden["rows"].shape[1]) < width)
    pair.flip_span_mask = True
    decoys["decoy_span_mask"] = logits(1.0)
    pair.flip_span_mask = False

    Image.merge("RGB", open_rgb(picture).split()[::-1]).save(scratch / "bgr.png")
    decoys["decoy_bgr_rows"] = pair.encode(scratch / "bgr.png", ignore_layers)[0].rows[:DECOY_ROWS]
    return decoys


def keep_samples(golden: Arrays) -> Arrays:
    """Cut a real model's golden down. The stages that feed its pixels or rows are then left out."""
    kept = {name: array for name, array in golden.items() if not name.startswith(VIEW_PREFIX)}
    if "rows" in golden:
        kept |= _row_samples(golden["rows"], SAMPLED_ROWS)
    evenly = samples.spread(len(golden["logits"]), SAMPLED_LOGITS)
    kept["logit_index"] = np.union1d(evenly, golden["step_tokens"])
    for name in ("logits", "step_logits", "second_logits"):
        if name in golden:
            kept[name] = golden[name][..., kept["logit_index"]]
    return kept


def shorten(golden: Arrays) -> Arrays:
    """Cut a long case down, yet keep something of every step and every row."""
    index = samples.spread(len(golden["logits"]), SAMPLED_STEP_LOGITS)
    kept = golden | {"step_logit_index": index, "step_logits": golden["step_logits"][:, index]}
    kept["step_logit_stds"] = golden["step_logits"].std(axis=1, keepdims=True)
    rows = golden.get("rows")
    if rows is not None and rows.size > MOST_ROW_VALUES:
        kept |= _row_samples(rows, min(SAMPLED_ROWS, MOST_ROW_VALUES // 4 // rows.shape[1]))
        kept["row_sketches"] = samples.row_sketches(rows).astype(np.float16)
    return kept


def _row_samples(rows: np.ndarray, count: int) -> Arrays:
    index = samples.spread(len(rows), count)
    return {"row_index": index, "rows": rows[index]}
