"""The examples in the suite's pages run as they are written."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from vischat_conformance.pictures import draw
from vischat_conformance.tolerances import LOSSY_WEIGHTS, PROFILES, RESIZED

ROOT = Path(__file__).parents[2]


def blocks(page):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL)


def run(words, folder):
    program = shutil.which(words[0], path=Path(sys.executable).parent) or words[0]
    done = subprocess.run([program, *words[1:]], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, f"{words}\n{done.stdout}\n{done.stderr}"


def follow(page, folder):
    """Save each block that starts with its file name, and run each command but the install."""
    for language, block in blocks(page):
        if name := re.match(r"# (\S+\.\w+)\n", block):
            (folder / name[1]).write_text(block)
        elif language == "sh" and not block.startswith("pip"):
            for line in block.splitlines():
                run(shlex.split(line, comments=True), folder)


def test_both_ways_in_reach_a_report(tmp_path):
    follow("conformance.md", tmp_path)
    assert "my runtime, CPU, float32" in (tmp_path / "report.html").read_text(encoding="utf-8")
    cases = json.loads((tmp_path / "report.json").read_text())["cases"]
    stages = [stage for case in cases for stage in case["stages"]]
    assert len(stages) == 15
    assert {s["message"].partition(":")[0] for s in stages if s["message"]} == {"no positions"}


def test_pairs_can_be_built_as_shown(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = (block for kind, block in blocks("conformance-goldens.md") if kind == "python")
    exec(example, {})
    assert len(list(tmp_path.glob("models/*.gguf"))) == 4


def test_the_limits_are_those_in_force():
    page = (ROOT / "docs" / "conformance-tolerances.md").read_text(encoding="utf-8")
    table = re.findall(r"^\| ([^|]+) \|.*\| (rows|logits) \|.*\*\*(.+)%\*\*", page, re.MULTILINE)
    in_force = {f"`{name}`": limits for name, limits in PROFILES.items()}
    in_force |= {"`float32`, lossy pairs": LOSSY_WEIGHTS, "Any, after another resizer": RESIZED}
    assert sorted(table) == sorted(
        (name, measure, f"{getattr(limits, measure) * 100:g}")
        for name, limits in in_force.items()
        for measure in ("rows", "logits")
    )


@pytest.mark.reference
def test_a_pair_of_ones_own_is_checked_as_shown(tmp_path, pair_files):
    pytest.importorskip("llama_cpp")
    for source, name in zip(pair_files("qwen3vl"), ("decoder.gguf", "mmproj.gguf"), strict=True):
        shutil.copy(source, tmp_path / name)
    Image.fromarray(draw(160, 100, 0)).save(tmp_path / "photo.jpg")
    follow("conformance-goldens.md", tmp_path)
    assert "2 passed, 0 failed" in (tmp_path / "report.html").read_text(encoding="utf-8")
