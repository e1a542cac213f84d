"""Seeded pairs with the published widths, heads, vocabularies and tensor types, but few layers.

Where a model's pattern of layers needs more layers than that, the pattern is shortened so that
each kind of layer still occurs.
"""

from dataclasses import replace

from vischat_conformance.pairs import DecoderSpec, PairSpec, TowerSpec
from vischat_conformance.pairs.catalogue import yarn

# fmt: off
# Q4_K_M gives the output, and half of the value and down matrices, six bits. The writer applies
# llama.cpp's fall-backs to rows that are not whole blocks.
_MORE_BITS = (("blk.*[02468].attn_v*", "Q6_K"), ("blk.*[02468].ffn_down*", "Q6_K"), ("*", "Q4_K"))
TIED_Q4_K_M = (("token_embd*", "Q6_K"), *_MORE_BITS)
UNTIED_Q4_K_M = (("output*", "Q6_K"), *_MORE_BITS)
E_SERIES_Q4_K_M = (("per_layer_token*", "Q5_K"), ("per_layer_model*", "BF16"), *TIED_Q4_K_M)
F16 = (("mm.input_projection*", "F32"), ("*", "F16"))
BF16 = (("v.patch_embd*", "F32"), ("*", "BF16"))
Q8_0 = (("v.patch_embd*", "F32"), ("*", "Q8_0"))
# llama.cpp's float32 copy leaves this tensor as it is, so the activations that meet it get rounded.
_EXACT_MERGER = ("mm.patch_merger*", "F32")

_GEMMA3_4B = DecoderSpec(
    "gemma3", "gemma3", layers=6, width=2560, heads=8, kv_heads=4, head_size=256, ffn=10240,
    vocab_size=262208, context=131072, window=1024, types=TIED_Q4_K_M,
    metadata={"gemma3.rope.freq_base_swa": None})
_GEMMA3_27B = replace(
    _GEMMA3_4B, layers=2, width=5376, heads=32, kv_heads=16, head_size=128, ffn=21504,
    metadata={"gemma3.attention.sliding_window_pattern": 2})
_E2B = DecoderSpec(
    "gemma4", "gemma4e", layers=4, width=1536, heads=8, kv_heads=1, head_size=512, ffn=6144,
    vocab_size=262144, context=131072, soft_cap=30, window=512, global_every=2,
    sliding_head_size=256, shared_layers=2, shared_ffn=12288, junk_shared_kv=True,
    per_layer_width=256, types=E_SERIES_Q4_K_M)
_E4B = replace(_E2B, width=2560, kv_heads=2, ffn=10240, shared_ffn=0, junk_shared_kv=False)
_GEMMA4_12B = DecoderSpec(
    "gemma4", "gemma4", layers=2, width=3840, heads=16, kv_heads=8, head_size=512, ffn=15360,
    vocab_size=262144, context=262144, soft_cap=30, window=1024, global_every=2,
    sliding_head_size=256, global_kv_heads=1, types=TIED_Q4_K_M)
_GEMMA4_26B = replace(
    _GEMMA4_12B, width=2816, ffn=2112, global_kv_heads=2, experts=128, experts_used=8,
    expert_ffn=704)
_GEMMA4_31B = replace(
    _GEMMA4_12B, width=5376, heads=32, kv_heads=16, global_kv_heads=4, ffn=21504)
_QWEN25_3B = DecoderSpec(
    "qwen2vl", "qwen25", layers=2, width=2048, heads=16, kv_heads=2, head_size=128, ffn=11008,
    vocab_size=151936, context=128000, sections=(16, 24, 24, 0), types=TIED_Q4_K_M)
_QWEN25_OMNI_7B = replace(
    _QWEN25_3B, dialect="qwen25omni", width=3584, heads=28, kv_heads=4, ffn=18944,
    vocab_size=152064, context=32768, tied=False, types=UNTIED_Q4_K_M)
_QWEN3_4B = DecoderSpec(
    "qwen3vl", "qwen3", layers=4, width=2560, heads=32, kv_heads=8, head_size=128, ffn=9728,
    vocab_size=151936, context=262144, rope_base=5e6, sections=(24, 20, 20, 0), deepstack=3,
    types=TIED_Q4_K_M)
# A layer of experts is 2.4 GB in float32, so this has two layers and one deepstack slice.
_QWEN3_30B = replace(
    _QWEN3_4B, arch="qwen3vlmoe", layers=2, width=2048, kv_heads=4, ffn=6144, tied=False,
    experts=128, experts_used=8, expert_ffn=768, deepstack=1, types=UNTIED_Q4_K_M)
