"""Tool calls in each format: what the grammar allows, and what the stream reads back."""

import json
import random
from dataclasses import replace
from types import SimpleNamespace
from typing import Annotated, Literal

import numpy as np
import pytest
from pydantic import BaseModel, ConfigDict, Field

from mlx_vischat.errors import InvalidInputError
from mlx_vischat.text.constraints.grammar import MAX_CALLS, reply_constraint
from mlx_vischat.text.constraints.tool_formats import PLAIN, TRAINED
from mlx_vischat.text.constraints.tools import Tool, ToolUse
from mlx_vischat.text.message import ToolCall
from mlx_vischat.text.reply.reasoning import ReasoningMarkers
from mlx_vischat.text.reply.stream import ReplyStream
from mlx_vischat.text.tokenizer.tokenizer import Tokenizer
from mlx_vischat.weights.gguf_file import GGUFFile
from support.vocabularies import BYTE_TOKENS, vocabulary

FORMATS = {form.name: form for form in (*TRAINED, PLAIN)}
THINK = ReasoningMarkers("<think>", "</think>")
MARKERS = sorted({marker for form in TRAINED for marker in form.markers} | set(THINK.tokens))
TOKENIZERS = {
    kind: Tokenizer(
        vocabulary("gemma4", ["▁"], byte=BYTE_TOKENS, merges=[], unknown=["<eos>"], **groups), kind
    )
    for kind, groups in {
        "text": {},
        "user": {"user": MARKERS},
        "control": {"control": MARKERS},
    }.items()
}
each_format = pytest.mark.parametrize("form", FORMATS)
each_marker_type = pytest.mark.parametrize("kind", TOKENIZERS)
Short = Annotated[str, Field(max_length=3)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Part(Strict):
    code: Annotated[str, Field(pattern=r"^\d{2}[ab]$")]
    inner: "Part | None" = None


class Order(Strict):
    kind: Literal["chat 🐈", 'a "dog"', "5"]
    Count: Annotated[int, Field(ge=0, le=4)]
    names: Annotated[list[Short], Field(min_length=1, max_length=2)]
    part: Part
    either: Short | Literal[7]
    side: Annotated[str, Field(pattern="^left$|^right$")]
    flags: Annotated[dict[Literal["x", "y"], bool], Field(max_length=1)] = {}
    note: Short | None = None
    urgent: bool = False


ORDER_SCHEMA = Order.model_json_schema()
ORDER_SCHEMA["properties"]["flags"] = {"type": "object", "properties": {"x": {"type": "boolean"}}}
ORDER = Tool("order", "Orders.", ORDER_SCHEMA)
WEATHER = Tool(
    "weather",
    "",
    {"properties": {"city": {"type": "string"}, "days": {"type": "integer"}}, "required": ["city"]},
)
NOW = Tool("now")
USE = ToolUse([WEATHER, NOW])
CALL = ToolCall("weather", {"city": "5", "days": 5})
WRITTEN = {
    "json": '<tool_call>\n{"name": "weather", "arguments": {"city": "5", "days": 5}}\n</tool_call>',
    "tags": "<tool_call>\n<function=weather>\n<parameter=city>\n5\n</parameter>\n"
    "<parameter=days>\n5\n</parameter>\n</function>\n</tool_call>",
    "gemma4": '<|tool_call>call:weather{city:<|"|>5<|"|>,days:5}<tool_call|>',
    "mistral": '[TOOL_CALLS]weather[ARGS]{"city": "5", "days": 5}',
    "plain": '{"tool": "weather", "arguments": {"city": "5", "days": 5}}',
}


def constraint(form, use, kind="user", prompt="", **options):
    template, tokenizer = (
        SimpleNamespace(tool_format=FORMATS[form], reasoning=THINK),
        TOKENIZERS[kind],
    )
    tail = tokenizer.encode(prompt, special=True)
    return reply_constraint(template, tokenizer, tools=use, prompt_tail=tail, **options)


def allows(form, use, text, kind="user", **options):
    """Whether the reply may be `text` and then end."""
    rule, tokenizer = constraint(form, use, kind, **options), TOKENIZERS[kind]
    for token in [*tokenizer.encode(text, special=True), *tokenizer.stop_ids]:
        if not rule.allowed()[token]:
            return False
        rule.accept(token)
    return True


def read(form, use, reply, kind="user", **options):
    tokenizer = TOKENIZERS[kind]
    tokens = tokenizer.encode(reply, special=True) if isinstance(reply, str) else reply
    stream = ReplyStream(
        tokenizer, tools=use, tool_format=FORMATS[form], reasoning=THINK, **options
    )
    deltas = [*map(stream.push, tokens), stream.finish()]
    calls = [call for delta in deltas for call in delta.tool_calls]
    assert len({call.id for call in calls} - {""}) == len(calls)
    return "".join(delta.text for delta in deltas), [replace(call, id="") for call in calls]


def random_reply(rule, tokenizer, seed):
    rng, tokens = random.Random(seed), []
    for _ in range(20_000):
        token = int(rng.choice(np.flatnonzero(rule.allowed())))
        if token in tokenizer.stop_ids:
            return tokens
        rule.accept(token)
        tokens.append(token)
    pytest.fail(f"no end: {tokenizer.decode(tokens[-200:])!r}")


@each_format
@each_marker_type
def test_any_reply_to_a_required_call_ends_and_fits_the_schema(form, kind):
    use = ToolUse([ORDER], "required")
    for seed in range(8):
        tokens = random_reply(constraint(form, use, kind), TOKENIZERS[kind], seed)
        text, calls = read(form, use, tokens, kind)
        assert calls
        assert not text
        for call in calls:
            Order.model_validate_json(json.dumps(call.arguments))


@each_format
@pytest.mark.parametrize(
    ("schema", "fits"),
    [
        (None, lambda value: value == {}),
        ({"type": "object", "maxProperties": 0}, lambda value: value == {}),
        ({"const": {"a:b": [1]}}, lambda value: value == {"a:b": [1]}),
        (
            {"properties": {"a>\n:": {"const": "x"}}, "required": ["a>\n:"]},
            lambda value: value == {"a>\n:": "x"},
        ),
        (
            {"properties": {"day": {"type": "string", "format": "date"}}, "required": ["day"]},
            lambda value: np.datetime64(value["day"][:7]) and len(value["day"]) == 10,
        ),
        (
            {
                "properties": {"a": {"type": ["boolean", "null"]}, "b": {"$ref": "#/properties/a"}},
                "required": ["b"],
            },
            lambda value: value["b"] in (True, False, None),
        ),
        (
            {"properties": {"a": {"enum": ["5", 6, None]}}, "required": ["a"]},
            lambda value: value["a"] in ("5", 6, None),
        ),
    ],
)
def test_schemas_that_a_notation_cannot_express_are_enforced_too(form, schema, fits):
    use = ToolUse([Tool("odd", "", schema), NOW], name="odd")
    for seed in range(6):
        tokens = random_reply(constraint(form, use), TOKENIZERS["user"], seed)
        text, (call,) = read(form, use, tokens)
        assert (text, call.name) == ("", "odd")
        assert fits(call.arguments), call


@pytest.mark.reference
@pytest.mark.parametrize("name", ["gemma-4", "qwen35"])
def test_bounded_strings_stay_within_the_lexer_limits_on_a_real_vocabulary(llama_source, name):
    tokenizer = Tokenizer(GGUFFile(llama_source / f"models/ggml-vocab-{name}.gguf").metadata, name)
    for form, written in WRITTEN.items():
        template = SimpleNamespace(tool_format=FORMATS[form], reasoning=THINK)
        for bounds in ({"maxLength": 5_000}, {"minLength": 3, "maxLength": 500, "pattern": "o"}):
            members = {"city": {"type": "string", **bounds}, "days": {"type": "integer"}}
            use = ToolUse([Tool("weather", "", {"properties": members})])
            rule = reply_constraint(template, tokenizer, tools=use, thinking=True)
            reply = "<think>So.</think>\n\n" + written.replace("5", "New York </b> <|", 1)
            for token in [*tokenizer.encode(reply, special=True), tokenizer.eos_id]:
                assert rule.allowed()[token], (form, tokenizer.text_of(token))
                rule.accept(token)


@pytest.mark.parametrize(("form", "end"), [("gemma4", '<|"|>'), ("tags", "\n</parameter>")])
def test_a_bare_string_may_hold_any_part_of_its_end_but_not_all(form, end):
    for size in range(len(end) + 1):
        for city in (end[:size], end[:size] * 2, f"é{end[:size]}é"):
            reply = WRITTEN[form].replace("5", city, 1)
            assert allows(form, USE, reply) == (size < len(end))
            if size < len(end):
                assert read(form, USE, reply)[1][0].arguments["city"] == city


@each_format
@each_marker_type
def test_calls_come_apart_from_text_and_reasoning(form, kind):
    call = WRITTEN[form]
    calls = FORMATS[form].separator.join([call, call])
    reply = f"<think>Maybe {PLAIN.open}?</think>\n\nLet me see.\n\n{calls}"
    assert allows(form, USE, reply, kind, thinking=True, ask_for_tool=False)
    assert read(form, USE, reply, kind) == ("Let me see.", [CALL, CALL])


@pytest.mark.parametrize("form", ["json", "tags", "gemma4", "mistral"])
@each_marker_type
def test_a_call_ends_reasoning_that_was_left_open(form, kind):
    reply = f"<think>I will look.\n{WRITTEN[form]}"
    assert allows(form, USE, reply, kind, thinking=True)
    assert not allows(form, USE, reply.replace("days", "years") + "</think>", kind, thinking=True)
    assert read(form, USE, reply, kind) == ("", [CALL])


@each_format
def test_each_choice(form):
    call, required = WRITTEN[form], replace(USE, choice="required")
    wrong = call.replace("days", "years")
    verdicts = [allows(form, USE, text, ask_for_tool=False) for text in ("Hi {<", call, wrong)]
    assert verdicts == [True, True, False]
    assert [allows(form, required, text) for text in ("Hi", "", call)] == [False, False, True]
    assert allows(form, required, call * MAX_CALLS)
    assert not allows(form, required, call * (MAX_CALLS + 1))
    for single in (replace(USE, parallel=False), replace(USE, name="weather")):
        assert [allows(form, single, text) for text in (call, call * 2)] == [True, False]
    assert not allows(form, replace(USE, name="now"), call)


@pytest.mark.parametrize("form", ["json", "tags", "gemma4", "mistral"])
def test_none_bars_a_call(form):
    use = replace(USE, choice="none")
    assert [allows(form, use, text) for text in ("Hi", "Hi" + WRITTEN[form])] == [True, False]


def test_the_plain_format_makes_the_model_choose_except_after_a_result():
    declined = ' {"tool": "none"}\nAnswer: Hi'
    replies = ("Hi", WRITTEN["plain"], declined, declined.removesuffix("Hi"))
    assert [allows("plain", USE, text) for text in replies] == [False, True, True, False]
    assert all(allows("plain", USE, text, ask_for_tool=False) for text in replies[:3])
    assert not allows("plain", replace(USE, choice="required"), declined)
    assert read("plain", USE, declined) == ("Hi", [])


def test_a_mistral_call_may_carry_an_id_and_hold_braces_in_a_string():
    reply = '[TOOL_CALLS]weather[CALL_ID]aB3456789[ARGS]{"city": "}[ARGS]{"}'
    assert allows("mistral", USE, reply, "control")
    assert read("mistral", USE, reply, "control") == (
        "",
        [ToolCall("weather", {"city": "}[ARGS]{"})],
    )


def test_a_free_reply_has_no_constraint():
    assert constraint("json", None) is None
    assert constraint("plain", replace(USE, choice="none")) is None


@each_format
def test_a_schema_with_tools_allows_a_value_or_a_call(form):
    schema, value = (
        {"properties": {"tool": {"type": "string"}}, "type": "object"},
        '{"tool": "saw"}',
    )
    verdicts = [
        allows(form, USE, text, json_schema=schema) for text in (value, WRITTEN[form], "Hi")
    ]
    assert verdicts == [True, True, False]
    assert read(form, USE, value) == (value, [])


@each_marker_type
@pytest.mark.parametrize(
    ("use", "schema", "answer"),
    [(None, {"const": 7}, "7"), (replace(USE, choice="required"), None, WRITTEN["tags"])],
)
def test_reasoning_is_free_and_the_answer_is_not(kind, use, schema, answer):
    def verdict(text, **options):
        return allows("tags", use, text, kind, json_schema=schema, **options)

    rest = f"Hm, 8 < 9.\n</think>\n\n{answer}"
    assert verdict(rest, prompt="<think>\n")
    assert verdict(f"<think>{rest}", thinking=True)
    assert verdict(answer, thinking=True)
    assert not verdict(f"<think>{rest}")
    assert not verdict("Hm", prompt="<think>\n")
    assert not verdict("Hm</think>8", prompt="<think>\n")


@each_format
def test_a_closing_marker_within_a_string_does_not_end_the_call(form):
    city = f"a{FORMATS[form].close}b"
    reply = WRITTEN[form].replace("5", city, 1)
    assert allows(form, USE, reply)
    assert read(form, USE, reply) == ("", [ToolCall("weather", {"city": city, "days": 5})])


@each_format
def test_a_broken_call_comes_out_as_text(form):
    call = WRITTEN[form]
    for broken in (call[:-1], call[: len(call) // 2], call.replace("weather", "wether")):
        assert read(form, USE, f"So: {broken}") == (f"So: {broken}", [])
    unknown = call.replace("weather", "wether")
    assert read(form, USE, f"{unknown}\n{call}") == (unknown, [CALL])


@each_format
def test_stop_strings_apply_to_text_and_not_to_calls(form):
    reply = f"A ci{WRITTEN[form]} A city{WRITTEN[form]}"
    assert read(form, USE, reply, stop=["city"]) == ("A ciA ", [CALL])


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: Tool("a b"), "tool's name can't be 'a b'"),
        (lambda: Tool("a", "", "{}"), "tool 'a' is a str"),
        (lambda: Tool("a", "", {"type": "string"}, True), "must be 'object'"),
        (
            lambda: Tool("a", "", {"properties": {"b": {"uniqueItems": True}}}, True),
            "'a'.*uniqueItems",
        ),
        (lambda: Tool("a", "", {"anyOf": 5}, True), "'a' can't be enforced"),
        (lambda: ToolUse([NOW, NOW]), "Two tools"),
        (lambda: ToolUse([], "required"), "no tool may be called"),
        (lambda: ToolUse([NOW], name="then"), "not among the tools"),
    ],
)
def test_bad_tools_are_refused(build, cause):
    with pytest.raises(InvalidInputError, match=cause):
        build()
