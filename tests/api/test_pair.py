"""The one-line calls: complete, ask_many and typed answers."""

import gc
import inspect
import io
import itertools
import json
import threading
import weakref
from typing import Literal

import mlx.core as mx
import numpy as np
import pytest
from PIL import Image
from pydantic import BaseModel, Field

import mlx_vischat as vc
from support.engine import picture, script
from support.serving import WEATHER, image_part
from support.serving import picture as png

SHORT = vc.SamplingParams(max_tokens=5)
HELLO = [{"role": "user", "content": "Hello"}]


class Pet(BaseModel):
    kind: Literal["cat", "dog"]
    legs: int = Field(ge=0, le=4)


@pytest.fixture
def pair(tiny):
    return tiny("qwen3vl", max_image_tokens=24)


def test_complete_takes_pictures_as_sources_or_data_urls(pair):
    expected = pair.ask(png(1), "What?", SHORT, system="Be brief.")
    soft = pair.embedder.encode_image(png(1))
    for part in (*({"type": "image", "image": one} for one in (png(1), soft)), image_part(png(1))):
        question = {"role": "user", "content": [part, {"type": "text", "text": "What?"}]}
        reply = pair.complete([{"role": "system", "content": "Be brief."}, question], SHORT)
        assert (reply.text, reply.read(), reply.tool_calls) == (expected, expected, [])


@pytest.mark.parametrize("name", ["smolvlm", "gemma4e", "qwen35"])
def test_a_required_call_fits_its_schema_and_goes_back_into_the_history(tiny, name):
    pair, choice = tiny(name), {"type": "function", "function": {"name": "weather"}}
    reply = pair.complete(HELLO, tools=[WEATHER], tool_choice=choice)
    (call,) = reply.tool_calls
    assert (call.name, call.arguments["city"] in ("Oslo", "Rome")) == ("weather", True)
    result = {
        "role": "tool",
        "tool_call_id": call.id,
        "content": [{"type": "image", "image": picture()}],
    }
    answer = pair.complete([*HELLO, reply.message, result], SHORT, [WEATHER])
    assert answer.usage.image_tokens > 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"messages": "Hello"}, "messages is a str"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "image is missing"),
        ({"messages": [*HELLO, {"role": "tool", "content": "5"}]}, "no earlier message makes"),
        ({"messages": HELLO, "tool_choice": "required"}, "no tool may be called"),
        ({"messages": HELLO, "tools": [{"type": "function"}]}, r"tools\[0\].function is missing"),
    ],
)
def test_complete_names_what_is_wrong(pair, arguments, words):
    with pytest.raises(vc.InvalidInputError, match=words):
        pair.complete(**arguments)


def test_ask_many_is_lazy_and_in_order_and_equals_ask(pair):
    taken, params = [], vc.SamplingParams(max_tokens=12, stop=["e", "t"])
    endless = (taken.append(n) or picture(seed=n) for n in itertools.count())
    replies = pair.ask_many(endless, "What?", params, batch_size=3)
    assert taken == []
    texts = [reply.text for reply in itertools.islice(replies, 6) if reply.finish_reason]
    assert len(taken) < 30
    assert texts == [pair.ask(picture(seed=n), "What?", params) for n in range(6)]
    assert len(set(texts)) > 1


def test_ask_many_raises_in_a_bad_pictures_place_and_goes_on(pair):
    replies = pair.ask_many([picture(), "missing.png", picture()], "What?", SHORT)
    first = next(replies)
    with pytest.raises(vc.ImageError, match=r"missing\.png"):
        next(replies)
    assert [reply.text for reply in replies] == [first.text]


def test_a_class_gives_an_instance_and_a_dict_gives_a_dict(pair):
    pet = pair.ask(picture(), "Which pet?", schema=Pet)
    assert isinstance(pet, Pet)
    assert pair.ask(picture(), "Which pet?", schema=Pet.model_json_schema()) == pet.model_dump()


def test_json_that_is_cut_off_is_never_returned_in_silence(pair):
    with pytest.raises(vc.IncompleteReplyError, match="Raise max_tokens") as raised:
        pair.ask(None, "Which pet?", schema=Pet, max_tokens=4)
    assert raised.value.text.startswith("{")
    with pytest.raises(vc.IncompleteReplyError, match="stop string"):
        pair.ask(None, "Which pet?", vc.SamplingParams(stop="legs"), schema=Pet)
    with pytest.raises(vc.IncompleteReplyError):
        pair.ask(None, "How many?", schema={"const": 123456}, max_tokens=3)
    with pytest.warns(UserWarning, match="cut off"):
        pair.ask(None, "?", vc.SamplingParams(json_schema=Pet.model_json_schema(), max_tokens=4))


def test_a_schema_holds_after_free_reasoning(tiny, monkeypatch):
    pair, draw = tiny("qwen35"), vc.engine.sampling.Sampler.__call__
    thought = pair.model.tokenizer.encode("fur, ears\n</think>", special=True)
    script(monkeypatch, thought, then=draw)
    params = vc.SamplingParams(json_schema=Pet.model_json_schema())
    reply = pair.complete(HELLO, params, thinking=True)
    assert reply.reasoning == "fur, ears"
    assert json.loads(reply.text).keys() == {"kind", "legs"}


