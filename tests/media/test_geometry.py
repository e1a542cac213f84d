import hashlib
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_vischat.media.image import geometry
from mlx_vischat.media.image.decode import VisionImage
from mlx_vischat.media.image.geometry import DynamicSize, FixedSquare, Tiles

GOLDEN_LINES = (Path(__file__).parent / "data/llama_cpp_views.jsonl").read_text().splitlines()


def noise(width, height):
    data = hashlib.shake_128(b"picture").digest(width * height * 3)
    return VisionImage(np.frombuffer(data, np.uint8).reshape(height, width, 3))


@pytest.mark.parametrize(
    "golden",
    [json.loads(line) for line in GOLDEN_LINES],
    ids=lambda golden: f"{golden['sizing']}{golden['arguments']}{golden['size']}",
)
def test_views_equal_llama_cpp_bit_for_bit(golden):
    sizing = getattr(geometry, golden["sizing"])(*golden["arguments"])
    prepared = sizing.prepare(noise(*golden["size"]))
    count, height, width = golden["views"]
    assert sizing.view_sizes(*golden["size"]) == [(width, height)] * count
    assert list(prepared.tile_grid) == golden["grid"]
    assert hashlib.sha256(np.stack(prepared.views).tobytes()).hexdigest()[:16] == golden["sha256"]


@pytest.mark.parametrize(("size", "grid"), [((4000, 1), (4, 1)), ((1, 4000), (1, 4))])
def test_a_strip_that_llama_cpp_refuses_is_tiled(size, grid):
    assert Tiles(64, 256).prepare(noise(*size)).tile_grid == grid


@pytest.mark.parametrize(
    ("size", "max_views", "grid"),
    [
        ((400, 300), 0, (0, 0)),
        ((400, 300), 1, (0, 0)),
        ((400, 300), 2, (1, 1)),
        ((400, 300), 3, (2, 1)),
        ((300, 400), 3, (1, 2)),
        ((400, 300), 5, (2, 2)),
        ((400, 300), 7, (3, 2)),
        ((400, 300), 12, (3, 3)),
        ((400, 300), 13, (4, 3)),
        ((400, 400), 4, (1, 1)),
        ((900, 100), 4, (3, 1)),
    ],
)
def test_a_limit_picks_the_largest_grid_near_the_shape(size, max_views, grid):
    assert Tiles(16, 64, max_views).prepare(noise(*size)).tile_grid == grid


@given(st.integers(1, 150), st.integers(1, 150), st.integers(1, 20), st.sampled_from([64, None]))
def test_a_limit_holds_and_changes_nothing_that_fits(width, height, max_views, long_side):
    image, limited = noise(width, height), Tiles(16, long_side, max_views)
    views, natural = limited.prepare(image).views, Tiles(16, long_side).prepare(image).views
    assert [view.shape[1::-1] for view in views] == limited.view_sizes(width, height)
    assert 1 <= len(views) <= max_views
    assert len(Tiles(16, long_side, max_views + 1).view_sizes(width, height)) >= len(views)
    if len(natural) <= max_views:
        np.testing.assert_array_equal(views, natural)


def test_a_maximum_below_the_minimum_wins():
    assert DynamicSize(48, 70, 16, False).view_sizes(48, 48) == [(192, 192)]


@pytest.mark.parametrize("sizing", [FixedSquare(224), DynamicSize(32, 8, 64, True), Tiles(64, 256)])
def test_a_large_picture_is_never_copied_whole(sizing):
    image = VisionImage(np.zeros((4284, 5712, 3), np.uint8))
    tracemalloc.start()
    sizing.prepare(image)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < image.pixels.nbytes / 4
