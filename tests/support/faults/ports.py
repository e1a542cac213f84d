"""Faults that need an unusual input: a few rows, a batch, odd text, an odd file or odd weights."""

import shutil
from dataclasses import replace

import mlx.core as mx
import numpy as np
from gguf import GGML_QUANT_SIZES, GGUFReader
from PIL import ExifTags, Image, ImageOps

from mlx_vischat.text.tokenizer import bpe
from support.faults.fault import Fault
from support.patching import around, in_adapter, result, setting
from vischat_conformance.pairs import PAIRS
from vischat_conformance.pairs.seeded import BLOCKS

STATE = "engine.sequence.SequenceState"
CUT_OTHERWISE = "cut into other tokens"


def pre_tokenizer(name, change):
    """`change` takes the patterns that cut a text, and gives the wrong ones."""
    return lambda patch: patch.setitem(bpe._PATTERNS, name, change(*bpe._PATTERNS[name]))


def rewording(name, old, new):
    def change(*patterns):
        assert any(old in pattern for pattern in patterns)
        return tuple(pattern.replace(old, new) for pattern in patterns)

    return pre_tokenizer(name, change)


def decoding(read):
    """`read(image)` gives the pixels of an opened picture, or None to leave it to the engine."""

    def encode(original, pair, picture, trace):
        with Image.open(picture) as image:
            pixels = read(image)
        return original(pair, picture if pixels is None else np.asarray(pixels), trace)

    return in_adapter("MlxPair.encode", encode)


def _as_channels(image):
    return np.dstack([np.asarray(image)] * 3)


def _alpha_all_or_nothing(image):
    if not image.has_transparency_data:
        return None
    pixels = np.asarray(image.convert("RGBA"))
    return np.where(pixels[..., 3:] > 127, pixels[..., :3], 255).astype(np.uint8)


def _mistaking_orientation(number, taken_for):
    def read(image):
        exif = image.getexif()
        if exif.get(ExifTags.Base.Orientation) != number:
            return None
        exif[ExifTags.Base.Orientation] = taken_for
        return ImageOps.exif_transpose(image)

    return decoding(read)


def _cached_by_a_sample(original, pair, picture, trace):
    with Image.open(picture) as image:
        key = image.size, image.mode, np.asarray(image)[::16, ::16].tobytes(), str(image.getexif())
    known = vars(pair).setdefault("known", {})
    return original(pair, known.setdefault(key, picture), trace)


def _few_rows_advance_by_one(original, state, chunk, *rest):
    return original(state, replace(chunk, advance=1) if len(chunk) in (2, 3) else chunk, *rest)


def _few_rows_in_reverse(original, session, parts):
    is_few = len(parts) == 1 and isinstance(parts[0], list) and len(parts[0]) in (2, 3)
    return original(session, [[*parts[0][-2::-1], parts[0][-1]]] if is_few else parts)


def _padding_is_attended(original, batch, parts):
    lengths = [sum(len(p if isinstance(p, list) else p.rows) for p in own) for own in parts]
    padding = [[[0] * (max(lengths) - length)] * (length < max(lengths)) for length in lengths]
    return original(batch, [[*pad, *own] for pad, own in zip(padding, parts, strict=True)])


def _neighbours_change_places(original, batch, parts):
    return original(batch, parts)[::-1]


def subnormal_scales_read_as_zero(kind):
    def load(original, backend, decoder, *rest):
        copy = shutil.copyfile(decoder, decoder.with_name(f"flushed-{decoder.name}"))
        for tensor in GGUFReader(copy, "r+").tensors:
            if tensor.tensor_type.name == kind:
                blocks = tensor.data.reshape(-1, GGML_QUANT_SIZES[tensor.tensor_type][1])
                scales = blocks[:, BLOCKS[kind].scale_at :][:, :2].view("<f2")
                scales[np.abs(scales) < np.finfo(np.float16).tiny] = 0
        return original(backend, copy, *rest)

    return in_adapter("MlxVischat.load", load)


def _gates_in_float16(beta, alpha, rates, biases):
    softplus = mx.log1p(mx.exp((alpha + biases).astype(mx.float16)))
    return mx.exp(rates * softplus), mx.sigmoid(beta.astype(mx.float32))


def _reading_the_first_global_layer(layers):
    first = next((n for n, layer in enumerate(layers) if layer.window is None), None)
    return tuple(
        replace(layer, state_layer=first)
        if layer.window is None and layer.state_layer != n
        else layer
        for n, layer in enumerate(layers)
    )


