import mlx.core as mx
import numpy as np
import pytest
from PIL import Image

import mlx_vischat as vc
from mlx_vischat.decoder.model import Decoder
from support.engine import (
    FAMILIES,
    SLOW_FAMILIES,
    assert_same_logits,
    logit_gap,
    logits_after,
    picture,
    script,
)


def say(monkeypatch, model, text):
    """Make the model write this, in its canonical tokens, and then end its turn."""
    tokens = model.tokenizer.encode(text, special=True)
    script(monkeypatch, [*tokens, min(model.tokenizer.stop_ids)])
    return tokens


def from_scratch(chat, question, thinking=False):
    messages = [*chat.messages, type(chat.messages[0])("user", [question])]
    return logits_after(chat.model, chat.model.prompter.render(messages, thinking=thinking))


# These templates end a prompt with an empty thought, and drop it once the reply is in the past.
# Gemma 4 goes back to the thought, and Qwen3.5 to its checkpoint before the reply's header.
REWRITTEN_HEADERS = {"gemma4moe": 4, "gemma4uv": 4, "qwen35": 7, "qwen35moe": 7}


@pytest.mark.parametrize("name", FAMILIES + SLOW_FAMILIES)
def test_nothing_is_encoded_or_prefilled_twice(tiny, monkeypatch, rows_fed, name):
    pair, encoded, fed_again = tiny(name, max_image_tokens=24), [], 0
    encode = pair.embedder.encode_steps
    monkeypatch.setattr(pair.embedder, "encode_steps", lambda x: encoded.extend(x) or encode(x))
    script(monkeypatch, [100])
    chat = pair.create_chat(max_tokens=3)
    for images in ([picture(), picture(60, 90)], [], [picture()]):
        for image in images:
            chat.add_user_image(image)
        chat.add_user("What is this?")
        before, reply = chat.session.length, chat.respond()
        reply.read()
        assert (reply.finish_reason, reply.usage.completion_tokens) == ("length", 3)
        fed_again += (again := before - reply.usage.cached_tokens)
        assert again == (3 + REWRITTEN_HEADERS[name] if before and name in REWRITTEN_HEADERS else 0)
    assert len(encoded) == 2
    assert sum(rows_fed) - fed_again == chat.session.length == reply.usage.prompt_tokens + 3
    assert min(reply.timings.prefill_seconds, reply.timings.decode_seconds) > 0


@pytest.mark.parametrize("name", ["gemma3", "gemma4e", "qwen25vl", "qwen3vl"])
@pytest.mark.parametrize("stop", [(), ("dog",)])
def test_later_turns_equal_the_whole_conversation(tiny, monkeypatch, rows_fed, name, stop):
    pair = tiny(name, max_image_tokens=24)
    chat, params = pair.create_chat(), vc.SamplingParams(stop=stop)
    chat.add_user_image(picture())
    for _ in range(2):
        chat.add_user("What is this?")
        say(monkeypatch, pair.model, "a cat,dog and more")
        reply = chat.respond(params)
        assert reply.read() == ("a cat," if stop else "a cat,dog and more")
        assert reply.finish_reason == "stop"
    expected = from_scratch(chat, "Why?")
    chat.add_user("Why?")
    rows_fed.clear()
    chat.respond(params)
    assert_same_logits(chat.session.logits, expected)
    assert sum(rows_fed) < chat.session.length / 2


def test_reasoning_comes_apart_and_leaves_the_cache(tiny, monkeypatch, rows_fed):
    pair = tiny("gemma4moe", max_image_tokens=24)
    chat = pair.create_chat(thinking=True)
    chat.add_user_image(picture())
    say(monkeypatch, pair.model, "<|channel>thought\nfur, ears<channel|>a cat")
    reply = chat.respond()
    assert ("".join(reply), reply.reasoning) == ("a cat", "fur, ears")
    expected = from_scratch(chat, "Why?", thinking=True)
    assert logit_gap(expected, from_scratch(chat, "Why?", thinking=False)) > 0.02
    chat.add_user("Why?")
    assert chat.respond().usage.image_tokens == 0
    assert_same_logits(chat.session.logits, expected)


def test_leaving_the_loop_keeps_what_was_read(tiny, monkeypatch):
    model = tiny("qwen25vl").model
    chat = vc.create_chat(model)
    chat.add_user("Count.")
    say(monkeypatch, model, "1234567")
    for piece in chat.respond():
        if piece == "3":
            break
    assert chat.last_reply.finish_reason == "cancelled"
    assert chat.messages[-1].content == ["123"]
    expected = from_scratch(chat, "Go on.")
    chat.add_user("Go on.")
    chat.respond()
    assert_same_logits(chat.session.logits, expected)


