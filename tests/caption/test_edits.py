"""A person's text is kept, an edit is carried over or reported, and nothing is added twice."""

import json
import os
import threading
from pathlib import Path

import pytest

from mlx_vischat import atomic as files
from mlx_vischat.caption.wording import Wording
from support.captioning import (
    ScriptedModel,
    edit,
    make_pictures,
    put,
    rows_of,
    run,
    snapshot,
    text,
    texts,
)

BOTH = {"extension": ".txt", "jsonl": "c.jsonl"}
TAGS = Wording("tags")


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    make_pictures(tmp_path, "a.png", "b.png")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.mark.parametrize("existing", ["skip", "overwrite"])
def test_a_caption_typed_into_a_pending_row_is_kept(existing):
    put("c.jsonl", '{"file_name": "b.png", "text": ""}\n')
    results = ScriptedModel().start(".", jsonl="c.jsonl", existing=existing)
    next(results)
    edit("c.jsonl", '"b.png", "text": ""', '"b.png", "text": "Mine."')
    assert [(result.status, result.text) for result in results] == [("skipped", "Mine.")]
    assert texts("c.jsonl") == {"a.png": "About a.", "b.png": "Mine."}


def test_a_cell_corrected_during_an_append_is_what_is_added_to():
    put("c.csv", "file_name,text\na.png,A dgo.\nb.png,A cta.\n")
    results = ScriptedModel().start(".", csv="c.csv", existing="append")
    next(results)
    edit("c.csv", "dgo", "dog")
    edit("c.csv", "cta", "cat")
    list(results)
    assert texts("c.csv") == {"a.png": "A dog. About a.", "b.png": "A cat. About b."}


@pytest.mark.parametrize("name", ["a.txt", "c.jsonl"])
def test_an_editor_that_saves_in_the_middle_of_a_write_wins(monkeypatch, name):
    put("a.txt", "Old.")
    put("c.jsonl", '{"file_name": "a.png", "text": "Old."}\n')
    replacing, saves = files.replacing, [lambda: edit(name, "Old.", "New.")]

    def save_first(path, *arguments):
        if path.name == name and saves:
            saves.pop()()
        return replacing(path, *arguments)

    monkeypatch.setattr(files, "replacing", save_first)
    assert run(existing="append", **BOTH)["a.png"].status == "captioned"
    assert "New. About a." in text(name)
    assert [text(other).count("About a.") for other in ("a.txt", "c.jsonl")] == [1, 1]


@pytest.mark.parametrize("edited", ["Mine.", "Old."])
def test_the_rerun_of_an_overwrite_keeps_later_edits(edited):
    put("a.txt", "Old.")
    put("b.txt", "Old.")
    run({"b.png": {"error": "broken"}}, existing="overwrite")
    put("a.txt", edited)
    put("b.txt", "Mine too.")
    assert {result.status for result in run(existing="overwrite").values()} == {"skipped"}
    assert (text("a.txt"), text("b.txt")) == (edited, "Mine too.")
    run(existing="overwrite")  # That one is over, so this one begins after the edits.
    assert (text("a.txt"), text("b.txt")) == ("About a.", "About b.")


def test_one_append_run_four_times_at_once_lands_once():
    pictures = make_pictures(Path(), *(f"{number}.png" for number in range(20)))
    for picture in pictures:
        put(picture.with_suffix(".txt"), "Old.")
    runs = [ScriptedModel().start(*pictures, existing="append", **BOTH) for _ in range(4)]
    statuses = []
    threads = [
        threading.Thread(target=lambda one=one: statuses.extend(r.status for r in one))
        for one in runs
    ]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert (statuses.count("captioned"), statuses.count("skipped")) == (20, 60)
    expected = {picture.name: f"Old. About {picture.stem}." for picture in pictures}
    assert {p.name: text(p.with_suffix(".txt")) for p in pictures} == texts("c.jsonl") == expected


@pytest.mark.parametrize("first", [{}, {"jsonl": "c.jsonl"}])
def test_an_append_with_one_output_added_lands_once(first):
    put("a.txt", "Old.")
    put("c.jsonl", '{"file_name": "a.png", "text": "Old."}\n')
    run(existing="append", **first)
    model = ScriptedModel()
    model.run(".", existing="append", csv="out/c.csv", **BOTH)
    assert text("a.txt") == texts("c.jsonl")["a.png"] == "Old. About a."
    assert (texts("out/c.csv")["../a.png"], model.asked) == ("Old. About a.", [])


def test_an_addition_that_a_person_took_out_stays_out():
    put("a.txt", "Old.")
    run(existing="append")
    put("a.txt", "Old.")
    assert run(existing="append")["a.png"].status == "skipped"


