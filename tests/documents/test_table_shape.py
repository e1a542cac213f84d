"""A table's ink, and what is done for a reading that falls short of it."""

import numpy as np
import pytest
from PIL import Image

import mlx_vischat as vc
from mlx_vischat.documents.table_shape import TableShape, printed_shape
from support.documents import ScriptedReader, ruled_table, text_pdf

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
    return f"<otsl><loc_48><loc_100><loc_446><loc_213>{cells}</otsl>"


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
    shape = printed_shape(grey, side)
    assert (len(shape.rows), len(shape.columns)) == (4, 3)


@pytest.mark.parametrize("size", [(1, 1), (2, 300), (300, 300)])
def test_a_box_with_no_ink_has_no_shape(size):
    assert printed_shape(np.full(size, 255, np.uint8), 2048) == TableShape()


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


def under_a_title(title, x):
    drawn = f"BT /F 10 Tf {x} 384 Td ({title}) Tj ET {ruled_table(ROWS)}".replace("re S", "re n")
    return Image.fromarray(vc.load_pages(text_pdf(drawn), long_side=1200)[0].pixels)


@pytest.mark.parametrize(
    "head", [("Item", "North side Units", "Net total"), ("Item", "Units", "North side Net total")]
)
def test_a_group_title_that_was_joined_to_a_column_title_gets_its_row_back(read, head):
    rows, flags, _ = read(under_a_title("North side", 205), [head, *ROWS[1:]])
    assert rows == [("Item", "North side", ""), ("", "Units", "Net total"), *ROWS[1:]]
    assert flags == []


@pytest.mark.parametrize(
    ("title", "x", "head"),
    [("North side", 205, ROWS[0]), ("Sold", 151, ("Item", "Sold Units", "Net total"))],
    ids=["left out", "one title on two lines"],
)
def test_other_titles_are_not_cut(read, title, x, head):
    given = [head, *ROWS[1:]]
    assert read(under_a_title(title, x), given, given, given)[0] == given
