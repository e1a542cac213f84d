import mlx.core as mx
import numpy as np
import pytest

import mlx_vischat as vc
from mlx_vischat.decoder.segment import Segment
from mlx_vischat.kernels.mlx.attention import Visibility
from support.engine import FAMILIES, KERNELS, assert_same_logits, logit_gap, logits_after, picture

LO, HI, ROWS = 9, 59, 64
# qwen35moe's one attention layer is the last, so no span can reach the last row's logits.
ATTENDING_EARLY = [name for name in FAMILIES if name != "qwen35moe"]
TRAINED = {"gemma3": "all", "gemma4moe": "sliding", "gemma4uv": "sliding"}


def rows_for(model, count=ROWS):
    return np.random.default_rng(0).normal(size=(count, model.config.row_width)).astype(np.float32)


def with_explicit_mask(model, rows, unmasked_layers):
    """Logits from one attention call in each layer, under a mask written out here."""

    def one_call(segment, keys, window, outputs_only):
        query, key = np.indices((ROWS, ROWS))
        seen = key <= query
        if unmasked_layers == "all" or (unmasked_layers == "sliding" and window):
            seen[LO:HI, LO:HI] = True
        seen &= query - key < (window or ROWS)
        rows = 1 if outputs_only else ROWS
        yield 0, rows, Visibility(mask=seen[-rows:])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Segment, "attention_calls", one_call)
        session = model.create_session()
        session.eval_embd(rows)
    return session.logits


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("name", ATTENDING_EARLY)
def test_span_attention_equals_an_explicit_mask(tiny, name, kernels):
    model = tiny(name, kernels).model
    rows, logits = rows_for(model), {}
    for bidirectional, layers in ((None, TRAINED.get(name)), (True, "all"), (False, None)):
        session = model.create_session()
        session.eval_embd_span(rows, LO, HI, bidirectional=bidirectional)
        assert_same_logits(session.logits, with_explicit_mask(model, rows, layers))
        logits[bidirectional] = session.logits
    assert logit_gap(logits[True], logits[False]) > 0.02


@pytest.mark.parametrize("name", ["gemma4moe", "qwen25vl", "qwen3vl"])
def test_spans_and_tower_windows_need_no_dense_mask(tiny, monkeypatch, name):
    pair, fused, masks = (
        tiny(name, "mlx", max_image_tokens=35),
        mx.fast.scaled_dot_product_attention,
        [],
    )

    def record(*arguments, mask, **options):
        masks.append(mask)
        return fused(*arguments, mask=mask, **options)

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", record)
    soft = pair.embedder.encode_image(picture(200, 140))
    logits_after(pair.model, [[5] * 60, soft, [6] * 60], bidirectional=True)
    assert set(masks) == {None, "causal"}


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("name", FAMILIES)
def test_chunks_and_single_tokens_equal_one_pass(tiny, monkeypatch, name, kernels):
    pair = tiny(name, kernels, max_image_tokens=24)
    wide, tall = (pair.embedder.encode_image(picture(*size)) for size in ((200, 90), (70, 160)))
    parts, tail = [list(range(20, 31)), wide, [40, 41], tall], list(range(50, 55))
    expected = logits_after(pair.model, [*parts, tail])
    monkeypatch.setattr(pair.model.kernels, "prefill_rows", 7)
    session = pair.model.create_session()
    session.decode_parts(parts)
    for token in tail:
        session.eval([token])
    assert_same_logits(session.logits, expected)


def test_a_span_across_a_chunk_edge_after_8000_tokens(tiny, monkeypatch):
    pair = tiny("gemma4uv", max_image_tokens=70)
    text = np.random.default_rng(0).integers(20, 200, 8000).tolist()
    parts = [text, pair.embedder.encode_image(picture()), [30, 31]]
    monkeypatch.setattr(pair.model.kernels, "prefill_rows", 8192)
    expected = logits_after(pair.model, parts)
    monkeypatch.setattr(pair.model.kernels, "prefill_rows", 401)  # The 20th edge is in the span.
    passes = []
    session = pair.model.create_session(trace=lambda layer, rows: passes.append(len(rows)))
    session.decode_parts(parts)
    assert_same_logits(session.logits, expected)
    assert max(passes) == 401
    sliding = [layer for layer in session._state.cache.layers if layer.config.window]
    assert max(layer.slot.keys.shape[2] for layer in sliding) < 800


@pytest.mark.parametrize("kernels", KERNELS)
def test_decoding_goes_on_past_a_full_window_buffer(tiny, monkeypatch, kernels):
    monkeypatch.setattr("mlx_vischat.decoder.state.GROWTH_ROWS", 5)
    model, tokens = tiny("gemma4e", kernels).model, list(range(20, 70))
    session = model.create_session()
    for token in tokens:
        session.eval([token])
    assert_same_logits(session.logits, logits_after(model, [tokens]))


def test_shared_kv_layers_run_on_the_output_row_alone(tiny):
    model, sizes = tiny("gemma4e").model, []
    model.create_session(trace=lambda layer, rows: sizes.append(len(rows))).eval([30] * 40)
    assert sizes == [40, 40, 1, 1, 1]


@pytest.mark.parametrize("dtype", ["half", "bfloat16"])
@pytest.mark.parametrize("name", ["gemma3-overflow", "gemma4-std-bias"])
def test_half_precision_survives_published_magnitudes(tiny, name, dtype):
    def run(precision):
        pair = tiny(name, "mlx", precision, max_image_tokens=12)
        return logits_after(pair.model, [[20], pair.embedder.encode_image(picture()), [21, 22]])

    assert logit_gap(run(dtype), run("float32")) < (0.05 if dtype == "half" else 0.4)


def test_overflow_is_an_error_and_not_a_reply(tiny):
    model = tiny("qwen25vl", "mlx", "half").model
    with pytest.raises(vc.VischatError, match="not finite"):
        model.create_session().generate_embd(1e6 * rows_for(model, 4), 0, 4)
