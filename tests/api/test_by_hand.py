import subprocess
import sys
import threading

import mlx.core as mx
import numpy as np
import pytest

import mlx_vischat as vc
from support.engine import FAMILIES, KERNELS, assert_same_logits, logit_gap, logits_after, picture

QUESTION = "Describe this image."
UNTILED = [name for name in FAMILIES if name != "smolvlm"]


def easy_path(pair, image, tokens=5):
    chat = pair.create_chat("Be brief.", max_tokens=tokens)
    chat.add_user_image(image)
    chat.add_user(QUESTION)
    reply = chat.respond()
    return chat, np.array(chat.session.logits), reply


def by_hand(pair, image):
    soft = pair.embedder.encode_image(image)
    renderer = vc.create_chat_renderer(pair.model, system="Be brief.")
    renderer.add_user(QUESTION)
    return renderer, soft, *renderer.render_turn_image()


def spliced(model, head, rows, tail):
    joined = vc.concat_rows(model.embed_text_rows(head), rows, model.embed_text_rows(tail))
    return joined, len(head), len(head) + len(rows)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("name", UNTILED)
def test_spliced_rows_equal_the_chat(tiny, name, kernels):
    pair = tiny(name, kernels, max_image_tokens=24)
    _, expected, reply = easy_path(pair, picture())
    _, soft, head, tail = by_hand(pair, picture())
    span = spliced(pair.model, head, soft.rows, tail)
    session = pair.model.create_session()
    session.eval_embd_span_mrope(*span, soft.grid)
    assert_same_logits(session.logits, expected)
    assert session.position == len(head) + (max(soft.grid) or len(soft)) + len(tail)
    params = vc.SamplingParams(max_tokens=5)
    streamed = pair.model.create_session().generate_embd(*span, soft.grid, params)
    assert "".join(streamed) == reply.read()
    for token in reply.tokens:
        assert session.sample(params) == token
        session.eval([token])


@pytest.mark.parametrize("name", FAMILIES)
def test_parts_and_rows_from_a_file_equal_the_chat(tiny, tmp_path, name):
    pair = tiny(name, max_image_tokens=24)
    _, expected, _ = easy_path(pair, picture())
    _, soft, head, tail = by_hand(pair, picture())
    assert_same_logits(logits_after(pair.model, [head, soft, tail]), expected)
    soft.save(tmp_path / "soft")
    loaded = vc.SoftTokens.load(tmp_path / "soft")
    forms = [(loaded,)] + [(np.array(soft.rows), soft.grid)] * (name in UNTILED)
    for arguments in forms:
        chat = vc.create_chat(pair.model, system="Be brief.")
        chat.add_user_image_rows(*arguments)
        chat.add_user(QUESTION)
        chat.respond()
        assert_same_logits(chat.session.logits, expected)


@pytest.mark.parametrize("name", ["gemma3", "qwen3vl", "smolvlm"])
def test_a_second_turn_by_hand_equals_the_chat(tiny, name):
    pair = tiny(name, max_image_tokens=24)
    chat, _, reply = easy_path(pair, picture())
    renderer, soft, head, tail = by_hand(pair, picture())
    renderer.add_assistant(reply.read())
    for conversation in (chat, renderer):
        conversation.add_user("And then?")
    chat.respond()
    parts = [head, soft, tail, reply.tokens, renderer.render_turn()]
    assert_same_logits(chat.session.logits, logits_after(pair.model, parts))


@pytest.mark.parametrize("name", FAMILIES)
def test_tokens_equal_their_rows(tiny, name):
    model, tokens = tiny(name).model, list(range(20, 50))
    session, rows = model.create_session(), model.embed_text_rows(tokens)
    session.eval_embd(rows[:10])
    session.eval_embd(vc.concat_rows(model.embed_text_rows([]), rows[10:]))
    assert_same_logits(session.logits, logits_after(model, [tokens]))


def test_a_narrow_splice_equals_zeros_in_the_deepstack_slices(tiny):
    pair = tiny("qwen3vl", max_image_tokens=24)
    _, soft, head, tail = by_hand(pair, picture())
    width, zeroed = pair.model.config.width, np.array(soft.rows)
    zeroed[:, width:] = 0
    logits = []
    for rows in (soft.rows[:, :width], zeroed, soft.rows):
        session = pair.model.create_session()
        session.eval_embd_span_mrope(*spliced(pair.model, head, rows, tail), soft.grid)
        logits.append(session.logits)
    assert_same_logits(logits[0], logits[1])
    assert logit_gap(logits[0], logits[2]) > 0.02
    with pytest.raises(vc.InvalidInputError, match=f"{width} wide.* {4 * width} wide"):
        vc.create_chat(pair.model).add_user_image_rows(soft.rows[:, :width], soft.grid)


