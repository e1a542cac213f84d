"""The PDF's own text flags what a model changes, drops or adds, and nothing else."""

import pytest

import mlx_vischat as vc
from mlx_vischat.documents.doctags import parse_doctags
from mlx_vischat.documents.markdown import parse_markdown
from mlx_vischat.documents.witness import differences
from support.documents import ScriptedReader, lines_of, text_pdf

LINES = [
    "The harbour office won't replace the well-known pumps be-",
    "fore the winter storms, at a cost of 15,932.75 pounds.",
    "Timber 12 340.10",
    "Gravel 7 -88.00",
    "Glass 12 91.50",
]
PROSE = (
    "The harbour office won’t replace the well-known pumps before the winter storms, at a cost of "
    "15,932.75 pounds."
)
TABLE = "| Timber | 12 | 340.10 |\n|-|-|-|\n| Gravel | 7 | −88.00 |\n| Glass | 12 | 91.50 |"
RIGHT = f"{PROSE}\n\n{TABLE}"
IMAGE = "q 400 0 0 500 0 0 cm /Im Do Q "


def found(reply, page=LINES, parse=parse_markdown, **options):
    pages = vc.load_pages(text_pdf(page, **options), long_side=250)
    return [str(one) for one in differences(parse(reply), pages.text_layer(0), pages[0].pixels)]


@pytest.mark.parametrize(
    "reply",
    [RIGHT, f"{TABLE}\n\n{PROSE}", RIGHT.upper(), RIGHT.replace("15,932.75", "15, 932. 75")],
)
@pytest.mark.parametrize("extra", ["", "/Rotate 90", "/CropBox[20 100 380 480]"])
def test_a_right_page_has_no_difference(reply, extra):
    assert found(reply, extra=extra) == []


@pytest.mark.parametrize(
    ("old", "new", "flag"),
    [
        ("15,932.75", "15,982.75", 'the PDF has "15,932.75" where the output has "15,982.75"'),
        ("15,932.75", "15932.75", 'the PDF has "15,932.75" where the output has "15932.75"'),
        ("−88.00", "88.00", 'the PDF has "-88.00" where the output has "88.00"'),
        ("| 7 |", "| 12 |", 'the PDF has "7" where the output has "12"'),
        ("| Gravel | 7 | −88.00 |\n", "", 'the output leaves out "Gravel 7 -88.00"'),
        ("the winter storms", "storms", 'the output leaves out "the winter"'),
        ("pounds.", "pounds. All is well.", 'the output adds "All is well"'),
        ("pounds.", "pounds in 1999.", 'the output adds "in 1999"'),
    ],
)
def test_a_difference_says_what_differs(old, new, flag):
    assert found(RIGHT.replace(old, new)) == [flag]


def test_numbers_that_swap_rows_differ():
    swapped = RIGHT.replace("340.10", "?").replace("91.50", "340.10").replace("?", "91.50")
    assert len(found(swapped)) == 2


def test_a_range_is_no_negative_number():
    assert found("From 0-150 or 2 - 9", ["From 0 -150 or 2 -9"]) == []


def test_a_formula_is_compared_by_its_digits():
    page = ["So we have", "y = 12 sin x2 + 103"]
    assert found("So we have\n\n$$y = 1 2 \\sin x^{2} + 10^3$$", page) == []
    assert "103" in found("So we have\n\n$$y = 1 2 \\sin x^{2} + 10^8$$", page)[0]


def test_page_numbers_and_the_labels_of_a_figure_may_be_left_out():
    page = lines_of(LINES) + " BT /F 9 Tf 60 150 Td (Sales in 2020) Tj 140 -110 Td (17) Tj ET"
    text = f"<text><loc_40><loc_70><loc_480><loc_170>{RIGHT}</text>"
    figure = "<picture><loc_50><loc_300><loc_400><loc_400></picture>"
    assert found(text + figure, page, parse_doctags) == []
    assert "Sales in 2020" in found(text, page, parse_doctags)[0]


STALE = ["An older text of 1234 words"]


@pytest.mark.parametrize(
    "page",
    [
        IMAGE,
        IMAGE + lines_of(STALE, "3 Tr"),
        lines_of(STALE) + " " + IMAGE,
        IMAGE + lines_of(["Exhibit"]),
        lines_of(LINES) + " " + lines_of(STALE, "1 g 0 -200 Td"),
        lines_of(LINES) + " " + lines_of(STALE, "0 900 Td"),
    ],
    ids=["scan", "invisible", "covered", "stamped", "white", "off the page"],
)
def test_a_stale_or_hidden_layer_raises_no_alarm(tiny, monkeypatch, page):
    ScriptedReader(monkeypatch, lambda request: "Exhibit " * ("Exhibit" in page) + RIGHT)
    assert tiny("qwen3vl").read(text_pdf(page)).pages[0].flags == []


def test_text_over_a_background_image_is_still_a_witness():
    assert len(found(RIGHT.replace("340", "840"), IMAGE + lines_of(LINES))) == 1
