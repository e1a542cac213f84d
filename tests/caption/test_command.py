import io
import json
import shutil
import sys

import pytest

import mlx_vischat as vc
from mlx_vischat.caption.wording import PRESETS
from mlx_vischat.cli import caption as command
from mlx_vischat.cli.app import main
from support.captioning import make_pictures, rows_of, snapshot
from support.hub_server import serve_hub

NO_MODEL = ("-m", "missing.gguf")


@pytest.fixture
def vischat(tmp_path, monkeypatch, capsys, pair_files):
    monkeypatch.chdir(tmp_path)
    make_pictures(tmp_path, "p/a.png", "p/sub/b.JPG")

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        model = ["-m", str(pair_files("qwen3vl")[0]), "--max-tokens", "6"]
        with pytest.raises(SystemExit) as ending:
            main(["caption", *model, *arguments])
        return (ending.value.code, *capsys.readouterr())

    return run


def test_a_bad_picture_is_named_and_the_run_goes_on(vischat, tmp_path):
    (tmp_path / "p/0.jpg").write_text("No picture")
    code, out, err = vischat("p", "--json")
    records = {record["path"]: record for record in map(json.loads, out.splitlines())}
    assert code == 1
    assert (tmp_path / "p/sub/b.txt").read_text() == records["p/sub/b.JPG"]["text"] + "\n"
    assert "p/0.jpg: not a picture" in err
    assert "2 captioned, 1 failed" in err


def test_a_finished_folder_needs_no_model(vischat):
    code, out, _ = vischat("p")
    assert (code, out.count("\n")) == (0, 2)
    code, out, err = vischat("p", *NO_MODEL, "--html", "sheet.html")
    assert (code, out) == (0, "")
    assert "2 skipped" in err


def test_a_dry_run_loads_and_writes_nothing(vischat, tmp_path):
    before = snapshot(tmp_path)
    code, out, _ = vischat("p", "--dry-run", *NO_MODEL, "--output-dir", "o", "--html", "s.html")
    assert (code, out) == (0, "caption p/a.png -> o/a.txt\ncaption p/sub/b.JPG -> o/sub/b.txt\n")
    assert snapshot(tmp_path) == before
    assert not (tmp_path / "o").exists()


@pytest.mark.parametrize("source", [(), ("-",), ("--from-file", "list")])
def test_a_path_list_from_windows(vischat, tmp_path, source):
    data = "p/a.png\r\n\r\np/sub\r\n".encode("utf-16")
    (tmp_path / "list").write_bytes(data)
    assert vischat(*source, "--dry-run", stdin=data) == vischat("p", "--dry-run")


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_is_offered(vischat, preset):
    assert vischat("p", "--preset", preset, "--dry-run")[0] == 0


def test_an_append_rerun_with_lower_limits_lands_once(vischat, tmp_path):
    vischat("p", "--existing", "append")
    before = snapshot(tmp_path)
    assert "2 skipped" in vischat("p", "--existing", "append", "--max-image-tokens", "9")[2]
    assert snapshot(tmp_path) == before
    assert "2 captioned" in vischat("p", "--existing", "append", "--prefix", "New:")[2]


def test_ctrl_c_keeps_what_is_done(vischat, tmp_path, monkeypatch):
    def interrupted(pair, settings, subjects):
        yield from describe(pair, settings, list(subjects)[:1])
        raise KeyboardInterrupt

    describe = command.describe
    with monkeypatch.context() as patch:
        patch.setattr(command, "describe", interrupted)
        code, _, err = vischat("p", "--csv", "c.csv", "--existing", "overwrite")
    assert (code, "1 captioned" in err) == (130, True)
    assert "1 captioned, 1 skipped" in vischat("p", "--csv", "c.csv", "--existing", "overwrite")[2]


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ((), 2, "Name pictures"),
        (("p", "--shard", "0/2"), 2, "--shard"),
        (("p", "--extension", "jpg"), 2, "picture's"),
        (("p", "--csv", "c.csv", "--column", "FileName"), 2, "--column"),
        (("p", "--prompt", " "), 2, "empty"),
        (("p", "--prompt-file", "gone"), 1, "gone: cannot be read"),
        (("p", "--root", "empty"), 1, "--root empty does not hold"),
        (("gone",), 1, "gone: no such file"),
        (("empty",), 1, "No pictures in empty"),
        (("p", *NO_MODEL), 1, "missing.gguf"),
    ],
)
def test_wrong_use_changes_nothing(vischat, tmp_path, arguments, code, message):
    (tmp_path / "empty").mkdir()
    before = snapshot(tmp_path)
    result = vischat(*arguments)
    assert (result[0], message in result[2]) == (code, True), result
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("arguments", "target"), [((), "o/p/sub/b.txt"), (("--root", "p"), "o/sub/b.txt")]
)
def test_a_listed_picture_keeps_its_place_in_any_company(vischat, arguments, target):
    for listed in (b"p/sub/b.JPG", b"p/sub/b.JPG\np/a.png"):
        out = vischat("-", "--dry-run", "--output-dir", "o", *arguments, stdin=listed)[1]
        assert f"p/sub/b.JPG -> {target}\n" in out


