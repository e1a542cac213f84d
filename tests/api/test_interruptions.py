"""Replies left open, Ctrl-C and forks give the right text or an error, never wrong text."""

import subprocess
import sys
from pathlib import Path

import pytest

import mlx_vischat as vc
from support.engine import assert_same_logits, logits_after, picture

PARAMS = vc.SamplingParams(max_tokens=8, logit_bias=dict.fromkeys(range(100, 120), 20))
PACKAGE = str(Path(vc.__file__).parent)


@pytest.fixture(params=["qwen3vl", "qwen35"])
def session(request, tiny):
    session = tiny(request.param).model.create_session()
    session.eval([20, 21, 22])
    return session


@pytest.mark.parametrize("tokens_read", [0, 2])
@pytest.mark.parametrize("use", ["generate", "eval", "restore"])
def test_a_reply_whose_session_moved_on_raises(session, use, tokens_read):
    start = session.fork()
    start.eval([30])
    reply = session.generate(PARAMS)
    for _ in range(tokens_read):
        next(reply)
    expected = session.fork()
    for one in (session, expected):
        if use == "generate":
            one.generate(PARAMS).read()
        elif use == "eval":
            one.eval([30, 31])
        else:
            one.restore(start)
    with pytest.raises(vc.InvalidInputError, match="while this reply was open"):
        reply.read()
    assert reply.finish_reason == "error"
    assert session.generate(PARAMS).read() == expected.generate(PARAMS).read()


def test_replies_on_forks_can_be_read_in_turns(session):
    expected = session.fork().generate(PARAMS).read()
    first, second = session.generate(PARAMS), session.fork().generate(PARAMS)
    pieces = list(zip(first, second, strict=True))
    assert ["".join(side) for side in zip(*pieces, strict=True)] == [expected] * 2


def lines_run(call, interrupt_at=None):
    """How many lines of the package `call` runs. Ctrl-C comes before the given one."""
    count = 0

    def trace(frame, event, _):
        nonlocal count
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        count += event == "line"
        if count == interrupt_at and event == "line":
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(None)
    return count


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("name", "kernels", "points"),
    [
        ("qwen35", "host", 20),
        ("gemma3", "host", 20),
        *(
            pytest.param(name, kernels, points, marks=pytest.mark.slow)
            for name in ("qwen35", "gemma4e")
            for kernels, points in (("host", 150), ("mlx", 20))
        ),
    ],
)
def test_ctrl_c_at_any_line_leaves_a_chat_consistent(tiny, name, kernels, points):
    pair, image = tiny(name, kernels, max_image_tokens=8), picture(64, 64)
    params = vc.SamplingParams(max_tokens=3, logit_bias=PARAMS.logit_bias)

    def start():
        pair.model.clear_cache()
        chat = pair.create_chat("Answer briefly, please.")
        chat.add_user("Hello")
        chat.respond(params).read()
        return chat

    def turn(chat):
        chat.add_user_image(image)
        chat.add_user("What is it?")
        chat.respond(params).read()
        chat.discard_turn()

    chat = start()
    total = lines_run(lambda: turn(chat))
    for line in range(1, total, total // points):
        chat = start()
        lines_run(lambda chat=chat: turn(chat), line)
        chat.discard_turn()
        chat.add_user("And now?")
        reply = chat.respond(params)
        logits = chat.session.logits
        reply.read()
        *asked, _ = chat.messages
        roles = [message.role for message in asked]
        assert roles == ["system", *["user", "assistant"] * (len(asked) // 2 - 1), "user"]
        assert_same_logits(logits, logits_after(pair.model, pair.model.prompter.render(asked)))


FORKING = """
import os, signal, sys
import numpy as np
import mlx_vischat as vc

pair = vc.load(sys.argv[1], kernels=sys.argv[2])
image, session = np.zeros((64, 64, 3), np.uint8), pair.model.create_session()
expected = pair.ask(image, "Hi", max_tokens=2)
session.eval([20])
if (child := os.fork()) == 0:
    signal.alarm(60)
    for use in (
        lambda: pair.ask(image, "Hi"),
        lambda: pair.create_chat().add_user_image(image),
        lambda: pair.embedder.encode_image(image),
        lambda: pair.decide_batch({"ok": {"type": "boolean"}}, ["a"]),
        lambda: pair.model.embed_text_rows([20]),
        lambda: session.eval([20]),
        session.sample,
        session.fork,
        lambda: vc.load(sys.argv[1]),
    ):
        try:
            use()
        except vc.VischatError as error:
            print("spawn" in str(error), flush=True)
    os._exit(0)
os.waitpid(child, 0)
print(pair.ask(image, "Hi", max_tokens=2) == expected)
"""


@pytest.mark.parametrize("kernels", ["host", "mlx"])
def test_a_forked_child_gets_an_error_and_its_parent_goes_on(pair_files, kernels):
    command = [sys.executable, "-c", FORKING, pair_files("qwen3vl")[0], kernels]
    assert subprocess.check_output(command, text=True).split() == ["True"] * 10
