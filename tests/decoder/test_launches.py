"""A decoding step as a Mac builds it: how many launches it has, and that it is still right."""

import gc
import weakref
from collections import Counter

import mlx.core as mx
import pytest

from mlx_vischat.decoder.cache import Cache
from mlx_vischat.kernels import device
from support import metal_graph
from support.engine import assert_same_logits
from support.passes import feed, fresh_logits, load_decoder, random_tokens, run, segment


@pytest.mark.parametrize(("name", "limit"), [("qwen3vl", 80), ("gemma4e", 158), ("qwen35", 158)])
def test_a_batch_shares_every_launch_of_a_layer(pair_files, monkeypatch, name, limit):
    decoder = load_decoder(pair_files(name)[0], "mlx", "half")
    metal_graph.pretend_metal(monkeypatch)

    def launches(sequences):
        prompts = [random_tokens(3 + index) for index in range(sequences)]
        return metal_graph.launches_of_a_step(metal_graph.decoding_step(decoder, prompts))

    alone, together = launches(1), launches(8)
    assert alone.total() <= limit
    # The tokens are joined, and the outputs are put back in order.
    assert together - alone <= Counter(Concatenate=8, Gather=1)


@pytest.mark.parametrize(("name", "recurrent"), [("qwen3vl", 0), ("gemma4e", 0), ("qwen35", 6)])
def test_a_draft_adds_launches_only_in_recurrent_layers(pair_files, monkeypatch, name, recurrent):
    decoder = load_decoder(pair_files(name)[0], "mlx", "half")
    metal_graph.pretend_metal(monkeypatch)
    plain, accepted, rejected = (
        metal_graph.launches_of_a_step(metal_graph.verifying_step(decoder, *shape)).total()
        for shape in ((1, 1), (16, 16), (4, 2))
    )
    assert (accepted - plain, rejected - plain) == (recurrent, 9 * recurrent)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen25vl", "gemma4e", "gemma4moe", "qwen35", "qwen35moe"])
def test_compiled_steps_equal_plain_ones(decoders, pair_files, monkeypatch, name):
    histories = [random_tokens(25), random_tokens(4, 1)]
    decoder = load_decoder(pair_files(name)[0], "mlx")
    caches = [Cache(decoder) for _ in histories]
    for cache, history in zip(caches, histories, strict=True):
        feed(decoder, cache, history)
    for token in (30, 31):
        with monkeypatch.context() as patch:
            patch.setattr(device, "has_gpu", lambda: True)
            logits = run(decoder, [segment(cache, [token]) for cache in caches])
        for got, cache, history in zip(logits, caches, histories, strict=True):
            cache.commit(1)
            history.append(token)
            assert_same_logits(got, fresh_logits(decoders(name), history))


def test_compiled_steps_do_not_keep_a_dropped_model_alive(pair_files, monkeypatch):
    metal_graph.pretend_metal(monkeypatch)
    gc.collect()
    before = mx.get_active_memory()
    decoder = load_decoder(pair_files("qwen25vl")[0], "mlx")
    size, block = mx.get_active_memory() - before, weakref.ref(decoder.blocks[0])
    metal_graph.decoding_step(decoder, [[20, 21]])()
    del decoder
    gc.collect()
    assert block() is None
    assert mx.get_active_memory() - before < size / 20
