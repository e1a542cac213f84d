"""`run`, `list` and the pytest entry, with adapters that misbehave."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mlx_vischat import load_image_rgb
from vischat_conformance import Suite

UNSUPPORTED = """
class Backend:
    def describe(self):
        return "nothing yet"

    def load(self, *arguments):
        raise NotImplementedError("no GGUF reader")
"""


@pytest.fixture
def adapter_folder(tmp_path, monkeypatch):
    (tmp_path / "unsupported.py").write_text(UNSUPPORTED)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path


def test_run_names_the_kernels_and_the_deviation(command):
    result = command("run", "qwen25omni/wide", "-o", "kernels=mlx", "-o", "dtype=half")
    assert result.exit_code == 0
    for text in ("mlx kernels, float16", "Profile: half", "Deviation omni-markers", "1 passed"):
        assert text in result.stdout


def test_unsupported_is_a_failure(command, adapter_folder):
    result = command("run", "smolvlm/wide", "--backend", "unsupported:Backend")
    assert result.exit_code == 1
    assert "the pair did not load (unsupported: no GGUF reader)" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "gemma9"], "No case matches 'gemma9'"),
        (["run", "--backend", "absent:Backend"], "No module named 'absent'"),
        (["run", "--backend", "unsupported:__name__"], "no describe() method"),
        (["run", "-o", "kernels=cuda"], "'mlx' or 'host'"),
        (["run", "--golden", "nowhere"], "manifest.json cannot be read"),
        (["run", "--expected-failures", "nothing.txt"], "nothing.txt cannot be read"),
        (["run", "--html", "."], "is a folder"),
        (["run", "--json", "smolvlm/wide", "gemma3/tiny"], "smolvlm/wide names a case"),
        (["run", "--html", "smolvlm", "gemma3/tiny"], "smolvlm names a case"),
        (["check", "."], "cases.json cannot be read"),
        (["dump", "."], "name a new folder"),
        (["dump", "new", *["unsupported.py"] * 3], "not a whole vision mmproj"),
    ],
)
def test_bad_input_gets_one_clear_line(command, adapter_folder, arguments, message):
    result = command(*arguments)
    assert result.exit_code == 1
    assert message in result.stderr
    assert len(result.stderr.splitlines()) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--backend", "unsupported"], "module:object"),
        (["run", "-o", "kernels"], "key=value"),
        (["run", "--profile", "halff"], "'halff'"),
        (["check", ".", "--profile", "halff"], "'halff'"),
        (["run", "--stages", "tokens,row"], "'row'"),
        (["run", "--deviation", "mine"], "'mine'"),
        (["export", "new", "--deviation", "mine"], "'mine'"),
    ],
)
def test_wrong_usage_exits_with_2(command, adapter_folder, arguments, message):
    result = command(*arguments)
    assert (result.exit_code, message in result.stderr) == (2, True)


@pytest.mark.parametrize(("verb", "name"), [("dump", "manifest.json"), ("export", "cases.json")])
@pytest.mark.parametrize("text", ['{"format": 1, "cases": []}', "[]", ""])
def test_a_strangers_file_of_the_same_name_is_kept(command, tmp_path, verb, name, text):
    (tmp_path / name).write_text(text)
    result = command(verb, tmp_path)
    assert (result.exit_code, "name a new folder" in result.stderr) == (1, True)
    assert [path.read_text() for path in tmp_path.iterdir()] == [text]


def test_dump_without_a_picture_is_wrong_usage(command, pair_files, tmp_path):
    assert command("dump", tmp_path, *pair_files("smolvlm")).exit_code == 2


def test_list_shows_every_pair_with_its_projector_and_cases(command):
    shown = command("list").stdout
    lines = [line.split()[:2] for line in shown.splitlines()]
    assert all([name, entry.projector] in lines for name, entry in Suite().pairs.items())
    for text in ("Qwen2.5-Omni", "Qwen3-Omni", "second-turn"):
        assert text in shown


def test_the_suite_works_without_the_engine_or_llama_cpp(export, tmp_path):
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["mlx", "mlx_vischat", "llama_cpp", "pytest", "jinja2"]))
from vischat_conformance.cli import app
for words in (["export", "new", "gemma3"], ["check", {str(export)!r}], ["run"], ["dump", "out"]):
    print("exit", app(words, standalone_mode=False) or 0)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    codes = [line for line in done.stdout.splitlines() if line.startswith("exit")]
    assert codes == ["exit 0", "exit 0", "exit 1", "exit 1"]
    assert "use `export` and `check`" in done.stderr
    assert "pip install '.[reference]'" in done.stderr


def test_the_pytest_entry_gives_each_case_its_outcome(adapter_folder):
    (adapter_folder / "known.txt").write_text("smolvlm/tall # later")
    (adapter_folder / "test_theirs.py").write_text("""
