"""The built-in pairs: one for each family, then one for each way that published files differ."""

from dataclasses import replace

from vischat_conformance.pairs.seeded import BLOCKS
from vischat_conformance.pairs.spec import DecoderSpec, PairSpec, TowerSpec


def yarn(arch: str, factor: float, original: int, **more: float) -> dict[str, object]:
    keys = {"type": "yarn", "factor": factor, "original_context_length": original, **more}
    return {f"{arch}.rope.scaling.{key}": value for key, value in keys.items()}


# fmt: off
# Windows are shorter than a picture, and Qwen's RoPE bases are small so that every pair turns.
GEMMA3 = DecoderSpec(
    "gemma3", "gemma3", layers=12, width=48, heads=4, kv_heads=2, head_size=16, ffn=64, window=20)
GEMMA4E = DecoderSpec(
    "gemma4", "gemma4e", layers=5, width=1536, heads=2, kv_heads=1, head_size=16, ffn=8,
    window=24, global_every=3, sliding_head_size=8, soft_cap=12, rope_base=100,
    shared_layers=2, shared_ffn=16, junk_shared_kv=True, per_layer_width=8)
GEMMA4 = DecoderSpec(
    "gemma4", "gemma4", layers=4, width=48, heads=4, kv_heads=2, head_size=32, ffn=64,
    window=40, global_every=2, sliding_head_size=16, global_kv_heads=1, soft_cap=30, rope_base=100)
# Rounding can swap the last chosen expert for the next. With 11 of 12 and a sharp router that
# expert weighs next to nothing; the -routing pairs are the ones that choose few, and evenly.
GEMMA4MOE = replace(GEMMA4, experts=12, experts_used=11, expert_ffn=16)
QWEN25 = DecoderSpec(
    "qwen2vl", "qwen25", layers=3, width=64, heads=4, kv_heads=2, head_size=16, ffn=96,
    tied=False, rope_base=25, sections=(2, 3, 3, 0))
QWEN3 = DecoderSpec(
    "qwen3vl", "qwen3", layers=4, width=48, heads=4, kv_heads=2, head_size=32, ffn=64,
    rope_base=100, sections=(6, 5, 5, 0), deepstack=3)
QWEN3MOE = replace(QWEN3, arch="qwen3vlmoe", tied=False, experts=12, experts_used=11, expert_ffn=16)
QWEN35 = DecoderSpec(
    "qwen35", "qwen35", layers=8, width=48, heads=4, kv_heads=2, head_size=32, ffn=64,
    rope_base=100, sections=(3, 3, 2, 0), rotated=16, global_every=4,
    key_heads=2, value_heads=6, state_size=32, fused_delta=True)
# llama.cpp reads only the split delta-net tensors for this architecture.
QWEN35MOE = replace(
    QWEN35, arch="qwen35moe", layers=4, ffn=0, tied=False, key_heads=4, value_heads=8,
    fused_delta=False, experts=12, experts_used=11, expert_ffn=16, shared_expert_ffn=24)
SMOLVLM = DecoderSpec(
    "llama", "smolvlm", layers=3, width=64, heads=4, kv_heads=2, head_size=16, ffn=96,
    tied=False, rope_base=1000, epsilon=1e-5)
# The original context is shorter than a picture, so that the scale on later queries shows.
_TUNED = {"yarn_beta_fast": 2.0, "yarn_beta_slow": 0.25, "yarn_log_multiplier": 0.7}
MINISTRAL = DecoderSpec(
    "mistral3", "mistral", layers=3, width=48, heads=4, kv_heads=2, head_size=32, ffn=64,
    rope_base=100, epsilon=1e-5, score_std=1.0, metadata={
        **yarn("mistral3", 128.0, 24, **_TUNED), "mistral3.attention.temperature_scale": 0.4})
