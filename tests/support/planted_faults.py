"""Faults that ports of these models really have, each with the case and stage that expose it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np
from PIL.Image import Resampling

from mlx_vischat.kernels.attention import SpanAttention
from mlx_vischat.media.resize import letterbox, stretch
from mlx_vischat.prompt.layout import Prompt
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

GEOMETRY, EMBEDDER = "media.geometry", "vision.embedder.VisionEmbedder"
DECODER, STATE = "decoder.model.Decoder", "runtime.sequence.SequenceState"


@dataclass(frozen=True)
class Fault:
    name: str
    case: str
    plant: Callable
    cause: str = ""  # part of the diagnosis
    layer: str = ""
    kernels: str = "host"


def span(attention):
    return setting("vision.families.Family.span_attention", lambda *_: attention)


def soft_rows(change):
    """`change(rows, grid)` alters what the encoder returns."""
    return result(
        f"{EMBEDDER}.encode_image",
        lambda soft: replace(soft, rows=change(np.array(soft.rows), soft.grid)),
    )


def visibility(change):
    """`change(rows, rule)` alters who the rows of one attention call see."""
    return result(
        "decoder.segment.Segment.attention_calls",
        lambda calls: [(start, stop, change(stop - start, rule)) for start, stop, rule in calls],
    )


def deepstack(change):
    return result(f"{DECODER}._inputs", lambda inputs: (inputs[0], change(inputs[1])))


def _advance_by_rows(runs):
    starts = np.cumsum([0, *map(len, runs)])
    positions = [run.offsets() + start for run, start in zip(runs, starts, strict=False)]
    return Prompt(tuple(runs), np.hstack(positions), int(starts[-1]))


def _scaled_image_rows(original, image, attention):
    return original(replace(image, rows=image.rows * image.rows.shape[1] ** 0.5), attention)


def _cell_centres(table, length):
    places = ((np.arange(length) + 0.5) * len(table) / length).astype(np.int32)
    return table[mx.array(places)]


def _unnormalised_shares(original, experts, x, router_input):
    shares = mx.softmax(experts.router(router_input), axis=-1)
    kept = mx.topk(shares, experts.config.experts_used, axis=-1).sum(axis=-1, keepdims=True)
    return original(experts, x, router_input) * kept


def _one_session_for_all(original, model, **options):
    return vars(model).setdefault("only_session", original(model, **options))


def _position_is_cache_length(original, state, chunk, wants_output, *, rows):
    if len(chunk) in rows:
        state.position = state.length
    return original(state, chunk, wants_output)


def forgetting_the_offset(rows):
    return around(f"{STATE}.chunk_segment", lambda *a: _position_is_cache_length(*a, rows=rows))


def _causal_after_the_first_turn(original, state, chunk, wants_output):
    segment = original(state, chunk, wants_output)
    return replace(segment, spans=()) if state.length else segment


# fmt: off
FAULTS = {
    "tokens": [
        Fault("double BOS", "gemma3/text-only",
              result("runtime.model.Model.tokenize_mm", lambda parts: [parts[0][:1], *parts]),
              "double BOS"),
        Fault("add_bos_token obeyed", "gemma4e-2560/wide",
              attributes("text.tokenizer.Tokenizer", adds_bos=False), "BOS, is missing"),
        Fault("BOS added for Qwen", "qwen3vl/text-only",
              attributes("text.tokenizer.Tokenizer", adds_bos=True), "llama.cpp adds none"),
        Fault("VL markers for Omni", "qwen25omni/wide",
              setting("text.tokenizer.Tokenizer.token_id", lambda *_: None), "markers"),
        Fault("no newline between tile rows", "smolvlm/wide",
              setting("vision.markers._newlines", lambda *_: [])),
        Fault("long side ignored", "smolvlm/strip",
              misreading("clip.vision.preproc_image_size"), "tiling"),
    ],
    "geometry": [
        Fault("bilinear for bicubic", "qwen3vl/wide",
              setting(f"{GEOMETRY}.stretch", lambda p, s, _: stretch(p, s, Resampling.BILINEAR)),
              "resize filter"),
        Fault("bicubic for Lanczos", "smolvlm/wide",
              setting(f"{GEOMETRY}.stretch", lambda p, s, _: stretch(p, s, Resampling.BICUBIC)),
              "resize filter"),
        Fault("padding for stretching", "qwen3vl/wide",
              setting(f"{GEOMETRY}.stretch", letterbox), "padding for stretching"),
        Fault("stretching for padding", "gemma3/wide",
              setting(f"{GEOMETRY}.letterbox", stretch), "stretching for padding"),
        Fault("BGR pixels", "qwen3vl/wide",
              result(f"{GEOMETRY}.stretch", lambda pixels: pixels[..., ::-1]), "swapped channels"),
        Fault("bottom-up pixels", "qwen3vl/wide",
              result(f"{GEOMETRY}.stretch", lambda pixels: pixels[::-1]), "upside down"),
        Fault("ties rounded up for Qwen", "qwen3vl/wide",
              result("vision.qwen.QwenTower.sizing", lambda s: replace(s, ties_to_even=False)),
              "sized differently"),
        Fault("pixel limits ignored", "qwen3vl-still-pairs/wide",
              misreading("clip.vision.image_max_pixels"), "sized differently"),
        Fault("EXIF ignored", "qwen3vl/exif",
              setting("media.decode._turn_to_upright", lambda _: None)),
        Fault("alpha dropped", "qwen3vl/alpha",
              result("image.colour._split_alpha", lambda split: (split[0], None))),
        Fault("grid given as (y, x)", "qwen25vl/wide",
              result("vision.qwen.QwenTower.grid", lambda grid: grid[::-1]), "transposed grid"),
        Fault("x and y swapped", "qwen3vl/wide",
              result("prompt.layout.Run.offsets", lambda axes: axes[[0, 2, 1]]),
              "x and y swapped"),
        Fault("position advanced by row count", "qwen25vl/wide",
              setting("prompt.prompter.lay_out", _advance_by_rows), "advanced by the row count"),
    ],
    "rows": [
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
              around("vision.tower.Tower.patch_embedding", lambda f, *args: f(*args[:3]))),
        Fault("position table corners not aligned", "qwen3vl/wide",
              setting("vision.qwen._resample", _cell_centres)),
        Fault("image_std ignored", "qwen25vl/wide", misreading("clip.vision.image_std", 0.5)),
        Fault("BGR inside the tower", "gemma4uv/wide",
              around("vision.tower.Tower.patches", lambda f, t, v, side: f(t, v[..., ::-1], side)),
              "swapped channels"),
        Fault("rows by column", "qwen3vl/wide",
              soft_rows(lambda r, g: r.reshape(*g[::-1], -1).swapaxes(0, 1).reshape(r.shape)),
              "transposed grid"),
        Fault("overview first", "smolvlm/wide",
              soft_rows(lambda rows, _: np.roll(rows, 4, axis=0)), "permuted rows"),
        Fault("rows divided by sqrt(width)", "gemma3/wide",
              soft_rows(lambda rows, _: rows / 48**0.5), "constant scale"),
        Fault("deepstack mergers ignored", "qwen3vl/wide",
              ignoring_tensors("v.deepstack.*"), "missing deepstack slice"),
        Fault("last deepstack slice zero", "qwen3vl/wide",
              soft_rows(lambda rows, _: rows * (np.arange(192) < 144)), "slices [3] are zero"),
    ],
    "decoder": [
        Fault("span causal wrongly", "gemma3/wide",
              span(SpanAttention.CAUSAL), "wrong span mask", "layer 0"),
        Fault("span bidirectional wrongly", "qwen3vl/wide",
              span(SpanAttention.ALL_LAYERS), "wrong span mask", "layer 0"),
        Fault("E-series span bidirectional", "gemma4e/wide",
              span(SpanAttention.SLIDING_LAYERS), "wrong span mask"),
        Fault("E-series causal at any width", "gemma4e-narrow/wide",
              span(SpanAttention.CAUSAL), "wrong span mask"),
        Fault("bidirectional in global layers too", "gemma4uv/wide",
              span(SpanAttention.ALL_LAYERS), "wrong span mask", "layer 1"),
        Fault("bidirectional in sliding layers only", "gemma3/wide",
              span(SpanAttention.SLIDING_LAYERS), "wrong span mask", "layer 5"),
        Fault("window ignored in a span", "gemma4uv/wide",
              visibility(lambda _, rule: rule if rule.causal else replace(rule, window=None)),
              "mask and window", "layer 0"),
        Fault("window one too long", "gemma3/wide",
              misreading("gemma3.attention.sliding_window", 21)),
        Fault("sectioned for interleaved M-RoPE", "qwen3vl/wide",
              architecture("qwen3vl", mrope="sectioned"), layer="layer 0"),
        Fault("interleaved for sectioned M-RoPE", "qwen25vl/wide",
              architecture("qwen2vl", mrope="interleaved")),
        Fault("pairs 61 and 62 rotate", "qwen3vl-still-pairs/wide",
              result("decoder.config._mrope_axes", lambda axes: np.maximum(axes, 0))),
        Fault("deepstack dropped", "qwen3vl/wide",
              deepstack(lambda _: []), "missing deepstack slice", "layer 0"),
        Fault("deepstack a layer late", "qwen3vl/wide",
              deepstack(lambda slices: [0 * s for s in slices[:1]] + slices),
              "missing deepstack slice", "layer 0"),
        Fault("image rows scaled", "gemma3/wide",
              around("prompt.layout.Run.of_image", _scaled_image_rows), "sqrt(width)"),
        Fault("62-layer scale missed", "gemma3-62-layers/wide",
              architecture("gemma3", layers_scaled_by_width=None)),
        Fault("sliding RoPE base not defaulted", "gemma3-legacy/wide",
              setting("decoder.config._DEFAULT_ROPE_BASE", 1e6)),
        Fault("linear RoPE factor ignored", "gemma3/wide",
              misreading("gemma3.rope.scaling.factor"), layer="layer 5"),
        Fault("rope_freqs ignored", "gemma4uv/wide",
              ignoring_tensors("rope_freqs.weight"), layer="layer 1"),
        Fault("halves rotated for neighbours", "smolvlm/wide",
              architecture("llama", adjacent_pairs=False)),
        Fault("soft cap dropped", "gemma4e/wide", misreading("gemma4.final_logit_softcapping")),
        Fault("layer_output_scale dropped", "gemma4uv/wide", ignoring_tensors("*output_scale*")),
        Fault("junk K and V used", "gemma4e-narrow/wide",
              misreading("gemma4.attention.shared_kv_layers"), layer="layer 3"),
        Fault("per-layer token 1 for image rows", "gemma4e-narrow/wide",
              around("decoder.model.PerLayerInputs.__call__",
                     lambda f, inputs, tokens, x: f(inputs, mx.maximum(tokens, 1), x))),
        Fault("per-expert scale dropped", "gemma4moe/wide", ignoring_tensors("*_exps.scale")),
        Fault("router scale dropped", "gemma4moe/wide",
              built("decoder.block.Block",
                    lambda block: block.update({"router_scale": 0 * block.router_scale + 1}))),
        Fault("K-quant minimums added", "qwen3vlmoe-q4_k/wide",
              result("weights.repack._k_groups", lambda g: (g[0], g[1], -g[2])), kernels="mlx"),
    ],
    "end-to-end": [
        Fault("state shared between sessions", "smolvlm/wide",
              around("runtime.model.Model.create_session", _one_session_for_all)),
        Fault("expert shares not renormalised", "qwen3vlmoe-routing/text-only",
              around("decoder.experts.Experts.__call__", _unnormalised_shares), layer="layer 0"),
        Fault("one expert too many", "gemma4moe-routing/text-only",
              misreading("gemma4.expert_used_count", 3)),
        Fault("RMS epsilon 0", "qwen25vl-epsilon/text-only",
              misreading("qwen2vl.attention.layer_norm_rms_epsilon", 0.0)),
    ],
    "steps": [
        Fault("M-RoPE offset lost when decoding", "qwen3vl/wide", forgetting_the_offset([1])),
        Fault("tokens decoded at one position", "smolvlm/wide",
              around(f"{STATE}.commit_chunk", lambda f, state, chunk, logits: f(
                  state, replace(chunk, advance=chunk.advance * (len(chunk) > 1)), logits))),
    ],
    "second-turn": [
        Fault("M-RoPE offset lost in a later turn", "qwen3vl/second-turn",
              forgetting_the_offset(range(2, 1000))),
        Fault("later spans causal", "gemma3/second-turn",
              around(f"{STATE}.chunk_segment", _causal_after_the_first_turn)),
    ],
}
# fmt: on
