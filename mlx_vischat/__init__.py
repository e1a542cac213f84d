"""Vision chat on MLX, straight from llama.cpp's GGUF decoder and mmproj files."""

import sys
from importlib.metadata import version
from pathlib import Path

try:
    import mlx.core  # noqa: F401
except ImportError as error:
    _NEEDS_MLX = (
        f"mlx-vischat needs MLX, which did not load ({error}). Install it with an arm64 Python on "
        "an Apple silicon Mac (not under Rosetta), or on Linux. "
        "vischat-conformance works without it."
    )
    # The command cannot catch this itself, as importing it runs this file first.
    if Path(sys.argv[0]).stem == "vischat" or sys.orig_argv[1:3] == ["-m", __name__]:
        sys.exit(f"error: {_NEEDS_MLX}")
    raise ImportError(_NEEDS_MLX, name="mlx") from error

from mlx_vischat.api.chat import Chat, ChatRenderer, create_chat, create_chat_renderer
from mlx_vischat.api.loading import load, load_audio_embedder, load_model, load_vision_embedder
from mlx_vischat.api.locating import Detection, draw_boxes
from mlx_vischat.api.model import ForwardOutput, Model
from mlx_vischat.api.pair import Pair
from mlx_vischat.api.reply import Reply, Score
from mlx_vischat.api.session import Session
from mlx_vischat.audio.embedder import AudioEmbedder
from mlx_vischat.caption.api import Captioner, caption_pictures
from mlx_vischat.caption.outputs.targets import Outputs
from mlx_vischat.caption.run import CaptionResult
from mlx_vischat.caption.wording import Wording
from mlx_vischat.documents.document import Document
from mlx_vischat.engine.params import SamplingParams
from mlx_vischat.errors import (
    ContextOverflowError,
    GPUTimeoutError,
    ImageError,
    IncompleteReplyError,
    InvalidInputError,
    MemoryLimitError,
    ModelFileError,
    ModelNotFoundError,
    OutputError,
    PairMismatchError,
    TemplateError,
    UnreadableValueError,
    UnsupportedModelError,
    VischatError,
)
from mlx_vischat.hub.resolve import DEFAULT_MODEL
from mlx_vischat.media.image.decode import VisionImage, load_image_rgb
from mlx_vischat.media.pages import load_pages
from mlx_vischat.media.sound import Audio, load_audio
from mlx_vischat.media.video.clip import VisionVideo, load_video
from mlx_vischat.prompt.layout import Rows, concat_rows
from mlx_vischat.prompt.prompter import MEDIA_MARKER
from mlx_vischat.text.message import ToolCall
from mlx_vischat.tuning.report import TuneResult
from mlx_vischat.tuning.run import tune
from mlx_vischat.vision.embedder import VisionEmbedder
from mlx_vischat.vision.soft_tokens import SoftTokens

__version__ = version("mlx-vischat")

__all__ = [
    "DEFAULT_MODEL",
    "MEDIA_MARKER",
    "Audio",
    "AudioEmbedder",
    "CaptionResult",
    "Captioner",
    "Chat",
    "ChatRenderer",
    "ContextOverflowError",
    "Detection",
    "Document",
    "ForwardOutput",
    "GPUTimeoutError",
    "ImageError",
    "IncompleteReplyError",
    "InvalidInputError",
    "MemoryLimitError",
    "Model",
    "ModelFileError",
    "ModelNotFoundError",
    "OutputError",
    "Outputs",
    "Pair",
    "PairMismatchError",
    "Reply",
    "Rows",
    "SamplingParams",
    "Score",
    "Session",
    "SoftTokens",
    "TemplateError",
    "ToolCall",
    "TuneResult",
    "UnreadableValueError",
    "UnsupportedModelError",
    "VischatError",
    "VisionEmbedder",
    "VisionImage",
    "VisionVideo",
    "Wording",
    "caption_pictures",
    "concat_rows",
    "create_chat",
    "create_chat_renderer",
    "draw_boxes",
    "load",
    "load_audio",
    "load_audio_embedder",
    "load_image_rgb",
    "load_model",
    "load_pages",
    "load_video",
    "load_vision_embedder",
    "tune",
]
