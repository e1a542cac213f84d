"""Speed targets, as ratios from one run. Each case prints all of its figures."""

import json
import os
import sys
from dataclasses import replace

import pytest
from PIL import Image

from mlx_vischat.bench.benchmark import OURS, SAMPLE_PICTURE, Runtime, Workload, run_benchmark
from support.full_size import FULL_SIZE
from vischat_conformance.pairs import write_pair

pytestmark = pytest.mark.bench

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ROUNDS = int(os.environ.get("BENCH_ROUNDS", "3"))
VISCHAT = Runtime(OURS, "mlx_vischat")
LLAMA_CPP = Runtime("llama.cpp", "llama_cpp")
MLX_VLM = Runtime(
    "mlx-vlm", "mlx_vlm", os.environ.get("MLX_VLM_PYTHON", sys.executable), MODEL, runs_on_mlx=True
)
QUANTISED_TARGETS = {
    "load_seconds": 1,
    "first_token_seconds": 1.25,
    "decode_tokens_per_second": 0.9,
    "batch_tokens_per_second": 2.5,
    "peak_memory_gb": 1,
}


@pytest.fixture
def compare(benchmark):
    def run(workload, *engines):
        for engine in engines:
            if not engine.is_installed():
                pytest.skip(f"{engine.name} is not installed")
        report = benchmark.pedantic(run_benchmark, (workload, engines, ROUNDS), rounds=1)
        benchmark.extra_info.update(report)
        print(json.dumps(report, indent=1))
        assert not report["failed"]
        counts = [figures.get("prompt_tokens", 0) for figures in report["engines"].values()]
        assert max(counts) - min(counts) <= 3
        return report["engines"][OURS], report["ratios"]

    return run


@pytest.fixture
def full_size(tmp_path):
    """full_size(spec) writes a seeded pair. Its gigabytes are deleted after the test."""
    yield lambda spec: [str(path) for path in write_pair(spec, tmp_path)]
    for path in tmp_path.glob("*.gguf"):
        path.unlink()


@pytest.mark.parametrize("name", FULL_SIZE)
def test_two_billion_quantised_weights_beside_llama_cpp(compare, full_size, name):
    workload = Workload(*full_size(FULL_SIZE[name]), image_tokens=256)
    ratios = compare(workload, VISCHAT, LLAMA_CPP)[1]["llama.cpp"]
    assert {
        key: ratios[key] for key, least in QUANTISED_TARGETS.items() if ratios[key] < least
    } == {}


def test_a_picture_of_twice_the_rows(compare, full_size, tmp_path):
    picture = tmp_path / "picture.png"
    Image.open(SAMPLE_PICTURE).resize((608, 416)).save(picture)  # 247 rows
    files = full_size(FULL_SIZE["qwen3vl-2b"])
    workload = Workload(*files, picture=str(picture), new_tokens=4, sequences=0)
    _, ratios = compare(workload, VISCHAT, LLAMA_CPP)
    assert ratios["llama.cpp"]["first_token_seconds"] >= QUANTISED_TARGETS["first_token_seconds"]


def test_a_conversation_beside_llama_cpp(compare):
    ours, ratios = compare(Workload(MODEL, sequences=0), VISCHAT, LLAMA_CPP)
    assert ratios["llama.cpp"]["first_token_seconds"] >= 1.5
    assert ratios["llama.cpp"]["decode_tokens_per_second"] >= 0.8
    assert ours["first_token_seconds"] / ours["follow_up_seconds"] >= 30


def test_captioning_beside_llama_cpp(compare):
    _, ratios = compare(Workload(MODEL, image_tokens=128, pictures=24), VISCHAT, LLAMA_CPP)
    assert ratios["llama.cpp"]["pictures_per_minute"] >= 1.3


def test_the_mlx_kernels_beside_mlx_vlm(compare, monkeypatch):
    monkeypatch.setenv("VISCHAT_KERNELS", "mlx")
    workload = Workload(MODEL, image_tokens=192, new_tokens=32, sequences=0)
    _, ratios = compare(workload, replace(VISCHAT, runs_on_mlx=True), MLX_VLM)
    for measure in ("encode_seconds", "prefill_seconds", "decode_tokens_per_second"):
        assert ratios["mlx-vlm"][measure] >= 1


@pytest.mark.parametrize("types", ["F16", "Q4_K_M"])
def test_e_series_prefill_beside_llama_cpp(compare, full_size, tmp_path, types):
    """All of E2B's 35 layers, since the gain depends on how many of them share their keys."""
    spec = FULL_SIZE["gemma4-e2b"]
    decoder = spec.decoder
    if types == "F16":
        decoder = replace(decoder, types=(("per_layer_token*", "Q5_K"), ("*", "F16")))
    files = full_size(replace(spec, decoder=decoder, tower=replace(spec.tower, layers=1)))
    picture = tmp_path / "picture.png"
    Image.open(SAMPLE_PICTURE).resize((1344, 864)).save(picture)  # 504 rows
    workload = Workload(*files, picture=str(picture), new_tokens=4, sequences=0)
    _, ratios = compare(workload, VISCHAT, LLAMA_CPP)
    assert ratios["llama.cpp"]["prefill_seconds"] >= 1
