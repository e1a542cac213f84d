"""How well and how fast `vischat read` reads. Each case prints its figures.

READING_FOLDER keeps the pages and the model's replies, so that a rerun needs no model time.
EARLIER_VISCHAT is the `vischat` program of a release to compare with.
"""

import hashlib
import json
import os
import pickle
import random
import re
import shutil
import subprocess
import sys
import time
import unicodedata
from contextlib import redirect_stdout, suppress
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mlx_vischat as vc
from mlx_vischat.cli.app import main
from mlx_vischat.documents.elements import RUNNING, Element, TableCell, table
from mlx_vischat.documents.witness import differences
from mlx_vischat.engine.engine import Engine
from mlx_vischat.prompt.prompter import MEDIA_MARKER
from support.documents import text_pdf
from support.known_pages import known_page, photograph, print_pdf, scan
from support.process_memory import measure, run_script

pytestmark = pytest.mark.bench

# Keep these unseen. To try a change, take seeds below 2,000.
PAGES = [known_page(seed) for seed in range(2000, 2016)]
PICTURES = {"scan": (scan, 16), "photograph": (photograph, 8)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = Path(os.environ.get("READING_FOLDER") or tmp_path_factory.mktemp("reading"))
    if not (pdf := folder / "pages.pdf").exists():
        print_pdf(pdf, PAGES)
        for kind, (make, _) in PICTURES.items():
            for number, path in enumerate(pictures(folder, kind), 1):
                path.write_bytes(make(pdf, number))
    return folder


def pictures(folder, kind):
    return [folder / f"{kind}{number}.jpg" for number in range(1, PICTURES[kind][1] + 1)]


def keeping_replies(folder, real_map=Engine.map):
    """Takes the place of `Engine.map`."""

    def path_of(request):
        picture, prompt = request.messages[0].content
        key = picture.source.pixels.tobytes() + f"{prompt} {picture.max_rows}".encode()
        return folder / f"{hashlib.sha256(key).hexdigest()[:16]}.reply"

    def run(engine, make_request, items, **options):
        requests = [(item, make_request(item)) for item in items]
        new = [request for _, request in requests if not path_of(request).exists()]
        for request, event in real_map(engine, lambda request: request, new, **options):
            path_of(request).write_bytes(pickle.dumps(event))
        for item, request in requests:
            yield item, pickle.loads(path_of(request).read_bytes())

    return run


@pytest.fixture(scope="module")
def readings(folder):
    """The pages of each kind, as granite-docling reads them."""
    pair = vc.load("granite-docling")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Engine, "map", keeping_replies(folder))
        return {"digital": pair.read(folder / "pages.pdf").pages} | {
            kind: [pair.read(path).pages[0] for path in pictures(folder, kind)] for kind in PICTURES
        }


def perfect_elements(known):
    elements = []
    for kind, content in known.blocks:
        if kind == "table":
            places = ((t, r, c) for r, row in enumerate(content) for c, t in enumerate(row))
            elements.append(table([TableCell(*place) for place in places]))
        elif kind == "list":
            numbered = "<ol>" in known.html
            elements += (
                Element("list_item", text, level=1, marker=f"{n}." * numbered)
                for n, text in enumerate(content, 1)
            )
        else:
            elements.append(Element(kind, content))
    return elements


def normalised(text):
    return " ".join(unicodedata.normalize("NFKC", text).replace("’", "'").split())


def body_text(elements):
    """Without running headers and list markers. Spaces in LaTeX do not count."""
    texts = (
        one.text.replace(" ", "") if one.kind == "formula" else one.text
        for one in elements
        if one.kind not in RUNNING
    )
    return normalised(" ".join(texts))


def unmarked(text, known):
    """Plain text without what `body_text` leaves out."""
    header, footer = re.search("<header>(.*)</header><footer>(.*)</footer>", known.html).groups()
    text = normalised(re.sub(r"(?m)^\s*(?:\d\.|[-•])\s", "", text))
    return text.removeprefix(header.replace("&#x27;", "'")).removesuffix(f" {footer}").strip()


def distance(text, known):
    """Levenshtein's, in characters, over the longer text's length."""
    truth = body_text(perfect_elements(known))
    codes, steps = np.array([*map(ord, truth)]), np.arange(len(truth) + 1)
    row = steps
    for count, letter in enumerate(text, 1):
        row = np.r_[count, np.minimum(row[1:] + 1, row[:-1] + (codes != ord(letter)))]
        row = np.minimum.accumulate(row - steps) + steps
    return row[-1] / max(len(text), len(truth))


