"""`vischat inspect`: what a model is, from its headers alone."""

from __future__ import annotations

import json
from collections import Counter
from contextlib import suppress
from typing import Annotated, Any

import typer

from mlx_vischat.audio.families import audio_projector, only_hears
from mlx_vischat.cli import options
from mlx_vischat.cli.output import note, printable
from mlx_vischat.decoder.config import read_config
from mlx_vischat.errors import ModelNotFoundError, PairMismatchError, VischatError
from mlx_vischat.hub.fit import memory_budget
from mlx_vischat.hub.pairing import pair_problem, refuse_ollama_layout, row_width
from mlx_vischat.hub.resolve import default_model, resolve_decoder, resolve_mmproj, resolve_pair
from mlx_vischat.kernels import Kernels, select_kernels
from mlx_vischat.kernels.device import memory_limit
from mlx_vischat.vision.families import family_of_mmproj, is_mmproj, projector_type
from mlx_vischat.vision.tower import TowerConfig
from mlx_vischat.weights.gguf_file import GGUFFile
from mlx_vischat.weights.loader import Weights, weight_bytes

_SAMPLE_CONTEXT = 4096


def inspect(
    name: Annotated[
        str | None,
        typer.Argument(metavar="[MODEL]", help="A file, a folder, an alias or a hub name."),
    ] = None,
    second: Annotated[str | None, typer.Argument(metavar="[MMPROJ]")] = None,
    model: options.ModelOption = None,
    mmproj: options.MmprojOption = None,
    dtype: options.DtypeOption = None,
    max_image_tokens: options.UnusedCount = None,
    max_tokens: options.UnusedCount = None,
    temperature: options.UnusedNumber = None,
    seed: options.UnusedCount = None,
    as_json: options.JsonOption = False,
) -> None:
    """Show a model's family, sizes, tensor types and memory, and whether the pair matches."""
    kernels = select_kernels(dtype=dtype)
    files, problems = _open(name or model or default_model(), second or mmproj, kernels)
    report: dict[str, Any] = {}
    for file in files:
        role = "mmproj" if is_mmproj(file) else "decoder"
        section = report[f"second_{role}" if role in report else role] = {"path": str(file.path)}
        try:
            section |= _mmproj_facts(file) if is_mmproj(file) else _decoder_facts(file, kernels)
        except VischatError as error:
            problems.append(str(error))
        section |= _storage_facts(file, kernels)
    report["memory"] = {
        "on": kernels.describe(),
        "weights_bytes": sum(weight_bytes(file, kernels) for file in files),
        "available_bytes": memory_limit(),
    }
    with suppress(VischatError):  # It is among the problems already.
        budget = memory_budget(files, kernels)
        report["memory"] |= {"needed_bytes": budget.needed, "scratch_bytes": budget.scratch}
    if len(files) == 2 and (problem := pair_problem(*files)):
        problems.append(f"The files are not a pair: {problem}.")
    report["pair"] = {"matches": len(files) == 2 and not problems, "problems": problems}
    print(json.dumps(report, indent=2) if as_json else printable(_as_text(report)))
    for problem in problems:
        note(f"error: {problem}")
    raise typer.Exit(1 if problems else 0)


def _open(model: str, mmproj: str | None, kernels: Kernels) -> tuple[list[GGUFFile], list[str]]:
    """Both files if they can be found, even if they don't match; else the one that was named."""
    first = GGUFFile(model) if model.lower().endswith(".gguf") else None
    if mmproj is not None:
        second = GGUFFile(mmproj if mmproj.lower().endswith(".gguf") else resolve_mmproj(mmproj))
        return [first or GGUFFile(resolve_decoder(model)), second], []
    if first is not None and is_mmproj(first):
        return [first], []
    try:
        paths = resolve_pair(model, None, kernels)
    except (ModelNotFoundError, PairMismatchError) as error:
        return [first or GGUFFile(resolve_decoder(model))], [str(error)]
    return [GGUFFile(path) for path in (paths.decoder, paths.mmproj) if path is not None], []


def _decoder_facts(file: GGUFFile, kernels: Kernels) -> dict[str, Any]:
    config = read_config(refuse_ollama_layout(file))
    attending = config.attention_layers
    shapes = {f"{layer.heads}/{layer.kv_heads} x {layer.head_size}" for layer in attending}
    embeddings = file.tensors.get("token_embd.weight")
    cache_bytes = config.cache_bytes(_SAMPLE_CONTEXT, kernels)
    return {
        "architecture": config.name,
        "layers": len(config.layers),
        "width": config.width,
        "heads": ", ".join(sorted(shapes)),
        "experts": f"{config.experts_used} of {config.experts}" if config.experts else None,
        "sliding_window": max((layer.window or 0 for layer in attending), default=0) or None,
        "vocabulary": embeddings.shape[0] if embeddings else None,
        "context_length": config.context_length,
        "row_width": config.row_width,
        f"cache_at_{_SAMPLE_CONTEXT}_tokens_bytes": cache_bytes,
    }


def _mmproj_facts(file: GGUFFile) -> dict[str, Any]:
    if only_hears(file):
        return {"audio_projector": audio_projector(file), "row_width": row_width(file)}
    family, config = family_of_mmproj(file), TowerConfig.read(file)
    return {
        "family": family.name,
        "projector": projector_type(file),
        "audio_projector": audio_projector(file) or None,
        "layers": config.layers,
        "width": config.width,
        "patch_size": config.patch,
        "row_width": row_width(file),
    }


def _storage_facts(file: GGUFFile, kernels: Kernels) -> dict[str, Any]:
    tensors, plans = file.tensors.values(), Weights(file, kernels).plans().values()
    return {
        "parameters": sum(tensor.size for tensor in tensors),
        "file_bytes": sum(path.stat().st_size for path in file.paths),
        "tensor_types": dict(Counter(tensor.type.name for tensor in tensors).most_common()),
        "held_as": dict(Counter(plan.storage for plan in plans).most_common()),
        "exact_weights": all(plan.exact for plan in plans),
    }


def _as_text(report: dict[str, dict[str, Any]]) -> str:
    lines = []
    for title, facts in report.items():
        lines.append(title.replace("_", " "))
        lines += [
            f"  {key.removesuffix('_bytes').replace('_', ' '):<22}{_as_words(key, value)}"
            for key, value in facts.items()
            if value is not None and key != "problems"
        ]
    return "\n".join(lines)


def _as_words(key: str, value: Any) -> str:
    if key.endswith("_bytes"):
        return f"{value / 1e9:.2f} GB" if value >= 1e9 else f"{value / 1e6:.1f} MB"
    if isinstance(value, dict):
        return ", ".join(f"{count} {name}" for name, count in value.items())
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:,}" if isinstance(value, int) else str(value)