@pytest.mark.parametrize("name", ["a.txt", "c.jsonl", "c.csv", "a.png.xmp"])
def test_an_edit_in_any_output_is_carried_to_the_others(name):
    options = {"csv": "c.csv", "xmp": True, **BOTH}
    run(**options)
    for old, new in (("About a.", "Mine."), ("Mine.", "Mine again.")):
        edit(name, old, new)
        assert [r.status for r in run(**options).values()] == ["skipped", "restored"]
        assert text("a.txt") == texts("c.jsonl")["a.png"] == texts("c.csv")["a.png"] == new
        assert f">{new}<" in text("a.png.xmp")


def test_two_edits_of_one_caption_are_both_kept_and_reported():
    run(**BOTH)
    put("a.txt", "One.")
    edit("c.jsonl", "About a.", "Two.")
    before = snapshot(Path())
    assert "differs between a.txt and c.jsonl" in run(**BOTH)["a.png"].note
    assert snapshot(Path()) == before
    put("a.txt", "")
    assert (run(**BOTH)["a.png"].note, text("a.txt")) == ("", "Two.")


def test_a_windows_caption_is_converted_and_an_unreadable_one_is_not_displaced():
    Path("a.txt").write_bytes("Un café à Zürich".encode("cp1252"))
    Path("b.txt").write_bytes(b"caf\x81")
    assert "Save it as UTF-8" in run(**BOTH)["b.png"].error
    assert texts("c.jsonl") == {"a.png": "Un café à Zürich"}


@pytest.mark.parametrize(
    ("table", "caption"),
    [
        ("file_name,text\na.png,cat,,\n", "cat"),
        ('file_name, text\na.png, "a cat, sitting"\n', "a cat, sitting"),
        ("file_name,text\n.\\a.png,mine\n", "mine"),
        ("File Name, Text\n a.png ,mine\n", "mine"),
        ("My pictures\n\nfile_name,text\na.png,\na.png,mine\n", "mine"),
    ],
)
def test_a_csv_as_people_type_it(table, caption):
    put("c.csv", table)
    for _ in range(2):
        result = run(csv="c.csv")["a.png"]
        assert (result.status, result.text) == ("skipped", caption)
    assert text("c.csv").count("a.png") == table.count("a.png")
    assert text("c.csv").lower().replace("text_flag", "").count("text") == 1


@pytest.mark.parametrize(
    ("table", "options"),
    [
        ("file_name,text\na.png,a cat, sitting\n", {}),
        ("file_name,text,n\na.png,cat,dog,5\n", {}),
        ('file_name,text\na.png,a sign, "Open", on a door\n', {}),
        ("file_name,text\na.png,a cat, sitting\n", {"column": "tags"}),
        ("file_name,title,keywords\na.png,A cat,cat, mat\n", {"wording": Wording("catalogue")}),
    ],
)
def test_a_row_that_could_be_read_in_two_ways_stops_the_run(table, options):
    put("c.csv", table)
    with pytest.raises(files.OutputError, match="line 2: more cells than columns"):
        run(csv="c.csv", **options)


def test_a_new_row_spells_its_keys_as_the_others_do():
    put("c.jsonl", '{"File name": "a.png", "Text": "Mine."}')
    run(jsonl="c.jsonl")
    assert rows_of("c.jsonl")[1] == {"File name": "b.png", "Text": "About b.", "text_flag": ""}


def test_values_that_a_run_does_not_change_keep_their_spelling():
    other = '{"file_name":"z.png","n":1e400,"m":1.10,"big":12345678901234567890123,"s":"\\u00e9"}'
    put(
        "c.jsonl",
        f'{other}\n{{"file_name": "a.png", "Text": null, "m": [1.10, {{"text": 1e400}}]}}',
    )
    run(jsonl="c.jsonl")
    assert text("c.jsonl").splitlines()[:2] == [
        other,
        '{"file_name": "a.png", "Text": "About a.", "m": [1.10, {"text": 1e400}], "text_flag": ""}',
    ]


@pytest.mark.parametrize("preset", ["tags", "transcription"])
@pytest.mark.parametrize("sentence", [None, "A cat sits, and looks up.", "a cat on a mat"])
def test_sentences_are_not_saved_as_another_kind_of_caption(preset, sentence):
    if sentence:
        put("c.jsonl", json.dumps({"file_name": "a.png", "text": sentence}))
    run(jsonl="c.jsonl")
    before = texts("c.jsonl")
    options = {"wording": Wording(preset), "extension": ".tags", "jsonl": "c.jsonl"}
    run({"a.png": {"text": "cat, mat"}}, **options)
    assert text("a.tags") == "cat, mat"
    put("a.tags", "cat, rug")
    run(**options)
    assert texts("c.jsonl") == before


