import io
import pickle
import shutil
import socket
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

import mlx_vischat as vc
from mlx_vischat.media.open import media_kind
from mlx_vischat.media.video.containers import ContainerReader
from support.clips import document, number_of, numbered_clip, numbered_frame, with_sound, write_clip

COLOURS = [[[200, 30, 30], [30, 170, 40], [40, 60, 190]], [[250, 220, 0], [0, 0, 0], [128] * 3]]
CARD = np.array(COLOURS, np.uint8).repeat(32, 0).repeat(32, 1)
# Give x265 at least three frames: with fewer, its decoding times are left uninitialised.
QUIET_HEVC = {"codec": "libx265", "options": {"x265-params": "log-level=none"}}


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """Ten seconds at 10 frames a second."""
    return numbered_clip(tmp_path_factory.mktemp("clip") / "ten.mp4", 100, gop_size=12)


def numbers(video):
    return [number_of(frame) for frame in video.frames]


def assert_is_card(frame, tolerance=8):
    assert frame.pixels.shape == CARD.shape
    np.testing.assert_allclose(frame.pixels[16::32, 16::32].astype(int), COLOURS, atol=tolerance)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {}),
        ("fragments.mp4", {"muxer": {"movflags": "frag_keyframe+empty_moov"}}),
        ("a.mov", QUIET_HEVC),
        ("a.mkv", {}),
        (
            "recorded-live.webm",
            {"codec": "libvpx", "options": {"deadline": "realtime"}, "muxer": {"live": "1"}},
        ),
        ("a.avi", {"codec": "mpeg4"}),
        ("b-frames.avi", {}),
        ("a.m2ts", {}),
    ],
)
def test_seeking_finds_the_frame_of_each_time(tmp_path, name, options):
    path = numbered_clip(tmp_path / name, 200, gop_size=17, **options)
    video = vc.load_video(path, fps=0.25)
    assert numbers(video) == [0, 40, 80, 120, 160]
    assert video.times == pytest.approx([0, 4, 8, 12, 16])
    assert (media_kind(path), video.duration) == (
        "video",
        pytest.approx(20),
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"fps": 0.5}, [0, 20, 40, 60, 80]),
        ({"fps": 5, "max_frames": 4}, [0, 25, 50, 75]),
        ({"max_frames": 4}, [0, 33, 66, 99]),
        ({"max_frames": 1}, [0]),
        ({"fps": 1, "start": 6.5}, [65, 75, 85, 95]),
        ({"fps": 2, "start": 2, "end": 3.5}, [20, 25, 30]),
        ({"fps": 1e9, "end": 0.3}, [0, 1, 2]),
        ({"fps": 1e-9, "end": 999}, [0]),
    ],
)
def test_options_choose_the_frames(clip, options, expected):
    video = vc.load_video(clip, **options)
    assert numbers(video) == expected
    assert video.times == pytest.approx([number / 10 for number in expected])


def test_every_kind_of_source_gives_the_same_clip(clip, tmp_path):
    renamed = shutil.copy(clip, tmp_path / "concat:猫 %03d.jpg")
    with clip.open("rb") as file:
        videos = [vc.load_video(source, 0.3) for source in (renamed, clip.read_bytes(), file)]
    videos.append(pickle.loads(pickle.dumps(vc.load_video(clip, 0.3))))
    assert [numbers(video) for video in videos] == [[0, 33, 66]] * 4


def test_a_variable_rate_is_sampled_by_time(tmp_path):
    times = [*np.arange(0, 2, 1 / 30), *np.arange(2, 4, 0.25), 4, 7, 7.5, 7.75]
    video = vc.load_video(numbered_clip(tmp_path / "a.mp4", len(times), times=times), 1, end=8)
    assert video.times == pytest.approx([0, 1, 2, 3, 4, 7])  # The frame at 4 s stays for three.
    assert [times[number] for number in numbers(video)] == pytest.approx(video.times)


@pytest.mark.parametrize(("key_frames", "most"), [(10, 8 * 12), (10_000, 600 * 2)])
def test_gaps_are_skipped_and_rare_key_frames_cost_little(tmp_path, monkeypatch, key_frames, most):
    options = {"preset": "ultrafast", "sc_threshold": "0"}
    path = numbered_clip(tmp_path / "a.mp4", 600, gop_size=key_frames, options=options)
    video, decoded, decode = vc.load_video(path, max_frames=8), [], ContainerReader._decoded

    def counting(*arguments):
        for frame in decode(*arguments):
            decoded.append(frame.pts)
            yield frame

    monkeypatch.setattr(ContainerReader, "_decoded", counting)
    assert numbers(video) == np.linspace(0, 599, 8).round().tolist()
    assert len(decoded) <= most


