"""Find things in a picture, as labelled boxes, and draw them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import cycle

from PIL import Image, ImageDraw, ImageFont

from mlx_vischat.api import structured
from mlx_vischat.api.model import Model
from mlx_vischat.api.reply import Reply
from mlx_vischat.engine.params import SamplingParams
from mlx_vischat.engine.requests import Attachment, GenerateRequest
from mlx_vischat.errors import InvalidInputError, UnsupportedModelError, require_type
from mlx_vischat.media.image.decode import VisionImage
from mlx_vischat.media.image.geometry import DynamicSize
from mlx_vischat.text.message import Message
from mlx_vischat.vision.boxes import Box
from mlx_vischat.vision.embedder import VisionEmbedder
from mlx_vischat.vision.families import family_of_mmproj

MAX_BOX_TOKENS = 4096  # A box takes about 30.
_COLOURS = ("#e6194b", "#0072b2", "#00844a", "#911eb4", "#b35900", "#007c80")


@dataclass(frozen=True)
class Detection:
    """Something that `pair.locate` found."""

    label: str
    box: Box
    """(left, top, right, bottom) in the upright original's pixels, as `Image.crop` takes it."""


def locate(
    model: Model, embedder: VisionEmbedder, picture: VisionImage, what: str, params: SamplingParams
) -> list[Detection]:
    require_type("what", what, str)
    if not what.strip():
        raise InvalidInputError('Say what to locate, such as "bicycles".')
    if params.json_schema is not None:
        raise InvalidInputError("locate has a schema of its own. Leave out params.json_schema.")
    form, sizing = family_of_mmproj(embedder.file).box_format(embedder.file), embedder.sizing
    if form is None or not isinstance(sizing, DynamicSize):
        raise UnsupportedModelError(
            f"{model.name} can't locate things: its makers describe no format for boxes. "
            "Use Qwen3-VL, Qwen3.5, Qwen2.5-VL or Gemma 4."
        )
    if embedder.count_tokens(picture.width, picture.height) < form.min_rows:
        enlarging = replace(sizing, min_tokens=form.min_rows)
        shown = VisionImage(enlarging.prepare(picture).views[0])
    else:
        shown = picture
    (view,) = sizing.view_sizes(shown.width, shown.height)

    schema = form.schema()
    turn = Message("user", [Attachment(shown), form.prompt.format(what.strip())])
    params = replace(params, json_schema=schema)
    reply = Reply.start(
        model.create_engine(), GenerateRequest([turn], params, embedder, bare_schema=True)
    )
    reply.read()
    found = [
        Detection(entry["label"], box)
        for entry in structured.parsed(reply, schema)
        if (box := form.to_pixels(entry[form.key], view, (picture.width, picture.height)))
    ]
    return list(dict.fromkeys(found))


def draw_boxes(picture: VisionImage, detections: Iterable[Detection]) -> Image.Image:
    """A copy of the picture with each box and its label, in one colour for each label."""
    image = Image.fromarray(picture.pixels)
    pen, line = ImageDraw.Draw(image), max(2, round(max(image.size) / 400))
    font = ImageFont.load_default(7 * line)
    palette, colours = cycle(_COLOURS), dict[str, str]()
    for found in detections:
        left, top, right, bottom = found.box
        label = " ".join(found.label.split())
        colour = colours[label] = colours.get(label) or next(palette)
        pen.rectangle((left, top, right - 1, bottom - 1), outline=colour, width=line)
        if label:
            width, height = pen.textlength(label, font) + 2 * line, 9 * line
            x, y = max(0, min(left, image.width - width)), max(0, top - height)
            pen.rectangle((x, y, x + width, y + height), fill=colour)
            pen.text((x + line, y + height / 2), label, "white", font, anchor="lm")
    return image
