import json

import pytest
from typer.testing import CliRunner

from mlx_vischat.cli.app import app
from mlx_vischat.errors import MemoryLimitError
from mlx_vischat.hub.fit import check_memory, memory_budget
from mlx_vischat.kernels import select_kernels
from mlx_vischat.weights.gguf_file import GGUFFile

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def files(pair_files):
    return [GGUFFile(path) for path in pair_files("qwen3vl")]


@pytest.fixture
def offer(monkeypatch):
    return lambda count: monkeypatch.setenv("VISCHAT_MEMORY_GB", str((count + 0.5) / 1e9))


def test_the_cache_is_counted_for_the_context_asked_for(files):
    keys, kernels = files[0].metadata, select_kernels("mlx", "half")
    layers, heads, size = (
        keys[f"qwen3vl.{key}"]
        for key in ("block_count", "attention.head_count_kv", "attention.key_length")
    )
    assert memory_budget(files, kernels, 1000).cache == 1000 * layers * 2 * heads * size * 2


def test_weights_that_leave_no_room_get_a_warning_and_too_many_an_error(files, offer):
    kernels = select_kernels("mlx", "half")
    budget = memory_budget(files, kernels)
    assert min(budget.weights, budget.cache, budget.scratch) > 0

    offer(budget.needed + 5000)
    check_memory(files, kernels)
    assert memory_budget(files, kernels).spare == 5000
    with pytest.warns(RuntimeWarning, match="KV cache of 100,000 tokens"):
        check_memory(files, kernels, 100_000)

    offer(budget.weights)
    with pytest.warns(RuntimeWarning, match="barely fits.*scratch.*--max-image-tokens"):
        check_memory(files, kernels)
    assert memory_budget(files, kernels).spare == 0

    offer(budget.weights - 1)
    with pytest.raises(MemoryLimitError):
        check_memory(files, kernels)


def test_inspect_reads_the_same_plans(files, monkeypatch):
    monkeypatch.setenv("VISCHAT_KERNELS", "mlx")
    arguments = ["inspect", str(files[0].path), "--dtype", "bfloat16", "--json"]
    report = json.loads(CliRunner().invoke(app, arguments).stdout)
    budget = memory_budget(files, select_kernels("mlx", "bfloat16"))
    assert report["memory"]["weights_bytes"] == budget.weights
    assert report["memory"]["needed_bytes"] == budget.needed
    assert report["decoder"]["exact_weights"] and "bfloat16" in report["mmproj"]["held_as"]
