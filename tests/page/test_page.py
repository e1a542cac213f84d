"""The page in Chromium, against a real server."""

import json
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

import mlx_vischat as vc
from mlx_vischat.media.files import SOUND_EXTENSIONS, VIDEO_EXTENSIONS
from mlx_vischat.media.image.formats import IMAGE_EXTENSIONS
from mlx_vischat.server.models import ServedModel
from support.clips import numbered_clip
from support.visit import AWKWARD_TEXT, json_lines, send, stream_of, write_pictures

pytestmark = pytest.mark.tools

HEIC = Path(__file__).parents[1] / "media/data/turned.heic"
AWKWARD_NAMES = ["=1+1.png", '-n it\'s "$(touch ran)" \\.png', "<b>é猫`touch ran`.png"]


def test_chat_about_a_dropped_picture_is_repeated_by_both_snippets(visit, tmp_path):
    chat = visit("chat")
    chat.drop(write_pictures(tmp_path, AWKWARD_NAMES[1:]))
    expect(chat.view.locator(".attachments li")).to_have_text(AWKWARD_NAMES[1:])
    for turn, text in enumerate((AWKWARD_TEXT, "And\nthen?"), 1):
        send(chat, text)
        expect(chat.view.locator(".assistant .hint")).to_have_count(turn)

    assert [message["role"] for message in chat.posted[1]["messages"]] == [
        *("user", "assistant", "user")
    ]
    assert chat.view.locator(".user .text").first.text_content() == AWKWARD_TEXT
    reply = chat.view.locator(".assistant .text").last.text_content()
    assert reply
    assert chat.saved_json()["messages"][-1]["text"] == reply
    python, curl = chat.run_snippets(tmp_path)
    assert python == reply + "\n"
    assert json.loads(curl)["choices"][0]["message"]["content"] == reply

    chat.button("New chat").click()
    expect(chat.view.locator(".turn")).to_have_count(0)


def test_a_clip_is_sent_as_a_video_part_and_repeated_by_the_snippets(visit, tmp_path):
    chat = visit("chat")
    chat.choose("Attach", numbered_clip(tmp_path / "walk.mp4", 4))
    send(chat, "What happens?")
    expect(chat.view.locator(".assistant .hint")).to_have_count(1)

    clip, _ = chat.posted[0]["messages"][0]["content"]
    assert clip["type"] == "video_url"
    assert clip["video_url"]["url"].startswith("data:video/mp4;base64,")
    expect(chat.view.locator(".turn video")).to_have_js_property("videoWidth", 128)
    question, reply = chat.saved_json()["messages"]
    assert (question["clips"], question["pictures"]) == (["walk.mp4"], [])
    assert chat.run_snippets(tmp_path)[0] == reply["text"] + "\n"


def test_reasoning_and_replies_stay_text_and_a_cut_stream_is_reported(visit, tiny):
    chat = visit("chat", tiny("gemma4e"))
    body = stream_of({"reasoning_content": "<b>hm</b>"}, {"content": AWKWARD_TEXT})
    chat.page.route("**/chat/completions", lambda route: route.fulfill(body=body))
    chat.page.get_by_label("Think first").check()
    send(chat, "Hello")

    expect(chat.view.get_by_role("alert")).to_contain_text("closed before")
    assert chat.posted[0]["chat_template_kwargs"] == {"enable_thinking": True}
    assert chat.view.locator(".assistant details p").text_content() == "<b>hm</b>"
    assert chat.view.locator(".assistant .text").text_content() == AWKWARD_TEXT


def test_a_refused_or_stopped_message_returns_to_the_composer(visit, tmp_path):
    chat = visit("chat")
    chat.expected_statuses = {400}
    (tmp_path / "broken.jpg").write_text("no picture")
    chat.choose("Attach", tmp_path / "broken.jpg")
    send(chat, "What is this?")
    expect(chat.view.get_by_role("alert")).to_contain_text("broken.jpg: not a picture")
    expect(chat.view.get_by_label("Message")).to_have_value("What is this?")

    chat.button("Remove broken.jpg").click()
    chat.page.route("**/chat/completions", lambda route: None)  # never answered
    with chat.page.expect_request("**/chat/completions"):
        chat.button("Send").click()
    chat.button("Stop").click()
    expect(chat.view.get_by_label("Message")).to_have_value("What is this?")
    expect(chat.view.locator(".turn")).to_have_count(0)