def right_cells(grids, known):
    """For each cell with text, whether one table has it in its row and column."""
    rows = next((content for kind, content in known.blocks if kind == "table"), [])
    wanted = [(r, c, text) for r, row in enumerate(rows) for c, text in enumerate(row) if text]
    found = (
        {(r, c, normalised(text)) for r, row in enumerate(grid) for c, text in enumerate(row)}
        for grid in [*grids, []]
    )
    return max(([cell in cells for cell in wanted] for cells in found), key=sum)


def text_grids(text):
    """Runs of lines whose cells lie between bars, tabs or several spaces."""
    grids = [[]]
    for line in filter(str.strip, text.splitlines()):
        cells = re.split(r"\s*[|\t]\s*|\s{2,}", line.strip(" |"))
        if len(cells) < 3:
            grids.append([])
        elif set(line) - set("|-: "):
            grids[-1].append(cells)
    return [grid[start:] for grid in grids for start in range(len(grid))]


def scores(texts, grids):
    pairs = list(zip(texts, grids, PAGES, strict=False))
    distances = [distance(text, known) for text, _, known in pairs]
    cells = [right for _, grid, known in pairs for right in right_cells(grid, known)]
    return {
        "pages": len(pairs),
        "distance": round(float(np.mean(distances)), 4),
        "median": round(float(np.median(distances)), 4),
        "cells": round(float(np.mean(cells)), 3),
    }


def reader_scores(pages):
    grids = [[one.rows for one in page.elements if one.kind == "table"] for page in pages]
    flagged = sum(bool(page.flags) for page in pages)
    return scores([body_text(page.elements) for page in pages], grids) | {"flagged": flagged}


def test_distance_and_cells_on_held_out_pages(readings, folder):
    def pdftotext(*options):
        command = ["pdftotext", *options, folder / "pages.pdf", "-"]
        return subprocess.check_output(command, text=True).split("\f")[:-1]

    grids = list(map(text_grids, pdftotext("-layout")))
    for options in ([], ["-raw"]):
        print("pdftotext", *options, scores(map(unmarked, pdftotext(*options), PAGES), grids))
    found = {kind: reader_scores(pages) for kind, pages in readings.items()}
    print(*found.items(), sep="\n")
    assert found["digital"]["distance"] <= 0.03 and found["scan"]["distance"] <= 0.06
    assert min(found["digital"]["cells"], found["scan"]["cells"]) >= 0.95


@pytest.mark.skipif("EARLIER_VISCHAT" not in os.environ, reason="needs an earlier release")
def test_it_beats_an_earlier_releases_transcription(readings, folder):
    """That release gets its own default model, and each page as a file."""
    if not (preset := folder / "preset").exists():
        preset.mkdir()
        subprocess.run(["pdfseparate", folder / "pages.pdf", preset / "digital%d.pdf"], check=True)
        for path in pictures(folder, "scan"):
            shutil.copy(path, preset)
        command = [os.environ["EARLIER_VISCHAT"], "caption", preset, "--preset", "transcription"]
        subprocess.run([*command, "--include", "pdf"], check=True)
    for kind in ("digital", "scan"):
        texts = [(preset / f"{kind}{n + 1}.txt").read_text() for n in range(len(PAGES))]
        earlier = scores(map(unmarked, texts, PAGES), map(text_grids, texts))
        print("preset", kind, earlier)
        assert reader_scores(readings[kind])["distance"] < earlier["distance"]


def with_planted_faults(elements, rng):
    """Copies with one wrong digit, and with one row of a table dropped."""
    for index, one in enumerate(elements):
        if one.kind in RUNNING:
            continue
        digits, changed = list(re.finditer(r"\d", one.text)), []
        for digit in rng.sample(digits, min(len(digits), 3)):
            other = rng.choice("0123456789".replace(digit[0], ""))
            changed.append(("digit", one.text[: digit.start()] + other + one.text[digit.end() :]))
        rows = one.text.split("\n") if one.kind == "table" else []
        changed += (("row", "\n".join(rows[:n] + rows[n + 1 :])) for n in range(len(rows)))
        for kind, text in changed:
            wrong = Element(one.kind, text, one.box, one.level, one.marker)
            yield kind, [*elements[:index], wrong, *elements[index + 1 :]]


