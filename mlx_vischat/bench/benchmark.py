"""Run the engines in turn, and reduce their rounds to medians and ratios."""

from __future__ import annotations

import ctypes.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_vischat.bench.job import Workload, prepare_job
from mlx_vischat.errors import VischatError

OURS = "mlx-vischat"
MEASURES = {
    "load_seconds": "load, s",
    "encode_seconds": "encode, s",
    "prefill_seconds": "prefill, s",
    "first_token_seconds": "first token, s",
    "decode_tokens_per_second": "decode, tokens/s",
    "batch_tokens_per_second": "sequences together, tokens/s",
    "follow_up_seconds": "follow-up's first token, s",
    "pictures_per_minute": "pictures a minute",
    "peak_memory_gb": "peak memory, GB",
}
_MORE_IS_BETTER = ("decode_tokens_per_second", "batch_tokens_per_second", "pictures_per_minute")
_MAX_RSS_UNIT = 1 if sys.platform == "darwin" else 1024
# On Linux a process's peak memory starts at its parent's, so each engine gets a small parent.
_THROUGH_A_SHELL = ("/bin/sh", "-c", '"$@"; exit', "sh")


@dataclass(frozen=True)
class Engine:
    """A runtime to time. `module` is its package, and names its script in `engines/`."""

    name: str
    module: str
    python: str = sys.executable
    checkpoint: str | None = None
    runs_on_mlx: bool = False

    def is_installed(self) -> bool:
        probe = f"import importlib.util as u, sys; sys.exit(not u.find_spec({self.module!r}))"
        return subprocess.run([self.python, "-c", probe], check=False).returncode == 0

    def run(self, job: dict[str, Any]) -> dict[str, Any]:
        script = Path(__file__).parent / "engines" / f"run_{self.module}.py"
        environment = dict(os.environ)
        if self.runs_on_mlx and (blas := system_blas()):
            environment["LD_PRELOAD"] = blas
        done = subprocess.run(
            [*_THROUGH_A_SHELL, self.python, "-P", str(script)],
            input=json.dumps(job | {"checkpoint": self.checkpoint}),
            capture_output=True,
            env=environment,
            text=True,
            errors="replace",
            check=False,
        )
        if done.returncode:
            lines = done.stderr.splitlines() or [f"exit code {done.returncode}"]
            # ggml follows a failed assertion with a backtrace.
            last_words = next((line for line in lines if "ASSERT" in line), lines[-1])
            raise VischatError(f"{self.name} failed: {last_words}")
        figures = json.loads(done.stdout.strip().rpartition("\n")[2])
        if "encode_seconds" in figures:
            figures["first_token_seconds"] = figures["encode_seconds"] + figures["prefill_seconds"]
        # Resident memory misses buffers that only a GPU has touched.
        resident = figures.pop("max_rss") * _MAX_RSS_UNIT
        peak = max(resident, figures.pop("mlx_peak", 0))
        return figures | {"peak_memory_gb": peak / 1e9}


def system_blas() -> str | None:
    """MLX's Linux wheel bundles a reference BLAS; an engine on it deserves a real one."""
    return ctypes.util.find_library("openblas") if sys.platform == "linux" else None


def run_benchmark(
    workload: Workload,
    engines: Sequence[Engine],
    rounds: int = 1,
    progress: Callable[[str], None] = lambda text: None,
) -> dict[str, Any]:
    """The first engine is ours. Another that fails is reported under "failed", and left out."""
    results: dict[str, list[dict[str, Any]]] = {engine.name: [] for engine in engines}
    failed = {}
    with tempfile.TemporaryDirectory() as scratch:
        job = prepare_job(workload, Path(scratch))
        mx.clear_cache()
        for number in range(1, rounds + 1):
            for engine in (engine for engine in engines if engine.name in results):
                progress(f"round {number} of {rounds}: {engine.name}")
                _read_into_page_cache(job["decoder"], job["mmproj"])
                try:
                    results[engine.name].append(engine.run(job))
                except VischatError as error:
                    if engine is engines[0]:
                        raise
                    failed[engine.name] = str(error)
                    del results[engine.name]
    medians = {name: _median(runs) for name, runs in results.items()}
    ours, *rivals = medians
    return {
        "model": Path(job["decoder"]).name,
        "rounds": rounds,
        "engines": medians,
        "ratios": {name: _ratios(medians[ours], medians[name]) for name in rivals},
        "failed": failed,
    }


def _read_into_page_cache(*paths: str) -> None:
    """So that no engine waits for the disk on behalf of those after it."""
    for path in paths:
        with Path(path).open("rb", buffering=0) as file:
            while file.read(1 << 20):
                pass


def _median(runs: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        key: statistics.median(run[key] for run in runs) if key in MEASURES else value
        for key, value in runs[0].items()
    }


def _ratios(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, float]:
    """Above 1, ours is better. Our sequences together are set against their one."""
    if "decode_tokens_per_second" in theirs:
        theirs = theirs | {"batch_tokens_per_second": theirs["decode_tokens_per_second"]}
    return {
        key: ours[key] / theirs[key] if key in _MORE_IS_BETTER else theirs[key] / ours[key]
        for key in MEASURES
        if key in ours and key in theirs
    }
