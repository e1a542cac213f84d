"""What a failure says is true, and enough to act on."""

import numpy as np
import pytest

from support.conformance_runs import run_cases
from support.faults.runs import PLANTED, run_planted
from vischat_conformance import View
from vischat_conformance.adapters.mlx_vischat import MlxPair, MlxSession


def first_fault(*cases):
    return run_cases(*cases).outcomes[-1].first_fault


def planted(name):
    (fault,) = (fault for _, fault in PLANTED if fault.name == name)
    return run_planted(fault, fault.case)[0]


def test_wrong_tokens_are_shown_as_text():
    message = planted("digits parted after the spaces before them")[0].message
    assert "= ' ' ' ' '1' '<end_of_utterance>'" in message
    assert "= '  ' '1' '<end_of_utterance>'" in message


def test_a_wrong_count_of_views_comes_with_sizes():
    for check in planted("long side ignored")[:2]:
        assert "8 views instead of 4. For pictures of 420x26" in check.message
        assert "llama.cpp has 4 of 64x64 pixels, 4 rows" in check.message
        assert "the backend has 8 of 64x64 pixels, 4 rows" in check.message


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("What", "what"),  # next to a view, but not a marker
        lambda text: text.replace("<|im_start|>", "", 1),  # the first token, but not a BOS
        lambda text: "a" + text,
    ],
)
def test_a_changed_prompt_is_not_blamed_on_markers_or_the_bos(change, monkeypatch):
    tokenize = MlxPair.tokenize
    monkeypatch.setattr(
        MlxPair, "tokenize", lambda p, text, *rest: tokenize(p, change(text), *rest)
    )
    fault = first_fault("qwen3vl/tiny")
    assert (fault.stage, fault.cause) == ("tokens", "")


@pytest.mark.parametrize("spoil", [lambda p: np.pad(p[1:-1], [(1, 1), (0, 0), (0, 0)]), "sharpen"])
def test_pixels_that_only_resemble_a_resizing_fault_get_no_cause(spoil, monkeypatch):
    def sharpened(pixels):
        plain = pixels.astype(int)
        edges = 2 * plain - np.roll(plain, 1, axis=1) - np.roll(plain, -1, axis=1)
        return (plain + edges // 4).clip(0, 255).astype(np.uint8)

    encode, change = MlxPair.encode, sharpened if spoil == "sharpen" else spoil
    monkeypatch.setattr(
        MlxPair, "encode", lambda *a: [View(v.rows, v.grid, change(v.pixels)) for v in encode(*a)]
    )
    fault = first_fault("qwen3vl/wide")
    assert (fault.stage, fault.cause) == ("geometry", "")


def test_from_a_row_is_said_only_if_all_earlier_rows_were_compared():
    assert "layer 5, from row 0" not in planted("span causal wrongly")[0].layer
    assert "of the rows before it only [0, " in planted("span causal wrongly")[0].layer
    assert "from row 0" in planted("subnormal Q4_0 scales read as zero")[0].layer


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda view: view, "encode returned a View, not a list of Views"),
        (lambda view: [view.rows], "a view is a ndarray, not a View"),
        (lambda view: [View(view.rows[None], view.grid)], "View.rows has shape (1, 12, 192), not"),
        (lambda view: [View(view.rows, None)], "View.grid is None, not two integers"),
        (lambda view: [View(view.rows, view.pixels)], "View.grid has shape (96, 128, 3)"),
        (lambda view: [View(view.rows, view.grid, view.pixels.T)], "not [height, width, 3]"),
        (lambda view: [view, View(view.rows[:, :5])], "differ in width: [5, 192]"),
    ],
)
def test_a_malformed_view_gets_a_plain_error(spoil, message, monkeypatch):
    encode = MlxPair.encode
    monkeypatch.setattr(MlxPair, "encode", lambda *arguments: spoil(*encode(*arguments)))
    assert message in first_fault("qwen3vl/tiny").message


@pytest.mark.parametrize("keeps_state", [True, False])
def test_a_case_that_fails_only_after_others_says_so(keeps_state, monkeypatch):
    feed = MlxSession.feed

    def spoiled(session, parts):
        first = vars(session.pair).setdefault("first", len(parts))
        is_wrong = len(parts) == 1 and (first > 1 or not keeps_state) and len(parts[0]) > 1
        return feed(session, parts)[:: -1 if is_wrong else 1]

    monkeypatch.setattr(MlxSession, "feed", spoiled)
    message = first_fault("smolvlm/tiny", "smolvlm/text-only").message
    assert ("freshly loaded pair, and failed after smolvlm/tiny" in message) == keeps_state
