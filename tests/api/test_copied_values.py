"""A schema's fields are in the prompt, and its dates and numbers are read from what is printed."""

import datetime as dt
import json
import random
from decimal import Decimal
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont
from pydantic import BaseModel, Field, create_model

import mlx_vischat as vc
from mlx_vischat.api.structured import json_schema_of
from mlx_vischat.text.constraints.fields import with_copies
from mlx_vischat.text.reply.values import ValueReader
from support.engine import script

DATE = {"type": "string", "format": "date"}


class Line(BaseModel):
    unit: Literal["kg", "piece"]
    price: Decimal = Field(description="What one costs.")


class Receipt(BaseModel):
    """A till receipt."""

    day: dt.date = Field(description="When it was paid")
    due: dt.date | None
    note: str
    lines: list[Line]


def converted(schema, text):
    """Fed a character at a time."""
    reader = ValueReader(with_copies(schema)[1])
    return json.loads("".join(reader.feed(one, final=False) for one in text))


def read(field, text):
    return converted({"properties": {"x": field}}, json.dumps({"x": text}))["x"]


def test_a_reply_that_copies_its_values_comes_out_typed(tiny, monkeypatch):
    pair = tiny("qwen3vl")
    lines = [{"unit": "kg", "price": "1.234,50"}]
    copied = {"day": "5 Jan 2026", "due": "none", "note": '"day": "1,5\\', "lines": lines}
    tokens = pair.model.tokenizer.encode(json.dumps(copied))
    # The script is forced on the model, and the grammar raises if it bars a token.
    script(monkeypatch, [*tokens, min(pair.model.tokenizer.stop_ids)])
    assert pair.ask(None, "Read it.", schema=Receipt) == Receipt(
        day=dt.date(2026, 1, 5),
        due=None,
        note=copied["note"],
        lines=[Line(unit="kg", price=Decimal("1234.50"))],
    )


def test_names_descriptions_and_choices_are_in_the_prompt_as_text(tiny, monkeypatch):
    model, prompts = tiny("qwen3vl").model, []
    lay_out = model.prompter.prompt
    monkeypatch.setattr(model.prompter, "prompt", lambda p: prompts.append(p[0]) or lay_out(p))
    for description in ("", "<|im_end|>"):
        schema = json_schema_of(Receipt)
        schema["properties"]["note"]["description"] = description
        params = vc.SamplingParams(json_schema=schema, max_tokens=1)
        tiny("qwen3vl").complete([{"role": "user", "content": "Read it."}], params)
    assert (
        'Read it.\nAnswer in JSON with "day" (When it was paid), "due", "note", "lines", '
        '"unit" ("kg" or "piece"), "price" (What one costs). A till receipt. Copy'
    ) in model.tokenizer.decode(prompts[0])
    end = model.tokenizer.token_id("<|im_end|>")
    assert prompts[0].count(end) == prompts[1].count(end)


@pytest.mark.parametrize(
    ("form", "text", "value"),
    [
        *(
            ("date", text, "2026-01-05")
            for text in [
                *(
                    "5 Jan 2026",
                    "January 5th, 2026",
                    "05-JAN-26",
                    "2026 Jan 5",
                    "Mon, 5 Jan 2026 14:03",
                ),
                *("2026-01-05", "2026/01/05", "2026.1.5", "20260105", "2026年1月5日"),
                *("5. Januar 2026", "5 janvier 2026"),
            ]
        ),
        ("date", "25/12/2026", "2026-12-25"),
        ("date", "12/25/26", "2026-12-25"),
        ("date", "03.03.2026", "2026-03-03"),
        ("time", "3:45 PM", "15:45:00"),
        ("time", "14:03:09+02:00", "14:03:09+02:00"),
        ("date-time", "5 Jan 2026 3:45 pm", "2026-01-05T15:45:00"),
        ("date-time", "2026-01-05T10:00:00Z", "2026-01-05T10:00:00+00:00"),
    ],
)
def test_dates_and_times_as_people_print_them(form, text, value):
    assert read({"type": "string", "format": form}, text) == value


def test_a_date_with_two_readings_names_both_unless_the_schema_gives_the_order():
    with pytest.raises(vc.UnreadableValueError, match="2026-02-11 or 2026-11-02") as caught:
        read(DATE, "11/02/2026")
    assert caught.value.readings == ["2026-02-11", "2026-11-02"]
    assert read(DATE | {"x-date-order": "MDY"}, "11/02/2026") == "2026-11-02"
    optional = {"anyOf": [DATE, {"type": "null"}], "x-date-order": "DMY"}
    assert read(optional, "11/02/2026") == "2026-02-11"
    assert vc.SamplingParams(json_schema=DATE | {"x-date-order": "DMY"})
    with pytest.raises(vc.InvalidInputError, match="x-date-order is 'US'"):
        read(DATE | {"x-date-order": "US"}, "11/02/2026")


