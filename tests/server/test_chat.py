"""Chat completions, through the stock openai client."""

from typing import Literal

import mlx.core as mx
import numpy as np
import pytest
from PIL import Image
from pydantic import BaseModel

import mlx_vischat as vc
from mlx_vischat.text.message import Message
from support.live_server import live_server
from support.serving import CHAT, call, chat_body, content, picture, png, user


def complete(client, *messages, **options):
    options = {"max_tokens": 6, **options}
    return client.chat.completions.create(model="any", messages=list(messages), **options)


def logprobs(reply):
    return [entry.logprob for entry in reply.choices[0].logprobs.content]


def test_a_reply_equals_the_python_api_on_another_thread(client, pair):
    reply = complete(client, {"role": "system", "content": "Be brief."}, user(picture(1), "What?"))
    chat = pair.create_chat("Be brief.", 6)
    chat.add_user_image(picture(1))
    chat.add_user("What?")
    expected = chat.respond()
    assert reply.choices[0].message.content == expected.read() != ""
    assert reply.choices[0].finish_reason == expected.finish_reason
    assert reply.usage.prompt_tokens == expected.usage.prompt_tokens
    assert reply.usage.total_tokens == expected.usage.prompt_tokens + len(expected.tokens)
    assert [model.id for model in client.models.list()] == [reply.model] == ["qwen3vl"]


def test_a_stream_adds_up_to_the_whole_reply(client):
    message, options = user(picture(1), "hi"), {"logprobs": True}
    whole = complete(client, message, **options)
    *chunks, last = complete(
        client, message, stream=True, stream_options={"include_usage": True}, **options
    )
    choices = [chunk.choices[0] for chunk in chunks]
    assert choices[0].delta.role == "assistant"
    assert "".join(c.delta.content or "" for c in choices) == whole.choices[0].message.content
    assert [c.finish_reason for c in choices if c.finish_reason] == [whole.choices[0].finish_reason]
    streamed = [entry.logprob for c in choices[1:] for entry in c.logprobs.content]
    assert streamed == pytest.approx(logprobs(whole), abs=1e-4)
    assert last.choices == []
    assert last.usage.completion_tokens == whole.usage.completion_tokens == len(streamed)


def test_pictures_stay_in_their_turns_and_logprobs_are_the_models(client, pair):
    first, second = picture(2), picture(3, (40, 90))
    history = [user(first, "One"), {"role": "assistant", "content": "Yes"}, user("Two", second)]
    history += [{"role": "assistant", "content": "No"}, user("And now?")]
    reply = complete(client, *history, logprobs=True, top_logprobs=3)
    one, two = map(pair.embedder.encode_image, (first, second))
    turns = [[one, "One"], ["Yes"], ["Two", two], ["No"], ["And now?"]]
    session = pair.model.create_session()
    session.decode_parts(
        pair.model.prompter.render(
            [Message(sent["role"], turn) for sent, turn in zip(history, turns, strict=True)]
        )
    )
    expected = np.sort(session.logits - mx.logsumexp(session.logits))[::-1][:3]
    entry = reply.choices[0].logprobs.content[0]
    assert [top.logprob for top in entry.top_logprobs] == pytest.approx(expected, abs=1e-4)
    assert bytes(entry.bytes) == pair.model.tokenizer.piece(session.sample())


def test_a_stop_string_cuts_the_reply(client):
    message = user(picture(1), "hi")
    text = complete(client, message).choices[0].message.content
    stop = text[-3:]
    (choice,) = complete(client, message, stop=stop).choices
    assert (choice.message.content, choice.finish_reason) == (text[: text.index(stop)], "stop")