LLAMA3 = replace(SMOLVLM, dialect="llama3", head_size=32, slowed_pairs=True)
LIGHTON = replace(QWEN3, arch="qwen3", layers=3, sections=(), deepstack=0)
GLM = DecoderSpec(
    "glm4", "glm", layers=3, width=48, heads=4, kv_heads=2, head_size=32, ffn=64, tied=False,
    rope_base=25, epsilon=1e-5, sections=(2, 3, 3, 0), rotated=16, mtp_blocks=1, attention_gain=2)

GEMMA3_TOWER = TowerSpec(
    "gemma3", layers=2, width=32, heads=2, ffn=48, patch=14, image_size=280)
GEMMA4_TOWER = TowerSpec(
    "gemma4v", layers=2, width=32, heads=2, ffn=48, patch=16, image_size=224, positions=3360,
    std_bias=4)
GEMMA4E_TOWER = replace(GEMMA4_TOWER, std_bias=0, clamps=True)
GEMMA4UV_TOWER = TowerSpec(
    "gemma4uv", layers=0, width=48, heads=0, ffn=0, patch=16, image_size=224, positions=1120,
    audio="gemma4ua")
QWEN25_TOWER = TowerSpec(
    "qwen2.5vl_merger", layers=3, width=32, heads=2, ffn=44, patch=14, image_size=560,
    full_attention_every=2)
QWEN3_TOWER = TowerSpec(
    "qwen3vl_merger", layers=4, width=32, heads=2, ffn=48, patch=16, image_size=768,
    positions=2304, deepstack=(0, 2, 3))
QWEN35_TOWER = replace(QWEN3_TOWER, layers=2, deepstack=())
SMOLVLM_TOWER = TowerSpec(
    "idefics3", layers=2, width=32, heads=2, ffn=48, patch=8, image_size=64, merge=4,
    longest_edge=192)
NO_GELU_KEY = {"clip.use_gelu": None}
# The FFN length key holds the decoder's width.
QWEN2_TOWER = TowerSpec(
    "qwen2vl_merger", layers=2, width=32, heads=2, ffn=48, patch=14, image_size=560,
    negative_ffn=True, metadata={**NO_GELU_KEY, "clip.vision.feed_forward_length": 64})
PIXTRAL_TOWER = TowerSpec(
    "pixtral", layers=2, width=32, heads=2, ffn=48, patch=14, image_size=1540, merge=2)
LIGHTON_TOWER = replace(PIXTRAL_TOWER, projector="lightonocr", image_size=112)
GLM_TOWER = TowerSpec("glm4v", layers=2, width=32, heads=2, ffn=48, patch=14, image_size=336)
# As the legacy converter writes it.
_LEGACY_LLAVA = {"general.type": None, "clip.vision.projection_dim": 0}
LLAVA_TOWER = TowerSpec(
    "mlp", layers=2, width=32, heads=2, ffn=48, patch=14, image_size=104, swapped_ffn=True,
    metadata={**_LEGACY_LLAVA, "clip.vision.feature_layer": [2]})

