"""What agents and their frameworks send, and what they expect back."""

import socket
from http.client import IncompleteRead

import pytest
from openai import types
from pydantic import TypeAdapter

from mlx_vischat.server.http import intake
from support.engine import script
from support.live_server import live_server
from support.serving import (
    CHAT,
    WEATHER,
    call,
    chat_body,
    content,
    long_chat,
    receive,
    send,
    user,
    wait_for_load,
    wait_until,
)

RESPONSES = "/v1/responses"
FUNCTION = {"type": "function", **WEATHER["function"]}
# Shows reasoning as Qwen3.6's does: since the last question, or always if it is preserved.
REASONING_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content and (preserve_thinking or m.tool_calls) %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{{ tools | tojson }}<|im_start|>assistant\n<think>\n"
)


@pytest.fixture(scope="module")
def reasoner(tiny):
    pair = tiny("qwen35", chat_template=REASONING_TEMPLATE)
    with live_server(pair) as url:
        yield pair, url


@pytest.fixture
def prompts(reasoner, monkeypatch):
    """The text of each prompt that the reasoning model is given."""
    model, seen = reasoner[0].model, []
    lay_out = model.prompter.prompt

    def watched(parts):
        seen.append(model.tokenizer.decode(parts[0], special=True))
        return lay_out(parts)

    monkeypatch.setattr(model.prompter, "prompt", watched)
    return seen


def write(monkeypatch, pair, text):
    script(monkeypatch, pair.model.tokenizer.encode(f"{text}<|im_end|>", special=True))


CALLING = (
    'Hmm</think><tool_call>\n{"name": "weather", "arguments": {"days": 1, "city": "Oslo"}}\n'
    "</tool_call>"
)


def test_reasoning_goes_round_a_tool_loop_in_python(reasoner, prompts, monkeypatch):
    pair, messages = reasoner[0], [user("Sun?")]
    write(monkeypatch, pair, CALLING)
    reply = pair.complete(messages, tools=[WEATHER], thinking=True)
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "Rain"}
    pair.complete([*messages, reply.message, result], tools=[WEATHER], thinking=True)
    assert "<think>Hmm</think><tool_call>" in prompts[-1]


@pytest.mark.parametrize("sent_back", ["whole", "reference", "encrypted"])
def test_reasoning_goes_round_a_loop_of_responses(reasoner, prompts, monkeypatch, sent_back):
    pair, url = reasoner
    write(monkeypatch, pair, CALLING)
    body = {
        "input": [{"role": "user", "content": "Sun?"}],
        "tools": [FUNCTION, {"type": "web_search"}, {"type": "custom", "name": "patch"}],
        "reasoning": {"effort": "low"},
        "include": ["reasoning.encrypted_content"],
    }
    events = [data for _, data in call(url, RESPONSES, body | {"stream": True}).events]
    for event in events:
        TypeAdapter(types.responses.ResponseStreamEvent).validate_python(event, strict=True)
    thought, made = events[-1]["response"]["output"]
    items = {
        "whole": [thought, made],
        "reference": [{"type": "item_reference", "id": item["id"]} for item in (thought, made)],
        "encrypted": [thought | {"content": None}, made],
    }[sent_back]
    body["input"] += [
        *items,
        {"type": "function_call_output", "call_id": made["call_id"], "output": "Rain"},
    ]
    types.responses.Response.model_validate(call(url, RESPONSES, body).json, strict=True)
    assert "<think>Hmm</think><tool_call>" in prompts[-1]


def test_items_are_not_kept_when_store_is_false(url):
    body = {"input": "Hi", "max_output_tokens": 2, "store": False}
    reference = {"type": "item_reference", "id": call(url, RESPONSES, body).json["output"][0]["id"]}
    assert "does not have" in call(url, RESPONSES, {"input": [reference]}).refusal()


@pytest.mark.parametrize("preserve", [False, True])
def test_preserve_thinking_reaches_the_template(reasoner, prompts, preserve):
    earlier = {"role": "assistant", "content": "Yes", "reasoning_content": "Hmm"}
    options = {"chat_template_kwargs": {"preserve_thinking": preserve}}
    content(call(reasoner[1], CHAT, chat_body(messages=[user("a"), earlier, user("b")], **options)))
    assert ("Hmm" in prompts[-1]) == preserve


def test_a_given_opening_goes_on_as_content_even_with_thinking(reasoner, monkeypatch):
    write(monkeypatch, reasoner[0], " blue")
    messages = [user("Colour?"), {"role": "assistant", "content": "It is"}]
    body = chat_body(messages=messages, reasoning_effort="low", max_tokens=20)
    assert content(call(reasoner[1], CHAT, body)) == " blue"


def test_odd_tools_and_harmless_fields_do_not_stop_a_call(url):
    members = {"to": {"type": "string", "pattern": "^(?!a)"}, "tags": {"uniqueItems": True}}
    odd = {"name": "mail", "parameters": {"type": "object", "properties": members}}
    refused = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}
    body = chat_body(
        messages=[user("a"), refused, user("b")],
        tools=[
            {"type": "custom", "custom": {"name": "x"}},
            {"type": "function", "function": odd},
            WEATHER,
        ],
        tool_choice={"type": "function", "function": {"name": "weather"}},
        verbosity="low",
        max_tokens=200,
    )
    reply = types.chat.ChatCompletion.model_validate(call(url, CHAT, body).json, strict=True)
    assert reply.choices[0].finish_reason == "tool_calls"
    for _, chunk in call(url, CHAT, body | {"stream": True, "logprobs": True}).events:
        types.chat.ChatCompletionChunk.model_validate(chunk, strict=True)
    odd["strict"] = True
    assert "tool 'mail' can't be enforced" in call(url, CHAT, body).refusal()


def test_an_overflow_has_the_code_that_clients_look_for(url):
    error = call(url, CHAT, chat_body("a" * 300_000)).json["error"]
    assert error["code"] == "context_length_exceeded"


def test_prompts_are_shared_only_by_requests_with_the_same_key_and_address(url):
    def cached(**headers):
        usage = call(url, CHAT, chat_body("The password is swordfish."), headers).json["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    elsewhere = {"X-Forwarded-For": "192.0.2.1"}  # As a proxy on this machine sends it.
    assert cached(Authorization="Bearer a") == cached(Authorization="Bearer b") == 0
    assert cached(Authorization="Bearer a", **elsewhere) == 0
    assert cached(**{"x-api-key": "a"}) > 20


def test_a_client_that_stops_reading_loses_its_place(pair, passes, monkeypatch):
    small = {"socket_options": [(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)]}
    with live_server(pair, slots=1, queue=0, **small) as url:
        stream = long_chat(3000, stream=True, logprobs=True, top_logprobs=20)
        with passes.held():
            idle = send(url, CHAT, stream)
            wait_for_load(url, 1)
            monkeypatch.setattr(intake, "STALL_SECONDS", 0.2)
        wait_until(lambda: call(url, CHAT, chat_body()).status == 200)
        with pytest.raises(IncompleteRead):
            receive(idle)
