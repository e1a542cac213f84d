"""An mmproj's audio tower: sound in, soft tokens out, alone or together with a clip's frames."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import Any, TypeAlias

import mlx.core as mx
import numpy as np

from mlx_vischat.audio.families import (
    AUDIO_FAMILIES,
    audio_projector,
    find_audio_family,
    only_hears,
)
from mlx_vischat.audio.tower import AudioTower
from mlx_vischat.errors import (
    ContextOverflowError,
    ImageError,
    InvalidInputError,
    UnsupportedModelError,
)
from mlx_vischat.kernels import Kernels
from mlx_vischat.kernels.device import reporting_exhaustion, require_own_process, set_memory_limits
from mlx_vischat.media.files import FileSource
from mlx_vischat.media.open import open_media
from mlx_vischat.media.sound import MAX_SECONDS, RATE, Audio, is_silent, load_audio, too_long
from mlx_vischat.media.video.clip import VisionVideo
from mlx_vischat.vision.embedder import Prepared, VisionEmbedder
from mlx_vischat.vision.soft_tokens import SoftTokens
from mlx_vischat.vision.tower import Steps, TokenLimits, Trace, finish
from mlx_vischat.weights.gguf_file import GGUFFile
from mlx_vischat.weights.loader import Weights

_FRAMES_A_PASS = 3200
_TRACK_SHARE_OF_ROOM = 0.5


class AudioEmbedder:
    """The hearing half of a model, from `load_audio_embedder` or `pair.audio_embedder`."""

    def __init__(self, file: GGUFFile, kernels: Kernels) -> None:
        if (family := find_audio_family(file)) is None:
            name = audio_projector(file)
            raise UnsupportedModelError(
                f"{file.path} has {f'the audio projector {name!r}' if name else 'no audio tower'}. "
                f"Use an mmproj with one of these: {', '.join(AUDIO_FAMILIES)}."
            )
        self.file, self.kernels, self._family, self.family = file, kernels, family, family.name
        self._loaded_version: int | None = None

    def __repr__(self) -> str:
        return f"AudioEmbedder({self.file.path.name!r}, family={self.family!r})"

    @cached_property
    def tower(self) -> AudioTower:
        """An `mlx.nn.Module`. Its weights are loaded when it is first used."""
        set_memory_limits()
        with reporting_exhaustion():
            tower = self._family.tower(Weights(self.file, self.kernels))
        self._loaded_version = tower.version
        return tower

    @property
    def version(self) -> int:
        """It rises whenever the tower's weights are changed."""
        return 0 if self._loaded_version is None else self.tower.version - self._loaded_version

    def encode_audio(self, sound: Audio | FileSource, *, trace: Trace | None = None) -> SoftTokens:
        """The soft tokens of an Audio, or of anything that `load_audio` takes. Raises ImageError.

        `.rows` holds every piece's rows, in order. `trace` receives each tower layer's output.
        """
        prepared = self.prepare(sound if isinstance(sound, Audio) else load_audio(sound))
        return finish(self.encode_steps([prepared], trace))[0]

    def prepare(
        self, source: Any, max_rows: int | None = None, room: int | None = None
    ) -> Prepared:
        """Decode a sound and run the front end. This uses no MLX, so worker threads can run it.

        `room` is the number of tokens left in the context. Of a clip, the track is taken.
        """
        media = open_media(source)
        sound = media.sound if isinstance(media, VisionVideo) else media
        if not isinstance(sound, Audio):
            raise InvalidInputError(
                f"This is no sound, and {self.file.path.name} has only an audio tower. Give a "
                "recording, or use a model that sees."
            )
        if sound is not media and sound.file is not None:
            sound.file.warn("this model only hears, so it gets no frames.")
        seconds = self.seconds_in(room)
        if (samples := sound.read(seconds)) is None:
            if seconds == MAX_SECONDS:
                raise too_long(sound.name)
            raise ContextOverflowError(
                f"{sound.name}: the context has room for only {seconds:,.0f} s of sound. "
                "Choose a part with --start and --end, or use `vischat transcribe`."
            )
        if not len(samples):
            raise ImageError(
                f"{sound.name}: its sound track is empty. Give a file with sound in it."
            )
        if sound.file is not None and is_silent(samples):
            sound.file.warn("it is silent, so any words that the model quotes are made up.")
        return self.features(samples)

    def seconds_in(self, rows: float | None) -> float:
        """How much sound makes this many rows."""
        seconds = MAX_SECONDS if rows is None else rows / self._family.rows_a_second
        return min(max(seconds, 0), MAX_SECONDS)

    def features(self, samples: np.ndarray, *, keeps_padding: bool = True) -> Prepared:
        """The front end's pieces. `qwen2a` pads the last, and those rows are usually kept."""
        family, seconds = self._family, len(samples) / RATE
        pieces = family.front_end(samples, self.file.integer("clip.audio.num_mel_bins"))
        rows = sum(family.tower.count_rows(len(piece)) for piece in pieces)
        if not keeps_padding:
            rows = min(rows, -(-len(samples) * family.rows_a_second // RATE))
        return Prepared(tuple(pieces), rows, seconds=seconds)

    def encode_steps(
        self, sounds: Sequence[Prepared], trace: Trace | None = None
    ) -> Steps[list[SoftTokens]]:
        """The soft tokens of each result of `prepare`. It yields after each layer of the tower."""
        require_own_process()
        self.file.require_unchanged()
        results = []
        for sound in sounds:
            encoded = []
            for frames, alike in groupby(sound.views, len):
                pieces, count = list(alike), max(1, _FRAMES_A_PASS // frames)
                for start in range(0, len(pieces), count):
                    with reporting_exhaustion():
                        rows = yield from self.tower.steps(
                            np.stack(pieces[start : start + count]), trace
                        )
                        encoded.append(rows.flatten(0, 1))
                        mx.eval(encoded[-1])
            rows = mx.concatenate(encoded)[: sound.rows]
            results.append(SoftTokens(rows, family=self.family, seconds=sound.seconds))
        return results


class OmniEmbedder(VisionEmbedder):
    """An mmproj with both towers. It also takes sound, and gives a clip its track."""

    def __init__(self, file: GGUFFile, kernels: Kernels, limits: TokenLimits) -> None:
        super().__init__(file, kernels, limits)
        self.audio = AudioEmbedder(file, kernels)

    @property
    def version(self) -> int:
        return super().version + self.audio.version

    def encode_steps(
        self, media: Sequence[Prepared], trace: Trace | None = None
    ) -> Steps[list[SoftTokens]]:
        pictures = [one for one in media if one.seconds is None]
        seen = iter((yield from super().encode_steps(pictures, trace)))
        results = []
        for one in media:
            if one.seconds is not None:
                results += yield from self.audio.encode_steps([one], trace)
            elif one.sound is not None:
                (track,) = yield from self.audio.encode_steps([one.sound])
                results.append(replace(next(seen), sound=track))
            else:
                results.append(next(seen))
        return results

    def _prepare_sound(self, sound: Audio, room: int | None) -> Prepared:
        return self.audio.prepare(sound, room=room)

    def _prepare_track(self, track: Audio, room: int | None) -> Prepared | str:
        seconds = self.audio.seconds_in(room and room * _TRACK_SHARE_OF_ROOM)
        try:
            samples = track.read(seconds)
        except ImageError:
            return "it can't be decoded"
        if samples is None:
            return f"there is room for {seconds:,.0f} s of it. Choose a part with --start and --end"
        return self.audio.features(samples, keeps_padding=False) if len(samples) else "it is empty"


Embedder: TypeAlias = VisionEmbedder | AudioEmbedder


def open_embedder(file: GGUFFile, kernels: Kernels, limits: TokenLimits) -> Embedder:
    """What encodes all that this mmproj takes."""
    if only_hears(file):
        return AudioEmbedder(file, kernels)
    return open_vision_embedder(file, kernels, limits)


def open_vision_embedder(file: GGUFFile, kernels: Kernels, limits: TokenLimits) -> VisionEmbedder:
    return (OmniEmbedder if find_audio_family(file) else VisionEmbedder)(file, kernels, limits)


def audio_half(embedder: Embedder | None) -> AudioEmbedder | None:
    if isinstance(embedder, OmniEmbedder):
        return embedder.audio
    return embedder if isinstance(embedder, AudioEmbedder) else None
