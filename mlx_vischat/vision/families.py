"""The registry: for each family, its tower, its markers, its video format and its mask."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from mlx_vischat.decoder.config import ARCHITECTURES
from mlx_vischat.errors import PairMismatchError, UnsupportedModelError
from mlx_vischat.kernels.mlx.attention import SpanAttention
from mlx_vischat.vision import boxes, clips
from mlx_vischat.vision.gemma4 import Gemma4Tower, Gemma4Unified
from mlx_vischat.vision.glm import GlmTower
from mlx_vischat.vision.llava import LlavaTower
from mlx_vischat.vision.markers import Brackets, Markers, TileLabels, qwen_stamps
from mlx_vischat.vision.pixtral import LightOnTower, PixtralTower
from mlx_vischat.vision.qwen import Qwen3Tower, Qwen25Tower, QwenTower
from mlx_vischat.vision.siglip import Gemma3Tower, SmolVLMTower
from mlx_vischat.vision.tower import Tower
from mlx_vischat.weights.gguf_file import GGUFFile
from mlx_vischat.weights.loader import Weights


@dataclass(frozen=True)
class Family:
    name: str
    projectors: tuple[str, ...]
    architectures: tuple[str, ...]
    tower: Callable[[Weights], Tower]
    markers: Markers
    video: clips.VideoFormat
    output_tensor: str
    """The projector's last matrix, whose `output_axis` is as long as the decoder is wide."""
    attention: SpanAttention = SpanAttention.CAUSAL
    causal_widths: tuple[int, ...] = ()
    """Widths of the decoders that were trained with causal images, whatever `attention` says."""
    output_axis: int = 0
    grounding: boxes.BoxFormat | None = None
    omni_video: clips.VideoFormat | None = None
    omni_grounding: boxes.BoxFormat | None = None
    """These two are for the family's Omni model, whose mmproj also has an audio encoder."""
    refused: tuple[tuple[str, str], ...] = ()
    """Unsupported models with this projector: a key or tensor that marks each, and its name."""

    @property
    def uses_mrope(self) -> bool:
        return ARCHITECTURES[self.architectures[0]].mrope is not None

    @property
    def is_tiled(self) -> bool:
        return isinstance(self.markers, TileLabels)

    def video_format(self, mmproj: GGUFFile) -> clips.VideoFormat:
        return self.omni_video if self.omni_video and _is_omni(mmproj) else self.video

    def box_format(self, mmproj: GGUFFile) -> boxes.BoxFormat | None:
        return self.omni_grounding if self.omni_video and _is_omni(mmproj) else self.grounding

    def span_attention(self, decoder_width: int) -> SpanAttention:
        return SpanAttention.CAUSAL if decoder_width in self.causal_widths else self.attention


_GEMMA4 = Family(
    "gemma4v",
    ("gemma4v",),
    ("gemma4",),
    Gemma4Tower,
    Brackets((("<|image>", "<image|>"),)),
    clips.GEMMA4,
    "mm.input_projection.weight",
    SpanAttention.SLIDING_LAYERS,
    grounding=boxes.GEMMA4,
)
_QWEN_MARKERS = Brackets(
    (("<|vision_start|>", "<|vision_end|>"), ("<|vision_bos|>", "<|vision_eos|>")), qwen_stamps
)

