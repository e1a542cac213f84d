"""Whether a decoder and an mmproj belong together, judged by what the files hold."""

from __future__ import annotations

import re
import struct
from pathlib import Path

from gguf import GGUFValueType

from mlx_vischat.audio.families import AudioFamily, audio_projector, find_audio_family
from mlx_vischat.errors import PairMismatchError, UnsupportedModelError
from mlx_vischat.hub.aliases import ALIASES
from mlx_vischat.vision.families import Family, find_family, has_vision, is_mmproj, projector_type
from mlx_vischat.weights.gguf_file import GGUFFile

PEEK_BYTES = 1 << 16
_DEEPSTACK_LAYER = re.compile(r"v\.deepstack\.\d+\.fc1\.weight")


def peek(path: Path, count: int = PEEK_BYTES) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(count)
    except OSError:
        return b""


def starts_like_mmproj(start: bytes) -> bool:
    """`is_mmproj` from a file's first PEEK_BYTES, where writers put the general.* keys."""
    marks = _stored("general.architecture", "clip"), _stored("general.type", "mmproj")
    return any(mark in start for mark in marks)


def _stored(key: str, value: str) -> bytes:
    return key.encode() + struct.pack("<IQ", GGUFValueType.STRING, len(value)) + value.encode()


def _main_family(mmproj: GGUFFile) -> Family | AudioFamily | None:
    return find_family(mmproj) if has_vision(mmproj) else find_audio_family(mmproj)


def row_width(mmproj: GGUFFile) -> int | None:
    """The width of the rows that it makes, or None if its projector is not known here."""
    family = _main_family(mmproj)
    if family is None or family.output_tensor not in mmproj.tensors:
        return None
    slices = 1 + sum(bool(_DEEPSTACK_LAYER.fullmatch(name)) for name in mmproj.tensors)
    return mmproj.tensors[family.output_tensor].shape[family.output_axis] * slices


def pair_problem(decoder: GGUFFile, mmproj: GGUFFile) -> str | None:
    """Why the two can't work together. An unknown projector is for the loader to refuse."""
    if is_mmproj(decoder):
        return "both are mmproj files" if is_mmproj(mmproj) else "they are swapped"
    if not is_mmproj(mmproj):
        return "neither is an mmproj file"
    name = projector_type(mmproj) if has_vision(mmproj) else audio_projector(mmproj)
    architecture, family = decoder.architecture, _main_family(mmproj)
    if family is None and not has_vision(mmproj):
        if mmproj.metadata.get("clip.has_audio_encoder"):
            return f"the mmproj encodes audio only, and its projector {name!r} is not supported"
        return "the mmproj has no vision encoder"
    if family is None:
        return None
    if architecture not in family.architectures:
        return (
            f"a {name} projector needs a {' or '.join(family.architectures)} decoder, "
            f"and this decoder's architecture is {architecture!r}"
        )
    made = row_width(mmproj)
    if made is None:
        return f"the mmproj lacks the tensor {family.output_tensor}"
    width = decoder.integer(f"{architecture}.embedding_length")
    slices = 1 + decoder.integer(f"{architecture}.n_deepstack_layers", 0, minimum=0)
    slices = slices if has_vision(mmproj) else 1  # Sound has no deepstack.
    if made != width * slices:
        detail = f" ({width} x {slices}, with deepstack)" if slices > 1 else ""
        return f"the mmproj makes rows {made} wide, and the decoder takes {width * slices}{detail}"
    return None


def check_pair(decoder: GGUFFile, mmproj: GGUFFile) -> None:
    if problem := pair_problem(decoder, mmproj):
        raise PairMismatchError(
            f"{decoder.path} (as the decoder) and {mmproj.path} (as the mmproj) are not a pair: "
            f"{problem}. Give the decoder first, then the mmproj that was published with it."
        )


def refuse_ollama_layout(file: GGUFFile) -> GGUFFile:
    """Returns the file. Raises UnsupportedModelError for Ollama's decoders with a tower inside."""
    # Its keys prove nothing: Google's Gemma 3 QAT files have them too, without the tensors.
    if is_mmproj(file) or not any(name.startswith("v.") for name in file.tensors):
        return file
    # Ollama's qwen25vl is qwen2vl to llama.cpp, and qwen2.5-vl among the aliases.
    alike = [
        name
        for name, alias in ALIASES.items()
        if file.architecture in (alias.architecture, re.sub(r"-\d+b$|\W", "", name))
    ]
    nearest = min(
        alike, key=lambda name: abs(ALIASES[name].download_bytes - file.nbytes), default=""
    )
    example = f", such as {ALIASES[nearest].repo} (-m {nearest})" if nearest else ""
    raise UnsupportedModelError(
        f"{file.path} is in Ollama's layout, with the vision tower inside the decoder's file and "
        f"keys of its own. Use a decoder and mmproj made for llama.cpp{example}. "
        "`vischat models` lists some."
    )
