"""Schemas, catalogues, keywords in XMP, and what a picture says about itself."""

import json
import subprocess
from pathlib import Path
from typing import Literal

import pytest
from PIL import ExifTags, Image
from pydantic import BaseModel, Field

import mlx_vischat as vc
from mlx_vischat.caption.outputs.xmp import read_property, with_keywords, with_text
from support.captioning import ScriptedModel, make_pictures, rows_of, snapshot
from support.photos import SUBJECTS, photo_path

CATALOGUE = vc.Wording("catalogue")
ENTRY = {"title": "A dog", "description": "A dog runs.", "keywords": ["dog", "sand", "Dog"]}


class Sighting(BaseModel):
    species: Literal["cat", "dog", "007"]
    count: int = Field(ge=-3, le=9)
    wild: bool
    collar: str | None = Field(max_length=4)
    sizes: list[int] = Field(max_length=0)


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    make_pictures(tmp_path, "a.jpg")
    monkeypatch.chdir(tmp_path)


def run(reply, **options):
    model = ScriptedModel(
        {"a.jpg": {"text": reply if isinstance(reply, str) else json.dumps(reply)}}
    )
    return model.run(".", **options)["a.jpg"]


def xmp(name="a.jpg.xmp"):
    data = Path(name).read_bytes()
    return [read_property(data, key, name) for key in ("title", "description", "subject")]


def embed(xmp=b"", description=None, date=None):
    exif = Image.Exif()
    if description:
        exif[ExifTags.Base.ImageDescription] = description.encode()
    if date:
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = date
    Image.new("RGB", (9, 9)).save("a.jpg", exif=exif, xmp=xmp)


def test_a_schema_gives_typed_columns_and_fills_only_the_empty_ones():
    values = {"species": "007", "count": -2, "wild": False, "collar": None, "sizes": [1, 2]}
    Path("c.csv").write_text("file_name,wild\na.jpg,TRUE\n")
    options = {"wording": vc.Wording(schema=Sighting), "jsonl": "c.jsonl", "csv": "c.csv"}
    assert run(values, **options).columns == values
    assert rows_of("c.jsonl") == [{"file_name": "a.jpg", **values, "wild": True}]
    cells = {"species": "'007", "count": "-2", "wild": "TRUE", "collar": "", "sizes": "[1, 2]"}
    assert rows_of("c.csv") == [{"file_name": "a.jpg", **cells}]
    assert run("never asked", **options).status == "skipped"
    Path("c.csv").write_text(Path("c.csv").read_text().replace("-2", "4"))
    run("never asked", **options)
    assert rows_of("c.jsonl")[0]["count"] == 4
    Path("c.csv").write_text(Path("c.csv").read_text().replace("[1, 2]", "[3,4]"))
    assert [run("never asked", **options).note for _ in range(2)] == ["", ""]
    assert rows_of("c.jsonl")[0]["sizes"] == [3, 4]


def test_json_that_was_cut_off_is_not_saved():
    assert "--max-tokens" in run('{"title": "A', wording=CATALOGUE).error
    assert list(snapshot(Path())) == ["a.jpg"]


def test_a_model_is_held_to_the_schema(tiny):
    wording, outputs = vc.Wording(schema=Sighting, prompt="What?"), vc.Outputs(jsonl="c.jsonl")
    (result,) = vc.caption_pictures(tiny("qwen3vl"), ".", wording=wording, outputs=outputs)
    assert Sighting.model_validate(rows_of("c.jsonl")[0], strict=True) == Sighting(**result.columns)


@pytest.mark.parametrize(
    ("wording", "options"),
    [
        ({"schema": {"type": "string"}}, {}),
        ({"schema": {"type": "object", "properties": {"file_name": {}}}}, {}),
        ({"schema": {"type": "object", "properties": {"filename": {}}}}, {}),
        ({"schema": {"type": "object", "properties": {"size": {}, "Size": {}}}}, {}),
        ({"schema": Sighting, "prefix": "sks"}, {}),
        ({"schema": Sighting}, {"xmp": True}),
        ({"preset": "catalogue"}, {"existing": "append"}),
    ],
)
def test_what_a_schema_cannot_do_is_refused(wording, options):
    with pytest.raises(vc.InvalidInputError):
        ScriptedModel().start(".", wording=vc.Wording(**wording), **options)


