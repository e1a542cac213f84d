import re
from pathlib import Path

import pytest
from PIL import Image

from support.engine import FAMILIES, SLOW_FAMILIES, picture

TUTORIAL = Path(__file__).parents[2] / "docs" / "tutorial.md"


@pytest.mark.parametrize("name", FAMILIES + SLOW_FAMILIES)
def test_the_tutorial_runs(pair_files, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(picture()).save("photo.jpg")
    decoder, mmproj = pair_files(name)
    scope = {"DECODER": decoder, "MMPROJ": mmproj, "PHOTO": "photo.jpg"}
    for section in TUTORIAL.read_text().split("\n## "):
        if name == "smolvlm" and section.startswith("Splicing rows"):
            continue
        for block in re.findall(r"```python\n(.*?)```", section, re.DOTALL):
            exec(block, scope)
    assert scope["reply"].finish_reason and Path("photo.npz").exists()
