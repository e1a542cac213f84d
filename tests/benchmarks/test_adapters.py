"""The targets for adapters: decoding speed, a training step's time, and its memory."""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest

import mlx_vischat as vc
from mlx_vischat.tuning.trainer import Trainer
from mlx_vischat.weights.adapter import write_adapter
from support.full_size import FULL_SIZE
from support.process_memory import measure, run_script
from vischat_conformance.pairs import write_pair

pytestmark = pytest.mark.bench

SMALL_MODEL, ALL_LAYERS, ANSWER_ROWS = "HuggingFaceTB/SmolVLM-256M-Instruct", 99, 32


@pytest.fixture(scope="module")
def decoder_2b(tmp_path_factory):
    return write_pair(FULL_SIZE["qwen3vl-2b"], tmp_path_factory.mktemp("2b"))[0]


def step_seconds(name, rows, steps):
    """Each step's, with rank 16 on every layer."""
    model = vc.load_model(name)
    trainer, optimizer = Trainer(model, 16, ALL_LAYERS, 0), optim.AdamW(1e-4)
    prompt = model.prompter.prompt([list(range(100, 100 + rows))])
    answer, seconds = np.arange(rows - ANSWER_ROWS, rows), []
    for _ in range(steps):
        started = time.perf_counter()
        _, gradients = nn.value_and_grad(trainer.factors, trainer.loss)(prompt, answer, answer)
        optimizer.update(trainer.factors, gradients)
        mx.eval(trainer.factors.parameters(), optimizer.state)
        seconds.append(time.perf_counter() - started)
    return seconds


def test_decoding_with_an_adapter_keeps_nine_tenths_of_its_speed(decoder_2b, tmp_path):
    base = vc.load_model(decoder_2b)
    factors = Trainer(base, 16, ALL_LAYERS, 0).factors.deltas()
    changed = {name: (np.array(a), np.array(b) + 1e-3) for name, (a, b) in factors.items()}
    write_adapter(lora := tmp_path / "a.gguf", base.file.architecture, 16, changed, {})
    sessions = [model.create_session() for model in (base, vc.load_model(decoder_2b, lora=lora))]
    seconds = [], []
    for token in range(100, 164):
        for session, own in zip(sessions, seconds, strict=True):
            started = time.perf_counter()
            session.eval([token])
            own.append(time.perf_counter() - started)
    plain, adapted = (1 / statistics.median(own) for own in seconds)
    print(f"{plain:.1f} tokens/s, and {adapted:.1f} with the adapter: {adapted / plain:.3f}")
    assert adapted / plain >= 0.9


def test_a_step_on_512_rows_takes_under_2_gb_beside_the_file(decoder_2b):
    figures = run_script(__file__, decoder_2b)
    peak, size = max(figures["rss_peak"], figures["mlx_peak"]), decoder_2b.stat().st_size
    print(f"peak {peak / 1e9:.2f} GB for a file of {size / 1e9:.2f} GB", figures)
    assert peak < size + 2e9


def test_a_step_is_no_slower_than_mlx_vlms():
    python, rows, steps = os.environ.get("MLX_VLM_PYTHON", sys.executable), 512, 3
    if subprocess.run([python, "-c", "import mlx_vlm"], capture_output=True).returncode:
        pytest.skip("mlx-vlm is not installed")
    # Without a BLAS of its own, MLX on Linux would lose by a factor of a hundred.
    blas = {"LD_PRELOAD": "libopenblas.so.0"} if sys.platform == "linux" else {}
    script = Path(__file__).with_name("mlx_vlm_step.py")
    command = [python, script, SMALL_MODEL, *map(str, (rows, ANSWER_ROWS, steps))]
    theirs = min(json.loads(subprocess.check_output(command, env=os.environ | blas)))
    ours = min(step_seconds(SMALL_MODEL, rows, steps))
    print(f"{ours:.2f} s a step, and {theirs:.2f} s in mlx-vlm: {ours / theirs:.2f}")
    assert ours <= theirs


if __name__ == "__main__":
    print(json.dumps(measure(lambda: step_seconds(sys.argv[1], 512, 2))[1]))
