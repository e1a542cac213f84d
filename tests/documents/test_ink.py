"""What a page's ink shows of a reading: wrong boxes and skipped lines."""

import numpy as np
import pytest
from PIL import Image

import mlx_vischat as vc
from support.documents import ScriptedReader, lines_of, text_pdf

LINE = "The harbour office inspected the oldest pumps"
TOPS = (20, 150, 280, 410)
PROSE = text_pdf(
    " ".join(f"q 1 0 0 1 0 {70 - top} cm {lines_of([f'{LINE} {top}'] * 3)} Q" for top in TOPS)
)
PROSE_SCAN = Image.fromarray(vc.load_pages(PROSE, long_side=1200)[0].pixels)


def paragraphs(*tops, scale=1):
    """As DocTags for the whole page. `scale` is about its centre."""
    boxes = (250 + (np.array([48, top + 14, 362, top + 55]) - 250) * scale for top in tops)
    return "".join(
        f"<text>{''.join(f'<loc_{round(n)}>' for n in box)}{f'{LINE} {top} ' * 3}</text>"
        for box, top in zip(boxes, tops, strict=True)
    )


@pytest.fixture
def read_prose(tiny, monkeypatch):
    def run(source, *replies):
        left = list(replies)
        ScriptedReader(monkeypatch, lambda request: left.pop(0), tags=True)
        (page,) = tiny("gemma3").read(source).pages
        assert not left
        return page, [int(element.text.split()[-1]) for element in page.elements]

    return run


@pytest.mark.parametrize("scale", [1, 1.1])
def test_boxes_are_moved_onto_the_ink(read_prose, scale):
    page, _ = read_prose(PROSE_SCAN, paragraphs(*TOPS, scale=scale))
    wanted = np.array([(48, top + 14, 362, top + 55) for top in TOPS]) / 500
    assert np.array([one.box for one in page.elements]) == pytest.approx(wanted, abs=0.012)
    assert page.flags == []


def test_a_scan_with_skipped_lines_is_tried_again(read_prose):
    page, tops = read_prose(PROSE_SCAN, paragraphs(20, 280, 410), paragraphs(*TOPS, scale=1 / 1.12))
    assert (tops, page.flags) == (list(TOPS), [])


@pytest.mark.parametrize(("source", "kinds"), [(PROSE_SCAN, ["incomplete"]), (PROSE, [])])
def test_lines_that_are_skipped_twice_are_read_alone_and_put_in_their_place(
    read_prose, source, kinds
):
    alone = f"<text><loc_30><loc_120><loc_470><loc_380>{f'{LINE} 150 ' * 3}</text>"
    skipping = [paragraphs(20, 280, 410, scale=scale) for scale in (1, 1 / 1.12)]
    page, tops = read_prose(source, *skipping, alone)
    assert (tops, [flag.split(":")[0] for flag in page.flags]) == (list(TOPS), kinds)


def test_the_edge_of_a_photographed_page_is_no_skipped_text(read_prose):
    desk = np.random.default_rng(0).integers(40, 120, (1, 960, 1), np.uint8)  # with a grain
    pixels = np.array(PROSE_SCAN)
    pixels[:, 760:] = desk[:, 760:]
    assert read_prose(pixels, paragraphs(*TOPS))[0].flags == []
