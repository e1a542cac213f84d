"""The questions that were measured. A change here needs new figures in docs/decisions.md."""

import pytest

from mlx_vischat.decision.questions import conversation, forms_of
from mlx_vischat.decision.request import parse_schema
from mlx_vischat.errors import InvalidInputError
from mlx_vischat.text.message import Message


def forms(spec, name="x", tokenise=str.split):
    return forms_of(parse_schema({name: spec})[0], tokenise)


def test_choices_are_lettered_in_each_rotation_and_asked_with_no_list():
    first, second, unlisted = forms({"enum": ["cat", "dog"], "description": "Which?"})
    assert first.question == "Which?\nA. cat\nB. dog\nAnswer with the letter."
    assert second.question == "Which?\nA. dog\nB. cat\nAnswer with the letter."
    assert second.spellings == [["B", "A"], ["Answer: B", "Answer: A"]]
    assert unlisted.question == "Which?\nGive a very brief answer."
    assert unlisted.spellings == [["cat", "dog"]]


@pytest.mark.parametrize(
    ("choices", "scored"),
    [
        (["Billing", "Rome"], ["billing", "rome"]),
        (["paris", "rome"], ["Paris", "Rome"]),
        (["Billing", "billing"], ["Billing", "billing"]),
    ],
)
def test_with_no_list_the_spelling_with_the_fewest_tokens_is_scored(choices, scored):
    def tokenise(word):
        return [word] if word in ("billing", "Paris", "Rome") else list(word)

    assert forms({"enum": choices}, tokenise=tokenise)[-1].spellings == [scored]


def test_only_the_form_with_no_list_sets_catch_alls_apart():
    named = ["cat", "otter", "north", "notebook", "nonet", "mother", "Othello"]
    rest = [
        "Other",
        "other animal",
        "none_of_these",
        "something else",
        "not a cat",
        "no dog",
        "N/A",
    ]
    *lettered, unlisted = forms({"enum": named + rest})
    assert [(named + rest)[index] for index in unlisted.catch_alls] == rest
    assert not any(form.catch_alls for form in lettered)


@pytest.mark.parametrize(
    ("marks", "catch_alls"),
    [
        ({"catch_all": "autre"}, [1]),
        ({"x-catch-all": ["autre", "chat"]}, [1, 0]),
        ({"catch_all": []}, []),
    ],
)
def test_marked_catch_alls_replace_the_english_ones(marks, catch_alls):
    assert forms({"enum": ["chat", "autre", "no parking"], **marks})[-1].catch_alls == catch_alls


def test_a_catch_all_must_be_a_choice():
    with pytest.raises(InvalidInputError, match="catch_all is 'autre', which is not one"):
        forms({"enum": ["chat", "chien"], "catch_all": "autre"})


def test_every_choice_gets_every_letter_once():
    *lettered, _ = forms({"enum": ["red", "brown", "white", "black", "grey"]})
    letters = zip(*(form.spellings[0] for form in lettered), strict=True)
    assert [sorted(own) for own in letters] == [list("ABCDE")] * 5


def test_more_choices_than_letters_are_listed():
    listed, _ = forms({"enum": [f"c{number}" for number in range(27)], "description": "Which?"})
    assert listed.question.startswith("Which? Answer with one of: c0, c1, c10, ")


@pytest.mark.parametrize(
    ("name", "spec", "question"),
    [
        ("x", {"type": "boolean", "description": "Is it?"}, "Is it?\nAnswer yes or no."),
        ("x", {"enum": ["no", "yes"], "description": "Is it?"}, "Is it?\nAnswer yes or no."),
        ("is_spam", {"type": "boolean"}, "Is spam?\nAnswer yes or no."),
        ("late", {"type": "boolean", "description": "By a day"}, "Late: By a day.\nAnswer yes"),
        ("count", {"type": "integer", "minimum": 0, "maximum": 9}, "What is the count? Answer"),
        ("age", {"type": "integer", "minimum": 1, "maximum": 9}, "Range: 1 to 9.\nWhat is the age"),
        ("x", {"type": "number", "minimum": 0, "maximum": 1, "step": 0.5}, "Range: 0 to 1, in st"),
    ],
)
def test_other_fields_have_one_question(name, spec, question):
    (form,) = forms(spec, name)
    assert form.question.startswith(question)


def test_the_question_ends_the_users_turn_and_there_is_no_system_message():
    picture, kind = object(), "Be kind."
    assert conversation(kind, [picture], "Q") == [Message("user", ["Be kind.\n", picture, "Q"])]
    assert conversation(kind, ["Text"], "Q") == [Message("user", ["Be kind.\nText\nQ"])]
