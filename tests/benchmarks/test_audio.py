"""Encoding 30 seconds of sound at published widths, beside llama.cpp with its default settings."""

import os
import statistics
import time

import numpy as np
import pytest

import mlx_vischat as vc
from support.published_audio import PROJECTORS, published_audio
from vischat_conformance import sounds
from vischat_conformance.backend import MEDIA_MARKER
from vischat_conformance.pairs import write_pair

pytestmark = pytest.mark.bench

ROUNDS = int(os.environ.get("BENCH_ROUNDS", "3"))
MOST_LAYERS = int(os.environ.get("BENCH_LAYERS", "32"))
TARGET = 1.5


def llama_cpp_encoder(files, samples):
    """Without the conformance adapter's callback, which would split llama.cpp's graph."""
    llama = pytest.importorskip("llama_cpp")
    mtmd = pytest.importorskip("llama_cpp.mtmd_cpp")
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(bytes(files[0]), llama.llama_model_default_params())
    settings = mtmd.mtmd_context_params_default()
    settings.use_gpu = settings.warmup = settings.print_timings = False
    settings.n_threads = os.cpu_count()
    context = mtmd.mtmd_init_from_file(bytes(files[1]), model, settings)
    marker = MEDIA_MARKER.encode()

    def encode():
        bitmap = mtmd.mtmd_bitmap_init_from_audio(len(samples), np.ctypeslib.as_ctypes(samples))
        chunks, text = (
            mtmd.mtmd_input_chunks_init(),
            mtmd.mtmd_input_text(marker, len(marker), 0, 1),
        )
        assert not mtmd.mtmd_tokenize(
            context, chunks, text, (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap), 1
        )
        rows = 0
        for index in range(mtmd.mtmd_input_chunks_size(chunks)):
            chunk = mtmd.mtmd_input_chunks_get(chunks, index)
            if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_AUDIO:
                assert not mtmd.mtmd_encode_chunk(context, chunk)
                rows += mtmd.mtmd_input_chunk_get_n_tokens(chunk)
        return rows

    return encode


@pytest.mark.parametrize("projector", PROJECTORS)
def test_thirty_seconds_beside_llama_cpp(tmp_path, benchmark, projector):
    files = write_pair(published_audio(projector, MOST_LAYERS), tmp_path)
    samples = sounds.synthesise(30 * sounds.RATE, 0.5, seed=0).astype(np.float32)
    sound = vc.Audio(samples, sounds.RATE)
    embedder = vc.load_audio_embedder(files[1], kernels="host")
    embedder.tower  # noqa: B018 - loading is not timed
    engines = {
        "mlx-vischat": lambda: len(embedder.encode_audio(sound)),
        "llama.cpp": llama_cpp_encoder(files, samples),
    }
    seconds, rows = {name: [] for name in engines}, set()

    def one_round():
        for name, encode in engines.items():
            started = time.perf_counter()
            rows.add(encode())
            seconds[name].append(time.perf_counter() - started)

    benchmark.pedantic(one_round, rounds=ROUNDS)
    files[1].unlink()
    ours, theirs = map(statistics.median, seconds.values())
    print(f"{projector}: {ours:.3f} s against llama.cpp's {theirs:.3f} s, {theirs / ours:.2f}x")
    assert len(rows) == 1
    assert theirs / ours >= TARGET
