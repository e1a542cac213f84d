"""Clips and documents over HTTP."""

import pytest
from PIL import Image

import mlx_vischat as vc
from support.clips import document, numbered_clip, numbered_frame, printed_page
from support.live_server import live_server
from support.serving import CHAT, b64, call, chat_body, content, picture

PAGES = [printed_page(text, (85, 110)) for text in "AB"]
PARAMS = vc.SamplingParams(max_tokens=4)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    numbered_clip(path := tmp_path_factory.mktemp("clip") / "clip.mp4", 20)
    return path.read_bytes()


@pytest.fixture(scope="module")
def small(tiny):
    return tiny("qwen3vl", max_image_tokens=24)


def part(kind, data):
    url = f"data:application/octet-stream;base64,{b64(data)}"
    given = {"filename": "a", "file_data": url} if kind == "file" else {"url": url}
    return {"type": kind, kind: given}


def asking(*parts):
    question = {"type": "text", "text": "What?"}
    return chat_body(messages=[{"role": "user", "content": [*parts, question]}])


def test_every_route_answers_as_python_does(small, clip):
    pdf, tiff = document(PAGES), document(PAGES, "TIFF")
    with live_server(small) as url:
        for kind, data in [("video_url", clip), ("file", clip), ("file", pdf), ("image_url", tiff)]:
            (expected,) = small.ask_many([data], "What?", PARAMS)
            answer = call(url, CHAT, asking(part(kind, data)))
            assert content(answer) == expected.text
            assert answer.json["usage"]["prompt_tokens"] == expected.usage.prompt_tokens
            parts = [{"type": "input_file", "file_data": b64(data), "detail": "auto"}]
            asked = {"role": "user", "content": [*parts, {"type": "input_text", "text": "What?"}]}
            response = call(url, "/v1/responses", {"input": [asked], "max_output_tokens": 1}).json
            assert response["usage"]["input_tokens"] == expected.usage.prompt_tokens


def test_the_limits_cover_every_page_and_frame(small, clip):
    tiff = document([Image.new("RGB", (8, 8)), PAGES[0]], "TIFF")
    gif = document([Image.fromarray(numbered_frame(number)) for number in (1, 2)], "GIF")
    with live_server(small, pixels=1000, images=2) as url:
        for kind, data in [("video_url", clip), ("video_url", gif), ("file", clip), ("file", tiff)]:
            assert "limit of 1,000 pixels" in call(url, CHAT, asking(part(kind, data))).refusal()
        assert (
            "has 4 pictures" in call(url, CHAT, asking(part("file", document(PAGES * 2)))).refusal()
        )


def test_a_bad_file_is_refused_by_name(url, clip):
    playlist, pdf = b"#EXTM3U\n#EXTINF:1,\nclip.mp4\n", document(PAGES)
    for data in (clip[: len(clip) // 2], playlist, pdf[:300], b"plain text"):
        for kind in ("video_url", "file"):
            refusal = call(url, CHAT, asking(part(kind, data))).refusal()
            assert refusal.startswith(f"messages[0].content[0].{kind}")
    assert "not a clip" in call(url, CHAT, asking(part("video_url", pdf))).refusal()
    stored = {"type": "file", "file": {"file_id": "file-1"}}
    assert "Send file_data instead" in call(url, CHAT, asking(stored)).refusal()


def test_damaged_metadata_does_not_cost_a_picture(url):
    clean = picture(1)
    damaged = clean[:33] + b"\0\0\0\3tEXta\0b" + bytes(4) + clean[33:]  # A wrong checksum.
    assert content(call(url, CHAT, chat_body(damaged))) == content(
        call(url, CHAT, chat_body(clean))
    )
