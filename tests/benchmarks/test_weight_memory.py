"""What Q4_K_M weights take on the `mlx` kernels in half precision, against the file's size.

The figures are net of the interpreter, the file's metadata and the tokenizer.
"""

import json
import sys
import tempfile
from dataclasses import replace

import pytest

from mlx_vischat.decoder.config import read_config
from mlx_vischat.decoder.model import Decoder
from mlx_vischat.kernels import Kernels
from mlx_vischat.kernels.device import set_memory_limits
from mlx_vischat.weights.gguf_file import GGUFFile
from mlx_vischat.weights.loader import Weights, weight_bytes
from support.full_size import FULL_SIZE
from support.process_memory import measure, run_script
from support.published import PUBLISHED
from vischat_conformance.pairs import write_pair

pytestmark = pytest.mark.bench

RESIDENT_LIMIT, PEAK_TO_RESIDENT_LIMIT = 1.3, 1.1
DEPTHS = {
    "qwen3vl-2b": {},
    "qwen3vl-4b": {"layers": 36},
    # At its full depth, the per-layer table is over half of the file, and stays there.
    "gemma4-e2b": {"layers": 35, "global_every": 5, "shared_layers": 20},
    "gemma4-26b": {"layers": 4},
    "qwen3vl-30b": {"layers": 4},
}


def load_and_measure(path):
    file, kernels = GGUFFile(path), Kernels("half")
    set_memory_limits()
    _, figures = measure(lambda: Decoder(Weights(file, kernels), read_config(file)))
    return figures | {"file": file.nbytes, "estimate": weight_bytes(file, kernels)}


@pytest.mark.parametrize("name", DEPTHS)
def test_weights_stay_near_the_size_of_the_file(benchmark, name):
    spec = (FULL_SIZE | PUBLISHED)[name]
    spec = replace(spec, decoder=replace(spec.decoder, **DEPTHS[name]))
    with tempfile.TemporaryDirectory() as folder:
        decoder, _ = write_pair(spec, folder)
        figures = benchmark.pedantic(run_script, (__file__, decoder), rounds=1)

    size, seconds = figures.pop("file"), figures.pop("seconds")
    ratios = {measured: round(held / size, 3) for measured, held in figures.items()}
    benchmark.extra_info |= ratios | {"MB": size // 10**6, "MB/s": round(size / 1e6 / seconds)}
    print(name, benchmark.extra_info)
    assert max(ratios["rss"], ratios["mlx"]) <= RESIDENT_LIMIT
    assert all(ratios[f"{k}_peak"] <= PEAK_TO_RESIDENT_LIMIT * ratios[k] for k in ("rss", "mlx"))
    assert ratios["estimate"] == pytest.approx(ratios["mlx"], rel=0.02)


if __name__ == "__main__":
    print(json.dumps(load_and_measure(sys.argv[1])))
