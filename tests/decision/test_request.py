import base64
import io
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mlx_vischat.api.messages import decode_inline
from mlx_vischat.decision.request import parse_request, parse_schema
from mlx_vischat.errors import ImageError, InvalidInputError
from support.engine import picture

_file = io.BytesIO()
Image.fromarray(picture(12, 10)).save(_file, "PNG")
PNG = _file.getvalue()
B64 = base64.b64encode(PNG).decode()
BODY = {"schema": {"ok": {"type": "boolean"}}, "contexts": ["a"]}


def content(**changes):
    (context,) = parse_request(BODY | changes).contexts
    return [item if isinstance(item, str) else f"[{item.name}]" for item in context.content]


def number(low, high, **more):
    return {"type": "number", "minimum": low, "maximum": high, **more}


@pytest.mark.parametrize(
    "text",
    [
        B64,
        B64.rstrip("="),
        base64.urlsafe_b64encode(PNG).decode(),
        base64.encodebytes(PNG).decode().replace("\n", "\r\n"),
        f" DATA:image/png;charset=utf-8;base64,{B64}\n",
    ],
    ids=["plain", "unpadded", "url-safe", "wrapped", "data-url"],
)
def test_base64_as_tools_write_it(text):
    assert decode_inline(text, "x") == PNG


def test_a_path_is_not_read(tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    for text in (str(tmp_path / "a.png"), (tmp_path / "a.png").as_uri()):
        with pytest.raises(ImageError, match=r"images\[0\]"):
            parse_request(BODY | {"images": [text]})


def test_pictures_go_in_front_or_at_their_markers():
    assert content(images=[[B64, B64]]) == ["[images[0][0]]", "[images[0][1]]", "a"]
    assert content(contexts=["a<__media__>b"], images=[B64]) == ["a", "[images[0]]", "b"]
    assert content(contexts=[""], images=[B64]) == ["[images[0]]"]
    assert content(images=[None]) == content(images=[[]]) == content(model="m", seed=1) == ["a"]
    assert parse_request(BODY | {"images": [B64]}).contexts[0].content[0].source == PNG


def test_content_parts():
    text, image = {"type": "text", "text": "a"}, {"type": "image_url", "image_url": {"url": B64}}
    assert content(contexts=[[text, text, image]]) == ["a", "\na", "[contexts[0][2].image_url]"]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"contexts": []}, "contexts has 0"),
        ({"contexts": "text"}, "contexts is"),
        ({"contexts": ["a"] * 257}, "contexts has 257"),
        ({"contexts": ["a", ""]}, "contexts[1] is empty"),
        ({"contexts": ["a", 3]}, "contexts[1] is 3"),
        ({"contexts": [[{"type": "audio"}]]}, "contexts[0][0]"),
        ({"contexts": [[{"type": "text"}]]}, "contexts[0][0].text"),
        ({"contexts": ["<__media__>"]}, "contexts[0] has 1 <__media__>"),
        ({"contexts": ["<__media__>"], "images": [[B64, B64]]}, "images[0] has 2"),
        ({"images": [B64, B64]}, "images has 2 entries for 1"),
        ({"images": B64}, "images is"),
        ({"images": [[B64, "not*base64"]]}, "images[0][1]: not valid base64"),
        ({"images": ["é"]}, "images[0]: not valid base64"),
        ({"images": [""]}, "images[0]: the picture is empty"),
        ({"images": [7]}, "images[0] is 7"),
        ({"image": [B64]}, "image is not supported"),
        ({"mode": "fast"}, "mode is 'fast'"),
        ({"tree_max": -1}, "tree_max"),
        ({"stream": "yes"}, "stream"),
        ({"cache_prompt": 0}, "cache_prompt"),
        ({"instructions": 1}, "instructions"),
        ({"schema": None}, "schema is missing"),
        ({"schema": {}}, "schema has 0 entries"),
        ({"schema": {f"f{i}": {"type": "boolean"} for i in range(33)}}, "schema has 33"),
    ],
)
def test_a_refusal_names_the_entry(changes, named):
    with pytest.raises((InvalidInputError, ImageError), match=re.escape(named)):
        parse_request(BODY | changes)