def test_a_list_leaves_out_what_a_walk_does(vischat, tmp_path):
    make_pictures(tmp_path, "p/.thumbnails/x.jpg", "p/@eaDir/y.jpg", "p/.git/z.png")
    (tmp_path / "p/.git/config").write_text("[core]")
    listed = "\n".join(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")).encode()
    assert vischat("-", "--dry-run", stdin=listed) == vischat("p", "--dry-run")
    hidden = b"p/.thumbnails/x.jpg"
    assert "--root" in vischat("-", "--dry-run", stdin=hidden)[2]
    assert "x.txt" in vischat("-", "--dry-run", "--root", "p/.thumbnails", stdin=hidden)[1]


def test_a_list_from_find_may_hold_other_files(vischat, tmp_path):
    for name in ("a.mov", "notes.json"):
        (tmp_path / "p" / name).write_text("{}")
    for name in ("a.dng", "scan"):
        shutil.copy(tmp_path / "p/a.png", tmp_path / "p" / name)
    listed = "\n".join(f"p/{path.name}" for path in tmp_path.glob("p/*") if path.is_file()).encode()
    code, out, err = vischat("-", "--dry-run", stdin=listed)
    assert (code, out) == (0, "caption p/a.png -> p/a.txt\ncaption p/scan -> p/scan.txt\n")
    assert all(words in err for words in ("1 clip", "left out: p/notes.json", "1 .dng file"))
    code, _, err = vischat("-", "--dry-run", stdin=listed + b"\np/gone.mov")
    assert (code, "failed: p/gone.mov: no such file" in err) == (1, True)


def test_a_model_is_the_same_under_any_name(vischat, tmp_path, pair_files):
    decoder, mmproj = pair_files("qwen3vl")
    vischat("p", "--existing", "append")
    shutil.copy(decoder, "renamed.gguf")
    for model in (["-m", str(decoder.parent)], ["-m", "renamed.gguf", "--mmproj", str(mmproj)]):
        assert "2 to skip" in vischat("p", "--existing", "append", *model, "--dry-run")[2]
        assert "2 skipped" in vischat("p", "--existing", "append", *model)[2]


@pytest.mark.parametrize("existing", ["append", "overwrite"])
def test_the_command_finishes_what_python_began(vischat, tiny, existing):
    options = {"outputs": vc.Outputs(existing=existing), "params": vc.SamplingParams(max_tokens=6)}
    results = vc.caption_pictures(tiny("qwen3vl"), "p", **options)
    next(results)
    results.close()
    assert "1 captioned, 1 skipped" in vischat("p", "--existing", existing)[2]


def test_two_models_of_one_name_and_size_are_two_jobs(vischat, tmp_path, pair_files):
    (tmp_path / "p/bad.jpg").touch()  # so that the journal stays
    decoder = pair_files("qwen3vl")[0]
    tuned = shutil.copytree(decoder.parent, tmp_path / "tuned") / decoder.name
    tuned.write_bytes(decoder.read_bytes()[:-32768] + bytes(32768))
    vischat("p", "--existing", "overwrite")
    assert "2 to skip" in vischat("p", "--existing", "overwrite", "--dry-run")[2]
    assert (
        "3 to caption" in vischat("p", "--existing", "overwrite", "--dry-run", "-m", str(tuned))[2]
    )


def test_a_dry_run_asks_the_hub_for_nothing(vischat, tmp_path, monkeypatch, pair_files):
    with serve_hub(monkeypatch, tmp_path) as hub:
        hub.publish("org/tiny", pair_files("qwen3vl")[0].parent)
        vischat("p", "--existing", "append")
        arguments = ("p", "--existing", "append", "-m", "org/tiny")
        assert (vischat(*arguments, "--dry-run")[0], hub.requests) == (0, [])
        assert "2 skipped" in vischat(*arguments)[2]
        assert "2 to skip" in vischat(*arguments, "--dry-run")[2]


def test_copying_captions_to_another_output_needs_no_model(vischat):
    vischat("p")
    assert "2 restored" in vischat("p", *NO_MODEL, "--extension", ".txt", "--csv", "c.csv")[2]


def test_what_is_not_captioned_is_counted_by_type(vischat, tmp_path):
    for name in ("a.MOV", "c.mp4", "d.pdf", "e.jxl", ".f.jpg.icloud", "a.AAE"):
        (tmp_path / "p" / name).touch()
    code, _, err = vischat("p")
    (line,) = [line for line in err.splitlines() if line.startswith("Left out")]
    counts = ("2 clips (add --include video)", "1 PDF", "1 .jxl file", "1 iCloud placeholder")
    assert (code, [count in line for count in counts], "aae" in line) == (0, [True] * 4, False)
    assert "3 to caption" in vischat("p", "--dry-run", "--include", "video,pdf")[2]


def test_a_dry_run_counts_what_would_be_replaced_and_names_rows_without_a_picture(
    vischat, tmp_path
):
    (tmp_path / "c.csv").write_text("file_name,text\np/a.png,Mine.\np/gone.png,Old.\n")
    err = vischat("p", "--csv", "c.csv", "--existing", "overwrite", "--dry-run")[2]
    assert "2 to caption" in err
    assert "1 existing caption would be replaced" in err
    assert "missing picture: c.csv: p/gone.png" in err


def test_a_picture_with_two_rows_is_named(vischat, tmp_path):
    (tmp_path / "c.csv").write_text("file_name,text\np/a.png,A.\np/sub/b.JPG,B.\n./p/a.png,C.\n")
    err = vischat("p", "--csv", "c.csv")[2]
    assert (err.count("several rows"), "several rows: c.csv: p/a.png" in err) == (1, True)


def test_a_run_without_a_model_gives_no_advice_that_needs_one(vischat):
    vischat("p")
    err = vischat("p", "--no-model", "--prefix", "sks,")[2]
    assert ("2 flagged" in err, "--redo" in err) == (True, False)


def test_the_advice_for_flagged_captions_works(vischat, tmp_path):
    advice = vischat("p")[2].partition("run the same command with ")[2].split("\n")[0].split()
    short = (tmp_path / "p/a.txt").read_text()
    (tmp_path / "p/sub/b.txt").write_text("Mine.")
    assert "1 captioned, 1 skipped" in vischat("p", *advice)[2]
    assert len((tmp_path / "p/a.txt").read_text()) > len(short)


def test_a_trigger_word_needs_no_model(vischat, tmp_path):
    (tmp_path / "p/a.txt").write_text("A dog.")
    assert vischat("p", *NO_MODEL, "--no-model", "--prefix", "sks,")[:2] == (
        0,
        "p/a.png\tsks, A dog.\n",
    )


def test_a_schema_file_gives_columns(vischat, tmp_path):
    schema = {"type": "object", "properties": {"pet": {"enum": ["cat"]}}, "required": ["pet"]}
    (tmp_path / "s.json").write_text(json.dumps(schema | {"additionalProperties": False}), "utf-16")
    assert vischat("p", "--schema", "s.json", "--csv", "c.csv", "--max-tokens", "40")[0] == 0
    assert [row["pet"] for row in rows_of(tmp_path / "c.csv")] == ["cat", "cat"]
    (tmp_path / "s.json").write_text("{\n'type'")
    assert "s.json, line 2: not JSON" in vischat("p", "--schema", "s.json")[2]


def test_the_summary_names_the_file_of_replaced_captions(vischat, tmp_path):
    (tmp_path / "p/a.txt").write_text("Mine.")
    err = vischat("p", "--existing", "overwrite")[2]
    assert f"kept in: {tmp_path}/p/.vischat-captions.replaced.jsonl" in err
