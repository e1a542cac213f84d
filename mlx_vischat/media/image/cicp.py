"""Colour spaces given by numbers in place of an ICC profile, HDR included.

Clips, AVIF, HEIC and PNG name theirs by the code points of ITU-T H.273 (CICP).
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

Chromaticities = tuple[float, ...]
"""x and y of white, red, green and blue."""

_D65 = (0.3127, 0.329)
SRGB_PRIMARIES = (*_D65, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
_ADOBE_PRIMARIES = (*_D65, 0.64, 0.33, 0.21, 0.71, 0.15, 0.06)
_P3 = (0.68, 0.32, 0.265, 0.69, 0.15, 0.06)
_PRIMARIES = {
    9: (*_D65, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046),  # BT.2020
    11: (0.314, 0.351, *_P3),
    12: (*_D65, *_P3),
}
_TRANSFERS: dict[int, str | float] = {8: 1.0, 16: "pq", 17: 2.6, 18: "hlg"}

_HDR_WHITE_NITS = 203  # ITU-R BT.2408: the white of paper and graphics in an HDR signal
_HLG_PEAK_NITS = 1000
_BT2020_LUMINANCE = np.array([0.2627, 0.678, 0.0593], np.float32)
_KNEE = 0.85  # Light above this share of white is compressed, so highlights keep some detail.
_BAND_PIXELS = 1 << 18
_LEVELS = np.linspace(0, 1, 1 << 16)


@dataclass(frozen=True)
class ColourSpace:
    """Primaries and a transfer curve: "srgb", "pq", "hlg", or a power that gives linear light."""

    primaries: Chromaticities = SRGB_PRIMARIES
    transfer: str | float = "srgb"

    def to_srgb(self, pixels: np.ndarray) -> np.ndarray:
        """uint8 sRGB pixels for uint8 or uint16 ones, [height, width, 3]."""
        light_of = self._light[:: 257 if pixels.dtype == np.uint8 else 1]
        result = np.empty(pixels.shape, np.uint8)
        step = max(1, _BAND_PIXELS // pixels.shape[1])
        for top in range(0, len(pixels), step):
            light = light_of[pixels[top : top + step]]
            if self.transfer == "hlg":  # The display's own gamma, 1.2, acts on luminance.
                gain = (light @ _BT2020_LUMINANCE) ** 0.2 * (_HLG_PEAK_NITS / _HDR_WHITE_NITS)
                light *= gain[..., None]
            light = light @ self._matrix
            if self.transfer in ("pq", "hlg"):
                light = _tone_mapped(light)
            result[top : top + step] = _SRGB_OF[(light.clip(0, 1) * 65535 + 0.5).astype(np.uint16)]
        return result

    @cached_property
    def _light(self) -> np.ndarray:
        curve = self.transfer
        light = _CURVES[curve](_LEVELS) if isinstance(curve, str) else _LEVELS**curve
        return light.astype(np.float32)

    @cached_property
    def _matrix(self) -> np.ndarray:
        matrix = np.linalg.solve(_to_xyz(SRGB_PRIMARIES), _to_xyz(self.primaries))
        return (matrix / matrix.sum(axis=1, keepdims=True)).T.astype(np.float32)  # White stays.


SRGB = ColourSpace()
ADOBE_RGB = ColourSpace(_ADOBE_PRIMARIES, 2.2)


@lru_cache(maxsize=8)
def from_code_points(primaries: int, transfer: int) -> ColourSpace:
    """The space for two CICP codes. Television's ordinary ones count as sRGB, as in browsers."""
    return ColourSpace(_PRIMARIES.get(primaries, SRGB_PRIMARIES), _TRANSFERS.get(transfer, "srgb"))


def _to_xyz(chromaticities: Chromaticities) -> np.ndarray:
    x, y = np.reshape(chromaticities, (4, 2)).T
    white, *primaries = np.stack([x, y, 1 - x - y], axis=1)
    columns = np.transpose(primaries)
    return columns * np.linalg.solve(columns, white / white[1])


def _tone_mapped(light: np.ndarray) -> np.ndarray:
    """Bring highlights below white. All three channels shrink alike, which keeps the hue."""
    red, green, blue = np.moveaxis(light, -1, 0)
    peak = np.maximum(np.maximum(red, green), np.maximum(blue, _KNEE))
    excess, room = peak - _KNEE, 1 - _KNEE
    return light * ((_KNEE + room * excess / (excess + room)) / peak)[..., None]


def _pq(signal: np.ndarray) -> np.ndarray:
    power = signal ** (1 / 78.84375)
    ratio = np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)
    return ratio ** (1 / 0.1593017578125) * 10_000 / _HDR_WHITE_NITS


def _hlg(signal: np.ndarray) -> np.ndarray:
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    return np.where(signal <= 0.5, signal**2 / 3, bright)


def _srgb(signal: np.ndarray) -> np.ndarray:
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


_CURVES: dict[str, Callable[[np.ndarray], np.ndarray]] = {"srgb": _srgb, "pq": _pq, "hlg": _hlg}
_SRGB_OF = np.searchsorted(_srgb((np.arange(255) + 0.5) / 255), _LEVELS).astype(np.uint8)
