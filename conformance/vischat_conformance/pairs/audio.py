"""The keys and tensors of an audio tower, as llama.cpp's converter names them.

A pair with no `AudioSpec` may still name an audio projector. It then gets a stub that llama.cpp
loads but can't run, which shows that pictures need nothing of it.
"""

import math
from collections.abc import Iterator
from typing import Any

from vischat_conformance.pairs.seeded import Tensor, bias, matrix, scale
from vischat_conformance.pairs.spec import AudioSpec, PairSpec

STUB = AudioSpec(layers=0, width=8, heads=1, ffn=8)
# Audio projector -> (layers of its stem, the layer that leads into the decoder)
STUB_LAYERS = {
    "qwen2a": (("a.conv1d.1", "a.conv1d.2"), "mm.a.fc"),
    "qwen3a": (
        ("a.conv2d.1", "a.conv2d.2", "a.conv2d.3", "a.conv_out", "mm.a.mlp.1"),
        "mm.a.mlp.2",
    ),
    "gemma4a": (("a.conv1d.0", "a.conv1d.1", "a.input_projection"), "mm.a.input_projection"),
    "gemma4ua": ((), "mm.a.input_projection"),
}
BINS, POSITIONS, RAW_FRAME = 128, 1500, 640
QK_GAIN = 1.3


def audio_metadata(pair: PairSpec) -> dict[str, Any]:
    spec, projector = pair.audio or STUB, pair.tower.audio
    # Qwen2.5-Omni names both encoders with one clip.projector_type.
    is_named = projector != "qwen2a" or spec.alone
    return {
        "clip.has_audio_encoder": True,
        "clip.audio.projector_type": projector if is_named else None,
        "clip.audio.projection_dim": pair.decoder.width,
        "clip.audio.embedding_length": spec.width,
        "clip.audio.feed_forward_length": spec.ffn,
        "clip.audio.block_count": spec.layers,
        "clip.audio.attention.head_count": spec.heads,
        "clip.audio.attention.layer_norm_epsilon": 1e-5,
        "clip.audio.num_mel_bins": BINS,
    }


def audio_tensors(pair: PairSpec) -> Iterator[Tensor]:
    projector, output = pair.tower.audio, pair.decoder.width
    if pair.audio:
        yield from BUILDERS[projector](pair.audio, output)
        return
    stem, last = STUB_LAYERS[projector]
    for name, size in {**dict.fromkeys(stem, STUB.width), last: output}.items():
        yield matrix(f"{name}.weight", size, STUB.width)
        if projector.startswith("qwen"):
            yield bias(f"{name}.bias", size)


def _kernel(name: str, *shape: int, gain: float = 1.5) -> Tensor:
    return Tensor(f"{name}.weight", shape, gain / math.sqrt(math.prod(shape[1:])))


def _linear(name: str, rows: int, columns: int, gain: float = 1.0) -> Iterator[Tensor]:
    yield matrix(f"{name}.weight", rows, columns, gain=gain)
    yield bias(f"{name}.bias", rows)


def _layer_norm(name: str, size: int) -> Iterator[Tensor]:
    yield scale(f"{name}.weight", size)
    yield bias(f"{name}.bias", size)


def _transformer(spec: AudioSpec, has_k_bias: bool) -> Iterator[Tensor]:
    width = spec.width
    yield Tensor("a.position_embd.weight", (POSITIONS, width), std=0.5, always_f32=True)
    for block in (f"a.blk.{layer}" for layer in range(spec.layers)):
        yield from _layer_norm(f"{block}.ln1", width)
        yield from _linear(f"{block}.attn_q", width, width, QK_GAIN)
        yield matrix(f"{block}.attn_k.weight", width, width, gain=QK_GAIN)
        if has_k_bias:
            yield bias(f"{block}.attn_k.bias", width)
        yield from _linear(f"{block}.attn_v", width, width)
        yield from _linear(f"{block}.attn_out", width, width)
        yield from _layer_norm(f"{block}.ln2", width)
        yield from _linear(f"{block}.ffn_up", spec.ffn, width)
        yield from _linear(f"{block}.ffn_down", width, spec.ffn)
    yield from _layer_norm("a.post_ln", width)