def test_a_messy_folder_is_decided_within_the_limits(visit, tmp_path):
    folder = tmp_path / "trip"
    good = [*AWKWARD_NAMES, "scan.TIFF", "day 2/a.jpg", "day 2/b.png"]
    write_pictures(folder, [*good, ".hidden.png", ".cache/a.png"])
    shutil.copy(HEIC, folder / "phone.heic")
    [cut] = write_pictures(folder, ["cut.png"], side=30)
    cut.write_bytes(cut.read_bytes()[:1500])
    write_pictures(folder, ["huge.png"], side=80)
    for name, text in {"notes.txt": "a", "fake.jpg": "no picture", "empty.png": ""}.items():
        (folder / name).write_text(text)
    decide = visit("decide", images=3, body_bytes=12_000)
    decide.expected_statuses = {400}
    decide.choose("Choose folder", folder)
    expect(decide.view.locator(".skipped summary")).to_have_text("3 files skipped")
    decide.run("Decide", "7 of 11 pictures")

    titles = decide.view.locator(".card h3").all_text_contents()
    assert sorted(titles) == sorted([*good, "phone.heic"])
    left_out = decide.view.locator(".failures b").all_text_contents()
    assert sorted(left_out) == [
        f"trip/{n}" for n in ("cut.png", "empty.png", "fake.jpg", "huge.png")
    ]
    card = decide.view.locator(".card", has_text="scan.TIFF")
    card.scroll_into_view_if_needed()
    expect(card.locator(".thumb")).to_have_text("TIFF")

    saved = {row["file"]: row for row in decide.saved_json()["results"] if "fields" in row}
    shown = card.locator(".bar.chosen .name").first.text_content()
    assert shown == saved["trip/scan.TIFF"]["decision"]["subject"]
    alone = [line for line in json_lines(decide.run_snippets(tmp_path)[0]) if "fields" in line]
    assert {line["item"] for line in alone} == set(saved)
    for line in alone:
        assert saved[line["item"]]["fields"]["subject"]["probabilities"] == pytest.approx(
            line["fields"]["subject"]["probabilities"], abs=1e-4
        )


def test_find_ranks_by_the_probability_of_true(visit, tmp_path):
    find = visit("find", api_key="open-sesame")
    find.expected_statuses = {401}
    for key in ("wrong", "open-sesame"):
        find.page.get_by_label("API key", exact=True).fill(key)
        find.page.keyboard.press("Enter")
        if key == "wrong":
            expect(find.page.get_by_text("refused that key")).to_be_visible()
    expect(find.page.locator("#model")).to_contain_text("·")
    find.choose("Add files", write_pictures(tmp_path, AWKWARD_NAMES))
    write_pictures(tmp_path / "more", ["x.png", "deep/y.png"], side=30)
    find.drop([tmp_path / "more"])
    expect(find.view.locator(".picker [role=status]")).to_contain_text("5 pictures")
    find.page.get_by_label("Which picture shows").fill(AWKWARD_TEXT)
    find.run("Find", "5 of 5 pictures")

    question = f"Does the picture show {AWKWARD_TEXT}?"
    assert find.posted[0]["schema"] == {"match": {"type": "boolean", "description": question}}
    python, curl = map(json_lines, find.run_snippets(tmp_path, VISCHAT_API_KEY="open-sesame"))
    assert [line["fields"] for line in python] == [line["results"][0]["fields"] for line in curl]
    odds = {line["item"]: line["fields"]["match"]["probabilities"]["true"] for line in python}
    ranked = sorted(odds, key=odds.get, reverse=True)
    assert [h.get_attribute("title") for h in find.view.locator(".card h3").all()] == ranked
    rows = find.saved_csv()
    assert [row["file"] for row in rows] == [f"'{n}" if n[0] in "=-" else n for n in ranked]
    assert [float(row["match probability of true"]) for row in rows] == pytest.approx(
        [odds[name] for name in ranked], abs=1e-4
    )
    expect(find.view.get_by_text("not the chance of being right")).to_be_visible()


def test_a_run_waits_for_a_busy_server_and_keeps_its_results_when_stopped(visit, tmp_path):
    decide = visit("decide", images=1)
    decide.expected_statuses = {429}
    answers = [lambda route: route.fulfill(status=429, json={}), lambda route: route.continue_()]
    decide.page.route("**/decision", lambda route: answers and answers.pop(0)(route))
    decide.choose("Add files", write_pictures(tmp_path, ["a.png", "b.png", "c.png"]))
    decide.button("Decide").click()
    expect(decide.view.locator(".card")).to_have_count(1)
    decide.button("Stop").click()

    expect(decide.view.locator(".status")).to_have_text("Stopped · 1 of 3 pictures")
    expect(decide.button("Decide")).to_be_focused()
    assert decide.saved_json()["complete"] is False


