"""Decoders and towers as trees of MLX modules."""

import gc
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map_with_path

import mlx_vischat as vc
from mlx_vischat.decoder.cache import Cache
from mlx_vischat.kernels import device
from mlx_vischat.weights.loader import Weights
from support.engine import SLOW_FAMILIES, assert_same_logits, picture
from support.passes import feed, fresh_logits, load_decoder, random_tokens, segment

FAMILIES = [
    *("smolvlm", "gemma3", "gemma4e", "gemma4moe", "gemma4uv", "qwen25vl", "qwen3vl"),
    *("qwen3vlmoe-q4_k", "qwen35", "qwen35moe"),
    *SLOW_FAMILIES,
]
# Constants of the architecture: rotary periods, and the towers' clamps.
NOT_WEIGHTS = ("rope_freqs.weight", "_min", "_max")
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="MLX traces only with g++")


def parameters(module):
    return [array for _, array in tree_flatten(module.parameters())]


def reachable_arrays(module):
    """The ids of all MLX arrays that a module holds, in attributes and closures too."""
    seen, waiting, found = set(), [module], set()
    while waiting:
        if id(one := waiting.pop()) in seen or isinstance(one, type) or "__name__" in keys(one):
            continue
        seen.add(id(one))
        if isinstance(one, mx.array):
            found.add(id(one))
        waiting += gc.get_referents(one)
    return found


def keys(one):
    return one if type(one) is dict else ()


def negate(module, *names):
    """Change the sign of the parameters whose paths contain one of `names`."""
    module.update(
        tree_map_with_path(
            lambda path, x: -x if any(name in path for name in names) else x, module.parameters()
        )
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_parameters_hold_all_the_planned_bytes(pair_files, name):
    pair = vc.load(*pair_files(name), kernels="mlx", dtype="float32")
    for owner, module in ((pair.model, pair.model.decoder), (pair.embedder, pair.embedder.tower)):
        plans = Weights(owner.file, owner.kernels).plans()
        planned = sum(plan.nbytes for key, plan in plans.items() if not key.endswith(NOT_WEIGHTS))
        held = parameters(module)
        assert isinstance(module, nn.Module)
        assert sorted(map(id, held)) == sorted(reachable_arrays(module))
        # Q and K norms are repeated for each head, and Qwen's patch kernels for pairs of frames.
        assert planned <= sum(array.nbytes for array in held) < 1.5 * planned


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The reasoning used up")
@pytest.mark.parametrize("kernels", ["host", "mlx"])
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("part", ["decoder", "tower"])
def test_after_an_update_nothing_cached_is_used(pair_files, name, kernels, part):
    def load():
        return vc.load(*pair_files(name), kernels=kernels, dtype="float32", max_image_tokens=8)

    def change(pair):
        if part == "decoder":
            negate(pair.model.decoder, "attn_norm", "gains", "dt_bias")
        else:
            negate(pair.embedder.tower, "position_embd", "ln1")

    def reply(pair):
        return pair.ask(picture(), "", vc.SamplingParams(temperature=0), max_tokens=6)

    used, fresh = load(), load()
    before = reply(used)
    change(used)
    change(fresh)
    assert reply(used) == reply(fresh) != before


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize("name", FAMILIES)
def test_an_update_reaches_compiled_steps(pair_files, monkeypatch, name):
    decoder, tokens = load_decoder(pair_files(name)[0], "mlx"), random_tokens(4)
    before = compiled_step(decoder, tokens, monkeypatch)
    for block in decoder.blocks:
        block.ffn.norm.update({"weight": -block.ffn.norm.weight})
    after = compiled_step(decoder, tokens, monkeypatch)
    assert_same_logits(after, fresh_logits(decoder, tokens))
    assert not np.allclose(before, after, atol=1e-2)


def compiled_step(decoder, tokens, monkeypatch):
    cache = Cache(decoder)
    feed(decoder, cache, tokens[:-1])
    with monkeypatch.context() as patch:
        patch.setattr(device, "has_gpu", lambda: True)
        return feed(decoder, cache, tokens[-1:])


@pytest.mark.slow
@needs_compiler
def test_a_model_used_on_two_threads_leaves_nothing_behind(pair_files, monkeypatch):
    path, tokens = pair_files("qwen25vl")[0], random_tokens(4)
    gc.collect()
    before = mx.get_active_memory()
    with ThreadPoolExecutor(1) as other:
        for scale in range(1, 6):
            decoder = load_decoder(path, "mlx")
            size, block = mx.get_active_memory() - before, weakref.ref(decoder.blocks[0])
            for one in decoder.blocks:
                one.attn_norm.weight *= scale
            wanted = fresh_logits(decoder, tokens)
            assert_same_logits(compiled_step(decoder, tokens, monkeypatch), wanted)
            step = other.submit(compiled_step, decoder, tokens, monkeypatch)
            assert_same_logits(step.result(), wanted)
            other.submit(mx.synchronize).result()
            del decoder, one
            assert block() is None
            assert mx.get_active_memory() - before < size / 20


def test_frozen_and_quantised_parameters_get_no_gradient(pair_files):
    decoder = load_decoder(pair_files("qwen3vlmoe-q4_k")[0], "mlx")
    assert all(x.dtype == mx.float32 for _, x in tree_flatten(decoder.trainable_parameters()))
    decoder.freeze()
    decoder.blocks[0].attn.unfreeze()

    def loss():
        return decoder.logits(decoder([segment(Cache(decoder), [20, 21])]))[0, 5]

    _, gradients = nn.value_and_grad(decoder, loss)()
    ((path, gradient),) = tree_flatten(gradients)
    assert path == "blocks.0.attn.heads.gains"
    assert gradient.abs().max() > 0
