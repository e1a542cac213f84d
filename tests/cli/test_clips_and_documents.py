"""Clips and documents through every way in: ask, chat, Python and the server."""

import json
from pathlib import Path

import pytest
from PIL import Image

import mlx_vischat as vc
from support.clips import document, numbered_clip
from support.engine import picture
from support.live_server import live_server
from support.serving import b64, call

PAIR_ROWS, PAGE_ROWS = 8, 12  # of the tiny Qwen3-VL pair
BRIEFLY = ("--json", "--max-tokens", 2, "--temperature", 0)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    numbered_clip("clip.mp4", 40)
    pages = [Image.fromarray(picture(96, 128, seed)) for seed in range(4)]
    for kind in ("pdf", "tiff", "gif"):
        Path(f"four.{kind}").write_bytes(document(pages, kind, duration=1000))


@pytest.fixture
def run(vischat, pair_files):
    model = ("-m", pair_files("qwen3vl")[0], "--max-image-tokens", PAGE_ROWS, *BRIEFLY)
    return lambda command, *arguments, **typed: vischat(command, *model, *arguments, **typed)


@pytest.mark.parametrize(
    ("arguments", "rows"),
    [
        (["clip.mp4"], 4 * PAIR_ROWS),
        (["clip.mp4", "--fps", 1], 2 * PAIR_ROWS),
        (["clip.mp4", "What happens?", "--max-frames", 2], PAIR_ROWS),
        (["four.pdf"], 4 * PAGE_ROWS),
        (["four.tiff"], 4 * PAGE_ROWS),
        (["four.pdf", "clip.mp4", "--pages", "2-3"], 2 * PAGE_ROWS + 4 * PAIR_ROWS),
        (["four.gif", "--fps", 1], 2 * PAGE_ROWS),
    ],
    ids=str,
)
def test_ask_gives_the_model_every_chosen_frame_and_page(run, arguments, rows):
    code, out, err = run("ask", *arguments)
    assert code == 0, err
    assert json.loads(out)["usage"]["image_tokens"] == rows


def test_ask_says_when_it_takes_only_a_first_frame(run, caplog):
    assert json.loads(run("ask", "four.gif")[1])["usage"]["image_tokens"] == PAGE_ROWS
    assert caplog.messages == ["four.gif: only the first of its 4 frames is used."]


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (["four.pdf", "--pages", "5"], 1, "has 4 pages"),
        (["four.pdf", "--context", 40], 1, "Choose up to 2 pages with --pages"),
        (["four.pdf", "--context", 55], 1, "the context holds 55"),
        (["four.pdf", "missing.mov"], 1, "missing.mov: no such file"),
        (["four.pdf", "--pages", "3-1"], 2, "--pages"),
        (["clip.mp4", "--fps", 0], 2, "--fps"),
    ],
    ids=str,
)
def test_ask_explains_what_it_cannot_do(run, arguments, code, cause):
    failed, out, err = run("ask", *arguments)
    assert (failed, out) == (code, "")
    assert cause in err


def test_a_saved_chat_goes_on_as_if_it_had_not_stopped(run):
    start = "/video four.gif\n/pages 1,4\n/document four.pdf\nWhat?\n/save 'my chat'\n"
    _, out, err = run("chat", typed=start + "And then?")
    first, second = map(json.loads, out.splitlines())
    assert first["usage"]["image_tokens"] == 4 * PAGE_ROWS
    assert "2 of 4 pages" in err
    _, out, err = run("chat", typed="/load my chat\n/load clip.mp4\n/save my chat\nAnd then?")
    resumed = json.loads(out)
    assert err.count("error:") == 1
    assert resumed["text"] == second["text"]
    assert resumed["usage"]["prompt_tokens"] == second["usage"]["prompt_tokens"]


def test_save_replaces_no_other_file(run):
    before = Path("four.pdf").read_bytes()
    assert "is not a saved chat" in run("chat", typed="/save four.pdf")[2]
    assert Path("four.pdf").read_bytes() == before


def test_python_and_the_server_answer_as_ask_does(run, tiny):
    pair = tiny("qwen3vl", max_image_tokens=PAGE_ROWS)
    for name in ("four.tiff", "four.pdf", "clip.mp4"):
        expected = json.loads(run("ask", name, "What?")[1])
        assert pair.ask(name, "What?", max_tokens=2) == expected["text"]
    assert pair.ask(vc.load_video("clip.mp4"), "What?", max_tokens=2) == expected["text"]
    clip = {"url": f"data:video/mp4;base64,{b64(Path('clip.mp4').read_bytes())}"}
    content = [{"type": "video_url", "video_url": clip}, {"type": "text", "text": "What?"}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 2, "temperature": 0}
    with live_server(pair) as url:
        answer = call(url, "/v1/chat/completions", body).json
    assert answer["choices"][0]["message"]["content"] == expected["text"]
    assert answer["usage"]["prompt_tokens"] == expected["usage"]["prompt_tokens"]