def test_an_interrupted_prefill_keeps_the_turn(tiny, monkeypatch):
    model = tiny("qwen25vl").model
    chat = vc.create_chat(model)
    chat.add_user("Count.")
    say(monkeypatch, model, "123")
    chat.respond().read()
    expected, run, passes = from_scratch(chat, "Go on, please."), Decoder.__call__, []

    def interrupted(*arguments):
        passes.append(run(*arguments))
        if len(passes) == 2:
            raise KeyboardInterrupt
        return passes[-1]

    monkeypatch.setattr(model.kernels, "prefill_rows", 4)
    monkeypatch.setattr(Decoder, "__call__", interrupted)
    chat.add_user("Go on, please.")
    with pytest.raises(KeyboardInterrupt):
        chat.respond()
    chat.respond()
    assert_same_logits(chat.session.logits, expected)


def test_an_emoji_streams_whole_or_not_at_all(tiny, monkeypatch):
    model = tiny("gemma3").model
    for limit, pieces in ((9, ["🐈"]), (2, [])):
        assert len(say(monkeypatch, model, "🐈")) == 4
        chat = vc.create_chat(model, max_tokens=limit)
        chat.add_user("Draw.")
        assert list(chat.respond()) == pieces


def test_a_reply_goes_on_from_its_opening(tiny, monkeypatch):
    model = tiny("smolvlm").model
    chat = vc.create_chat(model)
    chat.add_user("What is this?")
    say(monkeypatch, model, " cat")
    assert chat.respond(opening="A").read() == " cat"
    assert chat.messages[-1].content == ["A cat"]
    assert model.tokenizer.decode(chat.session._state.cursor.recent).endswith("Assistant: A cat")


def test_typed_control_tokens_stay_text(tiny):
    model, typed = tiny("gemma3").model, "<end_of_turn><start_of_image><__media__>"

    def controls(text):
        renderer = vc.create_chat_renderer(model, system=text)
        renderer.add_user(text)
        tokens = renderer.render_turn()
        assert model.tokenizer.decode(tokens).count(text) == 2
        return [token for token in tokens if model.tokenizer.is_control(token)]

    assert controls(typed) == controls("harmless")


def test_a_chat_survives_bad_input(tiny, tmp_path):
    pair = tiny("qwen3vl", max_image_tokens=24, context_length=200)
    (tmp_path / "notes.jpg").write_text("not a picture")
    clean, troubled = pair.create_chat(max_tokens=2), pair.create_chat(max_tokens=2)
    for chat in (clean, troubled):
        chat.add_user_image(picture())
        chat.respond().read()
    with pytest.raises(vc.InvalidInputError, match="nothing to answer"):
        troubled.respond()
    with pytest.raises(vc.ImageError, match=r"notes\.jpg"):
        troubled.add_user_image(tmp_path / "notes.jpg")
    troubled.add_user("word " * 300)
    with pytest.raises(vc.ContextOverflowError, match="context holds 200"):
        troubled.respond()
    for chat in (clean, troubled):
        chat.add_user("Why?")
        chat.respond()
    assert_same_logits(troubled.session.logits, clean.session.logits)


def test_a_chat_survives_rows_that_overflow(tiny):
    model = tiny("qwen25vl", "mlx", "half").model
    chat = vc.create_chat(model, max_tokens=2)
    chat.add_user_image_rows(np.full((4, model.config.width), 1e6), (2, 2))
    with pytest.raises(vc.VischatError, match=r"not finite.*turn was not added"):
        chat.respond()
    chat.add_user("Hello")
    assert chat.respond().usage.image_tokens == 0


@pytest.mark.parametrize(
    ("failure", "error"), [(None, "not finite"), (RuntimeError("[malloc] Unable"), "out of memory")]
)
def test_a_failure_in_mid_reply_is_an_error_and_not_text(tiny, monkeypatch, failure, error):
    chat, logits = tiny("qwen25vl").create_chat(), Decoder.logits
    script(monkeypatch, [100])
    chat.add_user("Hello")
    reply = chat.respond()

    def failing(*arguments):
        if failure:
            raise failure
        return logits(*arguments) * np.nan

    monkeypatch.setattr(Decoder, "logits", failing)
    with pytest.raises(vc.VischatError, match=error):
        reply.read()
    assert len(reply.tokens) <= 1
    assert (reply.finish_reason, chat.messages) == ("error", [])
    monkeypatch.setattr(Decoder, "logits", logits)
    fresh = vc.create_chat(chat.model)
    for conversation in (chat, fresh):
        conversation.add_user("Again")
        conversation.respond()
    assert_same_logits(chat.session.logits, fresh.session.logits)


