"""Gradients on the `mlx` kernels agree with finite differences. The `host` kernels refuse them."""

import mlx.core as mx
import mlx.nn as nn
import pytest

import mlx_vischat as vc
from support.engine import FAMILIES, SLOW_FAMILIES, picture
from support.gradients import assert_gradient_is_right, loss_of

QUANTISED = ("qwen3vl-lossy", "qwen3vlmoe-q4_k", "gemma3-q4_0")


@pytest.mark.parametrize("name", FAMILIES + SLOW_FAMILIES + QUANTISED)
def test_gradients_of_tower_and_decoder_agree_with_finite_differences(pair_files, name):
    pair = vc.load(*pair_files(name), kernels="mlx", dtype="float32", max_image_tokens=4)
    loss = loss_of(pair)
    assert_gradient_is_right(pair.model.decoder, loss)
    assert_gradient_is_right(pair.embedder.tower, loss)


def test_quantised_matrices_stay_frozen(pair_files):
    decoder = vc.load_model(pair_files("qwen3vl-lossy")[0], kernels="mlx").decoder
    decoder.unfreeze()
    assert decoder.token_embd.matrix.parameters()
    assert not decoder.token_embd.matrix.trainable_parameters()


def test_the_host_kernels_refuse_every_gradient_and_stay_usable(pair_files):
    pair = vc.load(*pair_files("qwen3vl"), kernels="host", max_image_tokens=4)
    model, tower, soft = pair.model, pair.embedder.tower, pair.embedder.encode_image(picture())
    loss, norm = loss_of(pair), pair.model.decoder.output_norm
    before, weight = loss().item(), norm.weight

    def through_rows(rows):
        return model.forward([vc.SoftTokens(rows, soft.grid)]).logits.sum()

    def through_a_session(rows):
        session = model.create_session()
        session.eval_embd(rows)
        return session.logits.sum()

    def through_an_attribute(value):
        norm.weight = value
        return loss()

    for gradient in (
        nn.value_and_grad(model.decoder, loss),
        nn.value_and_grad(tower, loss),
        nn.value_and_grad(norm, loss),
        nn.value_and_grad(tower, lambda: tower(picture(64, 64)[None]).sum()),
        lambda: mx.grad(through_rows)(soft.rows),
        lambda: mx.grad(through_a_session)(soft.rows),
        lambda: mx.grad(lambda x: model.decoder.logits(x).sum())(weight[None]),
        lambda: mx.grad(lambda x: norm(x).sum())(weight[None]),
        lambda: mx.grad(through_an_attribute)(weight),
    ):
        with pytest.raises(vc.InvalidInputError, match='kernels="mlx"'):
            gradient()
    assert loss().item() == before