@pytest.mark.parametrize(
    ("spec", "named"),
    [
        ("boolean", "schema.x is"),
        ({"type": "string"}, "schema.x.type"),
        ({"type": "enum"}, "schema.x.choices is missing"),
        ({"choices": []}, "schema.x.choices has 0"),
        ({"choices": ["a", "a"]}, "'a' 2 times"),
        ({"enum": ["a", 1]}, "schema.x.enum[1]"),
        ({"enum": ["\ud800"]}, "schema.x.enum[0]"),
        ({"enum": [str(i) for i in range(256)]}, "has 256 entries"),
        ({"type": "boolean", "aggregate": "mean"}, "schema.x.aggregate"),
        ({"type": "integer", "minimum": 0}, "schema.x.maximum is missing"),
        ({"type": "integer", "minimum": 0.5, "maximum": 2}, "schema.x.minimum"),
        ({"type": "integer", "minimum": 0, "maximum": 255}, "has 256 values"),
        (number(2, 1, step=1), "above its maximum"),
        (number(0, 1), "schema.x.step is missing"),
        (number(0, 1, step=0), "greater than 0"),
        (number(0, 1, step=0.3), "not both on a grid"),
        (number(0.5, 2.5, multipleOf=1), "not both on a grid"),
        (number(0, float("nan"), step=1), "schema.x.maximum"),
        (number(0, 10**5000, step=1), "schema.x.maximum"),
        (number(0, 1, step=1, exclusiveMinimum=0), "exclusiveMinimum"),
        ({"$ref": "other.json"}, "schema.x.$ref"),
        # Each of these has a key that could only be ignored.
        (number(0, 4, Step=2), "schema.x.Step is not supported. Write step"),
        ({"enum": ["a"], "pattern": "b"}, "schema.x.pattern is not supported"),
        ({"enum": ["a"], "choices": ["b"]}, "both choices and enum"),
        (number(0, 4, step=1, multipleOf=2), "both step and multipleOf"),
        (number(0, 4, step=1, aggregate="mean") | {"x-aggregate": "mode"}, "both aggregate and x-"),
        ({"enum": ["a"], "minimum": 1}, "schema.x.minimum is only for numbers"),
        ({"type": "boolean", "step": 1}, "schema.x.step is only for numbers"),
        ({"type": "boolean", "choices": ["a"]}, "not of type boolean"),
        ({"type": "integer", "choices": [0.5]}, "not of type integer"),
        ({"type": "integer", "const": "a"}, "not of type integer"),
        ({"enum": [1, True]}, "schema.x.enum[1]"),
        ({"enum": [0, 1], "const": True}, "schema.x.const"),
        ({"enum": ["a"], "const": "b"}, "schema.x.const"),
        (number(0, 4, choices=[5]), "holds 5"),
        (number(0, 4, step=2, choices=[3]), "holds 3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_is_named(spec, named):
    with pytest.raises(InvalidInputError, match=re.escape(named)):
        parse_schema({"x": spec})


@pytest.mark.parametrize(
    ("spec", "labels"),
    [
        (number(0, 3 * 0.1, step=0.1), "0.0 0.1 0.2 0.3"),
        (number(-0.25, 0.25, multipleOf=0.25), "-0.25 0.00 0.25"),
        (number(-0.0, 200, step=100), "0 100 200"),
        ({"type": "integer", "minimum": -1, "maximum": 1.0}, "-1 0 1"),
        ({"type": "integer", "enum": ["b", "a"]}, "b a"),
        ({"type": "integer", "minimum": 0, "maximum": 100, "choices": [10, 0, 2]}, "0 2 10"),
        ({"enum": [1, 0.25]}, "0.25 1"),
        ({"type": "string", "const": "a"}, "a"),
        ({"type": "boolean", "const": False}, "false"),
        ({"const": 0}, "0"),
        ({"choices": ("a", "b"), "const": "b"}, "b"),
        ({"type": "integer", "minimum": np.int64(1), "maximum": np.float32(2)}, "1 2"),
        ({"enum": ["a"], "title": "T", "default": "a", "examples": [], "$comment": "c"}, "a"),
    ],
)
def test_values(spec, labels):
    assert parse_schema({"x": spec})[0].labels == tuple(labels.split())


def test_json_schema_is_told_from_a_field_called_properties():
    pet = {"enum": ["cat", "dog"], "type": "string"}
    written = {"$defs": {"Pet": pet}, "properties": {"x": {"$ref": "#/$defs/Pet"}}, "title": "T"}
    assert parse_schema(written) == parse_schema({"x": pet})
    assert [field.name for field in parse_schema({"properties": pet, "type": pet})] == [
        "properties",
        "type",
    ]


@pytest.mark.parametrize("more", [{"required": ["y"]}, {"allOf": []}, {"minProperties": 2}])
def test_a_json_schemas_own_keys_are_not_ignored_either(more):
    written = {"type": "object", "properties": {"x": {"type": "boolean"}}, "title": "T"}
    assert len(parse_schema(written | {"required": ["x"], "additionalProperties": False})) == 1
    with pytest.raises(InvalidInputError, match=f"schema.{next(iter(more))}"):
        parse_schema(written | more)


_WORDS = st.sampled_from(["type", "number", "integer", "enum", "minimum", "maximum", "step", "x"])
_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | _WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_WORDS, inner, max_size=4),
    max_leaves=6,
)


@given(st.sampled_from(["type", "minimum", "maximum", "step", "enum", "const", "aggregate"]), _JSON)
def test_any_json_in_a_spec_is_taken_or_refused(key, value):
    try:
        (field,) = parse_schema({"x": number(0, 2, step=1) | {key: value}})
    except InvalidInputError as error:
        assert "schema.x" in str(error)
    else:
        assert len(set(field.labels)) == len(field.labels) <= 255
