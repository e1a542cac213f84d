import errno
import os
import shutil
import subprocess
import sys

import pytest
from filelock import FileLock
from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

from mlx_vischat.errors import InvalidInputError, ModelNotFoundError, UnsupportedModelError
from mlx_vischat.hub import repository as hub_module
from mlx_vischat.hub.resolve import (
    DEFAULT_MODEL,
    remove_model,
    resolve_decoder,
    resolve_mmproj,
    resolve_pair,
)
from support.hub_server import serve_hub
from support.pair_stubs import decoder_stub, mmproj_stub
from support.tiny_checkpoint import edit_json, write_checkpoint

REPO = "org/model-GGUF"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    folder = tmp_path / "published"
    for seed, quant in enumerate(["Q2_K", "Q4_K_M", "Q8_0", "F16"]):
        decoder_stub(folder / f"m-{quant}.gguf", seed=seed)
    decoder_stub(folder / "BF16" / "m-BF16.gguf", split=1)
    for kind in ("BF16", "F16", "F32", "Q8_0"):
        mmproj_stub(folder / f"mmproj-{kind}.gguf", kind=kind)
    for name in ("README.md", "imatrix.gguf", "mtp-m-Q8_0.gguf"):
        (folder / name).write_text(name)
    # A busy machine must not look like a silent hub.
    monkeypatch.setattr(hub_module, "_PATIENCE_IF_CACHED", 60)
    with serve_hub(monkeypatch, tmp_path) as server:
        server.publish(REPO, folder)
        yield server


@pytest.fixture(params=["offline mode", "refused", "silent", "failing"])
def disconnect(request, hub, monkeypatch):
    def silence():
        monkeypatch.setattr(hub_module, "_PATIENCE_IF_CACHED", 0.05)
        monkeypatch.setattr(hub_module, "_PATIENCE", 0.05)
        hub.awake.clear()

    return {
        "offline mode": lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True),
        "refused": hub.stop,
        "silent": silence,
        "failing": lambda: setattr(hub, "status", 503),
    }[request.param]


@pytest.mark.parametrize(
    ("name", "decoder"),
    [
        (REPO, ["m-Q4_K_M.gguf"]),
        (f"{REPO}:q8_0", ["m-Q8_0.gguf"]),
        (f"{REPO}:F16", ["m-F16.gguf"]),
        (f"{REPO}:m-Q2_K.gguf", ["m-Q2_K.gguf"]),
        (f"hf.co/{REPO}:bf16", [f"BF16/m-BF16-0000{index}-of-00002.gguf" for index in (1, 2)]),
    ],
)
def test_only_the_pair_is_downloaded_and_only_once(hub, name, decoder):
    files = resolve_pair(name)
    assert resolve_pair(name) == resolve_pair(files.decoder) == files
    assert hub.downloads == [*decoder, "mmproj-F16.gguf"]
    assert str(files.decoder) == try_to_load_from_cache(REPO, decoder[0])


def test_one_half_needs_only_its_own_file(hub, tmp_path):
    assert resolve_mmproj(f"{REPO}:Q8_0").name == "mmproj-Q8_0.gguf"
    assert resolve_mmproj(f"{REPO}:Q4_K_M").name == "mmproj-F16.gguf"
    assert resolve_decoder(f"{REPO}:Q2_K").name == "m-Q2_K.gguf"
    own = mmproj_stub(tmp_path / "own.gguf")
    assert resolve_pair(f"{REPO}:Q4_K_M", own).mmproj == own
    assert hub.downloads == ["mmproj-Q8_0.gguf", "mmproj-F16.gguf", "m-Q2_K.gguf", "m-Q4_K_M.gguf"]


