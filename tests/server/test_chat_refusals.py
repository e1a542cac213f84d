import pytest

from support.live_server import live_server
from support.serving import (
    CHAT,
    b64,
    call,
    chat_body,
    image_part,
    long_chat,
    picture,
    schema_format,
    user,
)


def with_part(part):
    return {"messages": [user("a"), {"role": "user", "content": [part]}]}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"n": 99}, "n is 99"),
        ({"frequency_penalty": 3}, "frequency_penalty is 3"),
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"logit_bias": {"999999": 5}}, "outside the vocabulary"),
        ({"logit_bias": {"cat": 5}}, "A token id in logit_bias is 'cat'"),
        ({"functions": [{"name": "f"}]}, "functions is not supported. Send tools instead"),
        ({"modalities": ["audio"]}, "modalities is not supported. Replies are text"),
        ({"tool_choice": "required"}, "no tool may be called"),
        ({"temprature": 1}, "temprature"),
        ({"temperature": "hot"}, "temperature is 'hot'"),
        ({"max_tokens": 0}, "max_tokens is 0"),
        ({"max_completion_tokens": 9}, "disagree"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"stop": ["a", 3]}, "stop[1] is 3"),
        ({"reasoning_effort": "low"}, "does not do"),
        ({"chat_template_kwargs": {"style": 1}}, "chat_template_kwargs.style"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema is missing"),
        ({"response_format": schema_format({"uniqueItems": True})}, "uniqueItems"),
        ({"response_format": schema_format({"$ref": "#"})}, "json_schema"),
        ({"messages": None}, "messages is missing"),
        ({"messages": []}, "messages has 0 entries"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "no earlier message makes that"),
        ({"messages": [{"role": "user"}]}, "messages[0].content is missing"),
        ({"messages": [{"role": "assistant", "content": "a"}]}, "messages[0] is the last"),
        ({"messages": [user("a" * 300_000)]}, "at least 9,375 tokens"),
        (with_part({"type": "text"}), "messages[1].content[0].text is missing"),
        (with_part({"type": "input_audio"}), "messages[1].content[0]"),
        (with_part(image_part("%%")), "messages[1].content[0].image_url: not valid base64"),
        (with_part(image_part(b"plain text")), "messages[1].content[0].image_url: not a picture"),
        (with_part(image_part(picture(9)[:200])), "messages[1].content[0].image_url: the picture"),
        (
            with_part({"type": "image_url", "image_url": {"url": "", "detail": "tiny"}}),
            "messages[1].content[0].image_url.detail",
        ),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_is_refused_by_name(url, options, words, stream):
    assert words in call(url, CHAT, chat_body(stream=stream) | options).refusal()


def test_requests_that_could_crash_or_stall_the_server_are_refused(url):
    chain = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(1000)}
    schema = {"$defs": chain | {"d1000": {"type": "integer"}}, "$ref": "#/$defs/d0"}
    assert (
        "can't be enforced"
        in call(url, CHAT, chat_body(response_format=schema_format(schema))).refusal()
    )
    assert "Give at most 4,096" in call(url, CHAT, chat_body(*"a" * 100_000)).refusal()
    assert call(url, CHAT, chat_body()).status == 200


def test_options_that_ask_for_nothing_are_accepted(url):
    idle = {"n": 1, "presence_penalty": 0.0, "tools": [], "audio": None, "user": "me"}
    assert call(url, CHAT, chat_body("Half an emoji: \ud83d", **idle)).status == 200


@pytest.mark.parametrize("path", [CHAT, "/decision"])
@pytest.mark.parametrize(
    "body", [b"", b"{", b"\xff", b'{"seed": NaN}', b"[" * 99_999, b"[]"], ids=range(6)
)
def test_a_body_that_is_no_json_object_is_refused(url, path, body):
    assert "JSON object" in call(url, path, body).refusal()


def test_no_path_is_read_and_no_url_is_fetched(url, tmp_path):
    (file := tmp_path / "cat.png").write_bytes(picture(1))
    for name in (str(file), file.as_uri(), f"{url}/docs/files/favicon.png"):
        assert "content[0].image_url" in call(url, CHAT, with_part(image_part(name))).refusal()
    bare = with_part(image_part(b64(picture(1))))
    assert call(url, CHAT, chat_body() | bare).status == 200


def test_the_context_limits_prompts_and_replies(tiny):
    with live_server(tiny("qwen3vl", context_length=40)) as url:
        assert "context holds 40" in call(url, CHAT, chat_body("z" * 60, stream=True)).refusal()
        crowded = chat_body(*[picture(1, (128, 128))] * 9)
        assert "content[2].image_url: The prompt needs" in call(url, CHAT, crowded).refusal()
        reply = call(url, CHAT, long_chat(100)).json
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["total_tokens"]) == ("length", 40)


def test_tools_and_calls_count_as_text_before_they_are_tokenised(url):
    long = "a" * 300_000
    tools = [{"type": "function", "function": {"name": "f", "description": long}}]
    called = {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "f", "arguments": {long: 1}}}],
    }
    for options in ({"tools": tools}, {"messages": [user("a"), called, user("b")]}):
        assert "needs at least 9,3" in call(url, CHAT, chat_body(**options)).refusal()


@pytest.mark.parametrize("path", [CHAT, "/v1/responses", "/decision"])
def test_a_body_of_countless_values_is_refused_unparsed(url, path):
    for value in (b"[],", b'"\\\\",', b'{"a":"\\""},'):
        assert "500,000 JSON values" in call(url, path, b"[" + value * 600_000).refusal()
    assert "JSON values" not in call(url, path, {"user": '",[{' * 600_000}).refusal()
