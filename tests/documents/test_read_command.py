"""`vischat read`: where results go, resuming, and files that a person has edited."""

import json
import os
from pathlib import Path

import pytest

from mlx_vischat.cli.app import main
from support.captioning import snapshot
from support.clips import printed_page
from support.documents import ScriptedReader, text_pdf


@pytest.fixture
def read(tmp_path, monkeypatch, capsys, pair_files):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VISCHAT_CACHE", str(tmp_path / ".cache"))
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    Path("in/sub").mkdir(parents=True)
    Path("in/a.pdf").write_bytes(text_pdf(["One"], ["Two"], ["Three"]))
    Path("in/sub/b.PDF").write_bytes(text_pdf(["Bee 2"]))

    def run(*arguments):
        with pytest.raises(SystemExit) as ending:
            main(["read", "-m", str(pair_files("gemma3")[0]), *arguments])
        return (ending.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def reader(monkeypatch):
    return ScriptedReader(monkeypatch)


def test_one_file_goes_to_standard_output_and_leaves_nothing(read, reader):
    before = snapshot(Path())
    assert read("in/a.pdf", "--pages", "3,1")[:2] == (0, "Three\n\nOne\n")
    pages = json.loads(read("in/a.pdf", "--format", "json")[1])["pages"]
    assert [page["elements"][0]["text"] for page in pages] == ["One", "Two", "Three"]
    # The first model that a process loads also compiles its loops into the cache.
    assert {k: v for k, v in snapshot(Path()).items() if ".cache/loops/" not in k} == before


def test_a_folder_is_mirrored_and_a_damaged_file_is_named(read, reader):
    Path("in/0.pdf").write_bytes(text_pdf(["Cut"])[:300])
    Path("in/1.jpg").write_text("No picture")
    code, out, err = read("in", "gone.pdf", "-o", "out", "--format", "html")
    assert (code, out.split()) == (1, ["out/a.html", "out/sub/b.html"])
    assert all(f"failed: {name}" in err for name in ("in/0.pdf", "in/1.jpg", "gone.pdf"))
    assert "<p>Bee 2</p>" in Path("out/sub/b.html").read_text()
    assert not Path("out/1.html").exists()


def test_flags_are_in_the_output_and_in_each_summary(read, reader):
    reader.reply = lambda request: request.params.prediction.replace("2", "7")
    code, _, err = read("in")
    assert (code, 'b.PDF, page 1, differs: the PDF has "Bee 2"' in err) == (0, True)
    assert "differs" in Path("in/sub/b.md").read_text()
    err = read("in")[2]
    assert ("2 skipped. 1 page flagged" in err, len(reader.requests)) == (True, 4)


@pytest.mark.parametrize("arguments", [["in/a.pdf"], ["in/a.pdf", "-o", "out"]])
def test_a_stopped_run_resumes_at_the_page_that_it_reached(read, reader, arguments):
    def until_three(request):
        if request.params.prediction == "Three" and len(reader.requests) == 3:
            raise KeyboardInterrupt
        return request.params.prediction

    reader.reply = until_three
    assert read(*arguments)[:2] == (130, "")
    out = read(*arguments)[1]
    assert (Path(out.strip()).read_text() if arguments[1:] else out) == "One\n\nTwo\n\nThree\n"
    assert [request.params.prediction for request in reader.requests[3:]] == ["Three"]
    assert not list(Path().rglob("pages"))


def test_an_edited_file_is_replaced_only_when_asked(read, reader):
    read("in")
    Path("in/a.md").write_text("Mine.")
    assert "kept: in/a.md" in read("in")[2]
    for name in ("in/a.pdf", "in/sub/b.PDF"):
        Path(name).write_bytes(text_pdf(["New"]))
    code, _, err = read("in")
    assert (code, "in/a.md: a person wrote or edited it" in err) == (1, True)
    assert (Path("in/a.md").read_text(), Path("in/sub/b.md").read_text()) == ("Mine.", "New\n")
    assert read("in", "--overwrite")[0] == 0
    assert Path("in/a.md").read_text() == "New\n"


@pytest.mark.parametrize("options", [[], ["--overwrite"]])
def test_a_file_that_is_written_during_the_run_is_kept(read, reader, options):
    reader.reply = lambda request: Path("in/a.md").write_text("Mine.") and "Text"
    assert read("in", *options)[0] == 1
    assert Path("in/a.md").read_text() == "Mine."


def test_two_documents_never_share_an_output(read, reader):
    reader.reply = lambda request: request.params.prediction or "Scan"
    printed_page("Scan", (85, 110)).save("in/a.png")
    assert read("in", "-o", "out")[1].split()[:2] == ["out/a.pdf.md", "out/a.png.md"]
    Path("other/sub").mkdir(parents=True)
    Path("other/sub/b.pdf").write_bytes(text_pdf(["Other"]))
    assert "holds another document" in read("other", "-o", "out")[2]
    assert Path("out/sub/b.md").read_text() == "Bee 2\n"


def test_saved_figures_are_linked_and_are_not_read_in_turn(read, monkeypatch):
    reply = "<picture><loc_0><loc_0><loc_400><loc_400></picture>"
    reader = ScriptedReader(monkeypatch, lambda request: reply, tags=True)
    read("in/sub")
    (figure,) = Path("in/sub/b_figures").iterdir()
    assert Path("in/sub/b.md").read_text() == f"![](b_figures/{figure.name})\n"
    assert (read("in/sub")[0], read(*map(str, Path("in/sub").glob("b*")))[0]) == (0, 0)
    assert len(reader.requests) == 1


def test_a_failed_page_alone_is_tried_again_by_the_next_run(read, reader):
    from mlx_vischat.errors import MemoryLimitError

    reader.reply = lambda r: (
        MemoryLimitError("Full.") if len(reader.requests) == 2 else r.params.prediction
    )
    assert read("in/a.pdf", "-o", "out")[0] == 1
    assert "**Page 2**, failed: Full." in Path("out/a.md").read_text()
    assert (read("in/a.pdf", "-o", "out")[0], len(reader.requests)) == (0, 4)
    assert Path("out/a.md").read_text() == "One\n\nTwo\n\nThree\n"


def test_a_record_from_a_newer_release_is_left_alone(read, reader):
    read("in/sub")
    (record,) = Path("in/sub").rglob("record.json")
    record.write_text('{"version": 2}')
    assert "newer" in read("in/sub")[2]
