"""Stop a run at each of its writes in turn: the rerun must end as an unbroken run does."""

import errno
import itertools
import json
import os
import shutil

import pytest

from mlx_vischat.atomic import DiskFullError
from mlx_vischat.errors import OutputError
from support.captioning import ScriptedModel, make_pictures, snapshot

FORMS = {
    "text": {},
    "mirror": {"output_dir": "out"},
    "xmp": {"xmp": True},
    "jsonl": {"jsonl": "metadata.jsonl"},
    "csv": {"csv": "captions.csv"},
    "all": {"extension": ".txt", "xmp": True, "jsonl": "c.jsonl", "csv": "c.csv", "html": "c.html"},
}


def visible(folder):
    return {name: data for name, data in snapshot(folder).items() if ".vischat" not in name}


@pytest.fixture
def photos(tmp_path, monkeypatch):
    make_pictures(tmp_path / "photos", "a.png", "b.png", "sub/c.png")
    monkeypatch.chdir(tmp_path / "photos")
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    return tmp_path / "photos"


@pytest.mark.parametrize("existing", ["skip", "overwrite", "append", "prepend"])
@pytest.mark.parametrize("form", FORMS)
def test_a_kill_at_any_write_neither_doubles_nor_redoes(photos, monkeypatch, form, existing):
    ScriptedModel({"a.png": {"text": "Old."}}).run("a.png", **FORMS[form])
    model, kills = ScriptedModel(), []

    def copy_the_disk(_descriptor):
        copy = shutil.copytree(photos, photos.with_name(f"killed-{len(kills)}"))
        kills.append((copy, list(model.asked)))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", copy_the_disk)
        for _ in model.start(".", existing=existing, **FORMS[form]):
            copy_the_disk(None)
            before_the_end = len(kills)
    if existing == "overwrite":  # Once it has ended, a rerun is another overwrite.
        del kills[before_the_end:]
    assert len(kills) >= 5
    for copy, asked_before in kills:
        monkeypatch.chdir(copy)
        rerun = ScriptedModel()
        rerun.run(".", existing=existing, **FORMS[form])
        # Only a caption that had reached no output is asked for again.
        assert model.asked in (asked_before + rerun.asked, asked_before[:-1] + rerun.asked)
        assert visible(copy) == visible(photos)
        assert not list(copy.rglob("*.tmp"))


@pytest.mark.parametrize("room", range(8))
def test_a_full_disk_stops_the_run_and_loses_nothing(photos, monkeypatch, room):
    options = {"existing": "append", "extension": ".txt", "jsonl": "c.jsonl"}
    (photos / "b.txt").write_text("Old.")
    writes = itertools.count()

    def fill_up(descriptor):
        if next(writes) >= room:
            os.ftruncate(descriptor, os.fstat(descriptor).st_size - 5)
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(DiskFullError, match="Free some space"):
        patch.setattr(os, "fsync", fill_up)
        ScriptedModel().run(".", **options)
    assert not list(photos.rglob("*.tmp"))
    ScriptedModel().run(".", **options)
    assert (photos / "b.txt").read_text() == "Old. About b.\n"
    rows = map(json.loads, (photos / "c.jsonl").read_text().splitlines())
    assert [row["text"] for row in rows] == ["About a.", "Old. About b.", "About c."]


def test_an_append_lands_once_whatever_happens_in_between(photos):
    (photos / "a.txt").write_text("Old.")
    ScriptedModel().run("a.png", existing="append")
    os.utime(photos / "a.png", (0, 0))
    (photos / "a.txt").write_text("Edited. About a.")
    for shard in ("1/2", "2/2", "1/1"):
        ScriptedModel().run(photos, existing="append", shard=shard)
    assert (photos / "a.txt").read_text() == "Edited. About a."
    assert (photos / "b.txt").read_text() == "About b.\n"
    ScriptedModel().run(photos, existing="append", restart=True)
    assert (photos / "b.txt").read_text() == "About b. About b.\n"


def test_an_overwrite_is_over_only_when_nothing_failed(photos):
    ScriptedModel({"b.png": {"error": "unreadable"}}).run(".", existing="overwrite")
    make_pictures(photos, "x.png")[0].replace(photos / "sub/c.png")
    for expected in (["b.png", "c.png"], ["a.png", "b.png", "c.png"]):
        model = ScriptedModel()
        model.run(".", existing="overwrite")
        assert model.asked == expected


def test_finishing_a_part_keeps_the_progress_of_the_rest(photos):
    results = ScriptedModel().start(".", existing="overwrite")
    next(results)
    results.close()
    ScriptedModel().run("b.png", existing="overwrite")
    assert ScriptedModel().run(".", existing="overwrite")["a.png"].status == "skipped"


def test_leaving_the_loop_completes_the_table(photos):
    results = ScriptedModel().start(".", jsonl="c.jsonl")
    next(results), next(results)
    results.close()
    assert len((photos / "c.jsonl").read_text().splitlines()) == 2


def test_a_caption_written_during_the_run_is_kept(photos):
    results = ScriptedModel().start(".")
    (photos / "b.txt").write_text("Mine.")
    list(results)
    assert (photos / "b.txt").read_text() == "Mine."


def test_a_newer_journal_stops_the_run(photos):
    ScriptedModel().run(".", existing="append")
    (journal,) = photos.glob(".*.journal")
    journal.write_text('{"version": 3}')
    with pytest.raises(OutputError, match="newer"):
        ScriptedModel().run(".", existing="append")


@pytest.mark.parametrize("existing", ["append", "prepend"])
def test_added_text_may_be_edited_and_a_deleted_caption_comes_back(photos, existing):
    for name in ("a.txt", "b.txt"):
        (photos / name).write_text("Old.")
    ScriptedModel().run(".", existing=existing)
    (photos / "a.txt").write_text("Old. Reworded.")
    (photos / "b.txt").unlink()
    ScriptedModel().run(".", existing=existing)
    assert (photos / "a.txt").read_text() == "Old. Reworded."
    assert (photos / "b.txt").read_text() == "About b.\n"


@pytest.mark.parametrize("existing", ["append", "prepend"])
@pytest.mark.parametrize("form", ["text", "all"])
def test_a_killed_restart_does_only_what_is_left(photos, monkeypatch, form, existing):
    options, kills = {"existing": existing, **FORMS[form]}, []
    for shard in ("1/2", "2/2"):
        ScriptedModel().run(".", shard=shard, restart=True, **options)

    def copy_the_disk(_descriptor):
        kills.append(shutil.copytree(photos, photos.with_name(f"killed-{len(kills)}")))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", copy_the_disk)
        before_the_end = [len(kills) for _ in ScriptedModel().start(".", restart=True, **options)]
    for copy in kills[: before_the_end[-1]]:
        monkeypatch.chdir(copy)
        ScriptedModel().run(".", restart=True, **options)
        assert visible(copy) == visible(photos)
    assert (copy / "a.txt").read_text() == "About a. About a.\n"
    ScriptedModel().run(".", restart=True, **options)
    assert (copy / "a.txt").read_text() == "About a. About a. About a.\n"


def test_a_stopped_overwrite_restart_is_resumed_and_a_finished_one_is_not(photos):
    results = ScriptedModel().start(".", existing="overwrite", restart=True)
    next(results)
    results.close()
    for expected in (["b.png", "c.png"], ["a.png", "b.png", "c.png"]):
        model = ScriptedModel({"b.png": {"error": "unreadable"}})
        model.run(".", existing="overwrite", restart=True)
        assert model.asked == expected
