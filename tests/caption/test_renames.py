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
    expected = "Reworded." if move is shutil.move else "Old. About a."
    put(f"{stem}.txt", expected)
    for _ in range(2):
        run(existing="append")
        assert text(f"{stem}.txt") == expected


def rename(old, new):
    for path in Path().glob(f"{old}.*"):
        path.rename(new + path.suffix)


@pytest.mark.parametrize("caption", ["About z.", "Reworded."])
def test_an_old_entry_of_a_name_hides_no_addition(caption):
    run({"b.png": {"error": "broken"}}, existing="overwrite")
    rename("b", "z")
    run(existing="append")
    rename("z", "b")
    put("b.txt", caption)
    assert (run(existing="append")["b.png"].status, text("b.txt")) == ("skipped", caption)
    assert run(existing="append", restart=True)["b.png"].status == "captioned"


def test_a_run_sees_what_was_added_under_another_name_since_it_began():
    put("b.txt", "Old.")
    results = ScriptedModel().start(".", existing="append")
    next(results)
    rename("b", "z")
    run(existing="append")
    rename("z", "b")
    assert ([result.status for result in results], text("b.txt")) == (["skipped"], "Old. About z.")


def test_an_append_follows_two_pictures_that_swap_folders():
    make_pictures(Path(), "x/c.png", "y/c.png")
    run(existing="append")
    for old, new in (("x/c", "t"), ("y/c", "x/c"), ("t", "y/c")):
        rename(old, new)
    put("x/c.txt", "One.")
    put("y/c.txt", "Two.")
    assert {result.status for result in ScriptedModel().start(".", existing="append")} == {
        "skipped"
    }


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
