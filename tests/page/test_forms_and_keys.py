"""What is typed or uploaded means what the user meant, and what is shown can be told apart."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

from mlx_vischat.text.files import guard_cell, unguard_cell
from support.visit import json_lines, send, write_pictures

pytestmark = pytest.mark.tools

RELEASED_KEY = Path(__file__).parents[1] / "released/stored/answer-key-1.json"


def upload(score, path, text=None):
    if text is not None:
        path.write_text(text, "utf-8")
    score.choose("Upload CSV or JSON", path)
    expect(score.view.locator(".key-name")).to_contain_text(path.name)


@pytest.fixture
def score(visit):
    score = visit("score")
    expect(score.view.locator(".key-name")).to_contain_text("Samples")
    return score


def test_a_released_key_opens_whole(score):
    upload(score, RELEASED_KEY)
    score.run("Score", "2 of 2 texts")
    saved = score.saved_json()
    assert saved["instructions"] == "Classify the message."
    assert saved["schema"] == {"topic": {"type": "enum", "choices": ["billing", "shipping"]}}
    assert [(row["text"], row["expected"]["topic"]) for row in saved["results"]] == [
        ("I paid twice.", "billing"),
        ("Where is my parcel?", "shipping"),
    ]


def test_numbers_in_a_key_are_read_as_its_spreadsheet_wrote_them(score):
    script = """async (text) => {
      const { readAnswerKey } = await import("./static/js/answer-key.js");
      const { asNumber } = await import("./static/js/scoring.js");
      const { samples } = await readAnswerKey(new File([text], "key"), []);
      return samples.map(({ expected }) => asNumber(expected.get("n")));
    }"""
    either = {"1,5": 1.5, "0,125": 0.125, "1.5": 1.5, "12\u202f000": 12_000, "1'000": 1000}
    for delimiter, numbers in {
        ",": {"1,000": 1000, "-1,234,567.5": -1_234_567.5, "1.000": 1, **either},
        "\t": {"1,000": 1000, **either},
        ";": {"1,000": 1, "1.000": 1000, "1.234,5": 1234.5, **either},
    }.items():
        rows = [f"text{delimiter}n", *(f'a{delimiter}"{cell}"' for cell in numbers)]
        assert score.page.evaluate(script, "\n".join(rows)) == list(numbers.values())


def test_a_column_with_one_answer_is_not_scored(score, tmp_path):
    upload(score, tmp_path / "key.csv", "text,kind,n,ok\na,tea,3,yes\nb,Tea,3,no\n")
    score.run("Score", "2 of 2 texts")
    tiles = score.view.locator(".scores li")
    expect(tiles).to_contain_text(["only one answer", "only one answer", "of 2 right"])
    expect(tiles.locator("strong")).to_have_count(1)
    assert {row["kind right"] for row in score.saved_csv()} == {""}


def test_a_typo_is_named_and_replaces_no_field(score, tmp_path):
    question = score.view.get_by_label("Question").first.input_value()
    rows = ["a,billing,yes", "b,biling,no", "c,shipping,yes", "d,account,yse"]
    upload(score, tmp_path / "typo.csv", "\n".join(["text,topic,late", *rows]))
    expect(score.view.locator(".key-unscored")).to_contain_text('"biling" (text 2)')
    expect(score.view.locator(".key-unscored")).to_contain_text('"yse" (text 4)')
    expect(score.view.locator(".key-about")).to_contain_text('no such column: "angry"')
    score.run("Score", "4 of 4 texts")
    choices = ["billing", "technical", "shipping", "account"]
    assert score.posted[0]["schema"] == {
        "topic": {"type": "enum", "description": question, "choices": choices},
        "late": {"type": "boolean"},
    }
    expect(score.view.locator(".scores li")).to_contain_text(["of 3 right", "of 3 right"])

    upload(score, tmp_path / "other.csv", "text,topic\na,tea\nb,coffee\n")
    expect(score.view.locator(".key-about")).to_contain_text('"topic" was replaced')


def test_a_new_key_hides_the_old_score_which_can_still_be_saved(score, tmp_path):
    upload(score, RELEASED_KEY)
    score.run("Score", "2 of 2 texts")
    upload(score, tmp_path / "new.csv", "text,kind\na,tea\nb,coffee\n")
    expect(score.view.locator(".scores li, .sample")).to_have_count(0)
    expect(score.view.locator(".outdated")).to_contain_text(RELEASED_KEY.name)
    assert score.saved_csv()[0]["text"] == "I paid twice."


def test_files_of_one_name_are_told_apart(visit, tmp_path):
    decide = visit("decide")
    paths = [write_pictures(tmp_path / f"{side}", ["a.png"], side)[0] for side in (20, 30)]
    for path in paths:
        decide.choose("Add files", path)
    decide.run("Decide", "2 of 2 pictures")

    names = ["a.png", "a (2).png"]
    expect(decide.view.locator(".card h3")).to_have_text(names)
    assert [(row["file"], int(row["bytes"])) for row in decide.saved_csv()] == [
        (name, path.stat().st_size) for name, path in zip(names, paths, strict=True)
    ]
    paths[1].rename(paths[0].with_name(names[1]))
    for printed in decide.run_snippets(paths[0].parent):
        assert [line["item"] for line in json_lines(printed)] == names
    expect(decide.page.locator("#code-dialog")).to_contain_text('"a (2).png" is another file')


def test_long_names_are_shown_whole(visit, tmp_path):
    decide, start = visit("decide"), "a_very_long_name_" * 5
    for folder in "xy":
        write_pictures(tmp_path / folder, [f"{start}.png"])
    decide.drop([tmp_path / "x", tmp_path / "y"])
    expect(decide.view.locator(".picker [role=status]")).to_contain_text("2 pictures")
    decide.view.get_by_label("Choices").first.fill(f"{start}1\n{start}2")
    decide.run("Decide", "2 of 2 pictures")

    expect(decide.view.locator(".card h3")).to_have_text([f"x/{start}.png", f"y/{start}.png"])
    cut = "(names) => names.filter((name) => name.scrollWidth > name.clientWidth).length"
    assert decide.view.locator(".name").evaluate_all(cut) == 0


def test_the_form_takes_choices_on_one_line_and_speaks_of_its_own_boxes(visit, tmp_path):
    decide = visit("decide")
    decide.expected_statuses = {400}
    decide.choose("Add files", write_pictures(tmp_path, ["a.png"]))
    field, alert = decide.view.locator(".field").first, decide.view.get_by_role("alert")

    def assert_refused(words):
        decide.button("Decide").click()
        expect(alert).to_contain_text(words)

    field.get_by_label("Choices").fill("cat dog bird")
    assert_refused('Field "subject" allows only one answer')
    field.get_by_label("Type").select_option("number")
    field.get_by_label("From").fill("20")
    assert_refused('Field "subject": From (20) is above To (10)')
    field.get_by_label("From").fill("")
    field.get_by_label("From").press_sequentially("1e")
    assert_refused('Field "subject": From is missing')

    field.get_by_label("Type").select_option("enum")  # which hides the box that holds "1e"
    field.get_by_label("Choices").fill("cat, dog, bird")
    decide.run("Decide", "1 of 1 picture")
    assert decide.posted[-1]["schema"]["subject"]["choices"] == ["cat", "dog", "bird"]


def test_a_chat_error_names_the_box(visit):
    chat = visit("chat")
    chat.expected_statuses = {400}
    refusal = {"error": {"message": "max_tokens is 9. Lower it."}}
    chat.page.route("**/completions", lambda route: route.fulfill(status=400, json=refusal))
    send(chat, "Hello")
    expect(chat.view.get_by_role("alert")).to_have_text("Token limit is 9. Lower it.")


def test_the_page_and_the_commands_guard_the_same_cells(visit):
    guarded = ["=1", " +a", "-", "@a", "\uff1d1", "\tx", "'=1", "''7", "1/2", "1e5", "TRUE", "٣"]
    plain = ["a=1", "'tis", "1 cat", "", "true love"]
    wanted = [f"'{text}" for text in guarded] + plain
    script = "async (row) => (await import('./static/js/csv.js')).writeCsv([row]).slice(2, -3)"
    assert visit("chat").page.evaluate(script, guarded + plain).split('","') == wanted
    assert list(map(guard_cell, guarded + plain)) == wanted
    assert list(map(unguard_cell, wanted)) == guarded + plain


@pytest.mark.parametrize(
    "title", ["Table 1", "Table 1;", "Review", 'Orders, 5" screens\r\n\r\nExported on Monday;']
)
def test_a_key_may_have_a_title_above_its_header(score, tmp_path, title):
    rows = [title, "text;catégorie", '"Facturé deux fois; merci";facture', "Où est-il ?;livraison"]
    (tmp_path / "key.csv").write_bytes("\r\n".join(rows).encode("cp1252"))
    upload(score, tmp_path / "key.csv")
    score.run("Score", "2 of 2 texts")
    assert [(row["text"], row["catégorie expected"]) for row in score.saved_csv()] == [
        ("Facturé deux fois; merci", "facture"),
        ("Où est-il ?", "livraison"),
    ]


def test_a_name_repeated_in_json_is_refused(score, tmp_path):
    score.button("JSON").click()
    field = '{"type": "boolean", "description": "\\"a\\": {"}'
    score.view.get_by_label("Schema as JSON").fill(f'{{"a": {field}, "b": {field}, "\\u0061": 1}}')
    for button, alert in (("Form", ".schema .alert"), ("Score", ".run p.alert")):
        score.button(button).click()
        expect(score.view.locator(alert)).to_contain_text('the name "a" twice')
    assert score.posted == []

    (tmp_path / "key.json").write_text('[{"text": "x", "kind": "a", "kind": "b"}]')
    score.choose("Upload CSV or JSON", tmp_path / "key.json")
    expect(score.view.locator(".key-error")).to_contain_text('the name "kind" twice')


def test_a_pdf_in_chat_is_answered(visit, tmp_path):
    chat = visit("chat")
    chat.choose("Attach", write_pictures(tmp_path, ["letter.pdf"]))
    send(chat, "What does it say?")
    expect(chat.view.locator(".assistant .hint")).to_contain_text("token")
    assert chat.posted[0]["messages"][0]["content"][0]["type"] == "file"
    assert chat.saved_json()["messages"][0]["documents"] == ["letter.pdf"]
