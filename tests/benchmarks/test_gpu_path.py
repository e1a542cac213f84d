"""What a prompt asks of a GPU, counted in rehearsal on graphs that are never evaluated.

The models have the published depth, pattern of layers and heads, and are narrower.
"""

from dataclasses import replace

import mlx.core as mx
import pytest
from gguf import GGMLQuantizationType as Type

import mlx_vischat as vc
from mlx_vischat.kernels.mlx.sub_block_matrix import SubBlockMatrix
from mlx_vischat.kernels.mlx.sub_blocks import FORMATS
from support.passes import random_tokens
from support.published import PUBLISHED
from vischat_conformance.pairs import PAIRS, write_pair

pytestmark = pytest.mark.bench

NARROW = {"width": 256, "ffn": 256, "vocab_size": 2048}
MODELS = {
    "qwen35-4b": {"layers": 32, "global_every": 4},
    "gemma4-26b": {"layers": 30, "global_every": 6, "experts": 16, "expert_ffn": 32},
    "gemma4-e4b": {"layers": 42, "global_every": 6, "shared_layers": 18},
}


@pytest.fixture(autouse=True)
def _rehearse(monkeypatch):
    monkeypatch.setenv("VISCHAT_GPU", "rehearse")
    monkeypatch.setenv("VISCHAT_MEMORY_GB", "64")


@pytest.mark.parametrize("name", MODELS)
def test_an_8k_prefill_waits_once_a_chunk_and_widens_nothing(
    benchmark, tmp_path, monkeypatch, name
):
    decoder = replace(PUBLISHED[name].decoder, **NARROW, **MODELS[name])
    model = vc.load_model(write_pair(replace(PAIRS["smolvlm"], decoder=decoder), tmp_path)[0])
    session, waits, calls = model.create_session(), [], []

    def attend(q, k, v, **_):
        calls.append((q.shape[2], {q.dtype, k.dtype, v.dtype}))
        return mx.depends(q, [k, v])

    def delta_update(q, k, v, *rest):
        return mx.depends(v, [q, k]), mx.zeros((len(v), *v.shape[2:], k.shape[3]))

    monkeypatch.setattr(mx, "eval", lambda *_: waits.append(1))
    monkeypatch.setattr(mx, "synchronize", lambda *_: waits.append(1))
    monkeypatch.setattr(mx, "async_eval", lambda *_: None)
    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", attend)
    monkeypatch.setattr(mx.fast, "gated_delta_update", delta_update)

    benchmark.pedantic(session.eval, (random_tokens(8192),), rounds=1)
    in_prefill, fewest = len(waits), min(queries for queries, _ in calls if queries > 1)
    session.eval([20])

    benchmark.extra_info |= {"waits": in_prefill, "fewest queries": fewest}
    print(name, benchmark.extra_info)
    assert in_prefill <= 8192 // model.kernels.prefill_rows
    assert fewest >= 1024
    assert all(dtypes == {mx.float16} for _, dtypes in calls)


def test_q6_k_experts_move_at_most_twice_their_bytes(benchmark, monkeypatch):
    """The down projections of Qwen3-VL 30B-A3B, for a chunk that uses every expert."""
    shapes = (144, mx.uint32), (48, mx.int8), (3, mx.float16)
    words, *scales = held = [mx.zeros((128, 2048, size), dtype) for size, dtype in shapes]
    stack, products = SubBlockMatrix(FORMATS[Type.Q6_K], mx.float16, *held), []
    gather = mx.gather_qmm
    monkeypatch.setattr(mx, "gather_qmm", lambda *a, **k: products.append(a) or gather(*a, **k))
    experts = mx.arange(2048 * 8, dtype=mx.uint32) // 128

    benchmark.pedantic(stack.routed, (mx.zeros((len(experts), 768), mx.float16), experts, True))

    ((_, read_words, *factors),) = products
    # The factors are made from the scales, written, and read again.
    moved = read_words.nbytes + sum(a.nbytes for a in scales) + 2 * sum(a.nbytes for a in factors)
    benchmark.extra_info["traffic"] = ratio = round(moved / sum(a.nbytes for a in held), 2)
    print(benchmark.extra_info)
    assert read_words.shape == words.shape
    assert ratio <= 2
