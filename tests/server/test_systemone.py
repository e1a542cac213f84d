"""The System One route, held to /decision and to the formulas of its format."""

import pytest

from support.serving import b64, call, image_part, picture

ROUTE = "/v1/systemone"
LEVELS = ["can wait", "today", "right now"]
QUESTIONS = {
    "route": {
        "type": "choice",
        "instructions": "Which team?",
        "criteria": {"billing": None, "post": None},
    },
    "angry": {"type": "noul", "instructions": "Is the customer angry?"},
    "urgency": {"type": "score", "instructions": "How urgent?", "criteria": LEVELS},
}


def answers(url, questions=QUESTIONS, **body):
    return call(url, ROUTE, {"state": "Charged twice.", "questions": questions} | body).json[
        "answers"
    ]


def test_answers_are_those_of_a_decision(url):
    schema = {
        "a": {"enum": ["billing", "post"], "description": "Which team?"},
        "b": {"type": "boolean", "description": "Is the customer angry?"},
        "c": {"enum": LEVELS, "description": "How urgent?"},
    }
    decided = call(url, "/decision", {"schema": schema, "contexts": ["Charged twice."]}).json
    team, angry, level = (
        field["probabilities"] for field in decided["results"][0]["fields"].values()
    )
    route, noul, urgency = answers(url).values()
    assert route["probabilities"] == pytest.approx(team, abs=1e-4)
    assert route["choice"] == max(team, key=team.get)
    assert route["confidence"] == pytest.approx(2 * max(team.values()) - 1, abs=1e-4)
    assert noul == {"type": "noul", "noul": pytest.approx(angry["true"], abs=1e-4)}
    shares = list(level.values())
    distance = sum(p * abs(i - shares.index(max(shares))) for i, p in enumerate(shares))
    assert urgency["score"] == pytest.approx(shares[1] + 2 * shares[2], abs=1e-4)
    assert urgency["confidence"] == pytest.approx(max(0, 1 - 1.5 * distance), abs=1e-4)
    assert urgency["legend"] == {"0": "can wait", "1": "today", "2": "right now"}


def test_descriptions_count_and_ids_do_not(url):
    def share(name, **question):
        (answer,) = answers(url, {name: {"instructions": "Pick one", **question}}).values()
        return answer.get("noul") or answer["probabilities"]["a"]

    plain = {"type": "choice", "criteria": {"a": None, "b": None}}
    assert share("x", **plain) == pytest.approx(share("y", **plain), abs=1e-5)
    assert share("x", **plain) != share("x", type="choice", criteria={"a": "Money", "b": None})
    assert share("x", type="noul") != share("x", type="noul", criteria={"true": "Money"})


def test_pictures_come_in_files_or_in_chat_messages(url):
    text, photo = {"type": "text", "text": "Look"}, f"data:image/png;base64,{b64(picture(1))}"
    state = [{"role": "user", "content": [text]}]
    inline = answers(url, state=[{"role": "user", "content": [image_part(photo), text]}])
    assert inline["angry"] == pytest.approx(
        answers(url, state=state, files=[photo])["angry"], abs=1e-5
    )
    assert inline["angry"] != pytest.approx(answers(url, state=state)["angry"], abs=1e-5)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"state": None}, "state is missing"),
        ({"questions": {}}, "questions has 0 entries"),
        ({"questions": {"q": {"type": "noul"}}}, "questions.q.instructions is missing"),
        ({"questions": {"q": QUESTIONS["urgency"] | {"criteria": ["a"]}}}, "Give at least 2"),
        ({"questions": {"q": QUESTIONS["urgency"] | {"criteria": ["a", "a"]}}}, "two alike"),
        ({"images": ["https://example.org/a.png"]}, "images[0]: a URL is never fetched"),
    ],
)
def test_a_bad_request_is_refused_by_name(url, body, words):
    assert words in call(url, ROUTE, {"state": "a", "questions": QUESTIONS} | body).refusal()