def _whisper(spec: AudioSpec, output: int) -> Iterator[Tensor]:
    for number, inputs in ((1, BINS), (2, spec.width)):
        yield _kernel(f"a.conv1d.{number}", spec.width, inputs, 3)
        yield Tensor(f"a.conv1d.{number}.bias", (spec.width, 1), std=0.3, always_f32=True)
    yield from _transformer(spec, has_k_bias=False)
    yield from _linear("mm.a.fc", output, spec.width)


def _qwen3(spec: AudioSpec, output: int) -> Iterator[Tensor]:
    (channels,) = spec.channels
    for number, inputs in enumerate((1, channels, channels), 1):
        yield _kernel(f"a.conv2d.{number}", channels, inputs, 3, 3)
        yield Tensor(f"a.conv2d.{number}.bias", (channels, 1, 1), std=0.3, always_f32=True)
    yield matrix("a.conv_out.weight", spec.width, channels * BINS // 8, gain=2)
    yield from _transformer(spec, has_k_bias=True)
    yield from _linear("mm.a.mlp.1", spec.width, spec.width)
    yield from _linear("mm.a.mlp.2", output, spec.width, 1.4)


def _clamped(name: str, rows: int, columns: int, is_raised: bool = False) -> Iterator[Tensor]:
    """A raised Q and K are all positive, which brings every score to the soft cap's shoulder."""
    yield matrix(f"{name}.weight", rows, columns, gain=3.0 if is_raised else 1.0)
    low, high = (2.0, 4.0) if is_raised else (-1.6, 1.8)
    limits = {"input_min": -2.0, "input_max": 1.8, "output_min": low, "output_max": high}
    for suffix, limit in limits.items():
        yield Tensor(f"{name}.{suffix}", (1,), std=0.1, mean=limit)


def _conformer(spec: AudioSpec, output: int) -> Iterator[Tensor]:
    width, head, (first, second) = spec.width, spec.width // spec.heads, spec.channels
    for number, (channels, inputs) in enumerate(((first, 1), (second, first))):
        yield _kernel(f"a.conv1d.{number}", channels, inputs, 3, 3)
        yield scale(f"a.conv1d.{number}.norm.weight", channels)
    yield matrix("a.input_projection.weight", width, second * BINS // 4, gain=1.5)
    for layer in range(spec.layers):
        block = f"a.blk.{layer}"
        for end in ("", "_1"):
            yield scale(f"{block}.ffn_norm{end}.weight", width)
            yield from _clamped(f"{block}.ffn_up{end}", spec.ffn, width)
            yield from _clamped(f"{block}.ffn_down{end}", width, spec.ffn)
            yield scale(f"{block}.ffn_post_norm{end}.weight", width)
        for name in ("q", "k", "v", "out"):
            yield from _clamped(f"{block}.attn_{name}", width, width, layer == 0 and name in "qk")
        yield matrix(f"{block}.attn_k_rel.weight", width, width)
        yield scale(f"{block}.per_dim_scale.weight", head, 3 / math.sqrt(head))
        yield from _clamped(f"{block}.conv_pw1", 2 * width, width)
        yield Tensor(f"{block}.conv_dw.weight", (width, 5), std=0.5, always_f32=True)
        yield from _clamped(f"{block}.conv_pw2", width, width)
        for name in ("attn_pre_norm", "attn_post_norm", "conv_norm", "norm_conv", "ln2"):
            yield scale(f"{block}.{name}.weight", width)
    yield from _linear("a.pre_encode.out", width * 3 // 2, width)
    yield matrix("mm.a.input_projection.weight", output, width * 3 // 2)


def _raw(spec: AudioSpec, output: int) -> Iterator[Tensor]:
    yield matrix("mm.a.input_projection.weight", output, RAW_FRAME)


BUILDERS = {"qwen2a": _whisper, "qwen3a": _qwen3, "gemma4a": _conformer, "gemma4ua": _raw}