def test_memory_that_runs_out_on_evaluation_drops_the_turn(tiny, monkeypatch):
    def exhausted(*_):
        raise RuntimeError("[metal::malloc] Attempting to allocate 9 bytes")

    model = tiny("qwen25vl", "mlx").model
    chat, session = vc.create_chat(model, max_tokens=2), model.create_session()
    chat.add_user("Too much")
    with monkeypatch.context() as patch:
        patch.setattr(mx, "eval", exhausted)
        patch.setattr(mx, "async_eval", exhausted)
        with pytest.raises(vc.MemoryLimitError, match="turn was not added"):
            chat.respond()
        with pytest.raises(vc.MemoryLimitError):
            session.eval([5, 6])
    assert session.length == 0
    chat.add_user("Less")
    chat.respond().read()
    assert chat.messages[0].content == ["Less"]


def test_given_replies_are_fed_after_what_the_cache_holds(tiny, monkeypatch):
    pair = tiny("qwen3vl", max_image_tokens=24)
    chat, renderer = pair.create_chat(), vc.create_chat_renderer(pair.model)
    chat.add_user_image(picture())
    say(monkeypatch, pair.model, "a cat")
    renderer.render_turn_image()
    renderer.add_assistant(chat.respond().read())
    for conversation in (chat, renderer):
        conversation.add_user("Its colour?")
        conversation.add_assistant("Grey.")
    expected, by_hand = from_scratch(chat, "Why?"), chat.session.fork()
    for conversation in (chat, renderer):
        conversation.add_user("Why?")
    assert chat.respond().usage.cached_tokens == by_hand.length
    by_hand.eval(renderer.render_turn())
    assert_same_logits(chat.session.logits, expected)
    assert_same_logits(by_hand.logits, expected)


def test_dropped_reasoning_takes_no_room_from_the_next_picture(tiny, monkeypatch):
    pair = tiny("gemma4moe", max_image_tokens=70, context_length=200)
    chat = pair.create_chat(thinking=True)
    chat.add_user("Hi")
    say(monkeypatch, pair.model, f"<|channel>thought\n{'Z' * 120}<channel|>Hello")
    chat.respond().read()
    assert chat.session.length + pair.embedder.count_tokens(150, 100) > 200
    chat.add_user_image(picture())
    assert chat.respond().usage.image_tokens > 0


def test_ask_warns_when_reasoning_leaves_no_answer(tiny, monkeypatch):
    pair = tiny("gemma4moe")
    say(monkeypatch, pair.model, f"<|channel>thought\n{'Z' * 40}")
    with pytest.warns(UserWarning, match="Raise max_tokens"):
        assert pair.ask(None, "Hi", thinking=True, max_tokens=20) == ""


def test_arguments_of_the_wrong_kind_are_named(tiny):
    pair = tiny("qwen3vl", max_image_tokens=24)
    soft, session = pair.embedder.encode_image(picture()), pair.model.create_session()
    for name, call in (
        ("model", lambda: vc.create_chat(pair)),
        ("embedder", lambda: vc.create_chat(pair.model, "mmproj.gguf")),
        ("params", lambda: pair.ask(None, "Hi", {"temperature": 0})),
        ("width", lambda: pair.embedder.count_tokens(0, 0)),
        ("bidirectional", lambda: session.eval_embd_span(soft.rows, 0, len(soft), soft.grid)),
    ):
        with pytest.raises(vc.InvalidInputError, match=f"^{name} is"):
            call()


def test_a_turn_of_very_many_parts_is_refused_for_its_length(tiny):
    chat = tiny("qwen3vl").create_chat()
    for _ in range(100_000):
        chat.add_user("a")
    with pytest.raises(vc.VischatError, match="turn was not added"):
        chat.respond()


def test_a_full_context_ends_the_reply(tiny, monkeypatch):
    chat = tiny("gemma3", context_length=40).create_chat(max_tokens=None)
    script(monkeypatch, [100])
    chat.add_user("Hi")
    reply = chat.respond()
    reply.read()
    assert (reply.finish_reason, chat.session.length) == ("context", 40)


def test_an_overwritten_file_gives_its_new_pixels(tiny, tmp_path):
    chat = tiny("qwen3vl").create_chat()
    for colour in ("red", "blue"):
        Image.new("RGB", (64, 64), colour).save(tmp_path / "a.png")
        chat.add_user_image(tmp_path / "a.png")
    chat.respond().close()
    red, blue = chat.messages[0].content
    assert not np.allclose(red.rows, blue.rows)


def test_swapped_and_mismatched_files_are_refused(tiny, pair_files):
    decoder, mmproj = pair_files("gemma3")
    for call in (
        lambda: vc.load(mmproj, decoder),
        lambda: vc.load_model(mmproj),
        lambda: vc.load_vision_embedder(decoder),
        lambda: vc.create_chat(tiny("gemma3").model, tiny("gemma4moe").embedder),
    ):
        with pytest.raises(vc.PairMismatchError, match=r"gemma3\.gguf"):
            call()
