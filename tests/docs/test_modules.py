import re
from pathlib import Path

from support.engine import picture

PAGE = Path(__file__).parents[2] / "docs" / "modules.md"


def test_the_modules_page_runs_and_its_loss_falls(pair_files):
    decoder, mmproj = pair_files("qwen3vl")
    scope = {"DECODER": decoder, "MMPROJ": mmproj, "PHOTO": picture()}
    for block in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL):
        exec(block, scope)
    first, second, third = scope["losses"]
    assert first > second > third
