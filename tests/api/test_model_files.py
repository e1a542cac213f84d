"""Files as publishers write them, and files that change while they are loaded."""

import os
import shutil

import pytest

import mlx_vischat as vc
from support.engine import picture
from support.patching import misreading


def test_googles_qat_layout_loads_and_tokenises_as_a_converted_file(tiny, pair_files, monkeypatch):
    def answer(pair):
        chat = pair.create_chat("Be brief.", 4)
        chat.add_user_image(picture())
        chat.add_user("What is it?")
        return chat.respond().read(), chat.last_reply.usage.prompt_tokens

    expected = answer(tiny("gemma3"))
    misreading("gemma3.vision.block_count", 27)(monkeypatch)
    misreading("tokenizer.ggml.add_space_prefix")(monkeypatch)
    assert answer(vc.load(*pair_files("gemma3"), kernels="host", dtype="float32")) == expected


@pytest.fixture
def copies(pair_files, tmp_path):
    paths = [shutil.copy(path, tmp_path / path.name) for path in pair_files("qwen3vl")]
    for path in paths:
        os.utime(path, (0, 0))  # Any later write then shows, however coarse the clock.
    return paths


@pytest.mark.parametrize("which", [0, 1])
@pytest.mark.parametrize("growth", [4096, 0, -4096])
def test_a_file_that_is_written_over_fails_the_next_request(copies, which, growth):
    pair, size = vc.load(*copies, kernels="host"), copies[which].stat().st_size
    with copies[which].open("wb") as file:
        file.write(bytes(size + growth))
    with pytest.raises(vc.ModelFileError, match="written to after it was loaded"):
        pair.ask(picture(), "What?")


def test_an_open_reply_and_the_calls_by_hand_notice_too(copies):
    pair = vc.load(*copies, kernels="host")
    reply = pair.stream(None, "Hi")
    os.truncate(copies[0], 0)
    for call in (
        reply.read,
        lambda: pair.model.forward([[1]]),
        lambda: pair.model.embed_text_rows([1]),
    ):
        with pytest.raises(vc.ModelFileError):
            call()


def test_a_file_that_is_moved_into_place_leaves_the_model_as_it_was(copies, tmp_path):
    pair = vc.load(*copies, kernels="host")
    before = pair.stream(None, "Hi", max_tokens=3).read()
    (tmp_path / "new").write_bytes(b"GGUF")
    (tmp_path / "new").replace(copies[0])
    copies[1].unlink()
    assert pair.stream(None, "Hi", max_tokens=3).read() == before