from unsupported import Backend
from vischat_conformance.adapters.mlx_vischat import MlxVischat
from vischat_conformance.pytest_entry import conformance_test

options = {"cases": ["smolvlm/wide", "smolvlm/tall"], "expected_failures": "known.txt"}
test_bad = conformance_test(Backend(), **options)
test_good = conformance_test(MlxVischat("host"), **options)
""")
    done = subprocess.run([sys.executable, "-m", "pytest", "-v"], capture_output=True, text=True)
    for line in (
        "test_bad[smolvlm/wide] FAILED",
        "test_bad[smolvlm/tall] XFAIL",
        "test_good[smolvlm/wide] PASSED",
        "test_good[smolvlm/tall] FAILED",
        "smolvlm/tall no longer fails",
    ):
        assert line in done.stdout


@pytest.mark.parametrize(
    ("method", "body", "code", "message"),
    [
        ("describe", "1 / 0", 0, "describe() failed (ZeroDivisionError"),
        ("load", "sys.exit(0)", 1, "did not load (the adapter called sys.exit(0))"),
        ("load", "return SimpleNamespace(encode=lambda *_: sys.exit(0))", 1, "sys.exit(0)"),
        ("__init__", "sys.exit(0)", 1, "did not load (SystemExit"),
    ],
)
def test_an_adapter_cannot_end_the_run(command, adapter_folder, method, body, code, message):
    (adapter_folder / "rude.py").write_text(f"""
import sys
from types import SimpleNamespace
from vischat_conformance.adapters.mlx_vischat import MlxVischat

class Backend(MlxVischat):
    def {method}(self, *arguments):
        {body}
""")
    sys.modules.pop("rude", None)
    result = command("run", "smolvlm/tiny", "--backend", "rude:Backend", "--json", "r.json")
    assert result.exit_code == code
    if method == "__init__":
        assert message in result.stderr
    else:
        assert message in (adapter_folder / "r.json").read_text()


def test_the_report_gives_the_limits_of_a_quantised_pair(command, adapter_folder):
    suite = Suite()
    case = next(case for case in suite.cases if suite.pairs[case.pair].weights == "packed")
    options = ("--backend", "unsupported:Backend", "--profile", "half", "--html", "r.html")
    shown = command("run", "smolvlm/tiny", case.id, *options).stdout
    for report in (shown, (adapter_folder / "r.html").read_text()):
        assert "Limits: rows 1.5%, logits 5.0%." in report
        assert f"18.0%, looser than half for the quantised weights of {case.pair}." in report


def test_dump_reads_heic_without_the_engine(tmp_path):
    script = "import sys; from vischat_conformance.pictures import *; write_plain(*sys.argv[1:])"
    heic = Path(__file__).parents[1] / "media/data/turned.heic"
    subprocess.run([sys.executable, "-c", script, heic, tmp_path / "plain.png"], check=True)
    with Image.open(tmp_path / "plain.png") as plain:
        assert np.array_equal(plain, load_image_rgb(heic).pixels)
