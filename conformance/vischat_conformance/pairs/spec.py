"""What a seeded pair is made from. The same specs describe tiny and published sizes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

# (tensor name glob, ggml type name). The first match wins, and only matrices are matched.
TypeRules = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class DecoderSpec:
    arch: str  # as in general.architecture
    dialect: str  # a key of vocabulary.DIALECTS
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int  # of the global layers, where the two kinds differ
    ffn: int
    vocab_size: int = 0  # unused tokens pad the dialect's vocabulary up to this
    context: int = 8192
    tied: bool = True
    fused_qkv: bool = False
    rope_base: float = 1e6
    epsilon: float = 1e-6
    soft_cap: float = 0.0
    suppressed: tuple[str, ...] = ()
    # Spread of attention scores: sharp enough that masks and positions move the logits, and soft
    # enough that rounding noise does not grow from layer to layer.
    score_std: float = 1.6

    window: int = 0
    global_every: int = 6
    sliding_head_size: int = 0
    global_kv_heads: int = 0  # if set, global layers have this many and take V from K

    shared_layers: int = 0
    shared_ffn: int = 0  # FFN width of the layers that share KV, if it differs
    junk_shared_kv: bool = False  # those layers carry K and V weights that must be ignored
    per_layer_width: int = 0

    experts: int = 0
    experts_used: int = 0
    expert_ffn: int = 0
    router_gain: float = 3.0  # spread of the router's logits
    fused_experts: bool = False  # Qwen: gate and up in one tensor, as Gemma 4 always has them
    shared_expert_ffn: int = 0
    flat_shared_gate: bool = False  # the shared expert's gate is [width], not [1, width]

    sections: tuple[int, ...] = ()
    rotated: int = 0  # values of each head that RoPE rotates, if not all
    deepstack: int = 0
    slowed_pairs: bool = False  # Llama 3.1: rope_freqs.weight slows the later pairs

    # Qwen3.5: every `global_every`th layer attends, and the others are gated delta-net layers.
    key_heads: int = 0
    value_heads: int = 0
    state_size: int = 0  # of a delta-net head
    conv_taps: int = 4
    attending: tuple[int, ...] = ()  # the layers that attend, if they keep to no interval
    fused_delta: bool = False  # attn_qkv_gate and ssm_beta_alpha in place of four tensors
    delta_gain: float = 0.35  # size of ssm_norm; at 1, rounding noise grows tenfold in 8 layers
    dt_bias: float = 0.0  # mean of ssm_dt.bias; the decay rates shrink to make up for it
    mtp_blocks: int = 0  # multi-token prediction blocks after the `layers`

    embedding_gain: float = 1.0
    attention_gain: float = 1.0  # size of what attention adds to the residual
    ffn_down_gains: tuple[float, ...] = ()  # by layer; ffn_up makes up for each
    residual_gain: float = 1.0  # Gemma: size of the residual from the first FFN onward

    types: TypeRules = ()
    metadata: Mapping[str, Any] = field(default_factory=dict)  # overrides; None drops a key

    def is_sliding(self, layer: int) -> bool:
        return self.window > 0 and (layer + 1) % self.global_every != 0

    def is_recurrent(self, layer: int) -> bool:
        if not self.state_size or layer >= self.layers:
            return False
        if self.attending:
            return layer not in self.attending
        return (layer + 1) % self.global_every != 0

    def owns_kv(self, layer: int) -> bool:
        return not self.layers - self.shared_layers <= layer < self.layers

    def head_size_at(self, layer: int) -> int:
        return (self.is_sliding(layer) and self.sliding_head_size) or self.head_size

    def kv_heads_at(self, layer: int) -> int:
        return (not self.is_sliding(layer) and self.global_kv_heads) or self.kv_heads

    def ffn_at(self, layer: int) -> int:
        return (not self.owns_kv(layer) and self.shared_ffn) or self.ffn


@dataclass(frozen=True)
class TowerSpec:
    projector: str
    layers: int
    width: int
    heads: int
    ffn: int
    patch: int
    image_size: int
    positions: int = 0  # rows of each position table, where image_size does not decide it
    merge: int = 0  # pooling or pixel-shuffle factor; 0 leaves the key out
    longest_edge: int = 0  # preproc_image_size; 0 leaves the key out
    full_attention_every: int = 0
    deepstack: tuple[int, ...] = ()
    audio: str = ""  # projector type of an audio encoder in the same file

    swapped_ffn: bool = False
    class_row: bool = False  # CLIP has one, and a norm before its layers
    clamps: bool = False
    std_bias: float = 0.0  # largest magnitude of v.std_bias; 0 leaves the tensors out
    negative_ffn: bool = False  # keeps activations in the tail where the GELU variants differ

    types: TypeRules = ()
    metadata: Mapping[str, Any] = field(default_factory=dict)  # overrides; None drops a key


@dataclass(frozen=True)
class AudioSpec:
    """The sizes of the audio tower that `TowerSpec.audio` names."""

    layers: int
    width: int
    heads: int
    ffn: int
    channels: tuple[int, ...] = ()  # of its 2-D convolutions
    alone: bool = False  # the mmproj has no vision tower


@dataclass(frozen=True)
class PairSpec:
    name: str  # also the seed
    summary: str
    decoder: DecoderSpec
    tower: TowerSpec
    audio: AudioSpec | None = None

    @property
    def tensor_types(self) -> frozenset[str]:
        """The types that the rules ask for, beside F32."""
        return frozenset(kind for _, kind in self.decoder.types + self.tower.types) - {"F32"}
