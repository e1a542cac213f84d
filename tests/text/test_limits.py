"""Schemas, templates and messages that would crash the process or take time out of proportion."""

import itertools
import tracemalloc
from types import SimpleNamespace

import pytest

from mlx_vischat.api.messages import FunctionSpec, tool_use
from mlx_vischat.errors import InvalidInputError, TemplateError
from mlx_vischat.text.constraints import rules
from mlx_vischat.text.constraints.grammar import check_schema, reply_constraint
from mlx_vischat.text.constraints.tool_formats import PLAIN
from mlx_vischat.text.constraints.tools import Tool, ToolUse
from mlx_vischat.text.message import MediaSlot, Message, Plain, ToolCall
from mlx_vischat.text.reply.stream import ReplyStream
from mlx_vischat.text.template import sandbox
from mlx_vischat.text.template.chat_template import ChatTemplate
from mlx_vischat.text.tokenizer.tokenizer import Tokenizer
from support.vocabularies import FAMILIES, qwen_like

TOKENIZER = Tokenizer(qwen_like(), "m.gguf")
STRING = {"type": "string"}


def chain(length, wrap=lambda reference: reference, last=STRING, by_anchor=False):
    def link(number):
        return {"$ref": f"#d{number}" if by_anchor else f"#/$defs/d{number}"}

    definitions = {f"d{i}": {"$anchor": f"d{i}", **wrap(link(i + 1))} for i in range(length)}
    return {"$defs": definitions | {f"d{length}": {"$anchor": f"d{length}", **last}}, **link(0)}


def nested(depth, inner=STRING):
    for _ in range(depth):
        inner = {"type": "array", "items": inner}
    return inner


def properties(count, value=lambda _: STRING):
    return {"type": "object", "properties": {f"p{i}": value(i) for i in range(count)}}


SCHEMAS = {
    "levels of \\$ref": chain(1_000),
    "200 levels": chain(1_000, by_anchor=True),
    "than 200 levels": chain(20, lambda link: nested(40, link), last={"$ref": "#"}),
    "64 levels deep": nested(100),
    "not JSON": nested(100_000),
    "200,000 characters": {"const": "a" * 200_000},
    "5,000 subschemas": properties(72, lambda _: properties(72, lambda _: {})),
    "500 entries": properties(501),
    "10,000 as minItems": {"type": "array", "minItems": 10**9},
    "10,000 as maxItems": {"type": "array", "maxItems": 10**5},
    "1,000,000 as minLength": {"type": "string", "minLength": 10**9},
    "characters in a pattern": {"pattern": "a?" * 1_000},
    "100 patterns": properties(101, lambda number: {"pattern": f"a{number}"}),
    "8 entries": {"patternProperties": {f"^a{i}x": STRING for i in range(500)}},
    "too large": {
        "allOf": [
            {"anyOf": [{"properties": {f"a{i}": {"const": j}}} for j in range(3)]}
            for i in range(30)
        ]
    },
    "names nothing": {"$ref": "#/$defs/gone"},
}


@pytest.mark.parametrize("cause", SCHEMAS)
def test_a_schema_past_a_limit_is_refused(cause):
    with pytest.raises(InvalidInputError, match=f"json_schema.*{cause}"):
        check_schema(SCHEMAS[cause])
    with pytest.raises(InvalidInputError, match="tool 'big'"):
        Tool("big", "", SCHEMAS[cause], strict=True)


@pytest.mark.parametrize(
    "cause", [cause for cause in SCHEMAS if cause not in ("64 levels deep", "not JSON")]
)
def test_a_tool_past_a_limit_still_gets_a_grammar_unless_it_is_strict(cause):
    template = SimpleNamespace(tool_format=PLAIN, reasoning=None)
    use = ToolUse([Tool("big", "", SCHEMAS[cause])], "required")
    assert reply_constraint(template, TOKENIZER, tools=use).allowed().any()


@pytest.mark.parametrize(
    "schema",
    [chain(190), chain(9, by_anchor=True), nested(60), properties(500), {"maxItems": 2**31 - 1}],
)
def test_a_schema_within_the_limits_is_accepted(schema):
    assert check_schema(schema).root is not None


def test_references_side_by_side_do_not_add_up():
    schema = properties(300, lambda number: {"$ref": f"#/$defs/d{number}"})
    tree = properties(1, lambda _: {"$ref": "#/$defs/tree"})
    schema["$defs"] = {f"d{number}": tree for number in range(300)} | {"tree": tree}
    assert len(check_schema(schema).root["properties"]) == 300


