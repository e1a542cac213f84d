"""The keys and tensors of an mmproj file, as llama.cpp's converter names them."""

import math
from collections.abc import Iterator
from typing import Any

from vischat_conformance.pairs.audio import audio_metadata, audio_tensors
from vischat_conformance.pairs.seeded import Tensor, bias, matrix, scale
from vischat_conformance.pairs.spec import PairSpec, TowerSpec

SCORE_STD = 1.6  # spread of attention scores
CLIP_MEAN = [0.48145466, 0.4578275, 0.40821073]
CLIP_STD = [0.26862954, 0.26130258, 0.27577711]
_PIXTRAL = ("pixtral", "lightonocr")
_GATED = ("qwen2.5vl_merger", "qwen2.5o", "glm4v", *_PIXTRAL)  # with SiLU and RMS norms


def tower_metadata(pair: PairSpec) -> dict[str, Any]:
    if pair.audio and pair.audio.alone:
        return {"general.architecture": "clip", "general.type": "mmproj", **audio_metadata(pair)}
    spec = pair.tower
    gemma4, gated = spec.projector.startswith("gemma4"), spec.projector in _GATED
    mean, std = ([0.0] * 3, [1.0] * 3) if gemma4 else ([0.5] * 3, [0.5] * 3)
    if gated or spec.class_row or spec.projector == "qwen2vl_merger":
        mean, std = CLIP_MEAN, CLIP_STD
    merge_key = "spatial_merge_size" if spec.projector in _PIXTRAL else "projector.scale_factor"
    keys: dict[str, Any] = {
        "projection_dim": pair.decoder.width,
        "image_size": spec.image_size,
        "patch_size": spec.patch,
        "embedding_length": spec.width,
        "feed_forward_length": spec.ffn,
        "block_count": spec.layers,
        "attention.head_count": spec.heads,
        "attention.layer_norm_epsilon": 1e-6,
        "image_mean": mean,
        "image_std": std,
        merge_key: spec.merge or None,
        "preproc_image_size": spec.longest_edge or None,
        "n_wa_pattern": spec.full_attention_every or None,
    }
    if spec.projector == "qwen3vl_merger":
        keys["spatial_merge_size"] = 2
        keys["is_deepstack_layers"] = [layer in spec.deepstack for layer in range(spec.layers)]
    per_modality = gemma4 or spec.audio == "qwen3a"
    return {
        "general.architecture": "clip",
        "general.type": "mmproj",
        "general.quantization_version": 2,
        "clip.has_vision_encoder": True,
        "clip.vision.projector_type" if per_modality else "clip.projector_type": spec.projector,
        "clip.use_silu" if gated else "clip.use_gelu": True,
        **{f"clip.vision.{key}": value for key, value in keys.items()},
        **(audio_metadata(pair) if spec.audio else {}),
    }


def tower_tensors(pair: PairSpec) -> Iterator[Tensor]:
    spec = pair.tower
    if not (pair.audio and pair.audio.alone):
        yield from BUILDERS[spec.projector](spec, pair.decoder.width)
    if spec.audio:
        yield from audio_tensors(pair)


def _linear(name: str, rows: int, columns: int, gain: float = 1.0) -> Iterator[Tensor]:
    yield matrix(f"{name}.weight", rows, columns, gain=gain)
    yield bias(f"{name}.bias", rows)


def _norm(name: str, size: int, biased: bool = True) -> Iterator[Tensor]:
    yield scale(f"{name}.weight", size)
    if biased:
        yield bias(f"{name}.bias", size)


def _patches(name: str, spec: TowerSpec, gain: float) -> Tensor:
    shape = (spec.width, 3, spec.patch, spec.patch)
    return Tensor(name, shape, gain / math.sqrt(3 * spec.patch * spec.patch))


def _positions(*shape: int) -> Tensor:
    return Tensor("v.position_embd.weight", shape, std=0.5, always_f32=True)