def test_planted_faults_are_flagged_and_right_pages_are_not(readings, folder, tmp_path):
    more = [known_page(seed) for seed in range(200, 300)]
    rng, flagged = random.Random(0), {}
    for name, pdf, replies in (
        ("model", folder / "pages.pdf", [page.elements for page in readings["digital"]]),
        ("perfect", print_pdf(tmp_path / "more.pdf", more), map(perfect_elements, more)),
    ):
        known_pages = PAGES if name == "model" else more
        for page, elements, known in zip(
            vc.load_pages(pdf, long_side=500).singly(), replies, known_pages, strict=True
        ):
            witness = page.text_layer(0), page[0].pixels
            is_flagged = bool(differences(elements, *witness))
            if not distance(body_text(elements), known):
                flagged.setdefault(f"{name}: right", []).append(is_flagged)
            for kind, wrong in () if is_flagged else with_planted_faults(elements, rng):
                flagged.setdefault(f"{name}: {kind}", []).append(bool(differences(wrong, *witness)))
    print({name: f"{sum(flags)} of {len(flags)}" for name, flags in flagged.items()})
    for name, flags in flagged.items():
        assert np.mean(flags) <= 0.05 if name.endswith("right") else np.mean(flags) >= 0.95


@pytest.mark.parametrize("kind", ["digital", "scan"])
def test_a_page_takes_half_of_llama_cpps_time(folder, tmp_path, kind):
    """Three pages, one at a time. Our time has the drawing, the checks and any second try.

    llama.cpp is given the rendered page, and writes as many tokens as our first reply has.
    """
    pytest.importorskip("llama_cpp")
    from mlx_vischat.bench.run_llama_cpp import LlamaCpp

    pair, real_map = vc.load("granite-docling"), Engine.map
    pair.stream(None, "Hello", vc.SamplingParams(max_tokens=2)).read()  # warms up
    files = {"decoder": pair.model.file.path, "mmproj": pair.embedder.file.path}
    llama = LlamaCpp(files | {"longest_span": 64, "canvas_tokens": None})
    prompt = (
        f"<|start_of_role|>user<|end_of_role|>{MEDIA_MARKER}Convert this page to docling."
        "<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>"
    )
    seconds, replies = [], []
    for number in (1, 2, 3):
        source = (
            (folder / "pages.pdf", number)
            if kind == "digital"
            else (folder / f"scan{number}.jpg", 1)
        )
        Image.fromarray(vc.load_pages(*source)[0].pixels).save(tmp_path / "page.png")
        replies.clear()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                Engine,
                "map",
                lambda *a, **k: (replies.append(r[1]) or r for r in real_map(*a, **k)),
            )
            started = time.perf_counter()
            assert pair.read(*source).pages[0].elements
        middle, first = time.perf_counter(), replies[0].completion
        llama.clear()
        rows, _ = llama.feed(prompt, str(tmp_path / "page.png"))
        llama.generate(len(first.tokens))
        seconds.append((middle - started, time.perf_counter() - middle))
        print(
            kind, len(first.tokens), "tokens", len(replies), "replies", seconds[-1], first.timings
        )
        assert rows == first.usage.prompt_tokens
    ours, theirs = np.mean(seconds, axis=0)
    print(f"{kind}: {ours:.1f} s against {theirs:.1f} s")
    assert ours <= theirs / 2


def numbered_pdf(path, count):
    path.write_bytes(
        text_pdf(*([f"Line {n} of page {p}" for n in range(20)] for p in range(count)))
    )
    return path


def read_and_measure(model, path):
    def run():
        with suppress(SystemExit), redirect_stdout(sys.stderr):
            main(
                [
                    "read",
                    path,
                    "-m",
                    model,
                    "-o",
                    f"{path}.out",
                    "--max-tokens",
                    "8",
                    "--max-image-tokens",
                    "64",
                ]
            )

    started = time.process_time()
    return measure(run)[1] | {"seconds": time.process_time() - started}


def test_a_page_costs_the_same_at_ten_pages_and_at_a_hundred(pair_files, tmp_path):
    model = pair_files("qwen3vl")[0]
    ten, hundred = (
        run_script(__file__, model, numbered_pdf(tmp_path / f"{n}.pdf", n)) for n in (10, 100)
    )
    print([(f"{one['seconds']:.1f} s", f"{one['rss_peak'] >> 20} MiB") for one in (ten, hundred)])
    assert (tmp_path / "100.pdf.out/100.md").read_text().count("Page 100")
    assert hundred["seconds"] < 12 * ten["seconds"]
    assert hundred["rss_peak"] < 1.5 * ten["rss_peak"]


def test_a_late_page_of_ten_thousand_costs_what_one_of_a_thousand_does(tmp_path):
    seconds = []
    for count in (1_000, 10_000):
        pages = vc.load_pages(
            numbered_pdf(tmp_path / "a.pdf", count), f"{count - 499}-", long_side=1024
        )
        started = time.process_time()
        assert all(page.text_layer(0).words and page[0].height for page in pages.singly())
        seconds.append((time.process_time() - started) / 500)
    print([f"{1000 * each:.1f} ms a page" for each in seconds])
    assert seconds[1] < 1.5 * seconds[0]


if __name__ == "__main__":
    print(json.dumps(read_and_measure(*sys.argv[1:])))