FAMILIES = (
    PairSpec("gemma3", "Gemma 3", GEMMA3, GEMMA3_TOWER),
    PairSpec(
        "gemma4e", "Gemma 4 E2B: clamps, per-layer embeddings, shared KV with junk weights",
        GEMMA4E, replace(GEMMA4E_TOWER, audio="gemma4a")),
    PairSpec("gemma4moe", "Gemma 4 26B-A4B: experts, V from K", GEMMA4MOE, GEMMA4_TOWER),
    PairSpec(
        "gemma4uv", "Gemma 4 12B: no tower, suppressed tokens",
        replace(GEMMA4, suppressed=("<image|>", "<audio|>")), GEMMA4UV_TOWER),
    PairSpec("qwen25vl", "Qwen2.5-VL", QWEN25, QWEN25_TOWER),
    PairSpec(
        "qwen25omni", "Qwen2.5-Omni: audio tensors, its own markers, a wrong FFN length key",
        replace(QWEN25, dialect="qwen25omni"),
        replace(QWEN25_TOWER, projector="qwen2.5o", audio="qwen2a",
                metadata={"clip.vision.feed_forward_length": QWEN25_TOWER.width})),
    PairSpec("qwen3vl", "Qwen3-VL: deepstack", QWEN3, QWEN3_TOWER),
    PairSpec("qwen3vlmoe", "Qwen3-VL-MoE: deepstack, experts", QWEN3MOE, QWEN3_TOWER),
    PairSpec(
        "qwen3omni", "Qwen3-Omni: audio tensors, experts, no deepstack",
        replace(QWEN3MOE, layers=3, deepstack=0,
                metadata={"qwen3vlmoe.expert_shared_feed_forward_length": 0}),
        replace(QWEN3_TOWER, layers=2, deepstack=(), audio="qwen3a")),
    PairSpec("qwen35", "Qwen3.5: delta-net layers with fused tensors", QWEN35, QWEN35_TOWER),
    PairSpec(
        "qwen35moe", "Qwen3.5-MoE: split tensors, experts and a shared expert",
        QWEN35MOE, QWEN35_TOWER),
    PairSpec("smolvlm", "SmolVLM2: tiles", SMOLVLM, SMOLVLM_TOWER),
    PairSpec("qwen2vl", "Qwen2-VL: layer norms, quick-GELU, no windows", QWEN25, QWEN2_TOWER),
    PairSpec(
        "ministral3", "Ministral 3: break rows, YaRN, scaled queries", MINISTRAL, PIXTRAL_TOWER),
    PairSpec("llava", "JoyCaption: SigLIP, a feature layer, Llama 3.1", LLAMA3, LLAVA_TOWER),
    PairSpec("lightonocr", "LightOnOCR: a longest edge", LIGHTON, LIGHTON_TOWER),
    PairSpec("glmocr", "GLM-OCR: a fused gate, four norms, an MTP block", GLM, GLM_TOWER),
)

