"""Seeded LoRA adapters for the built-in pairs, laid out as llama.cpp's converter writes them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from vischat_conformance.pairs.decoder import decoder_tensors
from vischat_conformance.pairs.seeded import Tensor, matrix
from vischat_conformance.pairs.spec import PairSpec
from vischat_conformance.pairs.writer import write_gguf

# The size of a change, as a share of its matrix's outputs, before the adapter's scale.
GAIN = 0.25


def write_loras(spec: PairSpec, scales: Sequence[float], folder: Path) -> list[tuple[Path, float]]:
    """A file for each scale. The first has an alpha, and the others have 0, which means none."""
    adapters = []
    for number, scale in enumerate(scales):
        path, alpha = folder / f"lora-{number}-{spec.name}.gguf", 0.0 if number else 12.0
        keys = {
            "general.architecture": spec.decoder.arch,
            "general.type": "adapter",
            "adapter.type": "lora",
            "adapter.lora.alpha": alpha,
            "general.quantization_version": 2,
        }
        folder.mkdir(parents=True, exist_ok=True)
        write_gguf(path, keys, _factors(spec, number, alpha), seed=path.stem, types=(), twin=False)
        adapters.append((path, scale))
    return adapters


def _factors(spec: PairSpec, number: int, alpha: float) -> Iterator[Tensor]:
    """Adapter 0 changes every matrix of the layers, and each later one fewer. Ranks vary."""
    matrices = [
        tensor
        for tensor in decoder_tensors(replace(spec.decoder, mtp_blocks=0))
        # Routers and convolutions are always F32.
        if len(tensor.shape) > 1 and not tensor.always_f32
        if tensor.name.startswith("blk.") or tensor.name == "output.weight"
    ]
    for index, base in enumerate(matrices[:: number + 1]):
        *stack, outputs, inputs = base.shape
        rank = 2 + index % 9
        gain = GAIN * base.std * inputs**0.5 / (alpha / rank or 1)
        yield matrix(f"{base.name}.lora_a", *stack, rank, inputs)
        yield matrix(f"{base.name}.lora_b", *stack, outputs, rank, gain=gain)