@pytest.mark.parametrize(
    ("matrix", "stored"),
    [
        ((0, 1, -1, 0), np.rot90(CARD)),  # a phone held upright
        ((-1, 0, 0, -1), np.rot90(CARD, 2)),
        ((0, -1, 1, 0), np.rot90(CARD, -1)),
        ((-1, 0, 0, 1), CARD[:, ::-1]),
        ((0, 1, 1, 0), CARD.swapaxes(0, 1)),
    ],
)
def test_turned_and_mirrored_clips_come_out_upright(tmp_path, matrix, stored):
    data = bytearray(write_clip(tmp_path / "a.mov", [stored] * 4, **QUIET_HEVC).read_bytes())
    a, b, c, d = (value << 16 for value in matrix)
    struct.pack_into(">5i", data, data.rindex(b"tkhd") + 44, a, b, 0, c, d)
    video = vc.load_video(data)
    assert (video.width, video.height) == (96, 64)
    assert_is_card(video.frames[0])


def test_wide_pixels_are_stretched(tmp_path):
    path = write_clip(tmp_path / "a.mp4", [CARD[:, ::2]], sample_aspect_ratio=Fraction(2))
    assert_is_card(vc.load_video(path).frames[0])


def hdr_signal(transfer):
    """The card in BT.2020, with white at 203 nits, by the formulas of ITU-R BT.2087 and BT.2100."""
    levels = CARD / 255
    light = np.where(levels <= 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)
    to_2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]]
    nits = light @ np.transpose(to_2020) * 203
    if transfer == 16:
        power = (nits / 10_000) ** (2610 / 16384)
        return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)
    luminance = np.maximum(nits @ [0.2627, 0.678, 0.0593], 1e-9)[..., None] / 1000
    scene = nits / 1000 * luminance ** (-0.2 / 1.2)
    bright = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)


def yuv_frame(signal, red, blue, full_range):
    """Ten-bit YCbCr for a matrix with these weights."""
    luma = signal @ [red, 1 - red - blue, blue]
    cb, cr = (signal[..., 2] - luma) / (2 - 2 * blue), (signal[..., 0] - luma) / (2 - 2 * red)
    black, span, chroma = (0, 1023, 1023) if full_range else (64, 876, 896)
    planes = [black + span * luma, 512 + chroma * cb[::2, ::2], 512 + chroma * cr[::2, ::2]]
    frame = av.VideoFrame(96, 64, "yuv420p10le")
    for plane, values in zip(frame.planes, planes, strict=True):
        padding = plane.line_size // 2 - plane.width
        plane.update(np.pad(values.round().astype("<u2"), ((0, 0), (0, padding))))
    return frame


@pytest.mark.parametrize(
    ("primaries", "transfer", "matrix", "full_range"),
    [(1, 1, 1, False), (1, 1, 1, True), (6, 6, 6, True), (9, 16, 9, False), (9, 18, 9, False)],
    ids=["BT.709", "full range", "BT.601", "PQ", "HLG"],
)
def test_colours_are_those_that_were_filmed(tmp_path, primaries, transfer, matrix, full_range):
    weights = {1: (0.2126, 0.0722), 6: (0.299, 0.114), 9: (0.2627, 0.0593)}[matrix]
    frame = yuv_frame(hdr_signal(transfer) if transfer > 15 else CARD / 255, *weights, full_range)
    tags = {"color_primaries": primaries, "color_trc": transfer, "colorspace": matrix}
    path = write_clip(
        tmp_path / "a.mov",
        [frame] * 4,
        codec="libx265",
        options={"x265-params": "log-level=none:lossless=1"},
        pix_fmt="yuv420p10le",
        color_range=1 + full_range,
        **tags,
    )
    assert_is_card(vc.load_video(path).frames[0], tolerance=10 if transfer > 15 else 2)


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG"])
def test_an_animation_plays_by_its_own_times(kind):
    frames = [Image.fromarray(numbered_frame(number)) for number in range(4)]
    data = document(frames, kind, duration=[500, 1500, 250, 750])
    video = vc.load_video(data, fps=2)
    assert (numbers(video), video.times, video.duration) == ([0, 1, 2, 3], (0, 0.5, 2, 2.25), 3)
    assert media_kind(data) == "picture"


