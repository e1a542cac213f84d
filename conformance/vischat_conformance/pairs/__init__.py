"""Tiny decoder and mmproj pairs, rebuilt from seeds to the same bytes on any platform."""

from pathlib import Path

from vischat_conformance.pairs.catalogue import FAMILIES, QUANTISED, VARIANTS, WORDS
from vischat_conformance.pairs.decoder import decoder_metadata, decoder_tensors
from vischat_conformance.pairs.full_size import FULL_SIZE
from vischat_conformance.pairs.hearing import HEARING
from vischat_conformance.pairs.spec import AudioSpec, DecoderSpec, PairSpec, TowerSpec
from vischat_conformance.pairs.tower import tower_metadata, tower_tensors
from vischat_conformance.pairs.writer import write_gguf

__all__ = ["PAIRS", "AudioSpec", "DecoderSpec", "PairSpec", "TowerSpec", "build_pair", "write_pair"]

PAIRS = {spec.name: spec for spec in FAMILIES + VARIANTS + WORDS + QUANTISED + FULL_SIZE + HEARING}


def build_pair(name: str, directory: str | Path, *, twin: bool = False) -> tuple[Path, Path]:
    """Write the built-in pair `name` into `directory`; return (decoder, mmproj)."""
    return write_pair(PAIRS[name], directory, twin=twin)


def write_pair(spec: PairSpec, directory: str | Path, *, twin: bool = False) -> tuple[Path, Path]:
    """Write a pair of any size; with `twin`, the same weights dequantised to F32."""
    folder = Path(directory)
    folder.mkdir(parents=True, exist_ok=True)
    stem = f"{spec.name}-twin" if twin else spec.name
    decoder, mmproj = folder / f"{stem}.gguf", folder / f"mmproj-{stem}.gguf"
    for path, part, metadata, tensors in (
        (decoder, spec.decoder, decoder_metadata(spec.decoder), decoder_tensors(spec.decoder)),
        (mmproj, spec.tower, tower_metadata(spec), tower_tensors(spec)),
    ):
        keys = {"general.name": spec.name, **metadata, **part.metadata}
        write_gguf(path, keys, tensors, seed=spec.name, types=part.types, twin=twin)
    return decoder, mmproj
