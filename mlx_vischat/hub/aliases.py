"""Short names for good models of each family."""

from __future__ import annotations

from dataclasses import dataclass
from difflib import get_close_matches


@dataclass(frozen=True)
class Alias:
    """The sizes are those of the files that a name with no quant chooses, to about 0.1 GB."""

    repo: str
    architecture: str
    decoder_gb: float
    mmproj_gb: float
    checkpoint_gb: float | None = None
    """The download, if it is a checkpoint from which the pair is imported."""
    run_with_real_weights: bool = False

    @property
    def download_bytes(self) -> int:
        return round((self.checkpoint_gb or self.decoder_gb + self.mmproj_gb) * 1e9)


ALIASES = {
    "smolvlm-256m": Alias("HuggingFaceTB/SmolVLM-256M-Instruct", "llama", 0.3, 0.2, 0.5, True),
    "smolvlm2-500m": Alias(
        "HuggingFaceTB/SmolVLM2-500M-Video-Instruct", "llama", 0.8, 0.2, 2.0, True
    ),
    "granite-docling": Alias("ibm-granite/granite-docling-258M", "llama", 0.3, 0.2, 0.5, True),
    "gemma3-4b": Alias("ggml-org/gemma-3-4b-it-GGUF", "gemma3", 2.5, 0.9),
    "gemma3-12b": Alias("ggml-org/gemma-3-12b-it-GGUF", "gemma3", 7.3, 0.9),
    "gemma3-27b": Alias("ggml-org/gemma-3-27b-it-GGUF", "gemma3", 16.5, 0.9),
    "gemma4-e2b": Alias("unsloth/gemma-4-E2B-it-GGUF", "gemma4", 3.1, 1.0),
    "gemma4-e4b": Alias("unsloth/gemma-4-E4B-it-GGUF", "gemma4", 5.0, 1.0),
    "gemma4-12b": Alias("unsloth/gemma-4-12b-it-GGUF", "gemma4", 7.1, 0.2),
    "gemma4-26b-a4b": Alias("unsloth/gemma-4-26B-A4B-it-GGUF", "gemma4", 16.9, 1.2),
    "gemma4-31b": Alias("unsloth/gemma-4-31B-it-GGUF", "gemma4", 18.3, 1.2),
    "qwen2-vl-2b": Alias("ggml-org/Qwen2-VL-2B-Instruct-GGUF", "qwen2vl", 1.0, 1.3),
    "qwen2-vl-7b": Alias("ggml-org/Qwen2-VL-7B-Instruct-GGUF", "qwen2vl", 4.7, 1.4),
    "qwen2.5-vl-3b": Alias("ggml-org/Qwen2.5-VL-3B-Instruct-GGUF", "qwen2vl", 1.9, 1.3),
    "qwen2.5-vl-7b": Alias("ggml-org/Qwen2.5-VL-7B-Instruct-GGUF", "qwen2vl", 4.7, 1.4),
    "qwen3-vl-2b": Alias("Qwen/Qwen3-VL-2B-Instruct-GGUF", "qwen3vl", 1.1, 0.8),
    "qwen3-vl-4b": Alias("Qwen/Qwen3-VL-4B-Instruct-GGUF", "qwen3vl", 2.5, 0.8),
    "qwen3-vl-8b": Alias("Qwen/Qwen3-VL-8B-Instruct-GGUF", "qwen3vl", 5.0, 1.2),
    "qwen3-vl-30b-a3b": Alias("Qwen/Qwen3-VL-30B-A3B-Instruct-GGUF", "qwen3vlmoe", 18.6, 1.1),
    "qwen3.5-0.8b": Alias("unsloth/Qwen3.5-0.8B-GGUF", "qwen35", 0.5, 0.2),
    "qwen3.5-2b": Alias("unsloth/Qwen3.5-2B-GGUF", "qwen35", 1.3, 0.7),
    "qwen3.5-4b": Alias("unsloth/Qwen3.5-4B-GGUF", "qwen35", 2.7, 0.7),
    "qwen3.5-9b": Alias("unsloth/Qwen3.5-9B-GGUF", "qwen35", 5.7, 0.9),
    "qwen3.5-27b": Alias("unsloth/Qwen3.5-27B-GGUF", "qwen35", 16.7, 0.9),
    "qwen3.5-35b-a3b": Alias("unsloth/Qwen3.5-35B-A3B-GGUF", "qwen35moe", 22.0, 0.9),
    "qwen3.6-27b": Alias("unsloth/Qwen3.6-27B-GGUF", "qwen35", 16.8, 0.9),
    "qwen3.6-35b-a3b": Alias("unsloth/Qwen3.6-35B-A3B-GGUF", "qwen35moe", 22.1, 0.9),
    "ministral3-3b": Alias("mistralai/Ministral-3-3B-Instruct-2512-GGUF", "mistral3", 2.1, 0.8),
    "ministral3-8b": Alias("mistralai/Ministral-3-8B-Instruct-2512-GGUF", "mistral3", 5.2, 0.9),
    "ministral3-14b": Alias("mistralai/Ministral-3-14B-Instruct-2512-GGUF", "mistral3", 8.2, 0.9),
    "mistral-small3.2": Alias(
        "unsloth/Mistral-Small-3.2-24B-Instruct-2506-GGUF", "llama", 14.3, 0.9
    ),
    "pixtral-12b": Alias("ggml-org/pixtral-12b-GGUF", "llama", 7.5, 0.9),
    "joycaption": Alias(
        "concedo/llama-joycaption-beta-one-hf-llava-mmproj-gguf", "llama", 4.9, 0.9
    ),
    "lightonocr": Alias("ggml-org/LightOnOCR-2-1B-GGUF", "qwen3", 0.6, 0.8),
    "glm-ocr": Alias("ggml-org/GLM-OCR-GGUF", "glm4", 1.0, 0.5),
}


def expand(name: str) -> str:
    """The hub name that an alias or alias:quant stands for. Any other name is unchanged."""
    alias, colon, quant = name.partition(":")
    return ALIASES[alias.lower()].repo + colon + quant if alias.lower() in ALIASES else name


def suggestion(name: str) -> str:
    """A sentence that offers the nearest alias, or "". Ollama's gemma3:4b is near gemma3-4b."""
    near = get_close_matches(name.lower().replace(":", "-"), ALIASES, n=1, cutoff=0.7)
    return f" Did you mean {near[0]}?" if near else ""
