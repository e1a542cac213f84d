import json
import re
import signal
import socket
import subprocess
import sys

import pytest

from mlx_vischat.cli.app import main
from support.serving import CHAT, call, long_chat, receive, send, wait_until

KEY = {"Authorization": "Bearer s3cret"}


def test_it_serves_on_loopback_until_ctrl_c(pair_files):
    command = [sys.executable, "-m", "mlx_vischat", "serve", "-m", pair_files("qwen3vl")[0]]
    command += ["--port", "0", "--api-key", "s3cret", "--no-ui", "--max-images", "3", "--json"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", process.stderr.readline())[0]
            address = json.loads(process.stdout.readline())
            assert address["url"] == url == f"http://{address['host']}:{address['port']}"
            assert [call(url, path).status for path in ("/health", "/props", "/")] == [
                200,
                401,
                404,
            ]
            assert call(url, "/props", None, KEY).json["limits"]["images"] == 3
            connection = send(url, CHAT, long_chat(8000), KEY)
            wait_until(lambda: call(url, "/props", None, KEY).json["requests"]["running"])
            process.send_signal(signal.SIGINT)
            receive(connection).refusal(503)
            assert process.wait(60) == 0
            assert all(re.search(r" (GET|POST) /\S* \d{3} ", line) for line in process.stderr)
        finally:
            process.kill()


def test_a_port_in_use_is_reported_before_the_model_is_sought(tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit) as ended:
        main(["serve", "-m", str(tmp_path / "none.gguf"), "--port", str(taken.getsockname()[1])])
    assert ended.value.code == 1
    assert re.fullmatch(
        r"error: Port \d+ on 127.0.0.1 is in use.*--port.\n", capsys.readouterr().err
    )


def test_other_commands_do_not_import_the_web_framework():
    check = "import sys, mlx_vischat.cli.app; sys.exit('starlette' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
