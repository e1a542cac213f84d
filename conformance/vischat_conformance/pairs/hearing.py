"""The pairs whose audio towers run: one for each audio projector, and one that only hears."""

from dataclasses import replace

from vischat_conformance.pairs import catalogue
from vischat_conformance.pairs.spec import AudioSpec, PairSpec

# fmt: off
TOWER = AudioSpec(layers=2, width=32, heads=2, ffn=48)
# With heads of 128 values, pairs 61 and 62 turn with the fourth position, which only sound has.
QWEN3 = replace(
    catalogue.QWEN3, dialect="qwen3-audio", layers=2, heads=2, kv_heads=1, head_size=128,
    rope_base=8, sections=(24, 20, 20, 0), deepstack=0)
QWEN3_TOWER = replace(catalogue.QWEN3_TOWER, layers=1, deepstack=(), audio="qwen3a")

HEARING = (
    PairSpec(
        "gemma4e-audio", "Gemma 4 E2B's conformer: clamps, scores at the soft cap, a wrong epsilon",
        replace(catalogue.GEMMA4E, width=48),
        replace(catalogue.GEMMA4E_TOWER, layers=1, audio="gemma4a"),
        replace(TOWER, channels=(8, 4))),
    PairSpec(
        "gemma4uv-audio", "Gemma 4 12B's raw frames, causal where its pictures are not",
        catalogue.GEMMA4, catalogue.GEMMA4UV_TOWER, AudioSpec(layers=0, width=640, heads=0, ffn=0)),
    PairSpec(
        "qwen25omni-audio", "Qwen2.5-Omni's Whisper encoder, beside a vision tower that uses SiLU",
        replace(catalogue.QWEN25, dialect="qwen25omni-audio", layers=2),
        replace(catalogue.QWEN25_TOWER, projector="qwen2.5o", layers=2, audio="qwen2a"), TOWER),
    PairSpec(
        "qwen3omni-audio", "Qwen3-Omni's windowed encoder, and M-RoPE's fourth position",
        QWEN3, QWEN3_TOWER, replace(TOWER, channels=(8,))),
    PairSpec(
        "qwen3omni-asr", "Qwen3-ASR: an mmproj with no vision tower",
        replace(QWEN3, head_size=32, sections=(6, 5, 5, 0)), QWEN3_TOWER,
        replace(TOWER, layers=1, channels=(8,), alone=True)),
)
# fmt: on
