"""Faults that do nothing until a size, a count or a position passes some threshold.

Most alter the segments that the decoder is given, or the adapter, and so outlast changes to the
engine's insides.
"""

from dataclasses import replace
from itertools import pairwise

import mlx.core as mx
import numpy as np
from PIL import Image

from mlx_vischat.media.image.geometry import stretch
from support.faults.fault import Fault
from support.patching import around, built, in_adapter, result, setting, sliding_window
from vischat_conformance import View
from vischat_conformance.pairs.catalogue import FAMILIES

ALL = tuple(spec.name for spec in FAMILIES)
GEMMA = tuple(name for name in ALL if name.startswith("gemma"))
QWEN = tuple(name for name in ALL if name.startswith("qwen"))
BIDIRECTIONAL = ("gemma3", "gemma4moe", "gemma4uv")
RECURRENT = ("qwen35", "qwen35moe")
EXPERTS = tuple(spec.name for spec in FAMILIES if spec.decoder.experts)
MASK = ("wrong span mask",)
DYNAMIC_SIZE = tuple(name for name in ALL if name not in ("gemma3", "smolvlm", "llava"))
OVER_1024_ROWS = tuple(name for name in DYNAMIC_SIZE if name != "ministral3")


def segments(change):
    return around(
        "decoder.model.Decoder.__call__",
        lambda run, decoder, given, *rest, **options: run(
            decoder, [change(segment) for segment in given], *rest, **options
        ),
    )


def positions(change):
    return segments(lambda s: replace(s, positions=change(s.positions).astype(s.positions.dtype)))


def frozen_after(tokens):
    def freeze(segment):
        if len(segment) > 1:
            return segment
        decoded = vars(segment.cache).setdefault("decoded_positions", [])
        decoded.append(segment.positions)
        return replace(segment, positions=decoded[: tokens + 1][-1])

    return segments(freeze)


def spans_cut(cuts):
    """`cuts(span, first)` gives the places in a segment whose first row is `first`."""

    def cut(segment):
        pieces = []
        for span in segment.spans:
            inner = [at for at in cuts(span, segment.cache.length) if span.start < at < span.stop]
            bounds = pairwise([span.start, *inner, span.stop])
            pieces += [replace(span, start=start, stop=stop) for start, stop in bounds]
        return replace(segment, spans=tuple(pieces))

    return segments(cut)


def on_growth(rows):
    """Zero the values of `rows(column)` when a cache moves to larger buffers during a reply."""

    def make_room(original, states, lengths, count):
        before = states[0].slot
        (slot,) = original(states, lengths, count)
        if count == 1 and before is not None and slot.values is not before.values:
            slot.values[0, :, rows(lengths[0] - slot.origin)] = 0
        return [slot]

    return around("decoder.state.KeyValues.make_room", make_room, static=True)


def _state_lost_at(row):
    def read(original, states, lengths):
        value = original(states, lengths)
        if lengths[0] < row or vars(states[0]).get("was_lost"):
            return value
        states[0].was_lost = True
        return tuple(0 * part for part in value)

    return around("decoder.state.Recurrence.read", read, static=True)


def _newest_4096_keys(calls):
    return [(start, stop, replace(rule, window=rule.window or 4096)) for start, stop, rule in calls]


def _grid_in_int8(axes):
    return axes[0] + np.minimum(axes - axes[0], 127)


def _experts_full_at_128(original, experts, x, router_input):
    served = (np.arange(len(x)) < 128).astype(np.float32)[:, None]
    return original(experts, x, router_input) * experts.kernels.xp.array(served)


def fed_views(change):
    """`change(number, view)` alters the views of one call of `feed`."""

    def feed(original, session, parts):
        numbers = iter(range(len(parts)))
        return original(
            session, [change(next(numbers), p) if isinstance(p, View) else p for p in parts]
        )

    return in_adapter("MlxSession.feed", feed)


