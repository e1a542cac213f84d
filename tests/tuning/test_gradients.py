"""The trainer's gradients, on a CPU's kernels and on a GPU's, beside plain MLX's."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten

import mlx_vischat as vc
from mlx_vischat.decoder.lora import attached, targets
from mlx_vischat.decoder.model import Decoder
from mlx_vischat.tuning import trainer as training
from support.engine import FAMILIES, picture

QUICK = ("gemma4e-narrow", "qwen35moe", "qwen3vl-lossy")
SLOW = (pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES if name not in QUICK)


@pytest.mark.parametrize("name", [*QUICK, *SLOW])
def test_every_path_gives_the_gradient_of_the_forward_call(pair_files, monkeypatch, name):
    pair = vc.load(*pair_files(name), kernels="mlx", dtype="float32", max_image_tokens=16)
    model, rows, tokens = pair.model, np.array([-6, -5, -2, -1]), np.array([40, 41, 42, 43])
    parts = [[30, 31], pair.embedder.encode_image(picture(64, 64)), list(range(32, 40))]
    prompt = model.prompter.prompt(parts)
    monkeypatch.setattr(training, "acts_as_gpu", lambda: False)
    trainers = [training.Trainer(model, rank=4, layers=99, seed=0)]
    with monkeypatch.context() as patch:
        patch.setattr(training, "acts_as_gpu", lambda: True)
        trainers.append(training.Trainer(model, rank=4, layers=99, seed=0))
    assert [one.decoder.kernels.name for one in trainers] == ["blas", "mlx"]
    factors = trainers[1].factors = trainers[0].factors
    factors.b = [0.02 * mx.random.normal(b.shape, key=mx.random.key(0)) for b in factors.b]

    def plain():
        with attached(model.kernels, list(targets(model.decoder)), factors.deltas()):
            logits = model.forward(parts).logits[mx.array(rows)]
        return nn.losses.cross_entropy(logits, mx.array(tokens), reduction="mean")

    loss, expected = nn.value_and_grad(factors, plain)()
    monkeypatch.setattr(training, "_ROWS_OF_LOGITS", 3)
    monkeypatch.setattr("mlx_vischat.kernels.host.blas.RECURRENT_ROWS", 7)
    for trainer in trainers:
        for kept in (0, 1 << 30):
            monkeypatch.setattr(training, "_MOST_KEPT_BYTES", kept)
            assert bool(trainer.plan(len(prompt), 6, "")) == (not kept)
            value, got = nn.value_and_grad(factors, trainer.loss)(
                prompt, rows + len(prompt), tokens
            )
            assert value.item() == pytest.approx(loss.item(), rel=1e-4)
            for (_, a), (key, b) in zip(tree_flatten(got), tree_flatten(expected), strict=True):
                assert mx.abs(a - b).max() <= 2e-3 * mx.abs(b).max(), key


def test_logits_are_built_only_for_rows_in_the_loss(tiny, monkeypatch):
    model, built, logits = tiny("qwen3vl").model, [], Decoder.logits
    monkeypatch.setattr(Decoder, "logits", lambda d, x: built.append(len(x)) or logits(d, x))
    prompt = model.prompter.prompt([list(range(30, 90))])
    training.Trainer(model, 4, 2, 0).loss(prompt, np.array([10, 11, 59]), np.array([5, 6, 7]))
    assert built == [3]
