import csv
import json
import os
from pathlib import Path

import pytest

from mlx_vischat.caption.outputs import targets as targets
from mlx_vischat.errors import InvalidInputError, OutputError
from mlx_vischat.text.files import read_text_file
from support.captioning import ScriptedModel, make_pictures, rows_of, snapshot


def test_a_run_adds_one_text_file_a_picture_and_its_journal(tmp_path):
    make_pictures(tmp_path, "a.v2.JPG", "sub/猫.png", "kept.png", "blank.png")
    (tmp_path / "kept.txt").write_bytes("café".encode("cp1252"))
    (tmp_path / "blank.txt").write_bytes("\r\n".encode("utf-16"))
    before = snapshot(tmp_path)
    ScriptedModel().run(tmp_path)
    captions = {
        name + ".txt": f"About {name.split('/')[-1]}.\n" for name in ("a.v2", "sub/猫", "blank")
    }
    for folder in (tmp_path, tmp_path / "sub"):
        (folder / ".vischat-captions.journal").unlink()
    assert snapshot(tmp_path) == before | {name: text.encode() for name, text in captions.items()}


def test_an_output_folder_mirrors_the_tree(tmp_path):
    make_pictures(tmp_path, "in/x/a.png", "in/y/a.png")
    ScriptedModel().run(tmp_path / "in", output_dir=tmp_path / "out", extension="caption")
    assert sorted(name for name in snapshot(tmp_path / "out") if "/." not in name) == [
        "x/a.caption",
        "y/a.caption",
    ]


@pytest.mark.parametrize(
    ("old", "options", "new"),
    [
        ("Old.", {"existing": "overwrite"}, "About a."),
        ("Old.\r\n", {"existing": "append"}, "Old. About a."),
        ("dog, sand", {"existing": "append"}, "dog, sand, About a."),
        ("Old.", {"existing": "prepend", "separator": "\n"}, "About a.\nOld."),
        ("About a.", {"existing": "append"}, "About a."),
        ("mine, About a. More", {"existing": "prepend"}, "mine, About a. More"),
    ],
)
def test_existing_captions(tmp_path, old, options, new):
    make_pictures(tmp_path, "a.png")
    (tmp_path / "real").write_bytes(old.encode("utf-16"))
    (tmp_path / "real").chmod(0o640)
    (tmp_path / "a.txt").symlink_to("real")
    ScriptedModel().run(tmp_path, **options)
    assert read_text_file(tmp_path / "real").strip() == new
    assert (tmp_path / "a.txt").stat().st_mode & 0o777 == 0o640


def test_failures_are_named_and_cost_no_other_picture(tmp_path):
    make_pictures(tmp_path, "empty.png", "folder.png", "latin.png", "z.png")
    (tmp_path / "empty.txt").write_text("Old.")
    (tmp_path / "folder.txt").mkdir()
    (tmp_path / "latin.txt").write_bytes(b"caf\x81")
    (tmp_path / "z.mov").write_text("A film")
    before = snapshot(tmp_path)
    model = ScriptedModel({"empty.png": {"text": " "}})
    results = model.run(*tmp_path.iterdir(), tmp_path / "gone.png", existing="append")
    assert results.pop("z.png").status == "captioned"
    assert sorted(results) == ["empty.png", "folder.png", "gone.png", "latin.png", "z.mov"]
    assert all(result.path.stem in result.error for result in results.values())
    assert before.items() <= snapshot(tmp_path).items()


def test_a_collision_stops_the_run_before_any_work_in_every_shard(tmp_path):
    make_pictures(tmp_path, "a.jpg", "a.png", "b.png")
    for shard in ("1/2", "2/2"):
        with pytest.raises(OutputError, match=r"(?s)a\.jpg and .*a\.png want .*--keep-extension"):
            ScriptedModel().start(tmp_path, shard=shard)
    ScriptedModel().run(tmp_path, keep_extension=True, extension=".txt", xmp=True)
    assert {"a.jpg.txt", "a.png.txt", "a.jpg.xmp", "a.png.xmp"} <= snapshot(tmp_path).keys()


