import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tifffile
from PIL import Image

import mlx_vischat as vc
from mlx_vischat.media.open import media_kind
from support.clips import document, pdf

GREYS = [Image.new("L", (60, 80), 40 * number) for number in range(1, 6)]


def page_numbers(pages):
    return [round(page.pixels[20, 20, 0] / 40) for page in pages]


@pytest.fixture(params=["PDF", "TIFF"])
def five(request):
    return document(GREYS, request.param)


@pytest.mark.parametrize(
    ("pages", "expected"),
    [
        (None, [1, 2, 3, 4, 5]),
        ("2-3", [2, 3]),
        ("5, 1 - 2,2", [5, 1, 2]),
        ("4-", [4, 5]),
        ("-2", [1, 2]),
        (3, [3]),
        (range(2, 4), [2, 3]),
    ],
)
def test_the_chosen_pages_come_in_order(five, pages, expected):
    chosen = vc.load_pages(five, pages, long_side=80)
    assert page_numbers(chosen) == list(chosen.numbers) == expected
    assert (media_kind(five), chosen.total) == ("document", 5)
    assert chosen.sizes() == [(page.width, page.height) for page in chosen]


@pytest.mark.parametrize("pages", ["6", "2-9", "7-", "1-999999999"])
def test_pages_outside_the_file_are_refused_at_once(five, pages):
    with pytest.raises(vc.InvalidInputError, match="has 5 pages, so there is no page"):
        vc.load_pages(five, pages)


@pytest.mark.parametrize("pages", ["", "0", "3-2", "1,,2", "one", "-", "1 2", [], 0, 1.5])
def test_a_malformed_range_is_refused(pages):
    with pytest.raises(vc.InvalidInputError, match="from 1 up"):
        vc.load_pages(document(GREYS), pages)


def test_a_cut_off_document_is_refused(five):
    with pytest.raises(vc.ImageError, match="cut off or damaged"):
        list(vc.load_pages(five[: len(five) * 2 // 3]))


@pytest.mark.parametrize("share", [0.3, 0.5, 0.7])
def test_a_cut_off_tiff_does_not_pass_for_one_page(share, caplog):
    whole = document(GREYS, "TIFF")
    cut = whole[: int(len(whole) * share)]
    assert media_kind(cut) == "document"
    assert page_numbers([vc.load_image_rgb(cut)]) == [1]
    assert caplog.messages == ["The picture data: only the first of its pages can be read."]


def test_a_frame_that_pillow_lacks_hides_no_page():
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as tiff:
        tiff.write(np.full((80, 60), 40, np.uint8))
        tiff.write(np.ones((80, 60), bool), subfiletype=4, photometric="mask")
        tiff.write(np.full((80, 60), 80, np.uint8))
        tiff.write(np.zeros((80, 60, 3), np.float32), photometric="rgb")
    pages = vc.load_pages(file)
    assert (media_kind(file), len(pages), page_numbers(pages[:2])) == ("document", 3, [1, 2])
    with pytest.raises(vc.ImageError, match="page 3"):
        pages[2]


def test_a_page_is_turned_scaled_and_drawn_on_white():
    drawing = "1 0 0 rg 0 0 7200 3600 re f"
    stream = f"<</Length {len(drawing)}>>stream\n{drawing}\nendstream"
    poster = pdf("/MediaBox[0 0 14400 7200]/Rotate 90/Contents 4 0 R", stream)
    (page,) = vc.load_pages(poster, long_side=100)
    assert (page.width, page.height) == (50, 100)
    assert page.pixels[[10, 90], 10].tolist() == [[255, 0, 0], [255, 255, 255]]


def test_a_filled_in_form_shows_its_text():
    field = "<</Subtype/Widget/FT/Tx/T(a)/V(WWW)/F 4/Rect[0 0 99 50]/DA(/Helv 30 Tf 0 g)/P 3 0 R>>"
    form = pdf("/MediaBox[0 0 99 50]/Annots[4 0 R]", field, catalog="/AcroForm<</Fields[4 0 R]>>")
    (page,) = vc.load_pages(form, long_side=100)
    assert (page.pixels < 100).mean() > 0.05


def test_a_locked_pdf_is_called_that():
    lock = f"<</Filter/Standard/V 1/R 2/P -4/O<{'1' * 64}>/U<{'2' * 64}>>>"
    locked = pdf("/MediaBox[0 0 9 9]", lock, trailer="/Encrypt 4 0 R/ID[<33><33>]")
    with pytest.raises(vc.ImageError, match=r"encrypted.*password"):
        vc.load_pages(locked)


def test_text_around_a_pdf_does_no_harm():
    data = b"\r\n" + document(GREYS) + b"<html>saved by a web server</html>" * 99
    assert page_numbers(vc.load_pages(data, long_side=80)) == [1, 2, 3, 4, 5]


def test_threads_can_share_pdfium():
    data = document(GREYS)
    with ThreadPoolExecutor(4) as pool:
        read = pool.map(lambda _: page_numbers(vc.load_pages(data, long_side=80)), range(12))
        assert list(read) == [[1, 2, 3, 4, 5]] * 12


def test_tiff_pages_may_differ_and_thumbnails_are_no_pages():
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as tiff:
        tiff.write(np.full((80, 60), 40, np.uint8))
        tiff.write(np.zeros((8, 6), np.uint8), subfiletype=1)
        tiff.write(np.full((30, 90, 3), 80 * 257, np.uint16), resolution=(200, 100))
    pages = vc.load_pages(file)
    assert page_numbers(pages) == [1, 2]
    assert (pages[1].width, pages[1].height) == (90, 60)


def test_a_picture_is_one_page():
    data = document(GREYS[:1], "TIFF")
    assert (media_kind(data), page_numbers(vc.load_pages(data))) == ("picture", [1])


def test_too_many_pages_are_refused(five, monkeypatch):
    for module in ("image.formats", "pages"):
        monkeypatch.setattr(f"mlx_vischat.media.{module}.MAX_PAGES", 4)
    assert media_kind(five) == "document"
    with pytest.raises(vc.ImageError, match="over the limit of 4"):
        vc.load_pages(five)


@pytest.mark.parametrize(("kind", "unit"), [("TIFF", "pages"), ("GIF", "frames")])
def test_taking_only_the_first_of_several_is_said(kind, unit, caplog):
    vc.load_image_rgb(document(GREYS[:1], kind))
    vc.load_image_rgb(document(GREYS, "MPO"))
    assert page_numbers([vc.load_image_rgb(document(GREYS, kind))]) == [1]
    assert caplog.messages == [f"The picture data: only the first of its 5 {unit} is used."]


def test_a_pdf_is_no_picture():
    with pytest.raises(vc.ImageError, match=r"PDF.*load_pages"):
        vc.load_image_rgb(document(GREYS))


def test_a_text_is_not_taken_for_an_old_quicktime_file():
    starts = (b"The free trial ended.", b"Too wide to fit.", b"\0\0\0\10wide", b"\0\0\0\10free")
    assert list(map(media_kind, starts)) == ["picture", "picture", "video", "video"]