def test_the_schema_editor_carries_fields_between_form_and_json(visit, tmp_path):
    decide = visit("decide")
    decide.expected_statuses = {400}
    decide.choose("Add files", write_pictures(tmp_path, ["a.png", "b.png"]))
    alert, text = decide.view.get_by_role("alert"), decide.view.get_by_label("Schema as JSON")
    decide.button("JSON").click()
    text.fill("{")
    decide.button("Form").click()
    expect(alert).to_contain_text("isn't valid JSON")
    size = {"type": "number", "minimum": 0, "maximum": 1, "x-aggregate": "mean"}
    text.fill(json.dumps({"properties": {"size": {**size, "multipleOf": 0.25}}}))
    decide.button("Form").click()
    decide.button("Add field").click()
    decide.page.keyboard.type("__proto__")
    decide.button("Decide").click()
    expect(alert).to_contain_text("__proto__")
    assert len(decide.posted) == 1  # a bad schema isn't blamed on each picture in turn

    decide.view.get_by_label("Choices").last.fill("a, b\n\n <i>c ")
    decide.run("Decide", "2 of 2 pictures")
    assert decide.posted[1]["schema"] == {
        "size": {**size, "step": 0.25},
        "__proto__": {"type": "enum", "choices": ["a, b", "<i>c"]},
    }


def test_the_samples_are_scored_against_their_key(visit):
    key = json.loads((Path(vc.__file__).parent / "assets/text_samples.json").read_bytes())
    score = visit("score")
    expect(score.view.get_by_text("model-labelled")).to_be_visible()
    score.run("Score", "20 of 20 texts")

    assert score.posted[0]["instructions"] == key["instructions"]
    decisions = [row["decision"] for row in score.saved_json()["results"]]
    pairs = list(zip(decisions, [sample["expected"] for sample in key["samples"]], strict=True))
    rights = [sum(got[field] == want[field] for got, want in pairs) for field in key["schema"]]
    expect(score.view.locator(".scores li")).to_contain_text([f" {n} of 20 right" for n in rights])
    score.view.get_by_label("Show only mistakes").check()
    expect(score.view.locator(".sample:visible")).to_have_count(sum(a != b for a, b in pairs))


def test_an_uploaded_key_stays_text_in_the_page_the_csv_and_the_snippets(visit, tmp_path):
    texts = [AWKWARD_TEXT, '=HYPERLINK("x")', "two\nlines\u2028\x1b[2J"]
    kinds = ["@a", "+b", None]
    rows = [{"text": text, "=kind": kind} for text, kind in zip(texts, kinds, strict=True)]
    (tmp_path / "key.json").write_text(json.dumps(rows))
    (tmp_path / "bad.csv").write_text("a,b\n1,2\n")
    score = visit("score")
    score.choose("Upload CSV or JSON", tmp_path / "key.json")
    expect(score.view.locator(".key-name")).to_have_text("key.json · 3 texts")
    score.choose("Upload CSV or JSON", tmp_path / "bad.csv")
    expect(score.view.get_by_role("alert")).to_contain_text('bad.csv: no column is named "text"')
    score.run("Score", "3 of 3 texts")

    assert score.view.locator(".sample > p").all_text_contents() == texts
    expect(score.view.locator(".scores li")).to_contain_text("of 2 right")
    saved = score.saved_csv()
    assert [row["text"] for row in saved] == [texts[0], "'" + texts[1], texts[2]]
    assert [row["'=kind expected"] for row in saved] == ["'@a", "'+b", ""]
    python, curl = map(json_lines, score.run_snippets(tmp_path))
    assert [line["item"] for line in python] == [line["item"] for line in curl] == texts
    assert [line["fields"] for line in python] == [line["results"][0]["fields"] for line in curl]


