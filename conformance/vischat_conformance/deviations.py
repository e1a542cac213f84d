"""Where llama.cpp differs from how the models were trained.

A case that meets one has a further golden: llama.cpp given input that undoes the difference.
A backend names the deviations it follows, and is held to that golden.
"""

from collections.abc import Iterable

from vischat_conformance.backend import MEDIA_MARKER
from vischat_conformance.errors import ConformanceError

OMNI_MARKERS = "omni-markers"
QWEN2VL_EPSILON = "qwen2vl-epsilon"
EXIF_ORIENTATION = "exif-orientation"
ALPHA_ON_WHITE = "alpha-on-white"
SMOLVLM_SPACE = "smolvlm-space"
GEMMA3_STRETCH = "gemma3-stretch"
GEMMA3_BLANK_LINES = "gemma3-blank-lines"

# Those that mlx-vischat follows, given rendered text. Its server also follows SmolVLM's, which is
# made by the template. In Gemma 3's two it keeps to llama.cpp.
DEVIATIONS = (OMNI_MARKERS, QWEN2VL_EPSILON, EXIF_ORIENTATION, ALPHA_ON_WHITE)
# Every deviation, and the stage at which it first shows.
SHOWS_AT = {
    OMNI_MARKERS: "tokens",
    QWEN2VL_EPSILON: "end-to-end",
    EXIF_ORIENTATION: "geometry",
    ALPHA_ON_WHITE: "geometry",
    SMOLVLM_SPACE: "tokens",
    GEMMA3_STRETCH: "geometry",
    GEMMA3_BLANK_LINES: "tokens",
}
ALL_DEVIATIONS = tuple(SHOWS_AT)
# What every picture of a family meets, by projector type.
OF_EVERY_PICTURE = {"qwen2.5o": (OMNI_MARKERS,), "gemma3": (GEMMA3_STRETCH, GEMMA3_BLANK_LINES)}
# SmolVLM's template writes this space before a text, and llama.cpp passes a picture as one.
SPACED_PICTURE = f"User: {MEDIA_MARKER}"


def known_deviations(names: Iterable[str]) -> frozenset[str]:
    chosen = frozenset(names)
    if unknown := sorted(chosen - set(ALL_DEVIATIONS)):
        raise ConformanceError(
            f"There is no deviation {unknown[0]!r}; choose from {', '.join(ALL_DEVIATIONS)}."
        )
    return chosen
