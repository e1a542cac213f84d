"""Faults in what Pixtral, LLaVA, Qwen2-VL, LightOnOCR, GLM-OCR and YaRN add."""

from dataclasses import replace

import mlx.core as mx
import numpy as np

from mlx_vischat.kernels.mlx.rotary import geometric_periods
from mlx_vischat.text.tokenizer import bpe
from mlx_vischat.vision.blocks import BlockStyle
from mlx_vischat.vision.tower import group_cells
from support.faults.fault import Fault
from support.patching import (
    architecture,
    around,
    attributes,
    built,
    ignoring_tensors,
    misreading,
    result,
    setting,
)

ROTARY = "vision.pixtral._alternating_rotary"
CUT = "cut into other tokens"
EDGE = "media.image.geometry.LongestEdge"


def _splitting_as(name, other):
    return lambda patch: patch.setitem(bpe._PATTERNS, name, bpe._PATTERNS[other])


def _same_periods_on_both_axes(rotary):
    return replace(rotary, periods=np.tile(geometric_periods(1e4, len(rotary.periods) // 2), 2))


def _joined_as_a_pixel_shuffle(x, side):
    cells = group_cells(x, side)
    return cells.reshape(*cells.shape[:2], cells.shape[3], -1).swapaxes(2, 3)


def _in_exact_arithmetic(sizing, sides):
    width, height = (int(side) for side in sides)
    longest = max(width, height)
    scaled = [side * min(sizing.long_side, longest) for side in (width, height)]
    return np.array([-(-side // (longest * sizing.multiple)) for side in scaled])


def _by_channel(merge, merger, cells):
    return merge(merger, cells.reshape(*cells.shape[:2], 4, -1).swapaxes(2, 3).flatten(2))


def _gate_second(split, linear, x):
    parts = split(linear, x)
    is_fused_ffn = len(linear.stored) == 1 and "ffn_up" in linear.stored[0][0]
    return parts[::-1] if is_fused_ffn else parts


def _unrotated_values_scaled(attention):
    attention._query_gains = None


# fmt: off
FAULTS = {
    "tokens": [
        Fault("tekken split as Llama 3", "ministral3-words/text-only",
              _splitting_as("tekken", "llama-bpe"), CUT),
        Fault("GLM's digits stand alone", "glmocr-words/text-only",
              _splitting_as("glm4", "qwen2"), CUT),
        Fault("whole words merged anyway", "ministral3/text-only",
              attributes("text.tokenizer.bpe.ByteBpe", _prefers_whole_words=False), CUT),
    ],
    "geometry": [
        Fault("LLaVA's background is black", "llava/wide",
              setting("vision.llava._BACKGROUND", (0, 0, 0))),
        Fault("Pixtral's picture is stretched", "ministral3/wide",
              result("vision.pixtral.PixtralTower.sizing", lambda s: replace(s, pads=False)),
              "stretching for padding"),
        Fault("longest edge in exact arithmetic", "lightonocr/tall",
              setting(f"{EDGE}._grid_before_limits", _in_exact_arithmetic), "sized differently"),
        Fault("GLM's ties round to even", "glmocr/tall",
              result("vision.glm.GlmTower.sizing", lambda s: replace(s, ties_to_even=True)),
              "sized differently"),
    ],
    "tower": [
        Fault("Pixtral's pairs in halves", "ministral3/wide",
              result(ROTARY, lambda rotary: replace(rotary, adjacent=False)), layer="layer 0"),
        Fault("Pixtral's axes share their periods", "lightonocr/wide",
              result(ROTARY, _same_periods_on_both_axes), layer="layer 0"),
        Fault("patches joined as in a pixel shuffle", "ministral3/wide",
              setting("vision.pixtral.group_cells", _joined_as_a_pixel_shuffle)),
        Fault("break rows are zero", "ministral3-pixtral/wide",
              built("vision.pixtral.PixtralTower",
                    lambda tower: tower.update({"img_break": mx.zeros_like(tower.img_break)}))),
        Fault("feature layer ignored", "llava/wide", misreading("clip.vision.feature_layer")),
        Fault("LLaVA's last block runs", "llava-clip/wide",
              result("vision.llava._feature_layer", lambda layers: layers + 1)),
        Fault("RMS norms in Qwen2-VL", "qwen2vl/wide",
              setting("vision.qwen.QwenTower.style", BlockStyle(uses_rms_norm=True)),
              layer="layer 0"),
        Fault("tower head norms skipped", "glmocr/wide",
              ignoring_tensors("v.blk.*.attn_?_norm.weight"), layer="layer 0"),
        Fault("GLM's convolution reads by channel", "glmocr/wide",
              around("vision.glm.GlmMerger.__call__", _by_channel)),
    ],
    "decoder": [
        Fault("YaRN read as linear scaling", "qwen25vl-yarn/wide",
              result("decoder.config._scaling", lambda got: ("linear", got[1])), layer="layer 0"),
        Fault("YaRN's magnitude dropped", "qwen35-yarn/wide",
              setting("decoder.config._rotary_magnitude", lambda *_: 1.0)),
        Fault("YaRN's magnitude in sliding layers", "gemma3-yarn/wide",
              around("decoder.config._rotary_magnitude", lambda read, file, _: read(file, False)),
              layer="layer 0"),
        Fault("YaRN scales values that do not rotate", "glmocr-yarn/wide",
              built("decoder.attention.Attention", _unrotated_values_scaled), layer="layer 0"),
        Fault("YaRN's betas ignored", "ministral3/wide",
              misreading("mistral3.rope.scaling.yarn_beta_slow"), layer="layer 0"),
        Fault("YaRN's log multiplier ignored", "ministral3/wide",
              misreading("mistral3.rope.scaling.yarn_log_multiplier"), layer="layer 0"),
        Fault("YaRN's keys read for Qwen", "qwen25vl-yarn/wide",
              architecture("qwen2vl", tunes_yarn=True), layer="layer 0"),
        Fault("late queries not scaled", "ministral3/wide",
              misreading("mistral3.attention.temperature_scale"), layer="layer 0"),
        Fault("Llama 3.1's rope_freqs ignored", "llava/wide", ignoring_tensors("rope_freqs*"),
              layer="layer 0"),
        Fault("GLM's gate and up exchanged", "glmocr/wide",
              around("layers.JoinedLinear.__call__", _gate_second), layer="layer 0", kernels="mlx"),
        Fault("GLM's MTP block runs", "glmocr/wide", misreading("glm4.nextn_predict_layers")),
    ],
}
# fmt: on
