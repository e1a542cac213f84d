"""Nothing that a user made is lost to a slip, a reload or a server that stops answering."""

import base64

import pytest
from playwright.sync_api import expect

from support.visit import Visit, send, stream_of, write_pictures

pytestmark = pytest.mark.tools

# Playwright can only answer a request whole, so the page's fetch plays a stream that stalls.
STALLING_STREAM = """(text) => {
  const original = fetch;
  window.fetch = async (url, options) => {
    if (options.method !== "POST") return original(url, options);
    return new Response(new ReadableStream({
      start(stream) {
        window.stalled = stream;
        stream.enqueue(new TextEncoder().encode(text));
        options.signal.onabort = () => stream.error(options.signal.reason);
      },
    }));
  };
}"""


@pytest.fixture
def decided(visit, tmp_path):
    decide = visit("decide")
    decide.choose("Add files", write_pictures(tmp_path, ["a.png", "b.png"]))
    decide.run("Decide", "2 of 2 pictures")
    return decide


def test_results_stay_until_new_ones_arrive(decided, tmp_path):
    decided.expected_statuses = {400}
    before, alert = decided.saved_json(), decided.view.get_by_role("alert")

    def assert_kept():
        expect(decided.view.locator(".status")).to_contain_text("2 of 2 pictures")
        expect(decided.view.locator(".card")).to_have_count(2)
        assert decided.saved_json() == before

    decided.button("Add field").click()
    decided.page.keyboard.type("size\n")
    expect(alert).to_contain_text('Field "size": Choices has 0 entries')
    assert_kept()

    decided.button("Remove field").last.click()
    decided.button("Clear").click()
    (tmp_path / "broken.png").write_text("no picture")
    decided.choose("Add files", tmp_path / "broken.png")
    decided.button("Decide").click()
    expect(alert).to_contain_text("broken.png: not a picture")
    assert_kept()

    decided.hang("decision")
    decided.button("Decide").click()
    expect(decided.view.locator(".card")).to_have_count(2)
    decided.button("Stop").click()
    assert_kept()


@pytest.mark.parametrize(("view", "button"), [("decide", "Decide"), ("chat", "Send")])
def test_a_double_click_starts_once_and_stops_nothing(visit, tmp_path, view, button):
    one = visit(view)
    waiting = []
    one.page.route("**/v1/**", lambda route: waiting.append(route))
    one.drop(write_pictures(tmp_path, ["a.png"]))
    expect(one.view.locator(".thumb")).to_have_count(1)
    box = one.button(button).bounding_box()
    point = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    with one.page.expect_request("**/v1/**"):
        one.page.mouse.dblclick(*point)
    one.page.mouse.click(*point)  # too slow for the browser to count it as the same click
    expect(one.button("Stop")).to_be_visible()
    assert len(one.posted) == 1


def test_the_schema_and_results_outlive_a_reload(decided):
    decided.view.get_by_label("Choices").first.fill("x\ny")
    decided.button("Add field").click()
    decided.page.keyboard.type("half written")
    decided.view.get_by_text("Wording").click()
    decided.view.get_by_label("Instructions").fill("Look closely.")
    expect(decided.view.locator(".card img")).to_have_count(2)
    shown = decided.view.locator(".output").inner_text()
    saved = decided.saved_json(), decided.saved_csv()
    decided.reload()

    expect(decided.view.locator(".card img")).to_have_count(2)
    assert decided.view.locator(".output").inner_text() == shown
    assert (decided.saved_json(), decided.saved_csv()) == saved
    expect(decided.view.get_by_label("Choices").first).to_have_value("x\ny")
    expect(decided.view.get_by_label("Field name").last).to_have_value("half written")
    expect(decided.view.get_by_label("Instructions")).to_have_value("Look closely.")

    decided.page.once("dialog", lambda dialog: dialog.accept())
    decided.button("Delete results").click()
    decided.reload()
    expect(decided.view.get_by_text("Sort a folder")).to_be_visible()