def test_an_mmproj_under_any_name_is_found_by_its_header(hub, tmp_path):
    decoder_stub(tmp_path / "odd" / "text-f16.gguf")
    decoder_stub(tmp_path / "odd" / "text-f32.gguf", seed=1)
    mmproj_stub(tmp_path / "odd" / "eyes-f16.gguf")
    hub.publish("org/odd", tmp_path / "odd")
    assert resolve_pair("org/odd").mmproj.name == "eyes-f16.gguf"
    assert hub.downloads == ["text-f16.gguf", "eyes-f16.gguf"]
    hub.requests.clear()
    resolve_pair("org/odd")
    assert hub.requests == []


def test_two_models_in_one_repository(hub, tmp_path):
    for name, width in (("big", 128), ("small", 64)):
        decoder_stub(tmp_path / "two" / f"{name}-Q4_K_M.gguf", width=width)
        mmproj_stub(tmp_path / "two" / f"mmproj-{name}-F16.gguf", width=width)
    hub.publish("org/two", tmp_path / "two")
    with pytest.raises(ModelNotFoundError, match=r"org/two:big-Q4_K_M\.gguf\n.*small-Q4_K_M"):
        resolve_pair("org/two")
    assert hub.downloads == []
    assert resolve_pair("org/two:small-Q4_K_M.gguf").mmproj.name == "mmproj-small-F16.gguf"


def test_what_is_cached_works_without_the_hub(hub, tmp_path, disconnect):
    decoder_stub(tmp_path / "text" / "m.gguf")
    hub.publish("org/text", tmp_path / "text")
    hub.publish("org/tiny", write_checkpoint(tmp_path / "tiny", shards=2))
    cached = {name: resolve_pair(name) for name in (f"{REPO}:BF16", "org/text", "org/tiny")}
    disconnect()
    assert {name: resolve_pair(name) for name in cached} == cached
    assert cached["org/text"].mmproj is None
    assert resolve_pair(REPO) == cached[f"{REPO}:BF16"]
    with pytest.raises(ModelNotFoundError, match=r"\nThe cached copy.*no 'Q8_0'.*BF16"):
        resolve_pair(f"{REPO}:Q8_0")
    with pytest.raises(ModelNotFoundError, match=r"does not exist as a file.*org/other"):
        resolve_pair("org/other")


def test_half_a_download_is_not_taken_for_a_model(hub):
    decoder = resolve_decoder(f"{REPO}:BF16")
    hub.stop()
    with pytest.raises(ModelNotFoundError, match="mmproj was not downloaded"):
        resolve_pair(REPO)
    decoder.unlink()
    with pytest.raises(ModelNotFoundError, match="no whole decoder"):
        resolve_decoder(REPO)


@pytest.fixture(params=["uploaded again", "deleted"])
def push(request, hub, tmp_path):
    """A publisher's change to the default quant."""

    def publish():
        path = tmp_path / "published" / "m-Q4_K_M.gguf"
        path.unlink() if request.param == "deleted" else decoder_stub(path, seed=9)
        hub.publish(REPO, path.parent)
        hub.requests.clear()
        hub.downloads.clear()

    return publish


def test_only_a_pull_changes_a_cached_pair(hub, push):
    old = resolve_pair(REPO)
    push()
    assert resolve_pair(REPO) == resolve_pair(f"{REPO}:Q4_K_M") == old
    assert (resolve_mmproj(REPO), hub.requests) == (old.mmproj, [])
    other = resolve_pair(f"{REPO}:Q2_K")
    assert (resolve_pair(REPO), resolve_pair(f"{REPO}:Q2_K", update=True)) == (old, other)
    assert resolve_pair(REPO) == old
    new = resolve_pair(REPO, update=True)
    assert new.decoder.read_bytes() == hub.repos[REPO][new.decoder.name] != old.decoder.read_bytes()
    assert (resolve_pair(REPO), resolve_mmproj(REPO)) == (new, new.mmproj)


def test_another_tools_download_changes_no_cached_pair(hub, push):
    old = resolve_pair(REPO)
    push()
    for name in hub.repos[REPO]:
        hf_hub_download(REPO, name)
    assert resolve_pair(REPO) == old


