import numpy as np
import pytest

import mlx_vischat as vc
from mlx_vischat.text.message import MediaSlot, Plain
from mlx_vischat.vision.soft_tokens import Timeline
from support.clips import numbered_clip
from support.engine import assert_same_logits, logit_gap, logits_after, picture

ONE_OF_EACH = ["gemma3", "gemma4uv", "qwen25vl", "qwen25omni", "qwen3vl", "qwen3omni", "smolvlm"]
SMOLVLM_FRAME = "<fake_token_around_image><global-img>#<fake_token_around_image>"


def given(*times, size=(96, 64)):
    return vc.VisionVideo([picture(*size, seed) for seed in range(len(times))], times)


@pytest.fixture(scope="module")
def ten_minutes(tmp_path_factory):
    path = tmp_path_factory.mktemp("clip") / "long.mp4"
    return numbered_clip(path, 1200, rate=2, codec="mpeg4", gop_size=10)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "smolvlm",
            "You are provided the following series of three frames from a 0:01:05 [H:MM:SS] video."
            f"\n\nFrame from 00:00:{SMOLVLM_FRAME}\nFrame from 00:00:{SMOLVLM_FRAME}"
            f"\nFrame from 01:05:{SMOLVLM_FRAME}\n\n",
        ),
        ("gemma4uv", "00:00 <|image>#<image|> 00:00 <|image>#<image|> 01:05 <|image>#<image|>"),
        (
            "gemma3",
            "00:00 <start_of_image>#<end_of_image> 00:00 <start_of_image>#<end_of_image> "
            "01:05 <start_of_image>#<end_of_image>",
        ),
        (
            "qwen35",
            "<0.2 seconds><|vision_start|>#<|vision_end|>"
            "<65.9 seconds><|vision_start|>#<|vision_end|>",
        ),
        ("qwen25vl", "<|vision_start|>#<|vision_end|>"),
        ("qwen25omni", "<|vision_bos|>#<|vision_eos|>"),
        ("qwen3omni", "<|vision_start|>#<|vision_end|>"),
    ],
    ids=lambda value: value[:10],
)
def test_each_family_gets_its_text_tokenised_as_one_with_its_neighbours(tiny, name, expected):
    pair = tiny(name)
    soft = pair.embedder.encode_video(given(0, 0.5, 65.9))
    fragments = [Plain("Look at th\n"), MediaSlot(soft), Plain("\nWhy?")]
    parts = pair.model.prompter.parts(fragments, starts_prompt=False)
    texts = f"Look at th\n{expected}\nWhy?".split("#")
    assert parts[::2] == [pair.model.tokenizer.encode(text, special=True) for text in texts]
    assert np.array_equal(np.concatenate([view.rows for view in parts[1::2]]), soft.rows)


@pytest.mark.parametrize(
    ("name", "times", "expected"),
    [
        ("qwen25vl", np.arange(6) / 2, [0, 2, 4]),
        ("qwen25vl", np.arange(8) / 3, [0, 1, 2, 4]),
        ("qwen25vl", [10, 11, 12, 13, 60], [0, 4, 100]),
        ("qwen25omni", np.arange(4) / 2, [0, 25]),
        ("qwen3omni", np.arange(4) / 2, [0, 13]),
    ],
)
def test_time_goes_into_the_positions_and_text_resumes_after_them(tiny, name, times, expected):
    pair = tiny(name, max_image_tokens=6)
    soft = pair.embedder.encode_video(given(*times))
    assert soft.grid == (3, 2)
    positions = pair.model.prompter.prompt([[5], soft, [5]]).positions
    assert positions[:, 1:-1].T.tolist() == [
        [1 + time, 1 + y, 1 + x] for time in expected for y in range(2) for x in range(3)
    ]
    assert positions[:, -1].tolist() == [expected[-1] + 2] * 3


@pytest.mark.parametrize("name", ["qwen25vl", "qwen3vl"])
def test_a_pair_of_equal_frames_is_a_picture_and_order_matters(tiny, name):
    embedder = tiny(name).embedder
    a, b = (picture(4 * embedder.tower.cell, 3 * embedder.tower.cell, seed) for seed in (0, 1))
    forward, backward, lone = (
        embedder.encode_video(vc.VisionVideo(frames, range(len(frames)))).rows
        for frames in ([a, b], [b, a], [a])
    )
    assert np.allclose(lone, embedder.encode_image(a).rows, atol=1e-4)
    assert not np.allclose(forward, backward, atol=0.01)


