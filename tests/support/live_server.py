"""A real server for a loaded pair or a list of ServedModels, on a free loopback port."""

import threading
from contextlib import contextmanager

from mlx_vischat.server.app import Server, listen, url_of
from mlx_vischat.server.service import Service
from mlx_vischat.server.settings import Settings


@contextmanager
def live_server(pair, temperature=0, socket_options=(), **settings):
    """Yields the base URL. The settings are the fields of `Settings`, but greedy by default."""
    with serving(
        Service(pair, Settings(temperature=temperature, **settings)), socket_options
    ) as url:
        yield url


@contextmanager
def serving(service, socket_options=()):
    """As `live_server`, for a test that looks into the service."""
    server = Server(service)
    with listen("127.0.0.1", 0) as listener:
        for option in socket_options:
            listener.setsockopt(*option)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        url = url_of(listener)
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()
            assert service.close(60), "the model thread did not end"
