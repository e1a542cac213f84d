import numpy as np
import pytest

import mlx_vischat as vc
from mlx_vischat.media.open import MediaOptions, media_kind, open_media
from mlx_vischat.media.sound import Audio, load_audio
from support.clips import numbered_clip, tone, write_sound


def assert_is_tone(samples, seconds, hertz=440):
    assert len(samples) / 16_000 == pytest.approx(seconds, abs=0.1)
    middle = samples[4000:12_000]
    assert 2 * np.abs(np.fft.rfft(middle)).argmax() == hertz
    assert middle.std() == pytest.approx(0.5 / 2**0.5, rel=0.06)


@pytest.mark.parametrize(
    ("name", "codec", "rate", "layout"),
    [
        ("a.wav", "pcm_s16le", 44_100, "stereo"),
        ("b.wav", "pcm_s24le", 96_000, "7.1"),
        ("c.wav", "pcm_mulaw", 8000, "mono"),
        ("a.mp3", "libmp3lame", 44_100, "stereo"),
        ("a.m4a", "aac", 48_000, "stereo"),
        ("a.aac", "aac", 22_050, "mono"),
        ("a.flac", "flac", 48_000, "5.1"),
        ("a.ogg", "flac", 32_000, "stereo"),
        ("a.opus", "libopus", 48_000, "mono"),
        ("a.webm", "libopus", 48_000, "stereo"),
        ("a.aiff", "pcm_s16be", 11_025, "mono"),
        ("a.caf", "pcm_s16le", 44_100, "mono"),
    ],
)
def test_any_format_rate_and_layout_gives_the_same_sound(
    tmp_path, caplog, name, codec, rate, layout
):
    data = write_sound(tmp_path / name, tone(1, rate), rate, codec, layout).read_bytes()
    assert media_kind(data) == "sound"
    assert_is_tone(open_media(data).samples, 1)
    assert caplog.messages == []


def test_samples_at_16_khz_are_kept_exactly(tmp_path):
    path = write_sound(tmp_path / "a.wav", tone(1), codec="pcm_f32le", layout="stereo")
    np.testing.assert_array_equal(load_audio(path).samples, tone(1))
    np.testing.assert_array_equal(Audio(tone(1), 16_000).samples, tone(1))
    np.testing.assert_array_equal(load_audio(path, 0.25, 0.5).samples, tone(1)[4000:8000])
    assert_is_tone(Audio(tone(2, 44_100).astype(float), 44_100).samples, 2)


def test_recordings_that_were_joined_are_heard_whole(tmp_path):
    first = write_sound(tmp_path / "a.mp3", tone(1, 44_100), 44_100, layout="stereo").read_bytes()
    second = write_sound(tmp_path / "b.mp3", tone(1, 22_050, 880), 22_050).read_bytes()
    assert_is_tone(load_audio(first + second).samples[-16_000:], 1, 880)


def test_a_clips_track_keeps_time_with_its_frames(tmp_path):
    path = write_sound(tmp_path / "a.mkv", tone(2), codec="flac", frames=range(30), delay=1)
    for sound in (load_audio(path, start=0.5), vc.load_video(path, start=0.5).sound):
        assert np.flatnonzero(sound.samples)[0] == pytest.approx(8000, abs=20)
    assert open_media(path, MediaOptions(no_sound=True)).sound is None


@pytest.mark.parametrize("name", ["a.wav", "a.mp3", "a.flac", "a.opus"])
def test_a_cut_recording_is_heard_as_far_as_it_goes_and_the_user_is_told(tmp_path, caplog, name):
    data = write_sound(tmp_path / name, tone(6, 48_000), 48_000).read_bytes()
    assert 1 < load_audio(data[: len(data) // 2]).duration < 4
    assert "it is cut off" in caplog.text


def test_what_holds_no_sound_is_named(tmp_path):
    header = write_sound(tmp_path / "a.wav", tone(1)).read_bytes()
    empty = header[: header.index(b"data") + 4] + bytes(4)
    for source, cause in [
        (empty, "track is empty"),
        (numbered_clip(tmp_path / "a.mp4", 3), "no sound track"),
        (b"words", "not sound in a known format"),
        (b"ID3\x03\0" + bytes(999), "damaged"),
    ]:
        with pytest.raises(vc.ImageError, match=cause):
            load_audio(source)
    with pytest.raises(vc.InvalidInputError, match="past the end"):
        load_audio(header, start=2)


@pytest.mark.parametrize(
    ("samples", "rate", "cause"),
    [
        (np.zeros((2, 9)), 8000, "one channel"),
        (np.zeros(9, np.int16), 8000, "floats"),
        ([], 8000, "at least one"),
        ([np.nan], 8000, "NaN"),
        ([0.0], 16, "rate is 16"),
    ],
)
def test_bad_samples_are_refused(samples, rate, cause):
    with pytest.raises(vc.InvalidInputError, match=cause):
        Audio(samples, rate)


def test_a_sound_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("mlx_vischat.media.sound.MAX_SECONDS", 1)
    with pytest.raises(vc.ImageError, match=r"over the limit.*vischat transcribe"):
        load_audio(write_sound(tmp_path / "a.wav", tone(2))).duration  # noqa: B018


def test_pieces_are_cut_in_pauses_and_lose_nothing(tmp_path):
    samples = tone(70)
    for second in (5, 24, 51):
        samples[second * 16_000 :][:4000] = 0
    path = write_sound(tmp_path / "a.wav", samples, codec="pcm_f32le")
    starts, pieces = zip(*load_audio(path).pieces(30), strict=True)
    assert starts == pytest.approx([0, 24.125, 51.125], abs=0.05)
    np.testing.assert_array_equal(np.concatenate(pieces), samples)
