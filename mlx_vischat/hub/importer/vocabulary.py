"""Copy a checkpoint's byte-level BPE vocabulary and chat template into GGUF metadata."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from gguf import GGUFWriter, SpecialVocab, TokenType

from mlx_vischat.hub.importer.checkpoint import read_json, reading
from mlx_vischat.hub.importer.config import unsupported
from mlx_vischat.weights.gguf_header import corrupt

# llama.cpp takes these for control tokens even where a checkpoint does not mark them special.
_LOOKS_SPECIAL = re.compile(r"<\|.*\|>|<unused.*>|<pad>|<mask>")
_SWITCHES = {
    "add_prefix_space": "tokenizer.ggml.add_space_prefix",
    "clean_up_tokenization_spaces": "tokenizer.ggml.clean_spaces",
}


def add_vocabulary(writer: GGUFWriter, folder: Path, size: int) -> None:
    path = folder / "tokenizer.json"
    tokenizer, settings = read_json(path), read_json(folder / "tokenizer_config.json")
    with reading(path):
        if not _splits_like_smollm(tokenizer):
            raise unsupported(folder, "its tokenizer is not SmolLM's")
        entries = _entries(tokenizer)
        if min(entries) < 0 or max(entries) >= size:
            raise corrupt(path, f"its token ids do not fit the model's {size:,} embedding rows")
    rows = [entries.get(index, (f"[PAD{index}]", TokenType.UNUSED)) for index in range(size)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([text for text, _ in rows])
    writer.add_token_types([kind for _, kind in rows])
    # SpecialVocab also reads the template's own file, the only one not yet checked.
    jinja = folder / "chat_template.jinja"
    with reading(jinja if jinja.exists() else jinja.with_suffix(".json")):
        special = SpecialVocab(folder, load_merges=True)
        # SmolVLM2's config.json names a padding token beyond its vocabulary.
        special.special_token_ids = {
            kind: index for kind, index in special.special_token_ids.items() if index < size
        }
        special.add_to_gguf(writer, quiet=True)
    for setting, key in _SWITCHES.items():
        if isinstance(settings.get(setting), bool):
            writer.kv_data[0].pop(key, None)  # a newer gguf has written it, in another order
            writer.add_bool(key, settings[setting])


def _splits_like_smollm(tokenizer: dict[str, Any]) -> bool:
    if tokenizer["model"].get("type", "BPE") != "BPE" or tokenizer.get("normalizer"):
        return False
    splitter = tokenizer.get("pre_tokenizer") or {}
    steps = [step.get("type") for step in splitter.get("pretokenizers", [splitter])]
    if steps == ["ByteLevel"]:
        # Saving through GPT2Tokenizer drops the digit step; the vocabulary still shows it.
        return not any(re.search("[0-9]{2}", token) for token in tokenizer["model"]["vocab"])
    return steps == ["Digits", "ByteLevel"]


def _entries(tokenizer: dict[str, Any]) -> dict[int, tuple[str, TokenType]]:
    entries = {
        index: (text, TokenType.NORMAL) for text, index in tokenizer["model"]["vocab"].items()
    }
    for added in tokenizer.get("added_tokens", []):
        text = added["content"]
        control = _LOOKS_SPECIAL.fullmatch(text) or added.get("special")
        entries[added["id"]] = (text, TokenType.CONTROL if control else TokenType.USER_DEFINED)
    return entries
