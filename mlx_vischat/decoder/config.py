"""A decoder's shape and behaviour, read from its file."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from mlx_vischat.errors import PairMismatchError, UnsupportedModelError
from mlx_vischat.kernels import Kernels
from mlx_vischat.kernels.mlx.rotary import NO_AXIS, Rotary, geometric_periods
from mlx_vischat.kernels.specs import Activation
from mlx_vischat.weights.adapter import refuse_adapter
from mlx_vischat.weights.gguf_file import GGUFFile
from mlx_vischat.weights.gguf_header import corrupt


@dataclass(frozen=True)
class Architecture:
    """What an architecture's name implies and no key in the file says."""

    activation: Activation = "silu"
    scales_embeddings: bool = False
    overflows_half: bool = False
    slides: bool = False
    adjacent_pairs: bool = False
    mrope: Literal["sectioned", "interleaved"] | None = None
    normalises_values: bool = False
    attention_scale: float | None = None
    layers_scaled_by_width: int | None = None
    """At exactly this depth, attention is scaled by width / heads instead of the head size."""
    is_hybrid: bool = False
    """Most layers are gated delta nets, and only some attend."""
    gates_attention: bool = False
    ffn_norm: str = "ffn_norm"
    """The name of the norm on the feed-forward's input."""
    fuses_gate: bool = False
    """`ffn_up` holds the gate's rows, and then its own."""
    tunes_yarn: bool = False
    """YaRN's ramp and magnitude come from keys, as does a scale on the queries of late rows."""


_QWEN35 = Architecture(
    mrope="interleaved", is_hybrid=True, gates_attention=True, ffn_norm="post_attention_norm"
)

ARCHITECTURES = {
    "llama": Architecture(adjacent_pairs=True),
    "gemma3": Architecture(
        "gelu", scales_embeddings=True, overflows_half=True, slides=True, layers_scaled_by_width=62
    ),
    "gemma4": Architecture(
        "gelu",
        scales_embeddings=True,
        overflows_half=True,
        slides=True,
        normalises_values=True,
        attention_scale=1.0,
    ),
    "glm4": Architecture(overflows_half=True, mrope="sectioned", fuses_gate=True),
    "mistral3": Architecture(adjacent_pairs=True, tunes_yarn=True),
    "qwen3": Architecture(),
    "qwen2vl": Architecture(mrope="sectioned"),
    "qwen3vl": Architecture(mrope="interleaved"),
    "qwen3vlmoe": Architecture(mrope="interleaved"),
    "qwen35": _QWEN35,
    "qwen35moe": _QWEN35,
}


def architecture_of(file: GGUFFile) -> Architecture:
    """Raises PairMismatchError or UnsupportedModelError if the file is no decoder that can run."""
    name = refuse_adapter(file).architecture
    if name == "gemma4-assistant":
        raise UnsupportedModelError(
            f"{file.path} is Gemma 4's assistant, which drafts for another file. Use the model's "
            "main file, and give this one with --draft (draft= in Python)."
        )
    if name == "clip":
        raise PairMismatchError(
            f"{file.path} is an mmproj, not a decoder. Were the two files swapped?"
        )
    if name == "qwen4exp":
        raise UnsupportedModelError(
            f"{file.path} has the architecture 'qwen4exp' (Qwen3.8-Flash-Next), whose sparse "
            "attention and parallel residual streams are not supported. "
            "Use a Qwen3.5, 3.6 or later model of the architecture qwen35 or qwen35moe."
        )
    if name not in ARCHITECTURES:
        raise UnsupportedModelError(
            f"{file.path} has the architecture {name!r}, which is not supported. "
            f"Use a model of one of these: {', '.join(ARCHITECTURES)}."
        )
    if any(key.startswith("prism.hadamard.") for key in file.metadata):
        raise UnsupportedModelError(
            f"{file.path} has prism.hadamard keys: its weights are Hadamard-rotated, which is not "
            "supported. Use an ordinary quantisation of the model, such as Q4_K_M."
        )
    return ARCHITECTURES[name]


POSITION_AXES = 3
_DEFAULT_ROPE_BASE = 10000.0
_DEFAULT_GLOBAL_LAYER_PERIOD = 6
_DEFAULT_ATTENTION_INTERVAL = 4
_MAX_HEAD_SIZE = 4096
_FLOAT32_BYTES = 4