def test_a_checkpoint_that_another_tool_cached_hides_no_gguf_beside_it(hub, tmp_path):
    folder = write_checkpoint(tmp_path / "checkpoint")
    edit_json(folder / "config.json", lambda config: config.update(model_type="gemma3"))
    for path in folder.iterdir():
        hub.repos[REPO][path.name] = path.read_bytes()
    for path in folder.iterdir():
        hf_hub_download(REPO, path.name)
    assert resolve_pair(REPO).decoder.name == "m-Q4_K_M.gguf"


def test_a_decoder_that_is_cached_alone_gets_the_mmproj_of_its_revision(hub, push):
    decoder = hf_hub_download(REPO, "m-Q4_K_M.gguf")
    push()
    assert (str(resolve_pair(REPO).decoder), hub.downloads) == (decoder, ["mmproj-F16.gguf"])


def test_a_revision_is_pinned_and_leaves_the_plain_name_alone(hub, push):
    pinned, content = f"{REPO}@{hub.revision(REPO)[:8]}", hub.repos[REPO]["m-Q4_K_M.gguf"]
    push()
    latest = resolve_pair(REPO)
    assert resolve_pair(pinned).decoder.read_bytes() == content
    assert resolve_pair(pinned, update=True).decoder.read_bytes() == content
    with pytest.raises(ModelNotFoundError, match="no such revision"):
        resolve_pair(f"{REPO}@nowhere")
    hub.requests.clear()
    assert resolve_pair(f"{pinned}:Q4_K_M").decoder.read_bytes() == content
    assert (resolve_pair(REPO), hub.requests) == (latest, [])


def test_a_pull_that_fails_says_so_and_keeps_the_pair(hub, disconnect):
    old = resolve_pair(REPO)
    disconnect()
    with pytest.warns(UserWarning, match="was not updated"):
        assert resolve_pair(REPO, update=True) == old