def test_both_loaders_take_the_image_limits(pair_files):
    decoder, mmproj = pair_files("qwen3vl")
    embedders = [
        vc.load(decoder, max_image_tokens=6).embedder,
        vc.load_vision_embedder(mmproj, max_image_tokens=6),
    ]
    assert [embedder.count_tokens(900, 600) for embedder in embedders] == [6, 6]
    assert vc.load_vision_embedder(mmproj, min_image_tokens=100).count_tokens(32, 32) == 100


def test_a_given_template_replaces_the_files(pair_files):
    template = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
    model = vc.load_model(pair_files("qwen3vl")[0], chat_template=template)
    renderer = vc.create_chat_renderer(model)
    renderer.add_user("Hi")
    assert model.tokenizer.decode(renderer.render_turn()) == "[Hi]"


def test_reprs_say_what_things_are(pair):
    chat = pair.create_chat(max_tokens=2)
    chat.add_user("Hi")
    reply = chat.respond()
    reply.read()
    for thing in (pair, pair.model, chat):
        assert repr(thing).startswith(f"{type(thing).__name__}('qwen3vl'")
    assert f"finish_reason={reply.finish_reason!r}" in repr(reply)
    assert f"length={chat.session.length}" in repr(chat.session)


def test_every_public_call_has_a_docstring():
    public = {name: getattr(vc, name) for name in vc.__all__ if callable(getattr(vc, name))}
    for name, kind in list(public.items()):
        members = vars(kind).items() if inspect.isclass(kind) else ()
        public |= {
            f"{name}.{member}": getattr(kind, member)
            for member, value in members
            if not member.startswith("_")
            and (inspect.isroutine(value) or isinstance(value, property))
        }
    signature_only = [
        name for name, one in public.items() if (one.__doc__ or "").startswith(f"{name}(")
    ]
    assert [name for name, one in public.items() if not one.__doc__] + signature_only == []


def test_ask_many_takes_a_picture_before_its_owner_closes_or_changes_it(pair):
    def pictures():
        with Image.open(io.BytesIO(png(1))) as image:
            yield image
        with io.BytesIO(png(2)) as file:
            yield file
        frame = np.array(vc.load_image_rgb(png(3)).pixels)
        yield frame
        frame[:] = vc.load_image_rgb(png(4)).pixels
        yield mx.array(frame)[::-1][::-1]  # Lazy, so no other thread could read it.
        frame[:] = 0

    expected = [pair.complete(asking(png(seed)), SHORT).tokens for seed in (1, 2, 3, 4)]
    assert [reply.tokens for reply in pair.ask_many(pictures(), "What?", SHORT)] == expected
    assert len(set(map(tuple, expected))) > 2


def asking(image):
    content = [{"type": "image", "image": image}, {"type": "text", "text": "What?"}]
    return [{"role": "user", "content": content}]


def test_ask_many_gives_the_replies_before_an_error_of_its_input(pair):
    def pictures():
        yield from (picture(), picture())
        raise OSError("The camera is gone")

    replies = pair.ask_many(pictures(), "What?", SHORT)
    assert all(reply.finish_reason for reply in itertools.islice(replies, 2))
    with pytest.raises(OSError, match="camera"):
        next(replies)


def test_a_prompt_that_a_worker_renders_uses_mlx_on_the_callers_thread_only(tiny, monkeypatch):
    threads, check = set(), vc.SoftTokens.__post_init__
    monkeypatch.setattr(
        vc.SoftTokens, "__post_init__", lambda s: threads.add(threading.get_ident()) or check(s)
    )
    tiny("smolvlm").complete(asking(png(1)), SHORT, [WEATHER])
    assert threads == {threading.get_ident()}


@pytest.mark.parametrize(
    "later",
    [
        [{"role": "assistant", "content": "It is"}],
        [
            {"role": "assistant", "tool_calls": [{"function": {"name": "weather"}}]},
            {"role": "tool", "content": None},
            {"role": "user", "content": "This is the tool's picture."},
        ],
    ],
)
def test_a_reply_need_not_name_a_tool_after_an_opening_or_a_result(tiny, later):
    pair, params = tiny("smolvlm"), vc.SamplingParams(max_tokens=2, logit_bias={100: 99})
    assert pair.complete([*HELLO, *later], params, [WEATHER]).tokens == [100, 100]


@pytest.mark.parametrize("kernels", ["host", "mlx"])
@pytest.mark.parametrize("name", ["smolvlm", "gemma4e", "qwen35moe"])
def test_a_dropped_pair_is_freed_at_once(pair_files, name, kernels):
    """Two large models may not fit together, so none may wait for the cycle collector."""
    gc.disable()
    try:
        pair = vc.load(*pair_files(name), kernels=kernels, max_image_tokens=16)
        pair.ask(png(1), "What?", SHORT)
        pair.decide(Pet, images=png(2))
        list(pair.ask_many([png(3)], "What?", SHORT))
        decoder = pair.model.decoder
        held = list(map(weakref.ref, (pair.model, pair.embedder, decoder, *decoder.blocks)))
        del pair, decoder
        assert [one() for one in held if one() is not None] == []
    finally:
        gc.enable()
