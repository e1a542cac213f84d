"""Whatever a model's template would write for a valid call is allowed, and read back as it was."""

import json
import random
from types import SimpleNamespace

import jsonschema_rs
import pytest
from jinja2 import Environment
from pydantic import BaseModel

from mlx_vischat.errors import InvalidInputError
from mlx_vischat.text.constraints.grammar import reply_constraint
from mlx_vischat.text.constraints.tool_formats import PLAIN, TRAINED
from mlx_vischat.text.constraints.tools import Tool, ToolUse
from mlx_vischat.text.message import Message
from mlx_vischat.text.reply.stream import ReplyStream
from mlx_vischat.text.template.chat_template import ChatTemplate
from mlx_vischat.text.tokenizer.tokenizer import Tokenizer
from mlx_vischat.weights.gguf_file import GGUFFile
from support.random_calls import random_arguments
from support.vocabularies import BYTE_TOKENS, vocabulary

FORMATS = {form.name: form for form in (*TRAINED, PLAIN)}
BYTES = Tokenizer(vocabulary("gemma4", ["▁"], byte=BYTE_TOKENS, merges=[], unknown=["<eos>"]), "b")
INTEGER = {"type": "integer"}


def as_json(value):
    return json.dumps(value, ensure_ascii=False)


def as_gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{as_gemma(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(as_gemma, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else as_json(value)


def as_tags(arguments):
    texts = {k: as_json(v) if isinstance(v, dict | list) else v for k, v in arguments.items()}
    return "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())


WRITERS = {
    "json": lambda a: f'<tool_call>\n{{"name": "f", "arguments": {as_json(a)}}}\n</tool_call>',
    "tags": lambda a: f"<tool_call>\n<function=f>\n{as_tags(a)}</function>\n</tool_call>",
    "gemma4": lambda a: f"<|tool_call>call:f{as_gemma(a)}<tool_call|>",
    "mistral": lambda a: f"[TOOL_CALLS]f[ARGS]{as_json(a)}",
    "plain": lambda a: f'{{"tool": "f", "arguments": {as_json(a)}}}',
}
each_format = pytest.mark.parametrize("form", WRITERS)


def read_back(form, schema, text, tokenizer=BYTES, strict=False):
    """The arguments that a reply of this text gives, or None if the grammar bars it."""
    use = ToolUse([Tool("f", "", schema, strict)], "required")
    template = SimpleNamespace(tool_format=FORMATS[form], reasoning=None)
    rule = reply_constraint(template, tokenizer, tools=use)
    stream, calls = ReplyStream(tokenizer, tools=use, tool_format=FORMATS[form]), []
    for token in [*tokenizer.encode(text, special=True), min(tokenizer.stop_ids)]:
        if not rule.allowed()[token]:
            return None
        rule.accept(token)
        calls += stream.push(token).tool_calls
    (call,) = calls
    return call.arguments


def survives(form, schema, arguments, **options):
    return read_back(form, schema, WRITERS[form](arguments), **options) == arguments


def check_random_calls(form, write, tokenizer, seeds):
    for seed in seeds:
        schema, arguments = random_arguments(random.Random(seed))
        assert jsonschema_rs.is_valid(schema, arguments)
        text = write(arguments)
        assert read_back(form, schema, text, tokenizer) == arguments, (seed, schema, text)


@each_format
@pytest.mark.parametrize("seeds", [range(15), pytest.param(range(15, 300), marks=pytest.mark.slow)])
def test_random_valid_calls_are_allowed(form, seeds):
    check_random_calls(form, WRITERS[form], BYTES, seeds)


@pytest.mark.reference
@pytest.mark.parametrize(
    ("form", "template", "words"),
    [
        ("tags", "Qwen3.5-4B", "qwen35"),
        ("gemma4", "google-gemma-4-31B-it", "gemma-4"),
        ("json", "Qwen-Qwen3-0.6B", "qwen2"),
        ("mistral", "mistralai-Ministral-3-14B-Reasoning-2512", "llama-bpe"),
    ],
)
def test_random_valid_calls_are_allowed_as_real_templates_write_them(
    llama_source, form, template, words
):
    tokenizer = Tokenizer(GGUFFile(llama_source / f"models/ggml-vocab-{words}.gguf").metadata, "")
    environment = Environment(trim_blocks=True, lstrip_blocks=True)
    environment.filters["tojson"] = as_json
    real = environment.from_string(
        (llama_source / f"models/templates/{template}.jinja").read_text()
    )
    start, end = FORMATS[form].open, FORMATS[form].close

    def write(arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        reply = {"role": "assistant", "content": "", "tool_calls": [call]}
        prompt = real.render(messages=[{"role": "user", "content": "Go"}, reply])
        return prompt[prompt.index(start) : prompt.rindex(end) + len(end)]

    check_random_calls(form, write, tokenizer, range(1000, 1150))


@each_format
def test_each_argument_comes_once_and_the_required_ones_must_come(form):
    schema = {
        "properties": dict.fromkeys(["path", "offset", "limit"], INTEGER),
        "required": ["path"],
    }
    assert survives(form, schema, {"limit": 1, "path": 2, "offset": 3})
    assert not survives(form, schema, {"limit": 1, "offset": 3})
    twice = WRITERS[form]({"path": 1, "limit": 2}).replace("limit", "path")
    assert read_back(form, schema, twice) is None


@each_format
def test_an_object_with_more_keys_than_flags_still_needs_them_all(form):
    arguments = {f"k{number:03}": number for number in range(80)}
    schema = {"properties": dict.fromkeys(arguments, INTEGER), "required": list(arguments)}
    assert survives(form, schema, {"k030": 30} | arguments, strict=True)
    del arguments["k070"]
    assert not survives(form, schema, arguments)


@each_format
@pytest.mark.parametrize(
    ("value", "good", "bad"),
    [
        ({"type": "string", "format": "date"}, "2025-01-31", "2025-04-31"),
        ({"type": "string", "pattern": "^(?!a)", "maxLength": 2}, "bc", "bcd"),
        ({"type": "array", "items": INTEGER, "uniqueItems": True}, [1, 2], ["x"]),
        ({"type": "object", "additionalProperties": INTEGER}, {"k": 1}, {"k": "x"}),
        ({"type": "object", "maxProperties": 1}, {"k": 1}, {"k": 1, "l": 2}),
        ({"type": "object", "minProperties": 1}, {"k": 1}, {}),
        ({"type": "integer", "required": True, "nullable": True}, None, 1.5),
        ({"type": "integer", "$ref": "https://example.org/gone"}, 1, "x"),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, 1e-05, 0),
        ({"type": "array", "items": [INTEGER], "maxItems": 10**5}, [1, "x"], ["x"]),
    ],
)
def test_what_can_be_enforced_is(form, value, good, bad):
    schema = {"properties": {"v": value}}
    assert survives(form, schema, {"v": good})
    assert read_back(form, schema, WRITERS[form]({"v": bad})) is None


def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced():
    schema = {"properties": {"v": {"type": "string", "pattern": "^(?!a)"}}}
    with pytest.raises(InvalidInputError, match="tool 'f' can't be enforced"):
        Tool("f", "", schema, strict=True)


class Leg(BaseModel):
    to: str
    next: "Leg | None" = None


class Trip(BaseModel):
    first: Leg
    days: int | None = None


def test_gemma_is_shown_references_and_unions_inlined():
    shown = FORMATS["gemma4"].definition(Tool("f", "", Trip.model_json_schema()))
    again = {"type": "object", "nullable": True, "properties": {}, "required": []}
    leg = {"to": {"type": "string"}, "next": again}
    assert shown["function"]["parameters"]["properties"] == {
        "first": {"type": "object", "properties": leg, "required": ["to"]},
        "days": {"type": "integer", "nullable": True},
    }


@pytest.mark.reference
def test_gemmas_template_shows_every_argument_with_its_type(llama_source):
    source = (llama_source / "models/templates/google-gemma-4-31B-it.jinja").read_text()
    schema = Trip.model_json_schema()
    schema["properties"] |= {
        "description": {"enum": ["x"]},
        "anything": {},
        "counts": {"type": "object", "additionalProperties": INTEGER},
    }
    use = ToolUse([Tool("f", "", schema)])
    fragments = ChatTemplate({}, BYTES, "b", source).render([Message("user", ["Go"])], tools=use)
    prompt = "".join(fragment.text for fragment in fragments).replace('<|"|>', "'")
    assert "type:''" not in prompt
    assert "to:{type:'STRING'}" in prompt
    assert "description:{enum:['x'],type:'STRING'}" in prompt
