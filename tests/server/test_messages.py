"""Anthropic's Messages API, through the stock anthropic client."""

import io

import anthropic
import pytest
from anthropic import types
from PIL import Image
from pydantic import TypeAdapter

from support.engine import script
from support.live_server import live_server
from support.serving import CHAT, WEATHER, b64, call, chat_body, content, picture, user

MESSAGES = "/v1/messages"
TOOL = {"name": "weather", "input_schema": WEATHER["function"]["parameters"]}
PHOTO = {
    "type": "image",
    "source": {"type": "base64", "media_type": "image/png", "data": b64(picture(1))},
}
ASKED = {"role": "user", "content": [PHOTO, {"type": "text", "text": "What?"}]}
BODY = {"model": "any", "max_tokens": 4, "messages": [ASKED]}


def claude(url, key="unused"):
    return anthropic.Anthropic(
        base_url=url, api_key=key, max_retries=0, _strict_response_validation=True
    )


def streamed(client, **options):
    with client.messages.stream(**BODY | options) as stream:
        return stream.get_final_message()


def test_a_message_equals_a_chat_completion_whole_streamed_and_counted(url):
    system = {"role": "system", "content": "Be brief."}
    completion = call(url, CHAT, chat_body(messages=[system, user(picture(1), "What?")]))
    tokens = completion.json["usage"]["prompt_tokens"]
    with claude(url) as client:
        whole = client.messages.create(**BODY, system="Be brief.")
        again = streamed(client, system=[{"type": "text", "text": "Be brief."}])
        count = client.messages.count_tokens(model="any", messages=[ASKED], system="Be brief.")
        (listed,) = client.models.list()
    assert whole.content[0].text == again.content[0].text == content(completion)
    assert (whole.stop_reason, whole.model) == ("max_tokens", listed.id)
    assert count.input_tokens == again.usage.input_tokens + again.usage.cache_read_input_tokens
    assert (count.input_tokens, again.usage.output_tokens) == (tokens, 4)


def test_a_call_is_streamed_and_its_result_is_taken_back(url):
    tools = [TOOL, {"type": "web_search_20250305", "name": "web_search"}]
    with claude(url) as client:
        choice = {"type": "tool", "name": "weather"}
        first = streamed(client, tools=tools, tool_choice=choice, max_tokens=200)
        (made,) = first.content
        result = {"type": "tool_result", "tool_use_id": made.id, "content": [PHOTO]}
        later = [
            {"role": "assistant", "content": first.content},
            {"role": "user", "content": [result]},
        ]
        assert streamed(client, tools=tools, messages=[ASKED, *later]).usage.cache_read_input_tokens
    assert (first.stop_reason, made.input.keys()) == ("tool_use", {"city", "days"})


def test_thinking_and_a_stop_sequence_in_events_that_validate_strictly(tiny, monkeypatch):
    pair = tiny("qwen35")
    script(monkeypatch, pair.model.tokenizer.encode("Hmm\n</think>\n\nYes END", special=True))
    options = {"thinking": {"type": "adaptive"}, "stop_sequences": ["END"], "max_tokens": 99}
    with live_server(pair) as url:
        events = call(url, MESSAGES, BODY | options | {"stream": True}).events
    for name, data in events:
        assert (
            TypeAdapter(types.RawMessageStreamEvent).validate_python(data, strict=True).type == name
        )
    deltas = [data["delta"] for _, data in events if "delta" in data]
    assert "".join(delta.get("thinking", "") for delta in deltas) == "Hmm"
    assert "".join(delta.get("text", "") for delta in deltas) == "Yes "
    assert deltas[-1] == {"stop_reason": "stop_sequence", "stop_sequence": "END"}


def test_documents_are_read(url):
    def tokens(*blocks):
        messages = [{"role": "user", "content": list(blocks)}]
        return call(url, f"{MESSAGES}/count_tokens", {"messages": messages}).json["input_tokens"]

    def pdf(pages):
        file, page = io.BytesIO(), Image.new("RGB", (60, 80))
        page.save(file, "PDF", save_all=True, append_images=[page] * (pages - 1))
        source = {"type": "base64", "media_type": "application/pdf", "data": b64(file.getvalue())}
        return {"type": "document", "source": source}

    assert tokens(pdf(2)) > tokens(pdf(1)) > tokens({"type": "text", "text": ""})
    text = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Some words"}}
    assert tokens(text) == tokens({"type": "text", "text": "Notes\nSome words"})


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ({"messages": []}, 400, "messages has 0 entries"),
        ({"model": "org/other"}, 404, "is not served"),
        ({"system": "a" * 300_000}, 400, "prompt is too long"),
        ({"tools": [{"name": "f", "input_schema": 5}]}, 400, "tools[0].input_schema is 5"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, 400, "does not do"),
        (
            {"messages": [{"role": "user", "content": [PHOTO | {"source": {"url": "x:y"}}]}]},
            400,
            "messages[0].content[0].source.url is not supported",
        ),
    ],
)
def test_errors_have_the_apis_own_shape(url, options, status, words):
    answer = call(url, MESSAGES, BODY | options)
    assert answer.status == status
    assert words in types.ErrorResponse.model_validate(answer.json, strict=True).error.message


def test_the_key_comes_in_its_own_header(pair):
    with live_server(pair, api_key="secret") as url:
        with claude(url, "secret") as client:
            assert client.messages.create(**BODY).content
        with claude(url) as client, pytest.raises(anthropic.AuthenticationError) as refused:
            client.messages.create(**BODY)
    assert (
        types.ErrorResponse.model_validate(refused.value.body).error.type == "authentication_error"
    )