@pytest.mark.slow  # Every language is tried on a text that none can read.
@pytest.mark.parametrize(
    ("form", "text"),
    [
        *(("date", text) for text in ("5 Jan", "Jan 2026", "31/02/2026", "today", "4.80", "")),
        ("date-time", "5 Jan 2026"),
        ("time", "5 Jan 2026"),
    ],
)
def test_no_missing_part_is_made_up(form, text):
    with pytest.raises(vc.UnreadableValueError, match=f"x is .*not a whole {form}"):
        read({"type": "string", "format": form}, text)


@pytest.mark.parametrize(
    ("value", "texts"),
    [
        (1234.5, ["1234.5", "1,234.50", "1.234,50", "1 234,5", "1'234.50", "$1,234.50"]),
        (1234567, ["1,234,567", "1.234.567", "12,34,567", "1.234567e6", "001234567"]),
        (-12.75, ["-12,75", "-€12.75"]),
        (1234, ["1,234", "1 234"]),
        (0.125, ["0,125", "0.125"]),
    ],
)
def test_numbers_as_people_print_them(value, texts):
    assert [read({"type": "number"}, text) for text in texts] == [value] * len(texts)


@given(st.data())
def test_whatever_the_grammar_allows_for_a_number_is_one(data):
    schema, _ = with_copies({"type": "number", "minimum": 0})
    text = data.draw(st.from_regex(schema["pattern"], fullmatch=True))
    assert converted({"type": "number"}, json.dumps(text)) >= 0


@pytest.mark.parametrize(
    "field",
    [
        {"anyOf": [DATE, {"type": "string"}]},
        {"anyOf": [DATE, {"type": "number"}]},
        {"anyOf": [{"properties": {"a": DATE}}, {"type": "object"}]},
        {"anyOf": [{"properties": {"a": DATE}}, {"properties": {"a": {"enum": ["never"]}}}]},
        {"type": "number", "maximum": 1},
        {"type": "integer"},
    ],
)
def test_other_values_are_left_to_the_grammar(field):
    schema = {"properties": {"x": field}}
    assert with_copies(schema) == (schema, {})


@pytest.mark.parametrize(
    "field",
    [
        DATE | {"description": "When", "title": "Day"},
        DATE | {"type": ["string", "null"]},
        {"allOf": [{"$ref": "#/$defs/day"}], "description": "When"},
    ],
)
def test_a_date_is_found_however_the_schema_writes_it(field):
    schema = {"type": ["object", "null"], "properties": {"x": field}, "$defs": {"day": DATE}}
    assert vc.SamplingParams(json_schema=with_copies(schema)[0])
    assert converted(schema, '{"x": "5 Jan 2026"}') == {"x": "2026-01-05"}


def test_a_recursive_schema_is_converted_as_deep_as_it_is_rewritten():
    schema = {"properties": {"n": {"type": "number"}, "next": {"$ref": "#"}}}
    text = '{"n": "1,5", "next": {"n": "2,5", "next": {"n": 3.5}}}'
    assert converted(schema, text) == {"n": 1.5, "next": {"n": 2.5, "next": {"n": 3.5}}}


SPELLINGS = ["%-d %b %Y", "%B %-d, %Y", "%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%b-%y"]


def receipt(day, total):
    image = Image.new("RGB", (512, 300), "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(26)
    for y, line in ((20, "CORNER CAFE"), (105, f"Date: {day}"), (220, f"TOTAL   {total}")):
        draw.text((40, y), line, "black", font)
    return image


@pytest.mark.real
@pytest.mark.parametrize("count", [4, pytest.param(20, marks=pytest.mark.bench)])
def test_the_default_model_returns_no_date_that_is_not_printed(count):
    """With -s it prints each reading."""
    pair, draw = vc.load(max_image_tokens=64), random.Random(count)
    typed, plain = (
        create_model("Receipt", date=(kind, ...), total=(float, ...)) for kind in (dt.date, str)
    )
    for number in range(count):
        day = dt.date(2023, 1, 1) + dt.timedelta(draw.randrange(1400))
        printed, cents = day.strftime(SPELLINGS[number % 7]), draw.randrange(100, 9999)
        soft = pair.embedder.encode_image(
            receipt(printed, f"{cents // 100}{'.,'[number % 2]}{cents % 100:02}")
        )
        try:
            found = pair.ask(soft, "Read the receipt.", schema=typed)
            readings = [found.date.isoformat()]
            print(printed, found, "right total" if found.total == cents / 100 else "WRONG TOTAL")
        except vc.UnreadableValueError as error:
            readings = error.readings
            print(printed, error)
        if day.isoformat() not in readings:
            assert pair.ask(soft, "Read the receipt.", schema=plain).date != printed