def test_a_ranking_and_a_score_outlive_a_reload(visit, tmp_path):
    one = visit("find")
    one.choose("Add files", write_pictures(tmp_path, ["a.png", "b.png", "c.png"]))
    one.page.get_by_label("Which picture shows").fill("a cat")
    one.run("Find", "3 of 3 pictures")
    ranking = one.view.locator(".card-body").all_inner_texts()
    one.page.get_by_role("link", name="Score").click()
    (tmp_path / "key.csv").write_text("text,kind\none,a\ntwo,b\n")
    one.choose("Upload CSV or JSON", tmp_path / "key.csv")
    expect(one.view.locator(".key-name")).to_contain_text("key.csv")
    one.run("Score", "2 of 2 texts")
    score = one.view.inner_text()
    one.reload()

    expect(one.view.locator(".sample")).to_have_count(2)
    assert one.view.inner_text() == score
    one.page.get_by_role("link", name="Find").click()
    expect(one.page.get_by_label("Which picture shows")).to_have_value("a cat")
    assert one.view.locator(".card-body").all_inner_texts() == ranking


def test_a_conversation_goes_on_after_a_reload(visit, tmp_path):
    chat = visit("chat")
    (picture,) = write_pictures(tmp_path, ["a.png"])
    chat.choose("Attach", picture)
    send(chat, "What is it?")
    expect(chat.view.locator(".assistant .hint")).to_have_count(1)
    chat.view.get_by_label("Message").fill("A draft")
    saved = chat.saved_json()
    chat.reload()
    picture.unlink()

    expect(chat.view.locator(".turn img")).to_have_count(1)
    expect(chat.view.get_by_label("Message")).to_have_value("A draft")
    assert chat.saved_json() == saved
    send(chat, "And then?")
    expect(chat.view.locator(".assistant .hint")).to_have_count(2)
    assert chat.posted[1]["messages"][0] == chat.posted[0]["messages"][0]


def test_stopped_and_interrupted_replies_are_kept_and_marked(visit):
    chat = visit("chat")
    chat.page.evaluate(STALLING_STREAM, stream_of({"content": "Half"}))
    send(chat, "One")
    expect(chat.view.locator(".assistant .text")).to_have_text(["Half"])
    chat.button("Stop").click()
    send(chat, "Two")
    expect(chat.view.locator(".assistant .text")).to_have_text(["Half", "Half"])
    chat.reload()
    send(chat, "Three", tokens=1)

    notes = chat.view.locator(".assistant .hint")
    expect(notes).to_contain_text(["Stopped", "Interrupted", "cut off"])
    replies = chat.saved_json()["messages"][1::2]
    assert [reply["status"] for reply in replies] == ["stopped", "interrupted", "cut off"]

    chat.hang("chat/completions")
    send(chat, "Never answered")
    chat.reload()
    expect(chat.view.get_by_label("Message")).to_have_value("Never answered")
    expect(notes).to_have_count(3)


def test_work_stored_by_a_newer_page_is_left_alone(visit):
    chat = visit("chat")
    chat.expected_statuses, page = {404}, chat.page  # A file with no script asks for a favicon.
    page.goto(page.url.replace("#chat", "static/icon.svg"))
    opened = "(v) => new Promise((done) => (indexedDB.open('vischat', v).onsuccess = done))"
    page.evaluate(opened, 2)
    page.go_back()
    expect(page.get_by_role("alert")).to_contain_text("can't store your work")
    assert page.evaluate("indexedDB.databases()") == [{"name": "vischat", "version": 2}]


@pytest.mark.parametrize(("view", "button"), [("score", "Score"), ("chat", "Send")])
def test_stop_and_escape_work_while_the_server_hangs(visit, view, button):
    one = visit(view)
    expect(one.page.locator(".key-name")).to_contain_text("Samples")
    if view == "chat":
        one.view.get_by_label("Message").fill("Hello")
    one.hang("props")
    for stop in (one.button("Stop").click, lambda: one.page.keyboard.press("Escape")):
        one.button(button).click()
        expect(one.button("Stop")).to_be_visible()
        one.page.get_by_role("heading", name="vischat").click()  # The focus is in no box.
        stop()
        expect(one.button("Stop")).to_be_hidden()
        expect(one.button(button)).to_be_enabled()
    assert one.posted == []


