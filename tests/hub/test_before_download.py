"""What is chosen from a repository's listing, and what is refused from it and from headers."""

import shutil

import pytest
from gguf import GGMLQuantizationType as Type

from mlx_vischat.errors import (
    MemoryLimitError,
    ModelFileError,
    ModelNotFoundError,
    PairMismatchError,
    UnsupportedModelError,
)
from mlx_vischat.hub.resolve import resolve_decoder, resolve_pair
from mlx_vischat.kernels import select_kernels
from mlx_vischat.weights.gguf_file import GGUFFile
from mlx_vischat.weights.loader import weight_bytes
from support.engine import FAMILIES
from support.hub_server import serve_hub
from support.pair_stubs import decoder_stub, mmproj_stub, write_stub
from support.quant_blocks import seeded_rows, write_tensors
from support.tiny_checkpoint import write_checkpoint

# File names that these repositories have published. Each has more quants than are listed here.
LISTINGS = {
    "ggml-org/gemma-4-26B-A4B-it-GGUF": """
        gemma-4-26B-A4B-it-Q4_0.gguf gemma-4-26B-A4B-it-Q8_0.gguf mtp-gemma-4-26B-A4B-it-Q4_0.gguf
        dflash-gemma-4-26B-A4B-it-BF16.gguf dflash-gemma-4-26B-A4B-it-Q8_0.gguf
        mmproj-gemma-4-26B-A4B-it-BF16.gguf mmproj-gemma-4-26B-A4B-it-Q8_0.gguf""",
    "unsloth/gemma-4-26B-A4B-it-GGUF": """
        gemma-4-26B-A4B-it-UD-Q4_K_M.gguf gemma-4-26B-A4B-it-UD-Q4_K_XL.gguf
        gemma-4-26B-A4B-it-Q8_0.gguf MTP/gemma-4-26B-A4B-it-Q8_0-MTP.gguf
        mmproj-BF16.gguf mmproj-F16.gguf mmproj-F32.gguf""",
    "unsloth/gemma-4-12b-it-GGUF": """
        gemma-4-12b-it-Q4_K_M.gguf gemma-4-12b-it-Q8_0.gguf mtp-gemma-4-12b-it.gguf
        MTP/gemma-4-12b-it-Q8_0-MTP.gguf mmproj-BF16.gguf mmproj-F16.gguf""",
    "Qwen/Qwen3-VL-8B-Instruct-GGUF": """
        Qwen3VL-8B-Instruct-F16.gguf Qwen3VL-8B-Instruct-Q4_K_M.gguf Qwen3VL-8B-Instruct-Q8_0.gguf
        mmproj-Qwen3VL-8B-Instruct-F16.gguf mmproj-Qwen3VL-8B-Instruct-Q8_0.gguf""",
    "ggml-org/gemma-3-4b-it-GGUF": """
        gemma-3-4b-it-Q4_K_M.gguf gemma-3-4b-it-Q8_0.gguf mmproj-model-f16.gguf""",
    # Made up, from the other ways in which drafts and whole models with an MTP layer are named.
    "org/drafts": """
        m-MXFP4.gguf m-IQ3_S-mtp.gguf m-DFlash2-IQ4_XS.gguf eagle3-m-Q8_0.gguf dspark-m-Q4_0.gguf
        mmproj-m-F16.gguf""",
    "org/m-MTP": "m-MTP-Q4_K_M.gguf m-MTP-Q8_0.gguf mmproj-m-MTP-F16.gguf",
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serve_hub(monkeypatch, tmp_path) as server:
        yield server


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "published").mkdir()
    return tmp_path / "published"


@pytest.mark.parametrize(
    ("repo", "name", "decoder", "mmproj"),
    [
        (0, "{}", "gemma-4-26B-A4B-it-Q4_0", "mmproj-gemma-4-26B-A4B-it-BF16"),
        (0, "{}:Q8_0", "gemma-4-26B-A4B-it-Q8_0", "mmproj-gemma-4-26B-A4B-it-BF16"),
        (1, "gemma4-26b-a4b", "gemma-4-26B-A4B-it-UD-Q4_K_M", "mmproj-F16"),
        (1, "{}:Q8_0", "gemma-4-26B-A4B-it-Q8_0", "mmproj-F16"),
        (2, "Gemma4-12B:q8_0", "gemma-4-12b-it-Q8_0", "mmproj-F16"),
        (3, "qwen3-vl-8b", "Qwen3VL-8B-Instruct-Q4_K_M", "mmproj-Qwen3VL-8B-Instruct-F16"),
        (4, "gemma3-4b", "gemma-3-4b-it-Q4_K_M", "mmproj-model-f16"),
        (5, "{}", "m-MXFP4", "mmproj-m-F16"),
        (5, "{}:IQ3_S", "m-IQ3_S-mtp", "mmproj-m-F16"),
        (6, "{}:Q8_0", "m-MTP-Q8_0", "mmproj-m-MTP-F16"),
    ],
)
def test_the_pair_is_chosen_and_drafts_are_not(hub, folder, repo, name, decoder, mmproj):
    repo = list(LISTINGS)[repo]
    for file in LISTINGS[repo].split():
        (mmproj_stub if "mmproj" in file else decoder_stub)(folder / file)
    hub.publish(repo, folder)
    resolve_pair(name.format(repo))
    assert hub.downloads == [f"{decoder}.gguf", f"{mmproj}.gguf"]


