"""`dump`, and llama.cpp as a backend."""

import re

import numpy as np
import pytest
from PIL import Image

from support.conformance_runs import run_cases
from vischat_conformance import Suite
from vischat_conformance.backend import load_backend
from vischat_conformance.dump import dump_built_in
from vischat_conformance.pairs import PAIRS
from vischat_conformance.pictures import draw

pytestmark = pytest.mark.reference


@pytest.fixture(autouse=True)
def _needs_llama_cpp():
    pytest.importorskip("llama_cpp")


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}


def test_llama_cpp_with_its_defaults_passes_the_half_profile():
    report = run_cases(backend=load_backend("llama.cpp"))
    assert (report.profile, report.summary) == ("half", f"{len(Suite().cases)} passed, 0 failed")


def test_a_dump_repeats_byte_for_byte_and_the_engine_passes_it(command, tmp_path):
    assert command("dump", tmp_path / "first").exit_code == 0
    dump_built_in(tmp_path / "second", print)
    assert contents(tmp_path / "first") == contents(tmp_path / "second")
    assert run_cases(suite=Suite(tmp_path / "first")).ok


def test_cases_dumped_apart_make_the_folder_of_one_dump(command, tmp_path):
    cases = ["smolvlm/tiny", "gemma3/tiny", "smolvlm/wide"]
    for case in cases:
        assert command("dump", tmp_path / "apart", "--only", case).exit_code == 0
    dump_built_in(tmp_path / "together", print, cases)
    assert contents(tmp_path / "apart") == contents(tmp_path / "together")


@pytest.mark.parametrize(
    ("name", "options", "weights"),
    [
        ("qwen25omni", [], "float"),
        ("smolvlm-q8_0", [], "packed"),
        ("qwen25vl-q5_0", ["--max-image-tokens", "9"], "packed"),
        ("gemma4e-q6_k", ["--samples", "--steps", "2"], "lossy"),
        ("gemma3-q4_0", ["--no-twin"], "lossy"),
    ],
)
def test_a_users_own_pair_in_two_commands(command, pair_files, tmp_path, name, options, weights):
    pictures = [tmp_path / "my photo.jpg", tmp_path / "my photo.webp"]
    for seed, picture in enumerate(pictures):
        Image.fromarray(draw(150, 90, seed)).save(picture)
    folder = tmp_path / "golden"
    dumped = command("dump", folder, *pair_files(name), *pictures, *options)
    assert dumped.exit_code == 0, dumped.stderr
    assert Suite(folder).pairs[name].weights == weights
    assert sorted(tmp_path.iterdir()) == [folder, *pictures]

    result = command("run", "--golden", folder)
    assert result.exit_code == 0, result.stdout
    assert "3 passed" in result.stdout


def test_a_failed_dump_leaves_earlier_goldens_whole(command, pair_files, tmp_path):
    (decoder, mmproj), picture = pair_files("smolvlm"), Suite().picture("wide.png")
    command("dump", tmp_path, decoder, mmproj, picture)
    before = contents(tmp_path)
    for files, message in (
        ((mmproj, decoder, picture), "decoder first"),
        ((picture, mmproj, picture), "as a GGUF file"),
        ((pair_files("gemma3")[0], mmproj, picture), "mismatch"),
        ((decoder, mmproj, decoder), "cannot be read as a picture"),
    ):
        result = command("dump", tmp_path, *files)
        assert (result.exit_code, message in result.stderr) == (1, True), result.stderr
    assert contents(tmp_path) == before != {}


@pytest.mark.parametrize("name", [name for name in PAIRS if name.endswith("-routing")])
def test_no_choice_of_experts_is_close_enough_for_rounding_to_change(name, pair_files, monkeypatch):
    scores = re.compile(rb"(ffn_moe_logits)-(\d+)")
    monkeypatch.setattr("vischat_conformance.adapters.ggml_tap.LAYER_OUTPUT", scores)
    spec, suite, seen = PAIRS[name].decoder, Suite(), []
    golden = suite.golden(suite.case(name))
    pair = load_backend("llama.cpp", ["precision=float32"]).load(*pair_files(name), None, None)
    session = pair.start(lambda _, rows: seen.extend(rows.reshape(-1, spec.experts)))
    for tokens in (golden["tokens"], *golden["step_tokens"][:, None]):
        session.feed([tokens.tolist()])
    assert np.diff(np.sort(seen))[:, -spec.experts_used].min() > 0.015