def test_the_header_follows_the_server_down_and_up(visit):
    chat = visit("chat")
    chat.expected_statuses = {"ERR_CONNECTION_REFUSED"}
    header = chat.page.locator("#model")
    expect(header).to_contain_text("·")
    chat.page.route("**/*", lambda route: route.abort("connectionrefused"))
    expect(header).to_have_text("Not connected")
    chat.page.unroute("**/*")
    expect(header).to_contain_text("·")
    expect(chat.page.locator("#offline")).to_be_hidden()


@pytest.mark.parametrize("view", ["chat", "score"])
def test_errors_go_when_they_stop_being_true(visit, view):
    one = visit(view, api_key="secret")
    one.expected_statuses = {401, "ERR_CONNECTION_REFUSED"}
    start = one.button({"chat": "Send", "score": "Score"}[view])
    lost, keyless = (one.page.get_by_text(text) for text in ("can't be reached", "an API key."))
    one.button("Cancel").click()
    expect(one.page.locator(".key-name")).to_contain_text("Samples")
    if view == "chat":
        one.view.get_by_label("Message").fill("Hello")
    one.page.route("**/*", lambda route: route.abort("connectionrefused"))
    start.click()
    expect(lost).to_have_count(2)

    one.page.unroute("**/*")
    expect(lost).to_have_count(0)
    one.button("Cancel").click()
    expect(keyless).to_have_count(1)
    start.click()
    one.page.get_by_label("API key", exact=True).fill("secret")
    one.button("Use key").click()
    expect(keyless).to_have_count(0)
    expect(one.page.locator("#offline")).to_be_hidden()


def test_an_error_about_the_form_goes_when_it_is_mended(visit, tmp_path):
    decide = visit("decide")
    decide.button("Decide").click()
    expect(decide.view.get_by_role("alert")).to_contain_text("Choose some pictures")
    decide.drop(write_pictures(tmp_path, ["a.png"]))
    expect(decide.view.get_by_role("alert")).to_have_count(0)


def test_unsent_attachments_outlive_a_reload(visit, tmp_path):
    chat = visit("chat")
    paths = write_pictures(tmp_path, ["a.png", "b.png"])
    chat.choose("Attach", paths)
    chat.button("Remove a.png").click()
    chat.view.get_by_label("Message").fill("A draft")
    chat.reload()
    expect(chat.view.locator(".attachments .name")).to_have_text(["b.png"])
    expect(chat.view.get_by_label("Message")).to_have_value("A draft")

    send(chat, "What is it?")
    expect(chat.view.locator(".assistant .hint")).to_have_count(1)
    url = chat.posted[0]["messages"][0]["content"][0]["image_url"]["url"]
    assert base64.b64decode(url.partition(",")[2]) == paths[1].read_bytes()
    chat.reload()
    expect(chat.view.locator(".turn img")).to_have_count(1)
    expect(chat.view.locator(".attachments li")).to_have_count(0)


def answered(chat, text, tokens=6):
    send(chat, text, tokens)
    expect(chat.view.locator(".user .text").last).to_have_text(text)
    expect(chat.button("Save JSON")).to_be_enabled()


def test_a_new_chat_keeps_the_last_until_it_is_deleted(visit):
    chat = visit("chat")
    chats, asked = chat.view.get_by_label("Kept chats"), chat.view.locator(".user .text")
    answered(chat, "One")
    chat.button("New chat").click()
    answered(chat, "Two")
    chat.reload()
    expect(asked).to_have_text(["Two"])
    chats.select_option(label="One")
    expect(asked).to_have_text(["One"])

    chat.page.once("dialog", lambda dialog: dialog.accept())
    chat.button("Delete chat").click()
    chat.reload()
    expect(chats.locator("option")).to_have_text(["Earlier chats", "Two"])


