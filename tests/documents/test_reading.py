"""Each model's prompt, the second try, and the flags."""

import io
from pathlib import Path

import pytest
from PIL import Image

import mlx_vischat as vc
from mlx_vischat.documents.recipes import MARKDOWN_PROMPT
from support.clips import document, numbered_clip, printed_page
from support.documents import Guess, ScriptedReader, text_pdf

SCAN = printed_page("A scan", (170, 220))
LOOP = "It begins.\n" + "And again.\n" * 500
BOXED = "<text><loc_20><loc_25><loc_480><loc_450>{}</text>"


@pytest.fixture
def pair(tiny):
    return tiny("qwen3vl", max_image_tokens=24)


def in_turn(*replies):
    left = list(replies)
    return lambda request: left.pop(0)


def test_a_batch_reads_what_one_page_at_a_time_reads(pair):
    pdf = text_pdf(["One 1"], ["Two", "22"], ["Three"] * 9)
    params = vc.SamplingParams(max_tokens=6)
    together = pair.read(pdf, params=params).pages
    assert [page.number for page in together] == [1, 2, 3]
    assert list(together) == [pair.read(pdf, number, params).pages[0] for number in (1, 2, 3)]
    assert all(page.flags for page in together)  # The weights are random.


@pytest.mark.parametrize(
    ("name", "prompt", "side"),
    [
        ("lightonocr", [], 1540),
        ("glmocr", ["Text Recognition:"], 2339),
        ("gemma3", [MARKDOWN_PROMPT], 1024),
    ],
)
def test_each_model_gets_its_prompt_and_page_size(tiny, monkeypatch, name, prompt, side):
    reader = ScriptedReader(monkeypatch)
    assert tiny(name).read(text_pdf(["Total 15,932.75"])).markdown == "Total 15,932.75\n"
    picture, *text = reader.requests[0].messages[0].content
    assert (text, picture.source.height) == (prompt, side)


@pytest.mark.parametrize(
    "first", [LOOP, "", "| a |\n|-|\n| 1 | 2 |"], ids=["loop", "empty", "ragged"]
)
def test_a_broken_reply_is_tried_again_another_way(pair, monkeypatch, first):
    reader = ScriptedReader(monkeypatch, in_turn(first, "A scan"))
    (page,) = pair.read(SCAN).pages
    assert (page.markdown, page.flags) == ("A scan", [])
    assert [r.messages[0].content[0].source.width for r in reader.requests] == [170, 190]


@pytest.mark.parametrize(
    ("replies", "kind", "text"),
    [
        ([LOOP, LOOP], "loop", "It begins.\nAnd again."),
        (["", ""], "unparsable", ""),
        ([("To", "length"), "Top", "Bottom"], "truncated", "Top\nBottom"),
        ([("To", "length"), "Top", ("Bot", "context")], "truncated", "Top\nBot"),
    ],
)
def test_a_page_that_stays_broken_keeps_its_text_and_is_flagged(
    pair, monkeypatch, replies, kind, text
):
    ScriptedReader(monkeypatch, in_turn(*replies))
    result = pair.read(SCAN)
    assert (result.pages[0].text, [f.split(":")[0] for f in result.pages[0].flags]) == (
        text,
        [kind],
    )
    assert result.markdown.startswith(f"> **Page 1**, {kind}: ")


def test_a_reply_that_is_not_in_the_models_notation_is_flagged(pair, monkeypatch):
    ScriptedReader(monkeypatch, lambda request: "A photograph.", tags=True)
    (page,) = pair.read(SCAN).pages
    assert (page.text, page.flags) == (
        "A photograph.",
        ["unparsable: the reply is not in DocTags."],
    )


@pytest.mark.parametrize(
    ("second", "text", "top", "kinds"),
    [
        (BOXED.format("A scan"), "A scan", 0.1, []),
        (BOXED.format("A"), "ueas V", 0.05, ["unsure"]),
        (Guess(BOXED.format("A sccn")), "ueas V", 0.05, ["unsure"]),
    ],
)
def test_a_scan_that_the_model_guesses_at_is_turned_over_or_flagged(
    pair, monkeypatch, second, text, top, kinds
):
    reader = ScriptedReader(monkeypatch, in_turn(Guess(BOXED.format("ueas V")), second), tags=True)
    (page,) = pair.read(SCAN).pages
    assert (page.text, [flag.split(":")[0] for flag in page.flags]) == (text, kinds)
    assert page.elements[0].box.top == pytest.approx(top)
    first, turned = (request.messages[0].content[0].source.pixels for request in reader.requests)
    assert (first[::-1, ::-1] == turned).all()


