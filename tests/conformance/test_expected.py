"""Expected failures and named deviations."""

import pytest

from support.conformance_runs import run_cases
from vischat_conformance.adapters.mlx_vischat import MlxVischat
from vischat_conformance.deviations import DEVIATIONS
from vischat_conformance.suite import Suite


@pytest.fixture
def check(command, export, wide):
    """Checks an export whose wide case lacks its positions."""
    (wide / "positions.npy").unlink()

    def with_file(text, *cases, encoding="utf-8"):
        path = export / "known.txt"
        path.write_bytes(text.encode(encoding))
        return command("check", export, *cases, "--expected-failures", path)

    return with_file


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_expected_failure_is_counted_apart_from_the_passes(check, encoding):
    result = check("qwen3vl/wide  geometry # später\r\n\r\n# a comment\r\n", encoding=encoding)
    assert result.exit_code == 0
    assert "1 passed, 0 failed, 1 failed as expected" in result.stdout


def test_an_entry_covers_only_its_stages(check, wide):
    (wide / "logits.npy").unlink()
    result = check("qwen3vl geometry")
    assert result.exit_code == 1
    assert "qwen3vl/wide: failed at end-to-end" in result.stdout


@pytest.mark.parametrize(
    ("entry", "why"),
    [
        ("qwen3vl/second-turn", "no longer fails"),
        ("qwen3vl/wide rows", "no longer fails"),
        ("qwen9", "matches no case"),
    ],
)
def test_a_stale_entry_is_reported(check, entry, why):
    result = check(f"qwen3vl/wide geometry\n{entry}")
    assert result.exit_code == 1
    assert f"line 2: {entry.split()[0]} {why}" in result.stdout


def test_an_entry_for_cases_that_did_not_run_is_not_stale(check):
    assert check("qwen3vl/wide\ngemma3", "qwen3vl/second-turn").exit_code == 0


def test_expecting_everything_to_fail_is_no_pass(check, export):
    for result in export.glob("results/*/*/*.npy"):
        result.unlink()
    assert check("*").exit_code == 1


def test_a_misspelt_stage_is_refused(check):
    result = check("qwen3vl geomtry")
    assert result.exit_code == 1
    assert "line 1: 'geomtry' is not a stage" in result.stderr


@pytest.mark.parametrize("deviation", DEVIATIONS)
def test_a_deviation_passes_only_when_it_is_declared(deviation):
    case = next(case.id for case in Suite().cases if deviation in case.deviations)
    backend = MlxVischat("host")
    (declared,) = run_cases(case, backend=backend).outcomes
    assert (declared.status, declared.deviation) == ("passed", deviation)

    backend.deviations = ()
    (undeclared,) = run_cases(case, backend=backend).outcomes
    assert undeclared.status == "failed"
    assert f"declare the deviation {deviation}" in undeclared.first_fault.message