def test_tokenize_mm_gives_one_part_a_tile_and_one_bos(tiny):
    pair = tiny("smolvlm")
    soft = pair.embedder.encode_image(picture())
    parts = pair.model.tokenize_mm("a<__media__>b", [soft])
    columns, rows = soft.tile_grid
    assert sum(isinstance(part, vc.SoftTokens) for part in parts) == columns * rows + 1
    gemma = tiny("gemma3").model
    for text in ("<bos>hello", "hello"):
        assert gemma.tokenize_mm(text)[0].count(gemma.tokenizer.bos_id) == 1
    with pytest.raises(vc.InvalidInputError, match=r"2 <__media__> markers for 1 images"):
        pair.model.tokenize_mm("<__media__><__media__>", [soft])
    with pytest.raises(vc.InvalidInputError, match="whole SoftTokens"):
        vc.create_chat(pair.model).add_user_image_rows(soft.rows, soft.grid)


ONES = np.ones((6, 192), np.float32)
BAD_CALLS = {
    "does not lie within": lambda s: s.eval_embd_span(ONES, 2, 7),
    r"\[4, 2\)": lambda s: s.eval_embd_span(ONES, 4, 2),
    "lo is -1": lambda s: s.eval_embd_span(ONES, -1, 2),
    "makes 6 rows, but the image has 4": lambda s: s.eval_embd_span_mrope(ONES, 0, 4, (3, 2)),
    "two whole numbers": lambda s: s.eval_embd_span_mrope(ONES, 0, 4, (-2, -2)),
    "100 wide.* 192 wide": lambda s: s.eval_embd(ONES[:, :100]),
    "row 5 holds NaN": lambda s: s.eval_embd(mx.array(np.vstack([ONES[:5], ONES[:1] * np.inf]))),
    "at least one row": lambda s: s.generate_embd(ONES[0], 0, 1),
    "outside the vocabulary": lambda s: s.decode_parts([[20], [10**6]]),
    "whole numbers": lambda s: s.eval("text"),
    "the context holds 8,192": lambda s: s.eval([20] * 8191),
}


@pytest.mark.parametrize("cause", BAD_CALLS)
def test_bad_input_is_refused_before_the_session_changes(tiny, cause):
    model = tiny("qwen3vl").model
    session = model.create_session()
    session.eval([20, 21])
    with pytest.raises(vc.VischatError, match=cause):
        BAD_CALLS[cause](session)
    session.eval([22])
    assert session.position == 3
    assert_same_logits(session.logits, logits_after(model, [[20, 21, 22]]))


@pytest.mark.parametrize("kernels", KERNELS)
def test_forks_and_sessions_leave_each_other_alone(tiny, kernels):
    pair = tiny("qwen25vl", kernels, max_image_tokens=24)
    start = [[20], pair.embedder.encode_image(picture())]
    first, other = pair.model.create_session(), pair.model.create_session()
    first.decode_parts(start)
    saved, fork = first.fork(), first.fork()
    for step in range(3):
        for session, base in ((first, 30), (fork, 40), (other, 50)):
            session.eval([base + step])
    assert_same_logits(fork.logits, logits_after(pair.model, [*start, [40, 41, 42]]))
    assert_same_logits(first.logits, logits_after(pair.model, [*start, [30, 31, 32]]))
    assert_same_logits(other.logits, logits_after(pair.model, [[50, 51, 52]]))
    first.restore(saved)
    first.eval([40, 41, 42])
    assert_same_logits(first.logits, fork.logits)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("name", ["gemma4e", "qwen3vlmoe", "qwen35", "smolvlm"])
def test_a_chat_moves_between_threads(pair_files, name, kernels):
    pair = vc.load(*pair_files(name), kernels=kernels, max_image_tokens=24)
    chat, replies = pair.create_chat(max_tokens=3), []

    def turn():
        chat.add_user_image(picture())
        replies.append(chat.respond())
        next(replies[-1], None)

    for _ in range(2):
        thread = threading.Thread(target=turn)
        thread.start()
        thread.join()
    turn()
    assert len(replies) == 3


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("name", ["gemma4e", "qwen35"])
def test_an_open_reply_moves_between_threads(tiny, name, kernels):
    pair, params = tiny(name, kernels), vc.SamplingParams(max_tokens=4, logit_bias={100: 99})
    chat, pieces = pair.create_chat(), []
    chat.add_user("Hello")
    reply = chat.respond(params)
    for _ in range(4):
        thread = threading.Thread(target=lambda: pieces.append(next(reply)))
        thread.start()
        thread.join()
    assert pieces == [pair.model.tokenizer.decode([100])] * 4


def test_text_rows_in_a_plain_array_keep_their_per_layer_embeddings(tiny):
    model, tokens = tiny("gemma4e").model, [5, 9, 5, 40]
    by_id, by_value = model.create_session(), model.create_session()
    by_id.eval(tokens)
    by_value.eval_embd(np.array(model.embed_text_rows(tokens)))
    np.testing.assert_allclose(by_value.logits, by_id.logits, atol=1e-4)


LATE_THREAD = """
import sys, threading
import numpy as np
import mlx_vischat as vc

def work():
    threading.main_thread().join()
    print(next(pair.ask_many([np.zeros((9, 9, 3), np.uint8)], max_tokens=1)).usage.image_tokens)

pair = vc.load(*sys.argv[1:], max_image_tokens=16)
threading.Thread(target=work).start()
"""


def test_a_thread_may_use_a_model_after_the_main_thread_has_ended(pair_files):
    command = [sys.executable, "-c", LATE_THREAD, *pair_files("qwen35")]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert int(done.stdout or 0) > 0, done.stderr
