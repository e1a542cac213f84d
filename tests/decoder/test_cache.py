"""However a cache got its rows, it goes on exactly as a fresh one with the same rows would."""

import gc
import itertools
import sys

import mlx.core as mx
import numpy as np
import pytest

from mlx_vischat.decoder import layout, state
from mlx_vischat.decoder.cache import MAX_CHECKPOINTS, Cache
from mlx_vischat.decoder.segment import Branches
from support.engine import KERNELS, assert_same_logits
from support.passes import feed, fresh_logits, random_tokens, run, segment

# Full attention; sliding and shared layers; a recurrence; one whose last layer is recurrent.
FULL, SLIDING, RECURRENT = "qwen25vl", "gemma4e", "qwen35moe-routing"
KINDS = [FULL, SLIDING, RECURRENT, pytest.param("qwen35-mtp", marks=pytest.mark.slow)]


def random_tree(random, rows):
    parents = np.array([random.integers(max(-1, row - 6), row) for row in range(rows)])
    return Branches(parents, random.permutation(rows)[:3])


def path_to(tree, tokens, row):
    return [] if row < 0 else [*path_to(tree, tokens, tree.parents[row]), tokens[row]]


def filled(decoder, *chunks):
    """A cache with a checkpoint after each chunk."""
    cache = Cache(decoder)
    for chunk in chunks:
        feed(decoder, cache, chunk)
        cache.checkpoint()
    return cache


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("name", KINDS)
def test_any_history_of_batches_forks_and_dropped_passes(
    decoders, monkeypatch, name, kernels, seed
):
    monkeypatch.setattr(state, "GROWTH_ROWS", 3)
    monkeypatch.setattr(layout, "PADDING_ROWS", 8)
    decoder, reference, random = (
        decoders(name, kernels),
        decoders(name),
        np.random.default_rng(seed),
    )
    held = [(Cache(decoder), []) for _ in range(4)]
    for _ in range(24):
        segments, histories, expected = [], [], []
        for cache, history in (one for one in held if random.random() < 0.9):
            kind = random.choice(["token", "chunk", "silent", "tree"], p=[0.7, 0.12, 0.08, 0.1])
            tokens = random.integers(20, 200, 1 if kind == "token" else random.integers(3, 20))
            tokens = tokens.tolist()
            tree = random_tree(random, len(tokens)) if kind == "tree" else None
            segments.append(segment(cache, tokens, tree, wants_output=kind != "silent"))
            histories.append((history, tokens))
            if tree is not None:
                expected += [history + path_to(tree, tokens, row) for row in tree.scored]
            elif kind != "silent":
                expected.append(history + tokens)
        for logits, tokens in zip(run(decoder, segments), expected, strict=True):
            assert_same_logits(logits, fresh_logits(reference, tokens))
        for one, (history, tokens) in zip(segments, histories, strict=True):
            if one.branches is None and random.random() < 0.9:
                one.cache.commit(len(tokens))
                history += tokens
            if random.random() < 0.2:
                one.cache.checkpoint()
        if random.random() < 0.4:
            cache, history = held[random.integers(4)]
            rows = cache.reusable_rows(cache.length - random.choice([0, 0, 1, 7]))
            held[random.integers(4)] = cache.fork(rows), history[:rows]


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("name", KINDS)
def test_a_tree_equals_each_path_alone(decoders, monkeypatch, name, kernels):
    monkeypatch.setattr("mlx_vischat.decoder.segment.CHAINS_PER_CALL", 3)
    decoder, context = decoders(name, kernels), random_tokens(30)
    # A stem longer than the window, a wide fork at its end, a second root and a nested fork.
    parents = np.array([*range(-1, 23), *[23] * 7, -1, 31, 24, 24, 34, 2])
    tree = Branches(parents, np.array([36, 0, *range(23, 36)]))
    first, second = random_tokens(len(parents), 1), random_tokens(len(parents), 2)
    cache = filled(decoder, context)

    logits = run(decoder, [segment(cache, first, tree), segment(cache, second, tree)])

    for got, (tokens, row) in zip(
        logits, itertools.product((first, second), tree.scored), strict=True
    ):
        assert_same_logits(got, fresh_logits(decoders(name), context + path_to(tree, tokens, row)))
    assert_same_logits(feed(decoder, cache, [50]), fresh_logits(decoders(name), [*context, 50]))


@pytest.mark.parametrize(
    ("name", "reusable"),
    [
        (FULL, {0: 0, 5: 5, 40: 40, 79: 79, 100: 100, 150: 150, 999: 151}),
        (SLIDING, {0: 0, 5: 0, 40: 40, 79: 40, 100: 80, 150: 150, 999: 151}),
        (RECURRENT, {0: 0, 5: 0, 40: 40, 79: 40, 100: 80, 150: 80, 999: 151}),
    ],
)
@pytest.mark.parametrize("kernels", KERNELS)
def test_how_far_each_kind_of_layer_goes_back(decoders, monkeypatch, name, kernels, reusable):
    monkeypatch.setattr(state, "GROWTH_ROWS", 3)
    decoder, tokens = decoders(name, kernels), random_tokens(151)
    cache = filled(decoder, tokens[:40], tokens[40:80])
    for chunk in (tokens[80:130], tokens[130:150], tokens[150:]):
        feed(decoder, cache, chunk)
    cache = cache.fork()

    assert {rows: cache.reusable_rows(rows) for rows in reusable} == reusable
    for rows in set(reusable.values()):
        expected = fresh_logits(decoders(name), [*tokens[:rows], 7, 8])
        assert_same_logits(feed(decoder, cache.fork(rows), [7, 8]), expected)
    for rows in (rows for rows, length in reusable.items() if rows != length):
        with pytest.raises(ValueError, match=f"can't go back to {rows}"):
            cache.fork(rows)


