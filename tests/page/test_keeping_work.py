"""Nothing that a user made is lost to a slip, a reload or a server that stops answering."""

import pytest
from playwright.sync_api import expect

from support.visit import send, stream_of, write_pictures

pytestmark = pytest.mark.tools

# Playwright can only answer a request whole, so the page's fetch plays a stream that stalls.
STALLING_STREAM = """(text) => {
  const original = fetch;
  window.fetch = async (url, options) => {
    if (options.method !== "POST") return original(url, options);
    return new Response(new ReadableStream({
      start(stream) {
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