@dataclass(frozen=True)
class AttentionConfig:
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None
    rotary: Rotary
    rotary_magnitude: float
    """The factor on the cosines and sines, which YaRN sets."""
    state_layer: int
    """The layer whose keys and values this one reads: itself, unless it shares them."""

    def state_bytes(self, rows: int, kernels: Kernels, beyond_window: int = 0) -> int:
        held = rows if self.window is None else min(rows, self.window + beyond_window)
        return 2 * self.kv_heads * held * kernels.head_bytes(self.head_size)


@dataclass(frozen=True)
class DeltaNetConfig:
    key_heads: int
    value_heads: int
    head_size: int
    taps: int
    state_layer: int

    @property
    def channels(self) -> int:
        """The convolution's width: all query, key and value heads."""
        return (2 * self.key_heads + self.value_heads) * self.head_size

    def state_bytes(self, rows: int, kernels: Kernels, beyond_window: int = 0) -> int:
        """The same for any number of rows. It is held twice: committed and staged."""
        matrices = self.value_heads * self.head_size**2 * _FLOAT32_BYTES
        return 2 * (matrices + (self.taps - 1) * self.channels * kernels.dtype.size)


LayerConfig = AttentionConfig | DeltaNetConfig


@dataclass(frozen=True)
class DecoderConfig:
    name: str
    architecture: Architecture
    width: int
    context_length: int
    eps: float
    layers: tuple[LayerConfig, ...]
    soft_cap: float
    deepstack_layers: int
    per_layer_width: int
    experts: int
    experts_used: int
    query_temperature: float
    """Queries are multiplied by 1 + this * ln(1 + position // original_context)."""
    original_context: int

    @property
    def row_width(self) -> int:
        """The width of an image row: the input, then one slice for each deepstack layer."""
        return self.width * (1 + self.deepstack_layers)

    @property
    def attention_layers(self) -> tuple[AttentionConfig, ...]:
        return tuple(layer for layer in self.layers if isinstance(layer, AttentionConfig))

    @property
    def stateful_layers(self) -> tuple[LayerConfig, ...]:
        """The layers with a state of their own. They always come first."""
        return tuple(one for index, one in enumerate(self.layers) if one.state_layer == index)

    def cache_bytes(self, rows: int, kernels: Kernels, beyond_window: int = 0) -> int:
        """The size of one sequence's cache after `rows` rows."""
        return sum(one.state_bytes(rows, kernels, beyond_window) for one in self.stateful_layers)

    def checkpoint_bytes(self, kernels: Kernels) -> int:
        """The size of a copy of the sliding and recurrent layers' states."""
        return sum(
            one.state_bytes(one.window or 0, kernels)
            if isinstance(one, AttentionConfig)
            else one.state_bytes(0, kernels) // 2
            for one in self.stateful_layers
        )


def read_config(file: GGUFFile) -> DecoderConfig:
    """Raises a VischatError that names the file if it is unsupported or inconsistent."""
    name, architecture = file.architecture, architecture_of(file)
    width = file.integer(f"{name}.embedding_length")
    experts = file.integer(f"{name}.expert_count", 0, minimum=0)
    config = DecoderConfig(
        name=name,
        architecture=architecture,
        width=width,
        context_length=file.integer(f"{name}.context_length"),
        eps=file.number(f"{name}.attention.layer_norm_rms_epsilon"),
        layers=_read_layers(file, width),
        soft_cap=file.number(f"{name}.final_logit_softcapping", 0),
        deepstack_layers=file.integer(f"{name}.n_deepstack_layers", 0, minimum=0),
        per_layer_width=file.integer(f"{name}.embedding_length_per_layer_input", 0, minimum=0),
        experts=experts,
        experts_used=file.integer(f"{name}.expert_used_count") if experts else 0,
        query_temperature=_yarn_setting(file, "attention.temperature_scale", 0),
        original_context=_original_context(file),
    )
    if config.experts_used > experts or config.deepstack_layers > len(config.layers):
        raise corrupt(file.path, "it uses more experts or deepstack layers than it has")
    return config


