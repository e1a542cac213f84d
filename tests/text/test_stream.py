import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_vischat.text.reply.reasoning import ReasoningMarkers
from mlx_vischat.text.reply.stream import Delta, ReplyStream
from mlx_vischat.text.tokenizer.tokenizer import Tokenizer
from support.vocabularies import BYTE_TOKENS, qwen_like, vocabulary

QWEN = Tokenizer(qwen_like(), "qwen")
THINK = ReasoningMarkers("<think>", "</think>")
CHANNEL = ReasoningMarkers("<|channel>thought", "<channel|>")


def bytes_and(**groups):
    return Tokenizer(vocabulary("gemma4", ["▁"], byte=BYTE_TOKENS, merges=[], **groups), "tiny")


def deltas(text, tokenizer=QWEN, prompt="", **options):
    stream = ReplyStream(tokenizer, prompt_tail=tokenizer.encode(prompt, special=True), **options)
    pushed = [stream.push(token) for token in tokenizer.encode(text, special=True)]
    return [*pushed, stream.finish()], stream.stopped


def reply(*arguments, **options):
    parts, _ = deltas(*arguments, **options)
    return "".join(part.text for part in parts), "".join(part.reasoning for part in parts)


def test_an_emoji_of_four_byte_tokens_comes_whole():
    assert [part.text for part in deltas("🦙")[0]] == ["", "", "", "🦙", ""]


def test_an_unfinished_character_is_dropped_and_a_broken_one_replaced():
    stream, tokens = ReplyStream(QWEN), QWEN.encode("🦙")[:2]
    texts = [stream.push(token).text for token in [*tokens, *QWEN.encode("a"), *tokens]]
    assert "".join(texts) + stream.finish().text == "\ufffda"


def test_text_that_may_begin_a_stop_string_is_held_until_it_is_certain():
    parts, stopped = deltas("xENxEN", stop=["END"])
    assert [part.text for part in parts] == ["x", "", "", "ENx", "", "", "EN"]
    assert not stopped


@given(st.text("abé ", max_size=12), st.lists(st.text("abé ", max_size=3), max_size=3))
def test_the_answer_ends_before_the_first_stop_string_to_finish(text, stops):
    parts, stopped = deltas(text, stop=stops)
    answer, ended = text.lstrip(), []
    for size in range(len(answer) + 1):
        if ended := [stop for stop in stops if stop and answer[:size].endswith(stop)]:
            answer = answer[:size].removesuffix(max(ended, key=len))
            break
    assert ("".join(part.text for part in parts), stopped) == (answer, bool(ended))


@pytest.mark.parametrize("markers", [None, THINK])
def test_leading_whitespace_is_dropped_unless_kept(markers):
    assert reply(" \n a ", reasoning=markers) == ("a ", "")
    assert reply(" \n a ", reasoning=markers, keep_leading_space=True) == (" \n a ", "")


@pytest.mark.parametrize("kind", ["control", "user", "text"])
@pytest.mark.parametrize("markers", [THINK, CHANNEL])
def test_reasoning_comes_apart_from_the_answer(markers, kind):
    tokens = [markers.open.removesuffix("thought"), markers.close]
    tokenizer = bytes_and(**({} if kind == "text" else {kind: tokens}))
    rest = f"a < b.\n\nSo.\n{markers.close}\n\nYes. No."
    options = {"reasoning": markers, "stop": ["."]}
    expected = ("Yes", "a < b.\n\nSo.")
    assert reply(f"\n{markers.open}\n{rest}", tokenizer, **options) == expected
    assert reply(rest, tokenizer, f"model\n{markers.open}\n", **options) == expected
    closed = f"{markers.open}\n{markers.close}"
    assert reply("Yes", tokenizer, closed, **options) == ("Yes", "")


def test_reasoning_streams_and_survives_a_cut_off_reply():
    parts, _ = deltas("<think>x y</", reasoning=THINK)
    assert [part.reasoning for part in parts] == ["", "x", "", " y", "", "", "</"]
    assert not any(part.text for part in parts)


def test_a_stray_close_before_the_answer_is_dropped():
    assert reply("</think>\n\nYes", reasoning=THINK) == ("Yes", "")


def test_a_marker_that_a_user_typed_opens_nothing():
    prompt = "<think><|im_end|>\n<|im_start|>assistant\n"
    assert reply("Yes", prompt=prompt, reasoning=THINK) == ("Yes", "")


@pytest.mark.parametrize("text", ["Write <think>x</think>.", "<thin", "<things>"])
def test_what_only_resembles_an_opening_is_answer(text):
    assert reply(text, reasoning=THINK) == (text, "")


def test_control_tokens_add_no_text():
    assert deltas("<|im_start|>a", reasoning=THINK)[0] == [Delta(), Delta("a"), Delta()]
