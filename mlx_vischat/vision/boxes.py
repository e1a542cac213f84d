"""How each family was trained to give bounding boxes, and the way from its numbers to pixels.

docs/boxes.md names the source of each convention.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from mlx_vischat.media.image.geometry import Size

Box = tuple[int, int, int, int]
"""Left, top, right and bottom, in pixels. The right and bottom edges are outside it."""

# Far above any coordinate. A tight bound would make the grammar cut 1002 down to 100.
_LARGEST_NUMBER = 99_999
_LONGEST_LABEL = 200


@dataclass(frozen=True)
class BoxFormat:
    prompt: str
    """`{}` stands for what is sought."""
    key: str
    min_rows: int
    """A picture is enlarged to at least this many rows."""
    scale: int | None = 1000
    """The coordinate of the right edge and of the bottom one. None for the view's own pixels."""
    y_first: bool = False

    def schema(self) -> dict[str, Any]:
        number = {"type": "integer", "minimum": 0, "maximum": _LARGEST_NUMBER}
        members = {
            self.key: {"type": "array", "items": number, "minItems": 4, "maxItems": 4},
            "label": {"type": "string", "maxLength": _LONGEST_LABEL},
        }
        entry = {"type": "object", "properties": members, "required": list(members)}
        return {"type": "array", "items": entry | {"additionalProperties": False}}

    def to_pixels(self, numbers: Sequence[int], view: Size, original: Size) -> Box | None:
        """The box in the original, of which `view` is a stretched copy. None if it is outside."""
        xs, ys = (numbers[1::2], numbers[::2]) if self.y_first else (numbers[::2], numbers[1::2])
        across = _span(xs, self.scale or view[0], original[0])
        down = _span(ys, self.scale or view[1], original[1])
        return (across[0], down[0], across[1], down[1]) if across and down else None


def _span(ends: Sequence[int], scale: int, pixels: int) -> tuple[int, int] | None:
    """At least one pixel long, and within the picture."""
    if min(ends) >= scale:
        return None
    start, stop = sorted(round(end * pixels / scale) for end in ends)
    start = min(start, pixels - 1)
    return start, min(max(stop, start + 1), pixels)


GEMMA4 = BoxFormat("detect {}", "box_2d", min_rows=280, y_first=True)
QWEN3 = BoxFormat(
    'Locate every instance that belongs to the following categories: "{}". '
    "Report bbox coordinates in JSON format.",
    "bbox_2d",
    min_rows=64,
)
QWEN3_OMNI = replace(QWEN3, prompt="Locate the object: {}.")
QWEN25 = BoxFormat(
    "Outline the position of {} and output all the coordinates in JSON format.",
    "bbox_2d",
    min_rows=512,
    scale=None,
)
QWEN2 = replace(QWEN25, min_rows=4, scale=1000)
