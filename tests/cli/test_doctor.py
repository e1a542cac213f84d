import os
import shutil

import mlx.core as mx
import numpy as np
import pytest
from typer.testing import CliRunner

from mlx_vischat.cli.app import app
from mlx_vischat.kernels import HostKernels, Kernels
from mlx_vischat.kernels.metal import probes
from mlx_vischat.weights.gguf_file import GGUFFile
from mlx_vischat.weights.loader import Weights
from support.doctor import keep_to, run_doctor, statuses
from support.engine import KERNELS
from support.hub_server import serve_hub


@pytest.mark.slow
@pytest.mark.parametrize("kernels", KERNELS)
def test_it_passes_on_both_kernel_sets_and_asks_no_hub(monkeypatch, tmp_path, kernels):
    monkeypatch.setenv("VISCHAT_KERNELS", kernels)
    with serve_hub(monkeypatch, tmp_path) as hub:
        report = run_doctor()
    assert (report["ok"], report["switch"], hub.requests) == (True, None, [])
    assert report["machine"]["kernels"].startswith(kernels)


def test_the_text_gives_the_machine_the_checks_and_a_verdict(monkeypatch):
    keep_to(monkeypatch, "smolvlm/wide")
    monkeypatch.setenv("VISCHAT_MEMORY_GB", "5")
    lines = CliRunner().invoke(app, ["doctor"]).stdout.splitlines()
    assert "memory    5 GB for models" in lines
    assert any(line.startswith("versions") and f"mlx {mx.__version__}" in line for line in lines)
    assert any(line.startswith("passed    conformance: ") for line in lines)
    assert lines[-1].startswith("PASSED")


@pytest.mark.parametrize(
    ("kernels", "is_faulty", "switch"),
    [
        ("mlx", lambda kernels: kernels.dtype == mx.float16, "--dtype float32"),
        ("mlx", lambda kernels: kernels.name == "mlx", "VISCHAT_KERNELS=host"),
        ("host", lambda kernels: kernels.name == "host", "VISCHAT_KERNELS=mlx"),
        ("host", lambda kernels: isinstance(kernels, HostKernels), "VISCHAT_HOST_LOOPS=numpy"),
        ("host", lambda kernels: True, None),
    ],
)
def test_a_planted_fault_fails_with_the_switch_that_avoids_it(
    monkeypatch, kernels, is_faulty, switch
):
    keep_to(monkeypatch, "smolvlm/wide")
    monkeypatch.setenv("VISCHAT_KERNELS", kernels)
    constant = Weights.constant
    monkeypatch.setattr(
        Weights,
        "constant",
        lambda self, values, *rest: constant(self, values * (1 + is_faulty(self.kernels)), *rest),
    )
    environment = dict(os.environ)

    report = run_doctor("--dtype", "half")

    assert (statuses(report)["conformance"], report["switch"]) == ("failed", switch)
    assert (switch or "No switch") in report["verdict"]
    assert os.environ == environment


def test_a_slight_fault_in_shared_code_is_not_hidden_by_a_coarser_switch(monkeypatch):
    keep_to(monkeypatch, "smolvlm/wide")
    monkeypatch.setenv("VISCHAT_KERNELS", "mlx")
    constant = Weights.constant
    monkeypatch.setattr(
        Weights, "constant", lambda self, values, *rest: constant(self, values * 1.004, *rest)
    )
    report = run_doctor("--dtype", "float32")
    assert (report["ok"], report["switch"]) == (False, None)


def details(report):
    return {check["name"]: check["detail"] for check in report["checks"]}


def scaled_copy(files, folder, tensor, factor):
    """The pair's folder, with one float32 tensor multiplied."""
    for path in (shutil.copy(source, folder) for source in files):
        if found := GGUFFile(path).tensors.get(tensor):
            np.memmap(path, np.float32, "r+", found._start, found.size)[:] *= factor
    return str(folder)


@pytest.mark.parametrize("name", ["smolvlm", pytest.param("gemma4e", marks=pytest.mark.slow)])
def test_a_model_is_checked_with_a_picture_and_with_text(pair_files, monkeypatch, name):
    monkeypatch.setenv("VISCHAT_KERNELS", "mlx")
    options = ["--dtype", "half", "--max-image-tokens", "16"]
    report = run_doctor("-m", str(pair_files(name)[0]), *options)
    assert report["ok"]
    for prompt in ("text prompt", "picture prompt"):
        assert "top-1 agreement" in details(report)[prompt]
        assert 0 < float(details(report)[prompt].split()[1].rstrip(",")) < 1e-2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tensor", "factor", "fault"),
    [
        ("blk.2.ffn_norm.weight", 3e3, "decoder layer 2 overflows"),
        ("v.blk.1.ln1.weight", 1e6, "tower layer 1 overflows"),
        ("blk.1.attn_norm.weight", np.nan, "decoder layer 1 is not finite even in float32"),
    ],
)
def test_the_layer_of_an_overflow_is_named(
    pair_files, tmp_path, monkeypatch, tensor, factor, fault
):
    monkeypatch.setenv("VISCHAT_KERNELS", "mlx")
    folder = scaled_copy(pair_files("qwen3vl"), tmp_path, tensor, factor)
    report = run_doctor("-m", folder, "--dtype", "half", "--max-image-tokens", "16")
    assert statuses(report)["picture prompt"] == "failed"
    assert fault in details(report)["picture prompt"]
    assert (report["switch"] is None) == np.isnan(factor)


@pytest.mark.slow
def test_a_fault_that_only_decoding_meets_is_found(pair_files, monkeypatch):
    monkeypatch.setenv("VISCHAT_KERNELS", "mlx")
    attend = Kernels._attend_cache
    monkeypatch.setattr(
        Kernels, "_attend_cache", lambda k, q, *rest: attend(k, q if q.shape[2] > 1 else -q, *rest)
    )
    report = run_doctor("-m", str(pair_files("qwen3vl")[0]), "--max-image-tokens", "16")
    assert "decoder layer 0 departs" in details(report)["text prompt"]
    assert report["switch"] == "VISCHAT_KERNELS=host"


@pytest.mark.slow
def test_stock_operations_pass_in_half_precision_and_a_faulty_one_is_named(monkeypatch):
    attend = mx.fast.scaled_dot_product_attention

    def ignoring_windows(q, *arrays, window_size, **options):
        window = window_size if q.dtype == mx.float32 or q.shape[-1] != 256 else -1
        return attend(q, *arrays, window_size=window, **options)

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", ignoring_windows)
    (fault,) = probes.stock_faults(mx.float16)
    assert fault.startswith("windowed attention, head size 256")


@pytest.mark.real
def test_the_default_model_passes():
    assert run_doctor("-m", "smolvlm2-500m", "--max-image-tokens", "64")["ok"]


@pytest.mark.real
@pytest.mark.skipif("GEMMA3_GGUF" not in os.environ, reason="GEMMA3_GGUF names no Gemma 3 file")
def test_real_gemma_weights_pass_in_half_precision(monkeypatch):
    monkeypatch.setenv("VISCHAT_KERNELS", "mlx")
    assert run_doctor("-m", os.environ["GEMMA3_GGUF"], "--dtype", "half")["ok"]