def test_a_page_that_repeats_itself_in_print_is_no_loop(pair, monkeypatch):
    ScriptedReader(monkeypatch)
    assert pair.read(text_pdf(["Flat white 3.50"] * 26)).pages[0].flags == []


def test_the_reading_that_is_closer_to_the_pdf_is_kept(pair, monkeypatch):
    lines = ["one two three four five", "six seven eight nine ten", "costs 12"]
    ScriptedReader(monkeypatch, in_turn("costs 12", " ".join(lines).replace("12", "13")))
    result = pair.read(text_pdf(lines))
    assert result.pages[0].flags == ['differs: the PDF has "12" where the output has "13".']
    assert result.markdown.startswith("<!-- Page 1, differs: ")


def test_boxes_and_figures_of_a_second_try_are_in_the_pages_own_frame(pair, monkeypatch, tmp_path):
    picture = Image.new("RGB", (200, 100), "white")
    picture.paste("red", (100, 0, 200, 50))
    stuck = "<text><loc_1><loc_1><loc_9><loc_9>Spring</text>\n" * 9
    figure = "<picture><loc_250><loc_27><loc_473><loc_250></picture>"
    ScriptedReader(monkeypatch, in_turn(stuck, figure), tags=True)
    result = pair.read(picture)
    (element,) = result.pages[0].elements
    assert element.box == pytest.approx((0.5, 0, 1, 0.5), abs=0.002)
    result.save(tmp_path / "my notes.md")
    assert (tmp_path / "my notes.md").read_text() == f"![](my%20notes_figures/{element.image})\n"
    saved = Image.open(tmp_path / "my notes_figures" / element.image)
    assert saved.getcolors() == [(5000, (255, 0, 0))]


def test_a_blank_page_needs_no_model_and_a_failed_one_costs_no_other(pair, monkeypatch):
    ScriptedReader(monkeypatch, in_turn(vc.MemoryLimitError("Out of memory."), "Three"))
    pages = pair.read(text_pdf("", ["Two"], ["Three"])).pages
    assert [(p.text, p.flags) for p in pages] == [
        ("", []),
        ("", ["failed: Out of memory."]),
        ("Three", []),
    ]


def test_what_has_no_pages_is_refused(pair, tmp_path):
    with pytest.raises(vc.ImageError, match=r"a\.mp4: not a PDF or a picture"):
        pair.read(numbered_clip(tmp_path / "a.mp4", 3))
    with pytest.raises(vc.ImageError, match="not a picture"):
        pair.read(io.BytesIO(b"Some text"))
    with pytest.raises(vc.InvalidInputError, match="no page 3"):
        pair.read(document([SCAN, SCAN], "TIFF"), pages=3)


def test_a_transcription_is_checked_against_the_pdf(pair, monkeypatch, tmp_path):
    (tmp_path / "a.pdf").write_bytes(text_pdf(["# Sum 12"], ["Two"]))
    ScriptedReader(monkeypatch, in_turn("# Sum 13", "Two"))
    (result,) = vc.caption_pictures(pair, tmp_path / "a.pdf", wording=vc.Wording("transcription"))
    assert (Path(tmp_path, "a.txt").read_text(), result.flag) == ("# Sum 13\n\nTwo\n", "differs")
    assert 'page 1, differs: the PDF has "Sum 12"' in result.note


def test_a_long_pdf_is_not_opened_again_for_each_page(monkeypatch):
    from mlx_vischat.media import pages as module

    pages, opened, real = (
        vc.load_pages(text_pdf(*[["A"]] * 30), long_side=20),
        [],
        module.pdfium.PdfDocument,
    )
    monkeypatch.setattr(
        module.pdfium, "PdfDocument", lambda file: opened.append(file) or real(file)
    )
    assert [(page[0].height, len(page.text_layer(0).words)) for page in pages.singly()] == [
        (20, 1)
    ] * 30
    assert [file.closed for file in opened] == [True]
