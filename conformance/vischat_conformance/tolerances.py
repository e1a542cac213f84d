"""How far a result may be from llama.cpp's. docs/conformance-tolerances.md has the measurements."""

from dataclasses import dataclass

import numpy as np

from vischat_conformance.errors import ConformanceError

PIXEL_LEVELS = 2  # of 255: resizing in floats instead of fixed point moves a level in each pass
# llama.cpp clips a filter's overshoot between its two passes. A resizer that does not, or that runs
# them in the other order, differs by more, but only in a few values near black or white.
CLIPPED_LEVELS, CLIPPED_SHARE, NEAR_THE_ENDS = 16, 1 / 8, 64
FEATURES = 0.01  # of their standard deviation, in any profile: a front end runs in float32


@dataclass(frozen=True)
class Limits:
    rows: float  # for `row_errors`
    logits: float  # for `logit_errors`


PROFILES = {
    "float32": Limits(rows=0.005, logits=0.015),
    "half": Limits(rows=0.015, logits=0.05),
    "quantised": Limits(rows=0.05, logits=0.18),
}
# Float32 arithmetic on weights that a backend may have re-quantised as it loaded them.
LOSSY_WEIGHTS = Limits(rows=0.01, logits=0.1)
# A resizer that is a level or two off moves the rows, and through them the logits.
RESIZED = Limits(rows=0.05, logits=0.18)


def check_profile(profile: str) -> str:
    if profile not in PROFILES:
        raise ConformanceError(f"There is no profile {profile!r}; use {', '.join(PROFILES)}.")
    return profile


def limits_for(profile: str, weights: str) -> Limits:
    """`weights` is the pair's class in the manifest."""
    if profile == "float32" and weights == "lossy":
        return LOSSY_WEIGHTS
    if profile == "half" and weights != "float":
        # Half-precision runtimes, llama.cpp among them, also round what meets a quantised matrix.
        return PROFILES["quantised"]
    return PROFILES[profile]


def after_resizing(limits: Limits) -> Limits:
    """The limits for what follows from pixels that are not quite llama.cpp's."""
    return Limits(max(limits.rows, RESIZED.rows), max(limits.logits, RESIZED.logits))


def pixels_agree(got: np.ndarray, want: np.ndarray) -> bool:
    errors = np.abs(got - want)
    over = errors > PIXEL_LEVELS
    clipped = (np.minimum(want, 255 - want) <= NEAR_THE_ENDS) & (errors <= CLIPPED_LEVELS)
    return bool(clipped[over].all() and over.any(axis=-1).mean() <= CLIPPED_SHARE)


def row_errors(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    """Each row's distance from the golden row, over that row's length."""
    length = np.linalg.norm(want.astype(np.float64), axis=-1)
    return np.linalg.norm(got.astype(np.float64) - want, axis=-1) / np.maximum(length, 1e-30)


def logit_errors(got: np.ndarray, want: np.ndarray, stds: np.ndarray | None = None) -> np.ndarray:
    """Each logit's distance from the golden one, in standard deviations of the golden logits.

    A constant added to all of them is no error. `stds` is for samples too small to give it.
    """
    difference = got - want
    difference = difference - difference.mean(axis=-1, keepdims=True)
    return np.abs(difference) / (want.std(axis=-1, keepdims=True) if stds is None else stds)
