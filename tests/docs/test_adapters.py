import json
import re
import shlex
from pathlib import Path

import pytest

from mlx_vischat.cli.app import main
from support.captioning import make_pictures

PAGE = (Path(__file__).parents[2] / "docs" / "adapters.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def vischat(line):
    with pytest.raises(SystemExit) as stopped:
        main(shlex.split(line)[1:])
    assert stopped.value.code == 0


@pytest.mark.slow
def test_the_adapters_page_runs(pair_files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VISCHAT_MODEL", str(model := pair_files("qwen3vl")[0]))
    photos = make_pictures(Path("photos"), "cat.jpg", "b.jpg", "c.jpg", "d.jpg")
    make_pictures(Path("new-photos"), "e.jpg")
    caption, tune, caption_again = blocks("sh")
    vischat(caption)
    for photo in photos[:3]:
        photo.with_suffix(".txt").write_text("a cat")
    vischat(tune)
    vischat(caption_again)
    assert Path("new-photos/e.txt").read_text() == "a cat\n"

    Path("photos/chats.jsonl").write_text(f"{json.dumps(json.loads(*blocks('json')))}\n" * 2)
    vischat("vischat tune photos/chats.jsonl -o chats.gguf --epochs 1")

    Path("style.gguf").unlink()
    exec(*blocks("python"), scope := {"MODEL": model, "CAPTIONS": dict.fromkeys(photos, "a dog")})
    assert scope["pair"].ask(photos[0], "Describe this photograph.") == "a dog"
