"""A server that the suite starts on loopback, talks to in JSON, and stops."""

import json
import os
import signal
import socket
import subprocess
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from http import HTTPStatus
from http.client import HTTPConnection
from tempfile import TemporaryFile
from typing import Any

from vischat_conformance.errors import BadResult

HOST = "127.0.0.1"
POLL_SECONDS = 0.1
STOP_SECONDS = 10
LOG_TAIL = 600  # characters of the server's output that an error quotes


class Refused(BadResult):
    """The server answered with an error status."""


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


class Server:
    """The process of `command`, which is to listen on `port`. No request waits over `timeout`."""

    def __init__(self, command: Sequence[str], port: int, timeout: float) -> None:
        self.port, self.timeout = port, timeout
        self._log = TemporaryFile()  # noqa: SIM115 (`stop` closes it)
        # In a session of its own, so that `stop` also reaches what a wrapper script started.
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def request(self, path: str, body: Any = None) -> Any:
        """GET, or POST `body`, once the server has loaded. Raises BadResult on any failure."""
        deadline = time.monotonic() + self.timeout
        while self._process.poll() is None:
            if time.monotonic() > deadline:
                raise BadResult(f"the server gave no answer in {self.timeout:g} s{self._output()}")
            with suppress(ConnectionError, TimeoutError):
                status, answer = self._exchange(path, body)
                if status == HTTPStatus.OK:
                    return json.loads(answer)
                if status != HTTPStatus.SERVICE_UNAVAILABLE:  # which means "still loading"
                    raise Refused(f"the server answered {path} with {status}: {answer[:LOG_TAIL]}")
            time.sleep(POLL_SECONDS)
        raise BadResult(f"the server exited with code {self._process.returncode}{self._output()}")

    def _exchange(self, path: str, body: Any) -> tuple[int, str]:
        with closing(HTTPConnection(HOST, self.port, timeout=self.timeout)) as connection:
            if body is None:
                connection.request("GET", path)
            else:
                headers = {"Content-Type": "application/json"}
                connection.request("POST", path, json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, response.read().decode(errors="replace")

    def _output(self) -> str:
        self._log.seek(0)
        text = " ".join(self._log.read().decode(errors="replace").split())
        return f"; its output ends: {text[-LOG_TAIL:]}" if text else ""

    def stop(self) -> None:
        if os.name == "posix":
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(STOP_SECONDS)
        self._process.kill()
        self._process.wait()
        self._log.close()
