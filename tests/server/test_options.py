"""The options and hints that clients ordinarily send, and the log line of each request."""

import logging
import re

import pytest

import mlx_vischat as vc
from support.live_server import live_server
from support.serving import (
    CHAT,
    call,
    chat_body,
    content,
    decision_body,
    image_part,
    long_chat,
    picture,
    user,
    wait_until,
)

NEVER_STOP = {"logit_bias": {str(token): 30 for token in range(100, 110)}, "max_tokens": 12}


def tool(name, argument):
    parameters = {"properties": {"a": {"type": "string", **argument}}, "required": ["a"]}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


@pytest.mark.parametrize(
    ("sent", "field"),
    [
        ({"presence_penalty": 2}, {"presence_penalty": 2}),
        ({"frequency_penalty": 1.5}, {"frequency_penalty": 1.5}),
        ({"repeat_penalty": 1.4}, {"repetition_penalty": 1.4}),
    ],
)
def test_a_penalty_changes_the_reply_as_it_does_in_python(url, pair, sent, field):
    expected = pair.ask(None, "Hello", vc.SamplingParams(**NEVER_STOP, **field))
    plain, penalised = (content(call(url, CHAT, chat_body(**NEVER_STOP, **o))) for o in ({}, sent))
    assert plain != penalised == expected


@pytest.mark.parametrize("stream", [False, True])
def test_choices_share_a_prompt_and_equal_their_own_seeds(url, passes, stream):
    body = chat_body(picture(5), "What?", temperature=2, seed=1, cache_prompt=False, **NEVER_STOP)
    answer = call(
        url, CHAT, body | {"n": 3, "stream": stream, "stream_options": {"include_usage": True}}
    )
    pieces, texts = [data for _, data in answer.events] if stream else [answer.json], ["", "", ""]
    for choice in (choice for piece in pieces for choice in piece["choices"]):
        texts[choice["index"]] += choice["delta" if stream else "message"].get("content", "")
    usage = pieces[-1]["usage"]
    assert passes.rows == usage["prompt_tokens"] + 2 + usage["completion_tokens"]
    assert texts == [content(call(url, CHAT, body | {"seed": seed})) for seed in (1, 2, 3)]
    assert len(set(texts)) == 3


def test_low_detail_takes_fewer_rows(url):
    def prompt_tokens(detail):
        part = image_part(picture(1, (640, 480)))
        part["image_url"]["detail"] = detail
        body = chat_body(messages=[{"role": "user", "content": [part]}])
        return call(url, CHAT, body).json["usage"]["prompt_tokens"]

    assert prompt_tokens("high") - prompt_tokens("low") == 20 * 15 - 10 * 7


def test_minus_one_lifts_the_servers_limit(tiny):
    with live_server(tiny("qwen3vl", context_length=40), max_tokens=2) as url:
        usages = [call(url, CHAT, long_chat(limit)).json["usage"] for limit in (None, -1)]
    assert (usages[0]["completion_tokens"], usages[1]["total_tokens"]) == (2, 40)


def test_hints_change_nothing(url):
    cached = {"cache_control": {"type": "ephemeral"}}
    message = {
        "role": "user",
        "name": "Ann",
        "content": [{"type": "text", "text": "Hello", **cached}],
    }
    hints = {"store": True, "prompt_cache_key": "k", "keep_alive": "5m", "service_tier": "flex"}
    body = chat_body(messages=[message], top_k=-1, **hints, **NEVER_STOP)
    assert content(call(url, CHAT, body)) == content(call(url, CHAT, chat_body(**NEVER_STOP)))


def test_a_history_that_starts_with_the_assistant_is_answered(tiny):
    with live_server(tiny("gemma3")) as url:
        messages = [{"role": "assistant", "content": "Hello!"}, user("Hi"), user("Well?")]
        assert call(url, CHAT, chat_body(messages=messages)).status == 200


def test_the_files_sampling_stands_in_for_what_a_sampling_request_leaves_out(
    url, pair, monkeypatch
):
    stored = {**pair.model.file.metadata, "general.sampling.top_k": 1}
    monkeypatch.setattr(pair.model.file, "metadata", stored)
    greedy, unset, lifted = (
        content(call(url, CHAT, chat_body(seed=1, **NEVER_STOP, **options)))
        for options in ({}, {"temperature": 2}, {"temperature": 2, "top_k": 0})
    )
    assert greedy == unset != lifted


def test_each_request_logs_one_line_without_its_content(url, caplog):
    secret, logger = "Zebra", "mlx_vischat.server"
    requests = [
        (CHAT, chat_body(secret, **NEVER_STOP)),
        (CHAT, chat_body(secret, stream=True, **NEVER_STOP)),
        ("/decision", decision_body(contexts=[secret])),
        (CHAT, chat_body(messages=[{"role": secret}])),
        (CHAT, chat_body(secret, web_search_options={"city": secret})),
        (f"/no%0Ape?{secret}", None),
    ]
    with caplog.at_level(logging.INFO, logger):
        for count, request in enumerate(requests, 1):
            call(url, *request)
            wait_until(lambda count=count: len(caplog.messages) == count)
    counts = r"200 prompt_tokens=\d+ cached_tokens=\d+ image_tokens=0 completion_tokens="
    patterns = [
        *[rf"POST {CHAT} {counts}12 prefill_ms=\d+ decode_ms=\d+ total_ms=\d+"] * 2,
        rf"POST /decision {counts}0 prefill_ms=\d+ score_ms=\d+ total_ms=\d+",
        rf'POST {CHAT} 400 total_ms=\d+ cause="messages\[0\].role is not valid"',
        rf'POST {CHAT} 400 total_ms=\d+ cause="web_search_options is not supported"',
        r"GET /no\\npe 404 .*",
    ]
    for pattern, line in zip(patterns, caplog.messages, strict=True):
        assert re.fullmatch(pattern, line)
    assert secret not in caplog.text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"messages": [{"role": "user", "content": 4711}]}, "messages[0].content is not valid"),
        ({"stop": [[4711]]}, "stop[0] is not valid"),
        (
            {
                "tools": [
                    {
                        "type": "function",
                        "function": {"name": "f", "parameters": {"format": "4711"}, "strict": True},
                    }
                ]
            },
            "The schema of the tool ... can't be enforced",
        ),
        ({"tools": [tool("47 11", {})]}, "A tool's name can't be"),
        ({"messages": [user(b"4711")]}, "messages[0].content[0].image_url: not a picture"),
    ],
)
def test_a_refusal_logs_its_cause_without_what_was_sent(url, caplog, options, cause):
    with caplog.at_level(logging.INFO, "mlx_vischat.server"):
        call(url, CHAT, chat_body() | options).refusal()
        wait_until(lambda: caplog.messages)
    logged = caplog.messages[-1].partition("cause=")[2]
    assert logged.startswith(f'"{cause}')
    assert "47" not in logged
