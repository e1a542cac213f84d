"""No run garbles text, loses a person's, or leaves a caption with the wrong picture in silence."""

import json
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from mlx_vischat.caption.outputs.xmp import read_property
from mlx_vischat.caption.wording import Wording
from mlx_vischat.errors import OutputError
from mlx_vischat.walk import find_files
from support.captioning import ScriptedModel, make_pictures, put, rows_of, run, text, texts

RDF = "http://www.w3.org/1999/02/22-rdf-syntax-ns#"
LISTS = ("subject", "hierarchicalSubject", "TagsList")


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    make_pictures(tmp_path, "a.png", "b.png")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def sidecar(content):
    return (
        f'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="{RDF}"><rdf:Description '
        'xmlns:dc="http://purl.org/dc/elements/1.1/" xmlns:q="urn:q" rdf:about="" '
        f'xmlns:lr="http://ns.adobe.com/lightroom/1.0/">{content}'
        "</rdf:Description></rdf:RDF></x:xmpmeta>"
    )


@pytest.mark.parametrize(
    ("form", "utf_8", "windows"),
    [
        ("csv", "file_name,text\ny.png,café\n", "z.png,crème\n"),
        ("csv", "file_name,text\ny.png,a → b\n", "z.png,crème\n"),
        ("csv", "file_name,text\nyé.png,", "crème\n"),
        ("jsonl", '\n{"file_name": "café"}\n', '{"file_name": "crème"}\n'),
    ],
)
def test_a_table_in_two_encodings_stops_the_run(form, utf_8, windows):
    Path("c").write_bytes(data := utf_8.encode() + windows.encode("cp1252"))
    with pytest.raises(OutputError, match="line 2: this line is UTF-8 and others are not"):
        run(**{form: "c"})
    assert Path("c").read_bytes() == data


@pytest.mark.parametrize(
    ("caption", "encoding"),
    [("un café", "mac_roman"), ("w Łodzi na wsi", "cp1250"), ("„groß“ und grün", "cp1252")],
)
def test_rows_that_a_run_does_not_change_keep_their_bytes(caption, encoding):
    old = f'file_name;text;text_flag\nz.png;{caption};\n\n"y.png";  x ;\r\n'.encode(encoding)
    Path("c.csv").write_bytes(old)
    results = run({"b.png": {"text": "猫"}}, csv="c.csv")
    assert Path("c.csv").read_bytes() == old + b'"a.png";"About a.";""\r\n'
    assert "Save it as UTF-8" in results["b.png"].error


def test_cells_are_read_as_csv_has_them_and_a_note_in_the_flag_column_stays():
    put("c.csv", "file_name,text,text_flag\na.png,cat,check\nb.png,,redo this\n")
    results = run(csv="c.csv")
    assert [(r.text, r.flag) for r in results.values()] == [("cat", ""), ("About b.", "")]
    assert [row["text_flag"] for row in rows_of("c.csv")] == ["check", "redo this"]


@pytest.mark.parametrize("row", ["a.png,a cat, sitting", 'a.png, "a cat, sitting"'])
def test_a_comma_that_may_belong_to_the_caption_stops_the_run(row):
    put("c.csv", f"file_name,text,text_flag\n{row}\n")
    with pytest.raises(OutputError, match=r"line 2: 'sitting.?' may be part of the cell before"):
        run(csv="c.csv")


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.txt", {}), ("c.csv", {"csv": "c.csv"}), ("a.png.xmp", {"xmp": True})],
)
def test_an_overwrite_keeps_a_copy_of_a_persons_text_and_of_no_other(name, options):
    run(**options)
    put(name, Path(name).read_text().replace("About a.", "Mine, é."))
    new = {"a.png": {"text": "New."}, "b.png": {"text": "New."}}
    results = run(new, existing="overwrite", **options)
    assert (results["a.png"].text, results["b.png"].backup) == ("New.", "")
    kept = [(row["picture"], row["text"]) for row in rows_of(results["a.png"].backup)]
    assert kept == [("a.png", "Mine, é.")]


@pytest.mark.parametrize("options", [{}, {"existing": "overwrite"}, {"xmp": True}])
def test_a_second_root_does_not_take_the_first_ones_captions(options):
    make_pictures(Path(), "s1/x.png", "s2/x.png", "s2/y.png")
    ScriptedModel().run("s1", output_dir="out", **options)
    results = ScriptedModel().run("s2", output_dir="out", **options)
    assert "is the caption of" in results["x.png"].error
    assert results["y.png"].status == "captioned"
    Path("s1").rename("moved")
    assert ScriptedModel().run("moved", output_dir="out", **options)["x.png"].flag == ""


@pytest.mark.parametrize("options", [{}, {"csv": "c.csv"}, {"jsonl": "c.jsonl"}])
def test_renumbered_pictures_are_reported_flagged_and_can_be_done_again(options):
    run(**options)
    for old, new in (("a", "t"), ("b", "a"), ("t", "b")):
        Path(f"{old}.png").rename(f"{new}.png")
    for result in run(**options).values():
        assert (result.flag, "picture has changed" in result.note) == ("changed", True)
    for table in options.values():
        assert {row["text_flag"] for row in rows_of(table)} == {"changed"}
    assert {result.flag for result in run(**options).values()} == {"changed"}
    results = run({"a.png": {"text": "New."}}, redo="flagged", **options)
    assert (results["a.png"].text, run(**options)["a.png"].flag) == ("New.", "")