def test_names_that_differ_in_case_collide_where_the_disk_ignores_case(tmp_path, monkeypatch):
    make_pictures(tmp_path, "É.jpg", "e\u0301.png")
    assert targets._ignores_case(tmp_path / "new") == (tmp_path / "É.JPG").exists()
    monkeypatch.setattr(targets, "_ignores_case", lambda folder: True)
    with pytest.raises(OutputError, match="collide"):
        ScriptedModel().run(tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {"extension": ".PNG"},
        {"extension": "/../a"},
        {"extension": ".link"},
        {"jsonl": "a.png"},
        {"csv": "a.link"},
        {"html": "index.html"},
        {"jsonl": "index.html"},
        {"csv": "index.html"},
        {"jsonl": "x", "csv": "x"},
        {"jsonl": "a.txt", "extension": ".txt"},
        {"jsonl": "sub/metadata.jsonl"},
        {"output_dir": "index.html"},
    ],
    ids=str,
)
def test_no_output_replaces_a_picture_or_a_strangers_file(tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    make_pictures(tmp_path, "a.png")
    (tmp_path / "a.link").symlink_to("a.png")
    (tmp_path / "index.html").write_text("<p>Mine")
    before = snapshot(tmp_path)
    with pytest.raises((OutputError, InvalidInputError)):
        ScriptedModel().start(".", existing="overwrite", **options)
    assert snapshot(tmp_path) == before


def test_metadata_keeps_other_rows_and_columns(tmp_path):
    make_pictures(tmp_path, "a.png", "b.png", "sub/c.png")
    old = [{"file_name": "z.png", "text": "Z"}, {"file_name": "./b.png", "label": [1]}]
    path = tmp_path / "metadata.jsonl"
    path.write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, old)))
    ScriptedModel({"c.png": {"text": "Cut. Of", "flag": "truncated"}}).run(tmp_path, jsonl=path)
    assert rows_of(path) == [
        old[0],
        old[1] | {"text": "About b.", "text_flag": ""},
        {"file_name": "a.png", "text": "About a.", "text_flag": ""},
        {"file_name": "sub/c.png", "text": "Cut.", "text_flag": "truncated"},
    ]
    assert not list(tmp_path.rglob("*.txt"))


def test_a_caption_in_one_output_is_copied_to_the_others(tmp_path):
    make_pictures(tmp_path, "a.png")
    (tmp_path / "a.txt").write_text("Mine.")
    model = ScriptedModel()
    model.run(tmp_path, extension=".txt", jsonl=tmp_path / "out/c.jsonl")
    assert rows_of(tmp_path / "out/c.jsonl") == [
        {"file_name": "../a.png", "text": "Mine.", "text_flag": ""}
    ]
    assert not model.asked


@pytest.mark.parametrize("text", ["=1+1", "-x", "@a", "+a", "007", "1/2", "1E5", "TRUE", "'=a"])
def test_csv_cells_stay_text_and_read_back(tmp_path, text):
    make_pictures(tmp_path, "=a.png")
    path = tmp_path / "c.csv"
    ScriptedModel({"=a.png": {"text": text}}).run(tmp_path, csv=path)
    assert path.read_text().startswith("\ufeff")
    assert list(csv.reader(path.read_text().splitlines()))[1] == ["'=a.png", "'" + text, ""]
    assert ScriptedModel().run(tmp_path, csv=path)["=a.png"].text == text


def test_a_csv_that_a_spreadsheet_saved_is_resumed(tmp_path):
    make_pictures(tmp_path, "a.png", "b.png")
    path = tmp_path / "c.csv"
    path.write_text('n;file_name;text;n;\r\n=1+1;a.png;"x;\r\ny";2;extra\r\n;;;\r\n')
    ScriptedModel().run(tmp_path, csv=path)
    with path.open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file, delimiter=";")) == [
            ["n", "file_name", "text", "n", "", "text_flag"],
            ["=1+1", "a.png", "x;\r\ny", "2", "extra", ""],
            [""] * 6,
            ["", "b.png", "About b.", "", "", ""],
        ]


