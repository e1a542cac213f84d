import json
import zipfile

import pytest

import mlx_vischat as vc
from support.engine import assert_same_logits, picture


def chat_of(pair):
    chat = pair.create_chat("Be brief \ud83d.", 4)
    chat.add_user_image(picture())
    chat.add_user("What is it?")
    chat.respond().read()
    chat.add_user_video(vc.VisionVideo([picture(64, 64, seed) for seed in range(4)], [0, 1, 2, 3]))
    return chat


@pytest.fixture
def saved(tiny, tmp_path):
    chat_of(tiny("qwen3vl", max_image_tokens=24)).save(path := tmp_path / "chat.vischat")
    return path


@pytest.mark.parametrize("name", ["smolvlm", "gemma3", "qwen25vl", "qwen35"])
def test_a_loaded_chat_goes_on_as_the_saved_one_does(tiny, tmp_path, name):
    pair = tiny(name, max_image_tokens=24)
    chat = chat_of(pair)
    chat.save(tmp_path / "chat.vischat")
    pair.model.clear_cache()
    loaded = vc.Pair(pair.model).load_chat(tmp_path / "chat.vischat")
    assert (loaded.max_tokens, loaded.messages[-1]) == (4, chat.messages[-1])
    for one in (loaded, chat):
        one.add_user("And this?")
        one.respond()
    assert_same_logits(loaded.session.logits, chat.session.logits)
    loaded.reset()
    assert loaded.messages == chat.messages[:1]


def test_another_model_is_refused(tiny, saved):
    with pytest.raises(vc.PairMismatchError, match="another model, qwen3vl"):
        tiny("qwen3vlmoe").load_chat(saved)


def test_a_newer_or_damaged_file_is_refused(tiny, saved, tmp_path):
    pair = tiny("qwen3vl", max_image_tokens=24)
    with zipfile.ZipFile(newer := tmp_path / "newer", "w") as archive:
        archive.writestr("chat.json", json.dumps({"version": 2}))
    with pytest.raises(vc.InvalidInputError, match=r"version 2.*Upgrade"):
        pair.load_chat(newer)
    whole = saved.read_bytes()
    for damaged in (b"", b"notes", whole[: len(whole) // 2], whole[:2000] + b"x" + whole[2001:]):
        saved.write_bytes(damaged)
        with pytest.raises(vc.InvalidInputError, match="not a saved chat, or is damaged"):
            pair.load_chat(saved)
    with pytest.raises(vc.InvalidInputError, match="can't be read"):
        pair.load_chat(tmp_path / "missing")


def test_a_failed_save_leaves_the_old_file(tiny, saved, monkeypatch):
    before, chat = saved.read_bytes(), chat_of(tiny("qwen3vl", max_image_tokens=24))

    def disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(vc.SoftTokens, "write", disk_full)
    with pytest.raises(vc.OutputError, match="No space left"):
        chat.save(saved)
    assert (saved.read_bytes(), list(saved.parent.iterdir())) == (before, [saved])