def test_space_is_checked_before_any_download(hub, monkeypatch):
    largest = max(len(hub.repos[REPO][name]) for name in ("m-Q4_K_M.gguf", "mmproj-F16.gguf"))
    usage = shutil.disk_usage(".")._replace(free=largest + 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(ModelNotFoundError, match=r"needs .* of disk space .* is free"):
        resolve_pair(REPO)
    assert hub.downloads == []


def test_what_a_killed_download_left_is_cleared_but_not_a_running_one(hub):
    blobs = resolve_pair(REPO).decoder.resolve().parent
    killed, running = blobs / "aaa.1234abcd.incomplete", blobs / "bbb.1234abcd.incomplete"
    foreign = blobs.parents[1] / "models--org--foreign" / "blobs" / killed.name
    for path in (killed, running, foreign):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("half")
    hub.repos["org/other"] = hub.repos[REPO]
    with FileLock(blobs.parents[1] / ".locks" / blobs.parent.name / "bbb.lock"):
        resolve_pair("org/other")
    assert [path.exists() for path in (killed, running, foreign)] == [False, True, True]


def test_a_quant_or_a_whole_model_is_removed_with_its_import(hub, tmp_path):
    hub.repos["org/copy"] = hub.repos[REPO]
    hub.publish("org/tiny", write_checkpoint(tmp_path / "tiny"))
    names = REPO, f"{REPO}:BF16", "org/copy", "org/tiny"
    kept, split, copy, imported = map(resolve_pair, names)
    blobs = kept.decoder.resolve().parent
    remove_model(f"{REPO}:BF16")
    assert set(blobs.iterdir()) == {kept.decoder.resolve(), kept.mmproj.resolve()}
    assert not split.decoder.exists()
    for name in (REPO, "org/tiny"):
        remove_model(name)
    assert [one.exists() for one in (blobs, imported.decoder, copy.decoder)] == [False, False, True]
    with pytest.raises(ModelNotFoundError, match="is not in the cache"):
        remove_model(REPO)
    with pytest.raises(InvalidInputError, match="only downloads are removed"):
        remove_model(str(tmp_path / "tiny"))


def test_the_default_model_is_imported_from_only_the_files_it_needs(hub, tmp_path, capsys):
    folder = write_checkpoint(tmp_path / "tiny", shards=2)
    needed = sorted(path.name for path in folder.iterdir())
    (folder / "onnx").mkdir()
    for name in ("onnx/decoder.onnx", "onnx/config.json", "vocab.json", "other.safetensors"):
        (folder / name).write_text(name)
    hub.publish(DEFAULT_MODEL, folder)
    files = resolve_pair()
    assert sorted(hub.downloads) == needed
    assert files.decoder.name == "SmolVLM2-500M-Video-Instruct-F16.gguf"
    (folder / "README.md").write_text("A new revision of the same weights")
    hub.publish(DEFAULT_MODEL, folder)
    assert resolve_pair(f"{DEFAULT_MODEL}:f16", update=True) == files
    assert capsys.readouterr().err.count("Importing") == 1
    with pytest.raises(ModelNotFoundError, match=r"no 'Q4_K_M'.*F16"):
        resolve_pair(f"{DEFAULT_MODEL}:Q4_K_M")


def test_another_kind_of_checkpoint_is_refused_before_its_weights_download(hub, tmp_path):
    folder = write_checkpoint(tmp_path / "other")
    edit_json(folder / "config.json", lambda config: config.update(model_type="gemma3"))
    hub.publish("org/other", folder)
    with pytest.raises(UnsupportedModelError, match=r"other.*'gemma3'.*-GGUF"):
        resolve_pair("org/other")
    assert hub.downloads == ["config.json"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (f"{REPO}:Q5_K_M", r"no 'Q5_K_M'.*: BF16, F16, Q2_K, Q4_K_M, Q8_0\.$"),
        ("org/gated", r"^org/gated is gated.*HF_TOKEN"),
        ("org/missing", r"does not exist as a file or folder.*no repository org/missing"),
        ("org/bare", "no GGUF file and no safetensors"),
    ],
)
def test_clear_errors(hub, name, message):
    hub.repos |= {"org/gated": hub.repos[REPO], "org/bare": {"README.md": b"Soon"}}
    hub.gated.add("org/gated")
    with pytest.raises(ModelNotFoundError, match=message):
        resolve_pair(name)
    assert hub.downloads == []


def test_a_full_disk_is_not_blamed_on_the_connection(hub, monkeypatch):
    def fail(*arguments, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(hub_module, "hf_hub_download", fail)
    with pytest.raises(ModelNotFoundError, match=r"No space left.*HF_HOME"):
        resolve_pair(REPO)


@pytest.mark.parametrize(
    "name",
    [
        "m.gguf",
        "models/m.GGUF",
        "./a/b",
        "../b",
        "~/none/b",
        "~nobody-/b",
        "/a/b",
        "a/b/c",
        "x" * 300,
    ],
    ids=lambda name: name[:20],
)
def test_a_mistyped_path_never_reaches_the_hub(hub, name):
    for resolve in (resolve_pair, resolve_mmproj):
        with pytest.raises(ModelNotFoundError, match=r"does not exist\. Check the path"):
            resolve(name)
    assert hub.requests == []


def test_a_local_folder_wins_over_a_repository_of_that_name(hub, tmp_path, monkeypatch):
    decoder = decoder_stub(tmp_path / REPO / "m.gguf")
    monkeypatch.chdir(tmp_path)
    assert (resolve_decoder(REPO), hub.requests) == (decoder, [])


def test_a_terminal_shows_a_progress_bar_on_standard_error(hub, monkeypatch):
    monkeypatch.delenv("HF_HUB_DISABLE_PROGRESS_BARS", raising=False)
    code = (
        "import sys; from mlx_vischat.hub.resolve import resolve_pair\n"
        f"sys.stderr.isatty = lambda: True; resolve_pair({REPO!r})"
    )
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert result.stdout == ""
    assert "m-Q4_K_M.gguf" in result.stderr and "100%" in result.stderr