VARIANTS = (
    PairSpec(
        "gemma3-legacy", "Gemma 3 as published: swapped FFN names, no sliding RoPE base",
        replace(GEMMA3, layers=7, metadata={"gemma3.rope.freq_base_swa": None}),
        replace(GEMMA3_TOWER, image_size=224, swapped_ffn=True)),
    PairSpec(
        "gemma3-62-layers", "Gemma 3 27B: the attention scale that no key states; a pool-size key",
        replace(GEMMA3, layers=62, width=32, heads=1, kv_heads=1, head_size=8, ffn=16),
        replace(GEMMA3_TOWER, layers=1, image_size=84, merge=2)),
    PairSpec(
        "gemma3-overflow", "Gemma 3 with a residual beyond float16",
        replace(GEMMA3, layers=7, residual_gain=40000),
        replace(GEMMA3_TOWER, layers=1, image_size=168)),
    PairSpec(
        "gemma4e-2560", "Gemma 4 E4B: the other causal width, no GELU key, add_bos_token false",
        replace(GEMMA4E, layers=3, width=2560, global_every=2, shared_layers=1, shared_ffn=0,
                junk_shared_kv=False, metadata={"tokenizer.ggml.add_bos_token": False}),
        replace(GEMMA4E_TOWER, layers=1, negative_ffn=True, metadata=NO_GELU_KEY)),
    PairSpec(
        "gemma4e-narrow", "An E-series decoder at a width where the span is bidirectional",
        replace(GEMMA4E, layers=6, width=48, shared_layers=3),
        replace(GEMMA4E_TOWER, layers=1)),
    PairSpec(
        "gemma4e-two-globals", "Gemma 4 E-series: shared layers read the last of several owners",
        replace(GEMMA4E, layers=6, width=48, global_every=2, attention_gain=2),
        replace(GEMMA4E_TOWER, layers=1)),
    PairSpec(
        "gemma4-std-bias", "Gemma 4 31B: pooled values beyond float16, std_bias near 54000",
        GEMMA4, replace(GEMMA4_TOWER, layers=1, width=72, heads=1, std_bias=54000)),
    PairSpec(
        "gemma4moe-routing", "Gemma 4 26B-A4B: few experts of many, so the choice matters",
        replace(GEMMA4MOE, layers=2, experts_used=2, expert_ffn=32, router_gain=1), GEMMA4_TOWER),
    PairSpec(
        "qwen25vl-legacy", "Qwen2.5-VL: swapped FFN names, FFN length 0, fused QKV, tied output",
        replace(QWEN25, tied=True, fused_qkv=True),
        replace(QWEN25_TOWER, swapped_ffn=True, metadata={"clip.vision.feed_forward_length": 0})),
    PairSpec(
        "qwen25vl-epsilon", "Qwen2.5-VL with embeddings so small that the RMS epsilon matters",
        replace(QWEN25, embedding_gain=0.001), QWEN25_TOWER),
    PairSpec(
        "qwen3vl-still-pairs",
        "Qwen3-VL: pairs 61 and 62 never rotate; fused QKV, pixel limits, a false deepstack key",
        replace(QWEN3, layers=2, heads=2, kv_heads=1, head_size=128, rope_base=8,
                sections=(24, 20, 20, 0), deepstack=1, fused_qkv=True),
        replace(QWEN3_TOWER, layers=2, deepstack=(1,), metadata={
            "clip.vision.is_deepstack_layers": [True, False],
            "clip.vision.image_min_pixels": 12 * 32 * 32,
            "clip.vision.image_max_pixels": 20 * 32 * 32})),
    PairSpec(
        "qwen3vlmoe-routing", "Qwen3-VL-MoE: few experts of many, so renormalising matters",
        replace(QWEN3MOE, layers=2, deepstack=0, experts=8, experts_used=2, expert_ffn=32,
                router_gain=1),
        replace(QWEN3_TOWER, layers=2, deepstack=())),
    PairSpec(
        "qwen3omni-routing", "Qwen3-Omni: few experts of many",
        replace(QWEN3MOE, layers=2, deepstack=0, experts=9, experts_used=2, expert_ffn=32,
                router_gain=1, metadata={"qwen3vlmoe.expert_shared_feed_forward_length": 0}),
        replace(QWEN3_TOWER, layers=2, deepstack=(), audio="qwen3a")),
    PairSpec(
        "qwen35-mtp", "Qwen3.5: an MTP block, the interval without the array, split tensors",
        replace(QWEN35, layers=4, global_every=3, mtp_blocks=1, fused_delta=False, tied=False,
                key_heads=3, value_heads=6, state_size=16,
                metadata={"qwen35.attention.recurrent_layers": None}),
        QWEN35_TOWER),
    PairSpec(
        "qwen35-uneven",
        "Qwen3.5: an array that overrules the interval, fused QKV, an MTP key with no block",
        replace(QWEN35, layers=4, attending=(0, 2), fused_qkv=True, key_heads=2, value_heads=2,
                state_size=128, conv_taps=3, head_size=256, heads=2, kv_heads=1, rotated=64,
                sections=(11, 11, 10, 0), metadata={
                    "qwen35.block_count": 5, "qwen35.nextn_predict_layers": 1,
                    "qwen35.attention.recurrent_layers": [False, True, False, True, False]}),
        QWEN35_TOWER),
    PairSpec(
        "qwen35-epsilon",
        "Qwen3.5 with an epsilon so large that the delta-net's scale and L2 norm matter",
        replace(QWEN35, layers=4, epsilon=0.1, delta_gain=4), QWEN35_TOWER),
    PairSpec(
        "qwen35-softplus", "Qwen3.5 with gate inputs whose exponential is beyond float16",
        replace(QWEN35, layers=4, dt_bias=15), QWEN35_TOWER),
    PairSpec(
        "qwen35moe-routing", "Qwen3.5-MoE: few experts of many, fused; a flat shared gate; MTP",
        replace(QWEN35MOE, layers=2, global_every=2, experts=10, experts_used=2, expert_ffn=32,
                router_gain=1, fused_experts=True, flat_shared_gate=True, mtp_blocks=1),
        QWEN35_TOWER),
    PairSpec(
        "smolvlm-old", "SmolVLM2, older files: no preproc_image_size, swapped FFN names",
        replace(SMOLVLM, layers=2, heads=2, kv_heads=1, head_size=64),
        replace(SMOLVLM_TOWER, longest_edge=0, swapped_ffn=True)),
    PairSpec(
        "smolvlm-uneven", "SmolVLM2 2.2B: a tile that is not a whole number of patches",
        replace(SMOLVLM, kv_heads=4, fused_qkv=True),
        replace(SMOLVLM_TOWER, patch=14, image_size=90, merge=3, longest_edge=180)),
    PairSpec(
        "smolvlm-quick-gelu", "A tower with no activation key, which means quick-GELU",
        SMOLVLM, replace(SMOLVLM_TOWER, negative_ffn=True, metadata=NO_GELU_KEY)),
    PairSpec(
        "ministral3-pixtral", "Pixtral 12B: a llama decoder, no patch merger, a biased projector",
        replace(MINISTRAL, arch="llama", tied=False, metadata={}),
        replace(PIXTRAL_TOWER, patch=16, image_size=1024, merge=0)),
    PairSpec(
        "ministral3-longest-edge", "Mistral Small 3 with no YaRN, and with preproc_image_size",
        replace(MINISTRAL, metadata={}), replace(PIXTRAL_TOWER, longest_edge=126)),
    PairSpec(
        "llava-clip", "LLaVA 1.5: a class row; without a feature layer, the last block is skipped",
        LLAMA3, replace(LLAVA_TOWER, layers=3, image_size=84, class_row=True,
                        metadata={**_LEGACY_LLAVA, "clip.use_gelu": False})),
    PairSpec(
        "qwen25vl-yarn", "YaRN with M-RoPE, and keys for its ramp that only mistral3 reads",
        replace(QWEN25, score_std=1.0, metadata=yarn("qwen2vl", 8.0, 64, **_TUNED)), QWEN25_TOWER),
    PairSpec(
        "qwen35-yarn", "YaRN on the part of a normalised head that rotates",
        replace(QWEN35, layers=4, global_every=2, metadata=yarn("qwen35", 32.0, 64)), QWEN35_TOWER),
    PairSpec(
        "glmocr-yarn", "YaRN on the part of a head that rotates, with attn_factor",
        replace(GLM, metadata=yarn("glm4", 4.0, 64, attn_factor=1.2)), GLM_TOWER),
    PairSpec(
        "gemma3-yarn", "YaRN in the global layers only",
        replace(GEMMA3, layers=6, rope_base=100, metadata=yarn("gemma3", 16.0, 64)),
        replace(GEMMA3_TOWER, layers=1, image_size=112)),
)

