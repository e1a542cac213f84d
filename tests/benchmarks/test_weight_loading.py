"""What it costs the `mlx` kernels to load each quant type: the calling thread's time, and bytes.

Repacking is in MLX operations, which a Mac runs on its GPU. Here they run on MLX's own CPU
thread, so the calling thread's CPU time is what a Mac's CPU would spend.
"""

import tempfile
import time
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import dequantize
from mlx.utils import tree_flatten

from mlx_vischat.decoder.config import read_config
from mlx_vischat.decoder.model import Decoder
from mlx_vischat.kernels import Kernels
from mlx_vischat.kernels.device import set_memory_limits
from mlx_vischat.kernels.mlx.sub_blocks import FORMATS
from mlx_vischat.weights.gguf_file import GGUFFile
from mlx_vischat.weights.loader import Weights
from support.published import PUBLISHED
from support.quant_blocks import seeded_rows, write_tensors
from vischat_conformance.pairs import write_pair

pytestmark = pytest.mark.bench

COPIES_LIMIT, SIZE_LIMIT = 3.0, 1.3


def thread_seconds(work):
    mx.clear_cache()
    start = time.thread_time()
    kept = work()
    seconds = time.thread_time() - start
    del kept
    return seconds


def test_loading_q4_k_m_costs_the_calling_thread_a_few_copies(benchmark):
    spec = PUBLISHED["qwen3vl-4b"]
    spec = replace(spec, decoder=replace(spec.decoder, layers=12))
    set_memory_limits()
    with tempfile.TemporaryDirectory() as folder:
        path, _ = write_pair(spec, folder)

        def load():
            file = GGUFFile(path)
            config = read_config(file)
            return thread_seconds(lambda: Decoder(Weights(file, Kernels("half")), config))

        copy = min(thread_seconds(lambda: np.fromfile(path, np.uint8)) for _ in range(3))
        loading, size = benchmark.pedantic(load, rounds=1), path.stat().st_size

    benchmark.extra_info |= {"MB": size // 10**6, "copy": copy, "copies": round(loading / copy, 2)}
    print(benchmark.extra_info)
    assert loading <= COPIES_LIMIT * copy


@pytest.mark.parametrize("shape", [(2048, 6144), (16, 768, 2048)], ids=["matrix", "experts"])
@pytest.mark.parametrize("name", [*(kind.name for kind in FORMATS), "MXFP4"])
def test_exact_in_float32_near_the_size_of_the_file(benchmark, tmp_path, name, shape):
    kind, rows = Type[name], seeded_rows(Type[name], 7, shape[-1])
    data = np.resize(rows, (*shape[:-1], rows.shape[1]))
    file = write_tensors(tmp_path / "w.gguf", {"w": (kind, data)})
    weights = Weights(file, Kernels("float32"))

    matrix = benchmark.pedantic(weights.matrix, (file.tensors["w"],), rounds=1)

    ratio = sum(array.nbytes for _, array in tree_flatten(matrix.parameters())) / file.nbytes
    benchmark.extra_info["size"] = round(ratio, 3)
    print(name, benchmark.extra_info)
    assert ratio <= SIZE_LIMIT
    x = mx.eye(shape[-1])[:4]
    columns = matrix(x) if len(shape) == 2 else matrix.routed(x, mx.full(4, 15, mx.uint32), True)
    expected = dequantize(data if len(shape) == 2 else data[15], kind)[:, :4]
    np.testing.assert_allclose(columns.T, expected, rtol=1e-6, atol=1e-6 * np.abs(expected).max())
