"""mlx-vlm as a backend, on MLX's default device in float32."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_vlm.models.cache import make_prompt_cache
from mlx_vlm.utils import load, load_image
from PIL import Image

from vischat_conformance import deviations
from vischat_conformance.adapters.checkpoint import (
    CheckpointPair,
    CheckpointSession,
    Inputs,
    Prompt,
)
from vischat_conformance.backend import Trace


class MlxVlm:
    deviations = (
        deviations.GEMMA3_STRETCH,
        deviations.GEMMA3_BLANK_LINES,
        deviations.QWEN2VL_EPSILON,
        deviations.EXIF_ORIENTATION,
    )

    def describe(self) -> str:
        device = mx.default_device().type.name.upper()
        return f"mlx-vlm {version('mlx-vlm')} on MLX {version('mlx')}, {device}, float32"

    def load(
        self, decoder: Path, mmproj: Path, min_tokens: int | None, max_tokens: int | None
    ) -> "MlxVlmPair":
        return MlxVlmPair(decoder, mmproj, min_tokens, max_tokens)


class MlxVlmPair(CheckpointPair):
    """MLX modules have no hooks, so a failure names no layer."""

    def __init__(
        self, decoder: Path, mmproj: Path, min_tokens: int | None, max_tokens: int | None
    ) -> None:
        super().__init__(decoder, mmproj, min_tokens, max_tokens)
        self.model, self.processor = load(str(self.folder))
        config = self.model.config
        self.image_token = getattr(config, "image_token_index", None) or config.image_token_id
        self.row_token = self.image_token
        self._rows: dict[bytes, np.ndarray] = {}

    def open_picture(self, path: Path) -> Image.Image:
        return load_image(path)

    def process(self, image_processor: Any, image: Image.Image) -> Inputs:
        inputs = image_processor(images=[image])
        if isinstance(inputs, tuple):  # Gemma 4's comes with the count of rows
            inputs = inputs[0]
        names = ("pixel_values", "image_grid_thw", "image_position_ids")
        return {name: np.array(inputs[name]) for name in names if name in inputs}

    def tower(self, inputs: Inputs, trace: Trace) -> np.ndarray:
        """Cases share their pictures, and on MLX's CPU backend one can take several seconds."""
        key = b"".join(array.tobytes() for array in inputs.values())
        if key not in self._rows:
            self._rows[key] = self._run_tower(inputs)
        return self._rows[key]

    def _run_tower(self, inputs: Inputs) -> np.ndarray:
        model, pixels = self.model, mx.array(inputs["pixel_values"])
        deepstack = []
        match model.config.model_type:
            case "gemma3":
                patches = model.vision_tower(pixels.transpose(0, 2, 3, 1))[0]
                rows = model.multi_modal_projector(patches)
            case "gemma4":
                rows = model.encode_image(pixels)
            case "gemma4_unified":
                rows = model.get_image_features(pixels, mx.array(inputs["image_position_ids"]))
            case "smolvlm":
                tiles = pixels[0].transpose(0, 2, 3, 1)
                side = tiles.shape[1] // model.config.vision_config.patch_size
                unpadded = mx.ones((len(tiles), side, side), mx.bool_)
                rows = model.connector(model.vision_model(tiles, patch_attention_mask=unpadded)[0])
            case "qwen2_5_vl":
                rows = model.vision_tower(pixels, mx.array(inputs["image_grid_thw"]))
            case _:
                rows, deepstack = model.vision_tower(pixels, mx.array(inputs["image_grid_thw"]))
        return np.array(mx.concatenate([rows.reshape(-1, rows.shape[-1]), *deepstack], axis=1))

    def mrope_positions(self, prompt: Prompt) -> np.ndarray | None:
        if not hasattr(self.model.language_model, "get_rope_index"):
            return None
        grids = mx.array(prompt.patch_grids) if prompt.views else None
        positions, _ = self.model.language_model.get_rope_index(mx.array(prompt.ids), grids)
        return np.broadcast_to(np.array(positions), (3, *prompt.ids.shape))

    def start(self, trace: Trace) -> "MlxVlmSession":
        return MlxVlmSession(self)


class MlxVlmSession(CheckpointSession):
    """Makes the two calls of mlx-vlm's `generate_step`: the embeddings, then the decoder."""

    def __init__(self, pair: MlxVlmPair) -> None:
        super().__init__(pair)
        self.cache = make_prompt_cache(pair.model.language_model)

    def forward(self, new: Prompt, whole: Prompt, positions: np.ndarray | None) -> np.ndarray:
        inputs = self._embed(new) if new.views else {}
        if positions is not None:
            inputs["position_ids"] = mx.array(positions)
        decoder = self.pair.model.language_model
        output = decoder(mx.array(new.ids), cache=self.cache, logits_to_keep=1, **inputs)
        return np.array(output.logits[0, -1])

    def _embed(self, prompt: Prompt) -> dict[str, Any]:
        config = self.pair.model.config
        rows, *deepstack = map(mx.array, prompt.slices(config.text_config.hidden_size))
        side = config.vision_config.patch_size
        inputs = self.pair.model.get_input_embeddings(
            mx.array(prompt.ids),
            mx.ones((1, 1, 3, side, side)),  # not encoded, but without pixels the rows are ignored
            cached_image_features=rows[None] if config.model_type == "gemma3" else rows,
            image_grid_thw=mx.array(prompt.patch_grids),
        ).to_dict()
        inputs["mm_token_type_ids"] = mx.array(prompt.is_picture)
        if deepstack:  # cached features carry none
            inputs["deepstack_visual_embeds"] = deepstack
        return inputs
