"""What the goldens leave out: variants that are refused, rows of no family, and clips."""

from dataclasses import replace

import numpy as np
import pytest

import mlx_vischat as vc
from support.engine import picture
from vischat_conformance.pairs import PAIRS, write_pair
from vischat_conformance.pairs.catalogue import yarn


def with_keys(name, folder, part, keys):
    spec = PAIRS[name]
    half = getattr(spec, part)
    return write_pair(replace(spec, **{part: replace(half, metadata=half.metadata | keys)}), folder)


@pytest.mark.parametrize(
    ("name", "part", "keys", "cause"),
    [
        ("llava", "tower", {"clip.vision.image_grid_pinpoints": [336, 672]}, "LLaVA 1.6"),
        ("llava", "tower", {"clip.vision.feature_layer": [1, 2]}, r"layers \[1, 2\] of 2"),
        ("llava", "tower", {"clip.vision.feature_layer": [3]}, r"layers \[3\] of 2"),
        ("ministral3", "decoder", {"mistral3.rope.scaling.type": "longrope"}, "longrope"),
        ("ministral3", "decoder", yarn("mistral3", 4.0, 8, yarn_beta_slow=0.0), "betas"),
    ],
)
def test_a_variant_that_would_run_wrongly_is_refused(tmp_path, name, part, keys, cause):
    with pytest.raises(vc.VischatError, match=cause):
        vc.load(*with_keys(name, tmp_path, part, keys))


@pytest.mark.parametrize(
    ("name", "after"),
    [("llava", ""), ("ministral3-pixtral", "[IMG_END]"), ("lightonocr", "<|im_end|>")],
)
def test_rows_that_name_no_family_get_the_vocabularys_markers(tiny, name, after):
    pair = tiny(name)
    bare = vc.SoftTokens(pair.embedder.encode_image(picture(60, 40)).rows)
    *_, rows, tokens = pair.model.tokenize_mm("<__media__>?", [bare])
    assert rows is bare
    assert pair.model.tokenizer.decode(tokens, special=True) == f"{after}?"


@pytest.mark.parametrize("name", ["ministral3", "lightonocr", "glmocr", "llava"])
def test_a_family_of_stills_gets_a_clip_as_stamped_frames_within_its_budget(tiny, name):
    pair = tiny(name)
    clip = vc.VisionVideo([picture(320, 240, seed) for seed in range(3)], [0, 1, 2])
    soft = pair.embedder.encode_video(clip, max_rows=270)
    assert (len(soft.views), soft.is_stamped) == (3, True)
    assert 140 < len(soft) <= 270
    assert pair.stream(soft, "?", max_tokens=1).usage.image_tokens == len(soft)


def test_qwen2_counts_pairs_of_frames_whatever_their_times(tiny):
    clip = vc.VisionVideo([picture(56, 56, seed) for seed in range(6)], [0, 1, 5, 6, 40, 41])
    soft = tiny("qwen2vl", max_image_tokens=4).embedder.encode_video(clip)
    assert np.unique(soft.positions[0]).tolist() == [0, 1, 2]