_QWEN3_OMNI = replace(
    _QWEN3_30B, ffn=768, vocab_size=152064, context=65536, rope_base=1e6, deepstack=0,
    metadata={"qwen3vlmoe.expert_shared_feed_forward_length": 0})
_QWEN35_4B = DecoderSpec(
    "qwen35", "qwen35", layers=2, width=2560, heads=16, kv_heads=4, head_size=256, ffn=9216,
    vocab_size=248320, context=262144, rope_base=1e7, sections=(11, 11, 10, 0), rotated=64,
    global_every=2, key_heads=16, value_heads=32, state_size=128, types=TIED_Q4_K_M)
_QWEN35_08B = replace(
    _QWEN35_4B, layers=4, global_every=4, width=1024, heads=8, kv_heads=2, ffn=3584,
    value_heads=16, fused_delta=True, mtp_blocks=1)
_QWEN35_27B = replace(_QWEN35_4B, width=5120, heads=24, ffn=17408, value_heads=48)
_QWEN35_35B = replace(
    _QWEN35_4B, arch="qwen35moe", width=2048, kv_heads=2, ffn=0, tied=False, experts=256,
    experts_used=8, expert_ffn=512, shared_expert_ffn=512, types=UNTIED_Q4_K_M)
_SMOLVLM2 = DecoderSpec(
    "llama", "smolvlm", layers=2, width=2048, heads=32, kv_heads=32, head_size=64, ffn=8192,
    vocab_size=49280, tied=False, rope_base=130000, epsilon=1e-5, types=UNTIED_Q4_K_M)
_QWEN2_2B = replace(_QWEN25_3B, width=1536, heads=12, ffn=8960, context=32768)
_MINISTRAL_3B = DecoderSpec(
    "mistral3", "mistral", layers=2, width=3072, heads=32, kv_heads=8, head_size=128, ffn=9216,
    vocab_size=131072, context=262144, epsilon=1e-5, types=TIED_Q4_K_M, metadata={
        **yarn("mistral3", 16.0, 16384, yarn_log_multiplier=1.0),
        "mistral3.attention.temperature_scale": 0.1})
_MISTRAL_SMALL = replace(
    _MINISTRAL_3B, arch="llama", layers=1, width=5120, ffn=32768, context=131072, rope_base=1e9,
    tied=False, types=UNTIED_Q4_K_M, metadata={})
_JOYCAPTION = replace(
    _MISTRAL_SMALL, dialect="llama3", width=4096, ffn=14336, vocab_size=128256, rope_base=5e5,
    slowed_pairs=True)
_LIGHTON = DecoderSpec(
    "qwen3", "qwen3", layers=2, width=1024, heads=16, kv_heads=8, head_size=128, ffn=3072,
    vocab_size=151936, types=Q8_0)
_GLM_OCR = DecoderSpec(
    "glm4", "glm", layers=2, width=1536, heads=16, kv_heads=8, head_size=128, ffn=4608,
    vocab_size=59392, context=131072, tied=False, rope_base=1e4, epsilon=1e-5,
    sections=(16, 24, 24, 0), mtp_blocks=1, types=Q8_0)

_GEMMA3_TOWER = TowerSpec(
    "gemma3", layers=1, width=1152, heads=16, ffn=4304, patch=14, image_size=896,
    swapped_ffn=True, types=F16)
_E_TOWER = TowerSpec(
    "gemma4v", layers=2, width=768, heads=12, ffn=3072, patch=16, image_size=224,
    positions=10240, clamps=True, audio="gemma4a", types=BF16)
_GEMMA4_TOWER = replace(
    _E_TOWER, width=1152, heads=16, ffn=4304, clamps=False, audio="", std_bias=54000)
_UNIFIED = TowerSpec(
    "gemma4uv", layers=0, width=3840, heads=0, ffn=0, patch=16, image_size=224, positions=1120,
    audio="gemma4ua", types=BF16)
_QWEN25_TOWER = TowerSpec(
    "qwen2.5vl_merger", layers=2, width=1280, heads=16, ffn=3420, patch=14, image_size=560,
    full_attention_every=2, types=Q8_0)
_QWEN25_OMNI_TOWER = replace(
    _QWEN25_TOWER, projector="qwen2.5o", audio="qwen2a", types=F16,
    metadata={"clip.vision.feed_forward_length": 1280})
_QWEN3_SMALL_TOWER = TowerSpec(
    "qwen3vl_merger", layers=3, width=1024, heads=16, ffn=4096, patch=16, image_size=768,
    positions=2304, deepstack=(0, 1, 2), types=F16)
_QWEN3_TOWER = replace(
    _QWEN3_SMALL_TOWER, layers=2, width=1152, ffn=4304, deepstack=(0,), types=Q8_0)