def _biased_blocks(spec: TowerSpec, *, fused: bool, gated: bool) -> Iterator[Tensor]:
    """SigLIP's and Qwen's layers. The gated kind has RMS norms, which take no bias."""
    width = spec.width
    up, down = ("ffn_down", "ffn_up") if spec.swapped_ffn else ("ffn_up", "ffn_down")
    for layer in range(spec.layers):
        block = f"v.blk.{layer}"
        yield from _norm(f"{block}.ln1", width, not gated)
        for name, size in ({"qkv": 3 * width} if fused else dict.fromkeys("qkv", width)).items():
            yield from _linear(f"{block}.attn_{name}", size, width, math.sqrt(SCORE_STD))
        yield from _linear(f"{block}.attn_out", width, width)
        yield from _norm(f"{block}.ln2", width, not gated)
        if gated:
            yield from _linear(f"{block}.ffn_gate", spec.ffn, width)
        up_gain, up_mean, down_gain = (0.4, -2.6, 25.0) if spec.negative_ffn else (1.0, 0.0, 1.0)
        yield matrix(f"{block}.{up}.weight", spec.ffn, width, gain=up_gain)
        yield bias(f"{block}.{up}.bias", spec.ffn, up_mean)
        yield from _linear(f"{block}.{down}", width, spec.ffn, down_gain)
    yield from _norm("v.post_ln", width, not gated)


