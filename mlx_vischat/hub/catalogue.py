"""The GGUF files found in one place, and the choice of a decoder and an mmproj among them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from gguf import dequantize

from mlx_vischat.errors import ModelFileError, ModelNotFoundError, PairMismatchError, VischatError
from mlx_vischat.hub import quant_names
from mlx_vischat.hub.importer.store import import_checkpoint
from mlx_vischat.hub.pairing import (
    pair_problem,
    peek,
    refuse_ollama_layout,
    row_width,
    starts_like_mmproj,
)
from mlx_vischat.hub.quant_names import DECODER_QUANTS, MMPROJ_QUANTS, named_mmproj, with_quant
from mlx_vischat.vision.families import has_vision, is_mmproj
from mlx_vischat.weights.gguf_file import GGUFFile, TensorInfo

# general.* keys that identify a model, the most reliable first.
# Size labels are left out: an mmproj's counts its own weights.
_IDENTITIES = (
    ("uuid",),
    ("name",),
    ("source.repo_url",),
    ("source.url",),
    ("basename", "finetune", "version"),
    ("base_model.0.repo_url",),
    ("base_model.0.name",),
    ("basename",),
)
# Bounds on what storing a row in each type does to it, relative to the row's norm.
_ROUNDING = {"F32": 1e-6, "F16": 2**-10, "BF16": 2**-7, "Q8_0": 0.025}
_COARSE_ROUNDING = 0.25
_UNDERFLOW = 2.0**-17  # what a block can lose when its F16 scale is subnormal
_SAMPLED_ROWS = 8


class Catalogue:
    """`names` are relative to `folder`. Messages call it `place`, by default its path."""

    def __init__(self, folder: Path, names: Iterable[str], place: str = "") -> None:
        self.folder, self.place = folder, place or str(folder)
        self.quant: str | None = None
        """What followed the colon in the model's name."""
        self.decoders: dict[str, GGUFFile] = {}
        self.mmprojs: dict[str, GGUFFile] = {}
        self.broken: dict[str, VischatError] = {}
        self._broken_mmprojs: list[str] = []
        for name in quant_names.group_shards(filter(quant_names.is_gguf_name, names)):
            try:
                file = refuse_ollama_layout(GGUFFile(folder / name))
                if is_mmproj(file):
                    self.mmprojs[name] = file
                elif "token_embd.weight" in file.tensors and not quant_names.is_accessory(name):
                    # Adapters, importance matrices and bare vocabularies have no embeddings.
                    self.decoders[name] = file
            except VischatError as error:
                self.broken[name] = error
                if named_mmproj(name) or starts_like_mmproj(peek(folder / name)):
                    self._broken_mmprojs.append(name)

    @property
    def offers_mmproj(self) -> bool:
        return bool(self.mmprojs or self._broken_mmprojs)

    def decoder(self, mmproj: GGUFFile | None = None) -> GGUFFile:
        if not self.decoders:
            raise self._nothing(
                "decoder", [n for n in self.broken if n not in self._broken_mmprojs]
            )
        names = quant_names.without_drafts(self._selected(list(self.decoders), self.quant))
        mmprojs = [mmproj] if mmproj else list(self.mmprojs.values())
        names = [name for name in names if _matching(self.decoders[name], mmprojs)] or names
        best = quant_names.best_quant(names, DECODER_QUANTS)
        if len(best) > 1 or not all(self._one_model(best[0], name) for name in names):
            raise ModelNotFoundError(
                f"{self.place} holds several models. Give the path of one:"
                + _bullets(str(self.decoders[name].path) for name in names)
            )
        return self.decoders[best[0]]

    def mmproj(self, decoder: GGUFFile | None = None, quant: str | None = None) -> GGUFFile:
        if not self.mmprojs:
            raise self._nothing("mmproj", self._broken_mmprojs)
        if (
            quant
            and not with_quant(list(self.mmprojs), quant)
            and with_quant(list(self.decoders), quant)
        ):
            quant = None  # it selects a decoder, so any mmproj will do
        found = [self.mmprojs[name] for name in self._selected(list(self.mmprojs), quant)]
        if decoder is None:
            fitting = list(filter(has_vision, found)) or found
        elif not (fitting := _named_like(decoder, _matching(decoder, found, or_unknown=True))):
            problems = [f"{file.path}: {pair_problem(decoder, file)}" for file in found]
            raise PairMismatchError(
                f"No mmproj in {self.place} fits {decoder.path}. Give the one that was published "
                "with it (--mmproj)." + _bullets([*problems, *map(str, self.broken.values())])
            )
        best = min(fitting, key=_precision_rank)
        if not all(_same_weights(best, file) for file in fitting if file is not best):
            raise ModelNotFoundError(
                f"{self.place} holds the mmproj files of several models, and their metadata does "
                f"not say which is meant{f' for {decoder.path}' if decoder else ''}. "
                "Give one (--mmproj):" + _bullets(str(file.path) for file in fitting)
            )
        return best

    def _selected(self, names: list[str], quant: str | None) -> list[str]:
        if quant is None:
            return names
        if selected := with_quant(names, quant):
            return selected
        if broken := with_quant(list(self.broken), quant):
            raise self.broken[broken[0]]
        raise quant_names.unknown_quant(self.place, quant, names)

    def _one_model(self, first: str, second: str) -> bool:
        alike = quant_names.without_quant(first) == quant_names.without_quant(second)
        return alike and _layout(self.decoders[first]) == _layout(self.decoders[second])

    def _nothing(self, kind: str, suspects: list[str]) -> VischatError:
        if suspects:
            return ModelFileError(
                f"{self.place} holds no readable {kind}:"
                + _bullets(str(self.broken[name]) for name in suspects)
            )
        return ModelNotFoundError(
            f"{self.place} holds no GGUF {kind} and no safetensors checkpoint. "
            f"Give the {kind} file, or the folder or repository that holds it."
        )


