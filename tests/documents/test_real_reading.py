"""`vischat read` with granite-docling's real weights."""

import io
import subprocess
import sys

import pytest
from PIL import Image

import mlx_vischat as vc
from support.documents import lines_of, ruled_table, text_pdf
from support.known_pages import scan

pytestmark = pytest.mark.real

ROWS = [("Item", "Units", "Total"), ("Timber", "12", "15,932.75"), ("Gravel", "407", "88.10")]
PROSE = "The harbour office inspected 212 containers before the winter storms."
TITLE = "BT /F 20 Tf 40 440 Td (Annual report) Tj ET"
PDF = text_pdf(" ".join([TITLE, lines_of([PROSE], "/F 10 Tf"), ruled_table(ROWS)]))


def test_the_readmes_command_reads_a_heading_a_sentence_and_a_table(tmp_path, monkeypatch):
    (tmp_path / "report.pdf").write_bytes(PDF)
    monkeypatch.delenv("VISCHAT_MODEL", raising=False)
    command = [sys.executable, "-m", "mlx_vischat", "read", "report.pdf"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    heading, sentence, table = done.stdout.strip().split("\n\n")
    assert (heading.lstrip("#"), sentence) == (" Annual report", PROSE)
    head, _, *rows = table.splitlines()
    assert [head, *rows] == [f"| {' | '.join(cells)} |" for cells in ROWS]
    assert "flagged" not in done.stderr


def test_a_skewed_scan_that_lies_upside_down_is_read():
    (page,) = (
        vc.load("granite-docling").read(Image.open(io.BytesIO(scan(PDF, 1))).rotate(180)).pages
    )
    heading, sentence, table = page.elements
    assert (heading.text, sentence.text, page.flags) == ("Annual report", PROSE, [])
    assert list(map(tuple, table.rows)) == ROWS and heading.box.top > 0.8
