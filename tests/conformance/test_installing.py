"""The suite installs alone from conformance/, and the root project includes all of it."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from vischat_conformance import Suite

ROOT = Path(__file__).parents[2]


def project(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text("utf-8"))["project"]


def test_the_root_project_includes_the_suite():
    root, suite = project(ROOT), project(ROOT / "conformance")
    assert suite["version"] == root["version"]
    assert set(suite["dependencies"]) <= set(root["dependencies"])
    assert suite["scripts"].items() <= root["scripts"].items()
    extras = suite["optional-dependencies"]
    assert set(root["optional-dependencies"]["backends"]) <= {
        *extras["transformers"],
        *extras["mlx-vlm"],
    }


@pytest.mark.slow
def test_the_suite_works_where_only_it_is_installed(tmp_path, monkeypatch):
    def run(*words):
        return subprocess.run(words, check=True, cwd=tmp_path, stdout=subprocess.PIPE, text=True)

    monkeypatch.delenv("PYTHONPATH", raising=False)
    run(sys.executable, "-m", "venv", "alone")
    pip, suite = (tmp_path / "alone" / "bin" / name for name in ("pip", "vischat-conformance"))
    run(pip, "install", "--no-compile", "-c", ROOT / "constraints.txt", ROOT / "conformance")
    installed = {line.partition("==")[0].lower() for line in run(pip, "freeze").stdout.split()}
    assert "gguf" in installed
    assert not installed & {"mlx", "numba", "fastapi", "torch"}
    run(suite, "export", "work", "gemma3/wide", "--format", "hf")
    assert (tmp_path / "work" / "checkpoints" / "gemma3" / "tokenizer.model").is_file()

    shutil.copy(ROOT / "conformance" / "examples" / "numpy_smolvlm.py", tmp_path)
    report = run(suite, "run", "smolvlm*", "--backend", "numpy_smolvlm:Backend").stdout
    cases = [case for case in Suite().select(["smolvlm*"]) if case.name != "lora"]
    assert f"{len(cases)} passed, 0 failed, 1 not run" in report  # It takes no adapters.
