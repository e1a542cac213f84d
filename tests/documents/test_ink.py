"""What a page's ink shows of a reading: wrong boxes, skipped lines and short tables."""

import numpy as np
import pytest
from PIL import Image

import mlx_vischat as vc
from mlx_vischat.documents.ink import printed_shape
from support.documents import ScriptedReader, lines_of, ruled_table, text_pdf

ROWS = [
    ("Item", "Units", "Net total"),
    ("Roof tiles", "12", "15,932.75"),
    ("Gravel", "407", "88.10"),
    ("Rope", "31", "1 204.00"),
]
NO_COLUMN, NO_ROW = [row[::2] for row in ROWS], ROWS[:-1]
PDF = text_pdf(ruled_table(ROWS))
SCAN = Image.fromarray(vc.load_pages(PDF, long_side=1200)[0].pixels)


def otsl(rows):
    cells = "".join(f"<fcel>{'<fcel>'.join(row)}<nl>".replace("<fcel><", "<ecel><") for row in rows)
    return f"<otsl><loc_48><loc_121><loc_446><loc_213>{cells}</otsl>"


@pytest.fixture
def read(tiny, monkeypatch):
    def run(source, *tables):
        left = [table if isinstance(table, Exception) else otsl(table) for table in tables]
        reader = ScriptedReader(monkeypatch, lambda request: left.pop(0), tags=True)
        (page,) = tiny("gemma3").read(source).pages
        assert not left
        asked = [
            (part.max_rows, text) for r in reader.requests for part, text in [r.messages[0].content]
        ]
        return list(map(tuple, page.elements[0].rows)), page.flags, asked

    return run


@pytest.mark.parametrize("has_rules", [True, False])
@pytest.mark.parametrize("side", [1000, 2048])
def test_rows_and_columns_are_counted_from_the_ink(has_rules, side):
    drawn = ruled_table(ROWS) if has_rules else ruled_table(ROWS).replace("re S", "re n")
    grey = vc.load_pages(text_pdf(drawn), long_side=side)[0].pixels[..., 1]
    assert printed_shape(grey, side) == (4, 3)


@pytest.mark.parametrize("size", [(1, 1), (2, 300), (300, 300)])
def test_a_box_with_no_ink_has_no_shape(size):
    assert printed_shape(np.full(size, 255, np.uint8), 2048) == (0, 0)


def test_a_table_that_fits_its_ink_is_read_once_and_loses_invented_columns(read):
    assert read(SCAN, [(*row, "") for row in ROWS])[:2] == (ROWS, [])


@pytest.mark.parametrize("first", [NO_COLUMN, NO_ROW, [ROWS[0][:2], *ROWS[1:]]])
@pytest.mark.parametrize("source", [SCAN, PDF], ids=["scan", "pdf"])
def test_a_table_that_falls_short_is_read_again_on_its_own(read, source, first):
    rows, flags, asked = read(source, first, ROWS)
    assert (rows, flags, asked[1]) == (ROWS, [], (None, "Convert table to OTSL."))


def test_a_new_reading_must_be_better(read):
    rows, _, asked = read(SCAN, NO_ROW, NO_COLUMN, ROWS)
    assert (rows, asked[2][0]) == (ROWS, 256)
    rows, flags, _ = read(SCAN, NO_ROW, NO_COLUMN, vc.MemoryLimitError("Out of memory."))
    assert rows == NO_ROW and flags[0].startswith("incomplete: a table")
    invented = [(a, b + "1", c + "1") for a, b, c in ROWS]
    rows, flags, _ = read(PDF, NO_ROW, invented, invented, NO_ROW, invented, invented)
    assert rows == NO_ROW and "leaves out" in flags[0]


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
