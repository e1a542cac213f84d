"""Aliases, VISCHAT_MODEL, `vischat models`, `vischat pull`, and the files of other tools."""

import json

import pytest
from typer.testing import CliRunner

import mlx_vischat as vc
from mlx_vischat.cli.app import app
from mlx_vischat.hub.aliases import ALIASES
from mlx_vischat.hub.resolve import resolve_decoder, resolve_mmproj, resolve_pair
from mlx_vischat.vision.families import families_of_decoder
from support.hub_server import serve_hub
from support.pair_stubs import decoder_stub, mmproj_stub, write_stub
from support.tiny_checkpoint import write_checkpoint


@pytest.fixture
def hub(tmp_path, monkeypatch):
    for quant in ("Q4_K_M", "Q8_0"):
        decoder_stub(tmp_path / "published" / f"m-{quant}.gguf")
    mmproj_stub(tmp_path / "published" / "mmproj-F16.gguf")
    with serve_hub(monkeypatch, tmp_path) as server:
        server.publish(ALIASES["gemma3-4b"].repo, tmp_path / "published")
        yield server


def vischat(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def listed():
    return {row["alias"]: row for row in json.loads(vischat("models", "--json"))["models"]}


def test_every_alias_is_of_a_supported_family_and_a_known_publisher():
    for alias in ALIASES.values():
        assert families_of_decoder(alias.architecture)
        makers = ("HuggingFaceTB", "Qwen", "ibm-granite", "mistralai")
        assert alias.repo.split("/")[0] in (*makers, "concedo", "ggml-org", "unsloth")


def test_pull_fetches_the_pair_and_models_then_shows_it_cached(hub, tmp_path):
    hub.publish(ALIASES["smolvlm-256m"].repo, write_checkpoint(tmp_path / "checkpoint"))
    resolve_decoder("gemma3-4b:Q8_0")
    assert not any(row["cached"] for row in listed().values())  # Half a pair does not count.

    printed = vischat("pull", "gemma3-4b:Q8_0").splitlines()
    vischat("pull", "smolvlm-256m")

    assert [path.rpartition("/")[2] for path in printed] == ["m-Q8_0.gguf", "mmproj-F16.gguf"]
    hub.requests.clear()
    cached = [name for name, row in listed().items() if row["cached"]]
    assert (cached, hub.requests) == (["smolvlm-256m", "gemma3-4b"], [])


@pytest.mark.parametrize(
    ("limit", "pick", "too_large"),
    # Metal offers about two thirds of a Mac's 8, 16 or 32 GiB.
    [
        (5.7, "qwen3.5-4b", "qwen3.5-9b"),
        (11.4, "gemma4-12b", "gemma3-27b"),
        (22.9, "gemma4-26b-a4b", "qwen3.5-35b-a3b"),
    ],
)
def test_models_says_what_fits(hub, monkeypatch, limit, pick, too_large):
    monkeypatch.setenv("VISCHAT_MEMORY_GB", str(limit))
    rows = listed()
    assert (rows[pick]["fits"], rows[too_large]["fits"]) == ("yes", "no")
    assert [name for name, row in rows.items() if row["run_with_real_weights"]] == [
        "smolvlm-256m",
        "smolvlm2-500m",
        "granite-docling",
    ]
    assert f"offers {limit} GB" in vischat("models")


def test_vischat_model_is_the_default_and_a_name_overrides_it(hub, monkeypatch):
    assert listed()["smolvlm2-500m"]["default"]
    monkeypatch.setenv("VISCHAT_MODEL", "gemma3-4b:Q8_0")
    assert listed()["gemma3-4b"]["default"]
    assert "m-Q8_0.gguf" in vischat("pull")
    assert "m-Q4_K_M.gguf" in vischat("pull", "-m", "gemma3-4b")

    files = resolve_pair()
    monkeypatch.setenv("VISCHAT_MODEL", str(files.decoder))
    assert (resolve_pair(), resolve_mmproj()) == (files, files.mmproj)

    monkeypatch.setenv("VISCHAT_MODEL", "gone.gguf")
    with pytest.raises(vc.ModelNotFoundError, match=r"^VISCHAT_MODEL is 'gone\.gguf'"):
        vc.load()


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("gemma3:4b", "gemma3-4b"), ("gemma-4-e2b", "gemma4-e2b"), ("qwen35-4b", "qwen3.5-4b")],
)
def test_a_near_miss_is_offered_the_alias(hub, typed, meant):
    with pytest.raises(vc.ModelNotFoundError, match=f"Did you mean {meant}"):
        resolve_pair(typed)
    assert hub.requests == []


def test_a_folder_wins_over_an_alias_of_its_name(hub, tmp_path, monkeypatch):
    decoder = decoder_stub(tmp_path / "gemma3-4b" / "m.gguf")
    monkeypatch.chdir(tmp_path)
    assert (resolve_decoder("gemma3-4b"), hub.requests) == (decoder, [])


@pytest.mark.parametrize("load", [vc.load, vc.load_model, vc.load_vision_embedder])
@pytest.mark.parametrize(
    ("architecture", "advice"),
    [("gemma3", "ggml-org/gemma-3-4b-it"), ("qwen25vl", "Qwen2.5-VL-3B"), ("mllama", "models")],
)
def test_an_ollama_blob_is_named_as_one(tmp_path, load, architecture, advice):
    keys = {f"{architecture}.embedding_length": 64, f"{architecture}.vision.block_count": 1}
    shapes = {"token_embd.weight": (4, 64), "v.blk.0.attn_q.weight": (8, 8)}
    blob = write_stub(tmp_path / "blobs" / f"sha256-{'a' * 64}", architecture, keys, shapes)
    with pytest.raises(vc.UnsupportedModelError, match=f"Ollama's layout.*{advice}"):
        load(blob)


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (b"tjgg\3\0\0\0", "older GGML"),
        (b"MZqFpD='", "llamafile"),
        (b'{"schemaVersion":2', "Ollama"),
    ],
)
def test_other_tools_files_are_not_called_damaged(tmp_path, start, cause):
    (tmp_path / "model").write_bytes(start)
    with pytest.raises(vc.ModelFileError, match=cause):
        vc.load(tmp_path / "model")
