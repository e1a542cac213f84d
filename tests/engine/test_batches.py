import io
import re
from collections import Counter

import mlx.core as mx
import numpy as np
import pytest

import mlx_vischat as vc
from mlx_vischat.decoder.model import Decoder
from mlx_vischat.engine.events import Finished, Token
from mlx_vischat.engine.requests import Attachment, GenerateRequest
from mlx_vischat.engine.sequence import SequenceState
from mlx_vischat.kernels.device import has_gpu
from mlx_vischat.text.message import Message
from support.engine import (
    FAMILIES,
    KERNELS,
    SLOW_FAMILIES,
    assert_same_logits,
    picture,
    read_media_at_once,
    script,
)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("name", FAMILIES + SLOW_FAMILIES)
def test_a_batch_equals_single_runs(tiny, monkeypatch, name, kernels):
    pair = tiny(name, kernels, max_image_tokens=16)
    monkeypatch.setattr(pair.model.kernels, "prefill_rows", 60)
    read_media_at_once(monkeypatch)
    images = [Attachment(picture(*size)) for size in ((200, 90), (70, 160))]
    contents = [[images[0], "What?"], ["Just text."], [images[1]], [*images, "Both?"]]

    def run(slots, cache_bytes):
        requests = [
            GenerateRequest(
                [Message("user", content)],
                vc.SamplingParams(temperature=number % 2, seed=number, max_tokens=4 + number),
                pair.embedder,
                pinned=SequenceState(pair.model.decoder),
            )
            for number, content in enumerate(contents)
        ]
        engine = pair.model.create_engine(slots, cache_bytes=cache_bytes)
        group, replies, widest = engine.submit(requests), {}, 0
        while group in engine:
            updates = engine.step()
            widest = max(widest, len({n for _, n, event in updates if isinstance(event, Token)}))
            replies |= {n: e.completion for _, n, e in updates if isinstance(e, Finished)}
        return widest, [(replies[n], one.pinned.cursor.logits) for n, one in enumerate(requests)]

    (widest, together), (narrowest, apart) = run(3, 1 << 24), run(1, 0)
    assert widest > narrowest == 1
    for (batched, logits), (alone, expected) in zip(together, apart, strict=True):
        assert (batched.tokens, batched.finish_reason) == (alone.tokens, alone.finish_reason)
        assert_same_logits(logits, expected)


@pytest.mark.parametrize("name", ["gemma3", "gemma4e", "qwen3vlmoe", "smolvlm-q8_0"])
def test_a_decoded_token_costs_one_evaluation_and_a_bounded_graph(tiny, monkeypatch, name):
    model = tiny(name, "mlx", "half").model
    session = model.create_session()
    session.eval(list(range(20, 30)))
    monkeypatch.setattr(model.tokenizer, "stop_ids", frozenset())
    params = vc.SamplingParams(temperature=0.8, top_k=9, top_p=0.9, repetition_penalty=1.1, seed=0)
    (engine, _), events, graphs = session.generate(params)._run, [], []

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
        engine.step()
    # The next step is queued before the last token is read.
    assert events == ["async_eval", "tolist"] * 3
    assert graphs[1] == graphs[2]
    assert graphs[2]["SliceUpdate"] == 2 * len(model.config.stateful_layers)
    # The CPU backend spells out norms, RoPE and attention, which Metal runs as one kernel each.
    assert graphs[2].total() < 260 * len(model.config.layers) + 150


@pytest.mark.skipif(has_gpu(), reason="commands in flight may hold a buffer, which is then copied")
def test_the_cache_is_written_in_place(tiny, monkeypatch):
    session = tiny("qwen25vl", "mlx").model.create_session()
    session.eval([20, 21])
    script(monkeypatch, [100])
    # A pass that is still running holds its buffers too, and how long it runs is chance.
    run = Decoder.__call__
    monkeypatch.setattr(Decoder, "__call__", lambda *given: mx.synchronize() or run(*given))

    def addresses():
        return [np.array(array, copy=False).ctypes.data for array in session._state.cache.arrays]

    before = addresses()
    for limit in (1, 2, 5):
        session.generate(vc.SamplingParams(max_tokens=limit)).read()
        assert addresses() == before
