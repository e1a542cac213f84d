"""The goldens as data: what they cover, and what happens when they are damaged."""

import json
import shutil

import pytest

from support.conformance_runs import run_cases
from vischat_conformance import ConformanceError, Suite
from vischat_conformance.built_in import built_in_cases
from vischat_conformance.expected import Entry, ExpectedFailures
from vischat_conformance.pairs import PAIRS
from vischat_conformance.pairs.catalogue import FAMILIES


@pytest.fixture
def golden(tmp_path):
    for name in ("pictures", "views", "smolvlm"):
        shutil.copytree(Suite().folder / name, tmp_path / name)
    shutil.copy(Suite().folder / "manifest.json", tmp_path)
    return tmp_path


def edit_manifest(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text(encoding="utf-8"))
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


def test_the_goldens_are_those_of_the_present_cases():
    suite = Suite()
    assert suite.cases == [case for spec in PAIRS.values() for case in built_in_cases(spec)]
    assert suite.reference["commit"] == "f5e6915c2"


def test_every_family_has_every_kind_of_case():
    kinds = {"wide", "tall", "tiny", "strip", "two-pictures", "text-only", "second-turn"}
    for spec in FAMILIES:
        assert {case.name for case in Suite().select([spec.name])} >= kinds


def test_the_folder_is_small_and_holds_nothing_unlisted():
    folder = Suite().folder
    files = {path for path in folder.rglob("*.*") if not path.name.startswith(".")}
    listed = {m.parent / n for m in folder.rglob("manifest.json") for n in Suite(m.parent).hashes}
    assert {path.name for path in files - listed} == {"manifest.json"}
    assert sum(path.stat().st_size for path in files) < 45e6


@pytest.mark.parametrize("name", ["smolvlm/wide.npz", "pictures/wide.png"])
def test_a_changed_file_fails_even_where_failure_is_expected(golden, name):
    with (golden / name).open("ab") as file:
        file.write(b"\0")
    everything = ExpectedFailures((Entry("*", frozenset(), "", ""),))
    report = run_cases("smolvlm/wide", "smolvlm/tall", suite=Suite(golden), expected=everything)
    assert [outcome.status for outcome in report.outcomes] == ["failed", "passed"]
    assert "does not have the hash" in report.outcomes[0].describe()


def test_a_missing_golden_fails(golden):
    (outcome,) = run_cases("gemma3/wide", suite=Suite(golden)).outcomes
    assert "wide.npz cannot be read" in outcome.first_fault.message


def test_a_model_with_another_hash_fails(golden):
    edit_manifest(golden, lambda m: m["pairs"]["smolvlm"].update(mmproj_sha256="0" * 64))
    (outcome,) = run_cases("smolvlm/wide", suite=Suite(golden)).outcomes
    assert "mmproj-smolvlm.gguf does not have the hash" in outcome.first_fault.message


def test_a_users_pair_that_moved_is_found_in_the_models_folder(golden, pair_files):
    paths = {"decoder": "/gone/smolvlm.gguf", "mmproj": "/gone/mmproj-smolvlm.gguf"}
    edit_manifest(golden, lambda m: m["pairs"]["smolvlm"].update(paths))
    assert "--models" in run_cases("smolvlm/wide", suite=Suite(golden)).outcomes[0].describe()
    assert run_cases("smolvlm/wide", suite=Suite(golden, pair_files("smolvlm")[0].parent)).ok


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(format=4), "Upgrade mlx-vischat"),
        (lambda m: m.pop("format"), "cannot be read"),
        (lambda m: m.pop("cases"), "malformed"),
        (lambda m: m["cases"][0].update(name="../outside"), "not a plain file name"),
    ],
)
def test_a_bad_manifest_is_refused(golden, change, message):
    edit_manifest(golden, change)
    with pytest.raises(ConformanceError, match=message):
        Suite(golden)
