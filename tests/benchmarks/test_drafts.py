"""The speed targets of drafts, as ratios to the same pair without them."""

import json
import os

import pytest

from mlx_vischat.bench.benchmark import Runtime, Workload
from mlx_vischat.bench.drafts import run_draft_benchmark
from support.full_size import FULL_SIZE
from support.known_pages import KnownPage, print_pdf
from vischat_conformance.pairs import write_pair

pytestmark = pytest.mark.bench

ROUNDS = int(os.environ.get("BENCH_ROUNDS", "3"))
PROSE = """\
The ferry left the north landing at a quarter past six, with eleven passengers and a load of
fence posts for the farms on the island. The water was flat, and the skipper let his apprentice
steer as far as the second buoy. Nobody on deck said much. Most of them made the crossing every
working day, and had long since run out of remarks about the weather, the price of diesel and
the state of the waiting room, whose roof the council had promised to mend in three successive
budgets.

Halfway over, the engine changed its note. It was a small change, and only the skipper and a
retired nurse in the second row looked up. He eased the throttle, sent the apprentice below with
a torch, and listened to the answer that came up through the hatch. A length of blue rope had
wound itself around the shaft. It had probably drifted from one of the mussel lines, which the
storm of the previous week had scattered along four miles of shore.

They anchored in the lee of the point and took turns with a bread knife tied to a boat hook. The
work lasted fifty minutes. During that time the teacher marked a pile of essays, two builders
agreed on a price for a garage that neither of them had seen, and the nurse handed round a bag
of plums from her own tree. When the last strand came free there was a modest cheer, and the
apprentice was allowed to keep the rope.

The report that the skipper filed that evening ran to three lines. It gave the position, the
cause and the length of the delay, and recommended that the company buy a proper cutter for each
of its boats. The company replied in the spring, thanked him for his diligence, and enclosed a
new bread knife.
"""


def print_prose(path):
    paragraphs = "".join(f"<p>{text}</p>" for text in PROSE.split("\n\n"))
    return print_pdf(path, [KnownPage(f"<section><h1>The Crossing</h1>{paragraphs}</section>", [])])


def measured(workload, rival=None):
    cases = run_draft_benchmark(workload, rounds=ROUNDS, rival=rival)
    print(json.dumps(cases, indent=1))
    return cases


@pytest.mark.parametrize("name", [None, "qwen3vl-2b"])
def test_a_right_prediction_wins_and_nothing_loses(tmp_path, name):
    files = write_pair(FULL_SIZE[name], tmp_path) if name else ()
    try:
        cases = measured(Workload(*map(str, files), image_tokens=64))
    finally:
        for path in files:
            path.unlink()
    ratios = {case: figures["ratio"] for case, figures in cases.items()}
    right = ratios.pop("right prediction")
    assert min(ratios.values()) >= 0.97
    assert right >= 3


def test_reading_a_page_of_prose(tmp_path):
    page, llama_cpp = print_prose(tmp_path / "prose.pdf"), Runtime("llama.cpp", "llama_cpp")
    rival = llama_cpp if llama_cpp.is_installed() else None
    (figures,) = measured(Workload("granite-docling", picture=str(page)), rival).values()
    assert figures["same_replies"]
    assert figures["ratio"] >= 2
    assert rival is None or figures["ratio_to_rival"] >= 3
