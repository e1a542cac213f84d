import json
import subprocess
from xml.etree import ElementTree

import pytest

from mlx_vischat.caption.outputs.xmp import read_property, with_text
from mlx_vischat.errors import OutputError
from support.captioning import ScriptedModel, make_pictures

RDF, DC = "http://www.w3.org/1999/02/22-rdf-syntax-ns#", "http://purl.org/dc/elements/1.1/"
CAPTION = 'A <b> & "猫" ]]>\nsecond line'
GERMAN = '<r:li xml:lang="de">Alt</r:li>'
NESTED = '<o:Region><r:Description d:description="face"/></o:Region>'


def read_description(data, name):
    return "".join(read_property(data, "description", name)[:1])


def with_description(data, text, name):
    return with_text(data, "description", text, name)


def sidecar(attributes="", content=""):
    return (
        f'<x:xmpmeta xmlns:x="adobe:ns:meta/"><!-- é --><r:RDF xmlns:r="{RDF}">'
        f'<r:Description xmlns:d="{DC}" r:about="uuid:1" xmlns:o="urn:o" {attributes} '
        f'o:Note="a > b&#xA;c">{NESTED}{content}</r:Description></r:RDF></x:xmpmeta>'
    )


def alternatives(items):
    return sidecar(content=f"<d:description><r:Alt>{items}</r:Alt></d:description>")


@pytest.mark.parametrize(
    ("old", "description"),
    [
        (sidecar(), ""),
        (sidecar(attributes="d:description='Old'"), "Old"),
        (sidecar(content="<d:description>Old</d:description>"), "Old"),
        (sidecar(content="<d:description/>"), ""),
        (sidecar(content="<d:description><r:Alt/></d:description>"), ""),
        (alternatives(GERMAN), "Alt"),
        (alternatives(GERMAN + '<r:li xml:lang="x-default"><![CDATA[Old]]></r:li>'), "Old"),
        (alternatives('<r:li xml:lang="x-default"/>'), ""),
    ],
    ids=range(8),
)
def test_a_merge_changes_the_description_and_nothing_else(old, description):
    assert read_description(old.encode(), "a.xmp") == description
    new = with_description(old.encode(), CAPTION, "a.xmp").decode()
    (element,) = ElementTree.fromstring(new).iter(f"{{{DC}}}description")
    assert CAPTION in [item.text for item in element.findall(f"{{{RDF}}}Alt/{{{RDF}}}li")]
    assert read_description(new.encode(), "a.xmp") == CAPTION
    assert "Old" not in new
    assert 'about=""' not in new
    for kept in ("<!-- é -->", 'o:Note="a > b&#xA;c"', NESTED, GERMAN):
        assert (kept in new) == (kept in old)


@pytest.mark.parametrize(
    ("declared", "codec"), [("UTF-8", "utf-8-sig"), ("UTF-16", "utf-16"), ("ISO-8859-1", "latin-1")]
)
def test_any_encoding_stays_readable(declared, codec):
    old = f'<?xml version="1.0" encoding="{declared}"?>\r\n' + sidecar("o:City='Köln'")
    root = ElementTree.fromstring(with_description(old.encode(codec), CAPTION, "a.xmp"))
    assert root.find(f".//{{{RDF}}}li").text == CAPTION
    assert root.find(".//*[@{urn:o}City='Köln']") is not None


@pytest.mark.parametrize("old", [sidecar()[:-9], "<html/>", "<!DOCTYPE x []>" + sidecar()])
def test_a_broken_sidecar_is_refused(old):
    with pytest.raises(OutputError, match=r"a\.xmp: not a sound XMP"):
        with_description(old.encode(), CAPTION, "a.xmp")


def exiftool(*arguments):
    return subprocess.run(["exiftool", *arguments], check=True, capture_output=True).stdout


def xmp_tags(path):
    return json.loads(exiftool("-json", "-struct", "-G1", "-xmp:all", path))[0]


@pytest.mark.tools
@pytest.mark.parametrize("style", [[], ["-api", "Compact=Shorthand"]])
@pytest.mark.parametrize("old", [[], ["-Description=Old", "-Description-de=Alt"]])
def test_exiftool_reads_the_caption_and_all_that_it_wrote(tmp_path, style, old):
    make_pictures(tmp_path, "a.jpg", "b.jpg")
    tags = ["-Rating=4", "-Subject=één", "-Subject=two", "-Title=T", "-XMP:GPSLatitude=52.1 N"]
    region = "-RegionInfo={RegionList=[{Name=Rex,Description=Face,Type=Pet}]}"
    exiftool(*style, *tags, region, *old, "-o", tmp_path / "a.xmp")
    before = xmp_tags(tmp_path / "a.xmp")
    model = ScriptedModel({"a.jpg": {"text": 'A <b> & "猫".'}})
    model.run(tmp_path, xmp=True, existing="overwrite")
    assert len(before) >= 7
    assert xmp_tags(tmp_path / "a.xmp") == before | {"XMP-dc:Description": 'A <b> & "猫".'}
    assert xmp_tags(tmp_path / "b.jpg.xmp")["XMP-dc:Description"] == "About b."
    for name in ("a.xmp", "b.jpg.xmp"):
        assert exiftool("-validate", "-s3", tmp_path / name).strip() == b"OK"
