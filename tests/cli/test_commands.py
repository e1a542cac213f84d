import json
import shutil

import pytest
from PIL import Image

import mlx_vischat as vc
from mlx_vischat.cli.app import main
from support.engine import picture


@pytest.fixture
def photo(tmp_path):
    Image.fromarray(picture()).save(tmp_path / "my photo.png")
    return tmp_path / "my photo.png"


def test_ask_prints_the_answer_and_keeps_timings_apart(vischat, pair_files, photo):
    decoder, mmproj = pair_files("qwen3vl")
    expected = vc.load(decoder).ask([photo, photo], "Is it photo.png?", max_tokens=5)
    for model in ([decoder, mmproj], ["-m", decoder.parent]):
        code, out, err = vischat("ask", *model, photo, photo, "Is it photo.png?", "--max-tokens", 5)
        assert (code, out) == (0, expected + "\n")
        assert "reply 5 tokens" in err


def test_ask_as_json_with_fewer_image_tokens(vischat, pair_files, photo):
    arguments = ("--json", "--max-tokens", 2, "--max-image-tokens", 6)
    record = json.loads(vischat("ask", *pair_files("qwen3vl"), photo, *arguments)[1])
    assert record["finish_reason"] == "length"
    assert record["usage"]["image_tokens"] == 6


def test_ask_with_more_image_tokens(vischat, pair_files, photo):
    asking = ("ask", *pair_files("qwen3vl"), photo, "--json", "--max-tokens", 1)
    assert json.loads(vischat(*asking, "--min-image-tokens", 90)[1])["usage"]["image_tokens"] >= 90
    assert vischat(*asking, "--min-image-tokens", 9, "--max-image-tokens", 8)[0] == 2


def test_failures_are_one_line_and_an_exit_code(vischat, pair_files, photo):
    decoder, mmproj = pair_files("gemma3")
    for arguments, cause in (
        ([decoder, mmproj, "missing.jpg"], "missing.jpg"),
        ([mmproj, decoder, photo], "swapped"),
        ([decoder, mmproj, photo, "--context", 8], "context holds 8"),
    ):
        code, out, err = vischat("ask", *arguments)
        assert (code, out, err.count("\n")) == (1, "", 1)
        assert cause in err
    assert vischat("ask", decoder, mmproj)[0] == 2
    assert vischat("ask", photo, "--repetition-penalty", 0)[0] == 2
    with pytest.raises(vc.ImageError):
        main(["ask", "missing.jpg", "--debug"])


def test_chat_goes_on_after_errors(vischat, pair_files, photo):
    escaped = str(photo).replace(" ", "\\ ")
    lines = ["/image nothing.png", f"/image {photo}", "What?", "/oops", f"/image {escaped}", "Two?"]
    typed = "\n".join([*lines, "/reset", "Hello", "/quit", "Never read"])
    decoder = pair_files("qwen3vl")[0]
    code, out, err = vischat(
        "chat", "-m", decoder, "--json", "--max-tokens", 2, "--temperature", 0, typed=typed
    )
    first, second, fresh = (json.loads(line)["usage"] for line in out.splitlines())
    assert (code, err.count("error:")) == (0, 2)
    assert first["image_tokens"] == second["image_tokens"] > 0
    assert second["cached_tokens"] == first["prompt_tokens"] + first["completion_tokens"]
    assert fresh["cached_tokens"] == 0


def test_inspect_reports_the_pair(vischat, pair_files):
    decoder, mmproj = pair_files("qwen3vlmoe-q4_k")
    code, out, _ = vischat("inspect", decoder, "--json")
    report = json.loads(out)
    assert (code, report["pair"]["matches"], report["mmproj"]["family"]) == (0, True, "qwen3vl")
    assert report["decoder"]["tensor_types"]["Q4_K"] > 0
    assert report["memory"]["weights_bytes"] > decoder.stat().st_size
    assert "qwen3vl_merger" in vischat("inspect", mmproj)[1]


def test_inspect_still_reports_files_that_do_not_match(vischat, pair_files, tmp_path):
    decoder, mmproj = pair_files("gemma3")[0], pair_files("qwen3vl")[1]
    for path in (decoder, mmproj):
        shutil.copy(path, tmp_path)
    for arguments in ([decoder, "--mmproj", mmproj], [tmp_path]):
        code, out, err = vischat("inspect", *arguments)
        assert code == 1
        assert "gemma3" in out and "qwen3vl_merger" in err


def test_bench_reports_every_measure_and_the_device(vischat, pair_files, photo):
    decoder = pair_files("qwen3vl")[0]
    code, out, _ = vischat("bench", photo, "-m", decoder, "--alone", "--json", "--max-tokens", 3)
    figures = json.loads(out)["engines"]["mlx-vischat"]
    assert code == 0 and "kernels" in figures["ran_on"]
    for stage in ("load", "encode", "prefill", "first_token", "follow_up"):
        assert figures[f"{stage}_seconds"] > 0
    assert figures["decode_tokens_per_second"] > 0 < figures["peak_memory_gb"]


def test_bench_counts_none_of_its_callers_memory(vischat, pair_files, photo):
    ballast = b"x" * 10**9
    decoder = pair_files("qwen3vl")[0]
    _, out, _ = vischat("bench", photo, "-m", decoder, "--alone", "--json", "--max-tokens", 3)
    assert json.loads(out)["engines"]["mlx-vischat"]["peak_memory_gb"] < len(ballast) / 1e9
