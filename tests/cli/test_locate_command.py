import json

import pytest
from PIL import Image

from support.engine import script


@pytest.fixture
def locate(vischat, pair_files, tiny, monkeypatch, tmp_path):
    Image.new("RGB", (400, 200), "white").save(tmp_path / "a.png")
    tokenizer, (decoder, mmproj) = tiny("qwen3vl").model.tokenizer, pair_files("qwen3vl")

    def run(*options, found=()):
        script(monkeypatch, [*tokenizer.encode(json.dumps(found)), tokenizer.eos_id])
        model = "-m", decoder, "--mmproj", mmproj, "--draft", "off"
        return vischat("locate", tmp_path / "a.png", "cats", *model, *options)

    return run


def test_boxes_are_printed_and_drawn(locate, tmp_path):
    found = [{"bbox_2d": [100, 500, 500, 900], "label": "a\n\x1bcat"}]
    code, out, _ = locate("--draw", tmp_path / "out" / "b.png", found=found)
    assert (code, out) == (0, "40\t100\t200\t180\ta \ufffdcat\n")
    with Image.open(tmp_path / "out" / "b.png") as drawn:
        across = [x for x in range(400) if drawn.getpixel((x, 150)) != (255, 255, 255)]
    assert across == [40, 41, 198, 199]
    listed = [{"label": found[0]["label"], "box": [40, 100, 200, 180]}]
    printed = json.loads(locate("--json", found=found)[1])
    assert printed == {"width": 400, "height": 200, "boxes": listed}


def test_finding_nothing_is_no_failure(locate):
    assert locate() == (0, "", "Nothing was found.\n")


@pytest.mark.parametrize(("name", "cause"), [("a.png", "the picture itself"), ("b.txt", ".png")])
def test_a_bad_output_is_wrong_usage(locate, tmp_path, name, cause):
    code, _, error = locate("--draw", tmp_path / name)
    assert code == 2
    assert cause in error
