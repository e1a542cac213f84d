"""Writes a GGUF pair as a Hugging Face checkpoint: the inverse of llama.cpp's converter."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from vischat_conformance.errors import ConformanceError
from vischat_conformance.hf import gemma, qwen, smolvlm
from vischat_conformance.hf.source import GgufFile
from vischat_conformance.hf.tokenizer import sentencepiece_model, tokenizer_files

__all__ = ["write_checkpoint"]

CONVERTERS = {  # by projector type
    "gemma3": gemma.gemma3,
    "gemma4v": gemma.gemma4,
    "gemma4uv": gemma.gemma4_unified,
    "idefics3": smolvlm.smolvlm,
    "qwen2.5vl_merger": qwen.qwen25_vl,
    "qwen2.5o": qwen.qwen25_omni,
    "qwen3vl_merger": qwen.qwen3,
}


class NoLayoutError(ConformanceError):
    """The suite can't write this kind of pair as a checkpoint."""


def write_checkpoint(decoder: Path, mmproj: Path, folder: Path) -> None:
    """Write the pair into `folder`, in float32 and in the layout that its family is published in.

    An audio encoder is left out. Raises ConformanceError if no checkpoint can describe the pair.
    """
    text, vision = GgufFile(decoder), GgufFile(mmproj)
    projector = vision.keys.get("clip.projector_type") or vision["projector_type"]
    if projector not in CONVERTERS:
        raise NoLayoutError(
            f"{mmproj} has the projector {projector!r}, which has no Hugging Face layout here; "
            f"there is one for {', '.join(CONVERTERS)}."
        )
    if text.get("rope.scaling.type") == "yarn":
        raise NoLayoutError(f"{decoder} uses YaRN, which has no Hugging Face layout here.")
    checkpoint = CONVERTERS[projector](text, vision)
    documents: dict[str, Any] = {
        "config.json": checkpoint.config | {"dtype": "float32"},
        "generation_config.json": _generation_config(text),
        "preprocessor_config.json": checkpoint.image_processor,
        "processor_config.json": checkpoint.processor,
        **tokenizer_files(text, checkpoint.named_tokens),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, document in documents.items():
        content = json.dumps(document, indent=1, ensure_ascii=False) + "\n"
        (folder / name).write_text(content, encoding="utf-8")
    (folder / "chat_template.jinja").write_text(text.keys["tokenizer.chat_template"], "utf-8")
    if text.keys["tokenizer.ggml.model"] == "llama":
        (folder / "tokenizer.model").write_bytes(sentencepiece_model(text))
    tensors = {name: np.asarray(array, order="C") for name, array in checkpoint.tensors.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def _generation_config(text: GgufFile) -> dict[str, Any]:
    suppressed = text.keys.get("tokenizer.ggml.suppress_tokens")
    return text.special_ids() | ({"suppress_tokens": suppressed} if suppressed else {})
