"""The front ends: 16 kHz samples in, and out the pieces that a tower encodes, [frames, bins].

Each gives llama.cpp's values. They use NumPy alone, so worker threads can run them.
"""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mlx_vischat.media.files import stop_if_cancelled
from mlx_vischat.media.sound import RATE

HOP = 160
PIECE_FRAMES = 3000  # 30 seconds
RAW_FRAME = 640
QWEN3_WINDOW_FRAMES = 800
WHISPER_FLOOR = 2.0**-24
WHISPER_RANGE = 8  # Powers of ten below the loudest bin.
GEMMA_FLOOR = 1e-3

_WHISPER_FFT = 400
_GEMMA_WINDOW, _GEMMA_FFT = 320, 512
_SLANEY_KNEE_HZ, _SLANEY_KNEE_MEL, _SLANEY_STEP = 1000, 15, np.log(6.4) / 27


def raw_frames(samples: np.ndarray, bins: int) -> list[np.ndarray]:
    """Gemma 4 12B: the samples themselves, 40 ms to a frame, in one piece of any length."""
    return [np.pad(samples, (0, -len(samples) % RAW_FRAME)).reshape(-1, RAW_FRAME)]


def gemma_log_mel(samples: np.ndarray, bins: int) -> list[np.ndarray]:
    """Gemma 4 E2B and E4B: the natural log of HTK mel magnitudes, for each 30 seconds alone."""
    bank, pieces = mel_filters(htk_edges(bins), _GEMMA_FFT), []
    for start in range(0, len(samples), PIECE_FRAMES * HOP):
        piece = samples[start : start + PIECE_FRAMES * HOP]
        frames = max(1, (len(piece) - 1) // HOP)
        padded = np.pad(piece, (_GEMMA_WINDOW // 2, _GEMMA_WINDOW))
        mel = _mel(padded, frames, _GEMMA_WINDOW, bank, power=1)
        pieces.append(np.log(np.maximum(mel, GEMMA_FLOOR)))
    return pieces


def whisper_pieces(samples: np.ndarray, bins: int) -> list[np.ndarray]:
    """Qwen2.5-Omni: Whisper's log mel, padded with silence to whole pieces of 30 seconds."""
    frames = -(-len(samples) // (PIECE_FRAMES * HOP)) * PIECE_FRAMES
    # Two further frames still overlap the last samples, and may hold the maximum.
    padded = np.pad(samples, (0, (frames + 2) * HOP + _WHISPER_FFT - len(samples)))
    mel = _whisper_log_mel(np.pad(padded, (_WHISPER_FFT // 2, 0), "reflect"), frames + 2, bins)
    return np.split(mel[:frames], frames // PIECE_FRAMES)


def qwen3_windows(samples: np.ndarray, bins: int) -> list[np.ndarray]:
    """Qwen3-Omni and Qwen3-ASR: Whisper's log mel without padding, in windows of 8 seconds."""
    frames = max(1, len(samples) // HOP)
    mel = _whisper_log_mel(np.pad(samples, _WHISPER_FFT // 2, "reflect"), frames, bins)
    return np.split(mel, range(QWEN3_WINDOW_FRAMES, frames, QWEN3_WINDOW_FRAMES))


def htk_edges(bins: int) -> np.ndarray:
    """The filters' corners in hertz, evenly spaced in log(1 + f / 700)."""
    return 700 * np.expm1(np.linspace(0, np.log1p(RATE / 2 / 700), bins + 2))


def slaney_edges(bins: int) -> np.ndarray:
    """The filters' corners in hertz, on a scale that is linear to 1 kHz and logarithmic above."""
    top = _SLANEY_KNEE_MEL + np.log(RATE / 2 / _SLANEY_KNEE_HZ) / _SLANEY_STEP
    mels = np.linspace(0, top, bins + 2)
    above = np.exp((mels - _SLANEY_KNEE_MEL) * _SLANEY_STEP)
    return _SLANEY_KNEE_HZ * np.where(mels < _SLANEY_KNEE_MEL, mels / _SLANEY_KNEE_MEL, above)


def mel_filters(edges: np.ndarray, fft_size: int) -> np.ndarray:
    """[frequencies, bins]: triangles of height 1, each over three neighbouring edges."""
    hertz = np.fft.rfftfreq(fft_size, 1 / RATE)[:, None]
    left, centre, right = edges[:-2], edges[1:-1], edges[2:]
    return np.minimum((hertz - left) / (centre - left), (right - hertz) / (right - centre)).clip(0)


def _whisper_log_mel(padded: np.ndarray, frames: int, bins: int) -> np.ndarray:
    edges = slaney_edges(bins)
    bank = mel_filters(edges, _WHISPER_FFT) * 2 / (edges[2:] - edges[:-2])  # Each of area 1.
    mel = np.log10(np.maximum(_mel(padded, frames, _WHISPER_FFT, bank, power=2), WHISPER_FLOOR))
    return (np.maximum(mel, mel.max() - WHISPER_RANGE) + 4) / 4


def _mel(padded: np.ndarray, frames: int, window: int, bank: np.ndarray, power: int) -> np.ndarray:
    """A piece at a time, as the spectrum of all frames would take ten times the result's memory."""
    hann = np.hanning(window + 1)[:-1]
    windows = sliding_window_view(padded, window)[::HOP][:frames]
    mel = np.empty((frames, bank.shape[1]), np.float32)
    for start in range(0, frames, PIECE_FRAMES):
        stop_if_cancelled()
        rows = slice(start, start + PIECE_FRAMES)
        mel[rows] = np.abs(np.fft.rfft(windows[rows] * hann, 2 * len(bank) - 2)) ** power @ bank
    return mel
