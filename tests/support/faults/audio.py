"""Faults in the audio front ends and towers, and in how a decoder takes their rows."""

from dataclasses import replace

import numpy as np

from mlx_vischat.audio import features
from mlx_vischat.kernels.mlx.attention import SpanAttention
from support.faults.fault import Fault
from support.patching import around, result, setting

SLANEY, HTK = features.slaney_edges, features.htk_edges


def fault(name, case, plant):
    return Fault(name, case, plant, families=(case.partition("-")[0],))


def pieces(change):
    def changed(prepared):
        views = tuple(map(change, prepared.views))
        return replace(prepared, views=views)

    return result("audio.embedder.AudioEmbedder.features", changed)


def sound_runs(**fields):
    return result("prompt.sound.sound_run", lambda run: replace(run, **fields))


def _without_front_padding(mel, padded, *arguments, **options):
    return mel(np.roll(padded, -features.HOP), *arguments, **options)


def _floored_piece_by_piece(piece):
    return np.where(piece == piece.min(), piece.max() - features.WHISPER_RANGE / 4, piece)


# fmt: off
FAULTS = {
    "geometry": [
        fault("the padding's rows dropped", "qwen25omni-audio/short",
              around("audio.embedder.AudioEmbedder.features",
                     lambda make, *arguments: make(*arguments, keeps_padding=False))),
    ],
    "front-end": [
        fault("HTK's mel scale in Whisper's front end", "qwen3omni-audio/short",
              setting("audio.features.slaney_edges", HTK)),
        fault("Slaney's mel scale in Gemma's front end", "gemma4e-audio/short",
              setting("audio.features.htk_edges", SLANEY)),
        fault("Whisper's log floored at 1e-10", "qwen25omni-audio/short",
              setting("audio.features.WHISPER_FLOOR", 1e-10)),
        fault("Gemma's log floor added, as in transformers", "gemma4e-audio/short",
              pieces(lambda piece: np.log(np.exp(piece) + features.GEMMA_FLOOR))),
        fault("Gemma's front padding lost", "gemma4e-audio/short",
              around("audio.features._mel", _without_front_padding)),
        fault("each piece floored by its own maximum", "qwen3omni-audio/long",
              pieces(_floored_piece_by_piece)),
    ],
    "rows": [
        fault("the conformer's soft cap left out", "gemma4e-audio/short",
              setting("audio.gemma4.SOFT_CAP", 1e4)),
        fault("the file's epsilon on raw frames", "gemma4uv-audio/short",
              setting("audio.gemma4.EPS", 1e-5)),
    ],
    "decoder": [
        fault("sound in a bidirectional span", "gemma4uv-audio/short",
              sound_runs(attention=SpanAttention.SLIDING_LAYERS)),
        fault("sound without its fourth position", "qwen3omni-audio/short",
              sound_runs(is_sound=None)),
    ],
}
# fmt: on
