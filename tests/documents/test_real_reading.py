"""`vischat read` with granite-docling's real weights."""

import subprocess
import sys

import pytest

from support.documents import lines_of, ruled_table, text_pdf

pytestmark = pytest.mark.real

ROWS = [("Item", "Units", "Total"), ("Timber", "12", "15,932.75"), ("Gravel", "407", "88.10")]
PROSE = "The harbour office inspected 212 containers before the winter storms."


def test_the_readmes_command_reads_a_heading_a_sentence_and_a_table(tmp_path, monkeypatch):
    drawn = ["BT /F 20 Tf 40 440 Td (Annual report) Tj ET", lines_of([PROSE], "/F 10 Tf")]
    (tmp_path / "report.pdf").write_bytes(text_pdf(" ".join([*drawn, ruled_table(ROWS)])))
    monkeypatch.delenv("VISCHAT_MODEL", raising=False)
    command = [sys.executable, "-m", "mlx_vischat", "read", "report.pdf"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    heading, sentence, table = done.stdout.strip().split("\n\n")
    assert (heading.lstrip("#"), sentence) == (" Annual report", PROSE)
    head, _, *rows = table.splitlines()
    assert [head, *rows] == [f"| {' | '.join(cells)} |" for cells in ROWS]
    assert "flagged" not in done.stderr
