"""Real processes over 2,000 pictures. Run with -s to see the time and memory figures."""

import csv
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from mlx_vischat.caption.outputs.xmp import read_property
from support.captioning import make_pictures

pytestmark = pytest.mark.slow

COUNT = 2000
# Copies of a few pictures: among thousands of different ones, a random model leaves some without
# a caption. Nothing is cached between pictures, and copies show a caption that went astray.
ORIGINALS = 23
# A child's peak starts at its parent's size, so a small process stands between it and pytest.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:])
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""


@pytest.fixture
def start(pair_files):
    def start(folder, *arguments, launcher=()):
        command = [
            *launcher,
            sys.executable,
            "-m",
            "mlx_vischat",
            "caption",
            ".",
            "--json",
            *arguments,
        ]
        command += ["-m", pair_files("qwen3vl")[0], "--max-tokens", "6", "--suffix", "END"]
        command += ["--extension", ".txt", "--xmp", "--jsonl", "c.jsonl", "--csv", "c.csv"]
        # One BLAS thread, as threads that spin while they wait would count as work.
        return subprocess.Popen(
            command,
            cwd=folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        )

    return start


def fill(folder, count):
    names = [f"{number % 7}/{number}.png" for number in range(count)]
    pictures = make_pictures(folder, *names[:ORIGINALS])
    for name in names[ORIGINALS:]:
        pictures.append(shutil.copy(pictures[-ORIGINALS], folder / name))
    return pictures


@pytest.mark.parametrize("existing", ["skip", "append"])
def test_three_kills_leave_exactly_one_caption_each(start, tmp_path, existing):
    pictures, old = fill(tmp_path, COUNT), "Old. " if existing == "append" else ""
    for picture in pictures if old else ():
        picture.with_suffix(".txt").write_text(old)
    captioned = []
    for stop_at in (400, 900, 1400, None):
        with start(tmp_path, "--existing", existing) as process:
            for result in map(json.loads, process.stdout):
                if result["status"] == "captioned":
                    captioned.append(result["path"])
                    if len(captioned) == stop_at:
                        process.kill()
        assert process.returncode == (-signal.SIGKILL if stop_at else 0)
    assert COUNT - 3 * 20 <= len(captioned) == len(set(captioned))
    rows = [json.loads(line) for line in (tmp_path / "c.jsonl").read_text().splitlines()]
    with (tmp_path / "c.csv").open(encoding="utf-8-sig", newline="") as file:
        cells = list(csv.DictReader(file))
    assert sorted(tmp_path / row["file_name"] for row in rows) == sorted(pictures)
    for row, cell in zip(rows, cells, strict=True):
        text, picture = row["text"], tmp_path / row["file_name"]
        assert (text.count("END"), text[-3:]) == (1, "END")
        assert cell["text"] in (text, "'" + text)
        assert picture.with_suffix(".txt").read_text() == f"{text}\n"
        assert text.startswith(old)
        sidecar = picture.with_suffix(".png.xmp").read_bytes()
        assert read_property(sidecar, "description", "") == [text]
    texts = [picture.with_suffix(".txt").read_text() for picture in pictures]
    assert texts[ORIGINALS:] == texts[:-ORIGINALS]
    assert len(set(texts)) > 1
    assert not list(tmp_path.rglob("*.tmp"))


def test_memory_stays_flat(start, tmp_path):
    peaks = []
    for count in (COUNT // 10, COUNT):
        fill(tmp_path / str(count), count)
        with start(tmp_path / str(count), launcher=[sys.executable, "-c", MEASURE]) as process:
            *lines, usage = process.stdout
        assert sum(b'"captioned"' in line for line in lines) == count
        seconds, peak = map(float, usage.split())
        peaks.append(peak)
        print(f"{count} pictures: {seconds:.1f} CPU s, peak RSS {peak:.0f}")
    assert peaks[1] < 1.15 * peaks[0]
