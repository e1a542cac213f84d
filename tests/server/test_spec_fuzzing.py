import subprocess
import sys

import pytest

from support.live_server import live_server

CHECKS = (
    "not_a_server_error,status_code_conformance,content_type_conformance,"
    "response_schema_conformance"
)


@pytest.mark.slow
def test_schemathesis_finds_no_500_and_no_undocumented_reply(pair, tmp_path):
    with live_server(pair, max_tokens=8) as url:
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{url}/openapi.json"]
        command += ["--checks", CHECKS, "--max-examples", "50", "--seed", "1", "--no-color"]
        command += ["--request-timeout", "300"]  # One case is a decision with 256 contexts.
        command += ["--exclude-path", "/decision"]  # /v1/decision is the same operation.
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    print(run.stdout, run.stderr)
    assert run.returncode == 0
    assert "generated" in run.stdout