def test_checkpoints_are_bounded_and_counted(decoders):
    chunks = [[20] * 3, *[[21]] * 20, [22] * 9]
    cache, plain = (filled(decoders(name), *chunks) for name in (RECURRENT, FULL))
    lengths = [checkpoint.length for checkpoint in cache.checkpoints]
    assert (len(lengths), lengths[0], lengths[-1]) == (MAX_CHECKPOINTS, 3, 32)
    assert max(np.diff(lengths)) <= 9
    assert plain.checkpoints == ()
    recurrence = sum(array.nbytes for array in cache.fork().layers[0].arrays)
    assert cache.fork().nbytes - cache.fork(3).nbytes == (MAX_CHECKPOINTS - 1) * recurrence


@pytest.mark.parametrize("kernels", KERNELS)
def test_a_fork_does_not_pay_for_the_rows_that_it_drops(decoders, monkeypatch, kernels):
    monkeypatch.setattr(state, "GROWTH_ROWS", 4)
    decoder = decoders(FULL, kernels)
    cache = filled(decoder, random_tokens(200))
    short = cache.fork(10)
    assert short.nbytes < cache.nbytes / 10
    feed(decoder, short, [30])
    assert short.nbytes < cache.nbytes / 10


@pytest.mark.parametrize("name", [SLIDING, RECURRENT])
def test_a_fork_keeps_none_of_a_batch_alive(decoders, name):
    decoder = decoders(name, "mlx")
    caches = [filled(decoder, random_tokens(5 + count)) for count in range(3)]
    run(decoder, [segment(cache, [30]) for cache in caches])
    caches[0].commit(1)
    assert max(len(array) for array in caches[0].arrays) == 3
    assert {len(array) for array in caches[0].fork().arrays} == {1}


def test_a_long_sequence_does_not_pad_a_batch_of_short_ones(decoders, monkeypatch):
    monkeypatch.setattr(layout, "PADDING_ROWS", 8)
    decoder = decoders(FULL, "mlx")
    caches = [filled(decoder, random_tokens(rows)) for rows in (5, 100, 9)]
    run(decoder, [segment(cache, [30]) for cache in caches])
    assert [len(cache.arrays[0]) for cache in caches] == [2, 1, 2]


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("name", [SLIDING, RECURRENT])
def test_an_interrupt_at_any_line_of_the_states_leaves_no_trace(
    decoders, monkeypatch, name, kernels
):
    monkeypatch.setattr(state, "GROWTH_ROWS", 1)
    decoder, histories = decoders(name, kernels), [random_tokens(25), random_tokens(9, 1)]
    originals = [filled(decoder, history) for history in histories]
    expected = [fresh_logits(decoders(name), [*history, 31]) for history in histories]
    lines_seen = set()

    def interrupt_at_a_new_line(frame, event, _):
        if frame.f_code.co_filename != state.__file__:
            return None
        if event == "line" and frame.f_lineno not in lines_seen:
            lines_seen.add(frame.f_lineno)
            raise KeyboardInterrupt
        return interrupt_at_a_new_line

    interrupted, tracer = True, sys.gettrace()
    while interrupted:
        caches = [original.fork() for original in originals]
        sys.settrace(interrupt_at_a_new_line)
        try:
            decoder([segment(cache, [30]) for cache in caches])
            interrupted = False
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(tracer)
        logits = run(decoder, [segment(cache, [31]) for cache in caches])
        for got, wanted in zip(logits, expected, strict=True):
            assert_same_logits(got, wanted)
    assert len(lines_seen) > 20


def test_a_recurrence_keeps_none_of_a_long_pass_alive(decoders):
    decoder = decoders(RECURRENT, "mlx")
    cache = filled(decoder, random_tokens(200))
    channels = decoder.config.layers[0].channels
    before = mx.get_active_memory()
    cache.layers[0], cache.checkpoints = None, ()
    assert 0 < before - mx.get_active_memory() < 200 * channels * 4


@pytest.mark.filterwarnings("ignore:The answer was cut off")
def test_a_cached_prompt_holds_no_more_memory_than_it_counts(tiny):
    """Its checkpoints and forks are copies, not views of buffers that have since been replaced."""
    pair = tiny("gemma3", kernels="mlx")
    pair.ask(None, "Hello", max_tokens=3)
    prefixes = pair.model.create_engine().resources.prefixes
    gc.collect()
    mx.synchronize()
    counted, before = prefixes.nbytes, mx.get_active_memory()
    prefixes.trim(0)
    assert 0 < before - mx.get_active_memory() < 1.1 * counted