def test_a_catalogue_goes_to_xmp_and_then_to_other_outputs_without_the_model():
    run(ENTRY, wording=CATALOGUE)
    assert xmp() == [["A dog"], ["A dog runs."], ["dog", "sand"]]
    assert not Path("a.txt").exists()
    assert run("never asked", wording=CATALOGUE).status == "skipped"
    run("never asked", wording=CATALOGUE, xmp=True, extension=".txt", jsonl="c.jsonl")
    assert Path("a.txt").read_text() == "A dog runs.\n"
    assert rows_of("c.jsonl") == [{"file_name": "a.jpg", **ENTRY, "keywords": ["dog", "sand"]}]


@pytest.mark.parametrize("existing", ["skip", "overwrite", "append"])
@pytest.mark.parametrize("place", ["sidecar", "picture"])
def test_tags_join_the_keywords_that_are_there(existing, place):
    packet = with_keywords(with_text(b"", "description", "Mine.", ""), ["Smith, Rex", "Dog"], "")
    Path("a.jpg.xmp").write_bytes(packet) if place == "sidecar" else embed(packet)
    run("dog, sand", wording=vc.Wording("tags"), xmp=True, existing=existing)
    assert xmp() == [[], ["Mine."] * (place == "sidecar"), ["Smith, Rex", "Dog", "sand"]]


@pytest.mark.parametrize("options", [{}, {"extension": ".txt"}])
def test_a_keyword_that_a_person_removed_stays_out(options):
    run("dog, sand", wording=vc.Wording("tags"), xmp=True, **options)
    Path("a.jpg.xmp").write_bytes(with_keywords(b"", ["dog"], ""))
    assert run("dog, sand", wording=vc.Wording("tags"), xmp=True, **options).status == "skipped"


@pytest.mark.parametrize(
    "metadata", [{"description": "Café"}, {"xmp": with_text(b"", "description", "Café", "")}]
)
def test_an_embedded_description_is_an_existing_caption_for_xmp(metadata):
    embed(**metadata)
    assert (run("New.", xmp=True).status, list(snapshot(Path()))) == ("skipped", ["a.jpg"])
    run(ENTRY, wording=CATALOGUE)
    assert xmp() == [["A dog"], [], ["dog", "sand"]]
    run("New.", xmp=True, existing="append")
    assert xmp()[1] == ["Café, New."]


def test_a_cameras_name_is_no_description():
    embed(description="OLYMPUS DIGITAL CAMERA   ")
    assert run("New.", xmp=True).status == "captioned"


def test_a_prompt_can_name_the_existing_caption_and_the_capture_date():
    embed(date="2024:05:17 10:00:00")
    make_pictures(Path(), "b.png")
    Path("a.txt").write_text("Rex, {date}")
    model = ScriptedModel()
    model.run(".", wording=vc.Wording(prompt="{caption} on {date}"), extension=".long")
    assert model.prompts == ["Rex, {date} on 2024-05-17", " on "]


def exiftool(*arguments):
    return subprocess.run(["exiftool", *arguments], check=True, capture_output=True).stdout


def catalogue_of(path):
    assert exiftool("-validate", "-s3", path).strip() == b"OK"
    (tags,) = json.loads(exiftool("-json", "-struct", "-XMP-dc:all", path))
    return [tags.get(name) for name in ("Title", "Description", "Subject")]


@pytest.mark.tools
def test_exiftool_reads_a_catalogue_beside_what_it_embedded():
    tags = ["-IPTC:Caption-Abstract=Mine.", "-IPTC:Keywords=Rex", "-IPTC:Keywords=dog"]
    exiftool(*tags, "-overwrite_original", "a.jpg")
    run(ENTRY, wording=CATALOGUE, xmp_name="stem")
    assert catalogue_of("a.xmp") == ["A dog", None, ["Rex", "dog", "sand"]]


@pytest.mark.real
def test_exiftool_reads_the_default_models_catalogue_of_real_photographs():
    names = ["chelsea.png", "coffee.png", "motorcycle_left.png", "astronaut.png"]
    pair, outputs = vc.load(max_image_tokens=64), vc.Outputs(output_dir="out")
    results = vc.caption_pictures(pair, map(photo_path, names), wording=CATALOGUE, outputs=outputs)
    for result in results:
        print(result.columns)
        title, description, keywords = catalogue_of(f"out/{result.path.name}.xmp")
        assert [title, description, list(map(str, keywords))] == list(result.columns.values())
        for text in (f"{title} {description}", " ".join(map(str, keywords))):
            assert any(word in text.lower() for word in SUBJECTS[result.path.name])
    assert len(list(Path("out").glob("*.xmp"))) == len(names)
