"""Faults in laying out a prompt, and in what a session keeps between calls."""

from dataclasses import replace

import numpy as np

from mlx_vischat.prompt.layout import Prompt
from support.faults.fault import Fault
from support.patching import (
    around,
    result,
    setting,
)

STATE = "engine.sequence.SequenceState"


def _advance_by_rows(runs):
    starts = np.cumsum([0, *map(len, runs)])
    positions = [run.offsets() + start for run, start in zip(runs, starts, strict=False)]
    return Prompt(tuple(runs), np.hstack(positions), int(starts[-1]))


def _scaled_image_rows(original, image, attention):
    return original(replace(image, rows=image.rows * image.rows.shape[1] ** 0.5), attention)


def _one_session_for_all(original, model, **options):
    return vars(model).setdefault("only_session", original(model, **options))


def _position_is_cache_length(original, state, chunk, wants_output, *, rows):
    if len(chunk) in rows:
        state._cursors = {state.length: replace(state.cursor, position=state.length)}
    return original(state, chunk, wants_output)


def forgetting_the_offset(rows):
    return around(f"{STATE}.chunk_segment", lambda *a: _position_is_cache_length(*a, rows=rows))


def _causal_after_the_first_turn(original, state, chunk, wants_output):
    segment = original(state, chunk, wants_output)
    return replace(segment, spans=()) if state.length else segment


# fmt: off
FAULTS = {
    "positions": [
        Fault("x and y swapped", "qwen3vl/wide",
              result("prompt.layout.Run.offsets", lambda axes: axes[[0, 2, 1]]),
              "x and y swapped"),
        Fault("position advanced by row count", "qwen25vl/wide",
              setting("prompt.prompter.lay_out", _advance_by_rows), "advanced by the row count"),
    ],
    "decoder": [
        Fault("image rows scaled", "gemma3/wide",
              around("prompt.layout.Run.of_image", _scaled_image_rows), "sqrt(width)"),
    ],
    "end-to-end": [
        Fault("state shared between sessions", "smolvlm/wide",
              around("api.model.Model.create_session", _one_session_for_all)),
    ],
    "steps": [
        Fault("M-RoPE offset lost when decoding", "qwen3vl/wide", forgetting_the_offset([1])),
        Fault("tokens decoded at one position", "smolvlm/wide",
              around(f"{STATE}.commit_chunk", lambda f, state, chunk, *rest: f(
                  state, replace(chunk, advance=chunk.advance * (len(chunk) > 1)), *rest))),
    ],
    "second-turn": [
        Fault("M-RoPE offset lost in a later turn", "qwen3vl/second-turn",
              forgetting_the_offset(range(4, 1000))),
        Fault("later spans causal", "gemma3/second-turn",
              around(f"{STATE}.chunk_segment", _causal_after_the_first_turn)),
    ],
}
# fmt: on
