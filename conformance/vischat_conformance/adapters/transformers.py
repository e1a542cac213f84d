"""Hugging Face transformers as a backend, on the CPU in float32."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.image_utils import load_image
from transformers.modeling_outputs import BaseModelOutputWithPooling

from vischat_conformance import deviations
from vischat_conformance.adapters.checkpoint import (
    CheckpointPair,
    CheckpointSession,
    Inputs,
    Prompt,
)
from vischat_conformance.backend import Trace

# The part of an Omni model that writes text.
THINKERS = {
    "qwen2_5_omni": "Qwen2_5OmniThinkerForConditionalGeneration",
    "qwen3_omni_moe": "Qwen3OmniMoeThinkerForConditionalGeneration",
}


class Transformers:
    deviations = (
        deviations.GEMMA3_STRETCH,
        deviations.GEMMA3_BLANK_LINES,
        deviations.OMNI_MARKERS,
        deviations.QWEN2VL_EPSILON,
        deviations.EXIF_ORIENTATION,
    )

    def __init__(self) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()

    def describe(self) -> str:
        return f"transformers {transformers.__version__} on torch {torch.__version__}, CPU, float32"

    def load(
        self, decoder: Path, mmproj: Path, min_tokens: int | None, max_tokens: int | None
    ) -> "TransformersPair":
        return TransformersPair(decoder, mmproj, min_tokens, max_tokens)


class TransformersPair(CheckpointPair):
    def __init__(
        self, decoder: Path, mmproj: Path, min_tokens: int | None, max_tokens: int | None
    ) -> None:
        super().__init__(decoder, mmproj, min_tokens, max_tokens)
        self.processor = transformers.AutoProcessor.from_pretrained(self.folder)
        config = transformers.AutoConfig.from_pretrained(self.folder)
        self.is_omni = config.model_type in THINKERS
        loader = getattr(
            transformers, THINKERS.get(config.model_type, "AutoModelForImageTextToText")
        )
        if self.is_omni:
            config = config.thinker_config
        elif config.model_type == "gemma4":
            _restore_last_layer(config.text_config, self.folder)
        self.model = loader.from_pretrained(self.folder, config=config).requires_grad_(False)
        self.text_config = self.model.config.get_text_config()
        self.image_token = self.row_token = config.image_token_id
        if config.model_type.startswith("gemma4"):
            # Gemma 4 reads the placeholder as padding, even where a random model has written it.
            self.row_token = self.model.config.image_token_id = self.text_config.vocab_size

    def open_picture(self, path: Path) -> Image.Image:
        return load_image(str(path))

    def process(self, image_processor: Any, image: Image.Image) -> Inputs:
        inputs = image_processor([image], return_tensors="pt")
        names = ("pixel_values", "image_grid_thw", "image_position_ids")
        return {name: inputs[name].numpy() for name in names if name in inputs}

    def tower(self, inputs: Inputs, trace: Trace) -> np.ndarray:
        tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
        with ExitStack() as hooks:
            for number, layer in enumerate(self._tower_layers()):
                hook = lambda _, __, rows, n=number: trace(n, _as_rows(rows))  # noqa: E731
                hooks.enter_context(layer.register_forward_hook(hook))
            features = self.model.get_image_features(**tensors, return_dict=True)
        slices = [features.pooler_output, *(features.get("deepstack_features") or ())]
        return np.concatenate([_as_rows(each[0]) for each in slices], axis=1)

    def _tower_layers(self) -> list[torch.nn.Module]:
        for name, module in self.model.named_modules():
            if name.endswith(("visual.blocks", "encoder.layers")):
                return list(module)
        return []

    def mrope_positions(self, prompt: Prompt) -> np.ndarray | None:
        if not hasattr(self.model.model, "get_rope_index"):
            return None
        ids = torch.from_numpy(prompt.ids)
        # An Omni model finds the pictures by their ids.
        types = {} if self.is_omni else {"mm_token_type_ids": torch.from_numpy(prompt.is_picture)}
        positions, _ = self.model.model.get_rope_index(
            ids,
            **types,
            image_grid_thw=torch.from_numpy(prompt.patch_grids) if prompt.views else None,
            attention_mask=torch.ones_like(ids),
        )
        return positions.numpy()

    def start(self, trace: Trace) -> "TransformersSession":
        return TransformersSession(self, trace)


class TransformersSession(CheckpointSession):
    def __init__(self, pair: TransformersPair, trace: Trace) -> None:
        super().__init__(pair)
        self.trace, self.cache = trace, transformers.DynamicCache(config=pair.text_config)

    def forward(self, new: Prompt, whole: Prompt, positions: np.ndarray | None) -> np.ndarray:
        inputs: dict[str, Any] = {"input_ids": torch.from_numpy(new.ids)}
        if positions is not None:
            inputs["position_ids"] = torch.from_numpy(positions)
        if new.views:
            inputs |= self._picture_inputs(new, whole)
        with self._tracing():
            output = self.pair.model(**inputs, cache=self.cache, use_cache=True, logits_to_keep=1)
        return output.logits[0, -1].numpy()

    def _picture_inputs(self, new: Prompt, whole: Prompt) -> dict[str, Any]:
        rows, *deepstack = map(torch.from_numpy, new.slices(self.pair.text_config.hidden_size))
        is_gemma3 = self.pair.model.config.model_type == "gemma3"
        features = BaseModelOutputWithPooling(pooler_output=rows[None] if is_gemma3 else (rows,))
        features.deepstack_features = [(each,) for each in deepstack]
        token_types = "token_type_ids" if is_gemma3 else "mm_token_type_ids"
        return {
            "mm_encoder_outputs": {"image": features},
            token_types: torch.from_numpy(whole.is_picture),
        }

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        """A layer's output is read as the next one's input, so that it includes deepstack."""
        decoder = self.pair.model.get_decoder()
        with ExitStack() as hooks:
            for number, following in enumerate([*decoder.layers[1:], decoder.norm]):
                hook = lambda _, given, n=number: self.trace(n, _as_rows(given[0]))  # noqa: E731
                hooks.enter_context(following.register_forward_pre_hook(hook))
            yield


def _restore_last_layer(text_config: Any, folder: Path) -> None:
    """transformers makes Gemma 4's last layer global, as published. In some pairs it slides."""
    written = json.loads((folder / "config.json").read_text("utf-8"))["text_config"]
    if written["layer_types"][-1] != "full_attention":
        text_config.layer_types = written["layer_types"]
        text_config.per_layer_config = {
            layer: {"head_dim": written["global_head_dim"]}
            for layer, kind in enumerate(written["layer_types"])
            if kind == "full_attention"
        }


def _as_rows(tensor: torch.Tensor) -> np.ndarray:
    return tensor.reshape(-1, tensor.shape[-1]).numpy().copy()
