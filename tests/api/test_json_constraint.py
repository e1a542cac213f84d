import json
from typing import Annotated, Literal

import mlx.core as mx
import numpy as np
import pytest
from pydantic import BaseModel, ConfigDict, Field

import mlx_vischat as vc
from mlx_vischat.text.constraints import grammar as json_constraint
from mlx_vischat.text.constraints.grammar import reply_constraint

TOKENIZER_KINDS = ["gemma3", "gemma4moe", "smolvlm"]


class Pet(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    kind: Literal["chat 🐈", 'a "dog"']
    legs: Annotated[int, Field(ge=0, le=4)]
    names: Annotated[list[Annotated[str, Field(max_length=3)]], Field(max_length=2)]


def respond(pair, params, **options):
    chat = pair.create_chat(max_tokens=600, **options)
    chat.add_user("Describe a pet.")
    return chat.respond(params)


@pytest.mark.parametrize("name", TOKENIZER_KINDS)
def test_a_sampled_reply_fits_the_schema(tiny, name):
    params = vc.SamplingParams(temperature=1.5, seed=1, json_schema=Pet.model_json_schema())
    reply = respond(tiny(name), params)
    Pet.model_validate_json(reply.read())
    assert reply.finish_reason == "stop"


def test_a_model_that_likes_whitespace_still_ends(tiny, monkeypatch):
    pair = tiny("smolvlm")
    tokenizer, decoder = pair.model.tokenizer, type(pair.model.decoder)
    liking = mx.array([1e3 * tokenizer.piece(i).isspace() for i in range(len(tokenizer))])
    logits = decoder.logits
    monkeypatch.setattr(decoder, "logits", lambda *given: logits(*given) + liking)
    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}},
        "required": ["ok"],
        "additionalProperties": False,
        "x-guidance": {"whitespace_pattern": r"\s+"},
    }
    assert pair.ask(None, "Well?", max_tokens=8) == ""
    reply = respond(pair, vc.SamplingParams(json_schema=schema))
    assert json.loads(reply.read()).keys() == {"ok"}
    assert reply.finish_reason == "stop"


@pytest.mark.parametrize("name", TOKENIZER_KINDS)
def test_control_tokens_are_barred_and_only_a_stop_follows_the_end(tiny, name):
    tokenizer = tiny(name).model.tokenizer
    quote = next(i for i in range(len(tokenizer)) if tokenizer.piece(i) == b'"')
    constraint = reply_constraint(
        tiny(name).model.template, tokenizer, json_schema={"type": "string"}
    )
    constraint.accept(quote)
    assert not any(tokenizer.is_control(i) for i in np.flatnonzero(constraint.allowed()).tolist())
    constraint.accept(quote)
    assert set(np.flatnonzero(constraint.allowed())) == tokenizer.stop_ids


def test_the_vocabulary_is_built_once_and_only_when_needed(pair_files, monkeypatch):
    built, build = [], json_constraint._vocabulary
    monkeypatch.setattr(
        json_constraint, "_vocabulary", lambda *given: built.append(given) or build(*given)
    )
    pair = vc.Pair(vc.load_model(pair_files("smolvlm")[0]))
    pair.ask(None, "Well?", max_tokens=1)
    assert not built
    for value in (1, 2):
        assert (
            pair.ask(None, "Well?", vc.SamplingParams(json_schema={"const": value})) == f"{value}"
        )
    assert len(built) == 1


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ("{}", "is a str"),
        ({"const": {1}}, "not JSON"),
        ({"type": "whole"}, "whole"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "minimum"),
        ({"type": "string", "pattern": "("}, "unclosed group"),
        ({"$ref": "#"}, "no JSON value fits"),
    ],
)
def test_a_bad_schema_is_refused_at_once(schema, cause):
    with pytest.raises(vc.InvalidInputError, match=f"json_schema.*{cause}"):
        vc.SamplingParams(json_schema=schema)


def test_a_reference_to_a_file_is_not_followed(tmp_path):
    (file := tmp_path / "schema.json").write_text('{"type": "boolean"}')
    with pytest.raises(vc.InvalidInputError, match="does not fetch"):
        vc.SamplingParams(json_schema={"$ref": file.as_uri()})


def test_params_keep_their_own_copy_and_stay_hashable():
    schema = {"enum": [1]}
    params = vc.SamplingParams(json_schema=schema)
    schema["enum"].clear()
    assert params in {vc.SamplingParams(json_schema={"enum": [1]})}


def test_what_a_schema_rules_out_is_refused_and_the_turn_is_kept(tiny):
    pair, params = tiny("gemma4moe"), vc.SamplingParams(json_schema={"const": 7})
    chat = pair.create_chat()
    chat.add_user("Well?")
    with pytest.raises(vc.InvalidInputError, match="opening"):
        chat.respond(params, opening="It is")
    assert chat.respond(params).read() == "7"
    with pytest.raises(vc.InvalidInputError, match="Use generate"):
        chat.session.sample(params)