def test_keys_read_the_same_however_a_spreadsheet_saved_them(visit):
    page = visit("score").page

    def read(data):
        return page.evaluate(
            """async (bytes) => {
              const { readAnswerKey } = await import("./static/js/answer-key.js");
              return readAnswerKey(new File([new Uint8Array(bytes)], "key"), []).then(
                ({ schema, samples }) => [schema, samples.map((s) => [s.text, [...s.expected]])],
                (error) => error.message,
              );
            }""",
            list(data),
        )

    sheet = (
        'id|Text |kind|ok|n||\n1|"café, ""x"";\ny"|Tea|TRUE|1||\n|||||\n2|5" nail|tea|no|3\n3|z|b\n'
    )
    schema = {
        "kind": {"type": "enum", "choices": ["Tea", "b"]},
        "ok": {"type": "boolean"},
        "n": {"type": "integer", "minimum": 1, "maximum": 3},
    }
    samples = [
        ['café, "x";\ny', [["kind", "Tea"], ["ok", "TRUE"], ["n", "1"]]],
        ['5" nail', [["kind", "tea"], ["ok", "no"], ["n", "3"]]],
        ["z", [["kind", "b"]]],
    ]
    for start, delimiter, line_end, encoding in [
        ("", ",", "\n", "utf-8"),
        ("", ",", "\r\n", "utf-8-sig"),
        ("", ";", "\r\n", "cp1252"),
        ("", "\t", "\r\n", "utf-16"),
        ("\n", ",", "\r", "utf-8"),
        ("sep=|\n", "|", "\r\n", "utf-8"),
    ]:
        text = (start + sheet.replace("|", delimiter)).replace("\n", line_end)
        assert read(text.encode(encoding)) == [schema, samples], (delimiter, encoding)
    for data, cause in {
        b"": "no column",
        b"text,a\n": "no answers",
        b'text,a\n"open,x\n': "row 2 has a quotation mark",
        b"text,a\none, two,x\n": "more cells",
        b"text,a,A\nx,y,z\n": "two columns",
        b"text,a\n,x\n": "sample 1 has no text",
        b"PK\x03\x04\x00": "Save the sheet as CSV",
        b'{"samples": [': "isn't valid JSON",
        b'{"version": 2, "samples": []}': "newer",
    }.items():
        assert cause in read(data)


def test_the_page_takes_the_formats_that_the_server_reads(visit):
    script = "import('./static/js/pictures.js').then((m) => m.accepting([kind]))"
    page = visit("chat").page
    accepted = (
        page.evaluate(f"(kind) => {script}", kind) for kind in ("picture", "clip", "recording")
    )
    extensions = [set(text.split(",")) for text in accepted]
    assert extensions == [IMAGE_EXTENSIONS, VIDEO_EXTENSIONS, SOUND_EXTENSIONS]


def test_a_text_only_model_says_why_it_takes_no_pictures(visit, pair_files, tmp_path):
    decoder = shutil.copy(pair_files("smolvlm")[0], tmp_path)
    decide = visit("decide", vc.load(decoder))
    decide.choose("Add files", write_pictures(tmp_path, ["a.png"]))
    decide.button("Decide").click()
    expect(decide.view.get_by_role("alert")).to_contain_text("text only")
    assert decide.posted == []


def test_every_view_fits_a_phone_and_is_reached_by_keyboard(visit):
    page = visit("chat").page
    page.set_viewport_size({"width": 340, "height": 640})
    for name in ("Chat", "Read", "Decide", "Find", "Score"):
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        view = page.get_by_role("region", name=name)
        expect(view).to_be_visible()
        assert (
            view.evaluate("(view) => Math.max(view.scrollWidth, document.body.scrollWidth)") == 340
        )

    def brightness():
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(re.findall(r"\d+", colour)[0])

    assert brightness() > 200
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    page.add_init_script("indexedDB.open = () => ({})")  # A store that never opens.
    page.reload()
    assert brightness() < 50


def test_the_picker_chooses_among_several_models(visit, tiny):
    models = [ServedModel.of(tiny(name)) for name in ("smolvlm", "qwen35")]
    chat = visit("chat", models)
    thinking = chat.page.get_by_label("Think")
    expect(chat.page.get_by_label("Model", exact=True)).to_have_value(models[0].name)
    expect(thinking).to_be_hidden()
    chat.page.get_by_label("Model", exact=True).select_option(models[1].name)
    expect(thinking).to_be_visible()
    with chat.page.expect_response("**/chat/completions") as reply:
        chat.page.get_by_label("Message", exact=True).fill("Hello")
        chat.page.keyboard.press("Enter")
    assert (reply.value.status, chat.posted[-1]["model"]) == (200, models[1].name)
