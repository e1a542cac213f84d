import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

from vischat_conformance.adapters.mlx_vischat import MlxVischat
from vischat_conformance.cli import app
from vischat_conformance.runner import AdapterSource
from vischat_conformance.suite import Suite


@pytest.fixture(scope="session")
def command():
    return lambda *words: CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


@pytest.fixture(scope="session")
def answered_export(command, tmp_path_factory):
    """An export of two cases, with this engine's results in it."""
    folder = tmp_path_factory.mktemp("answered")
    assert command("export", folder, "qwen3vl/wide", "qwen3vl/second-turn").exit_code == 0
    suite = Suite()
    source = AdapterSource(MlxVischat("host"), suite)
    for case in suite.select(["qwen3vl/wide", "qwen3vl/second-turn"]):
        for name, array in source(case, suite.golden(case)).arrays.items():
            if name != "golden_pixels_rows":  # optional, and the same as `rows` here
                np.save(folder / "results" / case.id / f"{name}.npy", array)
    source.close()
    return folder


@pytest.fixture
def export(answered_export, tmp_path):
    return shutil.copytree(answered_export, tmp_path / "export", ignore=lambda *_: ["pairs"])


@pytest.fixture
def wide(export):
    return export / "results" / "qwen3vl" / "wide"