# One family for each tokenizer, with a vocabulary that shows where text was cut.
WORDS = tuple(
    PairSpec(
        f"{spec.name}-words", f"{spec.summary.partition(':')[0]}: where the pre-tokenizer cuts",
        replace(spec.decoder, dialect=f"{spec.decoder.dialect}-words"), spec.tower)
    for spec in FAMILIES
    if spec.name in ("gemma3", "gemma4moe", "qwen25vl", "qwen3vl", "qwen35", "smolvlm",
                     "ministral3", "llava", "glmocr"))

SUBNORMAL_SCALE = 3e-5  # half of float16's smallest normal number


def _subnormal(name: str, kinds: tuple[str, ...]) -> PairSpec:
    """A layer for each type, whose ffn_down is nothing if subnormal scales are read as zero."""
    gains = tuple(SUBNORMAL_SCALE * BLOCKS[kind].unit_std * 16 for kind in kinds)
    types = tuple((f"blk.{layer}.ffn_down*", kind) for layer, kind in enumerate(kinds))
    decoder = replace(
        SMOLVLM, layers=len(kinds), ffn=256, ffn_down_gains=gains, attention_gain=0.5, types=types)
    return PairSpec(name, f"Subnormal block scales in {', '.join(kinds)}", decoder, SMOLVLM_TOWER)


