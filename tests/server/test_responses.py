"""The Responses API, through the stock openai client."""

import json
from typing import Literal

import pytest
from pydantic import BaseModel

from support.engine import script
from support.live_server import live_server
from support.serving import CHAT, WEATHER, b64, call, chat_body, client_of, content, picture, user

RESPONSES = "/v1/responses"
TOOL = {"type": "function", **WEATHER["function"]}
PHOTO = {"type": "input_image", "image_url": f"data:image/png;base64,{b64(picture(1))}"}


class Pet(BaseModel):
    kind: Literal["cat", "dog"]


def test_a_response_equals_a_chat_completion_whole_and_streamed(client, url):
    system = {"role": "system", "content": "Be brief."}
    completion = call(url, CHAT, chat_body(messages=[system, user(picture(1), "What?")]))
    asked = {"role": "user", "content": [PHOTO, {"type": "input_text", "text": "What?"}]}
    options = {
        "model": "any",
        "instructions": "Be brief.",
        "input": [asked],
        "max_output_tokens": 4,
    }
    whole = client.responses.create(**options)
    with client.responses.stream(**options) as stream:
        events = list(stream)
    assert whole.output_text == events[-1].response.output_text == content(completion)
    assert "".join(e.delta for e in events if e.type.endswith("text.delta")) == whole.output_text
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[-1].type, whole.incomplete_details.reason) == (
        "response.incomplete",
        "max_output_tokens",
    )
    assert whole.usage.input_tokens == completion.json["usage"]["prompt_tokens"]


def test_structured_output_is_parsed(client):
    response = client.responses.parse(model="any", input="Which pet?", text_format=Pet)
    assert isinstance(response.output_parsed, Pet)


def test_a_call_is_streamed_and_its_result_is_taken_back(client):
    choice = {"type": "function", "name": "weather"}
    with client.responses.stream(
        model="any", input="Sun?", tools=[TOOL], tool_choice=choice
    ) as stream:
        deltas = [event.delta for event in stream if event.type.endswith("arguments.delta")]
        response = stream.get_final_response()
    (made,) = response.output
    assert (made.type, made.name, made.arguments) == ("function_call", "weather", "".join(deltas))
    assert json.loads(made.arguments).keys() == {"city", "days"}
    result = {"type": "function_call_output", "call_id": made.call_id, "output": [PHOTO]}
    history = [{"role": "user", "content": "Sun?"}, made, result]
    answer = client.responses.create(model="any", input=history, tools=[TOOL], max_output_tokens=2)
    assert answer.usage.input_tokens > response.usage.total_tokens


def test_reasoning_is_an_item_of_its_own_that_can_be_sent_back(tiny, monkeypatch):
    pair = tiny("qwen35")
    script(monkeypatch, pair.model.tokenizer.encode("Hmm\n</think>\n\nYes<|im_end|>", special=True))
    with live_server(pair) as url, client_of(url) as client:
        with client.responses.stream(
            model="any", input="Well?", reasoning={"effort": "low"}
        ) as stream:
            response = stream.get_final_response()
        history = [
            {"role": "user", "content": "Well?"},
            *response.output,
            {"role": "user", "content": "Sure?"},
        ]
        assert client.responses.create(model="any", input=history).status == "completed"
    assert (response.output[0].content[0].text, response.output_text) == ("Hmm", "Yes")
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens


def test_a_failure_in_a_stream_is_its_last_event(url, passes):
    passes.error = RuntimeError("a broken pass")
    name, data = call(url, RESPONSES, {"input": "Hi", "stream": True}).events[-1]
    assert (name, data["response"]["error"]["code"]) == ("response.failed", "server_error")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            {"previous_response_id": "resp_1"},
            "keeps no conversations, so send the whole conversation",
        ),
        ({"background": True}, "background is not supported"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "no tool may be called"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "input[0]"),
        ({"input": [{"role": "user", "content": [PHOTO | {"file_id": "1"}]}]}, "keeps no files"),
        (
            {"input": [{"role": "user", "content": [PHOTO | {"image_url": "file:///cat.png"}]}]},
            "input[0].content[0].image_url: a URL is never fetched",
        ),
    ],
)
def test_what_needs_state_or_the_network_is_refused(url, options, words):
    assert words in call(url, RESPONSES, {"input": "Hi"} | options).refusal()


def test_a_model_is_found_by_its_id(client, url):
    (listed,) = client.models.list()
    assert client.models.retrieve(listed.id) == listed
    assert listed.id in call(url, "/v1/models/org/other").refusal(404)