@pytest.mark.parametrize("form", ["jsonl", "csv"])
def test_awkward_names_are_resumed(tmp_path, form):
    make_pictures(tmp_path, 'a,"b".png', "two\nlines.png", "c\u2028d.png", " e.png")
    if os.uname().sysname == "Linux":  # a Mac refuses names that are not UTF-8
        make_pictures(tmp_path, os.fsdecode(b"caf\xe9.png"))
    options = {form: tmp_path / "table", "html": tmp_path / "sheet.html"}
    for status in ("captioned", "skipped"):
        results = ScriptedModel().run(tmp_path, **options)
        assert {result.status for result in results.values()} == {status}


def test_shards_that_run_at_once_share_a_table(tmp_path):
    names = [f"{number}.png" for number in range(10)]
    make_pictures(tmp_path, *names)
    path = tmp_path / "metadata.jsonl"
    first, second = (ScriptedModel().start(tmp_path, jsonl=path, shard=s) for s in ("1/2", "2/2"))
    assert len([next(first), *second, *first]) == 10
    assert [row["file_name"] for row in rows_of(path)] == names


def test_half_a_row_stops_the_run_and_is_kept(tmp_path):
    make_pictures(tmp_path, "a.png")
    (tmp_path / "c.jsonl").write_text('{"file_name": "z.png"}\n{"file_name": "a.p')
    before = snapshot(tmp_path)
    with pytest.raises(OutputError, match="line 2: not JSON"):
        ScriptedModel().run(tmp_path, jsonl=tmp_path / "c.jsonl")
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("one_file", [True, False])
def test_two_spellings_share_a_row_if_they_are_one_file(tmp_path, one_file):
    (picture,) = make_pictures(tmp_path, "e\u0301.png")
    composed, path = tmp_path / "\xe9.png", tmp_path / "c.jsonl"
    if one_file and not composed.exists():
        composed.hardlink_to(picture)  # answers as a Mac does
    path.write_text(json.dumps({"file_name": composed.name, "text": "Mine."}))
    ScriptedModel().run(picture, jsonl=path, existing="overwrite")
    assert len(rows_of(path)) == (1 if composed.exists() else 2)


@pytest.mark.parametrize(
    "options",
    [{}, {"existing": "overwrite"}, {"output_dir": "out"}, {"xmp": True, "xmp_name": "stem"}],
)
def test_a_picture_outside_the_run_claims_its_sidecar_too(tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    make_pictures(tmp_path, "a.jpg", "a.png", "b.png")
    with pytest.raises(OutputError, match=r"a\.png and a\.jpg want"):
        ScriptedModel().start("a.png", **options)
    assert ScriptedModel().run("b.png", **options)["b.png"].status == "captioned"
    assert list(ScriptedModel().run("a.png", keep_extension=True)) == ["a.png"]


def test_a_folder_is_not_listed_for_each_named_picture(tmp_path, monkeypatch):
    paths, listings = make_pictures(tmp_path, *(f"{n}.png" for n in range(9))), []
    iterdir = Path.iterdir
    monkeypatch.setattr(Path, "iterdir", lambda path: listings.append(path) or iterdir(path))
    ScriptedModel().start(*paths)
    assert len(listings) <= 2  # one is to learn whether the disk ignores case


def test_a_replaced_caption_keeps_its_extended_attributes(tmp_path):
    make_pictures(tmp_path, "a.png")
    (tmp_path / "a.txt").write_text("Old.")
    try:
        os.setxattr(tmp_path / "a.txt", "user.xdg.tags", b"checked")
    except (AttributeError, OSError):
        pytest.skip("no extended attributes here")
    ScriptedModel().run(tmp_path, existing="append")
    assert os.getxattr(tmp_path / "a.txt", "user.xdg.tags") == b"checked"
