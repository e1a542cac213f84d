"""The examples for datasets and Ray in docs/caption.md. `make test-ray` runs this file."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest

import mlx_vischat as vc
from support.captioning import make_pictures

NAMES = sorted(f"{number}.png" for number in range(64))


def run_example(library):
    page = (Path(__file__).parents[2] / "docs/caption.md").read_text()
    (code,) = re.findall(f"```python\n(import {library}\n.*?)```", page, re.DOTALL)
    exec(code, names := {})
    return names


@pytest.fixture
def expected(tmp_path, monkeypatch, pair_files):
    """Each picture's caption and whether it failed, from one process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VISCHAT_MODEL", str(pair_files("qwen3vl")[0]))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    paths = make_pictures(tmp_path / "photos", *NAMES)
    batch = vc.Captioner(wording=vc.Wording("alt"))({"image": paths})
    assert len(set(batch["text"])) > 1
    return dict(zip(NAMES, batch["text"], strict=True))


def test_datasets_gives_each_picture_its_caption(expected, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    photos = run_example("datasets")["photos"]
    assert list(photos["text"]) == list(expected.values())


@pytest.fixture
def loopback_only(tmp_path, monkeypatch):
    """Switch off all that Ray does beyond this computer."""
    assert "ray" not in sys.modules  # It reads these as it is imported.
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # no probe for the node's address
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_DATA_USAGE_CLUSTER_METRICS_DISABLED", "1")  # no query to Prometheus
    # Without this file it asks cloud metadata addresses where it runs, even with statistics off.
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")


@pytest.mark.usefixtures("loopback_only")
def test_ray_ends_with_one_row_a_picture_though_a_worker_is_killed(expected, tmp_path, monkeypatch):
    import ray

    class KilledOnce(vc.Captioner):
        def __call__(self, batch):
            (tmp_path / f"worker-{os.getpid()}").touch()
            result = super().__call__(batch)
            try:
                (tmp_path / "killed").mkdir()
            except FileExistsError:
                return result
            os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr(vc, "Captioner", KilledOnce)
    ray.init(
        address="local",
        num_cpus=4,
        resources={"TPU": 0},  # It would ask a metadata address about one that it found.
        include_dashboard=False,
        object_store_memory=200 << 20,
    )
    try:
        run_example("ray")
    finally:
        ray.shutdown()
    lines = [line for path in Path("captions").iterdir() for line in path.read_text().splitlines()]
    rows = [(Path(row["path"]).name, row["text"]) for row in map(json.loads, lines)]
    assert sorted(rows) == list(expected.items())
    assert (tmp_path / "killed").exists()
    assert len(list(tmp_path.glob("worker-*"))) >= 2
