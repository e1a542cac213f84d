"""The built-in sounds."""

import wave
from pathlib import Path

import numpy as np

RATE = 16_000
# name -> (samples, peak). Neither is a whole number of frames. The short one is so quiet that the
# log's absolute floor acts, and the long one is loudest in its second 30-second piece.
SOUNDS = {"short.wav": (3 * RATE + 77, 0.02), "long.wav": (35 * RATE + 333, 0.9)}
SYLLABLE = RATE // 4


def synthesise(count: int, peak: float, seed: int) -> np.ndarray:
    """Syllables of gliding harmonics, hiss, a near silence and a true one, growing louder."""
    stream, time = np.random.PCG64(seed), np.arange(SYLLABLE) / RATE
    syllables = []
    for number in range(-(-count // SYLLABLE)):
        pitch, glide, formant = stream.random_raw(3) % np.array([200, 300, 2500], np.uint64)
        phase = 2 * np.pi * ((90 + pitch) * time + glide * time**2)
        harmonics = np.arange(1, 21)[:, None]
        levels = 1 / (1 + ((harmonics * (90.0 + pitch) - 300 - formant) / 400) ** 2)
        voice = (levels * np.sin(harmonics * phase)).sum(axis=0) / levels.sum()
        hiss = stream.random_raw(SYLLABLE) % 2001 / 1000 - 1
        syllables.append((voice, 0.3 * hiss, voice, 0.005 * voice, voice, 0 * voice)[number % 6])
    return np.concatenate(syllables)[:count] * np.geomspace(peak / 8, peak, count)


def write_wav(path: Path, samples: np.ndarray) -> None:
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(np.rint(samples * 32767).astype("<i2").tobytes())


def write_built_in(folder: Path) -> None:
    for seed, (name, (count, peak)) in enumerate(SOUNDS.items()):
        write_wav(folder / name, synthesise(count, peak, seed))
