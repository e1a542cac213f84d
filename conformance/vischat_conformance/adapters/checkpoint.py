"""What the adapters for transformers and mlx-vlm share: a checkpoint and its processor."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image

from vischat_conformance.backend import MEDIA_MARKER, VIEW_TOKEN, Part, Trace, View
from vischat_conformance.hf import write_checkpoint

Inputs = Mapping[str, np.ndarray]  # what an image processor returns
MERGE = 2  # Qwen's patches on each side of a row
# The attributes under which each family's image processor takes a picture at the size it has.
NO_RESIZING = {
    "do_resize": False,
    "do_image_splitting": False,
    "min_pixels": 1,
    "max_pixels": 1 << 30,
    "max_soft_tokens": 1120,
}

# What each family's template writes for a picture. The runtime puts its own markers there.
PLACEHOLDERS = (
    "<start_of_image>",
    "<|image|>",
    "<|vision_start|><|image_pad|><|vision_end|>",
    "<|vision_bos|><|IMAGE|><|vision_eos|>",
    "<image>",
)


@dataclass(frozen=True)
class Prompt:
    """Token lists and views as these runtimes take them: a placeholder id for each picture row."""

    ids: np.ndarray  # [1, rows]
    is_picture: np.ndarray  # [1, rows], 0 or 1
    views: list[View]

    @classmethod
    def of(cls, parts: Sequence[Part], row_token: int) -> "Prompt":
        views = [part for part in parts if isinstance(part, View)]
        runs = [[VIEW_TOKEN] * len(p.rows) if isinstance(p, View) else p for p in parts]
        ids = np.array([[token for run in runs for token in run]])
        is_picture = ids == VIEW_TOKEN
        return cls(np.where(is_picture, row_token, ids), is_picture.astype(np.int64), views)

    @property
    def patch_grids(self) -> np.ndarray:
        """Qwen's `image_grid_thw`."""
        return np.array([(1, MERGE * v.grid[1], MERGE * v.grid[0]) for v in self.views])

    def slices(self, width: int) -> list[np.ndarray]:
        """All the views' rows: first the decoder's input, then each deepstack slice."""
        rows = np.concatenate([view.rows for view in self.views], dtype=np.float32)
        return np.split(rows, rows.shape[1] // width, axis=1)


class CheckpointPair(ABC):
    """A pair, converted to a checkpoint in `folder`. A subclass loads it."""

    processor: Any
    image_token: int  # what the processor writes for each row of a picture
    row_token: int  # what the model takes for one

    def __init__(
        self, decoder: Path, mmproj: Path, min_tokens: int | None, max_tokens: int | None
    ) -> None:
        self._scratch = TemporaryDirectory(prefix="vischat-", ignore_cleanup_errors=True)
        self.folder = Path(self._scratch.name)
        write_checkpoint(decoder, mmproj, self.folder)
        path = self.folder / "preprocessor_config.json"
        self._settings = json.loads(path.read_text("utf-8"))
        # Only Qwen's processor takes limits; Gemma 4's has a fixed budget.
        for key, rows in (("min_pixels", min_tokens), ("max_pixels", max_tokens)):
            if rows and key in self._settings:
                self._settings[key] = rows * (MERGE * self._settings["patch_size"]) ** 2
        path.write_text(json.dumps(self._settings), "utf-8")

    @abstractmethod
    def open_picture(self, path: Path) -> Image.Image:
        """The file, as the runtime reads it."""

    @abstractmethod
    def process(self, image_processor: Any, image: Image.Image) -> Inputs:
        """One picture through an image processor."""

    @abstractmethod
    def tower(self, inputs: Inputs, trace: Trace) -> np.ndarray:
        """The rows of all the picture's views, with the deepstack slices side by side."""

    @abstractmethod
    def mrope_positions(self, prompt: Prompt) -> np.ndarray | None:
        """[3, 1, rows] from the runtime's own layout, or None without M-RoPE."""

    def encode(self, picture: Path, trace: Trace) -> list[View]:
        return self._views(self.processor.image_processor, self.open_picture(picture), trace)

    def encode_pixels(self, pixels: np.ndarray, trace: Trace) -> View:
        image_processor = copy(self.processor.image_processor)
        for name, value in NO_RESIZING.items():
            if getattr(image_processor, name, None) is not None:
                setattr(image_processor, name, value)
        return self._views(image_processor, Image.fromarray(pixels), trace)[0]

    def _views(self, image_processor: Any, image: Image.Image, trace: Trace) -> list[View]:
        inputs = _without_padding(self.process(image_processor, image))
        mean, std = self._settings["image_mean"], self._settings["image_std"]
        pixels = np.rint((_as_pictures(inputs) * std + mean) * 255).astype(np.uint8)
        grid = (0, 0)
        if "image_grid_thw" in inputs:
            _, height, width = (inputs["image_grid_thw"][0] // MERGE).tolist()
            grid = (width, height)
        rows = np.split(self.tower(inputs, trace), len(pixels))
        return [View(own, grid, view) for own, view in zip(rows, pixels, strict=True)]

    def tokenize(self, text: str, pictures: Sequence[Path], first: bool) -> list[int]:
        template = (self.folder / "chat_template.jinja").read_text("utf-8")
        placeholder = next(each for each in PLACEHOLDERS if each in template)
        tokenizer = self.processor.tokenizer
        # In use, the chat template writes the BOS.
        bos = tokenizer.decode(tokenizer.encode("")) if first else ""
        ids = self.processor(
            text=[bos + text.replace(MEDIA_MARKER, placeholder)],
            images=[self.open_picture(picture) for picture in pictures] or None,
            add_special_tokens=False,
        )["input_ids"][0]
        tokens = []
        for token, run in groupby(np.array(ids).tolist()):
            tokens += [VIEW_TOKEN] if token == self.image_token else list(run)
        return tokens

    def positions(self, parts: Sequence[Part]) -> np.ndarray:
        prompt = Prompt.of(parts, self.row_token)
        if (positions := self.mrope_positions(prompt)) is None:
            return np.arange(prompt.ids.size).repeat(3).reshape(-1, 3)
        return positions[:, 0].T.astype(np.int64)


class CheckpointSession(ABC):
    """A context. It gives the runtime every position, laid out by the runtime's own function.

    Left to themselves, the models lay out only the pictures of their first call.
    """

    def __init__(self, pair: Any) -> None:
        self.pair = pair
        self._history: list[Part] = []

    @abstractmethod
    def forward(self, new: Prompt, whole: Prompt, positions: np.ndarray | None) -> np.ndarray:
        """The logits after the `new` rows, with which the `whole` context ends."""

    def feed(self, parts: Sequence[Part]) -> np.ndarray:
        new = Prompt.of(parts, self.pair.row_token)
        # A random model's reply may hold picture markers, which are not to be laid out.
        self._history += parts if new.views else [[0] * new.ids.size]
        whole = Prompt.of(self._history, self.pair.row_token)
        positions = self.pair.mrope_positions(whole)
        return self.forward(
            new, whole, None if positions is None else positions[..., -new.ids.size :]
        )


def _without_padding(inputs: Inputs) -> Inputs:
    """Gemma 4 pads a picture's patches up to its budget, which only costs time."""
    if "image_position_ids" not in inputs:
        return inputs
    real = inputs["image_position_ids"][0, :, 0] >= 0
    return {name: inputs[name][:, real] for name in ("pixel_values", "image_position_ids")}


def _as_pictures(inputs: Inputs) -> np.ndarray:
    """[views, height, width, 3], put back together from the family's layout of `pixel_values`."""
    values = inputs["pixel_values"]
    if "image_grid_thw" in inputs:
        _, height, width = inputs["image_grid_thw"][0] // MERGE
        side = round((values.shape[-1] / 6) ** 0.5)  # three colours of two equal frames
        frame = values.reshape(height, width, MERGE, MERGE, 3, 2, side, side)[..., 0, :, :]
        return frame.transpose(0, 2, 5, 1, 3, 6, 4).reshape(1, height * MERGE * side, -1, 3)
    if "image_position_ids" in inputs:
        width, height = inputs["image_position_ids"][0].max(axis=0) + 1
        side = round((values.shape[-1] / 3) ** 0.5)
        patches = values.reshape(height, width, side, side, 3)
        return patches.swapaxes(1, 2).reshape(1, height * side, -1, 3)
    return values.reshape(-1, *values.shape[-3:]).transpose(0, 2, 3, 1)
