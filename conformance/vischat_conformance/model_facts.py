"""The little that the suite needs to know about a user's mmproj file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import GGUFReader

from vischat_conformance.errors import ConformanceError


@dataclass(frozen=True)
class MmprojFacts:
    projector: str
    mean: list[float]
    std: list[float]
    image_size: int


def read_mmproj(path: Path) -> MmprojFacts:
    try:
        with path.open("rb") as file:
            # GGUFReader would spend a minute on a decoder's vocabulary before we could refuse it.
            if b"clip." not in file.read(1 << 16):
                raise ValueError("it has no clip.* keys")
        fields = GGUFReader(path).fields

        def value(key: str) -> Any:
            return fields[key].contents()

        named = "clip.projector_type" in fields and value("clip.projector_type")
        return MmprojFacts(
            named or value("clip.vision.projector_type"),
            value("clip.vision.image_mean")[:3],
            value("clip.vision.image_std")[:3],
            value("clip.vision.image_size"),
        )
    except (OSError, ValueError, KeyError, IndexError) as error:
        raise ConformanceError(
            f"{path} is not a whole vision mmproj file ({error}). "
            "Give the decoder first and its mmproj second."
        ) from error
