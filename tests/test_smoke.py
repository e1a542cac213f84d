"""Each command and each kind of route, once. `make test-lowest` runs this on the lower bounds."""

import base64
import io
import json
import shutil
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
import typer
from PIL import Image

from mlx_vischat.cli.app import app, main
from support.clips import numbered_clip
from support.engine import picture, script
from support.hub_server import serve_hub
from support.live_server import live_server
from support.tiny_checkpoint import write_checkpoint

pytestmark = pytest.mark.slow

DATED = {"type": "object", "properties": {"day": {"type": "string", "format": "date"}}}


@pytest.fixture
def vischat(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words):
        with pytest.raises(SystemExit) as ended:
            main([*map(str, words), "--debug"])
        out, err = capsys.readouterr()
        assert not ended.value.code, err
        return out

    return run


def test_help(vischat):
    for name in typer.main.get_command(app).commands:
        assert name in vischat("--help")
        assert "--json" in vischat(name, "--help")


@pytest.mark.parametrize("name", ["qwen3vl", "gemma3"])
def test_commands_on_each_kind_of_file(vischat, pair_files, name):
    model = ("-m", pair_files(name)[0], "--max-image-tokens", 16, "--max-tokens", 2)
    Path("p").mkdir()
    for path in ("p/a.jpg", "a.pdf"):
        Image.fromarray(picture()).save(path)
    numbered_clip("a.mp4", 4)
    shutil.copy(Path(__file__).with_name("media") / "data/turned.heic", "a.heic")
    for path in ("p/a.jpg", "a.pdf", "a.mp4", "a.heic"):
        assert json.loads(vischat("ask", *model, path, "--json"))["usage"]["image_tokens"]
    Path("prompt").write_text("Décris.", "cp1252")
    vischat("caption", "p", *model, "--prompt-file", "prompt", "--opening", "A", "--xmp")
    assert Path("p/a.jpg.xmp").exists()
    assert "a.jpg" in vischat("decide", "p", *model, "--question", "Is it a cat?")
    assert json.loads(vischat("inspect", *model, "--json"))["pair"]["matches"]


def test_a_model_is_pulled_and_removed(vischat, pair_files, tmp_path, monkeypatch):
    with serve_hub(monkeypatch, tmp_path) as hub:
        hub.publish("org/gguf", pair_files("qwen3vl")[0].parent)
        hub.publish("org/checkpoint", write_checkpoint(tmp_path / "tiny"))
        for name in hub.repos:
            decoder = Path(json.loads(vischat("pull", name, "--json"))["decoder"])
            assert decoder.exists()
            vischat("remove", name)
            assert not decoder.exists()
        assert json.loads(vischat("models", "--json"))["models"]


def call(url, body):
    """Raises HTTPError for a refusal."""
    data = body and json.dumps(body).encode()
    with urlopen(Request(url, data, {"Content-Type": "application/json"})) as reply:
        return reply.read()


def test_routes(tiny, monkeypatch):
    Image.fromarray(picture()).save(png := io.BytesIO(), "PNG")
    pair, image = tiny("qwen3vl"), base64.b64encode(png.getvalue()).decode()
    hello = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    bodies = {
        **dict.fromkeys(["/", "/static/js/main.js", "/docs", "/openapi.json", "/props"]),
        "/v1/chat/completions": hello | {"stream": True},
        "/v1/messages": hello | {"model": "any"},
        "/v1/responses": {"input": "Hi", "max_output_tokens": 16},
        "/decision": {"schema": {"cat": {"type": "boolean"}}, "contexts": [""], "images": [image]},
    }
    with live_server(pair, cors=["http://localhost:3000"]) as url:
        for path, body in bodies.items():
            assert call(url + path, body), path
        with pytest.raises(HTTPError, match="400"):
            call(f"{url}/v1/chat/completions", {"messages": 1})
        tokenizer = pair.model.tokenizer
        script(monkeypatch, [*tokenizer.encode('{"day":"5 Jan 2026"}'), min(tokenizer.stop_ids)])
        dated = {"type": "json_schema", "json_schema": {"name": "day", "schema": DATED}}
        body = hello | {"max_tokens": 40, "response_format": dated}
        (choice,) = json.loads(call(f"{url}/v1/chat/completions", body))["choices"]
        assert json.loads(choice["message"]["content"]) == {"day": "2026-01-05"}