def _siglip(spec: TowerSpec, output: int) -> Iterator[Tensor]:
    yield _patches("v.patch_embd.weight", spec, 2.0)
    yield bias("v.patch_embd.bias", spec.width)
    yield _positions((spec.image_size // spec.patch) ** 2, spec.width)
    yield from _biased_blocks(spec, fused=False, gated=False)
    if spec.projector == "idefics3":
        yield matrix("mm.model.fc.weight", output, spec.width * spec.merge**2)
    else:
        yield scale("mm.soft_emb_norm.weight", spec.width)
        yield Tensor("mm.input_projection.weight", (spec.width, output), 1 / math.sqrt(spec.width))


def _qwen(spec: TowerSpec, output: int) -> Iterator[Tensor]:
    third_generation = spec.projector == "qwen3vl_merger"
    merged = 4 * spec.width
    for name in ("v.patch_embd.weight", "v.patch_embd.weight.1"):
        yield _patches(name, spec, 1.4 if third_generation else 0.7)
    if third_generation:
        yield bias("v.patch_embd.bias", spec.width)
        yield _positions(spec.positions, spec.width)
    yield from _biased_blocks(spec, fused=third_generation, gated=spec.projector in _GATED)
    for layer in spec.deepstack:
        yield from _norm(f"v.deepstack.{layer}.norm", merged)
        yield from _linear(f"v.deepstack.{layer}.fc1", merged, merged)
        yield from _linear(f"v.deepstack.{layer}.fc2", output, merged, 1.4)
    yield from _linear("mm.0", merged, merged)
    yield from _linear("mm.2", output, merged, 1.4)


def _glm(spec: TowerSpec, output: int) -> Iterator[Tensor]:
    width, head = spec.width, spec.width // spec.heads
    for name in ("v.patch_embd.weight", "v.patch_embd.weight.1"):
        yield _patches(name, spec, 0.7)
    yield bias("v.patch_embd.bias", width)
    yield from _biased_blocks(spec, fused=True, gated=True)
    for layer in range(spec.layers):
        yield scale(f"v.blk.{layer}.attn_q_norm.weight", head, SCORE_STD)
        yield scale(f"v.blk.{layer}.attn_k_norm.weight", head)
    yield Tensor("mm.patch_merger.weight", (output, width, 2, 2), 0.5 / math.sqrt(width))
    yield bias("mm.patch_merger.bias", output)
    yield matrix("mm.model.fc.weight", output, output)
    yield from _norm("mm.post_norm", output)
    yield matrix("mm.gate.weight", 3 * output, output, gain=1.5)
    yield matrix("mm.up.weight", 3 * output, output, gain=1.5)
    yield matrix("mm.down.weight", output, 3 * output, gain=1.5)


def _llava(spec: TowerSpec, output: int) -> Iterator[Tensor]:
    yield _patches("v.patch_embd.weight", spec, 2.0)
    if spec.class_row:
        yield Tensor("v.class_embd", (spec.width,), std=2.0)
        yield from _norm("v.pre_ln", spec.width)
    else:
        yield bias("v.patch_embd.bias", spec.width)
    yield _positions((spec.image_size // spec.patch) ** 2 + spec.class_row, spec.width)
    blocks = _biased_blocks(spec, fused=False, gated=False)
    yield from (tensor for tensor in blocks if not tensor.name.startswith("v.post_ln"))
    yield from _linear("mm.0", output, spec.width, 0.5)
    yield from _linear("mm.2", output, output, 1.4)


def _pixtral(spec: TowerSpec, output: int) -> Iterator[Tensor]:
    """Pixtral 12B merges no patches, and only its projector has biases."""
    yield _patches("v.patch_embd.weight", spec, 1.0)
    yield scale("v.pre_ln.weight", spec.width)
    blocks = _biased_blocks(spec, fused=False, gated=True)
    yield from (one for one in blocks if one.name.startswith("v.blk") and "weight" in one.name)
    if spec.merge:
        yield scale("mm.input_norm.weight", spec.width)
        yield matrix("mm.patch_merger.weight", spec.width, spec.width * spec.merge**2)
    for name, columns in (("mm.1", spec.width), ("mm.2", output)):
        yield matrix(f"{name}.weight", output, columns, gain=1.2)
        if not spec.merge:
            yield bias(f"{name}.bias", output)
    if spec.projector == "pixtral":
        yield Tensor("v.token_embd.img_break", (output,), std=1.0)


def _clamped(name: str, rows: int, columns: int, spec: TowerSpec) -> Iterator[Tensor]:
    is_negative = spec.negative_ffn and name.endswith("ffn_gate")
    yield matrix(f"{name}.weight", rows, columns, gain=4.0 if is_negative else 1.0)
    if not spec.clamps:
        return
    limits = {"input_min": -1.5, "input_max": 1.3, "output_min": -1.1, "output_max": 1.3}
    if is_negative:
        limits |= {"output_min": -3.0, "output_max": -2.0}
    for suffix, limit in limits.items():
        yield Tensor(f"{name}.{suffix}", (1,), std=0.1, mean=limit)


def _gemma4(spec: TowerSpec, output: int) -> Iterator[Tensor]:
    width, head = spec.width, spec.width // spec.heads
    # The last layer brings the pooled values up to the size of the bias that is taken from them.
    last_gain = max(0.6, 0.65 * spec.std_bias / math.sqrt(width))
    yield _patches("v.patch_embd.weight", spec, 2.0)
    yield _positions(2, spec.positions, width)
    for layer in range(spec.layers):
        block = f"v.blk.{layer}"
        for name in ("attn_q", "attn_k", "attn_v", "attn_out"):
            yield from _clamped(f"{block}.{name}", width, width, spec)
        yield from _clamped(f"{block}.ffn_gate", spec.ffn, width, spec)
        yield from _clamped(f"{block}.ffn_up", spec.ffn, width, spec)
        yield from _clamped(f"{block}.ffn_down", width, spec.ffn, spec)
        sizes_and_gains = {
            "ln1": (width, 1.0),
            "ln2": (width, 1.0),
            "attn_q_norm": (head, SCORE_STD / math.sqrt(head)),
            "attn_k_norm": (head, 1.0),
            "attn_post_norm": (width, 0.6),
            "ffn_post_norm": (width, last_gain if layer == spec.layers - 1 else 0.6),
        }
        for name, (size, gain) in sizes_and_gains.items():
            yield scale(f"{block}.{name}.weight", size, gain)
    if spec.std_bias:
        yield Tensor("v.std_bias", (width,), std=spec.std_bias / math.sqrt(3))
        yield scale("v.std_scale", width, 1 / spec.std_bias)
    yield matrix("mm.input_projection.weight", output, width)


def _gemma4_unified(spec: TowerSpec, output: int) -> Iterator[Tensor]:
    pixels = 3 * (spec.patch * (spec.merge or 3)) ** 2
    yield from _norm("v.patch_norm.1", pixels)
    yield from _linear("v.patch_embd", spec.width, pixels)
    yield from _norm("v.patch_norm.2", spec.width)
    yield _positions(2, spec.positions, spec.width)
    yield from _norm("v.patch_norm.3", spec.width)
    yield matrix("mm.input_projection.weight", output, spec.width)


BUILDERS = {
    "gemma3": _siglip,
    "idefics3": _siglip,
    "gemma4v": _gemma4,
    "gemma4uv": _gemma4_unified,
    "qwen2.5vl_merger": _qwen,
    "qwen2.5o": _qwen,
    "qwen3vl_merger": _qwen,
    "qwen2vl_merger": _qwen,
    "glm4v": _glm,
    "mlp": _llava,
    "pixtral": _pixtral,
    "lightonocr": _pixtral,
}
