"""One pair for each family with its published sliding window and picture sizes.

Widths stay tiny and layers few, so that thousands of rows take seconds.
"""

from dataclasses import replace
from typing import Any

from vischat_conformance.pairs.catalogue import FAMILIES, yarn
from vischat_conformance.pairs.spec import PairSpec

Changes = dict[str, Any]

# Among thousands of keys, soft attention would average a few wrong ones away. With several sharp
# heads, some token of a long reply is sure to lean on any one of them.
_DECODER: Changes = {"layers": 2, "heads": 4, "kv_heads": 1, "context": 32768, "score_std": 3.0}
_TOWER: Changes = {"layers": 1, "heads": 1, "width": 16, "ffn": 24}

_GEMMA = {"layers": 4, "global_every": 2, "window": 1024, "attention_gain": 3.0}
_GEMMA4 = {**_GEMMA, "rope_base": 1e6, "attention_gain": 1.5}
# Small RoPE bases let the x axis, which has the slowest pairs, turn across one picture.
_QWEN25 = {"rope_base": 100}
_QWEN3 = {"rope_base": 1000}
_QWEN35 = {**_QWEN3, "layers": 4, "global_every": 2, "key_heads": 2, "value_heads": 4}
# As published, but for an original context of 16,384, which no case would reach.
_MINISTRAL = yarn("mistral3", 16.0, 2048, yarn_log_multiplier=1.0)
_MINISTRAL["mistral3.attention.temperature_scale"] = 0.1

# Changes to each family's decoder, and to its tower.
_CHANGES: dict[str, tuple[Changes, Changes]] = {
    "gemma3": (
        {**_GEMMA, "metadata": {"gemma3.attention.sliding_window_pattern": 2}},
        {"image_size": 896},
    ),
    "gemma4e": ({**_GEMMA4, "window": 512, "junk_shared_kv": False}, {"positions": 10240}),
    "gemma4moe": (_GEMMA4, {"positions": 10240}),
    "gemma4uv": (_GEMMA4, {"layers": 0, "heads": 0, "width": 48, "ffn": 0}),
    "qwen25vl": (_QWEN25, {"layers": 2}),
    "qwen25omni": (_QWEN25, {"layers": 2, "metadata": {}}),
    "qwen3vl": ({**_QWEN3, "deepstack": 1}, {"deepstack": (0,)}),
    "qwen3vlmoe": ({**_QWEN3, "deepstack": 1}, {"deepstack": (0,)}),
    "qwen3omni": (_QWEN3, {}),
    "qwen35": (_QWEN35, {}),
    "qwen35moe": (_QWEN35, {}),
    "smolvlm": ({"rope_base": 1e5}, {"patch": 16, "image_size": 512, "longest_edge": 2048}),
    "qwen2vl": (_QWEN25, {}),
    "ministral3": ({"rope_base": 1e6, "score_std": 2.5, "metadata": _MINISTRAL}, {}),
    "llava": ({"rope_base": 5e5}, {"image_size": 384, "layers": 2}),
    "lightonocr": ({"rope_base": 1e6}, {"image_size": 1540}),
    "glmocr": (_QWEN25, {}),
}


def _at_full_size(base: PairSpec) -> PairSpec:
    decoder, tower = _CHANGES[base.name]
    return PairSpec(
        f"{base.name}-full",
        f"{base.summary.partition(':')[0]} at the sizes of real use",
        replace(base.decoder, **(_DECODER | decoder)),
        replace(base.tower, **(_TOWER | tower)),
    )


FULL_SIZE = tuple(map(_at_full_size, FAMILIES))
