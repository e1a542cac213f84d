"""`make` on Macs that can't run MLX, and the workflow's probe of the GPU."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("machine", "translated", "python", "macos", "message"),
    [
        ("x86_64", 1, "x86_64", "15.1", "This shell runs under Rosetta"),
        ("x86_64", "", "x86_64", "14.0", "needs an Apple silicon Mac"),
        ("arm64", 0, "x86_64", "15.1", "python runs under Rosetta"),
        ("arm64", 0, "arm64", "13.6.1", "macOS 14 or newer"),
        ("arm64", 0, "arm64", "14.0", None),
        ("arm64", 0, "arm64", "26.1", None),
    ],
)
def test_make_stops_with_one_line(tmp_path, machine, translated, python, macos, message):
    programs = {
        "uname": f'[ "$1" = -s ] && echo Darwin || echo {machine}',
        "sysctl": f"echo {translated}",
        "sw_vers": f"echo {macos}",
        "python": f"echo Darwin {python}",
    }
    for name, script in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    done = subprocess.run(
        ["make", "-f", ROOT / "Makefile", "PYTHON=python", ".venv/bin/python"],
        cwd=tmp_path,
        env={"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    assert (done.returncode == 0) == (message is None)
    assert message in done.stderr.splitlines()[0] if message else not done.stderr


def test_the_probe_computes_finite_values():
    compute = runpy.run_path(str(ROOT / ".github" / "probe_gpu.py"))["compute"]
    values = compute(mx.cpu)
    assert mx.isfinite(values).all() and mx.abs(values).max() == 1


def test_vischat_gpu_0_moves_mlx_to_the_cpu():
    code = (
        "import mlx.core as mx; asked = []; mx.set_default_device = asked.append\n"
        "import mlx_vischat.kernels; assert asked == [mx.cpu]"
    )
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"VISCHAT_GPU": "0"}, check=True)