def test_a_seed_repeats_a_sample_and_the_server_has_defaults(url, pair):
    def sample(url, **options):
        return content(call(url, CHAT, chat_body(picture(1), **options)))

    assert sample(url, temperature=2, seed=1) != sample(url, temperature=2, seed=2)
    with live_server(pair, temperature=2, seed=1, max_tokens=4) as other:
        assert sample(other, max_tokens=None) == sample(url, temperature=2, seed=1)


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # The client's, about its own copy.
def test_parse_gives_a_model_that_can_be_sent_back(client):
    class Verdict(BaseModel):
        animal: Literal["cat", "dog"]
        awake: bool

    asked = user(picture(1), "What?")
    reply = client.chat.completions.parse(model="any", messages=[asked], response_format=Verdict)
    message = reply.choices[0].message
    assert isinstance(message.parsed, Verdict)
    again = complete(client, asked, message, user("More"), response_format={"type": "json_object"})
    assert again.choices[0].message.content.startswith("{")


def test_a_last_message_from_the_assistant_is_continued(client, pair):
    chat = pair.create_chat(max_tokens=6)
    chat.add_user("Go")
    expected = chat.respond(opening="It is").read()
    reply = complete(client, user("Go"), {"role": "assistant", "content": "It is"})
    assert reply.choices[0].message.content == expected != ""


def test_a_resent_conversation_is_neither_decoded_nor_prefilled_again(client, pair, monkeypatch):
    asked = user(picture(4), "What?")
    first = complete(client, asked)
    history = (asked, first.choices[0].message, user("Why?"))
    monkeypatch.setattr(pair.embedder, "prepare", None)
    monkeypatch.setattr(pair.embedder, "encode_steps", None)
    warm = complete(client, *history, logprobs=True)
    cold = complete(client, *history, logprobs=True, extra_body={"cache_prompt": False})
    cached = [reply.usage.prompt_tokens_details.cached_tokens for reply in (warm, cold)]
    assert cached[0] > pair.embedder.count_tokens(64, 48) > cached[1] == 0
    assert logprobs(warm) == pytest.approx(logprobs(cold), abs=1e-4)


def test_nothing_is_reused_past_a_different_picture(client):
    red, blue = (user(png(Image.new("RGB", (64, 64), c)), "Colour?") for c in ("red", "blue"))
    first, second = (complete(client, message, logprobs=True) for message in (red, blue))
    alone = complete(client, blue, logprobs=True, extra_body={"cache_prompt": False})
    assert second.usage.prompt_tokens_details.cached_tokens == 0
    assert logprobs(second) == pytest.approx(logprobs(alone), abs=1e-4)
    assert logprobs(second) != pytest.approx(logprobs(first), abs=1e-4)


def test_reasoning_comes_apart_from_the_answer(tiny, monkeypatch):
    pair = tiny("gemma4moe")
    tokenizer = pair.model.tokenizer
    script = tokenizer.encode("<|channel>thought\nHmm<channel|>Yes<turn|>", special=True)
    tokens, rows = iter([*script, 0] * 2), mx.array(np.eye(len(tokenizer), dtype="f"))
    monkeypatch.setattr(type(pair.model.decoder), "logits", lambda *_: rows[next(tokens)][None])
    with live_server(pair) as url:
        assert call(url, "/props").json["thinking"]
        whole = call(url, CHAT, chat_body(max_tokens=40, reasoning_effort="low")).json
        switch = {"enable_thinking": True}
        stream = call(url, CHAT, chat_body(max_tokens=40, chat_template_kwargs=switch, stream=True))
    deltas = [chunk["choices"][0]["delta"] for _, chunk in stream.events]
    for key, text in (("reasoning_content", "Hmm"), ("content", "Yes")):
        assert whole["choices"][0]["message"][key] == text
        assert "".join(delta.get(key, "") for delta in deltas) == text


def test_a_model_with_no_mmproj_serves_text(pair):
    with live_server(vc.Pair(pair.model)) as url:
        assert not call(url, "/props").json["vision"]
        assert call(url, CHAT, chat_body()).status == 200
        message = call(url, CHAT, chat_body(picture(1))).refusal()
    assert "messages[0].content[0]" in message
    assert "mmproj" in message