def test_a_draft_is_not_offered_as_a_quant_here_or_in_a_folder(hub, folder):
    for file in ("m-Q4_0.gguf", "eagle3-m-Q8_0.gguf", "m-DFlash-Q4_0.gguf"):
        decoder_stub(folder / file)
    hub.publish("org/m", folder)
    for place in ("org/m", folder):
        assert resolve_decoder(place).name == "m-Q4_0.gguf"
        with pytest.raises(ModelNotFoundError, match=r"one of: Q4_0\.$"):
            resolve_decoder(f"{place}:Q8_0")


@pytest.mark.parametrize(
    ("architecture", "projector", "width", "error", "message"),
    [
        ("phi3", "cogvlm", 64, UnsupportedModelError, r"^org/m/m\.gguf has the arch.*'phi3'"),
        ("llama", "cogvlm", 64, UnsupportedModelError, r"mmproj\.gguf has the projector 'cogvlm"),
        ("gemma3", "gemma3", 32, PairMismatchError, "rows 32 wide"),
    ],
)
def test_what_could_not_run_is_refused(hub, folder, architecture, projector, width, error, message):
    decoder_stub(folder / "m.gguf", architecture)
    mmproj_stub(folder / "mmproj.gguf", projector, width)
    hub.publish("org/m", folder)
    with pytest.raises(error, match=message):
        resolve_pair("org/m")
    assert hub.downloads == []


def test_a_long_header_is_read_without_the_weights_behind_it(hub, folder):
    keys = {"tokenizer.ggml.tokens": [f"token {index}" for index in range(30_000)]}
    path = write_stub(folder / "m.gguf", "phi3", keys, {"token_embd.weight": (30_000, 64)})
    hub.publish("org/m", folder)
    with pytest.raises(UnsupportedModelError, match="'phi3'"):
        resolve_pair("org/m")
    assert hub.downloads == []
    assert sum(size for _, size in hub.ranges) < path.stat().st_size / 5


@pytest.mark.parametrize("kernels", ["mlx", "host"])
def test_the_limit_is_the_one_that_loading_applies(hub, folder, pair_files, monkeypatch, kernels):
    chosen, paths = select_kernels(kernels, "half"), pair_files("gemma3")
    for path in paths:
        shutil.copy(path, folder)
    hub.publish("org/m", folder)
    needed = sum(weight_bytes(GGUFFile(path), chosen) for path in paths)

    monkeypatch.setenv("VISCHAT_MEMORY_GB", str((needed - 2) / 1e9))
    with pytest.raises(MemoryLimitError, match=f"org/m/.*on the {kernels} kernels.*vischat models"):
        resolve_pair("org/m", kernels=chosen)
    assert hub.downloads == []

    monkeypatch.setenv("VISCHAT_MEMORY_GB", str((needed + 2) / 1e9))
    with pytest.warns(RuntimeWarning, match="barely fits"):
        assert resolve_pair("org/m", kernels=chosen).mmproj.name == paths[1].name


def test_every_shard_counts(hub, folder, monkeypatch):
    shapes = {"token_embd.weight": (500, 100), "output.weight": (500, 100)}
    write_stub(folder / "m.gguf", "llama", {}, shapes, split=1)
    hub.publish("org/m", folder)
    monkeypatch.setenv("VISCHAT_MEMORY_GB", "0.0003")
    with pytest.raises(MemoryLimitError, match=r"need 0\.0004 GB"):
        resolve_pair("org/m", kernels=select_kernels("mlx", "float32"))
    assert hub.downloads == []


@pytest.mark.parametrize("weights", ["m.gguf", "model.safetensors"])
def test_the_listing_alone_refuses_a_model_far_too_large(hub, folder, monkeypatch, weights):
    decoder_stub(folder / weights) if weights == "m.gguf" else write_checkpoint(folder)
    hub.publish("org/m", folder)
    hub.listed_sizes[weights] = 60 * 10**9
    monkeypatch.setenv("VISCHAT_MEMORY_GB", "11")
    with pytest.raises(MemoryLimitError, match=r"download is 60 GB.*offers 11 GB"):
        resolve_pair("org/m")
    assert weights not in hub.downloads and hub.ranges == []


@pytest.mark.parametrize("kind", [Type.IQ1_S, Type.Q2_K, Type.Q4_K], ids=lambda kind: kind.name)
def test_only_a_type_that_grows_is_warned_of(hub, folder, recwarn, kind):
    write_tensors(folder / "m.gguf", {"token_embd.weight": (kind, seeded_rows(kind, 8))})
    hub.publish("org/m", folder)
    resolve_pair("org/m", kernels=select_kernels("mlx", "float32"))
    warned = [str(one.message) for one in recwarn if "will grow" in str(one.message)]
    assert len(warned) == (kind == Type.IQ1_S)
    assert all("round its IQ1_S tensors to 8 bits" in text for text in warned)


def test_a_mirror_that_refuses_ranges_still_serves(hub, folder):
    decoder_stub(folder / "m.gguf")
    hub.publish("org/m", folder)
    hub.refuses_ranges = True
    assert resolve_pair("org/m").decoder.name == "m.gguf"


@pytest.mark.parametrize("name", [*FAMILIES, "qwen3vlmoe-q4_k"])
def test_every_family_gets_past_the_check(hub, folder, pair_files, name):
    for path in pair_files(name):
        shutil.copy(path, folder)
    hub.publish("org/m", folder)
    resolve_pair("org/m")
    assert len(hub.downloads) == 2 and hub.ranges


def test_damage_is_reported_of_the_downloaded_file(hub, folder):
    path = decoder_stub(folder / "m.gguf")
    path.write_bytes(path.read_bytes()[:60])
    hub.publish("org/m", folder)
    with pytest.raises(ModelFileError, match=r"snapshots.*cut off"):
        resolve_pair("org/m")
