import enum
import io
import json
import re
import tracemalloc
from typing import Literal
from unittest.mock import Mock

import numpy as np
import pydantic
import pytest
from PIL import Image

import mlx_vischat as vc
from mlx_vischat.decision.prompts import Prompts
from mlx_vischat.decision.request import python_request
from support.engine import picture

SCHEMA = {"pet": {"choices": ["cat", "dog"]}, "ok": {"type": "boolean"}}


@pytest.fixture
def pair(tiny):
    """With empty caches, and an embedder whose calls are recorded."""
    shared = tiny("qwen25vl", max_image_tokens=6)
    return vc.Pair(
        shared.model, Mock(shared.embedder, wraps=shared.embedder, file=shared.embedder.file)
    )


def cat_shares(reply):
    return [one["fields"]["pet"]["probabilities"]["cat"] for one in reply["results"]]


def test_the_reply_has_the_protocols_form(pair):
    schema = SCHEMA | {"n": {"type": "integer", "minimum": 1, "maximum": 10}, "k": {"enum": ["x"]}}
    reply = json.loads(json.dumps(pair.decide_batch(schema, ["One.", "Two."])))
    assert list(reply) == ["object", "results", "usage", "timings"]
    assert {*reply["timings"]} == {"rounds"} | {
        f"{name}_ms" for name in ("prefill", "scoring", "total", "per_decision")
    }
    result = reply["results"][0]
    assert [type(value) for value in result["decision"].values()] == [str, bool, int, str]
    assert list(result["fields"]["n"]["probabilities"]) == [str(n) for n in range(1, 11)]
    assert result["fields"]["k"]["probabilities"] == {"x": 1}
    for answer in result["fields"].values():
        assert sum(answer["probabilities"].values()) == pytest.approx(1)
    for key in ("context_tokens", "scored_rows"):
        assert reply["usage"][key] == sum(one["usage"][key] for one in reply["results"]) > 0


def test_a_schema_with_nothing_to_choose_needs_no_scoring(pair):
    reply = pair.decide_batch({"k": {"enum": ["x"]}}, ["a"])
    assert (reply["results"][0]["decision"], reply["timings"]["rounds"]) == ({"k": "x"}, 0)


def test_the_prefix_is_cached_across_requests(pair):
    unsaved, first, second, unread = (
        pair.decide_batch(SCHEMA, ["a"], None, "Be very kind.", cache_prompt=flag)
        for flag in (False, True, True, False)
    )
    prefix = first["usage"]["prompt_tokens"] - first["usage"]["context_tokens"]
    cached = [reply["usage"]["cached_tokens"] for reply in (unsaved, first, second, unread)]
    assert cached == [0, 0, prefix, 0] and prefix > 5
    assert cat_shares(second) == pytest.approx(cat_shares(unsaved), abs=1e-6)
    assert cat_shares(pair.decide_batch(SCHEMA, ["a"], None, "Be cruel.")) != pytest.approx(
        cat_shares(first)
    )


@pytest.mark.parametrize("count", [3, 8, 27])
def test_the_order_of_the_choices_changes_nothing(pair, count):
    choices = ["Other", "other", *(f"c{number}" for number in range(count - 2))]
    first, second = (
        pair.decide({"x": {"choices": order}}, "a")["fields"]["x"]
        for order in (choices, choices[2:] + choices[1::-1])
    )
    assert first["value"] == second["value"]
    assert first["probabilities"] == pytest.approx(second["probabilities"], rel=1e-4)


def test_a_median_is_one_however_many_values_there_are(pair):
    schema = {"n": {"type": "integer", "minimum": 1, "maximum": 9, "aggregate": "median"}}
    (result,) = pair.decide_batch(schema, ["a"], tree_max=2)["results"]
    shares = np.cumsum(list(result["fields"]["n"]["probabilities"].values()))
    assert result["decision"]["n"] == 1 + np.searchsorted(shares, 0.5)


def test_greedy_gives_its_value_the_trees_probability(pair):
    schema = SCHEMA | {"n": {"type": "integer", "minimum": 100, "maximum": 199, "step": 3}}
    tree, greedy, auto = (
        pair.decide_batch(schema, ["a", "bb"], mode=mode, tree_max=2)
        for mode in ("tree", "greedy", "auto")
    )
    assert tree["timings"]["rounds"] == 1 < greedy["timings"]["rounds"]
    assert [one["tree"] for one in auto["results"][0]["fields"].values()] == [True, True, False]
    for whole, best in zip(tree["results"], greedy["results"], strict=True):
        for name, answer in best["fields"].items():
            expected = whole["fields"][name]["probabilities"][
                json.dumps(answer["value"]).strip('"')
            ]
            assert answer["probability"] == pytest.approx(expected, abs=1e-4)
            assert "probabilities" not in answer


def test_a_fields_answer_does_not_depend_on_the_other_fields(pair):
    number = {"type": "integer", "minimum": 0, "maximum": 12, "description": "How many?"}
    schema = SCHEMA | {"n": number}
    together = pair.decide(schema, "Look.", picture())["fields"]
    backwards = pair.decide(dict(reversed(schema.items())), "Look.", picture())["fields"]
    for name, spec in schema.items():
        alone = pair.decide({name: spec}, "Look.", picture())["fields"]
        for other in (alone, backwards):
            expected = together[name]["probabilities"]
            assert other[name]["probabilities"] == pytest.approx(expected, abs=1e-4)


