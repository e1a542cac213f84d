import os

import mlx.core as mx
import pytest
from typer.testing import CliRunner

from mlx_vischat.cli.app import app
from mlx_vischat.kernels import HostKernels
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
