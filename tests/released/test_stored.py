"""What users stored with a release opens whole. stored/ holds a file that each release wrote.

The page's tests open answer-key-1.json and page-store-1.json.
"""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import mlx_vischat as vc
from support.tiny_checkpoint import write_checkpoint
from vischat_conformance.cli import app

STORED = Path(__file__).with_name("stored")
PICTURE_TIME = 1_700_000_000


def test_soft_tokens_open_with_their_rows_and_grid():
    soft = vc.SoftTokens.load(STORED / "soft-tokens-1.npz")
    np.testing.assert_array_equal(soft.rows, np.arange(24).reshape(6, 4))
    assert (soft.grid, soft.tile_grid, soft.family) == ((3, 2), None, "qwen3vl")


def test_a_clips_soft_tokens_open_with_their_times():
    soft = vc.SoftTokens.load(STORED / "soft-tokens-2.npz")
    np.testing.assert_array_equal(soft.rows, np.load(STORED / "soft-tokens-2.npz")["rows"])
    assert (soft.grid, len(soft.views), soft.family) == ((2, 2), 2, "qwen3vl")
    assert (soft.timeline.times, soft.timeline.duration) == ((0.5, 2.5), 3)


def test_a_chat_opens_with_its_picture_and_its_open_turn(tiny):
    chat = tiny("qwen3vl").load_chat(STORED / "chat-1.vischat")
    system, question, answer = chat.messages
    soft, text = question.content
    assert (system.content, text, answer.content) == (["Be brief."], "What?", ["A cat."])
    assert (len(soft), soft.grid, chat.max_tokens) == (4, (2, 2), 7)
    chat.respond().read()
    assert chat.messages[3].content == ["Why?"]


def test_an_imported_model_is_found_and_not_converted_again(tmp_path, monkeypatch):
    cache = shutil.copytree(STORED / "cache-1", tmp_path / "cache")
    monkeypatch.setenv("VISCHAT_CACHE", str(cache))
    files = {path: path.stat().st_ino for path in cache.rglob("*.gguf")}
    model = vc.load_model(write_checkpoint(tmp_path / "tiny"))
    assert model.file.path in files
    assert {path: path.stat().st_ino for path in cache.rglob("*.gguf")} == files


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("existing", ["append", "overwrite"])
def test_a_caption_journal_resumes(tmp_path, tiny, existing, version):
    photos = shutil.copytree(STORED / f"captions-{version}-{existing}", tmp_path / "photos")
    os.utime(photos / "a.png", (PICTURE_TIME, PICTURE_TIME))
    done = (photos / "a.txt").read_bytes()
    outputs, params = vc.Outputs(existing=existing), vc.SamplingParams(max_tokens=6)
    results = vc.caption_pictures(tiny("smolvlm"), photos, outputs=outputs, params=params)
    assert {r.path.name: r.status for r in results} == {"a.png": "skipped", "broken.png": "failed"}
    assert (photos / "a.txt").read_bytes() == done


@pytest.mark.parametrize(
    ("command", "folder"),
    [("run --golden", "goldens-1"), ("run --golden", "goldens-2"), ("check", "exchange-1")],
)
def test_goldens_and_exchange_folders_open_and_pass(command, folder):
    run = CliRunner().invoke(app, [*command.split(), str(STORED / folder)])
    assert run.exit_code == 0, run.output
    assert "1 passed" in run.output
