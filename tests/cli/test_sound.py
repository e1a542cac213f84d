"""Sound, and the parts of a clip, on the command line."""

import json
import re
import tracemalloc
from pathlib import Path

import pytest

from mlx_vischat.api import transcription
from support.clips import tone, write_sound


@pytest.fixture
def run(vischat, pair_files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(transcription, "_MAX_TOKENS", 4)
    write_sound("memo.flac", tone(2))
    write_sound("clip.mkv", tone(4), codec="flac", frames=range(40))

    def command(name, *arguments, model="qwen3omni-audio", **typed):
        return vischat(name, "-m", pair_files(model)[0], *arguments, **typed)

    return command


@pytest.mark.parametrize(
    ("arguments", "rows"),
    [
        (["memo.flac"], 26),
        (["memo.flac", "--start", "0:01"], 13),
        (["clip.mkv", "--fps", 1], 2 * 5 + 52),
        (["clip.mkv", "--fps", 1, "--no-sound"], 2 * 5),
        (["clip.mkv", "--fps", 1, "--start", 1, "--end", "0:00:03.0"], 5 + 26),
    ],
    ids=str,
)
def test_ask_takes_the_chosen_part(run, arguments, rows):
    code, out, err = run("ask", *arguments, "--json", "--max-tokens", 1, "--max-image-tokens", 10)
    assert code == 0, err
    assert json.loads(out)["usage"]["image_tokens"] == rows


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["--start", "soon"], "1:30"), (["--start", 9], "past the end"), (["--end", 0], "not after")],
)
def test_a_bad_time_is_named(run, arguments, cause):
    code, _, err = run("ask", "memo.flac", *arguments)
    assert code
    assert cause in err


def test_chat_caption_and_decide_take_recordings(run):
    out = run("chat", "--json", "--max-tokens", 1, typed="/audio clip.mkv\nWhat?")[1]
    assert json.loads(out)["usage"]["image_tokens"] == 52
    out = run("decide", ".", "--include", "audio", "--question", "Music?", "--json")[1]
    assert "memo.flac" in out
    assert "can't hear" in run("caption", "memo.flac", model="qwen3vl")[2]
    assert run("caption", ".", "--include", "audio", "--max-tokens", 4)[0] == 0
    assert Path("memo.txt").read_text().strip()


def test_transcribe_writes_subtitles_with_the_pieces_times(run):
    samples = tone(40)
    samples[25 * 16_000 :][:3200] = 0
    write_sound("talk.flac", samples)
    code, out, err = run("transcribe", "talk.flac", "--format", "srt", "--start", 1)
    assert code == 0, err
    cues = re.findall(r"(\d)\n(.*) --> (.*)\n.+\n\n", out)
    assert cues == [("1", "00:00:01,000", "00:00:25,100"), ("2", "00:00:25,100", "00:00:40,000")]
    piece = json.loads(run("transcribe", "memo.flac", "--json", "--max-tokens", 1)[1])
    assert (piece["start"], piece["end"], piece["is_cut_off"]) == (0, 2, True)
    assert "can't hear" in run("transcribe", "talk.flac", model="qwen3vl")[2]


@pytest.mark.slow
def test_transcribing_takes_no_more_memory_for_a_longer_recording(run):
    def peak(minutes):
        write_sound("long.flac", tone(60 * minutes))
        tracemalloc.start()
        code = run("transcribe", "long.flac", model="gemma4uv-audio")[0]
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert code == 0
        return most

    assert peak(24) < 1.3 * peak(8)