def _deepstack_for_1024_rows(_, view):
    rows = view.rows.copy()
    rows[1024:, rows.shape[1] // 2 :] = 0
    return replace(view, rows=rows)


def _forgetting_after_32_turns(original, session, parts):
    turns = vars(session).setdefault("turns", [])
    turns += [parts] if len(parts) > 1 or len(parts[0]) > 1 else []
    if len(turns) == 33:
        session.session = session.pair.model.create_session()
    return original(session, parts)


def views(change):
    return in_adapter("MlxPair.encode", lambda encode, *args: change(encode(*args)))


def _row_1000_repeated(found):
    rows = found[0].rows.copy()
    rows[1000:1001] = rows[999:1000][: len(rows) > 1000]
    return [replace(found[0], rows=rows), *found[1:]]


def _cached_by_size(encode, pair, picture, trace):
    found = encode(pair, picture, trace)
    with Image.open(picture) as opened:
        cached = vars(pair).setdefault("by_size", {}).setdefault(opened.size, found)
    return [replace(own, rows=old.rows) for own, old in zip(found, cached, strict=True)]


def _first_patches(count):
    def cut(patches):
        kept = np.arange(np.prod(patches.shape[1:3])).reshape(*patches.shape[1:3], 1) < count
        return patches * mx.array(kept)

    return result("vision.tower.Tower.patches", cut)


def _halved_first(pixels, size, method):
    """A decoder's shortcut for large files: every other pixel."""
    return stretch(pixels[::2, ::2] if pixels.size > 3 << 22 else pixels, size, method)


def _at_most_1024_rows(load, backend, decoder, mmproj, least, most, *lora):
    return load(backend, decoder, mmproj, least, most or 1024, *lora)


def _at_most_three_tiles_a_side(file):
    if file.metadata.get("clip.vision.preproc_image_size", 0) > 1536:
        file.metadata = {**file.metadata, "clip.vision.preproc_image_size": 1536}


def fault(name, case, plant, families=ALL, **details):
    """`case` is in the first family's full-size pair."""
    return Fault(name, f"{families[0]}-full/{case}", plant, families=families, **details)


# fmt: off
FAULTS = {
    "tokens": [
        fault("prompt cut off at 4096 tokens", "long-text",
              in_adapter("MlxPair.tokenize", lambda tokenize, *args: tokenize(*args)[:4096])),
        fault("at most three tiles a side", "full-picture",
              built("weights.gguf_file.GGUFFile", _at_most_three_tiles_a_side), ("smolvlm",)),
    ],
    "geometry": [
        fault("at most 1024 rows a picture", "full-picture",
              in_adapter("MlxVischat.load", _at_most_1024_rows), OVER_1024_ROWS,
              cause="sized differently"),
        fault("large pictures decoded at half size", "full-picture",
              setting("media.image.geometry.stretch", _halved_first)),
    ],
    "tower": [
        fault("patches after the 1000th lost", "full-picture", _first_patches(1000),
              tuple(name for name in ALL if name != "llava")),
        fault("patches after the 8192nd lost", "full-picture", _first_patches(8192),
              ("gemma4e", "gemma4moe", "lightonocr", "glmocr", *QWEN)),
        fault("row 1000 repeats row 999", "full-picture", views(_row_1000_repeated), DYNAMIC_SIZE),
        fault("the 17th tile is not encoded", "full-picture",
              views(lambda found: found[:16] + [replace(v, rows=0 * v.rows) for v in found[16:]]),
              ("smolvlm",)),
        fault("pictures cached by their size", "many-turns",
              in_adapter("MlxPair.encode", _cached_by_size)),
    ],
    "decoder": [
        fault("span cut every 128 rows", "full-picture",
              spans_cut(lambda span, _: range(span.start, span.stop, 128)), BIDIRECTIONAL,
              also=MASK),
        fault("span cut where a chunk ends at row 4096", "long-prompt",
              spans_cut(lambda _, first: [4096 - first]), BIDIRECTIONAL, also=MASK),
        fault("positions held in float16", "long-prompt",
              positions(lambda axes: axes.astype(np.float16))),
        fault("positions wrap at 4096", "long-prompt", positions(lambda axes: axes % 4096)),
        fault("only the newest 4096 keys are kept", "long-prompt",
              result("decoder.segment.Segment.attention_calls", _newest_4096_keys)),
        fault("window capped at 512", "full-picture",
              sliding_window(lambda rows: min(rows, 512)), BIDIRECTIONAL),
    ],
    "end-to-end": [
        fault("span cut every 512 rows", "full-picture",
              spans_cut(lambda span, _: range(span.start, span.stop, 512)), BIDIRECTIONAL[1:],
              also=MASK),
        fault("grid coordinates held in int8", "long-prompt", positions(_grid_in_int8),
              (*QWEN, "glmocr")),
        fault("positions wrap at 8192", "long-text", positions(lambda axes: axes % 8192)),
        fault("deepstack for the first 1024 rows only", "full-picture",
              fed_views(_deepstack_for_1024_rows), ("qwen3vl", "qwen3vlmoe")),
        fault("views after the eighth are blank", "many-turns",
              fed_views(lambda number, view: replace(view, rows=view.rows * (number < 8)))),
        fault("experts take 128 rows at most", "full-picture",
              around("decoder.feed_forward.Experts.__call__", _experts_full_at_128), EXPERTS),
    ],
    "steps": [
        fault("position frozen after five tokens", "long-reply", frozen_after(5)),
        fault("position frozen after 512 tokens", "long-reply", frozen_after(512)),
        fault("published window one short", "long-reply",
              sliding_window(lambda rows: rows - (rows >= 512)), GEMMA),
        fault("cache zeroed on growth", "long-reply", on_growth(lambda end: slice(0, end))),
        fault("growth loses the newest row", "long-reply",
              on_growth(lambda end: slice(end - 1, end))),
        fault("recurrent state lost at row 1024", "long-reply", _state_lost_at(1024), RECURRENT),
    ],
    "second-turn": [
        fault("context lost after 32 turns", "many-turns",
              in_adapter("MlxSession.feed", _forgetting_after_32_turns)),
    ],
}
# fmt: on
