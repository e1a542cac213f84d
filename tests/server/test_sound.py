"""Sound over HTTP, through OpenAI's own client."""

import json
import queue
from concurrent.futures import CancelledError, ThreadPoolExecutor

import openai
import pytest

import mlx_vischat as vc
from mlx_vischat.api import transcription
from mlx_vischat.media.files import CANCELLED
from mlx_vischat.media.video.containers import ContainerReader
from support.clips import numbered_clip, tone, write_sound
from support.live_server import live_server
from support.serving import b64, call, client_of

ROUTE = "/v1/audio/transcriptions"


@pytest.fixture(scope="module")
def hearing(tiny):
    with live_server(tiny("qwen3omni-audio")) as url:
        yield url


@pytest.fixture
def memo(tmp_path, monkeypatch):
    monkeypatch.setattr(transcription, "_MAX_TOKENS", 4)
    return write_sound(tmp_path / "memo.mp3", tone(2))


def ask(url, part):
    messages = [{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}]
    create = client_of(url).chat.completions.with_raw_response.create
    return create(model="any", messages=messages, max_tokens=3, temperature=0)


def test_an_input_audio_part_is_heard_as_in_python(hearing, url, tiny, memo):
    part = {"type": "input_audio", "input_audio": {"data": b64(memo.read_bytes()), "format": "mp3"}}
    (expected,) = tiny("qwen3omni-audio").ask_many([memo], "What?", vc.SamplingParams(max_tokens=3))
    reply = ask(hearing, part).parse()
    assert reply.choices[0].message.content == expected.text
    assert reply.usage.prompt_tokens == expected.usage.prompt_tokens
    with pytest.raises(openai.BadRequestError, match=r"content\[0\].input_audio.*t hear"):
        ask(url, part)


def test_a_client_is_told_that_a_clips_sound_was_left_out(url, tmp_path):
    clip = write_sound(tmp_path / "a.mp4", tone(1), frames=range(10)).read_bytes()
    reply = ask(url, {"type": "video_url", "video_url": f"data:video/mp4;base64,{b64(clip)}"})
    (warning,) = json.loads(reply.headers["Vischat-Warnings"])
    assert warning.startswith("messages[0].content[0].video_url: its sound was left out")


def test_stopping_the_server_ends_a_clips_decoding(tiny, tmp_path, monkeypatch):
    events = queue.Queue()

    def never_ending(*_):
        events.put(CANCELLED.get())
        CANCELLED.get().wait(120)
        raise CancelledError

    monkeypatch.setattr(ContainerReader, "read", never_ending)
    clip = b64(numbered_clip(tmp_path / "a.mp4", 3).read_bytes())
    with ThreadPoolExecutor() as client:
        with live_server(tiny("qwen3vl")) as url:
            client.submit(ask, url, {"type": "video_url", "video_url": clip})
            cancelled = events.get(timeout=120)
        assert cancelled.wait(60)


def test_a_transcription_comes_in_each_format(hearing, tiny, memo):
    (piece,) = tiny("qwen3omni-audio").transcribe(memo, "de", "Names")

    def transcribe(**options):
        create = client_of(hearing).audio.transcriptions.create
        return create(file=memo, model="whisper-1", language="de", prompt="Names", **options)

    assert transcribe().text == transcribe(response_format="text").strip() == piece.text
    assert (
        transcribe(response_format="srt") == f"1\n00:00:00,000 --> 00:00:02,000\n{piece.text}\n\n"
    )
    assert transcribe(response_format="vtt").startswith("WEBVTT\n\n1\n00:00:00.000 --> ")
    verbose = transcribe(response_format="verbose_json", timestamp_granularities=["segment"])
    assert (verbose.duration, verbose.segments[0].text) == (2, piece.text)
    assert [event.type[16:] for event in transcribe(stream=True)] == ["delta", "done"]


def test_a_bad_transcription_request_is_named(hearing, url, memo):
    for server, options, cause in [
        (url, {}, "t hear"),
        (hearing, {"file": b"words"}, "file: not sound"),
        (hearing, {"response_format": "pdf"}, "response_format"),
        (hearing, {"timestamp_granularities": ["word"]}, "send segment"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            client_of(server).audio.transcriptions.create(**{"file": memo, "model": "a", **options})
    assert "no multipart form" in call(hearing, ROUTE, {"file": "a.mp3"}).refusal()