_QWEN35_TOWER = replace(_QWEN3_SMALL_TOWER, layers=2, deepstack=())
_SMOLVLM2_TOWER = TowerSpec(
    "idefics3", layers=1, width=1152, heads=16, ffn=4304, patch=14, image_size=384, merge=3,
    longest_edge=1536, types=Q8_0)
_QWEN2_TOWER = TowerSpec(
    "qwen2vl_merger", layers=2, width=1280, heads=16, ffn=5120, patch=14, image_size=560,
    types=F16, metadata={"clip.use_gelu": None})
_PIXTRAL_TOWER = TowerSpec(
    "pixtral", layers=2, width=1024, heads=16, ffn=4096, patch=14, image_size=1540, merge=2,
    types=(_EXACT_MERGER, *BF16))
_JOYCAPTION_TOWER = TowerSpec(
    "mlp", layers=2, width=1152, heads=16, ffn=4304, patch=14, image_size=384, swapped_ffn=True,
    types=F16)
_GLM_TOWER = TowerSpec(
    "glm4v", layers=2, width=1024, heads=16, ffn=4096, patch=14, image_size=336,
    types=(_EXACT_MERGER, *Q8_0))

PUBLISHED = {spec.name: spec for spec in (
    PairSpec("gemma3-4b", "Gemma 3 4B", _GEMMA3_4B, _GEMMA3_TOWER),
    PairSpec("gemma3-27b", "Gemma 3 27B", _GEMMA3_27B, _GEMMA3_TOWER),
    PairSpec("gemma4-e2b", "Gemma 4 E2B", _E2B, _E_TOWER),
    PairSpec("gemma4-e4b", "Gemma 4 E4B", _E4B, replace(_E_TOWER, types=Q8_0)),
    PairSpec("gemma4-12b", "Gemma 4 12B", _GEMMA4_12B, _UNIFIED),
    PairSpec("gemma4-26b", "Gemma 4 26B-A4B", _GEMMA4_26B, _GEMMA4_TOWER),
    PairSpec("gemma4-31b", "Gemma 4 31B", _GEMMA4_31B, replace(_GEMMA4_TOWER, types=F16)),
    PairSpec("qwen25vl-3b", "Qwen2.5-VL 3B", _QWEN25_3B, _QWEN25_TOWER),
    PairSpec("qwen25omni-7b", "Qwen2.5-Omni 7B", _QWEN25_OMNI_7B, _QWEN25_OMNI_TOWER),
    PairSpec("qwen3vl-4b", "Qwen3-VL 4B", _QWEN3_4B, _QWEN3_SMALL_TOWER),
    PairSpec("qwen3vl-30b", "Qwen3-VL 30B-A3B", _QWEN3_30B, _QWEN3_TOWER),
    PairSpec("qwen3omni-30b", "Qwen3-Omni 30B-A3B", _QWEN3_OMNI,
             replace(_QWEN3_TOWER, deepstack=(), audio="qwen3a", types=BF16)),
    PairSpec("qwen35-0.8b", "Qwen3.5 0.8B", _QWEN35_08B,
             replace(_QWEN35_TOWER, width=768, heads=12, ffn=3072)),
    PairSpec("qwen35-4b", "Qwen3.5 4B", _QWEN35_4B, _QWEN35_TOWER),
    PairSpec("qwen35-27b", "Qwen3.5 27B", _QWEN35_27B, replace(_QWEN3_TOWER, deepstack=())),
    PairSpec("qwen35-35b", "Qwen3.5 35B-A3B", _QWEN35_35B, replace(_QWEN3_TOWER, deepstack=())),
    PairSpec("smolvlm2-2.2b", "SmolVLM2 2.2B", _SMOLVLM2, _SMOLVLM2_TOWER),
    PairSpec("qwen2vl-2b", "Qwen2-VL 2B", _QWEN2_2B, _QWEN2_TOWER),
    PairSpec("ministral3-3b", "Ministral 3 3B", _MINISTRAL_3B, _PIXTRAL_TOWER),
    PairSpec("mistral-small-24b", "Mistral Small 3", _MISTRAL_SMALL,
             replace(_PIXTRAL_TOWER, types=(_EXACT_MERGER, *F16))),
    PairSpec("joycaption", "JoyCaption", _JOYCAPTION, _JOYCAPTION_TOWER),
    PairSpec("lightonocr-1b", "LightOnOCR", _LIGHTON,
             replace(_PIXTRAL_TOWER, projector="lightonocr", types=(_EXACT_MERGER, *Q8_0))),
    PairSpec("glm-ocr", "GLM-OCR", _GLM_OCR, _GLM_TOWER),
)}
# fmt: on