@pytest.mark.parametrize(
    ("name", "views"), [("smolvlm", 64), ("gemma3", 32), ("gemma4uv", 32), ("qwen3vl", 384)]
)
def test_a_file_is_sampled_as_the_family_was_trained(tiny, ten_minutes, name, views):
    times = tiny(name).embedder.prepare(ten_minutes).timeline.times
    assert len(times) == views
    assert times[0] <= 1 and times[-1] > 580


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_long_clip_fits_the_room_and_is_still_seen_to_its_end(tiny, ten_minutes, name):
    pair = tiny(name)
    prepared = pair.embedder.prepare(vc.load_video(ten_minutes, fps=30), room=800)
    (soft,) = pair.embedder.encode_prepared([prepared])
    assert len(soft) == prepared.rows
    assert 400 < sum(map(len, pair.model.tokenize_mm(vc.MEDIA_MARKER, [soft]))) <= 800
    assert soft.timeline.times[-1] >= 500


def test_a_clip_leaves_room_for_the_text_and_the_clips_before_it(tiny, ten_minutes):
    pair, text = tiny("smolvlm", context_length=1024), "x y " * 100

    def usage(question):
        return next(pair.ask_many([ten_minutes], question, max_tokens=1)).usage

    short, other, long = usage("What?"), usage("And what happens at the end?"), usage(text)
    assert 0 < long.image_tokens < short.image_tokens == other.image_tokens
    for system, clips in ((text, 1), ("", 2)):
        chat = pair.create_chat(system, max_tokens=1)
        for _ in range(clips):
            chat.add_user_video(ten_minutes)
        assert 512 < chat.respond().usage.prompt_tokens < 1024


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_max_rows_bounds_a_file_and_frames_given_by_hand_are_all_kept(tiny, ten_minutes, name):
    embedder = tiny(name).embedder
    assert embedder.prepare(ten_minutes.read_bytes(), max_rows=140).rows <= 140
    assert len(embedder.prepare(given(*range(8)), max_rows=4).views) == (4 if "qwen" in name else 8)


@pytest.mark.parametrize("name", ["gemma4uv", "qwen3vl", "smolvlm"])
def test_max_rows_only_ever_shrinks_a_picture_and_room_leaves_it_alone(tiny, name):
    embedder, image = tiny(name).embedder, picture(640, 480)
    whole = embedder.prepare(image)
    assert embedder.prepare(image, max_rows=20).rows <= 20 < whole.rows
    assert embedder.prepare(image, max_rows=99_999, room=9).digest == whole.digest


def test_digests_tell_clips_apart_by_time_alone(tiny):
    embedder = tiny("qwen3vl").embedder
    prepared = [embedder.prepare(given(0, end)) for end in (1, 1, 2)]
    for digests in (prepared, embedder.encode_prepared(prepared)):
        assert digests[0].digest == digests[1].digest != digests[2].digest


def test_encoding_pauses_after_every_layer_and_encodes_a_still_scene_once(tiny):
    embedder, frame = tiny("smolvlm").embedder, picture()
    still = embedder.prepare(vc.VisionVideo([frame] * 300, range(300)))
    layers = embedder.tower.config.layers
    assert layers <= len(list(embedder.encode_steps([still]))) <= layers + 1


@pytest.mark.parametrize("name", ["gemma3", "qwen25vl", "qwen3vl", "smolvlm"])
def test_a_saved_clip_gives_the_same_logits_and_its_times_count(tiny, tmp_path, name):
    pair = tiny(name)

    def logits(soft):
        return logits_after(pair.model, pair.model.tokenize_mm("<__media__>Why?", [soft]))

    soft = pair.embedder.encode_video(given(0, 1, 2, 3))
    soft.save(tmp_path / "clip.npz")
    loaded = vc.SoftTokens.load(tmp_path / "clip.npz")
    assert loaded.digest == soft.digest
    assert_same_logits(logits(loaded), logits(soft))
    assert logit_gap(logits(pair.embedder.encode_video(given(0, 9, 18, 27))), logits(soft)) > 0.01


def test_a_whole_clip_among_parts_gets_its_stamps(tiny):
    pair = tiny("qwen3vl")
    soft = pair.embedder.encode_video(given(0, 1, 2))
    spelled_out = pair.model.tokenize_mm(vc.MEDIA_MARKER, [soft])
    assert_same_logits(logits_after(pair.model, [soft]), logits_after(pair.model, spelled_out))
    with pytest.raises(vc.InvalidInputError, match="A clip"):
        vc.concat_rows(soft)


def test_soft_tokens_say_what_they_hold():
    soft = vc.SoftTokens(np.ones((12, 4)), (3, 2), None, "qwen3vl", Timeline((0.5, 2.5), 3))
    assert repr(soft) == "SoftTokens(12 rows of 4, qwen3vl, grid=(3, 2), 2 views of a 3 s clip)"
    with pytest.raises(vc.InvalidInputError, match="do not divide into 5 views"):
        vc.SoftTokens(np.ones((12, 4)), timeline=Timeline((0, 1, 2, 3, 4), 4))
