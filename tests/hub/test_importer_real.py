import json
from pathlib import Path

import pytest

from mlx_vischat.hub.resolve import DEFAULT_MODEL, resolve_pair
from support.gguf_fingerprint import fingerprint

RECORDS = Path(__file__).with_name("converter_output")


@pytest.mark.real
@pytest.mark.parametrize("repo", ["HuggingFaceTB/SmolVLM-256M-Instruct", DEFAULT_MODEL])
def test_a_fresh_import_equals_what_llama_cpps_converter_writes(repo, tmp_path, monkeypatch):
    monkeypatch.setenv("VISCHAT_CACHE", str(tmp_path))
    recorded = json.loads((RECORDS / f"{repo.partition('/')[2]}.json").read_text())
    files = resolve_pair(repo)
    try:
        assert fingerprint(files.decoder) == recorded["decoder"]
        assert fingerprint(files.mmproj) == recorded["mmproj"]
    finally:  # pytest keeps the folders of its last three runs
        files.decoder.unlink()
        files.mmproj.unlink()
