"""The GGUF files found in one place, and the choice of a decoder and an mmproj among them."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from mlx_vischat.errors import ModelFileError, ModelNotFoundError, PairMismatchError, VischatError
from mlx_vischat.hub import quant_names
from mlx_vischat.hub.identity import main_type, named_like, same_shapes, same_weights
from mlx_vischat.hub.importer import import_checkpoint
from mlx_vischat.hub.ollama import refuse_ollama_layout
from mlx_vischat.hub.pairing import (
    has_vision,
    is_mmproj,
    pair_problem,
    peek,
    row_width,
    starts_like_mmproj,
)
from mlx_vischat.hub.quant_names import DECODER_QUANTS, MMPROJ_QUANTS, named_mmproj, with_quant
from mlx_vischat.weights.gguf_file import GGUFFile


class Catalogue:
    """Files go by their paths relative to `folder`; `place` is what messages call it."""

    def __init__(self, place: str, folder: Path, names: Iterable[str]) -> None:
        self.place = place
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

    def decoder(self, quant: str | None = None, mmproj: GGUFFile | None = None) -> GGUFFile:
        if not self.decoders:
            raise self._nothing(
                "decoder", [n for n in self.broken if n not in self._broken_mmprojs]
            )
        names = quant_names.without_drafts(self._selected(list(self.decoders), quant))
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
            quant = None  # the name is a whole model's, and its quant the decoder's
        found = [self.mmprojs[name] for name in self._selected(list(self.mmprojs), quant)]
        if decoder is None:
            fitting = list(filter(has_vision, found)) or found
        elif not (fitting := named_like(decoder, _matching(decoder, found, or_unknown=True))):
            problems = [f"{file.path}: {pair_problem(decoder, file)}" for file in found]
            raise PairMismatchError(
                f"No mmproj in {self.place} fits {decoder.path}. Give the one that was published "
                "with it (--mmproj)." + _bullets([*problems, *map(str, self.broken.values())])
            )
        best = min(fitting, key=_precision_rank)
        if not all(same_weights(best, file) for file in fitting if file is not best):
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
        return alike and same_shapes(self.decoders[first], self.decoders[second])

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
    return Catalogue(place, decoder.parent, [decoder.name, mmproj.name])


def _matching(
    decoder: GGUFFile, mmprojs: list[GGUFFile], *, or_unknown: bool = False
) -> list[GGUFFile]:
    """A projector of an unknown kind can't be ruled out, but yields to one that is known to fit."""
    possible = [file for file in mmprojs if pair_problem(decoder, file) is None]
    certain = [file for file in possible if row_width(file) is not None]
    return certain or (possible if or_unknown else [])


def _precision_rank(mmproj: GGUFFile) -> int:
    kind = main_type(mmproj)
    return MMPROJ_QUANTS.index(kind) if kind in MMPROJ_QUANTS else len(MMPROJ_QUANTS)


def _bullets(lines: Iterable[str]) -> str:
    return "".join(f"\n  {line}" for line in lines)
