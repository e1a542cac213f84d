"""The registry: for each audio projector, its front end, its tower and its place in a prompt."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mlx_vischat.audio import features
from mlx_vischat.audio.gemma4 import Gemma4Conformer, Gemma4RawAudio
from mlx_vischat.audio.qwen import Qwen3AudioTower, WhisperTower
from mlx_vischat.audio.tower import AudioTower
from mlx_vischat.vision.families import family_of_mmproj, has_vision
from mlx_vischat.weights.gguf_file import GGUFFile


@dataclass(frozen=True)
class AudioFamily:
    name: str
    architectures: tuple[str, ...]
    front_end: Callable[[np.ndarray, int], list[np.ndarray]]
    tower: type[AudioTower]
    markers: tuple[str, str]
    output_tensor: str
    output_axis: int = 0
    rows_a_second: int = 25
    turn_rows: int = 1
    """Where a clip's frames and sound take turns in one span, each turn's length in time rows."""
    shares_marker_positions: bool = False
    """Whether that span's two opening markers have one position, and its two closing ones too."""


_GEMMA_MARKERS, _GEMMA_OUTPUT = ("<|audio>", "<audio|>"), "mm.a.input_projection.weight"

AUDIO_FAMILIES = {
    family.name: family
    for family in (
        AudioFamily(
            "gemma4ua",
            ("gemma4",),
            features.raw_frames,
            Gemma4RawAudio,
            _GEMMA_MARKERS,
            _GEMMA_OUTPUT,
        ),
        AudioFamily(
            "gemma4a",
            ("gemma4",),
            features.gemma_log_mel,
            Gemma4Conformer,
            _GEMMA_MARKERS,
            _GEMMA_OUTPUT,
        ),
        AudioFamily(
            "qwen2a",
            ("qwen2vl", "qwen2"),
            features.whisper_pieces,
            WhisperTower,
            ("<|audio_bos|>", "<|audio_eos|>"),
            "mm.a.fc.weight",
            turn_rows=50,
            shares_marker_positions=True,
        ),
        AudioFamily(
            "qwen3a",
            ("qwen3vl", "qwen3vlmoe"),
            features.qwen3_windows,
            Qwen3AudioTower,
            ("<|audio_start|>", "<|audio_end|>"),
            "mm.a.mlp.2.weight",
            rows_a_second=13,
        ),
    )
}


def audio_projector(mmproj: GGUFFile) -> str:
    """The audio projector's name, or "" if the file has no audio tower."""
    if not mmproj.metadata.get("clip.has_audio_encoder"):
        return ""
    name = mmproj.text("clip.audio.projector_type", "") or mmproj.text("clip.projector_type", "")
    return "qwen2a" if name == "qwen2.5o" else name


def find_audio_family(mmproj: GGUFFile) -> AudioFamily | None:
    return AUDIO_FAMILIES.get(audio_projector(mmproj))


def only_hears(mmproj: GGUFFile) -> bool:
    """Whether the file has a supported audio tower and no vision tower, as Qwen3-ASR's has."""
    return not has_vision(mmproj) and find_audio_family(mmproj) is not None


def check_supported(mmproj: GGUFFile) -> None:
    """Raises the error that names the projector, unless one of the file's towers can be run."""
    if not only_hears(mmproj):
        family_of_mmproj(mmproj)