def test_tools_that_take_too_long_together_are_refused(monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr(rules, "time", SimpleNamespace(thread_time=lambda: next(clock)))
    functions = [FunctionSpec(name=f"f{number}") for number in range(100)]
    assert tool_use(functions[:1], "auto", parallel=True)
    with pytest.raises(InvalidInputError, match="more than 10 seconds"):
        tool_use(functions, "auto", parallel=True)


@pytest.mark.parametrize(
    "value",
    [
        {"type": "object", "propertyNames": STRING, "additionalProperties": STRING},
        {"type": "array", "uniqueItems": False},
        {"type": "string", "format": "path"},
        {"anyOf": [{"not": {}}, STRING]},
        {**properties(1), "const": {"p0": "a", "p1": "b"}},
    ],
)
def test_what_zod_and_pydantic_write_without_limiting_a_value_is_accepted(value):
    assert check_schema(properties(1, lambda _: value) | {"required": ["p0"]}).root["required"]


def test_objects_are_closed_only_where_that_keeps_the_schemas_meaning():
    assert check_schema(properties(1)).root["additionalProperties"] is False
    assert "additionalProperties" not in check_schema(properties(0)).root
    assert Tool("now", "", properties(0)).schema.root["additionalProperties"] is False
    # {"p0": "a"} fits both, so it does not fit the whole.
    overlapping = [properties(1) | {"required": ["p0"]}, {**properties(0), "properties": {"b": {}}}]
    with pytest.raises(InvalidInputError, match="oneOf"):
        check_schema({"oneOf": overlapping})


def render(source, *messages):
    chat = ChatTemplate({"tokenizer.chat_template": source}, TOKENIZER, "m.gguf")
    return chat.render(messages or [Message("user", ["Hi"])])


def repeated(statement, start):
    return (
        f"{{% set ns = namespace(x={start}) %}}"
        f"{{% for _ in range(99) %}}{statement}{{% endfor %}}{{{{ ns.x }}}}"
    )


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% set r = range(9999) | list %}{% for a in r %}{% for b in r %}{% for c in r if 0 %}"
        "{% endfor %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{% set a = f(n - 1) %}{% set b = f(n - 1) %}{% endif %}"
        "{% endmacro %}{{ f(50) }}",
    ],
)
def test_a_template_that_would_run_for_ever_is_stopped(source, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.05)
    with pytest.raises(TemplateError, match=r"m\.gguf runs for more than"):
        render(source)


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'a' * 10**10 }}",
        "{{ 10**10 * [1] }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ '%9999999999d' % 1 }}",
        "{{ '%*d' % (9999999999, 1) }}",
        "{{ '%9999999999d' | format(1) }}",
        "{{ '{:9999999999}'.format(1) }}",
        "{{ 'a'.ljust(10**10) }}",
        "{{ 'a' | center(10**10) }}",
        "{{ ['a'] | map('center', 10**10) | list }}",
        "{{ [[1]] | tojson(indent=10**10) }}",
        "{{ [1] | batch(10**10, 0) | list }}",
        "{{ ('a' * 10**6).replace('a', 'b' * 10**6) }}",
        "{{ range(99999) | join('b' * 10**6) }}",
        "{{ ('b' * 10**6).join(range(999) | map('string')) }}",
        "{% set a = 'a' * 10**6 %}{% for _ in range(99999) %}{{ a }}{% endfor %}",
        repeated("{% set ns.x = ns.x + ns.x %}", "'a'"),
        repeated("{% set ns.x = ns.x ~ ns.x %}", "'a'"),
        repeated("{% set ns.x = [ns.x, ns.x] %}", "'a' * 999"),
        repeated("{% set ns.x = ns.x * ns.x %}", 2),
        repeated("{% set x %}{{ ns.x }}{{ ns.x }}{% endset %}{% set ns.x = x %}", "'a'"),
    ],
)
def test_a_template_that_would_fill_the_memory_is_stopped_before_it_does(source):
    tracemalloc.start()
    try:
        with pytest.raises(TemplateError, match=r"m\.gguf builds too"):
            render(source)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ " + "(" * 5_000 + "1" + ")" * 5_000 + " }}", "is broken"),
        ("{{ 1 }}" * 30_000, "longer than"),
        ("{% for _ in range(999) %}{{ messages[0].content }}{% endfor %}", "builds too much"),
    ],
    ids=["recursion", "nesting", "length", "repeated text"],
)
def test_other_runaway_templates(source, cause):
    with pytest.raises(TemplateError, match=cause):
        render(source, Message("user", ["a" * 10**6]))


def test_a_message_of_very_many_parts_renders():
    source = "{% for m in messages %}{{ m.content | trim }}{% endfor %}"
    assert render(source, Message("user", ["a"] * 100_000)) == [Plain("a" * 100_000)]
    mixed = render(source, Message("user", ["a", 1] * 30_000))
    assert mixed == [Plain("a"), MediaSlot(1)] * 30_000


def test_deep_arguments_in_the_history_are_refused():
    with pytest.raises(InvalidInputError, match="levels deep"):
        render(None, Message("assistant", [ToolCall("f", nested(500))]))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("unit", [" ", "ab", "<", "\n "])
def test_a_long_run_without_breaks_is_encoded(family, unit):
    tokenizer, text = Tokenizer(FAMILIES[family](), family), unit * 20_000
    assert tokenizer.decode(tokenizer.encode_fragments([Plain(text)])) == text


@pytest.mark.parametrize("stop", [["a"] * 257, ["a" * 1_001]])
def test_too_many_or_too_long_stop_strings_are_refused(stop):
    with pytest.raises(InvalidInputError, match="stop is too large"):
        ReplyStream(TOKENIZER, stop=stop)
