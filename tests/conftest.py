import functools
import os
from pathlib import Path

import pytest
from hypothesis import settings

import mlx_vischat as vc
from mlx_vischat.decoder.model import Decoder
from mlx_vischat.engine.drafts import PassCosts
from vischat_conformance.pairs import build_pair

# The newest GPUs would multiply float32 with a 10-bit mantissa. MLX reads this once.
os.environ.setdefault("MLX_ENABLE_TF32", "0")
os.environ.pop("VISCHAT_MODEL", None)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def llama_source():
    """llama.cpp's source tree, which holds real vocabularies and chat templates."""
    source = os.environ.get("LLAMA_CPP_SOURCE")
    if not source:
        pytest.skip("LLAMA_CPP_SOURCE is not set; `make test-reference` sets it")
    return Path(source)


@pytest.fixture(scope="session")
def pair_files(tmp_path_factory):
    """pair_files(name) gives a tiny pair's (decoder, mmproj), alone in their folder."""
    return functools.cache(lambda name: build_pair(name, tmp_path_factory.mktemp(name)))


_LOADED = []


@pytest.fixture(scope="session")
def tiny(pair_files):
    """tiny(name, **options) gives a loaded tiny pair, shared between tests."""

    @functools.cache
    def load(name, kernels="host", dtype="float32", **options):
        # Drafts follow the machine's speed, and would change the passes that tests count.
        options.setdefault("draft", "off")
        _LOADED.append(vc.load(*pair_files(name), kernels=kernels, dtype=dtype, **options))
        return _LOADED[-1]

    return load


@pytest.fixture(autouse=True)
def _empty_caches():
    """No test meets the prompts and pictures of another."""
    yield
    for pair in _LOADED:
        pair.model.clear_cache()


@pytest.fixture
def rows_fed(monkeypatch):
    """The rows of each decoder pass."""
    counts, run = [], Decoder.__call__

    def counting(decoder, segments, trace=None):
        counts.append(sum(map(len, segments)))
        return run(decoder, segments, trace)

    monkeypatch.setattr(Decoder, "__call__", counting)
    return counts


@pytest.fixture
def untimed_drafts(monkeypatch):
    """Drafts are planned by the prior costs alone, so the machine's speed can't change them."""
    monkeypatch.setattr(PassCosts, "record", lambda *_: None)