def test_decide_takes_a_pydantic_class_and_gives_one_result(pair):
    class Pet(enum.Enum):
        CAT, DOG = "cat", "dog"

    class Sighting(pydantic.BaseModel):
        """Its docstring, titles and defaults only describe."""

        pet: Pet = pydantic.Field(description="Which?")
        legs: Literal[2, 4] = 4
        age: int = pydantic.Field(ge=0, le=3)
        source: Literal["camera"]
        indoors: bool

    result = pair.decide(Sighting, images=picture())
    (in_batch,) = pair.decide_batch(Sighting, [""], [picture()])["results"]
    assert (result.keys(), result["decision"]) == (in_batch.keys(), in_batch["decision"])
    assert Sighting(**result["decision"]).source == "camera"
    assert list(result["fields"]["legs"]["probabilities"]) == ["2", "4"]


def test_every_kind_of_picture_source_is_encoded_once(pair, tmp_path):
    path = tmp_path / "a.png"
    Image.fromarray(picture()).save(path)
    soft = pair.embedder.encode_image(path)
    sources = [soft, picture(), str(path), [path], Image.open(path), io.BytesIO(path.read_bytes())]
    found = cat_shares(pair.decide_batch(SCHEMA, [""] * len(sources), sources))
    assert found == pytest.approx([found[0]] * len(sources), abs=1e-5)
    pair.decide_batch({"other": {"type": "boolean"}}, [""], [path])
    assert [len(call.args[0]) for call in pair.embedder.encode_steps.call_args_list] == [1]


def test_text_needs_no_embedder(pair):
    expected = cat_shares(pair.decide_batch(SCHEMA, ["a"], [[]]))
    assert not pair.embedder.mock_calls
    text_only = vc.Pair(pair.model)
    assert cat_shares(text_only.decide_batch(SCHEMA, ["a"])) == pytest.approx(expected)
    with pytest.raises(vc.InvalidInputError, match=r"images\[1\] .*no mmproj"):
        text_only.decide_batch(SCHEMA, ["a", "b"], [None, picture()])


def test_failures_name_the_entry_and_harm_nothing(pair):
    before = cat_shares(pair.decide_batch(SCHEMA, ["a"]))
    long = "\u0101" * pair.model.context_length
    alien = vc.SoftTokens([[0.0] * 3])
    for arguments, named in (
        ((["a", "b"], [None, [picture(), b"junk"]]), "images[1][1]: not a picture"),
        ((["a"], ["missing.png"]), "images[0]: missing.png"),
        ((["a"], [alien]), "images[0]: The rows are 3 wide"),
        ((["a", long * 2],), "contexts[1] needs"),
        (([long * 100],), "contexts[0] needs"),
        ((["a"], None, long * 100), "instructions needs"),
    ):
        with pytest.raises(vc.VischatError, match=re.escape(named)):
            pair.decide_batch(SCHEMA, *arguments)
    assert cat_shares(pair.decide_batch(SCHEMA, ["a"])) == pytest.approx(before)


@pytest.mark.parametrize("name", ["gemma3", "qwen25vl", "smolvlm"])
def test_users_text_never_becomes_a_control_token(tiny, name):
    model = tiny(name).model
    tokenizer = model.tokenizer
    control = {token for token in range(len(tokenizer)) if tokenizer.is_control(token)}

    def control_tokens(text):
        schema = {text: {"choices": [f"{text}a", f"{text}b"], "description": text}}
        request = python_request(schema=schema, contexts=[text], instructions=text)
        prompts = Prompts(model, request)
        (tokens,) = prompts.render("c", prompts.messages([text]))
        for trie in prompts.tries[0]:
            tokens += trie.root.query.path
        return [token for token in tokens if token in control]

    spelled = "".join(map(tokenizer.text_of, sorted({*control_tokens("x"), *tokenizer.stop_ids})))
    assert control_tokens(spelled) == control_tokens("x") != []


def test_the_debug_trace(pair, monkeypatch, capsys):
    pair.decide_batch(SCHEMA, ["a"])
    assert capsys.readouterr().err == ""
    monkeypatch.setenv("VISCHAT_DECISION_DEBUG", "1")
    pair.decide_batch(SCHEMA, ["a"], [picture()])
    traced = capsys.readouterr().err
    for word in ("contexts[0]: parts", "SoftTokens", "position", "encoding", "scoring pass"):
        assert word in traced


@pytest.mark.slow
def test_the_largest_schema_is_scored_in_bounded_memory(pair_files):
    model = vc.load_model(pair_files("qwen25vl")[0], kernels="host", context_length=8192)
    spec = {"type": "number", "minimum": 0.001, "maximum": 25.401, "step": 0.1}
    tracemalloc.start()
    reply = vc.Pair(model).decide_batch({f"f{i}": spec for i in range(32)}, ["a"], mode="tree")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 64 << 20
    assert reply["timings"]["rounds"] > 1
    for answer in reply["results"][0]["fields"].values():
        assert len(answer["probabilities"]) == 255
        assert sum(answer["probabilities"].values()) == pytest.approx(1)
