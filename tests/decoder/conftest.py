import functools

import pytest

from support.passes import load_decoder


@pytest.fixture(scope="session")
def decoders(pair_files):
    """decoders(name, kernels) gives a tiny pair's decoder, shared between tests."""
    return functools.cache(lambda name, *options: load_decoder(pair_files(name)[0], *options))
