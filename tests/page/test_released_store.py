"""The work that a released page kept in the browser opens whole."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

from support.visit import send

pytestmark = pytest.mark.tools

STORE = Path(__file__).parents[1] / "released/stored/page-store-1.json"
# The file lists the records, with {$map} for a Map and {$blob}, in base64, for a Blob or a File.
WRITE_VERSION_1 = """(text) => new Promise((resolve) => {
  const records = JSON.parse(text, (_, value) => {
    if (value?.$map) return new Map(value.$map);
    if (!value?.$blob) return value;
    const parts = [Uint8Array.from(atob(value.$blob), (letter) => letter.charCodeAt(0))];
    return value.name ? new File(parts, value.name, value) : new Blob(parts, value);
  });
  indexedDB.deleteDatabase("vischat");
  const opening = indexedDB.open("vischat", 1);
  opening.onupgradeneeded = () => {
    const store = opening.result.createObjectStore("records", { keyPath: ["name", "index"] });
    for (const record of records) store.put(record);
  };
  opening.onsuccess = () => resolve(opening.result.close());
})"""


def test_every_view_has_its_work(visit):
    one = visit("decide")
    one.page.goto(f"{one.url}/static/js/dom.js")  # The same origin, with the database closed.
    one.page.evaluate(WRITE_VERSION_1, STORE.read_text())
    one.page.goto(f"{one.url}/#decide")
    expect(one.view.locator(".card img")).to_have_count(2)
    expect(one.view.get_by_label("Choices").first).to_have_value("x\ny")

    one.page.get_by_role("link", name="Find").click()
    expect(one.page.get_by_label("Which picture shows")).to_have_value("a cat")
    expect(one.view.locator(".card-body").first).to_contain_text("b.png")

    one.page.get_by_role("link", name="Score").click()
    expect(one.view.locator(".sample")).to_have_count(2)
    expected = [row["expected"] for row in one.saved_json()["results"]]
    assert expected == [{"topic": "billing"}, {"topic": "shipping"}]

    one.page.get_by_role("link", name="Chat").click()
    expect(one.view.get_by_label("Message")).to_have_value("A draft")
    send(one, "And then?")
    expect(one.view.locator(".assistant .hint")).to_have_count(2)
    picture, question = one.posted[0]["messages"][0]["content"]
    assert picture["image_url"]["url"].startswith("data:image/png;base64,iVBOR")
    assert question["text"] == "What is it?"
    one.expected_statuses = {404}  # A bare script has no icon.
