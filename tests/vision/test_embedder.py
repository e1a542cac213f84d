import json
from dataclasses import replace

import numpy as np
import pytest

import mlx_vischat as vc
from support.engine import FAMILIES, picture
from vischat_conformance.pairs import PAIRS, write_pair


@pytest.mark.parametrize("name", FAMILIES)
def test_odd_sizes_encode_to_the_promised_count(tiny, name):
    embedder = tiny(name).embedder
    for width, height in ((257, 27), (1, 1), (4000, 1)):
        soft = embedder.encode_image(picture(width, height))
        assert len(soft) == embedder.count_tokens(width, height) > 0


@pytest.mark.parametrize("name", FAMILIES)
def test_pictures_in_a_batch_equal_single_ones(tiny, name):
    embedder = tiny(name, max_image_tokens=24).embedder
    images = [picture(seed=0), picture(60, 130), picture(seed=1), picture(seed=0)]
    together = embedder.encode_prepared([embedder.prepare(image) for image in images])
    for soft, image in zip(together, images, strict=True):
        alone = embedder.encode_image(image)
        assert soft.grid == alone.grid
        assert np.allclose(soft.rows, alone.rows, atol=1e-4)


def test_tiles_in_passes_of_their_own_keep_their_order(tiny, monkeypatch):
    embedder = tiny("smolvlm").embedder
    expected = embedder.encode_image(picture())
    monkeypatch.setattr(embedder.kernels, "tower_patches", 1)
    assert np.allclose(embedder.encode_image(picture()).rows, expected.rows, atol=1e-4)


def test_a_batch_that_runs_out_of_memory_goes_one_at_a_time(tiny, monkeypatch):
    embedder = tiny("smolvlm").embedder
    expected, run = embedder.encode_image(picture()), type(embedder.tower).steps

    def small_memory(tower, views):
        if len(views) > 1:
            raise MemoryError
        return run(tower, views)

    monkeypatch.setattr(type(embedder.tower), "steps", small_memory)
    assert np.allclose(embedder.encode_image(picture()).rows, expected.rows, atol=1e-4)


@pytest.mark.parametrize("name", ["gemma4e", "gemma4uv", "qwen25vl", "qwen3vl", "smolvlm"])
def test_the_token_limit_bounds_a_large_photograph(tiny, name):
    embedder = tiny(name, max_image_tokens=20).embedder
    prepared = embedder.prepare(np.zeros((4284, 5712, 3), np.uint8))
    assert sum(view.size for view in prepared.views) <= 20 * 48 * 48 * 3
    assert 8 <= len(embedder.encode_prepared([prepared])[0]) <= 20


def test_limits_replace_the_familys_in_either_direction(tiny):
    def count(side, **limits):
        return tiny("gemma4uv", **limits).embedder.count_tokens(side, side)

    assert (count(48), count(48, min_image_tokens=1)) == (81, 1)
    assert (count(1920), count(1920, max_image_tokens=1600)) == (1089, 1600)
    assert count(48, min_image_tokens=1600) == 1600
    with pytest.raises(vc.InvalidInputError, match="min_image_tokens"):
        count(48, min_image_tokens=9, max_image_tokens=8)


def test_an_unknown_projector_is_named(tmp_path):
    spec = PAIRS["gemma3"]
    spec = replace(spec, tower=replace(spec.tower, metadata={"clip.projector_type": "cogvlm"}))
    with pytest.raises(vc.UnsupportedModelError, match=r"'cogvlm'.*gemma3"):
        vc.load(*write_pair(spec, tmp_path))


def write_archive(path, **about):
    """The stored format, written out by hand so that a change to it fails here."""
    about = {"version": 1, "grid": [3, 2], "tile_grid": None, "family": "qwen3vl"} | about
    np.savez(path, rows=np.ones((6, 4), np.float32), soft_tokens=json.dumps(about))
    return path


def test_format_version_1_loads(tmp_path):
    soft = vc.SoftTokens.load(write_archive(tmp_path / "a.npz"))
    assert (soft.rows.shape, soft.grid, soft.family) == ((6, 4), (3, 2), "qwen3vl")


def test_damaged_and_newer_soft_tokens_are_refused(tmp_path):
    with pytest.raises(vc.InvalidInputError, match=r"version 4.*Upgrade"):
        vc.SoftTokens.load(write_archive(tmp_path / "new.npz", version=4))
    content = write_archive(tmp_path / "a.npz").read_bytes()
    (tmp_path / "cut.npz").write_bytes(content[:-40])
    np.savez(tmp_path / "pickled.npz", soft_tokens=np.array({}, object))
    write_archive(tmp_path / "grid.npz", grid=[5, 5])
    for name in ("cut.npz", "pickled.npz", "grid.npz", "absent.npz"):
        with pytest.raises(vc.InvalidInputError, match=name):
            vc.SoftTokens.load(tmp_path / name)