FAMILIES = (
    Family(
        "gemma3",
        ("gemma3",),
        ("gemma3",),
        Gemma3Tower,
        Brackets((("<start_of_image>", "<end_of_image>"),)),
        clips.STILLS,
        "mm.input_projection.weight",
        SpanAttention.ALL_LAYERS,
        output_axis=-1,
    ),
    # E2B and E4B are causal. No key tells them apart from the larger models.
    replace(_GEMMA4, causal_widths=(1536, 2560)),
    replace(_GEMMA4, name="gemma4uv", projectors=("gemma4uv",), tower=Gemma4Unified),
    Family(
        "qwen2.5vl",
        ("qwen2.5vl_merger", "qwen2.5o"),
        ("qwen2vl",),
        Qwen25Tower,
        _QWEN_MARKERS,
        clips.QWEN25,
        "mm.2.weight",
        grounding=boxes.QWEN25,
        omni_video=clips.QWEN25_OMNI,
    ),
    Family(
        "qwen2vl",
        ("qwen2vl_merger",),
        ("qwen2vl",),
        QwenTower,
        _QWEN_MARKERS,
        clips.QWEN2,
        "mm.2.weight",
        grounding=boxes.QWEN2,
    ),
    Family(
        "qwen3vl",
        ("qwen3vl_merger",),
        ("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"),
        Qwen3Tower,
        _QWEN_MARKERS,
        clips.QWEN3,
        "mm.2.weight",
        grounding=boxes.QWEN3,
        omni_video=clips.QWEN3_OMNI,
        omni_grounding=boxes.QWEN3_OMNI,
    ),
    Family(
        "smolvlm",
        ("idefics3",),
        ("llama",),
        SmolVLMTower,
        TileLabels(),
        clips.SMOLVLM,
        "mm.model.fc.weight",
    ),
    Family(
        "pixtral",
        ("pixtral",),
        ("mistral3", "llama"),
        PixtralTower,
        Brackets((("", "[IMG_END]"),)),
        clips.SIZED_STILLS,
        "mm.2.weight",
    ),
    Family(
        "llava",
        ("mlp",),
        ("llama",),
        LlavaTower,
        Brackets((("", ""),)),
        clips.STILLS,
        "mm.2.weight",
        refused=(("clip.vision.image_grid_pinpoints", "LLaVA 1.6"), ("mm.3.weight", "Yi-VL")),
    ),
    Family(
        "lightonocr",
        ("lightonocr",),
        ("qwen3",),
        LightOnTower,
        Brackets((("<|im_start|>", "<|im_end|>"),)),
        clips.SIZED_STILLS,
        "mm.2.weight",
    ),
    Family(
        "glmocr",
        ("glm4v",),
        ("glm4",),
        GlmTower,
        Brackets((("<|begin_of_image|>", "<|end_of_image|>"),)),
        clips.SIZED_STILLS,
        "mm.down.weight",
        refused=(("v.position_embd.weight", "GLM-4.1V or later"),),
    ),
)


def is_mmproj(file: GGUFFile) -> bool:
    return file.architecture == "clip" or file.metadata.get("general.type") == "mmproj"


def has_vision(mmproj: GGUFFile) -> bool:
    flag = mmproj.metadata.get("clip.has_vision_encoder")
    return any(name.startswith("v.") for name in mmproj.tensors) if flag is None else bool(flag)


def projector_type(file: GGUFFile) -> str:
    """The vision projector's name as stored, or "" if the file gives none."""
    return file.text("clip.projector_type", "") or file.text("clip.vision.projector_type", "")


def _is_omni(mmproj: GGUFFile) -> bool:
    has_audio = bool(mmproj.metadata.get("clip.has_audio_encoder"))
    return has_audio or projector_type(mmproj) == "qwen2.5o"


def find_family(mmproj: GGUFFile) -> Family | None:
    return next((one for one in FAMILIES if projector_type(mmproj) in one.projectors), None)


def family_of_mmproj(file: GGUFFile) -> Family:
    if not is_mmproj(file):
        raise PairMismatchError(
            f"{file.path} is a decoder, not an mmproj. Were the two files swapped?"
        )
    if has_vision(file) and (family := find_family(file)):
        for mark, model in family.refused:
            if mark in file.tensors or np.size(file.metadata.get(mark, ())):
                raise UnsupportedModelError(
                    f"{file.path} has {mark}, so it is of {model}, which is not supported. "
                    "`vischat models` lists some that are."
                )
        return family
    known = ", ".join(name for family in FAMILIES for name in family.projectors)
    cause = f"the projector {projector_type(file)!r}" if has_vision(file) else "no vision encoder"
    raise UnsupportedModelError(
        f"{file.path} has {cause}, which is not supported. Use an mmproj of one of these: {known}."
    )


def families_of_decoder(architecture: str) -> list[Family]:
    """The families that feed this architecture."""
    return [family for family in FAMILIES if architecture in family.architectures]
