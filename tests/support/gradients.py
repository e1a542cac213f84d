"""A gradient beside a finite difference."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map

from support.engine import picture


def loss_of(pair):
    """The loss of a few tokens after a picture, as a function of no arguments."""

    def loss():
        parts = [[30, 31], pair.embedder.encode_image(picture(64, 64)), [32, 33, 34]]
        logits = pair.model.forward(parts).logits[-3:]
        return nn.losses.cross_entropy(logits, mx.array([33, 34, 35]), reduction="mean")

    return loss


def assert_gradient_is_right(module, loss, step=3e-4):
    """Along a random direction in which every trainable array moves, by a share of its size."""
    start, random = module.trainable_parameters(), np.random.default_rng(0)
    _, gradients = nn.value_and_grad(module, loss)()
    direction = tree_map(
        lambda x: mx.array(random.standard_normal(x.shape, np.float32)) * mx.abs(x).mean(), start
    )
    slopes = tree_map(lambda g, d: (g * d).sum().item(), gradients, direction)
    # With signs that make every array's slope positive, a wrong one can't hide behind another.
    direction = tree_map(lambda d, slope: d if slope > 0 else -d, direction, slopes)
    predicted = sum(abs(slope) for _, slope in tree_flatten(slopes))

    def moved(by):
        module.update(tree_map(lambda x, d: x + by * d, start, direction))
        return loss().item()

    measured = (moved(step) - moved(-step)) / (2 * step)
    module.update(start)
    assert measured > 0.01
    assert predicted == pytest.approx(measured, rel=0.01)
