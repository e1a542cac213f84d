"""Clips and documents in a folder, and the sidecars of files that share a stem."""

from pathlib import Path

import pytest
from PIL import Image

import mlx_vischat as vc
from mlx_vischat.caption.outputs.xmp import empty_sidecar_for, read_property, with_text
from mlx_vischat.caption.wording import Subject
from support.captioning import ScriptedModel, make_pictures
from support.clips import document, numbered_clip, printed_page

SHORT = vc.SamplingParams(max_tokens=6)
TRANSCRIPTION = vc.Wording("transcription")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def captions(pair, path, **options):
    outputs = vc.Outputs(existing="overwrite")
    results = vc.caption_pictures(pair, path, params=SHORT, outputs=outputs, **options)
    return {result.path.name: result for result in results}


def test_a_live_photos_clip_never_takes_its_pictures_caption():
    make_pictures(Path(), "IMG_1.jpg")
    for name in ("IMG_1.MOV", "alone.mp4"):
        Path(name).touch()
    Path("IMG_1.txt").write_text("Mine.")
    assert list(ScriptedModel().run(".")) == ["IMG_1.jpg"]
    ScriptedModel().run("IMG_1.MOV", "alone.mp4", include="video", existing="overwrite")
    texts = {path.name: path.read_text().strip() for path in Path().glob("*.txt")}
    assert texts == {
        "IMG_1.txt": "Mine.",
        "IMG_1.MOV.txt": "About IMG_1.",
        "alone.txt": "About alone.",
    }


@pytest.mark.parametrize("other", ["MOV", "CR2", "png"])
@pytest.mark.parametrize("says_so", [True, False])
def test_another_files_sidecar_is_untouched(other, says_so):
    make_pictures(Path(), "IMG_1.jpg")
    Path(f"IMG_1.{other}").touch()
    start = empty_sidecar_for(other) if says_so or other == "png" else b""
    Path("IMG_1.xmp").write_bytes(theirs := with_text(start, "description", "Theirs.", ""))
    ScriptedModel().run("IMG_1.jpg", xmp=True, existing="overwrite")
    assert read_property(Path("IMG_1.jpg.xmp").read_bytes(), "description", "") == ["About IMG_1."]
    if other != "png":  # Two pictures that want one name stop the run.
        results = ScriptedModel().run("IMG_1.jpg", xmp=True, xmp_name="stem", existing="overwrite")
        assert f"may describe IMG_1.{other}" in results["IMG_1.jpg"].error
    assert Path("IMG_1.xmp").read_bytes() == theirs


def test_a_short_named_sidecar_that_was_made_for_the_picture_stays_its_own():
    make_pictures(Path(), "IMG_1.jpg")
    Path("IMG_1.MOV").touch()
    ScriptedModel().run(".", xmp=True, xmp_name="stem")
    assert ScriptedModel().run(".", xmp=True)["IMG_1.jpg"].status == "skipped"


def test_a_clip_is_captioned_from_the_frames_that_are_asked_for(tiny):
    pair, clip = tiny("qwen3vl", max_image_tokens=24), numbered_clip(Path("a.mp4"), 30)
    Path("cut.mp4").write_bytes(clip.read_bytes()[:200])
    wording = vc.Wording(prompt="What?")
    results = captions(pair, ".", include="video", max_frames=2, wording=wording)
    alone = pair.ask(vc.load_video(clip, max_frames=2), "What?", SHORT)
    assert results["a.mp4"].text == wording.tidied(alone, Subject(clip), unfinished=True)
    assert "cut.mp4" in results["cut.mp4"].error


@pytest.mark.parametrize("name", ["a.pdf", "a.tiff"])
def test_a_transcription_has_every_page_in_order(tiny, name):
    pair = tiny("qwen3vl", max_image_tokens=24)
    pages = [Image.effect_mandelbrot((85, 110), (-2, -1, x, 1), 20) for x in (-1, 0, 1)]
    Path(name).write_bytes(document(pages, name[2:].upper()))
    each = [captions(pair, name, wording=TRANSCRIPTION, pages=page)[name].text for page in "123"]
    whole = captions(pair, ".", wording=TRANSCRIPTION, include=["pdf"], batch_size=2)[name]
    assert whole.text == "\n\n".join(each)
    assert len(set(each)) > 1
    assert "no page 4" in captions(pair, name, pages="4")[name].error


def test_a_document_is_captioned_whole_or_refused(tiny):
    pages = [printed_page("", (85, 110)).point(lambda _, v=v: v) for v in (0, 255, 90)]
    Path("a.pdf").write_bytes(document(pages))
    pair, wording = tiny("qwen3vl", max_image_tokens=24), vc.Wording(prompt="What is it?")
    whole, first = (pair.ask(vc.load_pages("a.pdf", p), "What is it?", SHORT) for p in (None, 1))
    expected = wording.tidied(whole, Subject(Path("a.pdf")), unfinished=True)
    assert (captions(pair, "a.pdf", wording=wording)["a.pdf"].text, whole != first) == (
        expected,
        True,
    )
    assert expected
    Path("b.pdf").write_bytes(document(pages * 400))
    assert "context" in captions(pair, "b.pdf", wording=wording)["b.pdf"].error
    assert not Path("b.txt").exists()


@pytest.mark.real
def test_the_default_model_transcribes_a_pdf_of_three_pages():
    lines = ["Apples are red", "Winter is cold", "The train is late"]
    Path("a.pdf").write_bytes(document(map(printed_page, lines)))
    list(vc.caption_pictures(vc.load(max_image_tokens=64), "a.pdf", wording=TRANSCRIPTION))
    pages = Path("a.txt").read_text().lower().split("\n\n")
    assert [line.lower() in page for line, page in zip(lines, pages, strict=True)] == [True] * 3
