"""Boxes: from each family's numbers back to the upright original's pixels."""

import io
import json

import numpy as np
import pytest
from PIL import ExifTags, Image

import mlx_vischat as vc
from mlx_vischat.vision.embedder import VisionEmbedder
from support.engine import picture, script

RED = (255, 0, 0)
# As the makers write a box, given its edges as shares of the view, and the view's size.
WRITTEN = {
    "qwen3vl": lambda left, top, right, bottom, size: (
        "bbox_2d",
        [1000 * left, 1000 * top, 1000 * right, 1000 * bottom],
    ),
    "gemma4uv": lambda left, top, right, bottom, size: (
        "box_2d",
        [1000 * top, 1000 * left, 1000 * bottom, 1000 * right],
    ),
    "qwen25vl": lambda left, top, right, bottom, size: (
        "bbox_2d",
        [size[0] * left, size[1] * top, size[0] * right, size[1] * bottom],
    ),
}
WRITTEN |= {"qwen2vl": WRITTEN["qwen3vl"], "qwen3omni": WRITTEN["qwen3vl"]}


def answering(monkeypatch, pair, entries):
    tokenizer = pair.model.tokenizer
    script(monkeypatch, [*tokenizer.encode(json.dumps(entries)), tokenizer.eos_id])


def seeing(monkeypatch, pair, name):
    """Make the model box the red of the view that its tower is given. Returns those views."""
    views, encode = [], VisionEmbedder.encode_steps

    def look(embedder, media, *rest):
        views.append(view := media[0].views[0])
        ys, xs = np.nonzero((view[..., 0] > 127) & (view[..., 1] < 128))
        height, width = view.shape[:2]
        edges = xs.min() / width, ys.min() / height, (xs.max() + 1) / width, (ys.max() + 1) / height
        key, numbers = WRITTEN[name](*edges, (width, height))
        answering(monkeypatch, pair, [{key: list(map(round, numbers)), "label": "red"}])
        return encode(embedder, media, *rest)

    monkeypatch.setattr(VisionEmbedder, "encode_steps", look)
    return views


def with_red(size, box, orientation=1):
    """A PNG that shows so once it is upright."""
    image = Image.new("RGB", size, "white")
    image.paste(RED, box)
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = orientation
    turn = {1: 0, 3: 180, 6: 90, 8: -90}[orientation]
    image.rotate(turn, expand=True).save(file, "PNG", exif=exif)
    return file.getvalue()


@pytest.mark.parametrize("name", ["qwen3vl", "gemma4uv", "qwen25vl"])
@pytest.mark.parametrize(
    ("size", "box", "orientation"),
    [
        ((610, 150), (400, 20, 590, 70), 1),
        ((130, 500), (10, 300, 60, 480), 1),
        ((420, 200), (30, 120, 150, 190), 6),
    ],
    ids=["wide", "tall", "turned"],
)
def test_a_box_comes_back_in_the_upright_original(tiny, monkeypatch, name, size, box, orientation):
    pair = tiny(name, max_image_tokens=100)
    seeing(monkeypatch, pair, name)
    (found,) = pair.locate(with_red(size, box, orientation), "red")
    assert found.label == "red"
    assert found.box == pytest.approx(box, abs=2)


@pytest.mark.parametrize(
    ("name", "least"),
    [("qwen3vl", 64), ("qwen3omni", 64), ("gemma4uv", 280), ("qwen25vl", 512), ("qwen2vl", 8)],
)
def test_a_small_picture_is_enlarged_to_the_makers_least_size(tiny, monkeypatch, name, least):
    pair, box = tiny(name), (5, 20, 30, 28)
    views = seeing(monkeypatch, pair, name)
    assert pair.locate(with_red((60, 30), box, 8), "red") == [vc.Detection("red", box)]
    assert least <= pair.embedder.tower.count_rows(*views[0].shape[1::-1]) <= 1.2 * least


def test_odd_boxes_are_put_in_order_clipped_or_dropped(tiny, monkeypatch):
    pair = tiny("qwen3vl")
    boxes = [[500, 800, 100, 200], [900, 0, 1004, 1000], [1000, 0, 1200, 50], [300, 300, 300, 300]]
    answering(monkeypatch, pair, [{"bbox_2d": box, "label": "a"} for box in [*boxes, boxes[0]]])
    assert [found.box for found in pair.locate(picture(200, 100), "a")] == [
        (20, 20, 100, 80),
        (180, 0, 200, 100),
        (60, 30, 61, 31),
    ]


def test_a_model_with_random_weights_is_held_to_the_schema(tiny):
    with pytest.raises(vc.IncompleteReplyError) as error:
        banned = {tiny("qwen3vl").model.tokenizer.token_id("]"): -100}
        params = vc.SamplingParams(max_tokens=16, logit_bias=banned)
        tiny("qwen3vl").locate(picture(), "{cats} <|im_end|>", params)
    assert "".join(error.value.text.split()).startswith('[{"bbox_2d"')


@pytest.mark.parametrize("name", ["gemma3", "smolvlm", "qwen25omni", "ministral3", "glmocr"])
def test_a_family_with_no_convention_is_refused(tiny, name):
    with pytest.raises(vc.UnsupportedModelError, match="no format for boxes"):
        tiny(name).locate(picture(), "cats")


def test_nothing_to_locate_is_refused(tiny):
    with pytest.raises(vc.InvalidInputError, match="what to locate"):
        tiny("qwen3vl").locate(picture(), " ")