# fmt: off
FAULTS = {
    "tokens": [
        Fault(name, f"{pair}-words/text-only", plant, CUT_OTHERWISE)
        for name, pair, plant in (
            ("digits parted after the spaces before them", "smolvlm",
             pre_tokenizer("smollm", lambda digits, words: (words, digits))),
            ("digits not parted", "smolvlm", pre_tokenizer("smollm", lambda _, words: (words,))),
            ("only ASCII digits parted", "smolvlm",
             pre_tokenizer("smollm", lambda _, words: ("[0-9]", words))),
            ("only ASCII spaces", "smolvlm", rewording("smollm", r"[^\s", r"[^ \t\r\n")),
            ("digits in threes", "qwen3vl", rewording("qwen2", "{1,1}", "{1,3}")),
            ("endings only in lower case", "qwen3vl", rewording("qwen2", "(?ai:", "(?a:")),
            ("newlines parted from punctuation", "qwen25vl", rewording("qwen2", r"[\r\n]*", "")),
            ("a word's space left with the others", "qwen35",
             rewording("qwen35", r"\s+(?!\S)|", "")),
            ("Gemma 4 not cut at newlines", "gemma4moe",
             setting("text.tokenizer.bpe.GemmaBpe._words", lambda _, t: [t.replace(" ", "▁")])),
        )
    ],
    "geometry": [
        Fault("palette indices taken for grey", "smolvlm/colour-modes",
              decoding(lambda image: _as_channels(image) if image.mode == "P" else None)),
        Fault("grey taken for red", "gemma3/colour-modes",
              decoding(lambda image: _as_channels(image) * np.uint8([1, 0, 0])
                       if image.mode == "L" else None)),
        Fault("black ink dropped", "qwen3vl/colour-modes",
              decoding(lambda image: 255 - np.asarray(image)[..., :3]
                       if image.mode == "CMYK" else None)),
        Fault("JPEG left as YCbCr", "smolvlm/colour-modes",
              decoding(lambda image: image.convert("YCbCr")
                       if (image.format, image.mode) == ("JPEG", "RGB") else None)),
        Fault("alpha all or nothing", "smolvlm/half-alpha", decoding(_alpha_all_or_nothing)),
        Fault("a palette's alpha dropped", "qwen3vl/half-alpha",
              decoding(lambda image: np.asarray(image.convert("RGBA"))[..., :3]
                       if image.mode == "P" else None)),
        *(
            Fault(f"orientation {number} taken for {other}", "qwen3vl/orientations",
                  _mistaking_orientation(number, other), cause)
            for number, other, cause in (
                (2, 1, "mirrored"), (3, 1, "180 degrees"), (4, 1, "upside down"),
                (5, 6, "mirrored"), (6, 8, "180 degrees"), (7, 8, "mirrored"),
                (8, 5, "upside down"),
            )
        ),
        Fault("pictures cached by a sample of their pixels", "smolvlm/near-twins",
              in_adapter("MlxPair.encode", _cached_by_a_sample)),
    ],
    "decoder": [
        Fault("softplus in float16", "qwen35-softplus/wide",
              setting("kernels.mlx.compiled.delta_gates", _gates_in_float16), kernels="mlx"),
        Fault("shared keys from the first global layer", "gemma4e-two-globals/wide",
              result("decoder.config._read_attention_layers", _reading_the_first_global_layer),
              layer="layer 5"),
    ],
    "end-to-end": [
        Fault(f"subnormal {kind} scales read as zero", f"{name}/text-only",
              subnormal_scales_read_as_zero(kind))
        for name in ("smolvlm-subnormal", "smolvlm-subnormal-lossy")
        for kind in sorted(PAIRS[name].tensor_types)
    ],
    "steps": [
        Fault("a few rows advance the position by one", "qwen3vl/second-turn",
              around(f"{STATE}.commit_chunk", _few_rows_advance_by_one)),
        Fault("a few rows fed out of order", "qwen35/second-turn",
              in_adapter("MlxSession.feed", _few_rows_in_reverse)),
        Fault("a batch's padding is attended to", "smolvlm/second-turn",
              in_adapter("MlxBatch.feed", _padding_is_attended)),
        Fault("a batch's logits in another order", "gemma3/second-turn",
              in_adapter("MlxBatch.feed", _neighbours_change_places)),
    ],
}
# fmt: on
