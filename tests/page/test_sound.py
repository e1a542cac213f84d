import pytest
from playwright.sync_api import expect

from support.clips import tone, write_sound
from support.visit import send

pytestmark = pytest.mark.tools


def test_a_recording_is_answered_and_can_be_played(visit, tiny, tmp_path):
    chat = visit("chat", tiny("qwen3omni-asr"))
    chat.choose("Attach", write_sound(tmp_path / "memo.wav", tone(1)))
    send(chat, "What is said?")
    expect(chat.view.locator(".assistant .hint")).to_contain_text("token")
    assert chat.posted[0]["messages"][0]["content"][0]["type"] == "input_audio"
    chat.reload()
    expect(chat.view.locator(".user audio")).to_have_js_property("duration", 1)


def test_the_page_says_that_a_clips_sound_was_left_out(visit, tmp_path):
    chat = visit("chat")
    chat.choose("Attach", write_sound(tmp_path / "talk.mp4", tone(1), frames=range(10)))
    send(chat, "What is said?")
    expect(chat.view.locator(".assistant .hint")).to_contain_text(
        "talk.mp4: its sound was left out"
    )
