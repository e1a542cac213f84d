"""An addition lands once, whatever a picture is called."""

import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

from support.captioning import ScriptedModel, make_pictures, put, run, text


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    make_pictures(tmp_path, "a.png", "b.png")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.mark.parametrize("move", [shutil.move, shutil.copy])
@pytest.mark.parametrize("stem", ["z", "sub/a"])
def test_an_append_follows_a_picture_that_moves_with_its_caption(move, stem):
    put("a.txt", "Old.")
    run(existing="append")
    Path("sub").mkdir()
    for ending in (".png", ".txt"):
        move(f"a{ending}", stem + ending)
    for _ in range(2):
        run(existing="append")
        assert text(f"{stem}.txt") == "Old. About a."


def rename(old, new):
    for path in Path().glob(f"{old}.*"):
        path.rename(new + path.suffix)


@pytest.mark.parametrize("existing", ["append", "prepend"])
@pytest.mark.parametrize("separator", [None, ""])
def test_text_that_is_there_is_not_added_again_without_the_journal(existing, separator):
    put("a.txt", "mine")
    run(existing=existing, separator=separator)
    Path(".vischat-captions.journal").unlink()
    put("a.txt", expected := f"Edited. {text('a.txt')}")
    assert run(existing=existing, separator=separator)["a.png"].status == "skipped"
    assert text("a.txt") == expected


def test_a_word_inside_another_is_still_added():
    put("a.txt", "category")
    run({"a.png": {"text": "cat"}}, existing="append")
    assert text("a.txt") == "category, cat"


def test_a_run_sees_what_was_added_under_another_name_since_it_began():
    put("b.txt", "Old.")
    results = ScriptedModel().start(".", existing="append")
    next(results)
    rename("b", "z")
    run(existing="append")
    rename("z", "b")
    assert ([result.status for result in results], text("b.txt")) == (["skipped"], "Old. About z.")


def test_an_append_follows_a_picture_that_was_converted():
    put("a.txt", "Old.")
    run(existing="append")
    Image.open("a.png").save("a.jpg")
    Path("a.png").unlink()
    for expected in ("Old. About a.", "Reworded."):
        put("a.txt", expected)
        run(existing="append")
        assert text("a.txt") == expected


@pytest.mark.parametrize("touched", [False, True])
def test_a_copy_of_a_picture_with_its_own_caption_gets_the_addition(touched):
    run(existing="append")
    if touched:
        os.utime("a.png", (0, 0))
    shutil.copy2("a.png", "c.png")
    put("c.txt", "Mine.")
    run(existing="append")
    assert text("c.txt") == "Mine. About c."
