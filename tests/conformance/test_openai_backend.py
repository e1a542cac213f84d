"""`--backend openai`: how replies are judged, and the life of the server."""

import shlex
import socket
import sys

import numpy as np
import pytest

from vischat_conformance import ConformanceError, Suite, check_backend
from vischat_conformance.adapters.openai import OpenAiServer
from vischat_conformance.adapters.server import HOST, Server, free_port
from vischat_conformance.conversations import CONVERSATIONS
from vischat_conformance.errors import BadResult
from vischat_conformance.golden import Golden
from vischat_conformance.logprobs import Vocabulary, judge_logprobs

PYTHON = shlex.quote(sys.executable)
VOCABULARY = Vocabulary([b"a", b"b", b"\xc3", b"<eos>", b"c"], [True, True, True, False, True])
# The greedy reply is "a", "c", half a character, then "b".
LOGITS = np.array([[6, 3, 4, -2, 1], [0, 2, 4, -1, 7], [1, -3, 5, 0, 2], [2, 8, -1, 0, 5]], float)
BIAS = np.array([0, 0, -100, -100, 0])


def golden_of(logits):
    steps = {"step_logits": logits[1:], "step_tokens": logits[:-1].argmax(axis=1)}
    return Golden({"logits": logits[0], **steps})


def reply_to(logits):
    """The entries from a server whose model has these logits."""
    entries = []
    for row in logits[:3]:
        values = row - np.log(np.exp(row).sum())
        scored = [
            {"token": f"t{n}", "bytes": list(spelling), "logprob": values[n]}
            for n, spelling in enumerate(VOCABULARY.spellings)
        ]
        top = [scored[n] for n in np.argsort(-values)[:3]]
        entries.append({**scored[(row + BIAS).argmax()], "top_logprobs": top})
    return entries


def verdicts(entries, logits=LOGITS):
    checks = judge_logprobs(entries, golden_of(logits), VOCABULARY, 0.015)
    return {check.stage: check.status for check in checks}


def changed(step, token, by):
    logits = LOGITS.copy()
    logits[step, token] += by
    return logits


def test_a_request_bans_what_is_not_plain_and_ends_where_that_matters():
    assert VOCABULARY.logit_bias() == {"2": -100, "3": -100}
    assert VOCABULARY.reply_length(golden_of(LOGITS)) == 3


@pytest.mark.parametrize("logits", [LOGITS, LOGITS + BIAS], ids=["before the bias", "after it"])
def test_right_values_pass(logits):
    assert verdicts(reply_to(logits)) == {"end-to-end": "passed", "steps": "passed"}


@pytest.mark.parametrize(
    ("logits", "want"),
    [
        (changed(0, 1, 0.1), {"end-to-end": "failed", "steps": "passed"}),
        (changed(2, 4, 0.1), {"end-to-end": "passed", "steps": "failed"}),
        (LOGITS[:, [0, 2, 1, 3, 4]], {"end-to-end": "failed", "steps": "failed"}),
    ],
    ids=["first token", "last token", "right values on the wrong tokens"],
)
def test_a_wrong_value_fails_its_stage(logits, want):
    assert verdicts(reply_to(logits)) == want


@pytest.mark.parametrize(
    "damage",
    [
        lambda entries: entries[0]["top_logprobs"].pop(1),
        lambda entries: entries[0]["top_logprobs"][2].update(logprob=float("nan")),
        lambda entries: entries[1]["top_logprobs"].clear(),
        lambda entries: [entries.pop(), entries.pop()],
    ],
    ids=["a likely token left out", "not a number", "no alternatives", "a short reply"],
)
def test_a_damaged_reply_fails(damage):
    entries = reply_to(LOGITS)
    damage(entries)
    assert verdicts(entries)["end-to-end"] == "failed"


def test_nothing_is_compared_after_a_near_tie_goes_the_other_way():
    theirs = changed(0, 1, 3.01)
    theirs[1:] = -theirs[1:]
    assert verdicts(reply_to(theirs), changed(0, 1, 2.99)) == {"end-to-end": "passed"}


@pytest.mark.parametrize("name", ["gemma3", "qwen3vl"])
def test_a_vocabulary_spells_the_prompt(name, pair_files):
    suite = Suite()
    case = suite.case(f"{name}/text-only")
    spellings = Vocabulary.read(pair_files(name)[0]).spellings
    text = b"".join(spellings[token] for token in suite.golden(case)["tokens"]).decode()
    assert text.removeprefix("<bos>") == case.turns[0].text


def test_vischat_serve_passes_and_only_conversations_are_sent():
    command = f"{PYTHON} -m mlx_vischat serve -m {{decoder}} --mmproj {{mmproj}} --port {{port}}"
    backend = OpenAiServer(f"{command} --dtype float32")
    report = check_backend(backend, ["qwen3vl/chat-*", "qwen3vl/wide"])
    assert report.ok, [outcome.describe() for outcome in report.outcomes]
    assert [outcome.case.name for outcome in report.outcomes] == list(CONVERSATIONS)


@pytest.mark.slow
def test_vischat_serve_gives_smolvlm_a_picture_as_its_template_does():
    command = f"{PYTHON} -m mlx_vischat serve -m {{decoder}} --mmproj {{mmproj}} --port {{port}}"
    backend = OpenAiServer(f"{command} --dtype float32")
    backend.deviations = ["smolvlm-space"]
    report = check_backend(backend, ["smolvlm/chat-*"])
    assert report.ok, [outcome.describe() for outcome in report.outcomes]
    assert [outcome.deviation for outcome in report.outcomes] == ["", "smolvlm-space", ""]


def test_a_server_that_exits_fails_with_its_last_words():
    backend = OpenAiServer(f"""{PYTHON} -c "exit('no such model')" {{port}}""")
    (outcome,) = check_backend(backend, ["qwen3vl/chat-text"]).outcomes
    assert "exited with code 1; its output ends: no such model" in outcome.describe()


def test_a_silent_server_times_out():
    server = Server([sys.executable, "-c", "import time; time.sleep(600)"], free_port(), 0.2)
    with pytest.raises(BadResult, match=r"no answer in 0\.2 s"):
        server.request("/v1/models")
    server.stop()


def test_stopping_frees_the_port(tmp_path):
    port = free_port()
    (tmp_path / "reply").write_text("[1]")
    options = [str(port), "--bind", HOST, "--directory", str(tmp_path)]
    server = Server([sys.executable, "-m", "http.server", *options], port, 60)
    assert server.request("/reply") == [1]
    with pytest.raises(BadResult, match="with 404"):
        server.request("/v1/models")
    server.stop()
    socket.create_server((HOST, port)).close()


@pytest.mark.parametrize(
    ("command", "message"),
    [("", "give a command"), ("no-such-server --port {port}", "no-such-server was not found")],
)
def test_a_command_that_cannot_serve_is_refused(command, message):
    with pytest.raises(ConformanceError, match=message):
        OpenAiServer(command)
