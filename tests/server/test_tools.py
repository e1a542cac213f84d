"""Tool calls in chat completions, through the stock openai client."""

import json

import pytest

from support.engine import script
from support.live_server import live_server
from support.serving import CHAT, WEATHER, call, chat_body, client_of, image_part, picture, user

CLOCK = {"type": "function", "function": {"name": "clock", "description": "The time."}}
TAGGED = "<tool_call>\n<function={}>\n{}</function>\n</tool_call>"
OSLO = TAGGED.format(
    "weather", "<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
)


@pytest.fixture(scope="module")
def tagged(tiny):
    with live_server(tiny("qwen35")) as url, client_of(url) as client:
        yield client


def ask(client, *messages, **options):
    messages = list(messages) or [user("Weather?")]
    return client.chat.completions.create(model="any", messages=messages, **options)


def test_parallel_calls_come_whole_and_streamed(tagged, tiny, monkeypatch):
    tokenizer = tiny("qwen35").model.tokenizer
    reply = f"Looking.\n{OSLO}\n{TAGGED.format('clock', '')}<|im_end|>"
    script(monkeypatch, tokenizer.encode(reply, special=True) * 2)
    whole = ask(tagged, tools=[WEATHER, CLOCK]).choices[0]
    with tagged.chat.completions.stream(
        model="any", messages=[user("?")], extra_body={"tools": [WEATHER, CLOCK]}
    ) as stream:
        streamed = stream.get_final_completion().choices[0]
    for choice in (whole, streamed):
        calls = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content.strip()) == ("tool_calls", "Looking.")
        assert [(one.function.name, json.loads(one.function.arguments)) for one in calls] == [
            ("weather", {"city": "Oslo", "days": 2}),
            ("clock", {}),
        ]
        assert len({one.id for one in calls}) == 2


@pytest.mark.parametrize(
    "choice",
    [
        "required",
        {"type": "function", "function": {"name": "weather"}},
        {
            "type": "allowed_tools",
            "allowed_tools": {
                "mode": "required",
                "tools": [{"type": "function", "function": {"name": "weather"}}],
            },
        },
    ],
    ids=["required", "named", "allowed"],
)
@pytest.mark.parametrize("form", ["plain", "tagged"])
def test_a_forced_call_fits_its_schema_and_its_result_is_taken_back(client, tagged, form, choice):
    client = tagged if form == "tagged" else client
    tools = [WEATHER] if choice == "required" else [CLOCK, WEATHER]
    reply = ask(client, tools=tools, tool_choice=choice, parallel_tool_calls=False, temperature=1)
    message = reply.choices[0].message
    (made,) = message.tool_calls
    arguments = json.loads(made.function.arguments)
    assert (made.function.name, message.content) == ("weather", None)
    assert arguments["city"] in ("Oslo", "Rome") and 1 <= arguments["days"] <= 3
    result = {"role": "tool", "tool_call_id": made.id, "content": [image_part(picture(1))]}
    answer = ask(client, user("Weather?"), message, result, tools=tools, max_tokens=2)
    assert answer.usage.prompt_tokens > reply.usage.prompt_tokens + reply.usage.completion_tokens


def test_none_gives_no_call_and_a_call_that_is_cut_off_says_so(client):
    none = ask(client, tools=[WEATHER], tool_choice="none", max_tokens=8).choices[0]
    cut = ask(client, tools=[WEATHER], tool_choice="required", max_tokens=3).choices[0]
    assert (none.message.tool_calls, cut.message.tool_calls) == (None, None)
    assert cut.finish_reason == "length"


def assistant(arguments):
    made = {"id": "1", "type": "function", "function": {"name": "clock", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [made]}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tools": [CLOCK, CLOCK]}, "Two tools are named 'clock'"),
        (
            {
                "tools": [
                    {
                        "type": "function",
                        "function": {
                            "strict": True,
                            "name": "f",
                            "parameters": {"properties": {"a": {"uniqueItems": True}}},
                        },
                    }
                ]
            },
            "The schema of the tool 'f' can't be enforced",
        ),
        ({"tools": [CLOCK], "tool_choice": {"type": "function", "function": {"name": "x"}}}, "'x'"),
        ({"messages": [user("a"), assistant("{")]}, "tool_calls[0].function.arguments is not"),
        ({"messages": [user("a"), assistant("{}")]}, "follow its calls with results"),
        (
            {
                "messages": [
                    user("a"),
                    assistant("{}"),
                    {"role": "tool", "tool_call_id": "2", "content": ""},
                ]
            },
            "no earlier message makes that call",
        ),
    ],
)
def test_bad_tools_and_histories_are_refused(url, options, words):
    assert words in call(url, CHAT, chat_body() | options).refusal()
