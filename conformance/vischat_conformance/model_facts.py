"""The little that the suite needs to know about a pair's files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import GGUFReader, TokenType
from gguf.vocab import bytes_to_unicode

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

        if "clip.vision.image_size" not in fields and "clip.audio.projector_type" in fields:
            return MmprojFacts(value("clip.audio.projector_type"), [], [], 0)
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


def read_tokens(decoder: Path) -> tuple[list[bytes], list[int]]:
    """Each token's bytes, and its type."""
    fields = GGUFReader(decoder).fields
    model, tokens, types = (
        fields[f"tokenizer.ggml.{key}"].contents() for key in ("model", "tokens", "token_type")
    )
    byte_of = {letter: bytes([byte]) for byte, letter in bytes_to_unicode().items()}

    def spelled(token: str, kind: int) -> bytes:
        if kind == TokenType.BYTE:
            return bytes.fromhex(token[3:5])
        if model == "gpt2" and kind == TokenType.NORMAL:
            return b"".join(byte_of.get(letter) or letter.encode() for letter in token)
        return token.replace("▁", " ").encode()

    return list(map(spelled, tokens, types)), types
