"""`export` and `check`, with results as other programs really write them."""

import json
import pickle
import shutil

import numpy as np
import pytest

from vischat_conformance.suite import Suite, sha256


@pytest.fixture
def verdict(command, export):
    """The exit code, and the wide case's failures by stage."""

    def check(*options):
        report = export / "report.json"
        code = command("check", export, "--json", report, *options).exit_code
        (case,) = (c for c in json.loads(report.read_text())["cases"] if c["id"] == "qwen3vl/wide")
        return code, {s["stage"]: s for s in case["stages"] if s["status"] != "passed"}

    return check


def rewrite(path, change):
    np.save(path, change(np.load(path)))


def test_an_export_holds_all_that_a_case_names(answered_export):
    listing = json.loads((answered_export / "cases.json").read_text())
    case = listing["cases"][1]
    assert [c["id"] for c in listing["cases"]] == ["qwen3vl/wide", "qwen3vl/second-turn"]
    assert sha256(answered_export / case["decoder"]) == Suite().pairs["qwen3vl"].decoder_sha256
    assert all((answered_export / t["pictures"][0]).is_file() for t in case["turns"])
    rows = np.load(answered_export / case["golden_rows"])
    assert len(rows) == sum(count for count, _, _ in case["golden_spans"])


def test_right_results_pass(verdict):
    assert verdict() == (0, {})


def test_any_byte_order_width_and_memory_order_will_do(verdict, wide):
    rewrite(wide / "rows.npy", lambda rows: np.asfortranarray(rows.astype(">f8")))
    rewrite(wide / "tokens.npy", lambda tokens: tokens.astype("<i2"))
    for layer in wide.glob("*_layer_*"):
        layer.unlink()
    assert verdict() == (0, {})


def _claim_terabytes(path):
    with path.open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (1 << 20, 1 << 20)}
        np.lib.format.write_array_header_1_0(file, header)


def _with_nan(rows):
    rows[3, 7] = np.nan
    return rows


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.unlink(), "no such .npy file"),
        (lambda path: rewrite(path, np.transpose), "shape (192, 28), not (28, 192)"),
        (lambda path: rewrite(path, np.ravel), "shape (5376,)"),
        (lambda path: rewrite(path, lambda rows: rows[0, 0]), "shape ()"),
        (lambda path: rewrite(path, _with_nan), "1 non-finite values, the first at [3, 7]"),
        (lambda path: rewrite(path, lambda rows: rows.astype(int)), "not floats"),
        (lambda path: rewrite(path, lambda rows: rows.astype(str)), "not floats"),
        (lambda path: rewrite(path, lambda rows: rows.astype(object)), "pickled"),
        (lambda path: path.write_bytes(pickle.dumps([1.0])), "pickled"),
        (lambda path: path.write_bytes(path.read_bytes()[:500]), "cut off"),
        (lambda path: path.write_text("0.1, 0.2"), "not a .npy file"),
        (lambda path: path.write_bytes(b""), "not a .npy file"),
        (_claim_terabytes, "cut off"),
        (lambda path: rewrite(path, np.zeros_like), "100.00% off"),
        (lambda path: rewrite(path, lambda rows: rows.astype(float) * 1e300), "off"),
    ],
)
def test_a_bad_result_fails_its_stage_with_its_cause(verdict, wide, spoil, cause):
    spoil(wide / "rows.npy")
    code, failures = verdict("--html", wide / "report.html")
    assert (code, list(failures)) == (1, ["rows"])
    assert cause in failures["rows"]["message"]


@pytest.mark.parametrize(
    ("name", "stage"),
    [
        ("tokens", "tokens"),
        ("spans", "geometry"),
        ("pixels_0", "geometry"),
        ("positions", "positions"),
        ("golden_rows_logits", "decoder"),
        ("logits", "end-to-end"),
        ("step_logits", "steps"),
    ],
)
@pytest.mark.parametrize("change", [lambda a: a[:0], lambda a: a[None], np.flip, np.zeros_like])
def test_every_result_is_judged(verdict, wide, name, stage, change):
    rewrite(wide / f"{name}.npy", change)
    code, failures = verdict()
    assert (code, list(failures)) == (1, [stage])


def test_the_worst_row_is_placed_in_the_picture(verdict, wide):
    rewrite(wide / "rows.npy", lambda rows: rows * np.where(np.arange(28) == 16, 1.1, 1)[:, None])
    message = verdict()[1]["rows"]["message"]
    assert "row 16 (view 0, cell x=2 y=2 of 7x4, from pixel (64, 64) of 224x128)" in message
    assert "1 of 28 rows over" in message


def test_noise_gets_no_cause_and_the_profile_decides(verdict, wide):
    noise = np.random.default_rng(0).normal(1, 0.01, (28, 192))
    rewrite(wide / "rows.npy", lambda rows: rows * noise)
    assert verdict()[1]["rows"]["cause"] is None
    assert verdict("--profile", "half") == (0, {})


def test_a_wrong_mask_is_recognised_from_logits_alone(verdict, wide):
    suite = Suite()
    decoy = suite.golden(suite.case("qwen3vl/wide"))["decoy_span_mask"]
    np.save(wide / "golden_rows_logits.npy", decoy)
    for layer in wide.glob("*_layer_*"):
        layer.unlink()
    assert "wrong span mask" in verdict()[1]["decoder"]["cause"]


def test_an_unanswered_export_fails(command, tmp_path):
    command("export", tmp_path, "smolvlm/wide")
    result = command("check", tmp_path)
    assert result.exit_code == 1
    assert "0 passed, 1 failed; no stage passed" in result.stdout


