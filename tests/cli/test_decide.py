import csv
import io
import json
from contextlib import redirect_stdout

import mlx.core as mx
import pytest
from PIL import Image

import mlx_vischat as vc
from mlx_vischat.cli.app import main
from support.clips import document, numbered_clip
from support.engine import picture

SCHEMA = {
    "pet": {"choices": ["=cat", "=dög"]},
    "pet_probability": {"type": "number", "minimum": -1, "maximum": -0.5, "step": 0.5},
}
QUESTION = ("--question", "Is it?")


@pytest.fixture
def decide(capsys, pair_files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(picture(60, 40)).save("a.png")
    (tmp_path / "b.txt").write_text("Some\ntext.")
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))

    def run(*arguments):
        model = ["-m", str(pair_files("qwen25vl")[0]), "--max-image-tokens", "6"]
        with pytest.raises(SystemExit) as exit_info:
            main(["decide", *model, *arguments])
        return exit_info.value.code, *capsys.readouterr()

    return run


def records(out):
    return [json.loads(line) for line in out.splitlines()]


def test_jsonl_equals_the_python_api(decide, pair_files):
    code, out, _ = decide(".", "--schema", "schema.json", "--json", "--instructions", "Look.")
    pair = vc.load(*pair_files("qwen25vl"), max_image_tokens=6)
    first, second = pair.decide_batch(SCHEMA, ["", "Some\ntext."], ["a.png", None], "Look.")[
        "results"
    ]
    assert (code, records(out)) == (0, [{"path": "a.png", **first}, {"path": "b.txt", **second}])


def test_files_as_people_save_them_give_the_same_result(decide, tmp_path):
    arguments = ("b.txt", "--schema", "schema.json", "--json")
    clean = decide(*arguments)
    for encoding in ("utf-8-sig", "utf-16"):
        saved = json.dumps(SCHEMA, indent=2, ensure_ascii=False)
        (tmp_path / "schema.json").write_text(saved, encoding, newline="\r\n")
        (tmp_path / "b.txt").write_text("Some\ntext.\n", encoding, newline="\r\n")
        assert decide(*arguments) == clean


@pytest.mark.parametrize("paths", [["."], ["a.png", "a.txt", "a.png.txt", "b.txt"]])
def test_a_pictures_caption_is_no_separate_item(decide, tmp_path, paths):
    for name in ("a.txt", "a.png.txt"):
        (tmp_path / name).write_text("A caption.")
    _, out, err = decide(*paths, *QUESTION, "--choices", "x,y", "--json")
    assert [record["path"] for record in records(out)] == ["a.png", "b.txt"]
    assert "2 captions" in err
    assert len(records(decide("a.txt", *QUESTION, "--choices", "x,y", "--json")[1])) == 1


def test_the_table(decide):
    code, out, _ = decide(".", *QUESTION, "--choices", "x, y,", "--only", "pictures")
    header, row = (line.split() for line in out.splitlines())
    assert (code, header, row[0]) == (0, ["file", "answer"], "a.png")
    assert row[1] in "xy" and 0.5 <= float(row[2].strip("()")) <= 1


def test_csv_keeps_text_as_text_and_numbers_as_numbers(decide, tmp_path):
    (tmp_path / "b.txt").rename(tmp_path / '=1,"x".txt')
    out = decide('=1,"x".txt', "--schema", "schema.json", "--format", "csv")[1]
    header, row = csv.reader(io.StringIO(out))
    assert header[0] == "path"
    assert len(set(header)) == len(row) == 5
    assert row[0] == '\'=1,"x".txt'
    assert row[1] in ("'=cat", "'=dög") and row[3] in ("-1.0", "-0.5")


def test_it_goes_on_past_unreadable_files(decide, tmp_path):
    (tmp_path / "a cut.png").write_bytes((tmp_path / "a.png").read_bytes()[:200])
    (tmp_path / "empty.txt").write_text("\n")
    (tmp_path / "binary.txt").write_bytes(b"caf\x81!")
    (tmp_path / "long.txt").write_text("word " * 200_000)
    (tmp_path / "marker.md").write_text("<__media__> is text here")
    code, out, err = decide(".", "gone.png", *QUESTION, "--json")
    assert code == 1
    assert [record["path"] for record in records(out)] == ["a.png", "b.txt", "marker.md"]
    for name in ("a cut.png", "empty.txt", "binary.txt", "long.txt", "gone.png"):
        assert err.count(f"failed: {name}") == 1


def test_a_named_file_is_known_by_its_content(decide, tmp_path):
    (tmp_path / "c.bin").write_bytes((tmp_path / "a.png").read_bytes())
    (tmp_path / "d.log").write_bytes((tmp_path / "b.txt").read_bytes())
    out = decide("a.png", "b.txt", "c.bin", "d.log", *QUESTION, "--json")[1]
    found = [record["fields"]["answer"]["probability"] for record in records(out)]
    assert found[2:] == pytest.approx(found[:2], abs=1e-5)