def test_lists_of_other_files_are_refused_and_never_followed(clip):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        for text in (
            f"#EXTM3U\n#EXT-X-TARGETDURATION:10\n#EXTINF:10,\n{address}\n#EXT-X-ENDLIST\n",
            f"ffconcat version 1.0\nfile {clip.name}\n",
            f'<?xml version="1.0"?>\n<MPD><BaseURL>{address}</BaseURL></MPD>',
        ):
            clip.with_name("list.mp4").write_text(text)
            with pytest.raises(vc.ImageError, match="playlist"):
                vc.load_video(clip.with_name("list.mp4"))
        with pytest.raises(vc.ImageError, match="address"):
            vc.load_video(address)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {}),
        ("index-first.mp4", {"muxer": {"movflags": "faststart"}}),
        ("a.mkv", {}),
        ("a.avi", {"codec": "mpeg4"}),
        ("a.flv", {}),
    ],
)
def test_a_cut_off_clip_is_refused_when_it_is_opened(tmp_path, name, options):
    data = numbered_clip(tmp_path / name, 100, **options).read_bytes()
    for share in (0.02, 0.5, 0.85):
        (tmp_path / name).write_bytes(data[: int(len(data) * share)])
        with pytest.raises(vc.ImageError, match=f"{name}: .*cut off"):
            vc.load_video(tmp_path / name)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_longer_sound_does_not_lengthen_the_clip(tmp_path, name):
    video = vc.load_video(with_sound(tmp_path / name, 9, picture_seconds=3), fps=1)
    assert (numbers(video), video.duration) == ([0, 10, 20], pytest.approx(3))


@pytest.mark.parametrize("name", ["a.m4a", "a.aac"])
def test_sound_alone_is_no_clip(tmp_path, name):
    with pytest.raises(vc.ImageError, match="no video stream"):
        vc.load_video(with_sound(tmp_path / name, 1))


def test_an_encrypted_clip_is_called_that(tmp_path):
    keys = {"encryption_key": "0" * 32, "encryption_kid": "1" * 32}
    path = numbered_clip(tmp_path / "a.mp4", 9, muxer={"encryption_scheme": "cenc-aes-ctr", **keys})
    with pytest.raises(vc.ImageError, match="is encrypted"):
        vc.load_video(path)


def test_sizes_past_the_limits_are_refused(clip, monkeypatch):
    monkeypatch.setattr("mlx_vischat.media.ffmpeg.MAX_FRAME_PIXELS", 128 * 48 - 1)
    with pytest.raises(vc.ImageError, match="128x48 is over the limit"):
        vc.load_video(clip)
    gif = bytearray(document([Image.new("L", (8, 8), level) for level in range(30)], "GIF"))
    gif[6:10] = struct.pack("<HH", 9000, 9000)
    with pytest.raises(vc.ImageError, match="30 frames of 9000x9000 are over the limit"):
        vc.load_video(gif)


@pytest.mark.parametrize(
    "options",
    [
        {"fps": 0},
        {"fps": float("nan")},
        {"fps": "2"},
        {"max_frames": 0},
        {"start": -1},
        {"start": 10},
        {"start": 3, "end": 3},
    ],
    ids=str,
)
def test_a_bad_option_is_named(clip, options):
    with pytest.raises(vc.InvalidInputError, match=next(iter(options))):
        vc.load_video(clip, **options)


def test_a_clip_is_no_picture(clip):
    with pytest.raises(vc.ImageError, match="this is a clip"):
        vc.load_image_rgb(clip)


def test_frames_given_by_hand_are_kept():
    video = vc.VisionVideo([CARD, Image.fromarray(CARD), CARD], np.array([0, 0.5, 7]))
    assert (video.times, repr(video)) == ((0, 0.5, 7), "VisionVideo(3 frames, 96x64, 7 s)")
    assert_is_card(video.frames[1])
    assert Image.open(io.BytesIO(video._repr_png_())).size == (96, 64)


@pytest.mark.parametrize(
    ("frames", "times", "cause"),
    [
        ([], [], "at least one"),
        ([CARD], [0, 1], "1 frames and 2 times"),
        ([CARD] * 2, [1, 0], "backwards"),
        ([CARD], [float("inf")], "seconds"),
        ("a.mp4", [0], "load_video"),
    ],
)
def test_frames_and_times_must_match(frames, times, cause):
    with pytest.raises(vc.InvalidInputError, match=cause):
        vc.VisionVideo(frames, times)