def _read_layers(file: GGUFFile, width: int) -> tuple[LayerConfig, ...]:
    name = file.architecture
    count = file.integer(f"{name}.block_count")
    # Multi-token prediction blocks come last and are counted, even where their tensors are absent.
    drafting = file.integer(f"{name}.nextn_predict_layers", 0, minimum=0)
    if drafting and not any(tensor.startswith("blk.0.") for tensor in file.tensors):
        raise UnsupportedModelError(
            f"{file.path} holds only a multi-token prediction (MTP) block, which drafts for "
            "another file. Use the model's main file, and give this one with --draft."
        )
    if not drafting < count <= len(file.tensors):
        raise corrupt(file.path, f"it claims {count:,} layers in {len(file.tensors)} tensors")
    layers: list[LayerConfig] = [*_read_attention_layers(file, width, count)]
    if ARCHITECTURES[name].is_hybrid:
        for index in np.flatnonzero(_recurrent_layers(file, count)).tolist():
            layers[index] = _read_delta_net(file, index)
        if any(layer.state_layer != index for index, layer in enumerate(layers)):
            raise corrupt(file.path, "it shares keys and values among recurrent layers")
    return tuple(layers[: count - drafting])


def _recurrent_layers(file: GGUFFile, count: int) -> list[bool]:
    """From the keys, as both kinds of layer can have a tensor called attn_qkv."""
    name = file.architecture
    if (key := f"{name}.attention.recurrent_layers") in file.metadata:
        return [bool(flag) for flag in file.numbers(key, count)]
    interval = file.integer(f"{name}.full_attention_interval", _DEFAULT_ATTENTION_INTERVAL)
    return [(index + 1) % interval != 0 for index in range(count)]


def _read_delta_net(file: GGUFFile, index: int) -> DeltaNetConfig:
    # The keys are those of state-space models, put to other uses.
    key_heads, value_heads, size, taps, inner = (
        file.integer(f"{file.architecture}.ssm.{key}")
        for key in ("group_count", "time_step_rank", "state_size", "conv_kernel", "inner_size")
    )
    if value_heads % key_heads or inner != value_heads * size:
        raise corrupt(
            file.path,
            f"its delta net has {key_heads} key heads and {value_heads} value heads of {size}, "
            f"and an inner size of {inner}",
        )
    return DeltaNetConfig(key_heads, value_heads, size, taps, state_layer=index)


