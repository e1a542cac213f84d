"""A token's launches on Metal and the Python time to build them, beside mlx-lm.

The models have the published depth, pattern of layers, head sizes and Q4_K_M's mix of types.
Their widths and vocabularies are cut, which changes neither figure.
"""

import statistics
import time
from dataclasses import replace
from unittest.mock import MagicMock

import mlx.core as mx
import mlx.nn as nn
import pytest

import mlx_vischat as vc
from mlx_vischat.engine.sampling import Sampler, draw_together
from support import metal_graph
from support.passes import load_decoder, random_tokens
from support.published import PUBLISHED
from vischat_conformance.pairs import PAIRS, write_pair

pytestmark = pytest.mark.bench

WIDTH, ROUNDS = 256, 40
LAUNCH_LIMITS = {1: 0.85, 8: 1.0}
NARROW = {"width": WIDTH, "ffn": WIDTH, "vocab_size": 2048}
MLX_LM_NARROW = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "vocab_size": 2048}
# fmt: off
MODELS = {
    "qwen3vl-4b": (
        {"layers": 36, "heads": 8, "kv_heads": 2, "deepstack": 0},
        "qwen3",
        {"num_hidden_layers": 36, "num_attention_heads": 8, "num_key_value_heads": 2,
         "head_dim": 128, "rms_norm_eps": 1e-6, "max_position_embeddings": 4096,
         "rope_theta": 5e6}),
    "gemma4-e2b": (
        {"layers": 35, "global_every": 5, "shared_layers": 20, "shared_ffn": 2 * WIDTH},
        "gemma4_text",
        {"vocab_size_per_layer_input": 2048}),
    "qwen35-0.8b": (  # Its layers are those of the 2B model too.
        {"layers": 24, "key_heads": 2, "value_heads": 2, "mtp_blocks": 0},
        "qwen3_5",
        {"num_hidden_layers": 24, "num_attention_heads": 8, "num_key_value_heads": 2,
         "head_dim": 256, "linear_num_key_heads": 2, "linear_num_value_heads": 2,
         "linear_key_head_dim": 128}),
}
# fmt: on


@pytest.fixture(scope="module", params=MODELS)
def models(request, tmp_path_factory):
    shape, module_name, options = MODELS[request.param]
    module = pytest.importorskip(f"mlx_lm.models.{module_name}")
    options = {"model_type": module_name, "tie_word_embeddings": True, **MLX_LM_NARROW, **options}
    theirs = module.Model(module.ModelArgs.from_dict(options))
    theirs.set_dtype(mx.float16)
    theirs.eval()
    nn.quantize(theirs, bits=4)
    theirs.apply(lambda weight: mx.zeros(weight.shape, weight.dtype))  # Quicker than random ones.
    mx.eval(theirs.parameters())
    decoder = replace(PUBLISHED[request.param].decoder, **NARROW, **shape)
    folder = tmp_path_factory.mktemp(request.param)
    path, _ = write_pair(replace(PAIRS["smolvlm"], decoder=decoder), folder)
    return load_decoder(path, "mlx", "half"), theirs


def their_step(model, prompts):
    from mlx_lm.models.cache import make_prompt_cache

    caches = [make_prompt_cache(model) for _ in prompts]
    for cache, prompt in zip(caches, prompts, strict=True):
        model(mx.array([prompt]), cache=cache)
    merged = [layers[0].merge(layers) for layers in zip(*caches, strict=True)]
    cache = merged if len(prompts) > 1 else caches[0]
    tokens = mx.array([[30]] * len(prompts))
    return lambda: [model(tokens, cache=cache)]


@pytest.mark.parametrize("sequences", LAUNCH_LIMITS)
def test_a_token_takes_fewer_launches_and_less_python(benchmark, models, monkeypatch, sequences):
    prompts = [random_tokens(2 + index % 2) for index in range(sequences)]
    metal_graph.pretend_metal(monkeypatch)
    monkeypatch.setattr("mlx_lm.models.gated_delta.gated_delta_kernel", metal_graph.delta_update)
    steps = {
        "ours": metal_graph.decoding_step(models[0], prompts),
        "mlx-lm": their_step(models[1], prompts),
    }
    launches = {name: metal_graph.launches_of_a_step(step) for name, step in steps.items()}
    seconds = {name: [] for name in steps}

    def take_turns():
        for name, step in steps.items():
            start = time.thread_time()
            step()
            seconds[name].append(time.thread_time() - start)

    benchmark.pedantic(take_turns, rounds=ROUNDS)

    times = {name: statistics.median(taken) for name, taken in seconds.items()}
    for name, counts in launches.items():
        benchmark.extra_info[name] = f"{counts.total()} launches, {times[name] * 1e3:.2f} ms"
        print(name, benchmark.extra_info[name], dict(counts.most_common()))
    assert launches["ours"].total() <= LAUNCH_LIMITS[sequences] * launches["mlx-lm"].total()
    assert times["ours"] <= times["mlx-lm"]


def test_a_sampled_token_takes_fewer_launches(benchmark, models, monkeypatch):
    from mlx_lm.sample_utils import make_sampler

    prompts = [random_tokens(2 + index % 2) for index in range(8)]
    metal_graph.pretend_metal(monkeypatch)
    monkeypatch.setattr("mlx_lm.models.gated_delta.gated_delta_kernel", metal_graph.delta_update)
    ours, theirs = metal_graph.decoding_step(models[0], prompts), their_step(models[1], prompts)
    params, tokenizer = vc.SamplingParams(0.7, 20, 0.8), MagicMock(suppressed_ids=())
    samplers = [Sampler(params, tokenizer) for _ in prompts]
    their_sampler = make_sampler(0.7, top_p=0.8, top_k=20)

    def our_tokens():
        return draw_together([own(row, 0) for own, row in zip(samplers, *ours(), strict=True)])

    def their_tokens():  # At its best: one sampler for the whole batch.
        logits = theirs()[0][:, -1]
        return [their_sampler(logits - mx.logsumexp(logits, axis=-1, keepdims=True))]

    def count():
        return [metal_graph.launches_of_a_step(f).total() for f in (our_tokens, their_tokens)]

    benchmark.extra_info["ours, mlx-lm"] = counts = benchmark.pedantic(count, rounds=1)
    print(benchmark.extra_info)
    assert counts[0] <= 0.85 * counts[1]
