"""Both real models on photographs and on the text samples. With -s it prints the figures."""

import json
from importlib.resources import files

import pytest

import mlx_vischat as vc
from support.photos import photo_path

SHOWN = {
    "chelsea.png": "a cat",
    "gravel.png": "gravel",
    "rocket.jpg": "a rocket",
    "coffee.png": "a cup of coffee",
    "astronaut.png": "an astronaut",
    "brick.png": "bricks",
}
SAMPLES = json.loads((files("mlx_vischat") / "assets/text_samples.json").read_text("utf-8"))


@pytest.fixture(scope="module", params=[None, "HuggingFaceTB/SmolVLM-256M-Instruct"])
def pair(request):
    return vc.load(request.param, max_image_tokens=64)


@pytest.fixture(scope="module")
def photos(pair):
    return [pair.embedder.encode_image(photo_path(name)) for name in SHOWN]


@pytest.mark.real
@pytest.mark.parametrize("subject", SHOWN.values())
def test_find_puts_the_intended_photograph_first(pair, photos, subject):
    """The schema is the one that the page's Find sends."""
    schema = {"match": {"type": "boolean", "description": f"Does the picture show {subject}?"}}
    results = pair.decide_batch(schema, [""] * len(photos), photos)["results"]
    others = [result["fields"]["match"]["probabilities"]["true"] for result in results]
    own = others.pop(list(SHOWN.values()).index(subject))
    print(f"{subject}: {own:.2f}, best other {max(others):.2f}")
    assert own > max(others)


@pytest.mark.real
def test_photographs_are_sorted_by_a_schema_of_several_fields(pair, photos):
    subjects = {"cat": 0, "coffee": 3, "rocket": 2, "astronaut": 4}
    schema = {
        "subject": {"enum": list(subjects), "description": "What is in the picture?"},
        "animal": {"type": "boolean", "description": "Is there an animal in the picture?"},
    }
    results = pair.decide_batch(schema, [""] * 4, [photos[i] for i in subjects.values()])["results"]
    decisions = [result["decision"] for result in results]
    assert decisions == [{"subject": name, "animal": name == "cat"} for name in subjects]


@pytest.mark.real
def test_a_catch_all_takes_the_photographs_that_no_other_choice_fits(pair, photos):
    """The README's example."""
    schema = {"answer": {"enum": ["cat", "dog", "other"], "description": "Which animal is it?"}}
    results = pair.decide_batch(schema, [""] * len(photos), photos)["results"]
    print([result["fields"]["answer"]["probabilities"] for result in results])
    assert [result["decision"]["answer"] for result in results] == ["cat"] + 5 * ["other"]


@pytest.mark.real
def test_a_marked_catch_all_is_no_longer_scored_against(pair, photos):
    field = {"enum": ["cat", "dog", "autre"], "description": "Which animal is it?"}
    marked, unmarked = (
        pair.decide({"x": field | marks}, images=photos[2])["fields"]["x"]["probabilities"]["autre"]
        for marks in ({"catch_all": "autre"}, {})
    )
    print(f"marked {marked:.2f}, unmarked {unmarked:.2f}")
    assert marked > 1 / 3 > unmarked


@pytest.mark.real
def test_any_order_of_the_choices_gives_the_same_answer(pair, photos):
    colours = ["white", "brown", "blue", "green", "pink"]
    orders = [colours[start:] + colours[:start] for start in range(5)] + [colours[::-1]]
    schema = {
        f"colour{number}": {"enum": order, "description": "What colour is the animal?"}
        for number, order in enumerate(orders)
    }
    first, *others = pair.decide(schema, images=photos[0])["fields"].values()
    assert first["value"] == "brown"
    assert all(one["probabilities"] == pytest.approx(first["probabilities"]) for one in others)


@pytest.mark.real
def test_text_samples_beat_a_constant_answer(pair):
    samples, schema = SAMPLES["samples"], SAMPLES["schema"]
    texts = [sample["text"] for sample in samples]
    results = pair.decide_batch(schema, texts, instructions=SAMPLES["instructions"])["results"]
    right, constant = {}, 0
    for name in schema:
        key = [sample["expected"][name] for sample in samples]
        right[name] = sum(r["decision"][name] == v for r, v in zip(results, key, strict=True))
        constant += max(map(key.count, key))
    print(f"right of {len(samples)}: {right}")
    assert sum(right.values()) > constant


def test_the_samples_answers_fit_their_schema():
    assert len({sample["text"] for sample in SAMPLES["samples"]}) == 20
    for sample in SAMPLES["samples"]:
        assert sample["expected"].keys() == SAMPLES["schema"].keys()
        for name, spec in SAMPLES["schema"].items():
            assert sample["expected"][name] in spec.get("choices", [True, False])