def test_an_older_tab_erases_nothing(visit):
    first = visit("chat")
    older = Visit(first.page.context.new_page(), first.url, "chat")
    answered(first, "One")
    expect(older.view.locator(".assistant .hint")).to_have_count(1)
    answered(older, "Two")
    expect(first.view.locator(".user .text")).to_have_text(["One", "Two"])

    # Both tabs write at once, so the chat parts in two.
    first.page.evaluate(STALLING_STREAM, stream_of({"content": "Half"}))
    send(first, "Three")
    expect(first.view.locator(".assistant .text").last).to_have_text("Half")
    answered(older, "Four")
    first.button("Stop").click()
    for tab in (first, older):
        tab.page.get_by_role("link", name="Decide").click()
    first.view.get_by_label("Question").first.fill("Typed first")
    expect(older.view.get_by_label("Question").first).to_have_value("Typed first")
    older.view.get_by_label("Question").last.fill("Typed later")
    older.reload()
    expect(older.view.get_by_label("Question").first).to_have_value("Typed first")
    older.page.get_by_role("link", name="Chat").click()
    for index, last in enumerate(["Four", "Three"]):
        older.view.get_by_label("Kept chats").select_option(index=index)
        expect(older.view.locator(".user .text")).to_have_text(["One", "Two", last])
    assert older.problems == []


@pytest.mark.parametrize("box", ["Question", "Instructions"])
def test_a_key_asks_before_it_replaces_what_was_typed(visit, box):
    score = visit("score")
    expect(score.view.locator(".key-name")).to_contain_text("Samples")
    score.view.get_by_text("Wording").click()
    typed = score.view.get_by_label(box).first
    sample = typed.input_value()
    typed.fill("My own words")
    for answer, left in (("dismiss", "My own words"), ("accept", sample)):
        with score.page.expect_event("dialog") as asking:
            score.button("Use samples").click(no_wait_after=True)
        assert "that you typed" in asking.value.message
        getattr(asking.value, answer)()
        expect(typed).to_have_value(left)


def test_results_and_exports_name_their_question(visit, tmp_path):
    find = visit("find")
    find.choose("Add files", write_pictures(tmp_path, ["a.png"]))
    find.page.get_by_label("Which picture shows").fill("a cat")
    find.run("Find", "1 of 1 picture")
    find.page.get_by_label("Which picture shows").fill("a pizza")
    find.reload()
    asked = "Does the picture show a cat?"
    expect(find.view.get_by_label("What was asked")).to_have_text(asked)
    assert find.saved_csv()[0]["match question"] == asked
    assert find.saved_json()["schema"]["match"]["description"] == asked


def test_each_saved_reply_has_its_own_settings(visit):
    chat = visit("chat")
    answered(chat, "One", tokens=2)
    answered(chat, "Two", tokens=3)
    saved = chat.saved_json()
    assert [reply["settings"]["max_tokens"] for reply in saved["messages"][1::2]] == [2, 3]
    assert "settings" not in saved


def test_a_chat_stored_by_the_last_release_opens(visit):
    chat = visit("chat")
    question = {"role": "user", "text": "Old", "attachments": []}
    reply = {**question, "role": "assistant", "text": "Half", "reasoning": "", "note": "Stopped"}
    records = {"chat turns": [question], "chat open reply": reply}
    script = """async (records) => {
      const { forget, keep } = await import("./static/js/store.js");
      forget("chat last shown");
      for (const name in records) keep(name, records[name]);
    }"""
    chat.page.evaluate(script, records)
    chat.reload()
    expect(chat.view.locator(".turn .text")).to_have_text(["Old", "Half"])


def test_a_narrow_chat_holds_still(visit, tiny, monkeypatch):
    pair = tiny("qwen35")
    monkeypatch.setattr(pair.model, "name", "a-model-with-a-very-long-name-" * 4)
    chat = visit("chat", pair)
    chat.page.set_viewport_size({"width": 375, "height": 667})
    expect(chat.view.get_by_label("Think first")).to_be_visible()
    assert chat.page.locator("#model").bounding_box()["height"] < 30
    before = chat.button("Send").bounding_box()

    chat.page.evaluate(STALLING_STREAM, stream_of({"content": "line\n" * 80}))
    chat.view.get_by_label("Message").fill("Hello")
    chat.page.keyboard.press("Enter")
    expect(chat.view.locator(".assistant .text")).to_contain_text("line")
    assert chat.button("Send").bounding_box() == before
    chat.page.evaluate("stalled.error(new TypeError('network error'))")
    expect(chat.view.locator(".assistant .hint")).to_have_text("Interrupted")
    expect(chat.view.locator(".assistant .hint")).to_be_in_viewport(ratio=1)
    assert chat.button("Send").bounding_box() == before