def imported_catalogue(place: str, checkpoint: Path) -> Catalogue:
    decoder, mmproj = import_checkpoint(checkpoint)
    return Catalogue(decoder.parent, [decoder.name, mmproj.name], place)


def _matching(
    decoder: GGUFFile, mmprojs: list[GGUFFile], *, or_unknown: bool = False
) -> list[GGUFFile]:
    """The mmprojs that fit, those that see first. With `or_unknown`, last the unknown kinds."""
    possible = [file for file in mmprojs if pair_problem(decoder, file) is None]
    certain = [file for file in possible if row_width(file) is not None]
    return list(filter(has_vision, certain)) or certain or (possible if or_unknown else [])


def _precision_rank(mmproj: GGUFFile) -> int:
    """By the type of most of its matrices. F32 counts last, since every precision mixes it in."""
    counts = Counter(tensor.type.name for tensor in mmproj.tensors.values())
    kind = max(counts, key=lambda name: (name != "F32", counts[name]), default="F32")
    return MMPROJ_QUANTS.index(kind) if kind in MMPROJ_QUANTS else len(MMPROJ_QUANTS)


def _bullets(lines: Iterable[str]) -> str:
    return "".join(f"\n  {line}" for line in lines)


def _named_like(decoder: GGUFFile, mmprojs: Sequence[GGUFFile]) -> list[GGUFFile]:
    """The mmproj files whose general.* metadata agrees best with the decoder's; all, if none do."""
    agreeing = list(mmprojs)
    for keys in _IDENTITIES:
        wanted = _identity(decoder, keys)
        if wanted[0]:
            agreeing = [file for file in agreeing if _identity(file, keys) == wanted] or agreeing
    return agreeing


def _same_weights(first: GGUFFile, second: GGUFFile) -> bool:
    """Whether a sample of every tensor agrees, as far as the two files' types allow."""
    return _layout(first) == _layout(second) and all(
        _same_values(tensor, second.tensors[name]) for name, tensor in first.tensors.items()
    )


def _identity(file: GGUFFile, keys: Sequence[str]) -> list[str]:
    values = (str(file.metadata.get(f"general.{key}", "")) for key in keys)
    return [re.sub(r"[\s_-]", "", value).casefold() for value in values]


def _layout(file: GGUFFile) -> tuple[str, dict[str, tuple[int, ...]]]:
    return file.architecture, {name: tensor.shape for name, tensor in file.tensors.items()}


def _same_values(first: TensorInfo, second: TensorInfo) -> bool:
    rows = _sample(first), _sample(second)
    if first.type == second.type and np.array_equal(*rows):
        return True
    try:
        a, b = dequantize(rows[0], first.type).astype(np.float64), dequantize(rows[1], second.type)
    except NotImplementedError:
        return False
    rounding = sum(_ROUNDING.get(tensor.type.name, _COARSE_ROUNDING) for tensor in (first, second))
    allowed = rounding * np.linalg.norm(a) + _UNDERFLOW * np.sqrt(a.size)
    return bool(np.linalg.norm(a - b) <= allowed)


def _sample(tensor: TensorInfo) -> np.ndarray:
    rows = tensor.data.reshape(-1, tensor.data.shape[-1])
    return np.ascontiguousarray(rows[:: max(1, len(rows) // _SAMPLED_ROWS)])