def test_checking_nothing_fails(command, export):
    assert command("check", export, "gemma3").exit_code == 1


def test_a_requested_case_that_was_not_exported_is_refused(command, export):
    result = command("check", export, "qwen3vl/wide", "gemma3/wide")
    assert (result.exit_code, "matches 'gemma3/wide'" in result.stderr) == (1, True)
    assert command("check", export, "qwen3vl").exit_code == 0


def test_results_of_an_earlier_export_are_set_aside(command, export, wide):
    rows = (wide / "rows.npy").read_bytes()
    assert "earlier-results" in command("export", export, "qwen3vl/wide").stdout
    assert command("check", export).exit_code == 1
    assert (export / "earlier-results/qwen3vl/wide/rows.npy").read_bytes() == rows


def test_golden_rows_that_are_copied_back_draw_a_warning(command, export, wide):
    assert "Warning" not in command("check", export).stdout
    shutil.copy(export / "golden_rows/qwen3vl/wide.npy", wide / "rows.npy")
    reports = ("--json", export / "r.json", "--html", export / "r.html")
    shown = command("check", export, *reports).stdout
    assert "Warning for qwen3vl/wide: " in shown
    for report in (shown, *(path.read_text() for path in reports[1::2])):
        assert "copied back" in report


def test_every_failure_of_a_case_is_explained(command, export, wide):
    rewrite(wide / "tokens.npy", lambda tokens: np.r_[tokens[:1], tokens])
    rewrite(wide / "step_logits.npy", lambda logits: 2 * logits)
    shown = command("check", export).stdout
    for text in ("failed at tokens", "double BOS", "Also at steps: ", "logits are 2 times"):
        assert text in shown


def test_only_the_named_stages_are_judged(command, export, verdict, wide):
    (wide / "rows.npy").unlink()
    assert verdict("--stages", "decoder,tokens") == (0, {})
    assert list(verdict("--stages", "rows", "--stages", "steps")[1]) == ["rows"]
    assert "only the stages tokens" in command("check", export, "--stages", "tokens").stdout


def test_clips_are_exported_only_on_request(command, tmp_path):
    assert "--video" in command("export", tmp_path, "qwen3vl/video").stderr
    assert command("export", tmp_path, "qwen3vl/video", "--video").exit_code == 0
    (case,) = json.loads((tmp_path / "cases.json").read_text())["cases"]
    clip = json.loads((tmp_path / case["turns"][0]["pictures"][0]).read_text())
    assert clip["times"] == [0, 0.5, 1, 1.5]
    assert all((tmp_path / "pictures" / frame).is_file() for frame in clip["frames"])


def test_many_turns_go_out_as_two(command, tmp_path):
    command("export", tmp_path, "qwen3vl-full/many-turns")
    (case,) = json.loads((tmp_path / "cases.json").read_text())["cases"]
    _, later = case["turns"]
    assert later["text"].count("<__media__>") == later["tokens"].count(-1) == len(later["pictures"])
    assert len(case["turn_starts"]) == 35
    assert len({later["tokens"][start] for start in [0, *case["turn_starts"]]}) == 1
    assert len(case["golden_pixels"]) == len(case["golden_spans"])
    assert all((tmp_path / file).is_file() for file in case["golden_pixels"])


def test_export_leaves_a_foreign_folder_alone(command, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    result = command("export", tmp_path)
    assert (result.exit_code, [path.name for path in tmp_path.iterdir()]) == (1, ["notes.txt"])
    assert "name a new folder" in result.stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "Upgrade"),
        ({"manifest_sha256": "0", "cases": [{"id": "mine/photo"}]}, "other goldens"),
        ({"cases": [{"id": "../elsewhere"}]}, "malformed"),
    ],
)
def test_a_case_list_that_does_not_fit_is_refused(command, export, change, message):
    path = export / "cases.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    result = command("check", export)
    assert result.exit_code == 1
    assert message in result.stderr


def test_an_own_pair_is_found_from_the_export(command, answered_export, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    built_in = json.loads((answered_export / "cases.json").read_text())["cases"][0]
    manifest = json.loads((Suite().folder / "manifest.json").read_text())
    entry = manifest["pairs"]["qwen3vl"]
    entry |= {"decoder": "/moved/decoder.gguf", "mmproj": "/moved/mmproj.gguf"}
    for name in ("pictures", "views", "qwen3vl"):
        shutil.copytree(Suite().folder / name, tmp_path / "mine" / name)
    (tmp_path / "mine/manifest.json").write_text(json.dumps(manifest))
    arguments = ("export", "work", "qwen3vl/wide", "--golden", "mine", "--models", "models")
    assert command(*arguments).exit_code == 1  # no models yet; it can be repeated all the same
    (tmp_path / "models").mkdir()
    for part in ("decoder", "mmproj"):
        shutil.copyfile(answered_export / built_in[part], tmp_path / f"models/{part}.gguf")
    assert command(*arguments).exit_code == 0
    (case,) = json.loads((tmp_path / "work/cases.json").read_text())["cases"]
    for part in ("decoder", "mmproj"):
        assert sha256(tmp_path / f"work/{case[part]}") == entry[f"{part}_sha256"]


@pytest.mark.parametrize("changed", [None, "step_tokens", "golden_spans"])
def test_an_export_outlives_new_goldens_unless_its_own_changed(command, export, changed):
    listing = json.loads((export / "cases.json").read_text()) | {"manifest_sha256": "0"}
    if changed:
        listing["cases"][1][changed].pop()
    (export / "cases.json").write_text(json.dumps(listing))
    result = command("check", export)
    assert (result.exit_code, "other goldens" in result.stderr) == (bool(changed), bool(changed))
