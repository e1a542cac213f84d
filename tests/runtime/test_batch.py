import io
import re
from collections import Counter

import mlx.core as mx
import numpy as np
import pytest

import mlx_vischat as vc
from mlx_vischat.runtime.batch import Batch
from mlx_vischat.runtime.caches import ByteBoundedCache, PromptCache
from mlx_vischat.runtime.completion import start_completion
from mlx_vischat.text.message import Message
from support.engine import FAMILIES, KERNELS, assert_same_logits, picture, script


def finished(generation):
    vc.Reply(generation).read()
    return generation


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("name", FAMILIES)
def test_a_batch_equals_single_runs(tiny, monkeypatch, name, kernels):
    pair = tiny(name, kernels, max_tokens=16)
    monkeypatch.setattr(pair.model.kernels, "prefill_rows", 60)
    images = [pair.embedder.encode_image(picture(*size)) for size in ((200, 90), (70, 160))]
    contents = [[images[0], "What?"], ["Just text."], [images[1]], [*images, "Both?"]]

    def start_all():
        return [
            start_completion(
                pair.model,
                [Message("user", content)],
                vc.SamplingParams(temperature=number % 2, seed=number, max_tokens=2 + number),
            )
            for number, content in enumerate(contents)
        ]

    batch, together = Batch(slots=3), start_all()
    for generation in together:
        batch.submit(generation)
    widest = 0
    while len(batch):
        widest = max(widest, len(batch.step()))
    assert widest > 1
    for batched, alone in zip(together, map(finished, start_all()), strict=True):
        assert (batched.tokens, batched.finish_reason) == (alone.tokens, alone.finish_reason)
        assert_same_logits(batched.state.logits, alone.state.logits)


@pytest.mark.parametrize("name", ["gemma3", "qwen3vl"])
def test_the_prompt_cache_reuses_prefixes_and_never_another_picture(tiny, name):
    pair, cache = tiny(name, max_tokens=16), PromptCache(1 << 26)
    red, blue = (
        pair.embedder.encode_image(np.full((64, 96, 3), colour, np.uint8))
        for colour in ((255, 0, 0), (0, 0, 255))
    )

    def rows_encoded_anew(*messages):
        params = vc.SamplingParams(max_tokens=2)
        cached = finished(start_completion(pair.model, messages, params, cache=cache))
        fresh = finished(start_completion(pair.model, messages, params))
        assert_same_logits(cached.state.logits, fresh.state.logits)
        return cached.usage.image_tokens

    first = Message("user", [red, "Colour?"])
    assert rows_encoded_anew(first) == len(red)
    assert rows_encoded_anew(Message("user", [blue, "Colour?"])) == len(blue)
    assert rows_encoded_anew(Message("user", [red, "Shape?"])) == 0
    assert rows_encoded_anew(first, Message("assistant", ["Red"]), Message("user", ["Sure?"])) == 0


def test_a_cache_drops_what_was_used_longest_ago():
    cache = ByteBoundedCache(10)
    for key in "ab":
        cache.put(key, key, 4)
    cache.get("a")
    cache.put("c", "c", 4)
    cache.put("huge", "huge", 11)
    assert (list(cache), cache.nbytes) == (["a", "c"], 8)


@pytest.mark.parametrize("name", ["gemma3", "gemma4e", "qwen3vlmoe", "smolvlm-q8_0"])
def test_a_decoded_token_costs_one_evaluation_and_a_bounded_graph(tiny, monkeypatch, name):
    model = tiny(name, "mlx", "half").model
    session = model.create_session()
    session.eval(list(range(20, 30)))
    monkeypatch.setattr(model.tokenizer, "stop_ids", frozenset())
    params = vc.SamplingParams(temperature=0.8, top_k=9, top_p=0.9, repetition_penalty=1.1, seed=0)
    batch, events, graphs = session.generate(params)._batch, [], []

    def spy(owner, attribute):
        original = getattr(owner, attribute)

        def record(*arguments, **options):
            events.append(attribute)
            if attribute == "async_eval":
                mx.export_to_dot(dot := io.StringIO(), *arguments)
                graphs.append(Counter(re.findall(r'label ="(\w+)", shape', dot.getvalue())))
            return original(*arguments, **options)

        monkeypatch.setattr(owner, attribute, record)

    for owner, attributes in (
        (mx, ("eval", "async_eval", "synchronize")),
        (mx.array, ("item", "tolist", "__int__", "__float__", "__bool__")),
    ):
        for attribute in attributes:
            spy(owner, attribute)
    for _ in range(3):
        batch.step()
    # The next step is queued before the last token is read.
    assert events == ["async_eval", "tolist"] * 3
    assert graphs[1] == graphs[2]
    assert graphs[2]["SliceUpdate"] == 2 * len(model.config.stateful_layers)
    # The CPU backend spells out norms, RoPE and attention, which Metal runs as one kernel each.
    assert graphs[2].total() < 260 * len(model.config.layers) + 150


def test_the_cache_is_written_in_place(tiny, monkeypatch):
    session = tiny("qwen25vl", "mlx").model.create_session()
    session.eval([20, 21])
    script(monkeypatch, [100])

    def addresses():
        return [np.array(array, copy=False).ctypes.data for array in session.cache.arrays]

    before = addresses()
    for limit in (1, 2, 5):
        session.generate(vc.SamplingParams(max_tokens=limit)).read()
        assert addresses() == before
