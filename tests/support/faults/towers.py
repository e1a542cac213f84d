"""Faults in the vision towers and projectors."""

from dataclasses import replace

import mlx.core as mx
import numpy as np

from support.faults.fault import Fault
from support.patching import (
    around,
    ignoring_tensors,
    misreading,
    result,
    setting,
)

EMBEDDER = "vision.embedder.VisionEmbedder"


def soft_rows(change):
    """`change(rows, grid)` alters what the encoder returns."""
    return result(
        f"{EMBEDDER}.encode_prepared",
        lambda each: [replace(s, rows=change(np.array(s.rows), s.grid)) for s in each],
    )


def _cell_centres(table, length):
    places = ((np.arange(length) + 0.5) * len(table) / length).astype(np.int32)
    return table[mx.array(places)]


def _by_column(rows, grid):
    return rows.reshape(*grid[::-1], -1).swapaxes(0, 1).reshape(rows.shape)


def _first_slice_alone(rows, _):
    return rows[:, :48] if rows.shape[1] == 192 else rows


def _last_slice_zero(rows, _):
    return rows * (np.arange(192) < 144) if rows.shape[1] == 192 else rows


# fmt: off
FAULTS = {
    "tower": [
        Fault("clamps skipped", "gemma4e/wide", ignoring_tensors("*put_m??"), layer="layer 0"),
        Fault("input clamps skipped", "gemma4e/wide", ignoring_tensors("*.input_m??")),
        Fault("std_bias dropped", "gemma4-std-bias/wide", ignoring_tensors("v.std_*")),
        Fault("GELU for quick-GELU", "smolvlm-quick-gelu/wide",
              misreading("clip.use_gelu", True), layer="layer 0"),
        Fault("quick-GELU in Gemma 4", "gemma4e-2560/wide",
              around("vision.gemma4.Encoder",
                     lambda make, w, c, style: make(w, c, replace(style, activation=None)))),
        Fault("tower values not normalised", "gemma4moe/wide",
              around("vision.gemma4.Encoder",
                     lambda make, w, c, s: make(w, c, replace(s, normalises_values=False)))),
        Fault("tower windows ignored", "qwen25vl/wide",
              misreading("clip.vision.n_wa_pattern", 1), layer="layer 0"),
        Fault("last layer unwindowed", "qwen25vl/wide",
              misreading("clip.vision.n_wa_pattern", 3), layer="layer 1"),
        Fault("tower RoPE axes swapped", "qwen3vl/wide",
              result("vision.qwen.planar_rotary", lambda r: replace(r, axes=1 - r.axes)),
              layer="layer 0"),
        Fault("second patch kernel dropped", "qwen25vl/wide",
              around("vision.tower.Tower.patch_embedding", lambda f, *args, **_: f(*args[:3]))),
        Fault("position table corners not aligned", "qwen3vl/wide",
              setting("vision.qwen._resample", _cell_centres)),
        Fault("image_std ignored", "qwen25vl/wide", misreading("clip.vision.image_std", 0.5),
              cancelled_in=("gemma4uv",)),  # by the layer norm that its pixels meet first
        Fault("BGR inside the tower", "gemma4uv/wide",
              around("vision.tower.Tower.patches", lambda f, t, v, side: f(t, v[..., ::-1], side)),
              "swapped channels"),
        Fault("rows by column", "qwen3vl/wide",
              soft_rows(lambda r, g: _by_column(r, g) if all(g) else r),
              "transposed grid"),
        Fault("overview first", "smolvlm/wide",
              soft_rows(lambda rows, _: np.roll(rows, 4, axis=0)), "permuted rows"),
        Fault("rows divided by sqrt(width)", "gemma3/wide",
              soft_rows(lambda rows, _: rows / 48**0.5), "constant scale"),
        Fault("deepstack mergers ignored", "qwen3vl/wide",
              soft_rows(_first_slice_alone), "missing deepstack slice"),
        Fault("last deepstack slice zero", "qwen3vl/wide",
              soft_rows(_last_slice_zero), "slices [3] are zero"),
    ],
}
# fmt: on