def test_the_answer_to_one_prompt_is_copied_only_for_that_prompt():
    run(jsonl="c.jsonl", wording=Wording(prompt="What?"))
    for prompt, expected in (("What?", "About a."), ("Where?", "Here.")):
        Path("a.txt").unlink(missing_ok=True)
        run({"a.png": {"text": "Here."}}, wording=Wording(prompt=prompt), **BOTH)
        assert text("a.txt") == expected


def test_tags_that_another_tool_wrote_are_copied():
    put("a.txt", "1girl, long hair, outdoors")
    run(wording=TAGS, **BOTH)
    assert texts("c.jsonl")["a.png"] == "1girl, long hair, outdoors"


@pytest.mark.parametrize(
    ("existing", "joined"),
    [
        ("append", "garden, Bench, sky (blue), tree (oak)"),
        ("prepend", "bench, garden, tree (oak), sky (blue)"),
    ],
)
def test_tags_added_to_tags_are_there_once(existing, joined):
    put("a.txt", "garden, Bench, sky (blue)")
    run({"a.png": {"text": "bench, garden, tree (oak)"}}, wording=TAGS, existing=existing)
    assert text("a.txt") == joined


@pytest.mark.parametrize("options", [{}, {"xmp": True, **BOTH}, {"existing": "append"}])
def test_redo_does_only_the_flagged_captions_that_nobody_has_edited(options):
    make_pictures(Path(), "a.png", "b.png", "c.png")
    old = "Old. " if "existing" in options else ""
    put("a.txt", old)
    cut = {"text": "Cut. Of", "flag": "truncated"}
    run({"a.png": cut, "b.png": cut}, **options)
    put("b.txt", "Cut. And mended.")
    make_pictures(Path("new"), "d.png")
    for asked in (["a.png"], []):
        model = ScriptedModel()
        model.run(".", redo="flagged", **options)
        assert model.asked == asked
    assert (text("a.txt"), text("b.txt")) == (f"{old}About a.", "Cut. And mended.")


@pytest.mark.parametrize("copied", [False, True])
def test_a_flag_that_no_journal_knows_needs_an_overwrite(copied):
    put("c.jsonl", '{"file_name": "a.png", "text": "Mended.", "text_flag": "loop"}')
    run(model=False, **BOTH) if copied else put("a.txt", "Mended.")
    assert "--existing overwrite" in run(redo="flagged", **BOTH)["a.png"].note
    assert text("a.txt") == texts("c.jsonl")["a.png"] == "Mended."
    assert run(redo="flagged", existing="overwrite", **BOTH)["a.png"].note == ""
    assert rows_of("c.jsonl") == [{"file_name": "a.png", "text": "About a.", "text_flag": ""}]
    assert text("a.txt") == "About a."


def test_a_trigger_word_is_added_once_and_without_a_model():
    put("a.txt", "sksdog on a mat")
    for status in ("restored", "skipped"):
        results = run(model=False, wording=Wording(prefix="sks", suffix=", film"), **BOTH)
        assert (results["a.png"].status, results["b.png"].status) == (status, "skipped")
        assert text("a.txt") == "sks sksdog on a mat, film"
        assert texts("c.jsonl") == {"a.png": text("a.txt")}


@pytest.mark.parametrize("again", [True, False])
def test_redo_keeps_a_trigger_word_that_was_added_later_once(again):
    wording = Wording(prefix="sks,", suffix="Film.")
    run({"a.png": {"text": "Cut. Of", "flag": "truncated"}})
    run(model=False, wording=wording)
    run(redo="flagged", wording=wording if again else None)
    assert text("a.txt") == "sks, About a. Film."


@pytest.mark.parametrize("options", [{}, {"xmp": True}])
def test_a_trigger_word_is_one_tag_among_the_others(options):
    run({"a.png": {"text": "dog, sks"}}, wording=TAGS, **options)
    for _ in range(2):
        results = run(model=False, wording=Wording("tags", prefix="sks,"), **options)
    assert sorted(results["a.png"].text.split(", ")) == ["dog", "sks"]
    assert {result.status for result in results.values()} == {"skipped"}


def test_a_picture_that_changes_during_the_run_gets_no_stale_caption():
    results = ScriptedModel().start(".")
    Path("b.png").rename("z.png")
    assert [result.status for result in results] == ["captioned", "failed"]
    assert not Path("b.txt").exists()


def test_a_caption_that_is_only_in_icloud_is_not_displaced():
    put(".a.txt.icloud", "")
    assert "iCloud" in run()["a.png"].error
    assert not Path("a.txt").exists()
