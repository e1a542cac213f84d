"""Seeded audio towers at the published sizes, each before a thin decoder of the published width."""

from dataclasses import replace

from vischat_conformance.pairs import PAIRS, AudioSpec

_WHISPER_LARGE = AudioSpec(layers=32, width=1280, heads=20, ffn=5120, alone=True)
# projector -> (the tiny pair whose decoder it takes, that decoder's published width, its sizes)
_PUBLISHED = {
    "gemma4a": ("gemma4e-audio", 1536, AudioSpec(12, 1024, 8, 4096, (128, 32), alone=True)),
    "gemma4ua": ("gemma4uv-audio", 3840, AudioSpec(0, 640, 0, 0, alone=True)),
    "qwen2a": ("qwen25omni-audio", 3584, _WHISPER_LARGE),
    "qwen3a": ("qwen3omni-audio", 2048, replace(_WHISPER_LARGE, channels=(480,))),
}
PROJECTORS = tuple(_PUBLISHED)


def published_audio(projector, most_layers, width=None):
    tiny, published_width, audio = _PUBLISHED[projector]
    spec = PAIRS[tiny]
    decoder = replace(spec.decoder, width=width or published_width)
    if projector == "qwen2a":  # Its heads must fill its width.
        decoder = replace(decoder, layers=1, heads=decoder.width // decoder.head_size)
    return replace(
        spec,
        name=projector,
        decoder=decoder,
        tower=replace(spec.tower, types=(("*", "F16"),)),
        audio=replace(audio, layers=min(audio.layers, most_layers)),
    )