def test_a_caption_that_is_left_to_another_picture_of_its_stem_is_flagged():
    run()
    Path("a.png").unlink()
    make_pictures(Path(), "x.png", "y.png", "a.jpg")
    assert run()["a.jpg"].flag == "changed"


def test_pictures_that_swap_names_with_their_captions_are_not_flagged():
    run()
    for old, new in (("a", "t"), ("b", "a"), ("t", "b")):
        for ending in (".png", ".txt"):
            Path(old + ending).rename(new + ending)
    assert {(result.flag, result.note) for result in run().values()} == {("", "")}


def test_new_metadata_does_not_make_a_jpeg_another_picture():
    noise = np.random.default_rng(0).integers(0, 256, (300, 300, 3), np.uint8)
    Image.fromarray(noise).save("c.jpg")
    run()
    Image.fromarray(noise).save("c.jpg", comment="rated 5")
    assert (run()["c.jpg"].flag, run()["c.jpg"].status) == ("", "skipped")


def test_an_append_keeps_every_character_of_an_xmp_description():
    put("a.png.xmp", sidecar("<dc:description>Bob&#xD;Oslo&#x85;1</dc:description>"))
    run(xmp=True, existing="append")
    values = read_property(Path("a.png.xmp").read_bytes(), "description", "")
    assert values == ["Bob\rOslo\x851, About a."]


@pytest.mark.parametrize(
    "value",
    [
        ' rdf:parseType="Resource"><rdf:value>Mine</rdf:value><q:by>Bob</q:by>',
        "><rdf:Description><q:by>Bob</q:by><rdf:value>Mine</rdf:value></rdf:Description>",
        '><rdf:Description rdf:value="Mine" q:by="Bob"/>',
        ' q:by="Bob" rdf:value="Mine">',
    ],
)
@pytest.mark.parametrize(
    "wrapper", ["<dc:description{}", "<dc:description><rdf:Alt><rdf:li{}</rdf:li></rdf:Alt>"]
)
def test_a_description_with_qualifiers_is_a_caption(wrapper, value):
    put("a.png.xmp", old := sidecar(wrapper.format(value) + "</dc:description>"))
    assert (run(xmp=True)["a.png"].text, text("a.png.xmp")) == ("Mine", old)
    run(xmp=True, existing="append")
    assert (run(xmp=True)["a.png"].text, "Bob" in text("a.png.xmp")) == ("Mine, About a.", True)


def tagged(content):
    if content:
        put("a.png.xmp", sidecar(content))
    run({"a.png": {"text": "cat, oslo, AC/DC"}}, xmp=True, wording=Wording("tags"))
    return [read_property(Path("a.png.xmp").read_bytes(), key, "") for key in LISTS]


NESTED = (
    "<dc:subject><rdf:Bag><rdf:li>Oslo</rdf:li><rdf:li>print</rdf:li></rdf:Bag></dc:subject>"
    "<lr:hierarchicalSubject><rdf:Bag><rdf:li>Places|Oslo</rdf:li></rdf:Bag></lr:hierarchicalSubject>"
)


def test_keywords_join_every_list_and_hide_none():
    assert tagged(NESTED) == [
        ["Oslo", "print", "cat", "AC/DC"],
        ["Places|Oslo", "print", "cat", "AC/DC"],
        ["Places/Oslo", "print", "cat", "AC|DC"],
    ]


def test_a_new_sidecar_keeps_the_pictures_own_nested_keywords():
    Path("a.png").unlink()
    Image.new("RGB", (40, 40)).save("a.jpg", xmp=sidecar(NESTED).encode())
    run({"a.jpg": {"text": "cat"}}, xmp=True, wording=Wording("tags"))
    nested = read_property(Path("a.jpg.xmp").read_bytes(), "TagsList", "")
    assert nested == ["Places/Oslo", "print", "cat"]


@pytest.mark.tools
def test_exiftool_finds_the_keywords_where_photo_libraries_look():
    tagged("")
    names = ["-XMP-dc:Subject", "-XMP-lr:HierarchicalSubject", "-XMP-digiKam:TagsList"]
    found = json.loads(subprocess.check_output(["exiftool", "-json", *names, "a.png.xmp"]))[0]
    assert [found[name.partition(":")[2]][:2] for name in names] == [["cat", "oslo"]] * 3
    # The command that the docs give Lightroom's users.
    subprocess.check_output(
        ["exiftool", "-tagsfromfile", "%d%f.%e.xmp", "-xmp:all", "-r", "-ext", "png", "."]
    )
    assert b"cat" in subprocess.check_output(["exiftool", "-XMP-dc:Subject", "a.png"])


def test_a_picture_that_is_only_in_icloud_is_counted_and_left(monkeypatch):
    stat = Path.stat

    def as_on_a_mac(path, **options):
        real = stat(path, **options)
        fields = {name: getattr(real, name) for name in dir(real) if name.startswith("st_")}
        return SimpleNamespace(**fields | {"st_flags": 0x40000000 * (path.name == "b.png")})

    monkeypatch.setattr(Path, "stat", as_on_a_mac)
    assert list(run(jsonl="c.jsonl")) == list(texts("c.jsonl")) == ["a.png"]
    for paths in (["."], ["a.png", "b.png"]):
        assert "1 in iCloud" in find_files(paths, {".png"}).notes[0]