def _read_attention_layers(file: GGUFFile, width: int, count: int) -> tuple[AttentionConfig, ...]:
    name, architecture = file.architecture, ARCHITECTURES[file.architecture]
    heads = file.numbers(f"{name}.attention.head_count", count)
    kv_heads = file.numbers(f"{name}.attention.head_count_kv", count, heads[0])
    if any(min(h, kv) < 1 or h % kv for h, kv in zip(heads, kv_heads, strict=True)):
        raise corrupt(file.path, "its head counts are not multiples of its KV head counts")
    window = file.integer(f"{name}.attention.sliding_window", 0, minimum=0)
    slides = _sliding_layers(file, count) if architecture.slides and window else [False] * count
    global_size = file.integer(f"{name}.attention.key_length", width // heads[0])
    sizes = {
        False: global_size,
        True: file.integer(f"{name}.attention.key_length_swa", global_size),
    }
    rotaries = {kind: _read_rotary(file, sizes[kind], kind) for kind in set(slides)}
    owners = count - file.integer(f"{name}.attention.shared_kv_layers", 0, minimum=0)
    last_owner = {kind: index for index, kind in enumerate(slides[: max(owners, 0)])}
    if set(last_owner) != set(slides):
        raise corrupt(file.path, "a layer shares the keys of a kind of layer that has none")

    def scale(head_size: int) -> float:
        by_width = count == architecture.layers_scaled_by_width
        return (
            architecture.attention_scale or (width // heads[0] if by_width else head_size) ** -0.5
        )

    return tuple(
        AttentionConfig(
            heads=heads[index],
            kv_heads=kv_heads[index],
            head_size=sizes[sliding],
            scale=scale(sizes[sliding]),
            window=window if sliding else None,
            rotary=rotaries[sliding],
            rotary_magnitude=_rotary_magnitude(file, sliding),
            state_layer=index if index < owners else last_owner[sliding],
        )
        for index, sliding in enumerate(slides)
    )


def _sliding_layers(file: GGUFFile, count: int) -> list[bool]:
    key = f"{file.architecture}.attention.sliding_window_pattern"
    if isinstance(file.metadata.get(key), np.ndarray):
        return [bool(flag) for flag in file.numbers(key, count)]
    period = file.integer(key, _DEFAULT_GLOBAL_LAYER_PERIOD, minimum=0)
    return [period == 0 or (index + 1) % period != 0 for index in range(count)]


def _read_rotary(file: GGUFFile, head_size: int, sliding: bool) -> Rotary:
    name, architecture = file.architecture, ARCHITECTURES[file.architecture]
    suffix = "_swa" if sliding else ""
    rotated = file.integer(f"{name}.rope.dimension_count{suffix}", head_size, minimum=2)
    base = file.number(f"{name}.rope.freq_base{suffix}", _DEFAULT_ROPE_BASE)
    if not rotated <= head_size <= _MAX_HEAD_SIZE or base == 0:
        raise corrupt(file.path, f"it rotates {rotated} of {head_size} values at base {base}")
    pairs = rotated // 2
    periods = geometric_periods(base, pairs)
    if not sliding:
        periods = periods * _period_factors(file, base, pairs)
        if (factors := file.tensors.get("rope_freqs.weight")) is not None:
            if factors.shape != (pairs,):
                raise corrupt(file.path, f"rope_freqs.weight does not hold {pairs} values")
            periods = periods * factors.floats()
    axes = _mrope_axes(file, pairs) if architecture.mrope else np.zeros(pairs, int)
    return Rotary(periods, axes, architecture.adjacent_pairs)


def _scaling(file: GGUFFile) -> tuple[str, float]:
    """The kind of RoPE scaling, "linear" or "yarn", and how far it stretches the context."""
    prefix = f"{file.architecture}.rope"
    kind = file.text(f"{prefix}.scaling.type", "linear")
    factor = file.number(f"{prefix}.scaling.factor", file.number(f"{prefix}.scale_linear", 0)) or 1
    if kind == "none" or math.isclose(factor, 1):
        return "linear", 1.0
    if kind not in ("linear", "yarn"):
        raise UnsupportedModelError(
            f"{file.path} uses {kind} RoPE scaling, which is not supported. "
            "Use the model's standard-context file."
        )
    return kind, factor


def _period_factors(file: GGUFFile, base: float, pairs: int) -> np.ndarray | float:
    """Linear scaling slows every pair. YaRN spares those that turn often in the old context."""
    kind, factor = _scaling(file)
    if kind == "linear":
        return factor
    fast = _yarn_setting(file, "rope.scaling.yarn_beta_fast", 32)
    slow = _yarn_setting(file, "rope.scaling.yarn_beta_slow", 1)
    if base <= 1 or not fast or not slow:
        raise corrupt(file.path, f"its YaRN has the base {base} and the betas {fast} and {slow}")

    def pair_that_makes(turns: float) -> float:
        return pairs * math.log(_original_context(file) / (2 * math.pi * turns), base)

    low = max(math.floor(pair_that_makes(fast)), 0)
    high = min(math.ceil(pair_that_makes(slow)), 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - low) / max(high - low, 1e-3), 0, 1)
    return 1 / (1 - slowed + slowed / factor)


def _rotary_magnitude(file: GGUFFile, sliding: bool) -> float:
    magnitude = file.number(f"{file.architecture}.rope.scaling.attn_factor", 1) or 1
    kind, factor = _scaling(file)
    if kind == "linear" or sliding:
        return magnitude
    growth = 0.1 * math.log(max(factor, 1))
    damping = _yarn_setting(file, "rope.scaling.yarn_log_multiplier", 0)
    return magnitude * (1 + growth) / (1 + damping * growth)


def _yarn_setting(file: GGUFFile, key: str, default: float) -> float:
    is_read = ARCHITECTURES[file.architecture].tunes_yarn
    return file.number(f"{file.architecture}.{key}", default) if is_read else default


def _original_context(file: GGUFFile) -> int:
    name = file.architecture
    original = file.integer(f"{name}.rope.scaling.original_context_length", 0, minimum=0)
    return original or file.integer(f"{name}.context_length")


def _mrope_axes(file: GGUFFile, pairs: int) -> np.ndarray:
    """Each pair's axis: time, row or column. The fourth axis is always at 0, so never rotates."""
    key = f"{file.architecture}.rope.dimension_sections"
    sections = np.array(file.numbers(key, POSITION_AXES + 1))
    if sections.min() < 0 or sections.sum() == 0:
        raise corrupt(file.path, f"{key} is {sections.tolist()}")
    sector = np.arange(pairs) % sections.sum()
    if ARCHITECTURES[file.architecture].mrope == "interleaved":
        axes = sector % POSITION_AXES
        return np.where(sector < POSITION_AXES * sections[axes], axes, NO_AXIS)
    axes = np.searchsorted(sections.cumsum(), sector, side="right")
    return np.where(axes < POSITION_AXES, axes, NO_AXIS)
