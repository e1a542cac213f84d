import pytest

from support.live_server import live_server
from support.serving import Passes, client_of


@pytest.fixture(scope="session")
def pair(tiny):
    return tiny("qwen3vl")


@pytest.fixture(scope="session")
def url(pair):
    with live_server(pair) as url:
        yield url


@pytest.fixture(scope="session")
def client(url):
    with client_of(url) as client:
        yield client


@pytest.fixture
def passes(pair, monkeypatch):
    return Passes(pair.model.decoder, monkeypatch)
