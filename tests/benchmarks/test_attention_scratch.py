"""The memory that each family's largest picture takes to encode, at published head counts.

Scores grow with heads and patches, not with the head size, so that is cut to 4 to save time.
The figures cover the whole pass, of which attention scratch is a part.
"""

import json
import sys
from dataclasses import replace

import pytest

from mlx_vischat.api.loading import load_vision_embedder
from support.process_memory import measure, run_script
from support.published import PUBLISHED
from vischat_conformance.pairs import PAIRS, write_pair
from vischat_conformance.pictures import draw

pytestmark = pytest.mark.bench

LIMIT, HEAD_SIZE = 2e9, 4
# (A picture that fills the family's budget, the rows that it becomes.) Other sizes of each
# family, and the Omni models, have one of these towers.
LARGEST = {
    "gemma3-4b": ((896, 896), 256),
    "gemma4-e2b": ((1920, 1344), 1120),
    "gemma4-12b": ((1920, 1344), 1120),
    "gemma4-31b": ((1920, 1344), 1120),
    "qwen25vl-3b": ((1792, 1792), 4096),
    "qwen3vl-30b": ((2048, 2048), 4096),
    "smolvlm2-2.2b": ((1536, 1536), 17 * 81),
}


def encode_and_measure(mmproj, kernels, name):
    embedder = load_vision_embedder(mmproj, kernels=kernels, dtype="float32")
    (width, height), rows = LARGEST[name]
    assert embedder.count_tokens(3 * width, 3 * height) <= rows
    picture = embedder.prepare(draw(width, height, seed=0))
    (soft,), figures = measure(lambda: embedder.encode_prepared([picture]))
    assert len(soft.rows) == rows
    return figures


@pytest.mark.parametrize("kernels", ["host", "mlx"])
@pytest.mark.parametrize("name", LARGEST)
def test_the_largest_picture_needs_under_2_gb(benchmark, tmp_path, name, kernels):
    tower = PUBLISHED[name].tower
    # A windowed tower needs a second layer, to have one that sees the whole picture.
    layers = min(tower.layers, tower.full_attention_every or 1)
    tower = replace(tower, layers=layers, width=(tower.heads or 16) * HEAD_SIZE, ffn=32, types=())
    _, mmproj = write_pair(replace(PAIRS["smolvlm"], tower=tower), tmp_path)

    figures = benchmark.pedantic(run_script, (__file__, mmproj, kernels, name), rounds=1)

    peaks = {peak: figures[peak] for peak in ("rss_peak", "mlx_peak")}
    benchmark.extra_info |= {f"{peak} MB": size // 10**6 for peak, size in peaks.items()}
    print(name, kernels, benchmark.extra_info)
    assert max(peaks.values()) < LIMIT


if __name__ == "__main__":
    print(json.dumps(encode_and_measure(*sys.argv[1:])))
