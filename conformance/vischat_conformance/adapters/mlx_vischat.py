"""mlx-vischat as a backend. This is the suite's only module that imports MLX."""

from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlx_vischat.api.loading import load
from mlx_vischat.api.pair import Pair
from mlx_vischat.api.session import Session
from mlx_vischat.engine.events import Failed
from mlx_vischat.engine.requests import FeedRequest
from mlx_vischat.engine.sequence import SequenceState
from mlx_vischat.kernels import select_kernels
from mlx_vischat.media.video.clip import VisionVideo
from mlx_vischat.vision.embedder import Prepared, VisionEmbedder
from mlx_vischat.vision.soft_tokens import SoftTokens
from vischat_conformance.backend import VIEW_TOKEN, Clip, Loras, Medium, Part, Sound, Trace, View
from vischat_conformance.deviations import DEVIATIONS
from vischat_conformance.driver import ignore_layers

# bfloat16 keeps 8 bits of each value, as quantised activations do.
PROFILES = {mx.float32: "float32", mx.float16: "half", mx.bfloat16: "quantised"}


class MlxVischat:
    deviations = DEVIATIONS
    video = audio = lora = True

    def __init__(self, kernels: str | None = None, dtype: str | None = "float32") -> None:
        self.kernels, self.dtype = kernels, dtype
        chosen = select_kernels(kernels, dtype)
        self.profile, self._ran = PROFILES[chosen.precision], chosen.describe()

    def describe(self) -> str:
        return f"mlx-vischat on MLX {version('mlx')}: {self._ran}"

    def load(
        self,
        decoder: Path,
        mmproj: Path,
        min_tokens: int | None,
        max_tokens: int | None,
        lora: Loras = (),
    ) -> "MlxPair":
        pair = load(
            decoder,
            mmproj,
            lora=lora,
            kernels=self.kernels,
            dtype=self.dtype,
            min_image_tokens=min_tokens,
            max_image_tokens=max_tokens,
        )
        self._ran = pair.model.kernels.describe()
        return MlxPair(pair)


class MlxPair:
    def __init__(self, pair: Pair) -> None:
        self.pair, self.model = pair, pair.model
        self._stand_ins: dict[Medium, SoftTokens] = {}

    @property
    def embedder(self) -> VisionEmbedder:
        return self.pair.require_embedder()

    def encode(self, picture: Medium, trace: Trace) -> list[View]:
        if isinstance(picture, Sound):
            embedder = self.pair.require_audio_embedder()
            features = np.concatenate(embedder.prepare(picture.path).views)
            rows = embedder.encode_audio(picture.path, trace=_as_numpy(trace)).rows
            return [View(np.array(rows), features=features, is_sound=True)]
        if isinstance(picture, Clip):
            clip = self.embedder.encode_video(_video(picture), trace=_as_numpy(trace))
            return [View(np.array(view.rows), view.grid) for view in clip.views]
        prepared = self.embedder.prepare(picture)
        (soft,) = self.embedder.encode_prepared([prepared], trace=_as_numpy(trace))
        return [
            View(np.array(view.rows), view.grid, pixels)
            for view, pixels in zip(soft.views, prepared.views, strict=True)
        ]

    def encode_pixels(self, pixels: np.ndarray, trace: Trace) -> View:
        prepared = Prepared((pixels,), self.embedder.tower.count_rows(*pixels.shape[1::-1]))
        (soft,) = self.embedder.encode_prepared([prepared], trace=_as_numpy(trace))
        return View(np.array(soft.rows), soft.grid)

    def tokenize(self, text: str, pictures: Sequence[Medium], first: bool) -> list[int]:
        self._stand_ins |= {p: self._stand_in(p) for p in pictures if p not in self._stand_ins}
        parts = self.model.tokenize_mm(text, [self._stand_ins[picture] for picture in pictures])
        tokens = [t for part in parts for t in (part if isinstance(part, list) else [VIEW_TOKEN])]
        # tokenize_mm starts a prompt. What it makes of no text at all is its BOS.
        return tokens if first else tokens[sum(map(len, self.model.tokenize_mm(""))) :]

    def _stand_in(self, picture: Medium) -> SoftTokens:
        """The tiles or times without the rows, so that tokens do not depend on the tower."""
        if isinstance(picture, Sound):
            return self._soft(View(np.zeros((1, self.model.config.width)), is_sound=True))
        prepared = self.embedder.prepare(_video(picture) if isinstance(picture, Clip) else picture)
        rows = mx.zeros((len(prepared.views), self.model.config.row_width))
        if prepared.timeline:
            return SoftTokens(rows, family=self.embedder.family, timeline=prepared.timeline)
        return SoftTokens(rows, tile_grid=prepared.tile_grid, family=self.embedder.family)

    def positions(self, parts: Sequence[Part]) -> np.ndarray:
        return self.model.prompter.prompt(self.engine_parts(parts)).positions.T

    def start(self, trace: Trace) -> "MlxSession":
        return MlxSession(self, self.model.create_session(trace=_as_numpy(trace)))

    def start_batch(self, size: int) -> "MlxBatch":
        return MlxBatch(self, size)

    def engine_parts(self, parts: Sequence[Part]) -> list[list[int] | SoftTokens]:
        return [self._soft(part) if isinstance(part, View) else part for part in parts]

    def _soft(self, view: View) -> SoftTokens:
        if view.is_sound:
            family = self.pair.require_audio_embedder().family
            return SoftTokens(mx.array(view.rows), family=family, seconds=0.0)
        return SoftTokens(mx.array(view.rows), view.grid, family=self.embedder.family)


class MlxSession:
    def __init__(self, pair: MlxPair, session: Session) -> None:
        self.pair, self.session = pair, session

    def feed(self, parts: Sequence[Part]) -> np.ndarray:
        self.session.decode_parts(self.pair.engine_parts(parts))
        return np.array(self.session.logits)


class MlxBatch:
    def __init__(self, pair: MlxPair, size: int) -> None:
        self.pair, self.engine = pair, pair.model.create_engine(size)
        self.states = [SequenceState(pair.model.decoder) for _ in range(size)]

    def feed(self, parts: Sequence[Sequence[Part]]) -> np.ndarray:
        def request(number: int) -> FeedRequest:
            rows = self.pair.model.prompter.prompt(self.pair.engine_parts(parts[number]))
            return FeedRequest(self.states[number], rows)

        for _, event in self.engine.map(request, range(len(parts))):
            if isinstance(event, Failed):
                raise event.error
        return np.stack([np.array(state.require_logits()) for state in self.states])


def _video(clip: Clip) -> VisionVideo:
    return VisionVideo(clip.frames, clip.times)


def _as_numpy(trace: Trace) -> Callable[[int, mx.array], None] | None:
    if trace is ignore_layers:
        return None
    return lambda layer, rows: trace(layer, np.array(rows.astype(mx.float32)))