def test_a_folders_clips_and_pdfs_are_counted_unless_they_are_included(decide, tmp_path):
    for name in ("c.mp4", "d.MOV"):
        numbered_clip(tmp_path / name, 4)
    (tmp_path / "e.pdf").write_bytes(document([Image.open("a.png")]))

    def run(*arguments):
        code, out, err = decide(*arguments, *QUESTION, "--json")
        left_out = [line for line in err.splitlines() if line.startswith("left out")]
        return code, "".join(record["path"][0] for record in records(out)), left_out

    clips, pdfs = "left out: 2 clips. Add --include video.", "left out: 1 PDF. Add --include pdf."
    assert run(".") == (0, "ab", [clips, pdfs])
    assert run(".", "e.pdf") == run(".", "--include", "pdf") == (0, "abe", [clips])
    assert run(".", "--include", "video,pdf") == (0, "abcde", [])
    assert run(".", "--include", "raw")[0] == 2


def test_the_chosen_frames_and_pages_are_decided_on(decide, pair_files, tmp_path):
    pages = [Image.fromarray(picture(60, 40, seed)) for seed in range(3)]
    for kind in ("PDF", "TIFF"):
        (tmp_path / f"scan.{kind}").write_bytes(document(pages, kind))
    clip = numbered_clip(tmp_path / "clip.mp4", 30)
    pair = vc.load(*pair_files("qwen25vl"), max_image_tokens=6)
    schema = {"answer": {"type": "boolean", "description": QUESTION[1]}}
    found = set()
    for arguments, media in (
        (["scan.TIFF"], pages),
        (["scan.TIFF", "--pages", "2-3"], pages[1:]),
        (["scan.PDF", "--pages", "2"], vc.load_pages("scan.PDF", "2")),
        (["clip.mp4", "--max-frames", "2"], vc.load_video(clip, max_frames=2)),
        (["clip.mp4", "--fps", "4"], vc.load_video(clip, fps=4)),
    ):
        (record,) = records(decide(*arguments, *QUESTION, "--json")[1])
        expected = pair.decide(schema, images=media)["fields"]["answer"]["probabilities"]
        assert record["fields"]["answer"]["probabilities"] == pytest.approx(expected, abs=1e-5)
        found.add(expected["true"])
    assert len(found) == 5

    code, out, err = decide("scan.PDF", "a.png", "--pages", "9", *QUESTION, "--json")
    assert (code, len(records(out))) == (1, 1) and "failed: scan.PDF" in err


def test_a_hidden_file_is_taken_if_it_is_named(decide, tmp_path):
    (tmp_path / ".hid.png").write_bytes((tmp_path / "a.png").read_bytes())
    for paths, expected in (([".hid.png", "a.png"], [".hid.png", "a.png"]), (["."], ["a.png"])):
        out = decide(*paths, *QUESTION, "--only", "pictures", "--json")[1]
        assert [record["path"] for record in records(out)] == expected


def test_more_files_than_a_request_holds(decide, tmp_path):
    for number in range(260):
        (tmp_path / f"{number:03}.md").write_text(str(number))
    code, out, _ = decide(".", *QUESTION, "--only", "text", "--json")
    expected = [f"{number:03}.md" for number in range(260)] + ["b.txt"]
    assert (code, [record["path"] for record in records(out)]) == (0, expected)


def test_wrong_usage_and_bad_schemas(decide, tmp_path):
    (tmp_path / "bad.json").write_text('{"x": {"type": "text"}}')
    (tmp_path / "twice.json").write_text('{"x": {"type": "boolean"}, "x": {"choices": ["a"]}}')
    for arguments, expected_code, cause in (
        (["."], 2, "Give either"),
        ([".", "--schema", "schema.json", *QUESTION], 2, "Give either"),
        ([".", *QUESTION, "--choices", "a,a"], 2, "--choices holds"),
        ([".", *QUESTION, "--choices", "a,b", "--catch-all", "c"], 2, "--catch-all is 'c'"),
        ([".", *QUESTION, "--choices", "cat;dog"], 2, "at least two"),
        ([".", "--schema", "twice.json"], 1, "twice.json: 'x' is given 2 times"),
        ([".", "--schema", "b.txt"], 1, "b.txt, line 1: not JSON"),
        ([".", "--schema", "bad.json"], 1, "bad.json: schema.x.type"),
        (["nowhere", *QUESTION], 1, "No pictures or text found"),
    ):
        code, out, err = decide(*arguments)
        assert (code, out) == (expected_code, "") and cause in err


def test_csv_has_a_mark_only_at_the_start_of_a_file(decide, tmp_path):
    for _ in range(2):
        with (tmp_path / "out.csv").open("a") as file, redirect_stdout(file):
            decide("b.txt", *QUESTION, "--format", "csv")
    text = (tmp_path / "out.csv").read_text("utf-8")
    assert (text.rfind("\ufeff"), text.count("b.txt")) == (0, 2)


def test_the_shared_sampling_options_change_nothing(decide):
    shared = ("--seed", "3", "--temperature", "2", "--max-tokens", "1")
    assert decide("b.txt", *QUESTION, *shared) == decide("b.txt", *QUESTION)


def test_a_model_fault_stops_the_run(decide, tiny, monkeypatch):
    def overflow(self, hidden, tokens):
        return mx.full((len(hidden), len(tokens)), mx.nan)

    monkeypatch.setattr(type(tiny("qwen25vl").model.decoder), "logits", overflow)
    code, out, err = decide(".", *QUESTION, "--json")
    assert (code, out) == (1, "")
    assert err.startswith("error: The decoder's output is not finite")
