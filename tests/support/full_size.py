"""Pairs for speed measurements: seeded ones at full published depth, and a quantised real one."""

import os
from dataclasses import replace

from support.published import F16, PUBLISHED

_QWEN3_VL, _QWEN35, _E2B = (PUBLISHED[name] for name in ("qwen3vl-4b", "qwen35-4b", "gemma4-e2b"))

FULL_SIZE = {
    spec.name: spec
    for spec in (
        replace(
            _QWEN3_VL,
            name="qwen3vl-2b",
            decoder=replace(_QWEN3_VL.decoder, layers=28, width=2048, heads=16, ffn=6144),
            tower=replace(_QWEN3_VL.tower, layers=24, deepstack=(5, 11, 17)),
        ),
        replace(
            _QWEN35,
            name="qwen35-2b",
            decoder=replace(
                _QWEN35.decoder,
                layers=24,
                global_every=4,
                width=2048,
                heads=8,
                kv_heads=2,
                ffn=6144,
                value_heads=16,
            ),
            tower=replace(_QWEN35.tower, layers=24),
        ),
        replace(
            _E2B,
            decoder=replace(_E2B.decoder, layers=35, global_every=5, shared_layers=20),
            tower=replace(_E2B.tower, layers=16, audio="", types=F16),
        ),
    )
}


def quantise(source, target, label):
    """Write `source` again with llama.cpp's quantiser. `label` is a name such as "Q4_K_M"."""
    import llama_cpp

    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{label}")
    assert llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(target), options) == 0
    return target