QUANTISED = (
    _subnormal("smolvlm-subnormal", ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K")),
    _subnormal("smolvlm-subnormal-lossy", ("Q2_K", "Q3_K", "Q6_K", "IQ4_NL", "IQ4_XS")),
    PairSpec(
        "gemma3-q4_0", "Q4_0 and Q4_1, an F16 embedding and mmproj",
        replace(GEMMA3, layers=6, width=64,
                types=(("token_embd*", "F16"), ("*ffn_down*", "Q4_1"), ("*", "Q4_0"))),
        replace(GEMMA3_TOWER, image_size=168, types=(("*", "F16"),))),
    PairSpec(
        "smolvlm-q8_0", "Q8_0 in both files; rows that cannot be Q8_0 stay F16",
        replace(SMOLVLM, types=(("*", "Q8_0"),)),
        replace(SMOLVLM_TOWER, types=(("*", "Q8_0"),))),
    PairSpec(
        "qwen25vl-q5_0", "Q5_0 and Q5_1, a BF16 mmproj",
        replace(QWEN25, layers=2,
                types=(("*attn_v*", "Q5_1"), ("*ffn_down*", "Q5_1"), ("*", "Q5_0"))),
        replace(QWEN25_TOWER, types=(("v.patch_embd*", "F32"), ("*", "BF16")))),
    PairSpec(
        "qwen3vlmoe-q4_k", "Q4_K and Q5_K, experts included",
        replace(QWEN3MOE, layers=2, width=256, heads=2, kv_heads=1, deepstack=1,
                experts=4, experts_used=3, expert_ffn=256,
                types=(("*_down_exps*", "Q5_K"), ("output*", "Q5_K"), ("*", "Q4_K"))),
        replace(QWEN3_TOWER, layers=2, deepstack=(0,))),
    PairSpec(
        "gemma4moe-q4_k", "Q4_K experts whose down matrices fall back to Q5_0 and Q8_0",
        replace(GEMMA4MOE, layers=2, width=256, heads=2, ffn=32, expert_ffn=32,
                types=(("blk.0.ffn_down*", "Q8_0"), ("*", "Q4_K"))),
        replace(GEMMA4_TOWER, layers=1)),
    PairSpec(
        "qwen35-q4_k", "Q4_K, Q5_K and Q8_0 in delta-net layers, with several heads to a block",
        replace(QWEN35, layers=3, global_every=3, width=256, heads=2, kv_heads=1, value_heads=8,
                types=(("*ssm_out*", "Q5_K"), ("*ssm_beta*", "Q8_0"), ("*", "Q4_K"))),
        QWEN35_TOWER),
    PairSpec(
        "gemma4e-q6_k", "A Q4_K_M mix: Q6_K, a Q5_K per-layer table, one BF16 matrix",
        replace(GEMMA4E, layers=4, width=256, ffn=32, shared_ffn=64, global_every=2,
                head_size=32, sliding_head_size=16, per_layer_width=64,
                types=(("token_embd*", "Q6_K"), ("*attn_v*", "Q6_K"), ("per_layer_token*", "Q5_K"),
                       ("per_layer_model*", "BF16"), ("*", "Q4_K"))),
        replace(GEMMA4E_TOWER, layers=1)),
    PairSpec(
        "qwen3vl-lossy", "Q2_K, Q3_K, Q6_K, IQ4_XS and IQ4_NL",
        replace(QWEN3, layers=2, width=256, heads=2, kv_heads=1, deepstack=1,
                types=(("*ffn_gate*", "Q2_K"), ("*ffn_up*", "Q3_K"), ("token_embd*", "Q6_K"),
                       ("*ffn_down*", "IQ4_NL"), ("*", "IQ4_XS"))),
        replace(QWEN3_TOWER, layers=2, deepstack=(0,))),
)
# fmt: on
